"""Dropping versions of working files. Every record stays as it was written; only places change."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from agentstated.archive import framing, names, rollups
from agentstated.archive.archive import Archive
from agentstated.archive.branches import Run
from agentstated.archive.content import read_pieces
from agentstated.archive.maintenance.inventory import SessionListing
from agentstated.archive.maintenance.retention import Thinning
from agentstated.archive.names import Point
from agentstated.archive.objects import Objects
from agentstated.archive.packer import Packer
from agentstated.archive.parallel import ahead
from agentstated.archive.records import CONVERSATION, Changes, Place, SetupPart, setup_files
from agentstated.archive.sink import StoreSink
from agentstated.errors import DamagedError, DecryptionError

# The bytes of records in one rollup, which a pruner holds in memory.
_ROLLUP = 32 << 20


class PieceSelector:
    """Shown each writer's changes in order, it collects the pieces that must stay. No I/O."""

    def __init__(self, thinning: Thinning) -> None:
        self.kept: set[str] = set()
        self._thinning = thinning
        self._forks = {(run.start.parent, run.first.sequence - 1) for run in thinning.group.runs}
        # By path, the pieces of its current version whose fate is open. A snapshot's merged pieces join
        # them, because a writer's state may name the version either way.
        self._open: dict[str, set[str]] = {}

    def follow(self, run: Run, steps: Iterable[tuple[Point, Changes]]) -> None:
        thinning, writer = self._thinning, run.first.writer
        spared = not thinning.all_files and (
            writer not in thinning.writers or run.start.lane == names.REPLACED
        )
        self._open = {}
        # Only a writer's last set-up is kept, and that whatever its age.
        setup: dict[str, SetupPart] = {}
        for point, changes in steps:
            self._keep_unless_all_go((*changes.removed, *changes.deleted))
            self._keep_unless_all_go(path for path, entry in changes.files.items() if entry.type != "file")
            if not point.snapshot:
                for path in (*changes.removed, *changes.deleted, *changes.files):
                    self._open.pop(path, None)
            for path, entry in (*changes.files.items(), *changes.appended.items()):
                self._open.setdefault(path, set()).update(key for key, _ in entry.pieces)
                if spared or entry.kind in CONVERSATION:
                    self.kept.update(self._open.pop(path))
            for entry in changes.originals.values():
                if not thinning.all_files or entry.kind in CONVERSATION:
                    self.kept.update(key for key, _ in entry.pieces)
            setup |= changes.setup
            if (writer, point.sequence) in self._forks or point.sequence == run.last.sequence:
                self.kept.update(key for entry in setup_files(setup) for key, _ in entry.pieces)
            if (writer, point.sequence) in self._forks:
                self._keep_unless_all_go(list(self._open))
        self._keep_unless_all_go(list(self._open))

    def _keep_unless_all_go(self, paths: Iterable[str]) -> None:
        if not self._thinning.all_files:
            for path in paths:
                self.kept.update(self._open.pop(path, ()))


@dataclass
class ThinningPlan:
    """Which pieces stay, and which objects must therefore be replaced."""

    kept: set[str] = field(default_factory=set)
    # By object, the pieces that lie there.
    contents: dict[str, dict[str, Place]] = field(default_factory=dict)
    sizes: dict[str, int] = field(default_factory=dict)
    # By object, the length of its records.
    records: dict[str, int] = field(default_factory=dict)
    # The objects that hold a piece which is not kept.
    obsolete: list[str] = field(default_factory=list)
    encrypted: bool = False

    @property
    def dropped(self) -> int:
        """The bytes of file content that go, before compression."""
        keys = {key for name in self.obsolete for key in self.contents[name]}
        return sum(self.sizes[key] for key in keys - self.kept)


