"""What a container writes in its last instant is stored, however it ends.

The soak repeats each case SOAK_RUNS times (200 by default). Give pytest `-s` to see its tallies.
"""

import os
import re
from collections import Counter
from contextlib import closing, nullcontext
from pathlib import Path
from signal import SIGCONT, SIGSTOP

import docker as docker_api
import pytest

from agentstated.daemon import control
from tests.rig import images
from tests.rig.agents import Stored
from tests.rig.engine import docker
from tests.rig.exits import BURST, FILESYSTEMS, OUT_OF_MEMORY, Compose, Script, each, memory_limit, signal
from tests.rig.scene import Boxed
from tests.rig.tools import require, require_root
from tests.rig.waiting import until

RUNS = int(os.environ.get("SOAK_RUNS", "200"))
EXITS = ["rm", "rm-t", "rm-f", "kill", "oom", "compose-down"]
# Ending from outside comes after the writes: the container says when they are done.
WRITTEN = "echo written; sleep 2147483647"


class Exits:
    def __init__(self, cli, containers):
        self.cli, self.containers = cli, containers

    def status(self):
        return control.ask(str(self.cli.state_dir), {"ask": "status"})

    def start(self, scripts, *flags, then="exit 0"):
        return each(lambda script: self.containers.run(*flags, command=script.until_told(then)), scripts)

    def await_sessions(self, scripts):
        def followed():
            found = {session["id"] for box in self.status()["containers"] for session in box["sessions"]}
            return found >= {script.id for script in scripts}

        until(followed, 60)

    def verdicts(self, scripts):
        """Once the containers have gone, and the daemon has let go of them."""
        until(lambda: not docker("ps", "-aq", "--filter", f"label={self.containers.label}").stdout, 60)
        until(lambda: not (status := self.status())["containers"] and not status["spool"]["objects"], 60)

        def closed(script):
            return until(lambda: (verdict := script.verdict(self.cli)) != "open" and verdict)

        return [closed(script) for script in scripts]

    def end(self, how, filesystems, burst=0):
        """One container on each of the filesystems, which all end together."""
        scripts = [Script(burst) for _ in filesystems]
        if how == "compose-down":
            self._compose_down(scripts, filesystems)
            return self.verdicts(scripts)
        flags, then = {
            "rm": (["--rm"], "exit 0"),
            "rm-t": (["--rm", "--tty"], "exit 0"),
            "rm-f": ([], WRITTEN),
            "kill": (["--rm"], WRITTEN),
            "oom": (["--rm"], OUT_OF_MEMORY),
        }[how]

        def start(script, filesystem):
            return self.containers.run(*flags, *FILESYSTEMS[filesystem], command=script.until_told(then))

        boxes = each(lambda pair: start(*pair), zip(scripts, filesystems, strict=True))
        self.await_sessions(scripts)
        with memory_limit(boxes) if how == "oom" else nullcontext():
            if then == WRITTEN:
                each(lambda box: self._end_once_written(box, how), boxes)
            else:
                signal(boxes)
            return self.verdicts(scripts)

    def _end_once_written(self, box, how):
        """Through a connection that is already open, since starting `docker` would take many instants."""
        client = docker_api.from_env().api
        with closing(client), closing(client.logs(box.id, stream=True, follow=True)) as output:
            client.kill(box.id, "USR1")
            assert next(output) == b"written\n"
            if how == "kill":
                client.kill(box.id)
            else:
                client.remove_container(box.id, v=True, force=True)

    def _compose_down(self, scripts, filesystems):
        plugin = docker("compose", "version", check=False).returncode == 0
        program = ["docker", "compose"] if plugin else [require("docker-compose")]
        services = zip(scripts, filesystems, strict=True)
        compose = Compose(program, self.cli.folder, self.containers, images.image("busybox"), services)
        compose("up", "--detach")
        self.await_sessions(scripts)
        compose("down", "--volumes")

    def flash(self, filesystem, *flags):
        """A container that writes a whole session and exits at once."""
        script = Script()
        command = f"{script.first}; {script.last}"
        docker("run", *self.containers.arguments("--rm", *flags, *FILESYSTEMS[filesystem], command=command))
        return script


@pytest.fixture
def exits(cli, containers, daemon):
    require_root()
    exits = Exits(cli, containers)
    exits.daemon = daemon()
    return exits


def cycle(count, start=0):
    return [list(FILESYSTEMS)[number % len(FILESYSTEMS)] for number in range(start, start + count)]


@pytest.mark.parametrize("how", EXITS)
def test_the_last_write_is_stored(exits, how):
    assert exits.end(how, FILESYSTEMS) == ["whole"] * 3


def test_a_burst_of_files_just_before_the_exit_is_stored(exits):
    assert [exits.end("rm", [filesystem], BURST) for filesystem in ("root", "tmpfs")] == [["whole"]] * 2


