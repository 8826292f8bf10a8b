"""Sizes and durations, as people write and read them."""

import re

from agentstated.errors import UsageError

_AMOUNT = r"([0-9]{1,18}(?:\.[0-9]{1,9})?) ?([a-z]*)"
_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_DURATIONS = _SECONDS | {"w": 7 * 86400}
_BYTES = {"": 1, "b": 1} | {
    letter + suffix: base**power
    for power, letter in enumerate("kmgtp", start=1)
    for suffix, base in (("", 1024), ("ib", 1024), ("b", 1000))
}


class UnitError(UsageError, ValueError):
    """Also a ValueError, so that the parsers can serve as argparse types."""


def parse_size(text: str) -> int:
    """`4GiB` and `4G` count in 1,024s, `4GB` in 1,000s, and a bare number is bytes."""
    match = re.fullmatch(_AMOUNT, text.strip().lower())
    if not match or match[2] not in _BYTES:
        raise UnitError(f"{text[:40]!r} is not a size; write one such as 512MiB or 4GiB")
    return round((float(match[1]) if "." in match[1] else int(match[1])) * _BYTES[match[2]])


def parse_duration(text: str) -> float:
    """Seconds. Only zero may lack a unit: `14` meant as days must never expire in seconds."""
    if text.strip() == "0":
        return 0.0
    match = re.fullmatch(_AMOUNT, text.strip())
    if not match or match[2] not in _DURATIONS:
        raise UnitError(f"{text[:40]!r} is not a duration; write one such as 30s, 5m, 12h, 14d or 2w")
    return float(match[1]) * _DURATIONS[match[2]]


def format_size(size: float) -> str:
    if abs(size) < 1024:
        return f"{size:.0f} B"
    for unit in ("KiB", "MiB", "GiB", "TiB", "PiB"):
        size /= 1024
        if abs(round(size, 1)) < 1024 or unit == "PiB":
            break
    return f"{size:.1f} {unit}"


def format_duration(seconds: float) -> str:
    """In the largest unit that fits, to one decimal below ten: `0.2s`, `1.5h`, `14d`."""
    unit = next((unit for unit, length in _SECONDS.items() if abs(seconds) >= length), "s")
    amount = seconds / _SECONDS[unit]
    return f"{amount:.{1 if abs(amount) < 10 else 0}f}".removesuffix(".0") + unit
