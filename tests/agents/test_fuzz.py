"""No line of a transcript, however odd, stops its capture or a command that reads it."""

import json
import random

import msgspec
import pytest

from agentstated.agents.claude import facts as claude_facts
from agentstated.agents.codex import facts as codex_facts
from agentstated.agents.registry import agent_named
from agentstated.archive.codec import Codec
from agentstated.archive.records import Provenance
from agentstated.archive.sink import StoreSink
from agentstated.archive.state import State
from agentstated.archive.writer import Writer
from tests.review.shelf import Shelf
from tests.rig.mutations import damaged, reshaped
from tests.rig.recordings import Script

SESSION = "0199a213-81c0-7800-8aa1-bbab2a035a53"
PIXEL = {"type": "base64", "media_type": "image/png", "data": "AAAA"}


def claude_entries():
    script = Script()
    outcome = {"agentId": "a1", "persistedOutputPath": "/out.txt", "filePath": "/app/a"}
    backups = {"trackedFileBackups": {"a": {"backupFileName": "0@v1", "version": 1}}}
    lines = [
        script.prompt("<command-name>/review</command-name><command-args>all</command-args>"),
        script.prompt([{"type": "text", "text": "hello"}, {"type": "image", "source": PIXEL}]),
        script.assistant({"type": "thinking", "thinking": "hm", "signature": "c2ln"}),
        script.tool("Write", outcome=outcome, file_path="/app/a", content="x"),
        script.tool("Bash", [{"type": "text", "text": "ok"}], command="ls", run_in_background=True),
        script.entry("queue-operation", operation="enqueue", content="wait"),
        script.entry("attachment", attachment={"type": "queued_command", "prompt": "wait"}),
        script.entry("file-history-snapshot", snapshot=backups),
        script.entry("summary", summary="About", leafUuid="uuid-1"),
        script.entry("custom-title", customTitle="Title", slug="plan", teamName="team", isSidechain=False),
        script.compaction(),
        script.reply("done"),
    ]
    return [json.loads(line) for line in b"".join(lines).splitlines()]


def codex_entries():
    patch = "*** Begin Patch\n*** Add File: a\n+x\n*** End Patch"
    usage = {"input_tokens": 9, "cached_input_tokens": 2, "output_tokens": 3}
    payloads = {
        "session_meta": [
            {"id": SESSION, "cwd": "/app", "history_base": {"thread_id": "t", "end_byte_offset": 1}}
        ],
        "turn_context": [{"cwd": "/app", "model": "test", "runtime_workspace_roots": ["/app", "/lib"]}],
        "event_msg": [
            {"type": "task_started"},
            {"type": "item_completed", "item": {"type": "UserMessage", "content": [{"text": "hello"}]}},
            {"type": "item_completed", "item": {"type": "FileChange", "changes": {"/app/a": {}}}},
            {"type": "task_complete", "error": {"message": "no"}},
        ],
        "response_item": [
            {"type": "reasoning", "summary": [{"text": "hm"}], "encrypted_content": "c2ln"},
            {"type": "function_call", "name": "exec", "call_id": "c1", "arguments": '{"cmd": ["ls"]}'},
            {"type": "local_shell_call", "call_id": "c2", "action": {"command": ["ls"], "workdir": "/app"}},
            {"type": "custom_tool_call", "name": "apply_patch", "call_id": "c3", "input": patch},
            {"type": "function_call_output", "call_id": "c1", "output": '{"agent_id": "a1"}'},
            {
                "type": "custom_tool_call_output",
                "call_id": "c3",
                "output": [{"image_url": "data:x;base64,AA"}],
            },
            {"type": "message", "role": "assistant", "content": [{"text": "done"}]},
        ],
        "token_usage_record": [{"response_id": "r1", "usage": usage}],
    }
    stamp = "2027-01-01T00:00:00Z"
    return [{"timestamp": stamp, "type": kind, "payload": p} for kind, each in payloads.items() for p in each]


@pytest.mark.parametrize("rounds", [1500, pytest.param(100_000, marks=pytest.mark.soak)])
@pytest.mark.parametrize("name", ["claude", "codex"])
def test_odd_lines_stop_nothing_and_hide_no_later_line(name, rounds, tmp_path, capsysbinary, monkeypatch):
    agent, rng = agent_named("" if name == "claude" else name), random.Random(1)
    entries = claude_entries() if name == "claude" else codex_entries()
    facts = claude_facts.Facts() if name == "claude" else codex_facts.Facts()
    lines = []
    for _ in range(rounds):
        entry = rng.choice(entries)
        line = json.dumps(reshaped(rng, entry)).encode()
        lines.append((damaged(rng, line) if rng.random() < 0.2 else line).replace(b"\n", b"") + b"\n")
        facts.learn(lines[-1], 0)
        conversation = facts.conversation() if name == "claude" else facts.conversation("")
        msgspec.json.encode([conversation, agent.read_line(lines[-1]), list(agent.steps(lines[-1]))])
        assert all(0 <= start <= end <= len(lines[-1]) for start, end in agent.signed_spans(lines[-1]))

    last = Script().reply("the last word") if name == "claude" else json.dumps(entries[-2]).encode() + b"\n"
    shelf = Shelf(tmp_path, capsysbinary, monkeypatch)
    author = shelf.author(SESSION)
    source = Provenance("host", "w", agent=agent.stored_name)
    author.writer = Writer(StoreSink(shelf.store), Codec(), SESSION, State(), source)
    author.commit({author.transcript: b"".join(lines) + last.replace(b"done", b"the last word")}, close=True)
    for command in (["log", SESSION], ["log", SESSION, "--json"], ["grep", "the last word"]):
        output = shelf(*command)
        assert output.code == 0 and "the last word" in output.out, output.err
        assert "\x1b]" not in output.out
    page = ["export", SESSION, "--format", "html", "-o", tmp_path / "page.html"]
    for command in (["show", SESSION], ["usage", "--by", "day"], ["usage", "--json"], page):
        output = shelf(*command)
        assert output.code == 0, output.err
