"""The folder name that Claude Code derives from a working directory."""

import re
import struct

_LONGEST = 200
_DIGITS = "0123456789abcdefghijklmnopqrstuvwxyz"


def slug(cwd: str) -> str:
    """The name under `projects/` for the real path `cwd`."""
    # The CLI sees bytes that are not UTF-8 as U+FFFD, and counts in UTF-16 code units.
    encoded = cwd.encode(errors="surrogateescape").decode(errors="replace").encode("utf-16-le")
    units = struct.unpack(f"<{len(encoded) // 2}H", encoded)
    name = re.sub("[^A-Za-z0-9]", "-", "".join(map(chr, units[:_LONGEST])))
    return name if len(units) <= _LONGEST else f"{name}-{_hash(units)}"


def _hash(units: tuple[int, ...]) -> str:
    value = 0
    for unit in units:
        value = (value * 31 + unit) % 2**32
    value = min(value, 2**32 - value)
    digits = ""
    while value:
        value, digit = divmod(value, 36)
        digits = _DIGITS[digit] + digits
    return digits or "0"
