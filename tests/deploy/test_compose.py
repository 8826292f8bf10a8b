"""The Dockerfile and the Compose file, on images made of this machine's programs."""

import os
import subprocess
import sys
import tarfile
from importlib import metadata
from pathlib import Path

import pytest
import yaml
from packaging.requirements import Requirement

from tests.deploy.machine import OFFLINE_PIP, PYTHON, ROOT
from tests.deploy.test_systemd import AGENT
from tests.rig.engine import docker
from tests.rig.processes import free_port
from tests.rig.waiting import until

pytestmark = pytest.mark.other_stores

SESSION = "0b9f6c1e-6a57-4c1b-9d0e-3f2a7c5d8e41"


def needed_by(*names):
    """These distributions, and all that they depend on."""
    found = list(names)
    for name in found:
        for requirement in map(Requirement, metadata.requires(name) or ()):
            wanted = not requirement.marker or requirement.marker.evaluate({"extra": ""})
            if wanted and requirement.name not in found:
                found.append(requirement.name)
    return found


@pytest.fixture
def python_image(require, busybox, tmp_path, label):
    """Stands in for the public one, with our libraries already installed."""
    standard = f"/usr/lib/python3.{sys.version_info.minor}"
    socat = Path(require("socat")).resolve()
    linked = subprocess.getoutput(
        f"ldd {require(PYTHON)} {standard}/lib-dynload/*.so /usr/lib/*/libstdc++.so.6 {socat}"
    )
    paths = {word.rstrip(":") for word in linked.split() if word.startswith("/")}
    files = {path: path for path in (*paths, *map(str, Path(standard).rglob("*.py")))}
    packages = f"/usr/local/lib/{Path(standard).name}/dist-packages"
    for name in set(needed_by("agentstated", "hatchling", "pip")) - {"agentstated"}:
        for file in metadata.files(name):
            other_service = file.match("botocore/data/*/*/*") and file.parts[2] != "s3"
            if file.parts[0] != ".." and file.suffix != ".pyc" and not other_service:
                files[f"{packages}/{file}"] = file.locate()
    with tarfile.open(tmp_path / "files.tar", "w", dereference=True) as tar:
        for path, source in files.items():
            tar.add(source, path)
    (tmp_path / "Dockerfile").write_text(f"""
        FROM {busybox}
        USER root
        ADD files.tar /
        RUN ln -s {PYTHON} /bin/python; \\
            printf '#!/bin/sh\\nexec python -m pip "$@"' >/bin/pip; chmod +x /bin/pip
        ENV {" ".join(f"{name}={value}" for name, value in OFFLINE_PIP.items())}
    """)
    tag = f"agentstated-test-python:{label[-16:]}"
    docker("build", "--network=none", "--tag", tag, tmp_path)
    yield tag
    docker("rmi", tag)


@pytest.fixture
def compose(require, python_image, busybox, tmp_path, label):
    client = {
        "build": {"args": {"BASE": python_image}, "network": "none"},
        "environment": {"AGENTSTATED_ONLY_LABEL": label, "AWS_EC2_METADATA_DISABLED": "true"},
    }
    override = tmp_path / "override.yaml"
    s3 = {
        "image": python_image,
        "entrypoint": [str(Path(require("socat")).resolve())],
    }
    seaweedfs = {
        "image": busybox,
        "user": "root",
        "entrypoint": ["weed"],
        "volumes": [f"{require('weed')}:/bin/weed:ro"],
    }
    socket = os.environ.get("DOCKER_HOST", "unix:///var/run/docker.sock").removeprefix("unix://")
    daemon = client | {"volumes": [{"type": "bind", "source": socket, "target": "/var/run/docker.sock"}]}
    services = {"daemon": daemon, "bucket": client, "s3": s3, "seaweedfs": seaweedfs}
    override.write_text(yaml.safe_dump({"services": services}))
    command = [
        require("docker-compose"),
        "-p",
        label[-16:],
        "-f",
        ROOT / "deploy/compose.yaml",
        "-f",
        override,
    ]
    env = os.environ | {"S3_SECRET": label[-16:], "S3_PORT": str(free_port())}

    def compose(*args, check=True):
        done = subprocess.run([*command, *args], env=env, capture_output=True, text=True, check=False)
        assert not (check and done.returncode), done.stdout + done.stderr
        return done.stdout

    yield compose
    print(compose("logs", "daemon", "bucket", check=False))
    compose("down", "--volumes", "--rmi=local")


@pytest.mark.timeout(600)
def test_the_daemon_in_its_container_captures_and_restores_directly(compose, containers):
    def ask(*args):
        return compose("exec", "-T", "daemon", "agentstated", *args, check=False)

    compose("up", "--detach", "--build")
    until(lambda: " healthy" in ask("status"), 60)
    server = compose("exec", "-T", "seaweedfs", "ls", "/sys/class/net")
    assert not [name for name in server.split() if name.startswith("eth")]
    listening = compose("exec", "-T", "s3", "netstat", "-tln").splitlines()[2:]
    assert [line.split()[3] for line in listening if "127.0.0.11" not in line] == ["0.0.0.0:8333"]
    assert "403" in compose(
        "exec", "-T", "s3", "sh", "-c", "wget -qO- http://127.0.0.1:8333/agents 2>&1 || :"
    )
    labels = {"agentstated.workspace": "w"}
    box = containers.run("--rm", command=AGENT, env={"SESSION": SESSION}, labels=labels)
    until(lambda: SESSION in ask("status"))
    assert f"{box}: direct access" in ask("doctor")
    box.stop()
    until(lambda: ask("cat", SESSION, "/workspaces/demo/last-300") == "300\n")

    compose("stop", "daemon")
    compose("down", "--timeout=1")
    compose("up", "--detach")
    until(lambda: " healthy" in ask("status"), 60)
    target = containers.run(labels=labels | {"agentstated.restore": "latest"}, user="other")
    until(lambda: target.exists("/tmp/.agentstated-restored"), 60)
    assert target.sh("cat notes.txt") == "private\n"
