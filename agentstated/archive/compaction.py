"""Snapshots: a session's whole state in one record, with its scattered small pieces packed together."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from msgspec.structs import replace

from agentstated.archive.content import packing_order, read_pieces, spans
from agentstated.archive.names import Point
from agentstated.archive.objects import Objects
from agentstated.archive.packer import BLOCK, Members, Packer
from agentstated.archive.parallel import ahead
from agentstated.archive.records import Entry, Piece, Place
from agentstated.archive.sink import Sink
from agentstated.archive.state import State

# An object that holds this many of the state's bytes, or of its pieces, is worth a request of its own.
_LARGE, _MANY = 2 << 20, 2000
_SMALL_KEPT = 3


@dataclass(frozen=True)
class Compacted:
    sequence: int
    # By path: the pieces that the file had, and the fewer that now hold the same bytes.
    merged: dict[str, tuple[tuple[Piece, ...], tuple[Piece, ...]]]
    places: dict[str, Place]


def due(state: State, *, closing: bool) -> bool:
    """A snapshot costs as much as the state is large, so a large state gets them less often."""
    pieces = len(state.files) + len(state.places)
    return state.depth > (min(max(3, pieces // 2000), 16) if closing else max(64, pieces // 200))


def scattered(places: Mapping[str, Place]) -> set[str]:
    """The objects to empty. Each one kept outweighs all smaller ones, so a byte moves only a few times."""
    sizes: Counter[str] = Counter()
    for name, _, length in {place[:3] for place in places.values()}:
        sizes[name] += length
    pieces = Counter(place[0] for place in places.values())
    small = [(name, size) for name, size in sizes.most_common() if size < _LARGE and pieces[name] < _MANY]
    rest = sum(size for _, size in small)
    for kept, (_, size) in enumerate(small):
        rest -= size
        if kept == _SMALL_KEPT or size < rest:
            return {name for name, _ in small[kept:]}
    return set()


def compact(objects: Objects, sink: Sink, state: State) -> Compacted:
    """Write a snapshot of `state`, which it uses up: pass a copy."""
    assert state.point and state.header
    # The state is ours to change, and a large one has no room for copies of its maps.
    staying = state.places = state.live_places()
    emptied = scattered(staying)
    moving = {key: staying.pop(key) for key in [key for key, place in staying.items() if place[0] in emptied]}
    packer = Packer(sink, objects.codec, objects.session, state.point.writer, staying)
    changes, merged = state.whole(), {}
    try:
        if objects.codec.reads_own_blocks:
            merged = _merge(objects, packer, state, moving)
            _move(objects, packer, state.other_entries(), moving)
        else:
            copy_blocks(objects, packer, moving)
        changes.files.update({p: replace(state.files[p], pieces=new) for p, (_, new) in merged.items()})
        point, header = Point(state.point.writer, state.point.sequence, snapshot=True), state.header
        snapshot = packer.commit(point, state.digest, changes, header.time, header.provenance, header.summary)
    finally:
        packer.discard()
    return Compacted(point.sequence, merged, snapshot.places)


def copy_blocks(objects: Objects, packer: Packer, places: Mapping[str, Place]) -> None:
    """Move pieces without opening their blocks."""
    members: dict[tuple[str, int, int], Members] = {}
    for key, (name, offset, length, start) in places.items():
        members.setdefault((name, offset, length), []).append((key, start))
    for span, encoded in ahead(lambda span: (span, list(span.fetch(objects))), spans(places.values())):
        for block, data in zip(span.blocks, encoded, strict=True):
            packer.add_block(data, members[span.name, *block])


def _merge(
    objects: Objects, packer: Packer, state: State, moving: Mapping[str, Place]
) -> dict[str, tuple[tuple[Piece, ...], tuple[Piece, ...]]]:
    files = [(p, entry) for p, entry in state.files.items() if any(key in moving for key, _ in entry.pieces)]
    files.sort(key=lambda item: packing_order(item[1], moving))
    content = read_pieces(objects, (p for _, entry in files for p in entry.pieces if p[0] in moving), moving)
    merged = {}
    for path, entry in files:
        pieces = tuple(
            packer.add(b"".join(next(content) for _ in group)) if group[0][0] in moving else group[0]
            for group in _groups(entry.pieces, moving)
        )
        if pieces != entry.pieces:
            merged[path] = (entry.pieces, pieces)
    return merged


def _move(objects: Objects, packer: Packer, entries: Iterable[Entry], moving: Mapping[str, Place]) -> None:
    """Repack the entries' moving pieces under their own digests."""
    wanted = {piece for entry in entries for piece in entry.pieces if piece[0] in moving}
    pieces = sorted((piece for piece in wanted if not packer.holds(piece[0])), key=lambda p: moving[p[0]])
    for (key, _), data in zip(pieces, read_pieces(objects, pieces, moving), strict=True):
        packer.add(data, key)


def _groups(pieces: tuple[Piece, ...], moving: Mapping[str, Place]) -> Iterator[list[Piece]]:
    """Runs of moving pieces that fit one block together. Every other piece is alone."""
    group: list[Piece] = []
    total = 0
    for piece in pieces:
        if group and not (piece[0] in moving and group[0][0] in moving and total + piece[1] <= BLOCK):
            yield group
            group, total = [], 0
        group.append(piece)
        total += piece[1]
    if group:
        yield group
