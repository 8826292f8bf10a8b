"""`sidecar` with no cluster: folders stand for a pod's volumes, and signals for the kubelet."""

import signal
import subprocess

import pytest

from agentstated.runtimes.sidecar import SidecarAccess
from tests.rig.agents import WORK, Agent, Stored, unpacked
from tests.rig.codex import Thread
from tests.rig.processes import Background
from tests.rig.product import EXECUTABLE
from tests.rig.simulation import SimulatedAccess, Simulation

TOKEN = "Zq8xW3vK5mN2pL7rT4yB9cD6"


class Pod:
    def __init__(self, cli, folder, session=None):
        self.cli, self.folder = cli, folder
        self.agent = Agent(folder / "root", session=session)
        self.ready = folder / "ready"
        self.sidecar = None

    def start(self, *args, env=None, wait=True):
        self.ready.unlink(missing_ok=True)
        command = [EXECUTABLE, "sidecar", "--root", self.agent.root, "--workspace", "shop", *args]
        command += ["--ready-file", self.ready, "--state-dir", self.folder / "state"]
        self.sidecar = Background(command, self.folder / "log", env=self.cli.environment(env))
        if wait:
            self.sidecar.wait_until(self.ready.exists)
        return self.agent

    def end(self):
        assert self.sidecar.stop() == 0, self.sidecar.log()
        return Stored(self.cli, self.agent.id)


@pytest.fixture
def pod(cli, tmp_path):
    pods = []

    def new(session=None):
        pods.append(Pod(cli, tmp_path / f"pod{len(pods)}", session))
        return pods[-1]

    yield new
    for each in pods:
        each.sidecar.kill()


def test_successive_pods_make_one_history_and_only_the_agents_variables_fill_masks(pod, cli, stored):
    first = pod()
    agent = first.start("--restore", "latest", env={"AGENT_DEPLOY_TOKEN": TOKEN})
    agent.say("one").use_write("deploy.sh", f"login {TOKEN}")
    stored(agent, lambda found: "deploy.sh" in found)
    agent.write("last", "at the end")
    assert first.end()["last"] == b"at the end"
    assert TOKEN.encode() not in unpacked(cli.store)

    second = pod(agent.id)
    agent = second.start("--restore", "latest")
    assert agent.path("deploy.sh").read_text() == f"login {TOKEN}"
    agent.say("two").path("last").unlink()
    found = second.end()
    assert len(found.session.branches) == 1 and "last" not in found and not found.summary.gaps
    assert b"one" in found[agent.transcript] and b"two" in found[agent.transcript]
    assert TOKEN.encode() not in unpacked(cli.store)

    # This one lacks the key, and its own variable of that name is not the agent's.
    env = {"DEPLOY_TOKEN": TOKEN, "AGENTSTATED_SECRETS_KEY_FILE": cli.folder / "other.key"}
    agent = pod().start("--restore", "latest", env=env)
    assert agent.path("deploy.sh").read_text() == "login " + "*" * len(TOKEN)


def test_a_restarted_sidecar_restores_nothing_again_and_keeps_what_it_missed(pod):
    first = pod()
    first.start(env={"OWN_TOKEN": TOKEN}).say().write("old", TOKEN)
    assert TOKEN.encode() not in first.end()["old"]
    second = pod(first.agent.id)
    agent = second.start("--restore", "latest")
    second.sidecar.kill()
    agent.say("unwatched").write("new", "kept")
    agent.path("old").unlink()
    second.start("--restore", "latest")
    assert not agent.path("old").exists()
    found = second.end()
    assert found["new"] == b"kept" and "old" not in found and len(found.session.branches) == 1


def test_an_init_containers_clone_is_the_base(pod):
    def cloned(new):
        subprocess.run(["git", "clone", "-q", origin, new.agent.path(".")], check=True)
        return new

    first = pod()
    origin = first.folder / "origin"
    script = "git init -q .; echo 1 | tee a b c; git add .; git -c user.name=a -c user.email=a@b commit -qm a"
    origin.mkdir()
    subprocess.run(script, shell=True, cwd=origin, check=True, stdout=subprocess.DEVNULL)
    agent = cloned(first).start().say()
    agent.write("a", "changed")
    agent.path("b").unlink()
    assert "c" not in first.end()
    agent = cloned(pod()).start("--restore", "latest")
    status = subprocess.check_output(["git", "status", "--short"], cwd=agent.path("."), text=True)
    assert status == " M a\n D b\n"


def test_a_failed_restore_keeps_the_agent_from_starting_and_says_why(pod):
    new = pod()
    new.ready.touch()
    new.start("--restore", "0badc0de", wait=False)
    assert new.sidecar.process.wait(60) == 4
    assert not new.ready.exists()
    assert "the agent is not started" in new.sidecar.log() and "0badc0de" in new.sidecar.log()


def test_a_store_that_refuses_starts_no_agent_and_one_that_fails_at_the_end_is_waited_for(
    pod, cli, wire, until
):
    cli.env |= wire.env
    new = pod()
    wire.fail(403, None, code="AccessDenied")
    new.start(wait=False)
    assert new.sidecar.process.wait(60) and not new.ready.exists()
    wire.heal()
    agent = new.start()
    wire.fail(503, None, method="PUT")
    wire.clear()
    agent.say("kept")
    new.sidecar.signal(signal.SIGTERM)
    until(lambda: len(wire.seen("PUT")) > 1)
    wire.heal()
    assert b"kept" in new.end()[agent.transcript]


def test_the_last_words_are_committed_before_the_last_full_scan(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(SimulatedAccess, "dies_with_container", SidecarAccess.dies_with_container)
    sim = Simulation(cli, tmp_path)

    def scenario():
        sim.agent.say()
        yield 5
        # No event names a file in a folder that is not watched, so only a scan finds it.
        sim.access._watched.discard(WORK)
        sim.agent.say("last words").write("unannounced")

    sim.follow(scenario())
    last = sim.stored()
    before = Stored(cli, sim.agent.id, at=str(last.state.point.sequence - 1))
    assert b"last words" in before[sim.agent.transcript]
    assert "unannounced" in last and "unannounced" not in before


def test_codex_and_its_set_up_pass_from_pod_to_pod(pod):
    first = pod()
    thread = first.agent = Thread(first.start().root).say("one")
    thread.run("edit", writes={"a.txt": "kept", f"{thread.config}/config.toml": 'model = "mine"'}).reply()
    assert first.end()["a.txt"] == b"kept"
    agent = pod().start("--restore", "latest")
    for path in (thread.transcript, "a.txt", f"{thread.config}/config.toml"):
        assert agent.path(path).read_bytes() == thread.path(path).read_bytes()
