"""What a line of a transcript means to a reader."""

import json
import re
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from agentstated.agents.claude.decoding import decode, json_object
from agentstated.agents.claude.facts import NOTICES
from agentstated.paths import absolute

EventKind = Literal[
    "prompt", "reply", "thinking", "tool_call", "tool_result", "subagent", "compaction", "system"
]

_ABSENT = msgspec.Raw(b"null")
_PATH_INPUTS = ("file_path", "notebook_path", "path")
# The first of these that a call has says best what it does.
_GIST_INPUTS = ("command", "file_path", "notebook_path", "pattern", "url", "query", "description", "skill")
_NEW_CONTENT_INPUTS = frozenset({"content", "new_string", "edits", "new_source"})
_MAX_PATHS = 100
_AGENT_ID = re.compile(r"[\w-]{1,100}")
_SUBAGENT = re.compile(rf"/subagents/(?:.*/)?agent-({_AGENT_ID.pattern})\.jsonl$")
_COMMAND = re.compile(r"<command-(name|args)>([^<]*)")
# Entries that are understood, and say nothing about the conversation.
_BOOKKEEPING = frozenset(
    {
        "agent-name",
        "agent_metadata",
        "ai-title",
        "api-request",
        "api-request-blob",
        "api-request-route",
        "api-request-shape",
        "atis-latch",
        "call-started",
        "cost-state",
        "custom-title",
        "file-history-delta",
        "file-history-snapshot",
        "last-prompt",
        "mode",
        "permission-mode",
        "progress",
        "queue-operation",
        "relocated",
        "summary",
        "tag",
        "tools-used",
        "worktree-state",
    }
)


class Event(Struct, frozen=True, omit_defaults=True):
    kind: EventKind
    # For a tool call, the gist of its input: the command, the path or the pattern.
    text: str = ""
    # Seconds since 1970, by the container's clock.
    time: float | None = None
    uuid: str = ""
    # The id that ties a tool call to its result, and to the subagent that it started.
    call: str = ""
    tool: str = ""
    # A tool call's arguments. Those that are not strings are given as JSON.
    input: dict[str, str] = {}
    # The absolute paths that a call or its result names.
    paths: tuple[str, ...] = ()
    # Whether it changes those files, rather than reads them.
    writes: bool = False
    error: bool = False
    # The id of the subagent that a `subagent` event links to.
    subagent: str = ""
    # Filled in by a Conversation: where the event lies, and the subagent to which it belongs.
    position: str = ""
    agent: str = ""


class Tokens(Struct, frozen=True):
    input: int = 0
    output: int = 0
    cache_read: int = 0
    cache_write: int = 0

    def __add__(self, other: "Tokens") -> "Tokens":
        return Tokens(
            self.input + other.input,
            self.output + other.output,
            self.cache_read + other.cache_read,
            self.cache_write + other.cache_write,
        )


class Charge(Struct, frozen=True):
    """Every line of one reply repeats its charge."""

    message: str
    model: str
    tokens: Tokens


class Line(Struct, frozen=True):
    uuid: str = ""
    time: float | None = None
    events: tuple[Event, ...] = ()
    charge: Charge | None = None
    # Why it was passed over.
    fault: Literal["torn", "unknown", "oversized", "thinned"] | None = None
    parent: str = ""


class _Entry(Struct, rename="camel", gc=False):
    type: object = None
    subtype: object = None
    uuid: object = None
    parent_uuid: object = None
    timestamp: object = None
    cwd: object = None
    content: object = None
    level: object = None
    is_meta: object = None
    is_compact_summary: object = None
    is_api_error_message: object = None
    compact_metadata: object = None
    message: msgspec.Raw = _ABSENT
    attachment: msgspec.Raw = _ABSENT
    tool_use_result: msgspec.Raw = _ABSENT


class _Outcome(Struct, rename="camel", gc=False):
    """`toolUseResult`, less the copies of files and output that make it bulky."""

    agent_id: object = None
    agent_type: object = None
    description: object = None
    persisted_output_path: object = None
    background_output_path: object = None
    bash_edit_diff: object = None


class _Attachment(Struct, gc=False):
    type: object = None
    prompt: object = None


_ENTRY = msgspec.json.Decoder(_Entry)
_OUTCOME = msgspec.json.Decoder(_Outcome)
_ATTACHMENT = msgspec.json.Decoder(_Attachment)


def read_line(line: bytes) -> Line:
    """Never raises: a line that cannot be understood has a `fault`."""
    entry = decode(_ENTRY, line)
    if entry is None:
        return Line(fault="torn" if line.strip() else None)
    uuid, time, charge = _string(entry.uuid)[:100], _time(entry.timestamp), None
    events: Iterator[Event]
    if entry.type == "assistant":
        message = json_object(entry.message)
        events, charge = _assistant(entry, message), _charge(message, uuid)
    elif entry.type == "user":
        events = _user(entry)
    elif entry.type == "system":
        events = _system(entry)
    elif entry.type == "attachment":
        events = _attachment(entry)
    else:
        return Line(uuid, time, fault=None if _string(entry.type) in _BOOKKEEPING else "unknown")
    dated = tuple(replace(event, uuid=uuid, time=time) for event in events)
    return Line(uuid, time, dated, charge, parent=_string(entry.parent_uuid))


