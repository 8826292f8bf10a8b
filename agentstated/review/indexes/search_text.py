"""Files as text to search: cut into parts at the ends of lines, and matched."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

import msgspec

from agentstated.agents.events import Line
from agentstated.errors import UsageError
from agentstated.settings import KIB, MIB

MAX_PATTERN = 1000
PART = 32 * KIB
# A transcript entry with this much text is a part of its own, so that its copies are indexed once.
_ALONE = 2 * KIB
_MAX_LINE = 64 * MIB
_AROUND = 120
# A line of a transcript stays one line of text, with this in place of its own newlines.
_BREAK = "\x1e"
_LINE_END = re.compile(f"[\n{_BREAK}]")


class Part(NamedTuple):
    text: str
    # The number of its first line, and the offset and line number that follow it.
    line: int
    end: int
    next_line: int
    # It ends with a newline, so an append leaves it as it is.
    whole: bool


class Pattern:
    def __init__(self, text: str, ignore_case: bool = False, regex: bool = False) -> None:
        if not 0 < len(text) <= MAX_PATTERN or re.search(f"[\0\n{_BREAK}\ud800-\udfff]", text):
            raise UsageError(f"a pattern is one line of 1 to {MAX_PATTERN} characters, in UTF-8")
        self.ignore_case, self._regex = ignore_case, regex
        # What every match holds.
        self.text = "" if regex else text
        try:
            self._expression = re.compile(
                text if regex else re.escape(text), re.IGNORECASE if ignore_case else 0
            )
        except (re.error, OverflowError, RecursionError) as error:
            raise UsageError(f"the pattern is not a regular expression: {error}") from None

    def hits(self, text: str) -> Iterator[tuple[int, str]]:
        """Each matching line: how many lines come before it, and its text around the match."""
        if not self._regex:
            return self._hits(text)
        # A match must not reach into the next line, and `^` and `$` mean the ends of this one.
        lines = (
            (number, line.removesuffix("\r"))
            for number, entry in enumerate(text.removesuffix("\n").split("\n"))
            for line in entry.split(_BREAK)
        )
        found = ((number, line) for number, line in lines if self._expression.search(line))
        return ((number, next(self._hits(line))[1]) for number, line in found)

    def _hits(self, text: str) -> Iterator[tuple[int, str]]:
        position = counted = lines = 0
        while match := self._expression.search(text, position):
            start, end = match.span()
            lines += text.count("\n", counted, start)
            counted = start
            before, after = text[max(start - _AROUND - 1, 0) : start], text[end : end + _AROUND + 1]
            before = before.replace(_BREAK, "\n").rpartition("\n")[2]
            after = after.replace(_BREAK, "\n").partition("\n")[0]
            left = f"...{before[1:]}" if len(before) > _AROUND else before
            right = f"{after[:-1]}..." if len(after) > _AROUND else after.removesuffix("\r")
            yield lines, left + match[0][: 2 * MAX_PATTERN] + right
            stop = _LINE_END.search(text, end)
            position = stop.end() if stop else len(text)


def parts(
    chunks: Iterable[bytes], read_line: Callable[[bytes], Line] | None, *, offset: int = 0, line: int = 1
) -> Iterator[Part]:
    """The text of a file from `offset`, where the line numbered `line` begins. A transcript has a reader."""
    for block, end in _blocks(chunks, offset):
        if read_line:
            yield from _entries(read_line, block, end - len(block), line)
        else:
            yield Part(
                _clean(block.decode(errors="replace")), line, end, line + block.count(b"\n"), _ended(block)
            )
        line += block.count(b"\n")


def _blocks(chunks: Iterable[bytes], offset: int) -> Iterator[tuple[bytes, int]]:
    """Whole lines, about a part's worth at a time, each with the offset of its end."""
    held = bytearray()
    for chunk in chunks:
        searched, start = len(held), 0
        held += chunk
        while (newline := held.find(b"\n", max(start + PART, searched))) >= 0:
            yield bytes(held[start : newline + 1]), offset + newline + 1
            start = newline + 1
        if len(held) - start > _MAX_LINE:
            yield bytes(held[start:]), offset + len(held)
            # A match may lie across the cut.
            start = len(held) - 4 * MAX_PATTERN
        del held[:start]
        offset += start
    if cut := held.rfind(b"\n") + 1:
        yield bytes(held[:cut]), offset + cut
    if cut < len(held):
        yield bytes(held[cut:]), offset + len(held)


def _entries(read_line: Callable[[bytes], Line], block: bytes, offset: int, line: int) -> Iterator[Part]:
    whole, texts = _ended(block), list[str]()
    entries = block.removesuffix(b"\n").split(b"\n")
    for entry, readable in zip(entries, _readable(entries, list(map(read_line, entries))), strict=True):
        text = _clean(readable).replace("\n", _BREAK)
        if len(text) >= _ALONE and texts:
            yield Part("\n".join(texts), line - len(texts), offset, line, True)
            texts = []
        texts.append(text)
        offset, line = offset + len(entry) + whole, line + 1
        if len(text) >= _ALONE:
            yield Part(text, line - 1, offset, line, whole)
            texts = []
    if texts:
        yield Part("\n".join(texts), line - len(texts), offset, line, whole)


def _readable(entries: list[bytes], lines: list[Line]) -> Iterator[str]:
    texts = list(map(searchable_text, lines))
    said = {text for text, line in zip(texts, lines, strict=True) if not line.queue}
    for entry, line, text in zip(entries, lines, texts, strict=True):
        if line.queue:
            # A queued prompt usually gets an entry of its own too.
            yield text if line.queue == "add" and text not in said else ""
        else:
            # What a torn line says can only be found in its bytes.
            yield entry.decode(errors="replace") if line.fault == "torn" else text


def searchable_text(line: Line) -> str:
    """What was said and done in a line. Recorded system prompts, tool definitions and requests give ""."""
    texts = (
        text for event in line.events for text in list(map(_unquoted, event.input.values())) or [event.text]
    )
    return "\n".join(filter(None, texts))


def _unquoted(text: str) -> str:
    """An argument that is a list or an object is given as JSON, in which quotes and newlines are escaped."""
    if "\\" in text and text.startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return "\n".join(_leaves(msgspec.json.decode(text)))
    return text


def _leaves(value: object) -> Iterator[str]:
    if isinstance(value, dict):
        value = list(value.items())
    if isinstance(value, list | tuple):
        for item in value:
            yield from _leaves(item)
    else:
        yield value if isinstance(value, str) else msgspec.json.encode(value).decode()


def _ended(block: bytes) -> bool:
    return block.endswith(b"\n")


def _clean(text: str) -> str:
    # SQLite would stop reading at a NUL.
    return text.replace("\0", "\ufffd")