def plan_thinning(listing: SessionListing, thinning: Thinning) -> ThinningPlan:
    """Read the group's records. Raises `DecryptionError` unless this host can encrypt them as they were."""
    objects, selector, plan = listing.session.objects, PieceSelector(thinning), ThinningPlan()

    def steps(run: Run) -> Iterator[tuple[Point, Changes]]:
        points = listing.points[run.first.writer]
        if sum(not point.snapshot for point in points) != run.last.sequence - run.first.sequence + 1:
            raise DamagedError(
                f"session {listing.id} is damaged: writer {run.first.writer} lacks checkpoints"
            )
        for point, (sections, checkpoint) in zip(points, ahead(objects.opened, points), strict=True):
            if not set(sections.packing.recipients) <= set(objects.codec.fingerprints):
                raise DecryptionError("it is encrypted to a key that is not among encryption.recipients")
            plan.encrypted |= bool(sections.packing.recipients)
            plan.records[point.name] = len(sections.header) + len(sections.changes)
            for key, size in framing.pieces_of(checkpoint.changes).items():
                if place := checkpoint.places.get(key):
                    plan.sizes[key] = size
                    plan.contents.setdefault(place[0], {})[key] = place
            yield point, checkpoint.changes

    for run in thinning.group.runs:
        selector.follow(run, steps(run))
    plan.kept = selector.kept
    # Readers find an unclosed writer's head in its log, after they have listed the rollups.
    heads = {run.last.name for run in thinning.group.runs if run.first.writer in thinning.group.unsettled}
    plan.obsolete = sorted(
        name
        for name, pieces in plan.contents.items()
        if not pieces.keys() <= plan.kept and name in listing.times and name not in heads
    )
    return plan


def roll_up(
    archive: Archive, listing: SessionListing, thinning: Thinning, plan: ThinningPlan
) -> Iterator[tuple[str, list[str]]]:
    """Write rollups, and yield each name with what it replaces. It stops if anyone else writes."""
    store, objects = archive.store, listing.session.objects
    if not plan.encrypted:
        # Without keys it can neither lock plain readers out, nor be tricked into copying secrets in clear.
        objects = objects.keyless()
    known = set(listing.times)
    for batch in _batches(plan):
        copies = _copy(objects, thinning.group.root, plan, batch)
        name, data = _rollup(objects, listing, thinning, batch, copies)
        packs = {place[0] for place in copies.values()}
        present = {item.key.removeprefix(objects.prefix) for item in store.objects(objects.prefix)}
        if present - known != packs:
            store.delete([objects.prefix + pack for pack in packs])
            return
        store.put(objects.prefix + name, data)
        known |= {name, *packs}
        yield name, batch


def _batches(plan: ThinningPlan) -> Iterator[list[str]]:
    batch: list[str] = []
    total = 0
    for name in plan.obsolete:
        if batch and total + plan.records.get(name, 0) > _ROLLUP:
            yield batch
            batch, total = [], 0
        batch.append(name)
        total += plan.records.get(name, 0)
    if batch:
        yield batch


def _copy(objects: Objects, root: str, plan: ThinningPlan, batch: list[str]) -> dict[str, Place]:
    """A piece is copied even if it lies elsewhere too: another pruner may be removing that other copy."""
    moving = {key: place for name in batch for key, place in plan.contents[name].items() if key in plan.kept}
    pieces = [(key, plan.sizes[key]) for key in sorted(moving, key=moving.__getitem__)]
    packer = Packer(StoreSink(objects.store), objects.codec, objects.session, root, {}, names.KEPT)
    for (key, _), data in zip(pieces, read_pieces(objects, pieces, moving), strict=True):
        packer.add(data, key)
    packer.flush()
    return packer.places


def _rollup(
    objects: Objects, listing: SessionListing, thinning: Thinning, batch: list[str], copies: dict[str, Place]
) -> tuple[str, bytes]:
    ends: set[Point] = set()
    for run in thinning.group.runs:
        ends.update([run.last], [point for point in listing.points[run.first.writer] if point.snapshot][-1:])
    # An earlier snapshot is only a short cut to a past state, and as large as that state.
    points = [
        point for name in batch if (point := names.point(name)) and (point in ends or not point.snapshot)
    ]
    checkpoints, places, envelopes = {}, {}, {}
    leaving = set(batch)
    for point, (sections, checkpoint) in zip(points, ahead(objects.opened, points), strict=True):
        checkpoints[point.name] = rollups.Rolled(sections.header.decode(), sections.changes.decode())
        places.update({key: place for key, place in checkpoint.places.items() if place[0] not in leaving})
        if point in ends:
            envelopes[point.name] = objects.envelope(point)
    rollup = rollups.Rollup(checkpoints, places | copies, objects.codec.fingerprints)
    replaces = {name: listing.times[name] for name in batch}
    return rollups.encode(objects.codec, thinning.group.root, rollup, replaces, envelopes)
