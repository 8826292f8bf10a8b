"""What a store holds, from complete listings: for the commands that must account for every object."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby

from agentstated.archive import names
from agentstated.archive.archive import Archive
from agentstated.archive.branches import LIVE_FOR, Run
from agentstated.archive.names import Point
from agentstated.archive.parallel import once
from agentstated.archive.records import digest
from agentstated.archive.session import Session
from agentstated.errors import StoreError
from agentstated.settings import HOUR
from agentstated.stores.store import Listed, Store

_CLOCK = "clock/"


@dataclass(frozen=True)
class WriterGroup:
    """The writers that descend from one start. They share objects with each other and with no others."""

    # Parents before their children.
    runs: tuple[Run, ...]
    # The writers that have not closed, and that no successor vouches for.
    unsettled: frozenset[str]
    # The names of its `thinned` marks, and of its rollups.
    thinned: frozenset[str]
    rollups: frozenset[str]

    @property
    def root(self) -> str:
        return self.runs[0].first.writer


@dataclass(frozen=True)
class RetentionUnit:
    """What is kept or removed as one: a session's own branches together, or one foreign group."""

    session: str
    foreign: bool
    groups: tuple[WriterGroup, ...]
    # The head last spoken in, whose writer, workspace and `retain` speak for it.
    head: Point
    workspace: str
    # When the store last took something from its writers.
    written: float
    size: int
    pinned: bool
    # It holds nothing but what a container did after it began blank.
    late: bool = False

    @property
    def writers(self) -> set[str]:
        return {run.first.writer for group in self.groups for run in group.runs}

    def live(self, now: float) -> bool:
        return now - self.written < LIVE_FOR and any(group.unsettled for group in self.groups)


class SessionListing:
    """Every object of one session, as of one listing."""

    def __init__(self, archive: Archive, session: str, listed: list[Listed]) -> None:
        skip = len(names.session_prefix(session))
        self.id, self.listed = session, listed
        self.sizes = {item.key[skip:]: item.size for item in listed}
        self.times = {item.key[skip:]: item.modified for item in listed}
        self.session = Session(archive.store, archive.codec, session, self.times)

    def named(self, prefix: str) -> list[str]:
        return [name for name in self.times if name.startswith(prefix)]

    def written_by(self, workspace: str) -> bool:
        """Only a session with rollups costs a request, and may turn out unreadable."""
        key = names.workspace_key(workspace)
        marks = self.session.marks if self.named(names.ROLLUPS) else self.times
        return any((p := names.point(name)) and p.start and p.start.workspace == key for name in marks)

    @property
    def emptied(self) -> bool:
        """Nothing is left but tombstones."""
        return len(self.named(names.TOMBSTONES)) == len(self.times)

    @property
    def pins(self) -> list[str]:
        return names.pins(self.times)

    @once
    def settled_mark(self) -> str:
        """The mark which says that, while these are its objects, only a policy can have work to do here."""
        names_now = "\n".join(name for name in self.times if not name.startswith(names.SETTLED))
        return names.SETTLED + digest(names_now.encode(errors="replace"))[:16]

    @once
    def points(self) -> dict[str, list[Point]]:
        """By writer, its checkpoints in order, each followed by its snapshot."""
        found: dict[str, list[Point]] = {}
        points = filter(None, map(names.point, self.session.marks))
        for point in sorted(points, key=lambda point: (point.sequence, point.snapshot)):
            found.setdefault(point.writer, []).append(point)
        return found

    @once
    def groups(self) -> list[WriterGroup]:
        lineage = self.session.lineage
        roots: dict[str, str] = {}
        runs: dict[str, list[Run]] = {}
        for run in sorted(lineage.runs.values(), key=lambda run: run.first.sequence):
            root = roots[run.first.writer] = roots.get(run.start.parent or "", run.first.writer)
            runs.setdefault(root, []).append(run)
        unsettled = lineage.unsettled()
        return [
            WriterGroup(
                tuple(members),
                frozenset(writer for writer in unsettled if roots[writer] == root),
                frozenset(self.named(f"{names.THINNED}{root}.")),
                frozenset(self.named(f"{names.ROLLUPS}{root}.")),
            )
            for root, members in runs.items()
        ]

    @once
    def units(self) -> list[RetentionUnit]:
        """The session's own unit comes first."""
        branches = self.session.branches
        foreign_roots = {branch.writers[-1] for branch in branches if branch.foreign}
        foreign_roots -= {f.root for f in self.groups if f.runs[0].start.lane == names.REPLACED}
        own = tuple(group for group in self.groups if group.root not in foreign_roots)
        each = [own, *((group,) for group in self.groups if group.root in foreign_roots)]
        return [self._unit(groups, foreign=groups is not own) for groups in each if groups]

    def _unit(self, groups: tuple[WriterGroup, ...], *, foreign: bool) -> RetentionUnit:
        writers = {run.first.writer for group in groups for run in group.runs}
        newest = min(
            (branch for branch in self.session.branches if branch.name in writers),
            key=lambda branch: branch.demotion,
        )
        # Packs count, since they may be awaiting their checkpoint. What a pruner wrote does not.
        written = max(
            modified
            for name, modified in (self.times | self.session.objects.pruned.replaces).items()
            if names.writer_of(name) in writers and names.holds_data(name) and not name.endswith(names.KEPT)
        )
        size = sum(size for name, size in self.sizes.items() if names.writer_of(name) in writers)
        workspace, late = newest.workspaces[0], newest.lane == names.LATE
        return RetentionUnit(
            self.id, foreign, groups, newest.head, workspace, written, size, bool(self.pins), late
        )


def list_session(archive: Archive, session: str) -> SessionListing:
    return SessionListing(archive, session, list(archive.store.objects(names.session_prefix(session))))


def find(archive: Archive, reference: str, workspace: str | None = None) -> SessionListing:
    """As `Archive.find`, but a whole id also finds a session that is too damaged to read."""
    if reference == "latest" or (found := list_session(archive, reference)).emptied:
        found = list_session(archive, archive.find(reference, workspace).id)
    if workspace is not None:
        found.session.branch(workspace=workspace)
    return found


def list_store(archive: Archive) -> Iterator[SessionListing]:
    """Every session, removed ones included, at one request for each thousand objects."""

    def folder(item: Listed) -> str:
        escaped, slash, _ = item.key.removeprefix(names.SESSIONS).partition("/")
        return escaped if slash else ""

    for escaped, listed in groupby(archive.store.objects(names.SESSIONS), folder):
        if names.is_id(escaped):
            yield SessionListing(archive, names.unescape_id(escaped), list(listed))


def store_time(store: Store) -> float:
    """The store's own clock, read from an object made for the purpose."""
    key = names.unique(_CLOCK)
    store.put(key, b"")
    listed = {item.key: item.modified for item in store.objects(_CLOCK)}
    if key not in listed:
        raise StoreError(f"the store {store.url} does not list an object that it has just taken")
    now = listed[key]
    # A store that denies deletes can still tell the time.
    with suppress(StoreError):
        store.delete([key, *(other for other, modified in listed.items() if modified < now - HOUR)])
    return now
