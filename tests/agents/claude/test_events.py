import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agentstated.agents.claude.events import read_line
from agentstated.review.indexes.search_text import searchable_text
from tests.rig.recordings import WORK, Script


def test_a_call_and_its_result_name_their_paths():
    outcome = {"persistedOutputPath": "/out.txt", "agentId": "a1"}
    lines = Script().tool("Write", "no", error=True, outcome=outcome, file_path="a/../b.py", content="x")
    call, link, result = (event for line in lines.splitlines() for event in read_line(line).events)
    assert (call.tool, call.paths, call.writes) == ("Write", (f"{WORK}/b.py",), True)
    assert (link.kind, link.subagent) == ("subagent", "a1")
    assert (result.call, result.error, result.paths) == (call.call, True, ("/out.txt",))


@pytest.mark.parametrize(
    ("text", "kind", "shown"),
    [
        ("hello", "prompt", "hello"),
        (
            "<command-name>/compact</command-name><command-args>be brief</command-args>",
            "prompt",
            "/compact be brief",
        ),
        ("<system-reminder>x", "system", "<system-reminder>x"),
        ("cut \ud83d", "prompt", "cut \ufffd"),
    ],
)
def test_what_was_typed_is_told_from_the_notices_of_the_cli(text, kind, shown):
    assert [(event.kind, event.text) for event in read_line(Script().prompt(text)).events] == [(kind, shown)]


def test_search_sees_what_was_said_and_done_but_not_what_was_recorded():
    script = Script()
    call = script.tool("Bash", command='echo "é"').splitlines()[0]
    assert searchable_text(read_line(call)) == 'echo "é"'
    assert searchable_text(read_line(script.entry("api-request-blob", content="You are Claude"))) == ""
    assert (
        searchable_text(read_line(script.entry("attachment", attachment={"type": "x", "prompt": "tools"})))
        == ""
    )


@pytest.mark.parametrize(
    ("line", "fault"),
    [(b'{"type":"us', "torn"), (b"[]", "torn"), (b'{"type":"new"}', "unknown"), (b'{"type":"mode"}', None)],
)
def test_a_line_that_is_passed_over_says_why(line, fault):
    assert read_line(line).fault == fault


WORDS = st.sampled_from(
    [
        *("type", "content", "text", "input", "file_path", "usage", "model", "input_tokens", "agentId"),
        *("tool_use", "tool_result", "thinking", "queued_command", "prompt", "0001-01-01T00:00+23:59"),
    ]
)
VALUES = st.recursive(
    WORDS | st.integers() | st.none(),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(WORDS, inner, max_size=4),
    max_leaves=10,
)


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(st.sampled_from(["user", "assistant", "system", "attachment"]), VALUES)
def test_no_shape_of_entry_is_an_error(kind, value):
    fields = ("message", "toolUseResult", "attachment", "timestamp", "cwd", "uuid", "content")
    line = read_line(json.dumps({"type": kind, **dict.fromkeys(fields, value)}).encode())
    assert line.fault is None
    assert all(isinstance(event.text, str) for event in line.events)
