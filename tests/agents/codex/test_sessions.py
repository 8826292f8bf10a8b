"""Codex's sessions, written by a stand-in."""

import json
import os
import random
import shutil
import time
import uuid
from dataclasses import replace
from pathlib import Path

import pytest

from agentstated import config
from agentstated.agents.codex.events import read_line
from agentstated.agents.codex.facts import Facts
from agentstated.agents.registry import agent_named
from agentstated.fs.local import LocalFilesystem
from agentstated.restore import on_start
from agentstated.runtimes.container import Mount
from agentstated.spool.overlay import open_archive
from tests.rig.agents import WORK, Stored, unpacked
from tests.rig.codex import Thread
from tests.rig.simulation import Simulation

CONFIG = "/home/agent/.codex"
FIXTURE = Path(__file__).parents[2] / "fixtures/format-2"
SECRET = "made-up-3c9e1a7f5b8d2e4a"


@pytest.fixture
def box(cli, tmp_path):
    box = Simulation(cli, tmp_path)
    box.create()
    return box


@pytest.fixture
def output(command, capsys):
    def output(*args):
        capsys.readouterr()
        assert command(*args) == 0
        return capsys.readouterr().out

    return output


def formats(cli, session):
    marks = (cli.store / "sessions" / session / "marks").iterdir()
    return {json.loads(mark.read_bytes().splitlines()[-1])["format"] for mark in marks}


def test_both_agents_in_one_container_keep_their_own_memory_and_format(box, cli, output):
    claude, codex = box.agent.say(), Thread(box.agent.root).say("a question").reply()
    codex.write(f"{CONFIG}/session_index.jsonl", json.dumps({"id": codex.id, "thread_name": "Named"}) + "\n")
    memory = {f"{CONFIG}/AGENTS.md", "/home/agent/.agents/skills/a/SKILL.md", f"{CONFIG}/skills/b/SKILL.md"}
    behind = ("skills/.system/c/SKILL.md", "state_5.sqlite", "packages/codex")
    for path in (*memory, "/home/agent/.claude/CLAUDE.md", *(f"{CONFIG}/{name}" for name in behind)):
        codex.write(path)
    box.follow(iter([1]))
    assert box.stored(codex).files() == {codex.transcript, *memory}
    assert "/home/agent/.claude/CLAUDE.md" in box.stored(claude)
    assert (formats(cli, claude.id), formats(cli, codex.id)) == ({1}, {2})
    (row,) = json.loads(output("ls", "--agent", "codex", "--json"))
    assert (row["id"], row["title"]) == (codex.id, "Named")


def test_a_config_directory_that_nothing_points_at_is_found(box):
    thread = Thread(box.agent.root, config="/srv/odd").say().reply()
    thread.write("/srv/other/sessions/2027/01/04/notes.jsonl")
    assert [session.id for session in box.follow(iter([1])).sessions] == [thread.id]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("auth.json", json.dumps({"tokens": {"refresh_token": SECRET}})),
        ("shell_snapshots/a.sh", f'declare -x PATH="/bin"\ndeclare -x SERVICE_TOKEN="{SECRET}"\n'),
        ("shell_snapshots/b.sh", f"export SERVICE_TOKEN='{SECRET}'\n"),
        ("config.toml", f'[mcp_servers.x.env]\nSERVICE_TOKEN = "{SECRET}"\n'),
    ],
)
def test_secrets_in_the_config_directory_stay_behind_and_are_masked(box, cli, name, text):
    thread = Thread(box.agent.root).say()

    def scenario():
        yield 1
        thread.write(f"{CONFIG}/{name}", text)
        thread.run(f"*** Begin Patch\n*** Add File: {CONFIG}/{name}\n", f"it is {SECRET}").reply()
        yield 1

    box.follow(scenario())
    assert SECRET.encode() not in unpacked(cli.store) and f"{CONFIG}/{name}" not in box.stored(thread)
    assert b"it is ****" in box.stored(thread)[thread.transcript]


def test_the_reading_commands(box, output, tmp_path):
    thread = Thread(box.agent.root).say("fix the build")

    def scenario():
        yield 1
        thread.run("make", "Process exited with code 2\n", {"a.txt": "one\n"})
        yield 1
        child = thread.spawn().say("help out")
        yield 1
        child.run("edit", writes={"a.txt": "one\ntwo\n"})
        yield 1
        child.reply("helped")
        thread.reply("fixed")

    box.follow(scenario())
    events = json.loads(output("log", thread.id, "--json"))
    calls = [(event["text"], event["number"]) for event in events if event["kind"] == "tool_call"]
    assert calls == [("make", "1"), ("spawn", "2"), ("edit", "2.1")]
    assert [event["text"] for event in events if event["kind"] == "reply"] == ["helped", "fixed"]
    assert sum(bool(event.get("error")) for event in events) == 1
    assert "help out" in output("grep", "help out")
    output("export", thread.id, "-o", page := tmp_path / "page.html")
    assert all(words in page.read_text() for words in ("fix the build", "helped"))
    assert all(word in output("usage", "--by", "model") for word in ("scripted", "200", "24", "40"))
    edit = next(event["call"] for event in events if event["text"] == "edit")
    assert edit in output("blame", f"{WORK}/a.txt:2", "--session", thread.id, "--json")

    forks = [Stored(box.cli, id) for id in output("fork", thread.id, "--count", "2").split()]
    assert all(len(fork.files("transcript")) == 2 for fork in forks)
    assert not forks[0].files("transcript") & forks[1].files("transcript")
    assert "helped" in output("log", forks[0].session.id)


