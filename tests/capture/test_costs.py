"""What a change costs in requests and bytes."""

import os
import random

from agentstated.archive.state import State
from agentstated.capture.scan.known import KnownPaths
from agentstated.capture.scheduler import Pace
from tests.rig.agents import Agent
from tests.rig.tools import require_root


def test_an_append_to_a_long_transcript_is_one_small_put(daemon, containers, cli, wire, until):
    require_root()
    cli.env |= wire.env
    running = daemon()
    agent = Agent(f"/proc/{containers.run().pid}/root")
    for _ in range(20):
        agent.say(os.urandom(200_000).hex())
    cli.ok("sync", running.status()["containers"][0]["name"])
    wire.clear()
    agent.say(os.urandom(960).hex())
    until(lambda: wire.seen("PUT") and not running.status()["spool"]["objects"])
    assert [request.method for request in wire.requests] == ["PUT"]
    assert wire.sent <= 4096


def test_an_edit_in_a_large_file_costs_the_pieces_it_touched(agent, sync, cli):
    data = random.Random(1).randbytes(24 << 20)
    agent.write("large", data)
    sync(agent)
    before = set(cli.store.rglob("*"))
    edited = data[: 11 << 20] + b"inserted" * 512 + data[11 << 20 :]
    agent.write("large", edited)
    assert sync(agent)["large"] == edited
    assert sum(path.stat().st_size for path in set(cli.store.rglob("*")) - before) < 4 << 20


def simulate(period, *, urgent, seconds=600):
    """The lag of each checkpoint of a file that changes at a steady rate."""
    pace, lags, waiting = Pace(quiet=1.0), [], None
    for tick in range(seconds * 100):
        now = 1000 + tick / 100
        if tick % round(period * 100) == 0:
            pace.changed("file", now, urgent=urgent)
            waiting = waiting or now
        if waiting and pace.due("file") <= now:
            if not urgent:
                pace.read("file", now)
            pace.stored(now)
            lags.append(now - waiting)
            waiting = None
    return lags


def test_a_write_a_second_is_never_held_back():
    assert max(simulate(1.0, urgent=True)) == max(simulate(1.01, urgent=False)) == 0


def test_a_second_look_that_finds_nothing_does_not_make_a_stream_of_single_writes():
    pace = Pace(quiet=1.0)
    for now in range(1000, 1100):
        pace.changed("file", now, urgent=True)
        assert pace.due("file") <= now
        pace.stored(now)
        pace.changed("file", now + 0.05, urgent=True)
        pace.unchanged()


def test_a_stream_of_writes_is_batched_and_more_so_if_it_is_no_transcript():
    transcript, log = simulate(0.01, urgent=True), simulate(0.01, urgent=False)
    assert len(transcript) < 0.8 * 600 and max(transcript) < 2
    assert len(log) < 20


def test_many_changed_folders_cost_one_pass_over_the_known_paths():
    class Counted(dict):
        passes = 0

        def __iter__(self):
            self.passes += 1
            return super().__iter__()

    seen = Counted.fromkeys(["work/a", "work/a/x", "work/a/b", "work/a/b/y", "work/ab/z", "work/c/d/e"], 1)
    known = KnownPaths(State(), seen)
    seen.passes = 0
    found = dict(known.under({"work/a": "outer", "work/a/b": "inner", "work/c": "other"}))
    assert found == {
        **dict.fromkeys(("work/a", "work/a/x"), "outer"),
        **dict.fromkeys(("work/a/b", "work/a/b/y"), "inner"),
        "work/c/d/e": "other",
    }
    assert list(known.under({"work/a/x": "file"})) == [("work/a/x", "file")] and seen.passes == 1
