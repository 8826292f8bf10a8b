import subprocess
import time
from contextlib import closing
from itertools import islice

import pytest

from agentstated.errors import EngineError, NotFoundError, RemovedError
from agentstated.fs.base import Write
from agentstated.runtimes.docker.runtime import DockerRuntime
from agentstated.runtimes.events import EventKind
from tests.rig.tools import require_root

BURST = (
    "until [ -e /tmp/go ]; do sleep 0.02; done; mkdir /tmp/d; for i in $(seq 2000); do echo >/tmp/d/$i; done"
)


def wait_for_end(access):
    while not access.wait(None).ended:
        pass


@pytest.mark.parametrize("flags", ["", "-t", "--read-only --tmpfs /tmp", "-v /tmp"])
def test_the_last_writes_of_a_removed_container_are_read(containers, until, flags):
    require_root()
    engine, box = DockerRuntime("host"), containers.run("--rm", *flags.split(), command=BURST)
    with engine.attach(engine.inspect(box.id), "direct") as access:
        access.found_state()
        access.filesystem.write([Write("/tmp/go", "file", 0, 0)])
        wait_for_end(access)
        time.sleep(0.2)  # A late reader: without a hold, the files would be gone.
        assert len(access.filesystem.scan("/tmp/d")) == 2000
        assert access.release() is None
    until(lambda: not engine.containers(containers.label))


@pytest.mark.parametrize("mode", ["direct", "exec"])
def test_a_removed_container_never_looks_empty(containers, mode):
    require_root()
    engine, box = DockerRuntime("host"), containers.run()
    with engine.attach(engine.inspect(box.id), mode) as access:
        access.release()
        box.remove()
        wait_for_end(access)
        with pytest.raises(EngineError):
            access.filesystem.scan("/workspaces/demo")
        assert "removed" in access.release()


def test_watches_follow_a_folder_that_appears_moves_and_returns(containers, until):
    require_root()
    engine, box = DockerRuntime("host"), containers.run()
    with engine.attach(engine.inspect(box.id), "direct") as access:
        for script, path in [
            ("mkdir -p /tmp/a/b", "/tmp/a/b"),
            ("touch /tmp/a/b/1", "/tmp/a/b/1"),
            ("mv /tmp/a/b /tmp/c; mkdir /tmp/a/b", "/tmp/a/b"),
            ("touch /tmp/a/b/2", "/tmp/a/b/2"),
        ]:
            access.watch("/tmp/a/b")
            box.sh(script)
            until(lambda path=path: path in access.wait(1).paths)


def test_events_leave_out_our_own_execs(containers):
    engine = DockerRuntime("host")
    with closing(engine.events(containers.label)) as events:
        box = containers.run()
        with engine.attach(engine.inspect(box.id), "exec") as access:
            access.found_state()
            assert access.filesystem.pid_namespace()
            box.exec("true")
            box.kill()
        assert [event.kind.name for event in islice(events, 5)] == [
            "CREATED",
            "STARTED",
            "EXEC",
            "STOPPING",
            "EXITED",
        ]


def test_mistakes_get_one_line(containers, monkeypatch, tmp_path):
    with pytest.raises(NotFoundError):
        DockerRuntime("host").inspect("no-such-container")
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/none")
    with pytest.raises(EngineError, match=r"^cannot reach Docker.*No such file.*DOCKER_HOST$"):
        DockerRuntime("host")


def test_a_paused_container_is_read_without_its_shell(containers):
    engine, box = DockerRuntime("host"), containers.run()
    box.write("/tmp/a", "text")
    with engine.attach(engine.inspect(box.id), "exec") as access:
        access.found_state()
        assert access.filesystem.read("/tmp/a", 9) == b"text"
        box.docker("pause")
        access.notify(EventKind.PAUSED)
        access.filesystem.forget()
        assert access.filesystem.read("/tmp/a", 9) == b"text"
        box.docker("unpause")


def test_a_file_mounted_into_a_read_only_root_is_replaced(containers, tmp_path):
    require_root()
    (tmp_path / "file").write_text("a longer text")
    engine, box = DockerRuntime("host"), containers.run("--read-only", "-v", f"{tmp_path}/file:/file")
    with engine.attach(engine.inspect(box.id), "direct") as access:
        assert access.filesystem.write([Write("/file", "file", 0, 0, size=3, content=[b"new"])]) == []
    assert (tmp_path / "file").read_text() == "new"


def test_a_tmpfs_that_ends_mid_pass_does_not_look_missing(containers):
    engine, box = DockerRuntime("host"), containers.run("--tmpfs", "/tmp")
    box.write("/tmp/folder/a", "text")
    with engine.attach(engine.inspect(box.id), "exec") as access:
        access.found_state()
        files = access.filesystem
        assert files.stat("/tmp/folder/a").size == 4
        box.stop()
        for look in (lambda: files.open("/tmp/folder/a").read(0, 4), lambda: files.scan("/tmp/folder")):
            with pytest.raises(OSError, match="tmpfs"):
                look()
        wait_for_end(access)
        assert "tmpfs" in access.release()


def test_a_removal_that_failed_is_seen_through(private_engine, require, monkeypatch, until):
    private = private_engine()
    monkeypatch.setenv("DOCKER_HOST", private.host)
    engine, box = DockerRuntime("host"), private.containers.run("--rm", image="bare")
    box.write("/tmp/obstacle", "x")
    (obstacle,) = private.folder.glob("data/*/*/diff/tmp/obstacle")
    if subprocess.run([require("chattr"), "+i", obstacle], check=False).returncode:
        pytest.skip("this filesystem has no immutable files")
    try:
        engine.finish_removal(box.id)
        box.kill()
        until(lambda: box.inspect()["State"]["Status"] == "dead")
    finally:
        subprocess.run(["chattr", "-i", obstacle], check=True)
    with engine.attach(engine.inspect(box.id)) as access, pytest.raises(RemovedError):
        access.filesystem.stat("/tmp")
    engine.finish_removal(box.id)
    assert engine.containers() == {}
