"""Reads the JSON that an agent writes, which may be torn, damaged or hostile."""

import codecs
from datetime import UTC, datetime
from typing import TypeVar

import msgspec

from agentstated import regex

T = TypeVar("T")

# JavaScript writes half a surrogate pair when it cuts a string short, and msgspec refuses that.
# Escaped backslashes and whole pairs are matched too, so that they are stepped over.
_ESCAPE = regex.lazy(rb"(?i)\\(?:\\|ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}|(ud[89a-f][0-9a-f]{2}))")
_SECRET_KEY = regex.lazy(r"(?i)(?:token|secret|key|password)$")
_SHORTEST_TOKEN = 8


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


def login_tokens(credentials_json: bytes) -> dict[str, str]:
    """The secrets in a file of credentials, by dotted name, such as `claudeAiOauth.accessToken`."""
    found = {}
    pending = [("", json_object(credentials_json))]
    while pending:
        prefix, record = pending.pop()
        for key, value in record.items():
            if isinstance(value, dict):
                pending.append((f"{prefix}{key}."[-200:], value))
            elif isinstance(value, str) and len(value) >= _SHORTEST_TOKEN and _SECRET_KEY.search(key):
                found[prefix + key] = value
    return found


def field_of(value: object, *keys: str) -> object:
    """What lies at these keys of nested objects, or None."""
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def items_of(value: object) -> list[object]:
    return value if isinstance(value, list) else []


def seconds(timestamp: object) -> float:
    """An ISO time in seconds since 1970. Zero if it is none, or too far off for a date to be made of it."""
    try:
        moment = datetime.fromisoformat(str(timestamp))
    except ValueError:
        return 0
    found = moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    return found if 0 <= found < 1e11 else 0
