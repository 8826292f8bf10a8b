"""What must hold on every engine, with no set-up beyond the README's.

The soaks repeat a case SOAK_RUNS times (50 by default). Give pytest `-s` to see their tallies.
"""

import json
import uuid
from collections import Counter

import pytest

from tests.rig.agents import WORK, Stored
from tests.rig.engine import docker
from tests.rig.exits import Script, each
from tests.rig.model import tool
from tests.rig.scene import soak_size
from tests.rig.waiting import until

RUNS = soak_size("RUNS", 50)
BURST = 1500
HYBRID = {"agentstated.workspace": "w", "agentstated.restore": "latest"}
ENDINGS = {"--rm": ["--rm"], "--rm -t": ["--rm", "--tty"]}
STATE = ("/home/agent", "/tmp", WORK)
PLACES = {
    "root": [],
    # Podman refuses the option `uid`.
    "tmpfs": ["--read-only", *(f"--tmpfs={path}:mode=1777" for path in STATE)],
    "volumes": [f"--volume={path}" for path in STATE],
}


def repeated(quick):
    """A few times in the ordinary tests, and RUNS times in the soak."""
    soak = pytest.param(RUNS, id="soak", marks=[pytest.mark.soak, pytest.mark.timeout(1800)])
    return pytest.mark.parametrize("runs", [pytest.param(quick, id="quick"), soak])


def settle(running):
    """Wait until the daemon has finished with every container, and the store has everything."""
    until(lambda: not (status := running.ask())["containers"] and not status["spool"]["objects"], 60)


def report(request, tally):
    print(f"\n{request.node.name}:", "; ".join(f"{n} {' '.join(case)}" for case, n in sorted(tally.items())))


class Turns:
    """One session over several containers. Each turn prints what it finds, and then adds a line."""

    def __init__(self):
        self.script, self.count = Script(), 0

    def next(self):
        """The turn's command, and what it prints if the last turn's files were there from the start."""
        expected = f"{self.count}\n{self.count}\n1000:1000 600\n" if self.count else ""
        self.count += 1
        # `read` is built into the shell, so nothing comes before this look.
        look = "read turn < notes/turn; echo $turn; wc -l < $t; stat -c '%u:%g %a' notes/turn; "
        work = (
            f"umask 077; mkdir -p notes ${{t%/*}}; echo {self.count} > notes/turn; {self.script.say('more')}"
        )
        return f"t={self.script.transcript}; {look if expected else ''}{work}", expected

    def assert_one_history(self, cli):
        (row,) = cli.json("ls")
        assert (row["id"], row["branches"], row["state"]) == (self.script.id, 1, "closed")
        assert Stored(cli.reader(), self.script.id)["notes/turn"] == f"{self.count}\n".encode()


@repeated(1)
def test_the_last_write_after_a_burst_of_files_is_stored(cli, daemon, containers, runs, request):
    running, tally = daemon(), Counter()
    for _ in range(runs):
        scripts = {ending: Script(BURST) for ending in ENDINGS}
        boxes = [containers.run(*ENDINGS[e], command=script.until_told()) for e, script in scripts.items()]
        until(lambda: sum(len(box["sessions"]) for box in running.ask()["containers"]) == len(ENDINGS))
        assert [box["exposure"] for box in running.ask()["containers"]] == [None] * len(ENDINGS)
        each(lambda box: box.kill("USR1"), boxes)
        settle(running)
        tally.update((script.verdict(cli.reader()), "with", e) for e, script in scripts.items())
    report(request, tally)
    assert tally == {("whole", "with", ending): runs for ending in ENDINGS}
    assert running.ask()["problems"] == []


@repeated(2 * len(PLACES))
def test_a_session_is_there_for_the_first_instruction(cli, daemon, containers, runs, request):
    running, turns, tally = daemon(), Turns(), Counter()
    while tally.total() < runs:
        command, expected = turns.next()
        place = list(PLACES)[tally.total() % len(PLACES)]
        labels = HYBRID | {"agentstated.workspace": turns.script.id}
        arguments = containers.arguments("--rm", *PLACES[place], labels=labels, command=command)
        done = docker("run", *arguments, host=containers.host, check=False)
        if (done.returncode, done.stdout.decode()) != (0, expected):
            print(f"turn {turns.count} on {place} expected {expected!r}: {done}")
            tally["missed", "on", place] += 1
            # A new session, so that one miss is counted once.
            turns = Turns()
        elif expected:
            tally["restored", "on", place] += 1
    settle(running)
    report(request, tally)
    assert {verdict for verdict, *_ in tally} == {"restored"}
    turns.assert_one_history(cli)


def test_run_restores_and_stores_with_no_daemon(cli, containers):
    turns = Turns()
    for flags in PLACES.values():
        command, expected = turns.next()
        arguments = containers.arguments(*flags, command=command)
        assert cli.ok("run", "--workspace", "w", "--restore", "latest", "--", *arguments) == expected
    turns.assert_one_history(cli)


def test_exec_access_captures_and_restores(cli, daemon, containers):
    cli.env["AGENTSTATED_ACCESS"] = "exec"
    running, turns, labels = daemon(), Turns(), {"agentstated.workspace": "w"}
    first = containers.run(labels=labels)
    first.sh(turns.next()[0])
    until(lambda: (found := Stored.find(cli.reader(), turns.script.id)) and "notes/turn" in found)
    assert [box["access"] for box in running.ask()["containers"]] == ["exec"]
    first.stop()
    settle(running)
    assert running.stop() == 0

    command, expected = turns.next()
    second = containers.create(labels=labels, command=command)
    cli.ok("restore", "latest", second.name)
    assert second.docker("start", "--attach").stdout.decode() == expected
    cli.ok("sync", second.name)
    turns.assert_one_history(cli)


def test_owners_are_right_between_stopped_containers(cli, containers):
    turns = Turns()
    source = containers.run(user=0)
    source.sh(turns.next()[0], user=1000)
    source.kill()
    source.wait()
    cli.ok("sync", source.name)
    project = turns.script.transcript.rpartition("/")[0]
    for flags in ({"user": 0}, {}):
        target = containers.run(**flags)
        target.sh(
            f"mkdir -p {project} notes; echo 1 > notes/turn; chmod 600 notes/turn; touch {project}/x", user=0
        )
        target.kill()
        target.wait()
        cli.ok("restore", turns.script.id, target.name)
        owners = target.start().sh(f"stat -c %u {project} {turns.script.transcript} notes notes/turn", user=0)
        assert owners.split() == ["1000"] * 4


def test_the_real_cli_resumes_turn_after_turn(cli, daemon, containers, model):
    running, session = daemon(), str(uuid.uuid4())
    model.on("TURN", tool("Bash", command="echo x >> tally; echo count-$(wc -l < tally)."), "Done.")
    for number, flags in enumerate([["--rm"], ["--rm", "--init"], ["--rm"]], 1):
        command = model.command(f"TURN-{number}.", "--session-id" if number == 1 else "--resume", session)
        arguments = containers.arguments(*flags, *model.docker_args, labels=HYBRID, command=command)
        assert json.loads(docker("run", *arguments, host=containers.host).stdout)["session_id"] == session
        said = model.last_conversation()
        assert all(f"TURN-{turn}." in said and f"count-{turn}." in said for turn in range(1, number + 1))
    settle(running)
    (row,) = cli.json("ls")
    assert (row["id"], row["branches"], row["state"]) == (session, 1, "closed")
    assert running.ask()["problems"] == []
    cli.ok("doctor")
