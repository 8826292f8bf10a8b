"""What rests on each engine's internals: the hold, the image's layers, owners, and rootless namespaces."""

import json
import time

import pytest

from agentstated.errors import RemovedError
from agentstated.fs.base import Write
from agentstated.fs.layers import LayeredFilesystem
from agentstated.runtimes.factory import open_runtime
from agentstated.runtimes.procfs.exit_delay import DEFAULT_HOOKS, HOOK
from tests.rig.engine import docker
from tests.rig.exits import Script
from tests.rig.host import PROJECT, UID
from tests.rig.waiting import until

LAST_WRITE = "trap 'echo last > /tmp/last; exit' USR1; echo > /tmp/ready; sleep 1000 & wait"


@pytest.fixture
def runtime(engine, setup, monkeypatch):
    if setup[1]:
        pytest.skip("it runs inside the tests' process, which is root's")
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
        assert files.write([Write("/tmp/new/b", "absent", 0, 0)]) == []
        assert access.image().stat("/tmp/new") is None
        # Podman's downloads give every file to the container's user.
        if not engine.kind.podman:
            assert files.scan("/tmp/new")["a"][5:7] == (1001, 1002)
            assert access.image().scan("/home")["agent"].uid == 1000
    assert box.start().sh("stat -c '%n %u:%g' /tmp/new/*") == "/tmp/new/a 1001:1002\n"


def checks(cli, **env):
    return {
        c["name"]: f"{c['result']}: {c['detail']}"
        for c in json.loads(cli("doctor", "--json", env=env).stdout)
    }


def test_podman_is_found_and_is_exposed_until_it_has_the_hook(private_engine, cli):
    podman = private_engine("podman")
    cli.use(podman)
    podman.machine.path("/run/podman").mkdir(exist_ok=True)
    podman.machine.path("/run/podman/podman.sock").symlink_to(podman.host.removeprefix("unix://"))
    early = podman.containers.run("--rm")
    assert "hook is not installed" in checks(cli, DOCKER_HOST=None)["engine"]
    time.sleep(0.02)  # For the clock of file times to move.
    podman.machine.write(f"{DEFAULT_HOOKS}/{HOOK}", (PROJECT / "deploy/podman-hook.json").read_text())
    late = podman.containers.run("--rm")
    found = checks(cli, DOCKER_HOST=None)
    assert found["engine"].startswith("ok: Podman")
    assert "exposed" in found[f"container {early}"]
    assert found[f"container {late}"].startswith("ok: direct")
    # With no daemon, the hook holds nothing.
    late.remove()


def test_a_daemon_joins_a_rootless_engine_that_starts_later(private_engine, cli, daemon):
    rootless = private_engine("docker-rootless")
    rootless.containers.create()
    cli.use(rootless, as_user=True)
    rootless.stop()
    rootless.machine.path(f"/run/user/{UID}/docker.sock").symlink_to(rootless.host.removeprefix("unix://"))
    running = daemon("--wait-for-engine", env={"DOCKER_HOST": None}, wait=False)
    until(lambda: "waiting for the engine" in running.log())

    def ways():
        rootless.containers.run("--rm", command=Script().until_told())
        until(lambda: [box for box in running.status()["containers"] if box["sessions"]])
        return [box["access"] for box in running.ask()["containers"]]

    rootless.start()
    until(lambda: '"ready"' in running.log().partition("restarting to join")[2])
    assert ways() == ["direct"]
    rootless.containers.remove_all()
    # A new engine has a new namespace. Its containers are still captured.
    rootless.restart()
    assert ways() == ["exec"]
    assert any("restart the daemon" in notice for notice in running.ask()["notices"])


def test_labels_outlast_the_record_of_their_image(private_engine, monkeypatch, tmp_path):
    engine = private_engine("docker-containerd")
    monkeypatch.setenv("DOCKER_HOST", engine.host)
    image = engine.containers.create().docker("commit").stdout.decode().strip()
    box = engine.containers.create(image=image, labels={"agentstated.workspace": "w"})
    assert open_runtime("host", state_dir=str(tmp_path)).inspect(box.id).workspace.name == "w"
    docker("rmi", "--force", image, host=engine.host)
    assert open_runtime("host").inspect(box.id).workspace.name != "w"
    restarted = open_runtime("host", state_dir=str(tmp_path))
    assert restarted.inspect(box.id).workspace.name == "w"
    box.remove()
    restarted.containers()
    assert not any((tmp_path / "images").iterdir())
