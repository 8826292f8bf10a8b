"""The lines of a rollout, which may be torn, damaged or hostile."""

from collections.abc import Iterator
from typing import NamedTuple

import msgspec

from agentstated import regex
from agentstated.agents.decoding import decode, field_of, items_of, json_object, seconds
from agentstated.paths import absolute

CALLS = ("function_call", "custom_tool_call", "local_shell_call")
RESULTS = ("function_call_output", "custom_tool_call_output")
# A first line holds all of the agent's instructions.
LONGEST_FIRST_LINE = 1 << 20

_PATCHED = regex.lazy(r"(?m)^\*\*\* (?:(?:Add|Update|Delete) File|Move to): ([^\r\n]+)")
_ENCRYPTED = regex.lazy(rb'"encrypted_content": ?("[\w+/=-]++")')


class Record(msgspec.Struct):
    type: str
    timestamp: object = None
    payload: dict[str, object] = {}

    @property
    def kind(self) -> str:
        """What its payload is. A finished item has a type of its own."""
        if self.type not in ("response_item", "event_msg"):
            return self.type
        finished = self.payload.get("type") == "item_completed"
        return text_of(field_of(self.payload, "item", "type") if finished else self.payload.get("type"))

    @property
    def time(self) -> float | None:
        return seconds(self.timestamp) or None

    @property
    def call(self) -> str:
        return text_of(self.payload.get("call_id"))[:200]

    @property
    def prompt(self) -> str | None:
        """What the user typed. The `user` messages for the model also hold what Codex itself adds."""
        if self.kind == "UserMessage":
            return text_of(field_of(self.payload, "item", "content"))
        return text_of(self.payload.get("message")) if self.kind == "user_message" else None

    @property
    def is_reply(self) -> bool:
        return self.kind == "message" and self.payload.get("role") == "assistant"

    @property
    def arguments(self) -> dict[str, object]:
        """Those of a tool call."""
        payload = self.payload
        if isinstance(action := payload.get("action"), dict):
            return action
        text = text_of(payload.get("arguments") or payload.get("input"))
        return json_object(text.encode(errors="replace")) or {"input": text}

    @property
    def patched(self) -> Iterator[str]:
        """The files that a call of `apply_patch` names, as the model wrote them."""
        for value in self.arguments.values():
            for text in items_of(value) or [value]:
                if isinstance(text, str) and "*** Begin Patch" in text:
                    yield from _PATCHED.findall(text)

    @property
    def subagent(self) -> str:
        """For a tool's result, the thread that the call started."""
        output = text_of(self.payload.get("output"))
        started = json_object(output.encode(errors="replace")) if output.startswith('{"agent_id"') else {}
        return text_of(started.get("agent_id"))[:200]


_RECORD = msgspec.json.Decoder(Record)


def record(line: bytes | memoryview) -> Record | None:
    return decode(_RECORD, line)


def text_of(value: object) -> str:
    """A string, or the text in a list of parts."""
    if isinstance(value, str):
        return value
    return "\n".join(text for part in items_of(value) if isinstance(text := field_of(part, "text"), str))


class Header(NamedTuple):
    """What a rollout's first line says."""

    cwd: str = ""
    began: float = 0
    # The thread whose subagent it is.
    parent: str = ""
    # The rollout that it continues, and how many of that one's bytes.
    base: tuple[str, int] | None = None


def header(first_line: bytes) -> Header:
    if not (first := record(first_line)) or first.type != "session_meta":
        return Header()
    meta = first.payload
    parent = meta.get("parent_thread_id")
    parent = parent or field_of(meta, "source", "subagent", "thread_spawn", "parent_thread_id")
    base, size = (field_of(meta, "history_base", key) for key in ("thread_id", "end_byte_offset"))
    return Header(
        absolute(meta.get("cwd")) or "",
        first.time or 0,
        text_of(parent)[:200],
        (base[:200], size) if isinstance(base, str) and isinstance(size, int) and size > 0 else None,
    )


def signed_spans(line: bytes) -> list[tuple[int, int]]:
    """The reasoning and the summaries that the provider has encrypted."""
    spans = [match.span(1) for match in _ENCRYPTED.finditer(line)]
    found = record(line) if spans else None
    return spans if found and found.kind in ("reasoning", "compaction", "compacted") else []
