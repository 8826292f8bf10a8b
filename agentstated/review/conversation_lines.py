"""The lines of one transcript, across its replaced versions and the copies that other writers hold."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from itertools import accumulate
from typing import NamedTuple

from agentstated.agents.events import Event, Line
from agentstated.archive.content import StoredFile
from agentstated.errors import ThinnedError
from agentstated.units import format_size

MAX_LINE = 16 << 20
# Reads start small, for a first page, and grow, for a long scan.
_FIRST_READ = 256 << 10
_LARGEST_READ = 16 << 20

# A byte's place in the history, counted from 1. What is inserted there has further numbers.
Position = tuple[int, ...]


class Copy(NamedTuple):
    """The same transcript as another writer stored it."""

    file: StoredFile
    # If not, it must prove that it is the same conversation by sharing an entry.
    trusted: bool


class _Extra(NamedTuple):
    """A run of lines that only a copy has, and how many of our own bytes go before it."""

    after: int
    copy: int
    start: int
    end: int


def line_start(file: StoredFile, offset: int) -> int:
    """Where the line that holds this offset starts."""
    while offset > 0:
        start = max(offset - _FIRST_READ, 0)
        if (found := file.read(start, offset - start).rfind(b"\n")) >= 0:
            return start + found + 1
        offset = start
    return 0


def _split(file: StoredFile, start: int, end: int) -> Iterator[tuple[int, int, bytes]]:
    """Each line's offset, length and bytes. One that is longer than MAX_LINE comes without its bytes."""
    offset, step, head = start, _FIRST_READ, b""
    while offset < end:
        data = file.read(offset, min(step, end - offset))
        at = 0
        while (newline := data.find(b"\n", at)) >= 0:
            length = offset + newline + 1 - start
            yield start, length, head + data[at:newline] if length <= MAX_LINE else b""
            start, at, head = start + length, newline + 1, b""
        offset += len(data)
        head = head + data[at:] if offset - start <= MAX_LINE else b""
        step = min(2 * step, _LARGEST_READ)
    if start < end:
        yield start, end - start, head


def first_line(file: StoredFile) -> bytes:
    return next((data for _, _, data in _split(file, 0, file.entry.size)), b"")


def _parsed(
    read_line: Callable[[bytes], Line], file: StoredFile, offset: int = 0, end: int | None = None
) -> Iterator[tuple[int, int, int, Line]]:
    """From the line that holds an offset: each one's start, its end, what identifies it, and its meaning."""
    end = file.entry.size if end is None else end
    try:
        for start, length, data in _split(file, line_start(file, offset), end):
            if length > MAX_LINE:
                note = f"A line of {format_size(length)} is too long to show; `agentstated cat` prints it."
                line = Line(events=(Event("system", note),), fault="oversized")
            else:
                line = read_line(data)
            offset = start + length
            yield start, offset, hash(line.uuid or data), line
    except ThinnedError:
        note = "Part of the conversation is missing here: `prune` has thinned it."
        yield offset, end, 0, Line(events=(Event("system", note, error=True),), fault="thinned")


class Transcript:
    def __init__(
        self, read_line: Callable[[bytes], Line], versions: Sequence[StoredFile], copies: Sequence[Copy] = ()
    ) -> None:
        """`versions` are the file as it was before each replacement, oldest first, and as it is."""
        self._versions, self._copies, self._parsed = versions, copies, partial(_parsed, read_line)
        self._starts = [0, *accumulate(file.entry.size for file in versions)]
        self._carried: tuple[int, set[int]] = (0, set())
        self.size = self._starts[-1]
        self.extent = (self.size, *(copy.file.entry.size for copy in copies))
        files = [*versions, *(copy.file for copy in copies)]
        self.modified = max((file.entry.mtime_ns / 1e9 for file in files), default=0.0)

    def lines(self, offset: int = 0) -> Iterator[tuple[Position, Line]]:
        """From the line that holds an offset, with what only the copies have put in its place."""
        extras = [extra for extra in reversed(self._extras) if extra.after >= offset]
        for start, _, line in self._own(offset):
            while extras and extras[-1].after <= start:
                yield from self._inserted(extras.pop())
            yield (start + 1,), line
        while extras:
            yield from self._inserted(extras.pop())

    def added_since(self, earlier: "Transcript") -> Iterator[tuple[Position, Line]]:
        """What an earlier view of this transcript lacked, and the line that it may have held in part."""
        known = {line.uuid for extra in earlier._extras for _, line in earlier._inserted(extra)}
        for extra in self._extras:
            if extra.after < earlier.size:
                yield from (pair for pair in self._inserted(extra) if pair[1].uuid not in known)
        yield from (pair for pair in self.lines(earlier.size) if pair[1].uuid not in known)

    def _own(self, offset: int) -> Iterator[tuple[int, int, Line]]:
        for index, (base, file) in enumerate(zip(self._starts, self._versions, strict=False)):
            if offset < base + file.entry.size:
                carried = self._carried_into(index)
                keys = set()
                for start, end, key, line in self._parsed(file, max(offset - base, 0)):
                    if index + 1 < len(self._versions):
                        keys.add(key)
                    if key not in carried or line.fault == "thinned":
                        yield base + start, base + end, line
                if offset <= base:
                    self._carried = (index + 1, keys)

    def _carried_into(self, index: int) -> set[int]:
        """The lines of the version before this one: a replacement keeps some of them."""
        if self._carried[0] != index:
            before = self._parsed(self._versions[index - 1]) if index else ()
            self._carried = (index, {key for _, _, key, _ in before})
        return self._carried[1]

    def _inserted(self, extra: _Extra) -> Iterator[tuple[Position, Line]]:
        for start, _, _, line in self._parsed(self._copies[extra.copy].file, extra.start, extra.end):
            if line.uuid or not self.size:
                yield (extra.after, extra.copy, start + 1), line

    @cached_property
    def _extras(self) -> list[_Extra]:
        if not self._copies:
            return []
        ours = {hash(line.uuid): (end, hash(line.parent)) for _, end, line in self._own(0) if line.uuid}
        return sorted(extra for index in range(len(self._copies)) for extra in self._only_in(index, ours))

    def _only_in(self, index: int, ours: dict[int, tuple[int, int]]) -> list[_Extra]:
        """`ours` gives, for each entry that we have, where it ends and its parent."""
        found: list[_Extra] = []
        shared: set[int] = set()
        after, parent = 0, None
        for start, end, key, line in self._parsed(self._copies[index].file):
            if not line.uuid and self.size:
                continue
            if key in ours:
                shared.add(key)
                after, parent = max(after, ours[key][0]), None
            elif parent is None:
                parent = hash(line.parent)
                after = max(after, ours.get(parent, (0,))[0])
                found.append(_Extra(after, index, start, end))
            else:
                found[-1] = found[-1]._replace(end=end)
        if not shared and not self._copies[index].trusted:
            return []
        if parent is not None:
            # The copy ends with entries of its own. If we answered the same entry otherwise, it is a fork.
            last = found.pop()
            rivals = {theirs for key, (_, theirs) in ours.items() if key not in shared}
            if parent == hash("") or parent not in rivals:
                found.append(last if parent in ours else last._replace(after=self.size))
        return found