def test_going_back_to_an_earlier_turn_stays_one_session(box, output):
    first = Thread(box.agent.root).say("kept").reply()
    base = first.base()

    def scenario():
        first.say("taken back").reply()
        yield 1
        Thread(first.root, session=first.id, rollout=str(uuid.uuid4()), history_base=base).say("anew").reply()
        yield 1

    assert [session.id for session in box.follow(scenario()).sessions] == [first.id]
    assert "_" in box.stored(first).state.main and box.stored(first).summary.title == "kept"
    log = output("log", first.id)
    assert "kept" in log and "anew" in log and "taken back" not in log


def test_a_rebuild_gives_the_whole_parent_though_its_fork_is_newer(box, cli, tmp_path, command):
    parent = Thread(box.agent.root).say("one").reply()
    fork = parent.fork()
    parent.say("two").reply()
    time.sleep(0.02)
    fork.say("three").reply()
    box.follow(iter([1]))
    whole, settings = parent.path(parent.transcript).read_bytes(), config.load(env=cli.environment())
    assert b"two" not in box.stored(fork)[parent.transcript]

    (new := tmp_path / "new").mkdir()
    container, request = replace(box.container, id="b" * 64), on_start.Request(None, "w", every_session=True)
    fetched = on_start.fetch(open_archive(settings), container, request, settings)
    assert [session.id for session, _ in fetched.heads] == [fork.id, parent.id]
    with LocalFilesystem.of_folder(new) as fs:
        assert on_start.apply(settings, fetched, container, fs) == []
    assert command("restore", fork.id, "--to", new) == 0
    assert (new / parent.transcript[1:]).read_bytes() == whole


def test_the_hosts_sessions_in_a_shared_folder_are_left_alone(box):
    ours, _ = (Thread(box.agent.root).say(prompt).reply() for prompt in ("ours", "theirs"))
    child = ours.spawn().say("help")
    mounts, started = (Mount(CONFIG, "bind", shared=True),), box.container.started_ns - 10**9
    box.container = replace(box.container, mounts=mounts, argv=("codex", "exec", "ours"), started_ns=started)
    result = box.follow(iter([1]))
    assert ([session.id for session in result.sessions], result.left_alone) == ([ours.id], 1)
    assert child.transcript in box.stored(ours)


def test_no_line_makes_a_reader_raise(tmp_path):
    thread = Thread(tmp_path, history_base={"thread_id": "x", "end_byte_offset": 1}).say().run("x").reply()
    codex, choice = agent_named("codex"), random.Random(1).choice
    odd = (None, 1, 1.5, True, "", "\ud800", [], [None], {}, {"type": []}, [{"text": 1}], 2**70)

    def damaged(value):
        if isinstance(value, dict):
            return {key: choice(odd) if choice(range(5)) == 0 else damaged(v) for key, v in value.items()}
        return value

    read = 0
    for whole in thread.path(thread.transcript).read_bytes().splitlines() * 60:
        for line in (json.dumps(damaged(json.loads(whole))).encode(), whole[: choice(range(len(whole)))]):
            read += len(codex.read_line(line).events) + len(list(codex.steps(line)))
            Facts().learn(line + b"\n", 0)
            codex.transcripts("main", [thread.transcript], lambda _, line=line: line)
    assert read


def test_encrypted_reasoning_is_signed_and_a_tools_imitation_is_not():
    codex = agent_named("codex")
    line = b'{"type":"response_item","payload":{"type":"%s","encrypted_content":"gAAAA-x_="}}'
    ((start, end),) = codex.signed_spans(reasoning := line % b"reasoning")
    assert reasoning[start:end] == b'"gAAAA-x_="' and not codex.signed_spans(line % b"function_call_output")


def test_the_fixture_of_format_2_opens_whole(cli, output, tmp_path):
    shutil.copytree(FIXTURE / "store", cli.store)
    output("verify")
    (row,) = json.loads(output("ls", "--json"))
    assert [word for word in output("log", row["id"]).split() if word.isupper()] == ["PARENT", "FORK"]
    output("restore", row["id"], "--to", tmp_path / "new")
    assert (tmp_path / "new" / WORK[1:] / "a.txt").read_text() == "one\n"
    assert sum(len(files) for _, _, files in os.walk(tmp_path / "new" / CONFIG[1:])) == 2


@pytest.mark.parametrize(
    ("output", "failed"),
    [
        ('exec_command failed: CreateProcess { message: "Rejected(policy forbids it)" }', True),
        ("Process exited with code 0\nOutput:\nlint failed: 2 errors", False),
    ],
)
def test_a_call_that_was_refused_has_failed(output, failed):
    line = {"type": "response_item", "payload": {"type": "function_call_output", "output": output}}
    assert [event.error for event in read_line(json.dumps(line).encode()).events] == [failed]
