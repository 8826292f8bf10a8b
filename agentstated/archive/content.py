"""The bytes of stored files, fetched in few requests and checked against their digests."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import accumulate, chain
from typing import NamedTuple

from agentstated.archive import names
from agentstated.archive.objects import Objects
from agentstated.archive.parallel import ahead
from agentstated.archive.records import MAX_PIECE, Entry, Piece, Place, digest
from agentstated.errors import DamagedError, ThinnedError

MAX_BLOCK = 2 * MAX_PIECE
# Pieces are fetched a window at a time, which bounds memory whatever the size of a file.
_WINDOW = 12 << 20
_WINDOW_PIECES = 10_000
_WINDOWS_AHEAD = 4
# They are unpacked only just before their use, a batch at a time, so that the same memory serves again.
_BATCH = 1 << 20
_BATCHES_AHEAD = 4
# Skipping less than this costs less than another request.
_GAP = 1 << 20

# An offset and a length in an object.
Block = tuple[int, int]
# An object's name and a block in it.
_Where = tuple[str, int, int]


class _Batch(NamedTuple):
    pieces: list[tuple[Piece, Place]]
    encoded: dict[_Where, bytes]


class Span(NamedTuple):
    """Blocks of one object that one request covers."""

    name: str
    blocks: list[Block]

    def fetch(self, objects: Objects) -> Iterator[bytes]:
        if not names.holds_data(self.name):
            raise DamagedError(f"session {objects.session} is damaged: it refers to {self.name!r}")
        start = self.blocks[0][0]
        data = objects.get(self.name, start, max(offset + length for offset, length in self.blocks) - start)
        for offset, length in self.blocks:
            yield data[offset - start : offset - start + length]


def spans(places: Iterable[Place]) -> list[Span]:
    found: list[Span] = []
    end = 0
    for name, offset, length in sorted({place[:3] for place in places}):
        last = found[-1] if found and found[-1].name == name else None
        if last and offset - end <= _GAP and offset + length - last.blocks[0][0] <= 2 * _WINDOW:
            last.blocks.append((offset, length))
        else:
            found.append(Span(name, [(offset, length)]))
        end = offset + length
    return found


def read_pieces(objects: Objects, pieces: Iterable[Piece], places: Mapping[str, Place]) -> Iterator[bytes]:
    """Each piece's bytes, in order. For many files, chain their pieces into one call."""

    def fetch(window: list[Piece]) -> list[_Batch]:
        return objects.surviving(lambda view: _fetch(view, window, places))

    batches = chain.from_iterable(ahead(fetch, _windows(pieces), _WINDOWS_AHEAD))
    for batch in ahead(partial(_open, objects), batches, _BATCHES_AHEAD):
        yield from batch


def _windows(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    window: list[Piece] = []
    total = 0
    for piece in pieces:
        window.append(piece)
        total += piece[1]
        if total >= _WINDOW or len(window) >= _WINDOW_PIECES:
            yield window
            window, total = [], 0
    if window:
        yield window


def _fetch(objects: Objects, window: list[Piece], places: Mapping[str, Place]) -> list[_Batch]:
    """The window with its encoded blocks, cut into batches that share none."""
    if objects.renewed:
        places = objects.relocate({key: places[key] for key, _ in window if key in places})
    try:
        located = [(piece, places[piece[0]]) for piece in window]
    except KeyError:
        raise ThinnedError(f"prune has thinned this version out of session {objects.session}") from None

    def read(span: Span) -> dict[_Where, bytes]:
        with objects.blame(span.name):
            return dict(zip(((span.name, *block) for block in span.blocks), span.fetch(objects), strict=True))

    encoded = {k: v for part in ahead(read, spans(place for _, place in located)) for k, v in part.items()}
    last_use = {place[:3]: index for index, (_, place) in enumerate(located)}
    batches, first, size, needed_until = [], 0, 0, 0
    for index, (piece, place) in enumerate(located):
        size, needed_until = size + piece[1], max(needed_until, last_use[place[:3]])
        if needed_until == index and (size >= _BATCH or index == len(located) - 1):
            batches.append(_Batch(located[first : index + 1], encoded))
            first, size = index + 1, 0
    return batches


def _open(objects: Objects, batch: _Batch) -> list[bytes]:
    by_block: dict[_Where, list[int]] = {}
    for index, (_, place) in enumerate(batch.pieces):
        by_block.setdefault(place[:3], []).append(index)
    found, checked = [b""] * len(batch.pieces), dict[Piece, bytes]()
    for where, indexes in by_block.items():
        with objects.blame(where[0]):
            data = objects.codec.open(batch.encoded.pop(where), MAX_BLOCK)
            for index in indexes:
                piece, place = batch.pieces[index]
                if piece not in checked:
                    checked[piece] = content = data[place[3] : place[3] + piece[1]]
                    if (digest(content), len(content)) != piece:
                        raise DamagedError("a piece does not match its digest")
                found[index] = checked[piece]
    return found


def packing_order(entry: Entry, places: Mapping[str, Place]) -> Place:
    """A sort key under which many files are read with the fewest requests."""
    nowhere = ("", 0, 0, 0)
    return places.get(entry.pieces[0][0], nowhere) if entry.pieces else nowhere


def matching(pieces: Sequence[Piece], read: Callable[[int, int], bytes]) -> bool:
    """Whether the bytes that `read(offset, size)` gives start with these pieces."""
    offset = 0
    for key, size in pieces:
        if digest(read(offset, size)) != key:
            return False
        offset += size
    return True


class StoredFile:
    """One version of a file, for reading in part."""

    def __init__(self, objects: Objects, entry: Entry, places: Mapping[str, Place]) -> None:
        self.entry = entry
        self._objects, self._places = objects, places
        self._starts = [0, *accumulate(size for _, size in entry.pieces)]
        self._held = (0, b"")

    def chunks(self, offset: int = 0, end: int | None = None) -> Iterator[bytes]:
        """Stream a range, fetching only the pieces that it touches."""
        end = self.entry.size if end is None else min(end, self.entry.size)
        if offset >= end:
            return
        first, last = self._index(offset), self._index(end - 1)
        pieces = read_pieces(self._objects, self.entry.pieces[first : last + 1], self._places)
        for start, data in zip(self._starts[first:], pieces, strict=False):
            yield data[max(offset - start, 0) : end - start]

    def read(self, offset: int, size: int) -> bytes:
        """Reads that follow one another share their requests."""
        end = min(offset + size, self.entry.size)
        if offset >= end:
            return b""
        start, data = self._held
        if not start <= offset <= end <= start + len(data):
            start = self._starts[self._index(offset)]
            through = self._index(min(max(end, offset + _GAP), self.entry.size) - 1)
            data = b"".join(self.chunks(start, self._starts[through + 1]))
            self._held = (start, data)
        return data[offset - start : end - start]

    def _index(self, offset: int) -> int:
        return bisect_right(self._starts, offset) - 1
