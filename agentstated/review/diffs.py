"""How two states differ. Files are paired by stored path, so a session that moved still lines up."""

import io
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from difflib import Match, SequenceMatcher
from itertools import accumulate, compress, count, islice
from operator import ne
from typing import Literal, Protocol

from blake3 import blake3
from msgspec import Struct
from msgspec.structs import replace

from agentstated.archive.layout import unescape
from agentstated.archive.parallel import ahead
from agentstated.archive.records import Entry, Kind, Piece
from agentstated.archive.state import State, default_main
from agentstated.errors import NotFoundError
from agentstated.paths import within
from agentstated.review import files
from agentstated.settings import MIB

MAX_TEXT = 2 * MIB
CONTEXT = 3
# Comparisons of lines for one file: about a second.
_BUDGET = 5_000_000


class Change(Struct, frozen=True):
    path: str
    stored: str
    status: Literal["added", "removed", "changed"]
    before: Entry | None
    after: Entry | None
    # Whether the bytes differ, and not only the mode, type or target. True if that cannot be told.
    content: bool

    @property
    def kind(self) -> Kind:
        entry = self.after or self.before
        return entry.kind if entry else "artifact"


class Patch(Struct, frozen=True):
    # The hunks of a unified diff, without the two lines that name the files.
    text: str = ""
    added: int = 0
    removed: int = 0
    # What there is to say besides, or instead.
    note: str = ""


class Source(Protocol):
    """A `Session`, or what stands in for one."""

    id: str

    def read(self, state: State, pieces: Iterable[Piece]) -> Iterator[bytes]: ...


class Comparison:
    def __init__(self, session_a: Source, state_a: State, session_b: Source, state_b: State) -> None:
        self._sides = (session_a, state_a), (session_b, state_b)
        self._a, self._b = state_a, state_b
        # Two sessions' transcripts are compared with each other, whatever their ids.
        main_a = state_a.main or default_main(session_a.id)
        self._renamed = {state_b.main: main_a} if state_b.main in state_b.files else {}

    def changes(self, paths: Sequence[str] = ()) -> list[Change]:
        """By stored path. `paths` are files or folders, as `cat` takes them."""
        paired = set(self._renamed.values())
        everything = (
            (self._a.files.keys() - paired) | self._b.files.keys() | self._a.deleted | self._b.deleted
        )
        if paths:
            everything = {stored for path in paths for stored in self._below(path, everything)}
        changes = (change for stored in sorted(everything) if (change := self._change(stored)))
        return list(filter(None, ahead(self._confirmed, changes, 4)))

    def patch(self, change: Change) -> Patch:
        """At most MAX_TEXT of each side is fetched."""
        return next(self.patches([change]))[1]

    def patches(self, changes: Sequence[Change]) -> Iterator[tuple[Change, Patch]]:
        """Small files share blocks, so each side is read as one stream."""
        obstacles = list(map(self._obstacle, changes))
        read = [change for change, why in zip(changes, obstacles, strict=True) if change.content and not why]
        contents = self.contents(read)
        for change, obstacle in zip(changes, obstacles, strict=True):
            notes = _notes(change)
            if change.content and not obstacle:
                old, new = next(contents)
                if not (files.is_binary(old) or files.is_binary(new)):
                    yield change, unified(old, new, ", ".join(notes))
                    continue
            if change.content:
                sizes = [entry.size if entry else 0 for entry in (change.before, change.after)]
                notes += (obstacle or "binary", f"{sizes[0]:,} to {sizes[1]:,} bytes")
            yield change, Patch(note=", ".join(notes))

    def contents(self, changes: Sequence[Change]) -> Iterator[tuple[bytes, bytes]]:
        """Each change's bytes before and after. None of them may be thinned."""
        sides = zip(self._sides, ([c.before for c in changes], [c.after for c in changes]), strict=True)
        olds, news = (_contents(session, state, entries) for (session, state), entries in sides)
        return zip(olds, news, strict=True)

    def is_thinned(self, change: Change) -> bool:
        return any(e and state.thinned(e) for state, e in ((self._a, change.before), (self._b, change.after)))

    def _obstacle(self, change: Change) -> str | None:
        if self.is_thinned(change):
            return "thinned by prune"
        sizes = (entry.size for entry in (change.before, change.after) if entry)
        return "too large to compare by line" if max(sizes, default=0) > MAX_TEXT else None

    def _below(self, path: str, everything: set[str]) -> set[str]:
        folders = {stored for state in (self._a, self._b) for stored in files.spellings(state, path)}
        found = {stored for stored in everything if any(within(stored, folder) for folder in folders)}
        if path.startswith("/"):
            found |= {
                stored for stored in everything if within(self._absolute(stored), path.rstrip("/") or "/")
            }
        if not found:
            raise NotFoundError(f"neither side has a file {path}: `agentstated show --files` lists them")
        return found

    def _absolute(self, stored: str) -> str:
        state = self._b if stored in self._b.files or stored in self._b.deleted else self._a
        return state.layout.absolute(stored)

    def _change(self, stored: str) -> Change | None:
        before, after = self._a.files.get(self._renamed.get(stored, stored)), self._b.files.get(stored)
        status: Literal["added", "removed", "changed"]
        if before and after:
            status = "changed"
            if before.pieces == after.pieces and _shape(before) == _shape(after):
                return None
        elif before or after:
            status = "removed" if before else "added"
        elif (stored in self._a.deleted) == (stored in self._b.deleted):
            return None
        else:
            status = "removed" if stored in self._b.deleted else "added"
        content = (before.pieces if before else ()) != (after.pieces if after else ())
        return Change(self._absolute(stored), stored, status, before, after, content)

    def _confirmed(self, change: Change) -> Change | None:
        """Compaction cuts the same bytes into other pieces."""
        before, after = change.before, change.after
        if not (before and after and change.content and before.size == after.size):
            return change
        if self._a.thinned(before) or self._b.thinned(after):
            return change
        digests = []
        for (session, state), pieces in zip(self._sides, _unmatched(before, after), strict=True):
            hasher = blake3()
            for data in session.read(state, pieces):
                hasher.update(data)
            digests.append(hasher.digest())
        if digests[0] != digests[1]:
            return change
        return None if _shape(before) == _shape(after) else replace(change, content=False)


