"""Reads the JSON that Claude Code writes, which may be torn, damaged or hostile."""

import codecs
import re
from typing import TypeVar

import msgspec

T = TypeVar("T")

# JavaScript writes half a surrogate pair when it cuts a string short, and msgspec refuses that.
# Escaped backslashes and whole pairs are matched too, so that they are stepped over.
_ESCAPE = re.compile(rb"(?i)\\(?:\\|ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}|(ud[89a-f][0-9a-f]{2}))")


def well_formed(data: bytes) -> bytes:
    """`data` at the same length, with lone surrogates as U+FFFD and a byte order mark as spaces."""
    if data.startswith(codecs.BOM_UTF8):
        data = b"   " + data[3:]
    return _ESCAPE.sub(lambda escape: rb"\ufffd" if escape[1] else escape[0], data)


def decode(decoder: msgspec.json.Decoder[T], data: bytes | memoryview | msgspec.Raw) -> T | None:
    """The value in `data`, or None if it is not JSON of the decoder's type."""
    try:
        return decoder.decode(data)
    except (msgspec.ValidationError, RecursionError):
        return None
    except (msgspec.DecodeError, UnicodeError):
        pass
    try:
        return decoder.decode(well_formed(bytes(data)).decode(errors="replace"))
    except (msgspec.DecodeError, RecursionError):
        return None


_OBJECT = msgspec.json.Decoder(dict[str, object])


def json_object(data: bytes | msgspec.Raw) -> dict[str, object]:
    """The JSON object in `data`; empty if there is none."""
    return decode(_OBJECT, data) or {}
