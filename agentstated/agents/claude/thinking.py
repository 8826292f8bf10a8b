"""Finds signed thinking blocks. The API refuses a conversation in which one was altered."""

import msgspec

from agentstated.agents.decoding import decode, well_formed


class _Entry(msgspec.Struct):
    message: msgspec.Raw


class _Message(msgspec.Struct):
    content: list[msgspec.Raw]


class _Block(msgspec.Struct):
    type: str
    signature: str | None = None


_ENTRY = msgspec.json.Decoder(_Entry)
_MESSAGE = msgspec.json.Decoder(_Message)
_BLOCK = msgspec.json.Decoder(_Block)


def signed_spans(line: bytes) -> list[tuple[int, int]]:
    """Start and end of each signed or redacted thinking block in the message of one whole line.

    A look-alike in a tool's input or result is not one, and a torn line has none.
    """
    if b'thinking"' not in line:
        return []
    line = well_formed(line)
    entry = decode(_ENTRY, line)
    message = decode(_MESSAGE, entry.message) if entry else None
    if entry is None or message is None:
        return []
    spans = []
    end = line.find(entry.message)
    for raw in message.content:
        start = line.find(raw, end)
        if start < 0:
            break
        end = start + len(raw)
        block = decode(_BLOCK, raw)
        if block and (block.type == "redacted_thinking" or (block.type == "thinking" and block.signature)):
            spans.append((start, end))
    return spans
