"""Files as text to search: cut into parts at the ends of lines, and matched literally."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from agentstated.agents.claude.events import searchable_text
from agentstated.archive.records import Entry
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
    def __init__(self, text: str, ignore_case: bool = False) -> None:
        if not 0 < len(text) <= MAX_PATTERN or re.search(f"[\0\n{_BREAK}\ud800-\udfff]", text):
            raise UsageError(f"a pattern is one line of 1 to {MAX_PATTERN} characters, in UTF-8")
        self.text, self.ignore_case = text, ignore_case
        self._expression = re.compile(re.escape(text), re.IGNORECASE if ignore_case else 0)

    def hits(self, text: str) -> Iterator[tuple[int, str]]:
        """Each matching line: how many lines come before it, and its text around the match."""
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
            yield lines, left + match[0] + right
            stop = _LINE_END.search(text, end)
            position = stop.end() if stop else len(text)


def is_transcript(stored: str, entry: Entry) -> bool:
    return entry.kind == "transcript" and stored.startswith("project/") and stored.endswith(".jsonl")


def parts(chunks: Iterable[bytes], *, transcript: bool, offset: int = 0, line: int = 1) -> Iterator[Part]:
    """The text of a file from `offset`, where the line numbered `line` begins."""
    for block, end in _blocks(chunks, offset):
        if transcript:
            yield from _entries(block, end - len(block), line)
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


def _entries(block: bytes, offset: int, line: int) -> Iterator[Part]:
    whole, texts = _ended(block), list[str]()
    for entry in block.removesuffix(b"\n").split(b"\n"):
        text = _clean(_readable(entry)).replace("\n", _BREAK)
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


def _readable(entry: bytes) -> str:
    # What a torn line says can only be found in its bytes.
    intact = entry.startswith(b"{") and entry.rstrip().endswith(b"}")
    return searchable_text(entry) or ("" if intact else entry.decode(errors="replace"))


def _ended(block: bytes) -> bool:
    return block.endswith(b"\n")


def _clean(text: str) -> str:
    # SQLite would stop reading at a NUL.
    return text.replace("\0", "\ufffd")
