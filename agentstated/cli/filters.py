"""The arguments that narrow down a list of sessions."""

import time
from argparse import ArgumentParser, ArgumentTypeError
from datetime import datetime

from agentstated.cli import terminal
from agentstated.units import UnitError, parse_duration

_PATIENCE_SECONDS = 3.0


def add_filters(parser: ArgumentParser) -> None:
    parser.add_argument("--workspace", metavar="NAME", help="only sessions that this workspace wrote to")
    parser.add_argument(
        "--tag", metavar="KEY=VALUE", type=tag, action="append", default=[], help="only with this tag"
    )
    when = "such as 2027-01-31T14:30, or an age such as 2d"
    parser.add_argument("--since", metavar="WHEN", type=moment, help=f"last active from this time on, {when}")
    parser.add_argument("--until", metavar="WHEN", type=moment, help="last active up to this time")
    parser.add_argument("--refresh", action="store_true", help="read every session again, not the cache")


def count(text: str) -> int:
    if not (text.isascii() and text.isdigit() and 0 < len(text) < 10 and int(text)):
        raise ArgumentTypeError(f"{text[:40]!r} is not a number from 1 to 999999999")
    return int(text)


def tag(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not (key and equals):
        raise ArgumentTypeError(f"{text[:40]!r} is not KEY=VALUE")
    return key, value


def moment(text: str) -> float:
    try:
        return time.time() - parse_duration(text)
    except UnitError:
        pass
    try:
        return datetime.fromisoformat(text).timestamp()
    except (ValueError, OverflowError):
        raise ArgumentTypeError(
            f"{text[:40]!r} is neither a time such as 2027-01-31T14:30 nor an age such as 2d"
        ) from None


def local_time(moment: datetime | None) -> str:
    """In a form that --at, --since and --until take back."""
    return moment.astimezone().strftime("%Y-%m-%d %H:%M:%S") if moment else "unknown"


class Counter:
    """Says on stderr, now and then, how far a long pass over the sessions has come."""

    def __init__(self, action: str) -> None:
        self._action, self._shown = action, time.monotonic()

    def __call__(self, done: int, total: int) -> None:
        if done < total and time.monotonic() - self._shown >= _PATIENCE_SECONDS:
            self._shown = time.monotonic()
            terminal.warn(f"{self._action}: {done} of {total} sessions")
