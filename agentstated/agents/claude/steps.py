"""The prompts, tool calls and results in a transcript, read without their text."""

from collections.abc import Iterator

import msgspec
from msgspec import Struct

from agentstated import regex
from agentstated.agents.decoding import decode, seconds
from agentstated.agents.steps import Step


class _Block(Struct, gc=False):
    type: object = None
    id: object = None
    name: object = None
    tool_use_id: object = None


class _Message(Struct, gc=False):
    content: str | list[_Block] = ""
    model: object = None


class _Entry(Struct, rename="camel", gc=False):
    type: object = None
    timestamp: object = None
    tool_use_id: object = None
    name: object = None
    message: _Message | None = None
    tool_use_result: msgspec.Raw = msgspec.Raw(b"null")


class _Result(Struct, rename="camel", gc=False):
    agent_id: object = None


_ENTRY = msgspec.json.Decoder(_Entry)
_RESULT = msgspec.json.Decoder(_Result)
_MADE_UP_RESULT = regex.lazy(rb'"content": ?"\[Tool call interrupted: the session ended')


def steps(line: bytes) -> Iterator[Step]:
    entry = decode(_ENTRY, line)
    if entry and entry.type == "call-started" and isinstance(entry.tool_use_id, str):
        # It is written before the assistant's own line, and a resume rebuilds the call from it alone.
        yield Step("call", seconds(entry.timestamp) or None, entry.tool_use_id, tool=str(entry.name)[:100])
    if entry is None or entry.message is None or entry.type not in ("user", "assistant"):
        return
    # A resume closes an unfinished turn with lines of its own. Their times are not those of any work.
    if entry.message.model == "<synthetic>" or _MADE_UP_RESULT.search(line):
        return
    time, content = seconds(entry.timestamp) or None, entry.message.content
    found = False
    for block in () if isinstance(content, str) else content:
        if block.type == "tool_use" and isinstance(block.id, str):
            found = True
            yield Step("call", time, block.id, tool=str(block.name)[:100])
        elif block.type == "tool_result" and isinstance(block.tool_use_id, str):
            found = True
            result = decode(_RESULT, entry.tool_use_result) if b'"agentId"' in line else None
            started = str(result.agent_id) if result and result.agent_id else ""
            yield Step("result", time, block.tool_use_id, subagent=started)
    if not found:
        yield Step("prompt" if entry.type == "user" else "reply", time)