def searchable_text(line: bytes) -> str:
    """What was said and done in a line. Recorded system prompts, tool definitions and requests give ""."""
    texts = (text for event in read_line(line).events for text in event.input.values() or (event.text,))
    return "\n".join(filter(None, texts))


def subagent_of(path: str) -> str | None:
    """The id of the subagent whose transcript this is."""
    match = _SUBAGENT.search(path)
    return match[1] if match else None


def _assistant(entry: _Entry, message: dict[str, object]) -> Iterator[Event]:
    for block in _blocks(message.get("content")):
        kind = block.get("type")
        if kind == "thinking":
            if text := _string(block.get("thinking")):
                yield Event("thinking", text)
        elif kind in ("tool_use", "server_tool_use", "mcp_tool_use"):
            yield _call(entry, block)
        elif kind != "redacted_thinking" and (text := _text(block)):
            yield Event("system", text, error=True) if entry.is_api_error_message else Event("reply", text)


def _call(entry: _Entry, block: dict[str, object]) -> Event:
    given = _mapping(block.get("input"))
    arguments = {name: _argument(value) for name, value in given.items()}
    return Event(
        "tool_call",
        next((arguments[name] for name in _GIST_INPUTS if name in arguments), ""),
        call=_string(block.get("id")),
        tool=_string(block.get("name")),
        input=arguments,
        paths=_paths(entry, [given.get(name) for name in _PATH_INPUTS]),
        writes=not _NEW_CONTENT_INPUTS.isdisjoint(given),
    )


def _argument(value: object) -> str:
    try:
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    except RecursionError:
        return "[too deeply nested to show]"


def _user(entry: _Entry) -> Iterator[Event]:
    typed = []
    for block in _blocks(json_object(entry.message).get("content")):
        if block.get("type") == "tool_result":
            yield from _result(entry, block)
        elif text := _text(block):
            if text.startswith("<command-") and (parts := dict(_COMMAND.findall(text))):
                text = f"{parts.get('name', '')} {parts.get('args', '')}".strip()
            if entry.is_meta or entry.is_compact_summary or text.startswith(NOTICES):
                yield Event("system", text)
            else:
                typed.append(text)
    if typed:
        yield Event("prompt", "\n\n".join(typed))


def _result(entry: _Entry, block: dict[str, object]) -> Iterator[Event]:
    outcome = decode(_OUTCOME, entry.tool_use_result) or _Outcome()
    call = _string(block.get("tool_use_id"))
    if _AGENT_ID.fullmatch(agent := _string(outcome.agent_id)):
        purpose = _string(outcome.description) or _string(outcome.agent_type)
        yield Event("subagent", purpose, call=call, subagent=agent)
    changed = _mapping(outcome.bash_edit_diff).get("changedFiles")
    named = [outcome.persisted_output_path, outcome.background_output_path]
    yield Event(
        "tool_result",
        "\n".join(filter(None, map(_text, _blocks(block.get("content"))))),
        call=call,
        paths=_paths(entry, named + (changed if isinstance(changed, list) else [])),
        error=block.get("is_error") is True,
    )


def _system(entry: _Entry) -> Iterator[Event]:
    if entry.subtype == "compact_boundary":
        facts = _mapping(entry.compact_metadata)
        tokens = _count(facts.get("preTokens"))
        notes = ", ".join(filter(None, (_string(facts.get("trigger")), f"{tokens:,} tokens" * bool(tokens))))
        yield Event("compaction", "Conversation compacted" + f" ({notes})" * bool(notes))
    elif text := _string(entry.content):
        yield Event("system", text, error=entry.level == "error")


def _attachment(entry: _Entry) -> Iterator[Event]:
    """Attachments are context that the CLI adds, but for a prompt typed while the agent was busy."""
    attachment = decode(_ATTACHMENT, entry.attachment)
    if attachment and attachment.type == "queued_command":
        for text in filter(None, map(_text, _blocks(attachment.prompt))):
            yield Event("system" if text.startswith(NOTICES) else "prompt", text)


def _charge(message: dict[str, object], uuid: str) -> Charge | None:
    model, usage = _string(message.get("model"))[:200], _mapping(message.get("usage"))
    if model in ("", "<synthetic>"):
        return None
    names = ("input_tokens", "output_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
    return Charge(_string(message.get("id")) or uuid, model, Tokens(*(_count(usage.get(n)) for n in names)))


def _paths(entry: _Entry, values: list[object]) -> tuple[str, ...]:
    paths = (absolute(value, _string(entry.cwd)) for value in values[:_MAX_PATHS])
    return tuple(dict.fromkeys(filter(None, paths)))


def _blocks(content: object) -> list[dict[str, object]]:
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    return [block for block in content if isinstance(block, dict)] if isinstance(content, list) else []


def _text(block: dict[str, object]) -> str:
    kind = _string(block.get("type"))
    return _string(block.get("text")) if kind == "text" else f"[{kind}]"


def _time(value: object) -> float | None:
    try:
        moment = datetime.fromisoformat(_string(value))
    except ValueError:
        return None
    seconds = moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    return seconds if 0 <= seconds < 1e11 else None


def _string(value: object) -> str:
    return value if isinstance(value, str) else ""


def _count(value: object) -> int:
    return value if isinstance(value, int) and 0 <= value < 1 << 40 else 0


def _mapping(value: object) -> dict[str, object]:
    return value if isinstance(value, dict) else {}
