"""What a line of a transcript means to a reader."""

import json
from collections.abc import Collection, Iterator
from typing import Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from agentstated import regex
from agentstated.agents.claude import prompts
from agentstated.agents.decoding import decode, json_object, seconds
from agentstated.agents.events import Charge, Event, Image, Line, Tokens, Transcripts, image, without_colours
from agentstated.paths import absolute

_ABSENT = msgspec.Raw(b"null")
_PATH_INPUTS = ("file_path", "notebook_path", "path")
# The first of these that a call has says best what it does.
_GIST_INPUTS = ("command", "file_path", "notebook_path", "pattern", "url", "query", "description", "skill")
_NEW_CONTENT_INPUTS = frozenset({"content", "new_string", "edits", "new_source"})
_MAX_PATHS = 100
_AGENT_ID = regex.lazy(r"[\w-]{1,100}")
# Version 2.0 keeps a subagent beside the main transcript.
_SUBAGENT = regex.lazy(rf"(?:^project/|/subagents/(?:.*/)?)agent-({_AGENT_ID.pattern})\.jsonl$")
_READ_ONLY_TOOLS = frozenset(
    {"Read", "Grep", "Glob", "LS", "WebFetch", "WebSearch", "TodoWrite", "ToolSearch", "AskUserQuestion"}
)
_QUEUE: dict[str, Literal["add", "start", "deliver", "withdraw"]] = {
    "enqueue": "add",
    "dequeue": "start",
    "remove": "deliver",
    "popAll": "withdraw",
}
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
        "relocated",
        "summary",
        "tag",
        "tools-used",
        "worktree-state",
    }
)


class _Entry(Struct, rename="camel", gc=False):
    type: object = None
    subtype: object = None
    uuid: object = None
    parent_uuid: object = None
    timestamp: object = None
    cwd: object = None
    content: object = None
    level: object = None
    operation: object = None
    origin: object = None
    is_sidechain: object = None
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
    background_task_id: object = None
    bash_edit_diff: object = None
    answers: object = None


class _Attachment(Struct, rename="camel", gc=False):
    type: object = None
    command_mode: object = None
    origin: object = None
    is_meta: object = None
    prompt: object = None


_ENTRY = msgspec.json.Decoder(_Entry)
_OUTCOME = msgspec.json.Decoder(_Outcome)
_ATTACHMENT = msgspec.json.Decoder(_Attachment)


def read_line(line: bytes) -> Line:
    """Never raises: a line that cannot be understood has a `fault`."""
    entry = decode(_ENTRY, line)
    if entry is None:
        return Line(fault="torn" if line.strip() else None)
    uuid, time = _string(entry.uuid)[:100], seconds(entry.timestamp) or None
    events: Iterator[Event]
    charges: tuple[Charge, ...] = ()
    queue = None
    if entry.type == "assistant":
        message = json_object(entry.message)
        events, charges = _assistant(entry, message), tuple(_charges(message, uuid))
    elif entry.type == "user":
        events = _user(entry)
    elif entry.type == "system":
        events = _system(entry)
    elif entry.type == "attachment":
        events = _attachment(entry)
    elif entry.type == "queue-operation":
        queue = _QUEUE.get(_string(entry.operation))
        events = _said(_blocks(entry.content) if queue else [], by_person=_by_person(entry))
    else:
        return Line(uuid, time, fault=None if _string(entry.type) in _BOOKKEEPING else "unknown")
    # Version 1.0 keeps its subagents' entries in the main transcript, and gives them no id.
    agent = "sidechain" if entry.is_sidechain is True else ""
    dated = tuple(replace(event, uuid=uuid, time=time, agent=agent) for event in events)
    return Line(uuid, time, dated, charges, parent=_string(entry.parent_uuid), queue=queue)


def transcripts(main: str, stored: Collection[str]) -> Transcripts:
    return Transcripts({found[1]: p for p in stored if p != main and (found := _SUBAGENT.search(p))})


def _assistant(entry: _Entry, message: dict[str, object]) -> Iterator[Event]:
    for block in _blocks(message.get("content")):
        kind = block.get("type")
        if kind == "thinking":
            if text := _string(block.get("thinking")):
                yield Event("thinking", text)
        elif kind in ("tool_use", "server_tool_use", "mcp_tool_use"):
            yield _call(entry, block)
        elif kind != "redacted_thinking" and (text := _text(block)):
            failed = bool(entry.is_api_error_message)
            by_cli = failed or message.get("model") == "<synthetic>"
            yield Event("system" if by_cli else "reply", text, error=failed)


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
        read_only=_string(block.get("name")) in _READ_ONLY_TOOLS,
    )


def _argument(value: object) -> str:
    try:
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    except RecursionError:
        return "[too deeply nested to show]"


