"""Finding the engine, and staying connected to it."""

import json
import os
import shutil
import socketserver
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler

import pytest

from agentstated.errors import EngineError
from agentstated.runtimes.docker import address
from agentstated.runtimes.docker.server_process import ServerProcess, SocketUnit, server_process
from agentstated.runtimes.factory import open_runtime
from tests.rig.engine import docker


class OneVersion(BaseHTTPRequestHandler):
    """An engine with no containers, which accepts only the API version that it names."""

    def do_GET(self):
        accepted = self.path == "/_ping" or self.path.startswith(f"/v{self.server.version}/")
        self.send_response(200 if accepted else 400)
        self.send_header("Api-Version", self.server.version)
        self.end_headers()
        self.wfile.write(b"[]" if accepted else b'{"message": "client version is too old"}')

    def log_message(self, *_):
        pass


@pytest.fixture
def stub(tmp_path, monkeypatch):
    with socketserver.ThreadingUnixStreamServer(str(tmp_path / "s"), OneVersion) as server:
        server.version, server.url = "1.41", f"unix://{tmp_path}/s"
        monkeypatch.setenv("DOCKER_HOST", server.url)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_an_upgraded_engine_gets_its_own_api_version_at_the_next_subscription(stub):
    runtime = open_runtime("host")
    runtime.events().close()
    stub.version = "1.52"
    with pytest.raises(EngineError, match="too old"):
        runtime.containers()
    runtime.events().close()
    assert runtime.containers() == {}


def test_the_docker_commands_context_is_followed(stub, tmp_path, monkeypatch):
    monkeypatch.delenv("DOCKER_HOST")
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    (tmp_path / "config.json").write_text("{}")
    docker("context", "create", "other", f"--docker=host={stub.url}")
    monkeypatch.setenv("DOCKER_CONTEXT", "other")
    assert address.find().url == stub.url
    monkeypatch.setenv("DOCKER_CONTEXT", "absent")
    with pytest.raises(EngineError, match="docker context ls"):
        address.find()
    monkeypatch.delenv("DOCKER_CONTEXT")
    (tmp_path / "config.json").write_text(json.dumps({"currentContext": "other"}))
    assert address.find().url == stub.url


def test_an_ssh_address_reaches_the_engine_through_the_ssh_command(containers, tmp_path, monkeypatch):
    box, engine = containers.run("--tmpfs", "/tmp"), address.find().url
    box.write("/tmp/a", "text")
    # It stands in for ssh by running the remote command here.
    (ssh := tmp_path / "ssh").write_text(
        f'#!/bin/sh\necho "$@" > {tmp_path}/words\nshift 7\nDOCKER_HOST={engine} exec "$@"\n'
    )
    ssh.chmod(0o755)
    with monkeypatch.context() as patch:
        patch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
        patch.setenv("DOCKER_HOST", "ssh://me@engine.invalid:2222")
        runtime = open_runtime("host")
        with runtime.attach(runtime.inspect(box.id)) as access:
            access.found_state()
            assert (access.way, access.filesystem.read("/tmp/a", 9)) == ("exec", b"text")
        runtime.close()
        patch.setenv("DOCKER_HOST", "ssh://engine.invalid:port")
        with pytest.raises(EngineError, match="ssh://user@host"):
            open_runtime("host")
    assert (tmp_path / "words").read_text() == "-T -p 2222 -l me -- engine.invalid docker system dial-stdio\n"


def test_the_process_that_answers_is_told_from_the_one_that_made_the_socket(stub, tmp_path):
    assert server_process(f"{tmp_path}/s") == ServerProcess(os.getpid(), activated=False)
    answer = "import socket; c, _ = socket.socket(fileno=0).accept(); c.recv(99); c.send(b'HTTP/1.0 200 OK')"
    with (
        socketserver.UnixStreamServer(f"{tmp_path}/unit", OneVersion) as unit,
        subprocess.Popen([sys.executable, "-c", answer], stdin=unit.socket) as engine,
    ):
        assert server_process(f"{tmp_path}/unit") == ServerProcess(engine.pid, activated=True)


def test_a_socket_unit_is_left_alone_until_another_dockerd_runs(tmp_path, monkeypatch):
    # Under another name, since real engines may be running.
    monkeypatch.setattr("agentstated.runtimes.docker.server_process._DOCKERD", name := f"d{os.getpid()}")
    command = [shutil.copy(shutil.which("cat"), tmp_path / name)]
    with subprocess.Popen(command, stdin=subprocess.PIPE) as first:
        unit, plain = (SocketUnit(ServerProcess(first.pid, activated)) for activated in (True, False))
        assert not unit.would_start_engine
        unit.disconnected()
        plain.disconnected()
        assert (unit.would_start_engine, plain.would_start_engine) == (True, False)
    assert unit.would_start_engine
    with subprocess.Popen(command, stdin=subprocess.PIPE):
        assert not unit.would_start_engine
