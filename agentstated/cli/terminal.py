"""Output for people and for programs. Text from containers must never drive the terminal."""

import os
import sys
import time
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Literal, NoReturn, Self

from agentstated import regex

if TYPE_CHECKING:
    from tqdm import tqdm

# Controls, lone surrogates from file names, and the marks that reorder text.
_UNSAFE = "\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\u2028\u2029\ud800-\udfff"
_IN_TEXT = regex.lazy(f"[{_UNSAFE}]")
_IN_LINE = regex.lazy(f"[\t\n{_UNSAFE}]")
_STYLES = {"bold": 1, "dim": 2, "red": 31, "green": 32, "yellow": 33, "blue": 34, "magenta": 35, "cyan": 36}
_QUIET_SECONDS = 1.0
_NAMED = 3

Style = Literal["bold", "dim", "red", "green", "yellow", "blue", "magenta", "cyan"]


def safe(text: str, *, lines: bool = False) -> str:
    """The text with its control characters spelt out. With `lines`, newlines and tabs stay."""
    return (_IN_TEXT if lines else _IN_LINE).sub(lambda match: ascii(match[0])[1:-1], text)


def paint(text: str, style: Style) -> str:
    """Colour for text that is already safe, where the output is a terminal that wants it."""
    wanted = sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    return f"\x1b[{_STYLES[style]}m{text}\x1b[0m" if wanted else text


def warn(message: str) -> None:
    print(f"agentstated: {safe(message)}", file=sys.stderr)


def warn_of(what: str, paths: Iterable[str]) -> None:
    """Name the first few, if there are any."""
    if found := sorted(paths):
        more = f" and {len(found) - _NAMED} more" if len(found) > _NAMED else ""
        warn(f"{what}: {', '.join(found[:_NAMED])}{more}")


def print_json(value: object, *, indent: int | None = 2) -> None:
    """Structs, dataclasses and sets are welcome. The output is ASCII, so it is safe on a terminal too."""
    import json

    import msgspec

    print(json.dumps(msgspec.to_builtins(value), indent=indent))


def print_table(heading: Sequence[str], rows: Iterable[Sequence[object]], indent: str = "") -> None:
    cells = [list(heading), *([safe(str(cell)) for cell in row] for row in rows)]
    widths = [max(len(row[column]) for row in cells) for column in range(len(heading))]
    for row in cells:
        line = indent + "  ".join(map(str.ljust, row, widths)).rstrip()
        print(paint(line, "bold") if row is cells[0] else line)


class Progress:
    """Bytes moved, on stderr once a transfer proves long: a bar on a terminal, else a line at times."""

    def __init__(self, action: str) -> None:
        self._action = action
        self._shown = time.monotonic()
        self._bar: tqdm[NoReturn] | None = None

    def update(self, done: int, total: int | None = None) -> None:
        waited = time.monotonic() - self._shown
        if self._bar is None and waited >= _QUIET_SECONDS and sys.stderr.isatty():
            from tqdm import tqdm

            self._bar = tqdm(desc=self._action, unit="B", unit_scale=True, unit_divisor=1024, leave=False)
        if self._bar is not None:
            self._bar.total = total
            self._bar.update(done - self._bar.n)
        elif waited >= 5 * _QUIET_SECONDS:
            from agentstated.units import format_size

            self._shown = time.monotonic()
            warn(f"{self._action}: {format_size(done)}" + (f" of {format_size(total)}" if total else ""))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()
