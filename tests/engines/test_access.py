"""What rests on each engine's internals: the hold, the image's layers, and owners."""

import time

import pytest

from agentstated.errors import RemovedError
from agentstated.fs.base import Write
from agentstated.fs.layers import LayeredFilesystem
from agentstated.runtimes.factory import open_runtime
from tests.rig.engine import KINDS
from tests.rig.waiting import until

LAST_WRITE = "trap 'echo last > /tmp/last; exit' USR1; echo > /tmp/ready; sleep 1000 & wait"


@pytest.fixture(scope="module", params=sorted(KINDS))
def setup(request):
    """The runtime is opened inside the tests' process, which is root's."""
    return request.param, False


@pytest.fixture
def runtime(engine, monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", engine.host)
    return open_runtime("host")


def wait_for_end(access):
    while not access.wait(None).ended:
        pass


def test_a_late_reader_gets_the_last_write_and_the_image(runtime, containers):
    box = containers.run("--rm", "--tty", command=LAST_WRITE)
    until(lambda: box.exists("/tmp/ready"))
    with runtime.attach(runtime.inspect(box.id)) as access:
        image, files = access.image(), access.filesystem
        assert isinstance(image, LayeredFilesystem)
        runtime.kill(box.id, "USR1")
        wait_for_end(access)
        time.sleep(0.7)  # Without a hold, the files would be gone by now.
        assert sorted(files.scan("/tmp")) == ["last", "ready"]
        assert image.scan("/tmp") == {}
        assert image.stat("/etc/passwd").ctime_ns == files.stat("/etc/passwd").ctime_ns
        assert access.release() is None
        until(lambda: not runtime.containers(containers.label))
        with pytest.raises(RemovedError):
            files.scan("/tmp")
        assert image.scan("/home")["agent"].uid == 1000


def test_the_archive_calls_use_the_containers_own_ids(runtime, containers, engine):
    box = containers.create()
    with runtime.attach(runtime.inspect(box.id)) as access:
        files = access.filesystem
        assert files.write([Write(f"/tmp/new/{name}", "file", 1001, 1002) for name in "ab"]) == []
        assert files.write([Write("/tmp/new/c", "dir", 0, 0)]) == []
        assert files.write([Write(f"/tmp/new/{name}", "absent", 0, 0) for name in "bc"]) == []
        assert access.image().stat("/tmp/new") is None
        # Podman's downloads give every file to the container's user.
        if not engine.kind.podman:
            assert files.scan("/tmp/new")["a"][5:7] == (1001, 1002)
            assert access.image().scan("/home")["agent"].uid == 1000
    assert box.start().sh("stat -c '%n %u:%g' /tmp/new/*") == "/tmp/new/a 1001:1002\n"


def test_a_stopped_containers_mounts_are_listed_with_what_they_hold(runtime, containers):
    script = "cd /w; mkdir v/a; echo f > v/a/f; ln v/a/f v/g; echo i > v/inner/i; ln -s v/a link"
    box = containers.run("--volume=/w/v", "--volume=/w/v/inner", user=0, command=script)
    assert box.wait() == 0
    with runtime.attach(runtime.inspect(box.id)) as access:
        files = access.filesystem
        files.expect_tree("/w", [])
        listed = {folder: sorted(files.scan(folder)) for folder in ("/w", "/w/v", "/w/v/inner")}
        assert listed == {"/w": ["link", "v"], "/w/v": ["a", "g", "inner"], "/w/v/inner": ["i"]}
        assert (files.stat("/w/v/g").links, files.read("/w/v/g", 9)) == (2, b"f\n")
        files.forget()
        assert (files.readlink("/w/link"), files.read("/w/link/f", 9)) == ("v/a", b"f\n")


def test_a_name_is_never_taken_for_a_pattern(runtime, containers):
    names = ["[id].tsx", "[x].ts", "x.ts", "[slug]/page", "a*", "a?", "b\\c", "[v]/[y]", "[v]/y", "???"]
    script = 'cd /w; mkdir "[slug]"; ln -s x.ts "[l]"; for name; do printf %s "$name" > "$name"; done'
    box = containers.run("--volume=/w/[v]", user=0, command=["sh", "-c", script, "sh", *names])
    assert box.wait() == 0
    with runtime.attach(runtime.inspect(box.id), "exec") as access:
        files = access.filesystem
        assert [files.read(f"/w/{name}", 99).decode() for name in names] == names
        assert (files.stat("/w/x*"), list(files.scan("/w/[slug]"))) == (None, ["page"])
        files.forget()
        assert files.readlink("/w/[l]") == "x.ts"
        assert files.write([Write("/w/[v]/[new]", "file", 0, 0), Write("/w/[slug]/new", "file", 0, 0)]) == []
        gone = ["[x].ts", "[slug]/page", "[slug]/new", "[slug]", "[v]/[y]", "a*", "[l]", "???"]
        assert files.write([Write(f"/w/{name}", "absent", 0, 0) for name in gone]) == []
        assert sorted(files.scan("/w")) == ["[id].tsx", "[v]", "a?", "b\\c", "x.ts"]
        assert sorted(files.scan("/w/[v]")) == ["[new]", "y"]


def test_a_name_that_is_not_utf8_is_found_and_deleted(runtime, containers):
    script = r"cd /tmp; bad=$(printf 'a\377'); mkdir d$bad; echo 1 > $bad; echo 22 > d$bad/f"
    box = containers.run(command=script)
    assert box.wait() == 0
    with runtime.attach(runtime.inspect(box.id)) as access:
        files, paths = access.filesystem, ["/tmp/a\udcff", "/tmp/da\udcff/f"]
        assert [files.read(path, 9) for path in paths] == [b"1\n", b"22\n"]
        assert files.stat("/tmp/a\udcfe") is None
        assert files.write([Write(path, "absent", 0, 0) for path in paths]) == []
        assert (files.scan("/tmp/da\udcff"), list(files.scan("/tmp"))) == ({}, ["da\udcff"])
        assert files.write([Write("/tmp/da\udcff", "absent", 0, 0)]) == []
        assert files.scan("/tmp") == {}


def test_a_mounted_file_does_not_hide_its_folder(runtime, containers, engine):
    box = containers.run("--volume=/etc/hostname:/tmp/mounted:ro", command="echo kept > /tmp/other")
    assert box.wait() == 0
    with runtime.attach(runtime.inspect(box.id)) as access:
        files = access.filesystem
        assert (sorted(files.scan("/tmp")), files.read("/tmp/other", 9)) == (["mounted", "other"], b"kept\n")
        if engine.kind.podman:
            with pytest.raises(OSError, match="not a directory"):
                files.open("/tmp/mounted")
