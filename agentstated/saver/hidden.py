"""What masking took out of one file, gathered as its ranges are read."""

import re
from bisect import bisect_right
from typing import NamedTuple
from zlib import crc32

from agentstated.redact import detection
from agentstated.redact.masker import Window

#: How many masked bytes before a mask its context covers.
CONTEXT = 64
_NEAR = 16
#: Past either limit, a file's secrets are masked and not sealed. Seals lie in records, which stay in memory.
MOST_MASKS = 200_000
MOST_SEALED = 16 << 20
TOO_MANY = "too many to seal"

_STARS = re.compile(rb"\*\*\*\*++")


def context(before: bytes) -> int:
    """Tells a mask from others after an edit has moved it. It digests masked bytes, so it reveals nothing.

    The high half covers CONTEXT bytes, and the low half only the last few on the mask's own line.
    """
    near = before[-_NEAR:].rpartition(b"\n")[2]
    return (crc32(before[-CONTEXT:]) & 0xFFFF) << 16 | crc32(near) & 0xFFFF


class Secret(NamedTuple):
    offset: int
    value: bytes
    name: str
    # The masked bytes before it.
    before: bytes

    @property
    def end(self) -> int:
        return self.offset + len(self.value)


class Hidden:
    """Ranges may be added in any order, and may overlap."""

    def __init__(self, *, with_stars: bool = False) -> None:
        """`with_stars` also gathers each run of `*`, which may be a mask that a restore left."""
        # Names for `Entry.masked` that belong to no mask.
        self.flags: set[str] = set()
        self._with_stars, self._size = with_stars, 0
        self._secrets: dict[int, Secret] = {}
        self._stars: dict[int, Secret] = {}

    def add(self, window: Window, offset: int, margin: int = 0) -> bytes:
        """Return the window, which lies at `offset`, masked. Its first `margin` bytes are only context."""
        masked = window.masked()
        self.flags |= window.flags
        for start, end, name in window.spans:
            if (start := max(start, margin)) >= end:
                continue
            known = self._secrets.get(offset + start)
            growth = end - start - (len(known.value) if known else 0)
            if growth > 0 and (len(self._secrets) >= MOST_MASKS or self._size + growth > MOST_SEALED):
                self.flags.add(TOO_MANY)
            elif growth >= 0:
                before = masked[max(0, start - CONTEXT) : start]
                self._secrets[offset + start] = Secret(offset + start, window.raw[start:end], name, before)
                self._size += growth
        for run in _STARS.finditer(masked) if self._with_stars else ():
            if len(self._stars) >= 2 * MOST_MASKS:
                break
            start, end = max(run.start(), margin), min(run.end(), run.start() + MOST_SEALED)
            known = self._stars.get(offset + start)
            if end - start > (len(known.value) if known else 0):
                before = masked[max(0, start - CONTEXT) : start]
                self._stars[offset + start] = Secret(offset + start, masked[start:end], "", before)
        return masked[margin:]

    def __bool__(self) -> bool:
        return bool(self._secrets or self._stars or self.flags)

    def secrets(self) -> list[Secret]:
        return _joined(self._secrets)

    def stars(self) -> list[Secret]:
        """Those of this file's own masks are among them."""
        return _joined(self._stars)


def covering(secrets: list[Secret], offset: int, length: int) -> Secret | None:
    """The one of the sorted `secrets` that holds the whole of a range."""
    index = bisect_right(secrets, offset, key=lambda secret: secret.offset) - 1
    return secrets[index] if index >= 0 and secrets[index].end >= offset + length else None


def _joined(parts: dict[int, Secret]) -> list[Secret]:
    """The end of a range may have cut a secret in two."""
    joined: list[Secret] = []
    for offset in sorted(parts):
        part = parts[offset]
        if joined and (last := joined[-1]).end >= offset:
            name = max(last.name, part.name, key=detection.rank)
            joined[-1] = last._replace(value=last.value + part.value[last.end - offset :], name=name)
        else:
            joined.append(part)
    return joined
