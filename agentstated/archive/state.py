"""A session's files as of one checkpoint."""

from collections.abc import Iterable
from copy import copy
from typing import Self

from msgspec import Struct, field
from msgspec.structs import replace

from agentstated.archive.layout import Layout, escape
from agentstated.archive.names import Point
from agentstated.archive.records import (
    Base,
    Changes,
    Checkpoint,
    Entry,
    Header,
    Place,
    SetupPart,
    Skip,
    setup_files,
)
from agentstated.errors import DamagedError


def default_main(session: str) -> str:
    """The stored path of a session's main transcript, unless its summary names another."""
    return f"project/{escape(session)}.jsonl"


class State(Struct):
    """The maps are keyed by stored path. With no `point`, this is the empty state before any checkpoint."""

    point: Point | None = None
    digest: str | None = None
    header: Header | None = None
    layout: Layout = Layout(project="")
    files: dict[str, Entry] = field(default_factory=dict)
    deleted: set[str] = field(default_factory=set)
    skipped: dict[str, Skip] = field(default_factory=dict)
    # By piece digest. A piece that `prune` thinned has none.
    places: dict[str, Place] = field(default_factory=dict)
    size: int = 0
    # How many objects a reader must fetch to rebuild this state.
    depth: int = 0
    originals: dict[str, Entry] = field(default_factory=dict)
    bases: dict[str, Base] = field(default_factory=dict)
    lagging: list[str] = field(default_factory=list)
    setup: dict[str, SetupPart] = field(default_factory=dict)

    @property
    def main(self) -> str:
        """The stored path of the main transcript. The empty state has none."""
        if self.header is None:
            return ""
        return self.header.summary.main or default_main(self.header.session)

    def apply(self, point: Point, checkpoint: Checkpoint) -> None:
        """Move on to a child of this state. A snapshot applies to the empty state."""
        if not point.snapshot and checkpoint.header.parent != self.digest:
            raise DamagedError(f"checkpoint {point.id} does not follow from its parent")
        self.change(checkpoint.changes)
        self.places.update(checkpoint.places)
        self.point, self.header = point, checkpoint.header
        self.digest = checkpoint.header.parent if point.snapshot else checkpoint.digest
        self.depth += 1

    def change(self, changes: Changes) -> None:
        self.layout = changes.layout or self.layout
        for path in (*changes.removed, *changes.deleted):
            self._put(path, None)
        self.deleted.update(changes.deleted)
        for path, entry in changes.files.items():
            self._put(path, entry)
        for path, entry in changes.appended.items():
            before = self.files.get(path)
            if before is None or before.size + sum(size for _, size in entry.pieces) != entry.size:
                raise DamagedError(f"an append to {path!r} does not fit the version before it")
            self._put(
                path, replace(entry, pieces=before.pieces + entry.pieces, seals=before.seals + entry.seals)
            )
        self.skipped.update(changes.skipped)
        self.originals.update(changes.originals)
        self.bases.update(changes.bases)
        self.lagging = changes.lagging
        if changes.setup:
            self.setup = {
                name: part for name, part in (self.setup | changes.setup).items() if part != SetupPart()
            }

    def _put(self, path: str, entry: Entry | None) -> None:
        if before := self.files.pop(path, None):
            self.size -= before.size
        if entry:
            self.files[path] = entry
            self.size += entry.size
        self.deleted.discard(path)
        self.skipped.pop(path, None)

    def whole(self) -> Changes:
        """The changes that lead from the empty state to this one."""
        return Changes(
            self.layout,
            deleted=sorted(self.deleted),
            files=self.files,
            skipped=self.skipped,
            originals=self.originals,
            bases=self.bases,
            lagging=self.lagging,
            setup=self.setup,
        )

    def places_of(self, entries: Iterable[Entry]) -> dict[str, Place]:
        places = self.places
        return {key: places[key] for entry in entries for key, _ in entry.pieces if key in places}

    def live_places(self) -> dict[str, Place]:
        """The places of the pieces that this state names, without those of past versions."""
        return self.places_of((*self.files.values(), *self.other_entries()))

    def other_entries(self) -> list[Entry]:
        """Those that name pieces, and are not among the files."""
        return [*self.originals.values(), *setup_files(self.setup)]

    def holders(self) -> set[str]:
        """The objects that a writer with this state would refer to, rather than store a piece again."""
        # Another thread may be packing.
        return {place[0] for place in list(self.places.values())}

    def thinned(self, entry: Entry) -> bool:
        # A generator would take three times as long, and this is asked of every file.
        for key, _ in entry.pieces:  # noqa: SIM110
            if key not in self.places:
                return True
        return False

    def copy(self) -> Self:
        twin = copy(self)
        twin.files, twin.places = dict(self.files), dict(self.places)
        twin.deleted, twin.skipped = set(self.deleted), dict(self.skipped)
        twin.originals, twin.bases = dict(self.originals), dict(self.bases)
        return twin