def _user(entry: _Entry) -> Iterator[Event]:
    rest = []
    for block in _blocks(json_object(entry.message).get("content")):
        if block.get("type") == "tool_result":
            yield from _result(entry, block)
        else:
            rest.append(block)
    yield from _said(rest, by_person=_by_person(entry) and not entry.is_compact_summary)


def _by_person(entry: _Entry | _Attachment) -> bool:
    return not entry.is_meta and _mapping(entry.origin).get("kind", "human") == "human"


def _said(blocks: list[dict[str, object]], *, by_person: bool) -> Iterator[Event]:
    """The notices in a message from the user's side, and then what was typed."""
    typed = []
    for text in filter(None, map(_text, blocks)):
        parts = prompts.split(text)
        yield from (Event("system", without_colours(n), call=prompts.ended_call(n)) for n in parts.notices)
        if parts.typed:
            typed.append(parts.typed)
    if typed:
        yield Event("prompt" if by_person else "system", "\n\n".join(typed), images=_images(blocks))


def _images(blocks: list[dict[str, object]]) -> tuple[Image, ...]:
    sources = (_mapping(block.get("source")) for block in blocks if block.get("type") == "image")
    return tuple(filter(None, (image(source.get("media_type"), source.get("data")) for source in sources)))


def _result(entry: _Entry, block: dict[str, object]) -> Iterator[Event]:
    outcome = decode(_OUTCOME, entry.tool_use_result) or _Outcome()
    call = _string(block.get("tool_use_id"))
    if _AGENT_ID.fullmatch(agent := _string(outcome.agent_id)):
        purpose = _string(outcome.description) or _string(outcome.agent_type)
        yield Event("subagent", purpose, call=call, subagent=agent)
    changed = _mapping(outcome.bash_edit_diff).get("changedFiles")
    named = [outcome.persisted_output_path, outcome.background_output_path]
    blocks, failed = _blocks(block.get("content")), block.get("is_error") is True
    text = "\n".join(filter(None, map(_text, blocks)))
    yield Event(
        "tool_result",
        without_colours(text),
        call=call,
        paths=_paths(entry, named + (changed if isinstance(changed, list) else [])),
        error=failed,
        background=bool(outcome.background_task_id),
        images=_images(blocks),
    )
    answers = "\n".join(filter(None, map(_string, _mapping(outcome.answers).values())))
    if typed := prompts.feedback(text) if failed else answers:
        yield Event("prompt", typed)


def _system(entry: _Entry) -> Iterator[Event]:
    if entry.subtype == "compact_boundary":
        facts = _mapping(entry.compact_metadata)
        tokens = _count(facts.get("preTokens"))
        notes = ", ".join(
            filter(None, (_string(facts.get("trigger")), f"{tokens:,} tokens" if tokens else ""))
        )
        yield Event("compaction", f"Conversation compacted ({notes})" if notes else "Conversation compacted")
    elif text := _string(entry.content):
        parts = prompts.split(text) if entry.subtype == "local_command" else None
        if parts and parts.is_command:
            yield Event("prompt", parts.typed)
        else:
            yield Event("system", without_colours(text), error=entry.level == "error")


def _attachment(entry: _Entry) -> Iterator[Event]:
    """Attachments are context that the CLI adds, but for a prompt typed while the agent was busy."""
    attachment = decode(_ATTACHMENT, entry.attachment)
    if attachment and attachment.type == "queued_command":
        typed = _by_person(attachment) and attachment.command_mode in (None, "prompt", "bash")
        yield from _said(_blocks(attachment.prompt), by_person=typed)


def _charges(message: dict[str, object], uuid: str) -> Iterator[Charge]:
    model, usage = _string(message.get("model"))[:200], _mapping(message.get("usage"))
    if model in ("", "<synthetic>"):
        return
    message_id = _string(message.get("id")) or uuid
    yield Charge(message_id, model, _tokens(usage))
    # The totals leave out the requests that the API made on its own.
    steps = usage.get("iterations")
    for index, step in enumerate(map(_mapping, steps) if isinstance(steps, list) else ()):
        if step.get("type") in ("advisor_message", "compaction"):
            yield Charge(f"{message_id}/{index}", _string(step.get("model"))[:200] or model, _tokens(step))


def _tokens(usage: dict[str, object]) -> Tokens:
    names = ("input_tokens", "output_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
    return Tokens(*(_count(usage.get(name)) for name in names))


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


def _string(value: object) -> str:
    return value if isinstance(value, str) else ""


def _count(value: object) -> int:
    return value if isinstance(value, int) and 0 <= value < 1 << 40 else 0


def _mapping(value: object) -> dict[str, object]:
    return value if isinstance(value, dict) else {}
