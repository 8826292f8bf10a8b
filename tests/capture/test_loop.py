"""The long-running loop, on a simulated container and clock."""

import json
import mmap
import os
import shutil
import sqlite3
import subprocess

import pytest

from agentstated.agents.claude.finder import ClaudeFinder
from tests.rig.agents import WORK, Agent
from tests.rig.simulation import Simulation


@pytest.fixture
def sim(cli, tmp_path):
    return Simulation(cli, tmp_path)


def git(agent, *args):
    command = ["git", "-c", "user.name=a", "-c", "user.email=a@example.com", *args]
    early = {"GIT_COMMITTER_DATE": "2020-01-01T00:00:00"} if args[-1] == "base" else {}
    subprocess.run(command, cwd=agent.path("."), check=True, capture_output=True, env=os.environ | early)


def checkout(agent, **files):
    git(agent, "init", "-q")
    for name, text in files.items():
        agent.write(name.replace("__", "/").replace("DOT", "."), text)
    git(agent, "add", "--force", ".")
    git(agent, "commit", "-qm", "base")


def call(agent, id):
    agent.record(type="assistant", message={"role": "assistant", "content": [{"type": "tool_use", "id": id}]})


def result(agent, id):
    block = {"type": "tool_result", "tool_use_id": id, "content": ""}
    agent.record(type="user", message={"role": "user", "content": [block]})


def work_files(stored):
    return {path[len(WORK) + 1 :] for path in stored.files("artifact") if "/.git/" not in path}


def deleted(stored):
    return {path[len(WORK) + 1 :] for path in stored.deleted if "/.git/" not in path}


def original(stored, name):
    entry = stored.state.originals[f"work/{name}"]
    return b"".join(stored.session.file(stored.state, entry).chunks())


def test_a_write_is_stored_at_once_and_an_idle_hour_writes_nothing(sim):
    def scenario():
        sim.agent.say().write("a.txt", "one")
        yield 0.2
        first = sim.stored()
        assert first["a.txt"] == b"one" and not first.state.point.closed
        yield 3600
        assert sim.stored().state.point == first.state.point
        sim.agent.write("a.txt", "two")

    assert sim.follow(scenario()).complete
    assert sim.stored()["a.txt"] == b"two" and sim.stored().state.point.closed and sim.capture.finished


@pytest.mark.parametrize("early", [False, True], ids=["watched", "before-the-first-look"])
@pytest.mark.parametrize("base", ["image", "git"])
def test_a_session_holds_all_that_differs_from_its_base_and_no_more(sim, base, early):
    files = {"same": "0", "one": "1", "two": "2", "src__a": "a", "gone": "g", "mode": "m", "dir__x": "x"}
    checkout(sim.image if base == "image" else sim.agent, **files)
    agent = sim.create("bind" if base == "git" else None)

    def scenario():
        agent.say()
        if not early:
            yield 1
        for old, new in (("one", "spare"), ("two", "one"), ("spare", "two"), ("src", "lib")):
            agent.path(old).rename(agent.path(new))
        agent.path("gone").unlink()
        agent.path("mode").chmod(0o600)
        agent.write("same", "0")
        shutil.rmtree(agent.path("dir"))
        os.utime(agent.write("dir", "now a file"), (0, 0))

    assert sim.follow(scenario()).complete
    stored = sim.stored()
    assert work_files(stored) == {"one", "two", "lib/a", "mode", "dir"}
    assert deleted(stored) == {"src", "src/a", "gone", "dir/x"}
    assert stored.state.bases["work"].kind == base
    assert [original(stored, name) for name in ("one", "gone", "src/a")] == [b"1", b"g", b"a"]
    assert stored.entries[f"{WORK}/lib/a"].created and not stored.entries[f"{WORK}/one"].created


def test_a_listing_outlasts_a_restart_of_the_daemon(sim):
    for name in ("kept", "gone", "old/inner"):
        sim.agent.write(name)
    agent = sim.create("bind")

    def first():
        agent.say()
        yield 1
        sim.stop()
        yield 1

    sim.follow(first())
    agent.path("gone").unlink()
    agent.path("old").rename(agent.path("new"))
    agent.say()
    sim.follow(iter(()))
    assert work_files(sim.stored()) == {"new/inner"}
    assert deleted(sim.stored()) == {"gone", "old", "old/inner"}


