"""Secrets known only by what precedes them, as when an agent prints `.env`, `.npmrc` or a remote's URL."""

import re
from collections.abc import Iterator

from agentstated.redact.env import live_secrets
from agentstated.redact.patterns import LOOKAHEAD

_URL = b"://"
#: Where one of these occurs, `spans` is worth a call.
ANCHORS = (b"PASSWORD=", b"SECRET=", b"TOKEN=", b"KEY=", b"_authToken=", b"aws_secret_access_key", _URL)

_LONGEST_NAME = 48
_NAME_START = re.compile(rb"[A-Z0-9_]*+\Z")
# Printable ASCII, up to a quote or an escape. What starts with a bracket or a $ only refers to a value.
_VALUE = re.compile(rb"""(?:(?<==)| ?= ?)(?:\\{0,3}"|')?(?![=$<{(\[`])([!#-&(-\[\]-~]{8,2048}+)""")
_USER_INFO = re.compile(rb"://[\w.%+-]*+:[!#-&(-.0-?A-\[\]-~]++@")
_DIGIT = re.compile(rb"[0-9]")
_JUDGED = LOOKAHEAD - 8


def spans(data: bytes, start: int, anchor: bytes) -> Iterator[tuple[int, int, str]]:
    """What would be a secret in the environment. It must have a digit, which code in its place seldom has."""
    if anchor == _URL:
        if url := _USER_INFO.match(data, start, start + _JUDGED):
            yield from _judged(b"URL", url[0], start, "url-password")
    elif value := _VALUE.match(data, start + len(anchor)):
        before = _NAME_START.findall(data, max(0, start - _LONGEST_NAME), start)[0]
        yield from _judged(before + anchor, value[1], value.start(1), "assigned-secret")


def _judged(name: bytes, value: bytes, start: int, label: str) -> Iterator[tuple[int, int, str]]:
    head = value[:_JUDGED]
    for secret in live_secrets({name.decode(): head.decode()}) if _DIGIT.search(head) else ():
        if (offset := head.rfind(secret)) >= 0 and _DIGIT.search(secret):
            yield start + offset, start + offset + len(value if secret == head else secret), label
