"""Setting up with Podman and rootless engines, and what is particular to one kind of engine."""

import fcntl
import json
import os
import re
import signal
import subprocess
from pathlib import Path

import pytest

from agentstated.runtimes.factory import open_runtime
from agentstated.runtimes.procfs.process_table import conmon_options, parent_of
from tests.rig.engine import docker
from tests.rig.exits import Script
from tests.rig.host import PROJECT, UID
from tests.rig.waiting import until


def checks(cli):
    return {c["name"]: f"{c['result']}: {c['detail']}" for c in json.loads(cli("doctor", "--json").stdout)}


@pytest.mark.parametrize(("kind", "flags"), [("podman", []), ("podman-rootless", ["--user"])])
def test_podman_is_found_and_is_exposed_until_it_has_the_hook(private_engine, cli, kind, flags):
    podman, as_user = private_engine(kind), bool(flags)
    cli.use(podman, as_user=as_user)
    cli.env |= {"DOCKER_HOST": None, "XDG_CONFIG_HOME": None}
    usual = podman.machine.path(f"/run/user/{UID}/podman" if as_user else "/run/podman")
    usual.mkdir(exist_ok=True)
    (usual / "podman.sock").symlink_to(podman.host.removeprefix("unix://"))
    early = podman.containers.run("--rm")
    assert "hook is not installed" in checks(cli)["engine"]
    install = [*cli.prefix, PROJECT / "deploy/install-podman-hook", *flags]
    subprocess.run(install, env=cli.environment(), check=True)
    podman.restart()
    late = podman.containers.run("--rm")
    found = checks(cli)
    assert found["engine"].startswith("ok: Podman")
    assert "exposed" in found[f"container {early}"]
    assert found[f"container {late}"].startswith("ok: direct")

    bundle = conmon_options(late.pid, "-b")[0]
    lock = os.open(f"/proc/{parent_of(late.pid)}/root{bundle}", os.O_RDONLY)
    fcntl.flock(lock, fcntl.LOCK_SH)
    os.kill(late.pid, signal.SIGKILL)
    waiter = re.compile(rf"-> FLOCK .*:{os.fstat(lock).st_ino} ")
    until(lambda: waiter.search(Path("/proc/locks").read_text()), what="the hook to wait for our lock")
    os.close(lock)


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