def test_nothing_that_git_tracks_or_a_file_tool_wrote_is_left_out_for_its_name(sim):
    def scenario():
        agent = sim.agent.say()
        for name in (
            ".npmrc",
            ".docker/Dockerfile",
            ".docker/config.json",
            "t/node_modules/a",
            "node_modules/b",
        ):
            agent.write(name)
        git(agent, "init", "-q")
        yield 2
        assert work_files(sim.stored()) == set()
        git(agent, "add", ".npmrc", ".docker/Dockerfile", "t")
        agent.use_write("node_modules/pad/index.js")
        agent.use_write("/tmp/out/report.md")
        agent.write("/tmp/out/other")
        yield 2
        assert work_files(sim.stored()) >= {
            ".npmrc",
            ".docker/Dockerfile",
            "t/node_modules/a",
            "node_modules/pad/index.js",
        }

    sim.follow(scenario())
    stored = sim.stored()
    assert "/tmp/out/report.md" in stored
    assert not any(p in stored for p in ("/tmp/out/other", "node_modules/b", ".docker/config.json"))


def test_a_virtual_environment_among_sources_takes_none_of_them_out(sim):
    def scenario():
        sim.agent.say().write("src/main.py")
        yield 2
        for name in ("pyvenv.cfg", "lib/python3/site-packages/x.py"):
            sim.agent.write(f"src/{name}")

    sim.follow(scenario())
    assert work_files(sim.stored()) == {"src/main.py", "src/pyvenv.cfg"}


def test_each_tool_call_ends_in_a_checkpoint_with_its_files(sim):
    def scenario():
        agent = sim.agent.say()
        for number in range(12):
            call(agent, f"c{number}")
            agent.write("hot", str(number))
            yield 0.05
            result(agent, f"c{number}")
            yield 0.3
            assert (sim.stored().summary.call, sim.stored()["hot"]) == (f"c{number}", str(number).encode())

    sim.follow(scenario())


@pytest.mark.parametrize("by_subagent", [False, True])
def test_a_call_that_was_cut_from_the_transcript_is_no_longer_recorded(sim, by_subagent):
    def ends(path, id, second):
        content = [{"type": "tool_result", "tool_use_id": id}]
        entry = {"type": "user", "timestamp": f"2020-01-01T00:00:0{second}Z", "message": {"content": content}}
        sim.agent.append(path, json.dumps(entry, separators=(",", ":")) + "\n")

    def scenario():
        agent = sim.agent.say()
        ends(agent.transcript, "first", 1)
        subagent = f"{agent.project}/{agent.id}/subagents/agent-a.jsonl"
        ends(subagent if by_subagent else agent.transcript, "kept", 2)
        earlier = agent.path(agent.transcript).read_bytes()
        yield 1
        later = subagent.replace("agent-a", "agent-b")
        ends(agent.transcript, "cut", 3)
        ends(later if by_subagent else agent.transcript, "undone", 4)
        yield 1
        assert sim.stored().summary.call == "undone"
        agent.write(agent.transcript, earlier)
        yield 1
        agent.path(later).unlink(missing_ok=True)
        yield 1
        agent.say("again")
        yield 1
        assert sim.stored().summary.call == "kept"

    sim.follow(scenario())


def test_bulky_ignored_output_waits_for_the_end_of_the_turn_and_is_marked(sim):
    checkout(sim.image, DOTgitignore="build/\n")

    def scenario():
        agent = sim.agent.say()
        for number in range(3):
            call(agent, f"c{number}")
            agent.write("build/out", os.urandom(5 << 20))
            agent.write("small", str(number))
            result(agent, f"c{number}")
            yield 5
            stored = sim.stored()
            assert "build/out" not in stored and stored["small"] == str(number).encode()
            assert stored.state.lagging == ["work/build/out"]
        agent.record(type="assistant", message={"role": "assistant", "content": "Done."})
        yield 5
        assert "build/out" in sim.stored() and not sim.stored().state.lagging

    sim.follow(scenario())


def test_only_a_new_message_moves_the_time_of_the_conversation(sim):
    def scenario():
        agent = sim.agent.say()
        yield 2
        spoken = sim.stored().summary.spoken
        agent.record(type="cost-state").write("a.txt")
        yield 2
        assert sim.stored().summary.spoken == spoken > 0
        agent.say()
        os.utime(agent.path(agent.transcript), (4e9, 4e9))
        yield 2
        assert spoken < sim.stored().summary.spoken < sim.clock.time()

    sim.follow(scenario())


def test_a_fault_in_one_session_is_reported_and_costs_the_others_nothing(sim, monkeypatch):
    broken, paths = Agent(sim.agent.root), ClaudeFinder.paths

    def failing(finder, session, earlier):
        if session == broken.id:
            raise KeyError("planted")
        return paths(finder, session, earlier)

    monkeypatch.setattr(ClaudeFinder, "paths", failing)

    def scenario():
        broken.say()
        sim.agent.say()
        yield 20
        assert broken.id in sim.capture.status().problems[0]
        sim.agent.say("LAST")

    done = sim.follow(scenario())
    assert b"LAST" in sim.stored()[sim.agent.transcript]
    assert "planted" in done.errors[0] and not done.complete and not sim.capture.finished