def compare(session_a: Source, state_a: State, session_b: Source, state_b: State) -> Comparison:
    return Comparison(session_a, state_a, session_b, state_b)


def _contents(session: Source, state: State, entries: list[Entry | None]) -> Iterator[bytes]:
    data = session.read(state, (piece for entry in entries if entry for piece in entry.pieces))
    return (b"".join(islice(data, len(entry.pieces) if entry else 0)) for entry in entries)


def _shape(entry: Entry) -> tuple[str, int, str]:
    return entry.type, entry.mode, entry.target


def _unmatched(before: Entry, after: Entry) -> tuple[list[Piece], list[Piece]]:
    """The pieces of each that the other lacks at the same offset: equal bytes, if the files are equal."""
    sides = []
    for entry in (before, after):
        placed, offset = set(), 0
        for piece in entry.pieces:
            placed.add((offset, piece))
            offset += piece[1]
        sides.append(placed)
    old, new = sides
    return [piece for _, piece in sorted(old - new)], [piece for _, piece in sorted(new - old)]


def _notes(change: Change) -> list[str]:
    def what(entry: Entry) -> str:
        return {"file": "file", "dir": "folder", "link": f"symlink to {unescape(entry.target)}"}[entry.type]

    before, after = change.before, change.after
    if before and after:
        pairs = ((what(before), what(after)), (f"mode {before.mode:o}", f"mode {after.mode:o}"))
        return [f"{old} is now {new}" for old, new in pairs if old != new]
    if entry := before or after:
        return [] if entry.size else ["empty file" if entry.type == "file" else what(entry)]
    return ["came with the image or the checkout, so its content was not stored"]


def unified(before: bytes, after: bytes, note: str = "") -> Patch:
    text, added, removed = hunks(before, after)
    return Patch(text.decode(errors="backslashreplace"), added, removed, note)


def matching_lines(old: list[bytes], new: list[bytes]) -> list[tuple[int, int, int]]:
    """Runs of equal lines: where each starts in the old and in the new, and its length."""
    start = _common(old, new)
    end = _common(old[start:][::-1], new[start:][::-1])
    middle = _BoundedMatcher(old[start : len(old) - end], new[start : len(new) - end]).get_matching_blocks()
    inner = ((a + start, b + start, size) for a, b, size in middle)
    return [(0, 0, start), *inner, (len(old) - end, len(new) - end, end)]


def _common(old: list[bytes], new: list[bytes]) -> int:
    return next(compress(count(), map(ne, old, new)), min(len(old), len(new)))


def hunks(before: bytes, after: bytes) -> tuple[bytes, int, int]:
    """The body of a unified diff, and how many lines it adds and removes."""
    old, new = io.BytesIO(before).readlines(), io.BytesIO(after).readlines()
    parts, added, removed = [], 0, 0
    whole = [[("replace", 0, len(old), 0, len(new))]] if old or new else []
    for hunk in _BoundedMatcher(old, new).get_grouped_opcodes(CONTEXT) if old and new else whole:
        (_, i, _, j, _), (_, _, i_end, _, j_end) = hunk[0], hunk[-1]
        parts.append(b"@@ -%d,%d +%d,%d @@\n" % (i + (i_end > i), i_end - i, j + (j_end > j), j_end - j))
        for tag, i, i_end, j, j_end in hunk:
            if tag == "equal":
                parts.append(_marked(b" ", old[i:i_end]))
            else:
                parts += (_marked(b"-", old[i:i_end]), _marked(b"+", new[j:j_end]))
                added, removed = added + j_end - j, removed + i_end - i
    return b"".join(parts), added, removed


def _marked(sign: bytes, lines: list[bytes]) -> bytes:
    text = sign.join([b"", *lines])
    return text if not text or text.endswith(b"\n") else text + b"\n\\ No newline at end of file\n"


class _BoundedMatcher(SequenceMatcher[bytes]):
    """difflib takes cubic time on unlucky text. Once its budget is spent, what is left counts as replaced."""

    def __init__(self, old: list[bytes], new: list[bytes]) -> None:
        super().__init__(None, old, new)
        counts = Counter(new)
        # Lines that are very common take no part in difflib's search.
        common = len(new) // 100 + 1 if len(new) >= 200 else len(new)
        costs = (1 + (counts[line] if counts[line] <= common else 0) for line in old)
        self._costs, self._budget = [0, *accumulate(costs)], _BUDGET

    def find_longest_match(
        self, alo: int = 0, ahi: int | None = None, blo: int = 0, bhi: int | None = None
    ) -> Match:
        cost = self._costs[-1 if ahi is None else ahi] - self._costs[alo]
        if cost > self._budget:
            return Match(alo, blo, 0)
        self._budget -= cost
        return super().find_longest_match(alo, ahi, blo, bhi)
