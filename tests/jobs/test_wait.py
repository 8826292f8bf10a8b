"""`wait` and `run --json`, which tell a backend that a turn is stored."""

import json

import pytest

from agentstated import config
from agentstated.errors import Exit, NoDaemonError
from agentstated.jobs import wait
from agentstated.review.api import Reader
from tests.jobs.scripts import AGENT, SESSION
from tests.rig.agents import unpacked
from tests.rig.waiting import until

LABELS = {"agentstated.workspace": "w", "agentstated.restore": "latest"}


@pytest.fixture
def reader(cli):
    return Reader(str(cli.store), state_dir=str(cli.state_dir))


@pytest.mark.parametrize("turns", [2, pytest.param(30, marks=pytest.mark.soak)])
def test_each_turn_under_one_name_is_in_the_store_when_wait_returns(
    turns, cli, daemon, containers, reader, label
):
    daemon()
    name, other_host = label.replace("=", "-"), Reader(str(cli.store), state_dir=str(cli.folder / "other"))
    for turn in range(turns):
        box = containers.run("--rm", name=name, labels=LABELS, command=AGENT + f"say turn-{turn}")
        if turn % 2:
            until(lambda box=box: box.docker("inspect", check=False).returncode)
        ending = reader.wait(name, timeout=60)
        assert (ending.container, ending.complete) == (box.id, True)
        assert [event.text for event in other_host.session("latest").events(tail=1)] == [f"turn-{turn}"]
        until(lambda box=box: box.docker("inspect", check=False).returncode)
    (session,) = cli.json("wait", box.id[:12])["sessions"]
    assert (session["id"], session["workspace"], session["complete"]) == (SESSION, "w", True)
    cli.ok("verify", SESSION, "--head", session["digest"])
    cli.ok("rm", SESSION)
    assert session["digest"].encode() not in unpacked(cli.state_dir / "endings")
    assert cli("wait", name).returncode == cli("wait", "never-was").returncode == Exit.NOT_FOUND


def test_an_end_that_nobody_read_is_reported_incomplete(cli, daemon, containers):
    running = daemon()
    box = containers.run(command=AGENT + "say hi; sleep 600")
    empty = containers.run(command="exit 0")
    assert cli("wait", empty).returncode == Exit.NOT_FOUND
    until(lambda: cli.json("ls"))
    assert cli("wait", box, "--timeout", "0").returncode == 124
    running.stop()
    box.remove()
    daemon()
    done = cli("wait", box, "--json")
    assert done.returncode == Exit.PARTIAL
    assert [(each["id"], each["complete"]) for each in json.loads(done.stdout)["sessions"]] == [
        (SESSION, False)
    ]


def test_it_does_not_wait_for_a_capture_that_will_never_come(cli, containers, monkeypatch, command):
    monkeypatch.setattr(wait, "_GRACE", 0)
    box = containers.run(command=AGENT + "say hi")
    with pytest.raises(NoDaemonError):
        wait.wait(config.load(env=cli.environment()), box.name)
    assert command("wait", containers.run(labels={"agentstated.enable": "false"})) == Exit.USAGE
    box.wait()
    assert command("sync", box) == command("wait", box) == Exit.OK


def test_run_ends_its_output_with_what_wait_says(cli, containers):
    done = cli("run", "--json", "--", *containers.arguments(command=AGENT + "say hi; printf answer; exit 7"))
    output, line = done.stdout.splitlines()
    told = json.loads(line)
    assert (done.returncode, output, told.pop("exit_code"), told.pop("error")) == (7, "answer", 7, None)
    assert told["complete"] and [session["id"] for session in told["sessions"]] == [SESSION]
    assert cli.json("wait", told["container"]) == told
