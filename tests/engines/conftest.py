"""Here `containers`, `model`, `cli` and `daemon` use a private engine, and each test runs on every kind."""

import pytest

from agentstated.runtimes.procfs.exit_delay import DEFAULT_HOOKS, HOOK
from tests.rig import tools
from tests.rig.containers import Containers
from tests.rig.engine import KINDS, PrivateEngine
from tests.rig.host import PROJECT
from tests.rig.model import Model

# agentstated runs as root beside every kind, and also as the user of a rootless one.
SETUPS = {name: (name, False) for name in KINDS}
SETUPS |= {f"{name}-as-user": (name, True) for name, kind in KINDS.items() if kind.rootless}


@pytest.fixture(scope="module", params=sorted(SETUPS))
def setup(request):
    return SETUPS[request.param]


@pytest.fixture(scope="module")
def engine(setup, _docker):
    tools.require_engine(setup[0])
    with PrivateEngine(setup[0]) as engine:
        # As deploy/install does.
        engine.machine.write(f"{DEFAULT_HOOKS}/{HOOK}", (PROJECT / "deploy/podman-hook.json").read_text())
        yield engine


@pytest.fixture
def containers(engine, label):
    containers = Containers(label, engine.host)
    yield containers
    containers.remove_all()


@pytest.fixture
def model(engine):
    holders = Containers(host=engine.host)
    with Model(holders.run()) as model:
        yield model
    holders.remove_all()


@pytest.fixture
def cli(cli, engine, setup):
    cli.use(engine, as_user=setup[1])
    return cli
