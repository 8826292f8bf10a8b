"""What is shown as typed, as a title, and as token use."""

import json

import pytest

from agentstated.agents.claude.facts import Facts
from agentstated.archive.archive import Archive
from agentstated.archive.codec import Codec
from tests.rig.recordings import Recording, Script


@pytest.fixture
def rec(shelf):
    return Recording(Archive(shelf.store, Codec()))


def queue(operation, content=None):
    return (
        json.dumps({"type": "queue-operation", "operation": operation, "content": content}).encode() + b"\n"
    )


def prompts(shelf):
    events = shelf.json("log", "s")
    return [
        e["text"] + ("?" if e["unsent"] else "") for e in events if e["kind"] == "prompt" and not e["agent"]
    ]


@pytest.mark.parametrize(
    ("steps", "shown"),
    [
        ("+a start =a reply", ["a"]),
        ("+a deliver reply", ["a"]),
        ("+a deliver @a reply", ["a"]),
        ("+a +b @a deliver reply deliver @b", ["a", "b"]),
        ("+a +a deliver deliver reply =a", ["a", "a", "a"]),
        ("+a +b start start =a,b reply", ["a,b"]),
        ("+a withdraw reply =a", ["a?", "a"]),
        ("reply +a", ["a?"]),
    ],
)
def test_a_prompt_typed_in_mid_turn_is_shown_once(shelf, rec, steps, shown):
    def line(step):
        if step[0] == "@":
            return rec.entry("attachment", attachment={"type": "queued_command", "prompt": step[1:]})
        if step[0] in "+=":
            return queue("enqueue", step[1:]) if step[0] == "+" else rec.prompt(step[1:])
        operation = {"start": "dequeue", "deliver": "remove", "withdraw": "popAll"}.get(step)
        return queue(operation) if operation else rec.reply("ok")

    rec.commit(*map(line, steps.split()))
    assert prompts(shelf) == shown


def test_what_was_typed_is_whole_and_nothing_else_is_theirs(shelf, rec):
    rejected = (
        "The user doesn't want to proceed with this tool use. To tell you how, the user said:\nuse tabs"
    )
    rec.commit(
        rec.prompt("<ide_opened_file>x</ide_opened_file> fix <b>\n<system-reminder>r</system-reminder>"),
        rec.prompt("<command-name>/do</command-name><command-args>if a < b</command-args>"),
        rec.prompt("<bash-input>make</bash-input>"),
        rec.prompt("<bash-stdout>\x1b[31mred\x1b[0m</bash-stdout><bash-stderr></bash-stderr>"),
        rec.entry("user", message={"content": "done"}, origin={"kind": "task-notification"}),
        rec.entry("user", message={"content": "an old subagent's task"}, isSidechain=True),
        queue("enqueue", "<task-notification>x</task-notification>\nRead the output"),
        rec.tool("Edit", rejected, error=True),
        rec.tool("Bash", "\x1b[1;32mok\x1b[m"),
    )
    assert prompts(shelf) == ["fix <b>", "/do if a < b", "! make", "use tabs"]
    assert "x1b" not in shelf("log", "s").out


def test_a_rewind_names_the_prompt_that_it_replaces(shelf, rec):
    start, fork = rec.reply("Which?"), rec.last
    red = rec.prompt("red") + rec.reply("Red.")
    rec.last = fork
    rec.commit(start, red, rec.prompt("blue"))
    first, second = (event for event in shelf.json("log", "s") if event["kind"] == "prompt")
    assert (first["replaces"], second["replaces"]) == ("", first["position"])


@pytest.mark.parametrize(
    ("steps", "title"),
    [
        (["<command-name>/model</command-name>", "real"], "real"),
        (
            ["<command-name>/review</command-name><command-args>it</command-args>", None, "thanks"],
            "/review it",
        ),
        (["<ide_selection>x</ide_selection>why?"], "why?"),
    ],
)
def test_a_title_is_what_was_asked(steps, title):
    script, facts = Script(), Facts()
    facts.learn(script.entry("summary", summary="Another session", leafUuid="elsewhere"))
    facts.learn(b"".join(script.prompt(step) if step else script.reply("ok") for step in steps))
    assert facts.title == title


def test_usage_counts_a_message_once_in_the_workspace_that_paid_for_it(shelf, rec):
    shared = rec.prompt("go") + rec.reply("a", output=400)
    rec.commit(shared, close=True)
    for name in ("fork-1", "fork-2"):
        fork = Recording(rec.archive, name, "trial")
        fork.now += 100
        fork.commit(shared, fork.reply("b", output=100), close=True)
    rows = shelf.json("usage")
    assert {row["workspace"]: row["tokens"]["output"] for row in rows} == {"shop": 400, "trial": 200}
    assert [row["messages"] for row in shelf.json("usage", "--by", "model")] == [3]
    assert shelf.json("usage", "--by", "day", "--since", "1w") == []