def test_twenty_containers_exit_together(exits):
    assert exits.end("rm", cycle(20)) == ["whole"] * 20


def test_a_container_that_lives_for_milliseconds_is_caught(exits):
    # It is a race, which a busy machine may lose. Then the session is missing or marked, never false.
    def caught(filesystem, *flags):
        (verdict,) = exits.verdicts([exits.flash(filesystem, *flags)])
        assert verdict != "lost"
        return verdict == "whole"

    for case in (["root"], ["tmpfs", "--tty"], ["volumes"]):
        until(lambda case=case: caught(*case))


def test_a_container_that_outruns_a_stalled_daemon_goes_and_is_marked(exits, cli):
    script = Script()
    boxes = exits.start([script], "--rm")
    boxes[0].write("earlier/file", "kept")
    until(
        lambda: (found := Stored.find(cli, script.id)) and "earlier/file" in found and found["earlier/file"]
    )
    exits.daemon.signal(SIGSTOP)
    signal(boxes)
    until(lambda: boxes[0].docker("inspect", check=False).returncode)
    exits.daemon.signal(SIGCONT)
    assert exits.verdicts([script]) == ["marked"]
    assert Stored(cli, script.id)["earlier/file"] == b"kept"
    assert "incomplete" in cli.ok("ls")
    assert "removed" in cli("show", script.id).stdout


def test_a_restored_session_whose_container_went_unseen_is_marked(exits, cli, containers):
    script = Script()
    boxes = exits.start([script], "--rm")
    exits.await_sessions([script])
    signal(boxes)
    assert exits.verdicts([script]) == ["whole"]

    unused, box = (containers.create("--rm", command=script.say("unseen")) for _ in range(2))
    cli.ok("restore", script.id, unused.name)
    unused.remove()
    cli.ok("restore", script.id, box.name)
    assert script.verdict(cli) == "whole"
    exits.daemon.signal(SIGSTOP)
    box.start()
    until(lambda: box.docker("inspect", check=False).returncode)
    exits.daemon.signal(SIGCONT)
    until(lambda: script.verdict(cli) == "marked")
    (row,) = cli.json("ls")
    assert (row["state"], row["branches"], len(row["gaps"])) == ("incomplete", 1, 1)


def test_containers_without_agent_state_leave_nothing_open(exits, cli, containers):
    def handles():
        links = Path(f"/proc/{exits.daemon.pid}/fd").iterdir()
        return [link for link in map(os.path.realpath, links) if re.search("pidfd|mnt:|-stdout", link)]

    box = containers.run("--rm")
    until(handles)
    box.stop()
    docker("run", *containers.arguments("--rm", command="echo x > file"))
    assert docker("run", *containers.arguments("--rm", command=["no-such-program"]), check=False).returncode
    containers.create().remove()
    until(lambda: not handles())
    until(lambda: exits.status()["healthy"])
    assert cli.json("ls") == []
    assert "cannot capture" not in exits.daemon.log()


def soak(name, batch, run):
    """`run` gets the filesystems of one batch, and returns their verdicts."""
    tally = Counter()
    for start in range(0, RUNS, batch):
        filesystems = cycle(min(batch, RUNS - start), start)
        tally.update(zip(filesystems, run(filesystems), strict=True))
    print(
        f"\n{name}:", ", ".join(f"{n} {verdict} on {where}" for (where, verdict), n in sorted(tally.items()))
    )
    return {verdict for _, verdict in tally}


@pytest.mark.soak
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("how", EXITS)
def test_soak_each_exit_twenty_at_a_time(exits, how):
    assert soak(how, 20, lambda filesystems: exits.end(how, filesystems)) == {"whole"}


@pytest.mark.soak
@pytest.mark.timeout(3600)
def test_soak_bursts(exits):
    assert soak("burst", 2, lambda filesystems: exits.end("rm", filesystems, BURST)) == {"whole"}


@pytest.mark.soak
@pytest.mark.timeout(3600)
def test_soak_lives_of_milliseconds(exits):
    verdicts = soak(
        "milliseconds", 10, lambda filesystems: exits.verdicts(list(map(exits.flash, filesystems)))
    )
    assert "whole" in verdicts and "lost" not in verdicts


def test_a_deleted_transcript_does_not_cost_another_session_its_last_write(exits, cli, containers):
    box = containers.run("--rm")
    old, live = Boxed(box).say(), Boxed(box).say()
    exits.await_sessions([old, live])
    until(lambda: Stored.find(cli, old.id))
    old.path(old.transcript).unlink()
    # A sync has the daemon look at everything, which it does unasked only once a minute.
    cli.ok("sync", box.id)
    live.say("LAST")
    box.kill()
    until(lambda: {row["state"] for row in cli.json("ls")} == {"closed"})
    assert b"LAST" in Stored(cli, live.id)[live.transcript]
    assert b"hello" in Stored(cli, old.id)[old.transcript]
