"""A container's image, and what else a base needs, through each way in."""

import mmap
import os
import stat
import subprocess
import sys
from contextlib import closing

import pytest

from agentstated.errors import EngineError
from agentstated.fs.layers import LayeredFilesystem
from agentstated.fs.local import LocalFilesystem
from agentstated.runtimes.docker.client import OWN_CONTAINER
from agentstated.runtimes.factory import open_runtime
from tests.rig.engine import docker
from tests.rig.tools import require_root

FIRST = "mkdir -p /a/emptied /a/b; cd /a; echo old >b/kept; echo x >gone; echo x >emptied/x; ln -s /a/b link"
SECOND = "cd /a; rm -r gone emptied; mkdir emptied; echo new >emptied/y; echo two >b/more; ln b/more b/twin"


def readers(image):
    return docker("ps", "-aq", f"--filter=name={OWN_CONTAINER}", f"--filter=ancestor={image}").stdout.split()


@pytest.fixture
def layered(containers):
    image, made = "busybox", []
    for script in (FIRST, SECOND):
        box = containers.run(image=image, user=0)
        box.sh(script)
        made.append(image := box.docker("commit").stdout.decode().strip())
    yield image
    containers.remove_all()
    docker("rmi", *reversed(made), check=False)


def test_the_image_is_read_as_it_was_built_even_after_the_containers_removal(containers, layered):
    require_root()
    runtime, box = open_runtime("host"), containers.run(image=layered)
    container = runtime.inspect(box.id)
    with runtime.attach(container, "direct") as direct, runtime.attach(container, "exec") as through_api:
        untouched = direct.filesystem.stat("/a/b/more")
        # Committing on fuse-overlayfs loses the deletion of x.
        emptied = box.sh("ls /a/emptied").split()
        box.sh("echo changed >/a/b/kept; rm -r /a/emptied")
        assert isinstance(direct.image(), LayeredFilesystem)
        direct.release()
        box.remove()
        assert direct.image().stat("/a/b/more").ctime_ns == untouched.ctime_ns
        for image in (direct.image(), through_api.image()):
            image.expect_tree("/a", [])
            assert sorted(image.scan("/a")) == ["b", "emptied", "link"]
            assert sorted(image.scan("/a/emptied")) == emptied
            assert image.read("/a/link/kept", 9) == b"old\n"
            assert image.stat("/a/gone") is image.scan("/a/link") is None
            more, twin = (image.scan("/a/b")[name] for name in ("more", "twin"))
            assert (more.inode, more.links, more.size) == (twin.inode, 2, twin.size) != (0, 2, 4)
            assert image.read("/a/b/twin", 9) == b"two\n"
        (reader,) = readers(layered)
        assert not any(found.startswith(reader.decode()) for found in runtime.containers())
        docker("rm", reader.decode())
        assert stat.S_ISDIR(through_api.image().stat("/etc").mode)
    assert not readers(layered)


def test_a_crash_leaves_no_container_behind(containers, layered, until):
    script = """
import os, sys
from agentstated.runtimes.factory import open_runtime
runtime = open_runtime("host")
access = runtime.attach(runtime.inspect(sys.argv[1]))
print(access.image().read("/a/b/kept", 9), flush=True)
input()
"""
    command = [sys.executable, "-c", script, containers.create(image=layered).id]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as reader:
        assert b"old" in reader.stdout.readline()
        assert readers(layered)
        reader.kill()
    until(lambda: not readers(layered))


def test_layers_that_cannot_be_merged_or_are_gone_raise(tmp_path):
    top, bottom = tmp_path / "top", tmp_path / "bottom"
    for path in (
        "top/moved/x",
        "top/stub",
        "top/.wh.gone",
        "top/new/.wh..wh..opq",
        "bottom/gone",
        "bottom/new/x",
    ):
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).touch()
    os.setxattr(top / "moved", "user.overlay.redirect", b"/old")
    os.setxattr(top / "stub", "user.overlay.metacopy", b"")
    with closing(
        LayeredFilesystem([os.open(p, os.O_PATH) for p in (top, bottom)], None, ["user.overlay."])
    ) as image:
        assert sorted(image.scan("/")) == ["moved", "new", "stub"]
        assert image.scan("/new") == {}
        assert image.stat("/gone") is None
        for read in (lambda: image.scan("/moved"), lambda: image.open("/stub")):
            with pytest.raises(OSError, match="the image keeps"):
                read()
        subprocess.run(["rm", "-r", bottom], check=True)
        with pytest.raises(EngineError):
            image.stat("/none")


def test_a_folder_knows_which_files_are_mapped_for_writing(tmp_path):
    for name in "ab":
        (tmp_path / name).write_bytes(b"x")
    with (
        open(tmp_path / "a", "r+b") as written,
        open(tmp_path / "b", "rb") as read,
        mmap.mmap(written.fileno(), 0),
        mmap.mmap(read.fileno(), 0, prot=mmap.PROT_READ),
        LocalFilesystem.of_folder(tmp_path) as files,
    ):
        assert [name for name, found in files.scan("/").items() if found.inode in files.mapped_inodes()] == [
            "a"
        ]


@pytest.mark.parametrize("mode", ["direct", "exec"])
def test_links_holes_mappings_and_seeded_volumes_are_told(containers, mode):
    require_root()
    flags = ["-v", "/seeded", "--mount", "type=volume,dst=/bare,volume-nocopy", "--tmpfs", "/tmp"]
    runtime, box = open_runtime("host"), containers.run(*flags)
    box.sh("cd /tmp; echo >a; ln a b; truncate -s 1M holes")
    with runtime.attach(runtime.inspect(box.id), mode) as access:
        access.found_state()
        assert [mount.path for mount in access.container.mounts if mount.seeded] == ["/seeded"]
        found = {name: (entry.links, entry.sparse) for name, entry in access.filesystem.scan("/tmp").items()}
        assert found == {"a": (2, False), "b": (2, False), "holes": (1, True)}
        assert access.filesystem.mapped_inodes() == set()
