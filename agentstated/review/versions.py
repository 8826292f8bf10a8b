"""The versions that a file had along a branch."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain, pairwise
from typing import NamedTuple

from msgspec.structs import replace

from agentstated.archive.names import Point
from agentstated.archive.parallel import ahead
from agentstated.archive.records import Changes, Checkpoint, Entry, Header, Place
from agentstated.archive.session import Session
from agentstated.archive.state import State
from agentstated.errors import DamagedError
from agentstated.paths import parents

_SNAPSHOTS_AT_ONCE = 32
_STRETCHES_AT_ONCE = 6
_CHECKPOINTS_AT_ONCE = 16


class Version(NamedTuple):
    point: Point
    header: Header
    # None where the file is not there.
    entry: Entry | None
    places: dict[str, Place]
    # The checkpoint just before, if it is known to have had the file as it then was.
    previous: Header | None


class _Known(NamedTuple):
    """The file as of the last of so many checkpoints."""

    checkpoints: int
    header: Header | None
    entry: Entry | None
    places: dict[str, Place]
    lagging: bool


def versions(session: Session, state: State, stored: str, *, exhaustive: bool) -> list[Version]:
    """Oldest first. The first follows the base's version, `state.originals[stored]`.

    Unless `exhaustive`, a stretch between two snapshots that have the same version is not read. That
    misses only a file that came and went there.
    """
    assert state.point
    history, original = session.history(state.point), state.originals.get(stored)
    whole = state.whole()

    def known(checkpoints: int, header: Header | None, changes: Changes, places: dict[str, Place]) -> _Known:
        entry = _changed(changes, stored, original, original)
        kept = {key: place for key, _ in (entry.pieces if entry else ()) if (place := find(key, places))}
        return _Known(checkpoints, header, entry, kept, _covers(changes.lagging, stored))

    def find(key: str, places: dict[str, Place]) -> Place | None:
        return places.get(key) or state.places.get(key)

    def at_snapshot(point: Point) -> _Known | None:
        # A snapshot is only a short cut.
        with suppress(DamagedError):
            found = session.objects.checkpoint(point)
            return known(point.sequence - history[0].sequence + 1, found.header, found.changes, found.places)
        return None

    def stretch(ends: tuple[_Known, _Known]) -> list[Version]:
        start, end = ends
        if not exhaustive and _same(start.entry, end.entry):
            return []
        points, found = history[start.checkpoints : end.checkpoints], []
        checkpoints = ahead(session.objects.checkpoint, points, _CHECKPOINTS_AT_ONCE)
        for version in _follow(start, stored, original, state, zip(points, checkpoints, strict=True)):
            found.append(version)
            if not exhaustive and version.entry and _same(version.entry, end.entry):
                break
        return found

    snapshots = [
        Point(run.first.writer, sequence, snapshot=True)
        for run, last in session.lineage.ancestry(state.point)
        for sequence in set(run.snapshots)
        if sequence <= last and sequence < state.point.sequence
    ]
    ends = [
        known(0, None, Changes(), {}),
        *filter(None, ahead(at_snapshot, sorted(snapshots, key=lambda p: p.sequence), _SNAPSHOTS_AT_ONCE)),
        known(len(history), state.header, whole, {}),
    ]
    return list(chain.from_iterable(ahead(stretch, pairwise(ends), _STRETCHES_AT_ONCE)))


def _follow(
    start: _Known,
    stored: str,
    original: Entry | None,
    state: State,
    checkpoints: Iterator[tuple[Point, Checkpoint]],
) -> Iterator[Version]:
    _, header, entry, places, lagging = start
    for point, checkpoint in checkpoints:
        after = _changed(checkpoint.changes, stored, entry, original)
        if not _same(entry, after):
            sources = (checkpoint.places, places, state.places)
            keys = [key for key, _ in after.pieces] if after else []
            places = {key: source[key] for source in sources for key in keys if key in source}
            yield Version(point, checkpoint.header, after, places, None if lagging else header)
        entry, header, lagging = after, checkpoint.header, _covers(checkpoint.changes.lagging, stored)


def _changed(changes: Changes, stored: str, before: Entry | None, original: Entry | None) -> Entry | None:
    if entry := changes.files.get(stored):
        return entry
    if before and (more := changes.appended.get(stored)):
        return replace(more, pieces=before.pieces + more.pieces)
    if _covers(changes.deleted, stored):
        return None
    return original if stored in changes.removed else before


def _covers(paths: Sequence[str], stored: str) -> bool:
    return bool(paths) and not {stored, *parents(stored)}.isdisjoint(paths)


def _same(one: Entry | None, other: Entry | None) -> bool:
    """A snapshot cuts the same bytes into other pieces, and keeps the time."""
    if not (one and other):
        return one is other
    if (one.type, one.mode, one.size, one.target) != (other.type, other.mode, other.size, other.target):
        return False
    recut = len(one.pieces) != len(other.pieces)
    return one.mtime_ns == other.mtime_ns and (recut or one.pieces == other.pieces)