def test_a_pass_that_makes_no_progress_shows_as_stalled(sim, monkeypatch):
    seen, paths = [], ClaudeFinder.paths

    def slow(*args):
        sim.clock.sleep(60)
        seen.extend(sim.capture.status().problems)
        return paths(*args)

    monkeypatch.setattr(ClaudeFinder, "paths", slow)

    def scenario():
        sim.agent.say()
        yield 100
        assert not sim.capture.status().problems

    sim.follow(scenario())
    assert "stalled" in seen[0]


def test_an_edit_far_behind_an_append_is_found_at_the_end_after_the_engine_is_let_go(sim):
    def scenario():
        agent = sim.agent.say("x" * 300_000)
        yield 2
        with agent.path(agent.transcript).open("r+b") as file:
            file.seek(5000)
            file.write(b"y")
        agent.say()

    sim.follow(scenario())
    same = sim.stored()[sim.agent.transcript] == sim.agent.path(sim.agent.transcript).read_bytes()
    assert same


def test_a_log_is_compared_in_full_once_it_comes_to_rest(sim):
    def scenario():
        agent = sim.agent.say("x" * 300_000)
        yield 2
        with agent.path(agent.transcript).open("r+b") as file:
            file.seek(5000)
            file.write(b"y")
        agent.say()
        yield 10
        assert sim.stored()[agent.transcript][5000:5001] == b"y"

    sim.follow(scenario())


def test_a_write_through_a_memory_map_is_kept_though_it_moves_no_time(agent, sync):
    with agent.write("mapped", b"a" * 4096).open("r+b") as file, mmap.mmap(file.fileno(), 0) as memory:
        memory[0:1] = b"b"
        sync(agent)
        sync(agent)
        memory[1:2] = b"c"
    assert sync(agent)["mapped"][:3] == b"bca"


def test_a_write_through_one_name_reaches_a_files_other_names(sim):
    def scenario():
        sim.agent.say().write("a/one", "old")
        sim.agent.path("b").mkdir()
        yield 2
        os.link(sim.agent.path("a/one"), sim.agent.path("b/two"))
        yield 2
        sim.agent.write("b/two", "new")
        yield 5
        stored = sim.stored()
        assert stored["a/one"] == b"new"
        assert stored.entries[f"{WORK}/a/one"].hard_link == stored.entries[f"{WORK}/b/two"].hard_link != ""

    sim.follow(scenario())


def test_a_commit_that_only_the_write_ahead_log_holds_is_stored_in_the_database(sim, tmp_path):
    def rows():
        (copy := tmp_path / f"{sim.clock.passed}.db").write_bytes(sim.stored()["app.db"])
        return sqlite3.connect(copy).execute("select count(*) from t").fetchone()[0]

    def scenario():
        database = sqlite3.connect(sim.agent.say().path("app.db"), isolation_level=None)
        database.executescript("pragma journal_mode=wal; create table t(x)")
        for count in (1, 2):
            database.execute("insert into t values(1)")
            yield 5
            assert rows() == count and work_files(sim.stored()) == {"app.db"}

    sim.follow(scenario())


def test_a_restored_session_that_never_ran_takes_none_of_a_later_ones_work(sim, cli, tmp_path):
    old = Agent(tmp_path / "earlier").say()
    cli.ok("sync", "--root", old.root, "--workspace", "w")

    def scenario():
        sim.agent.write(old.transcript, old.path(old.transcript).read_bytes())
        yield 2
        sim.agent.say().write("later.txt")

    sim.follow(scenario())
    assert "later.txt" in sim.stored() and "later.txt" not in sim.stored(old)


def test_memory_is_followed_after_the_last_session_has_ended(sim):
    agent = sim.create("bind")
    record = f"{agent.config}/sessions/1.json"

    def scenario():
        agent.write(record, json.dumps({"pid": 1, "sessionId": agent.id, "cwd": WORK}))
        agent.say().write(f"{agent.config}/CLAUDE.md", "v1")
        yield 2
        agent.path(record).unlink()
        yield 1000
        agent.write(f"{agent.config}/CLAUDE.md", "v2")
        agent.write("by-a-person.txt")
        yield 5

    sim.follow(scenario())
    assert sim.stored()[f"{agent.config}/CLAUDE.md"] == b"v2" and "by-a-person.txt" not in sim.stored()
