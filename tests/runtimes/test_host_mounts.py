"""The mounts of a container that is not running, as root on Docker's host reads and writes them."""

import os

import pytest

from agentstated.errors import RemovedError
from agentstated.fs.base import Write
from agentstated.runtimes.docker.runtime import DockerRuntime
from tests.rig.tools import require_root

WORK = "/workspaces/demo"


@pytest.fixture
def stopped(containers, tmp_path):
    """A bind mount, with a volume and a file mounted inside it."""
    require_root()
    (folder := tmp_path / "work").mkdir()
    (folder / "old").write_text("old")
    (tmp_path / "single").write_text("mounted alone")
    (tmp_path / "secret").write_text("the host's")
    mounts = ("-v", f"{folder}:{WORK}", "-v", f"{WORK}/volume", "-v", f"{tmp_path}/single:{WORK}/single")
    script = f"echo new > volume/new; ln -s /etc etc; ln -s ../secret up; ln -s {tmp_path} out"
    box = containers.run(*mounts, "--user", "0", command=script)
    assert box.wait() == 0
    engine = DockerRuntime("host")
    with engine.attach(engine.inspect(box.id)) as access:
        yield box, access


def test_mounts_have_ctimes_and_links_lead_only_into_the_container(stopped):
    _, access = stopped
    fs, created = access.filesystem, access.container.created_ns
    entries = fs.scan(WORK)
    assert 0 < entries["old"].ctime_ns < created
    assert entries["single"].size == len(fs.read(f"{WORK}/single", 100)) == len("mounted alone")
    assert fs.read(f"{WORK}/volume/new", 100) == b"new\n"
    assert b"agent" in fs.read(f"{WORK}/etc/passwd", 10_000)
    assert fs.read(f"{WORK}/up", 100) is fs.read(f"{WORK}/out/secret", 100) is None


def test_holes_and_their_hard_links_are_written_into_a_mount(stopped, tmp_path):
    data, first = bytes(1 << 20) + b"end", f"{WORK}/sub/holey"
    steps = [
        Write(f"{WORK}/sub", "dir", 1000, 1000, 0o750),
        Write(first, "file", 1000, 1000, size=len(data), content=[data], sparse=True),
        Write(f"{WORK}/twin", "file", 1000, 1000, sparse=True, same_as=first),
    ]
    assert stopped[1].filesystem.write(steps) == []
    found = os.stat(twin := tmp_path / "work/twin")
    assert (twin.read_bytes(), found.st_nlink, found.st_uid) == (data, 2, 1000) and found.st_blocks < 100
    assert os.stat(tmp_path / "work/sub").st_mode & 0o777 == 0o750


def test_a_volume_that_goes_with_its_container_never_looks_empty(stopped):
    box, access = stopped
    assert access.filesystem.scan(f"{WORK}/volume")
    box.docker("rm", "--volumes")
    access.filesystem.forget()
    with pytest.raises(RemovedError):
        access.filesystem.scan(f"{WORK}/volume")
