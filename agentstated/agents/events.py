"""What a line of any agent's transcript means to a reader."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

from msgspec import Struct

from agentstated import regex

EventKind = Literal[
    "prompt", "reply", "thinking", "tool_call", "tool_result", "subagent", "compaction", "system"
]

_IMAGE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")
_BASE64 = regex.lazy(r"[A-Za-z0-9+/]+={0,2}")
# Colours, cursor movements, hyperlinks and character sets.
_TERMINAL_CODES = regex.lazy(r"\x1b(?:\[[0-9;:?]{0,60}[A-Za-z]|\]8;[^\x07\x1b\n]{0,2000}(?:\x07|\x1b\\)|\(B)")


class Image(Struct, frozen=True):
    type: str
    # In base64.
    data: str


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
    # The tool is known to change no file.
    read_only: bool = False
    # A result whose command goes on running. A `system` event with the same `call` tells of its end.
    background: bool = False
    images: tuple[Image, ...] = ()
    # The rest is filled in by a Conversation. Where the event lies, and the subagent to which it belongs.
    position: str = ""
    agent: str = ""
    # A tool call's number, as `--before` takes it.
    number: str = ""
    # A prompt that was typed, and then taken back or still waiting when the transcript ends.
    unsent: bool = False
    # The position of the prompt that this one replaces. All from there up to here was abandoned.
    replaces: str = ""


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
    """The tokens of one request. Of several charges with one `message`, the last counts."""

    # It must be the same in every copy of the message, and differ between sessions.
    message: str
    # If empty, the last `Line.model` holds.
    model: str
    tokens: Tokens


class Line(Struct, frozen=True):
    # Lines with the same uuid are copies of one entry.
    uuid: str = ""
    time: float | None = None
    events: tuple[Event, ...] = ()
    charges: tuple[Charge, ...] = ()
    # Why it was passed over.
    fault: Literal["torn", "unknown", "oversized", "thinned"] | None = None
    # The uuid of the entry that it follows.
    parent: str = ""
    # The model that answers from here on.
    model: str = ""
    # What it does to the queue of prompts typed in mid-turn. "add" queues its events, "start" begins a
    # turn with one, "deliver" hands one to the running turn, and "withdraw" takes them back for editing.
    queue: Literal["add", "start", "deliver", "withdraw"] | None = None


class Transcripts(NamedTuple):
    """The transcripts of a session other than its main one, as stored paths."""

    # By the id that `Event.subagent` gives.
    subagents: Mapping[str, str]
    # Those that the main one continues, oldest first, each with the number of its bytes that count.
    inherited: tuple[tuple[str, int], ...] = ()


def image(media_type: object, data: object) -> Image | None:
    """None unless it is a raster image in valid base64, which is safe to put in a page."""
    if media_type in _IMAGE_TYPES and isinstance(data, str) and _BASE64.fullmatch(data):
        return Image(str(media_type), data)
    return None


def without_colours(text: str) -> str:
    return _TERMINAL_CODES.sub("", text) if "\x1b" in text else text
