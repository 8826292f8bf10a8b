"""The fixtures that docs/testing.md describes."""

import os
import shutil
import subprocess
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest

from agentstated.cli.main import main
from tests.rig import images, servers, tools, waiting
from tests.rig.agents import Agent, Stored
from tests.rig.codex import CodexModel
from tests.rig.containers import Containers, new_label
from tests.rig.engine import PrivateEngine, docker
from tests.rig.model import Model
from tests.rig.product import Cli, Daemon
from tests.rig.wire import Wire

FAILED = pytest.StashKey[bool]()


def pytest_configure():
    # Docker's contexts and plugins, and Playwright's browsers, are found through the real home.
    os.environ.setdefault("DOCKER_CONFIG", str(Path.home() / ".docker"))
    os.environ.setdefault("PLAYWRIGHT_BROWSERS_PATH", str(Path.home() / ".cache/ms-playwright"))
    for name in list(os.environ):
        if name.startswith(("AWS_", "AGENTSTATED_", "XDG_", "CLAUDE", "ANTHROPIC_", "CODEX_", "OPENAI_")):
            del os.environ[name]
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    os.environ["no_proxy"] = os.environ["NO_PROXY"] = "127.0.0.1,localhost"


def pytest_report_header():
    minio = shutil.which("minio") or os.environ.get("CI")
    question = ("info", "--format", "{{.ServerVersion}}, {{.Driver}}, cgroup v{{.CgroupVersion}}")
    engine = shutil.which("docker") and docker(*question, check=False)
    return [
        "S3: MinIO" if minio else "S3: minio is not installed, so moto's server takes its place",
        f"Engine: {engine.stdout.decode().strip() if engine and not engine.returncode else 'none'}",
    ]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome, report.longrepr = "failed", f"CI must run every test: {report.longrepr}"
    if report.failed:
        item.stash[FAILED] = True
    return report


@pytest.fixture(scope="session", autouse=True)
def _session_home(tmp_path_factory):
    home = tmp_path_factory.mktemp("homes")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", str(home))
        yield home


@pytest.fixture(autouse=True)
def _own_home(_session_home, monkeypatch):
    home = tempfile.mkdtemp(dir=_session_home)
    monkeypatch.setenv("HOME", home)
    if os.path.exists("/etc/agentstated/config.toml"):
        # A user's file hides the system's.
        Path(home, ".config/agentstated").mkdir(parents=True)
        Path(home, ".config/agentstated/config.toml").touch()


@pytest.fixture(scope="session")
def until():
    return waiting.until


@pytest.fixture(scope="session")
def require():
    return tools.require


@pytest.fixture(scope="session")
def moto_server(tmp_path_factory):
    with servers.Moto(tmp_path_factory.mktemp("moto")) as server:
        yield server


@pytest.fixture(scope="session")
def minio_server(tmp_path_factory):
    tools.require("minio")
    with servers.Minio(tmp_path_factory.mktemp("minio")) as server:
        yield server
    shutil.rmtree(server.folder, ignore_errors=True)


@pytest.fixture(scope="session")
def s3_server(request):
    return request.getfixturevalue(
        "minio_server" if shutil.which("minio") or os.environ.get("CI") else "moto_server"
    )


@pytest.fixture
def sign_in(monkeypatch):
    """Give this process the credentials and endpoint of a bucket."""

    def sign_in(bucket):
        for name, value in bucket.aws_env.items():
            monkeypatch.setenv(name, value)
        return bucket

    return sign_in


@pytest.fixture
def s3(s3_server, sign_in):
    return sign_in(s3_server.bucket())


@pytest.fixture
def moto(moto_server, sign_in):
    return sign_in(moto_server.bucket())


@pytest.fixture
def wire(s3, sign_in):
    with Wire(s3) as wire:
        sign_in(wire.bucket)
        yield wire


@pytest.fixture(scope="session")
def _docker():
    tools.require("docker")
    if subprocess.run(["ldd", tools.require("busybox")], capture_output=True, check=False).returncode == 0:
        tools.unavailable("busybox is not the static build")
    tools.require("git")
    if docker("version", check=False).returncode:
        tools.unavailable("the Docker engine does not answer")


@pytest.fixture(scope="session")
def busybox(_docker):
    return images.image("busybox")


@pytest.fixture(scope="session")
def gnu(_docker):
    return images.image("gnu")


@pytest.fixture(scope="session")
def bare(_docker):
    return images.image("bare")


@pytest.fixture
def label():
    return new_label()


@pytest.fixture
def containers(_docker, label):
    containers = Containers(label)
    yield containers
    containers.remove_all()


@pytest.fixture
def private_engine(_docker, label):
    with ExitStack() as cleanup:

        def start(kind="docker", **settings):
            tools.require_engine(kind)
            engine = cleanup.enter_context(PrivateEngine(kind, **settings))
            engine.containers = Containers(label, engine.host)
            return engine

        yield start


@pytest.fixture(scope="session")
def _model_holder(_docker):
    """Only root can listen in a container's network. Others use the host's loopback."""
    containers = Containers()
    yield containers.run() if os.geteuid() == 0 else None
    containers.remove_all()


@pytest.fixture
def model(_model_holder):
    with Model(_model_holder) as model:
        yield model


@pytest.fixture
def codex(_model_holder):
    with CodexModel(_model_holder) as model:
        yield model


@pytest.fixture
def cli(label):
    # pytest's own folders are too deep for the path of a unix socket.
    with tempfile.TemporaryDirectory(prefix="as-", ignore_cleanup_errors=True) as folder:
        yield Cli(folder, label)


@pytest.fixture
def daemon(cli, request):
    started = []

    def start(*args, **options):
        started.append(Daemon(cli, cli.folder / f"daemon-{len(started)}.log", *args, **options))
        return started[-1]

    yield start
    for daemon in started:
        daemon.kill()
        if request.node.stash.get(FAILED, False):
            print(f"--- {daemon.log_path.name}\n{daemon.log()[-20000:]}")


@pytest.fixture
def agent(tmp_path):
    return Agent(tmp_path / "root").say()


@pytest.fixture
def command(cli, monkeypatch):
    """Runs a command in this process, which is far quicker than `cli`."""

    def run(*args):
        with monkeypatch.context() as patch:
            for name, value in cli.env.items():
                patch.setenv(name, str(value))
            return main([*map(str, args)])

    return run


@pytest.fixture
def sync(cli, command):
    def run(agent, *args, expect=0):
        assert command("sync", "--root", agent.root, *args) == expect
        return Stored(cli, agent.id)

    return run


@pytest.fixture
def stored(cli, until):
    """Waits until the session's newest state meets a condition, and returns it."""

    def wait(agent, condition=lambda _: True):
        return until(lambda: (found := Stored.find(cli, agent.id)) and condition(found) and [found])[0]

    return wait
