"""The session and checkpoint that a page shows, and the checkpoints around it."""

import threading
import time
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Generic, NamedTuple, TypeVar

from agentstated.archive.archive import Archive
from agentstated.archive.branches import Branch
from agentstated.archive.layout import escape, unescape
from agentstated.archive.names import Point
from agentstated.archive.parallel import ahead
from agentstated.archive.session import Session
from agentstated.archive.state import State
from agentstated.errors import DamagedError
from agentstated.review.export import Caveats
from agentstated.web.rendering import link

T = TypeVar("T")

NEARBY = 9
_NAMED = 3
# Capture follows a write within seconds, or a little later for a file that keeps changing.
_LAG_SECONDS = 60
_LAG_CHECKPOINTS = 32
# File times come from a coarser clock than a transcript's.
_SLACK_SECONDS = 0.05
# That clock only ever lags, and a transcript's times are cut to this.
_TICK_SECONDS = 0.001


class Stop(NamedTuple):
    """A checkpoint on the timeline."""

    point: Point
    time: float | None = None
    # The first few stored paths that changed, unescaped, other than transcripts, and how many did.
    paths: tuple[str, ...] = ()
    changed: int = 0
    gap: bool = False
    damaged: bool = False


class _Recent(Generic[T]):
    """What was last read of some checkpoints. They never change, though `prune` may thin their files."""

    def __init__(self, read: Callable[[Session, Point], T], size: int) -> None:
        self._read, self._size = read, size
        self._held: dict[tuple[str, str, int], T] = {}
        self._lock = threading.Lock()

    def __call__(self, session: Session, point: Point) -> T:
        key = (session.id, point.id, len(session.objects.pruned.replaces))
        value = self._held.get(key) or self._read(session, point)
        with self._lock:
            self._held.pop(key, None)
            self._held[key] = value
            if len(self._held) > self._size:
                del self._held[next(iter(self._held))]
        return value


class Moments:
    def __init__(self, archive: Archive) -> None:
        self._archive = archive
        self.state = _Recent(Session.state, 4)
        self.stop = _Recent(_stop, 10_000)

    def open(self, session_id: str, branch: str | None, at: str | None) -> "Moment":
        session = self._archive.session(session_id)
        return Moment(self, session, session.branch(branch), session.at(at, branch), pinned=at is not None)


def _stop(session: Session, point: Point) -> Stop:
    checkpoint = session.objects.checkpoint(point)
    header, changes = checkpoint.header, checkpoint.changes
    written = (changes.files | changes.appended).items()
    paths = [path for path, entry in written if entry.kind != "transcript" and entry.type != "dir"]
    paths += (*changes.removed, *changes.deleted)
    paths = [path for path in paths if "/.git/" not in path]
    gap = header.closed and not header.summary.complete
    return Stop(point, header.time, tuple(map(unescape, paths[:_NAMED])), len(paths), gap)


@dataclass
class Moment:
    moments: Moments
    session: Session
    branch: Branch
    point: Point
    # The reader chose this checkpoint, rather than whatever is newest.
    pinned: bool

    @cached_property
    def history(self) -> list[Point]:
        return self.session.history(self.branch.head)

    @cached_property
    def state(self) -> State:
        return self.state_at(self.point)

    @cached_property
    def caveats(self) -> Caveats:
        return Caveats.of(self.state)

    @property
    def live(self) -> bool:
        return self.branch.live(time.time())

    @property
    def pulse(self) -> str:
        """It changes whenever any branch does."""
        return " ".join(sorted(branch.head.id for branch in self.session.branches))

    def state_at(self, point: Point) -> State:
        return self.moments.state(self.session, point)

    @property
    def query(self) -> dict[str, object]:
        return {
            "id": escape(self.session.id),
            "branch": self.branch.name if len(self.session.branches) > 1 else None,
            "at": self.point.sequence if self.pinned else None,
        }

    def link(self, page: str, **query: object) -> str:
        """Another page of this session: unless the query says otherwise, at the same moment."""
        return link(page, **(self.query | query))

    def event_link(self, position: str) -> str:
        return f"{self.link('session', start=position)}#at-{position}"

    def before_change(self, stored: str) -> State:
        """The last state in which a file was not yet the version that it is at this moment."""

        def version(state: State) -> tuple[int, int, int] | None:
            entry = state.files.get(stored)
            return (entry.mtime_ns, entry.size, entry.mode) if entry else None

        points, wanted = self.session.history(self.point), version(self.state)
        changed = bisect_left(points, True, key=lambda point: version(self.state_at(point)) == wanted)
        before = self.state_at(points[changed - 1]) if changed else State(layout=self.state.layout)
        if stored in before.files or stored in before.deleted or stored not in self.state.originals:
            return before
        return State(
            layout=before.layout, files={stored: self.state.originals[stored]}, places=self.state.places
        )

    def nearby(self) -> list[Stop]:
        """Newest first."""
        index = self.point.sequence - self.history[0].sequence
        start = max(min(index - NEARBY // 2, len(self.history) - NEARBY), 0)
        return list(ahead(self._stop, reversed(self.history[start : start + NEARBY])))

    def holding(self, stored: str, began: float, ended: float, *, writes: bool) -> Point:
        """The checkpoint that best shows a file as a tool call left it or found it.

        Checkpoints trail the transcript, so among those just after the call, the file's own time decides.
        """
        first = bisect_left(self.history, began, key=lambda point: self._stop(point).time or 0)
        points = self.history[first : first + _LAG_CHECKPOINTS]
        best = self.history[max(first - 1, 0)]
        found = stored in self.state_at(best).files
        for point, checkpoint in zip(points, self.session.checkpoints(points), strict=True):
            if found and checkpoint.header.time > ended + _LAG_SECONDS:
                break
            if entry := checkpoint.changes.files.get(stored) or checkpoint.changes.appended.get(stored):
                modified = entry.mtime_ns / 1e9
                if writes and modified >= began - _SLACK_SECONDS:
                    return point
                if not found or modified <= ended + _TICK_SECONDS:
                    best, found = point, True
        if not found and stored in self.state_at(self.branch.head).files:
            return self.branch.head
        return best

    def _stop(self, point: Point) -> Stop:
        try:
            return self.moments.stop(self.session, point)
        except DamagedError:
            return Stop(point, damaged=True)
