"""Reading one session: its branches, its history, and its state at any checkpoint."""

import time
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import datetime
from typing import NamedTuple

from agentstated.archive import names
from agentstated.archive.branches import Branch, Lineage, Run
from agentstated.archive.codec import Codec
from agentstated.archive.content import StoredFile, matching, read_pieces
from agentstated.archive.names import Point
from agentstated.archive.objects import Objects
from agentstated.archive.parallel import ahead, once
from agentstated.archive.recency import believed
from agentstated.archive.records import Checkpoint, Entry, Header, Piece
from agentstated.archive.state import State
from agentstated.errors import (
    DamagedError,
    DecryptionError,
    NewerFormatError,
    NotFoundError,
    RefusedError,
    ThinnedError,
    UsageError,
)
from agentstated.stores.store import Store
from agentstated.units import UnitError, parse_duration

# How many of the native writers a foreign transcript is compared with.
_COMPARED = 4
# One forged name can claim any number of checkpoints. Beyond this many, a listing must bear it out.
_TRUSTED_STEPS = 20_000
# These concern one session. Any other error concerns the store.
UNREADABLE = (DamagedError, NewerFormatError, DecryptionError)


class _Times(NamedTuple):
    """What a checkpoint records. Zero stands for a time that it lacks."""

    spoken: float = 0
    store_time: float = 0
    host_time: float = 0


def _moment(when: str) -> float:
    with suppress(UnitError):
        return time.time() - parse_duration(when)
    try:
        return datetime.fromisoformat(when).timestamp()
    except (ValueError, OverflowError):
        raise UsageError(
            f"{when!r} is neither a checkpoint nor a time such as 2027-01-31T14:30 or an age such as 10m"
        ) from None


class Session:
    """A view from the moment of its first request. `fresh` gives a newer one."""

    def __init__(
        self, store: Store, codec: Codec, session: str, listing: dict[str, float] | None = None
    ) -> None:
        """Whoever has listed all of the session's objects passes that, and it lists nothing more."""
        self.id = session
        self.objects = Objects(store, codec, session, listing)

    def fresh(self) -> "Session":
        return Session(self.objects.store, self.objects.codec, self.id)

    @once
    def _points(self) -> dict[Point, float]:
        pruned = self.objects.pruned
        return {
            point: modified
            for name, modified in (self.objects.marks | pruned.replaces).items()
            if (point := names.point(name))
            and not (point.snapshot and name in pruned.replaces and name not in pruned.envelopes)
        }

    @once
    def dead(self) -> set[str]:
        """The writers that a tombstone names, and those that went on from one of them."""
        dead = set(self.objects.tombstoned)
        starts = sorted((p.sequence, p.writer, p.start.parent or "") for p in self._points if p.start)
        for _, writer, parent in starts:
            if parent in dead:
                dead.add(writer)
        return dead

    @once
    def marks(self) -> dict[str, float]:
        """The marks and the pruned checkpoints, less those of dead writers."""
        return {p.name: modified for p, modified in self._points.items() if p.writer not in self.dead}

    @property
    def exists(self) -> bool:
        return bool(self.marks)

    @once
    def lineage(self) -> Lineage:
        lineage = Lineage(self.marks)
        for newest in ahead(
            lambda writer: self.objects.listed(f"{names.LOG}{writer}.", 1), lineage.unsettled()
        ):
            for name, modified in newest.items():
                if point := names.point(name):
                    lineage.learn(point, modified)
        return lineage

    @once
    def branches(self) -> list[Branch]:
        """The last spoken in first."""
        found = self.lineage.branches(self._extends, self._earliest_first)
        if len(found) < 2:
            return found
        spoken = dict(zip(found, ahead(self.spoken, [branch.name for branch in found]), strict=True))
        return sorted(found, key=lambda branch: -spoken[branch])

    def spoken(self, writer: str) -> float:
        """When the conversation had last grown as of a writer's last checkpoint. It needs no key."""
        run = self.lineage.runs[writer]
        times = self._times(run.last)
        return believed(times.spoken or times.store_time or times.host_time or run.modified, run.modified)

    def _times(self, point: Point) -> _Times:
        """Those that can be read. A damaged checkpoint is reported to whoever reads its state."""
        with suppress(*UNREADABLE):
            header = self.header(point)
            return _Times(header.summary.spoken, header.store_time, header.time)
        with suppress(*UNREADABLE):
            envelope = self.objects.envelope(point)
            return _Times(envelope.spoken, envelope.store_time)
        return _Times()

    def _earliest_first(self, roots: list[Run]) -> list[Run]:
        """The store's timestamps are coarse, and a copy or a late upload changes them."""
        times = list(ahead(self._times, [root.first for root in roots]))
        recorded = all(found.store_time for found in times)

        def began(root: Run, found: _Times) -> tuple[float, float]:
            # A host's own clock only breaks ties: a slow one must not win a session for its workspace.
            return believed(found.store_time, root.started) if recorded else root.started, found.host_time

        return [root for root, _ in sorted(zip(roots, times, strict=True), key=lambda pair: began(*pair))]

    def branch(self, name: str | None = None, workspace: str | None = None) -> Branch:
        """The branch that a writer, or the start of its id, leads to. By default, the newest native one.

        With a workspace, only a branch that this workspace has written to will do.
        """
        if not self.exists:
            raise NotFoundError(f"there is no session {self.id}: `agentstated ls` lists them")
        if name is None and (rootless := self.lineage.rootless):
            raise DamagedError(
                f"session {self.id} is damaged: the first checkpoint of writer {min(rootless)} is missing"
            )
        found = self.branches
        if workspace is not None:
            found = [branch for branch in found if names.workspace_key(workspace) in branch.workspaces]
            if not found:
                raise RefusedError(f"session {self.id} belongs to another workspace than {workspace}")
        if name is None:
            # A workspace's own head comes before one that another workspace has carried on from it.
            own = None if workspace is None else names.workspace_key(workspace)
            return min(found, key=lambda branch: (branch.demotion, own not in (None, branch.workspaces[0])))
        writers = {writer for branch in found for writer in branch.writers if writer.startswith(name)}
        if len(writers) != 1:
            known = ", ".join(branch.name for branch in found)
            raise NotFoundError(f"{name!r} does not name one branch of session {self.id}; it has {known}")
        return min(
            (b for b in found if writers & {*b.writers}), key=lambda branch: branch.name not in writers
        )

    def history(self, point: Point) -> list[Point]:
        """Every checkpoint that leads to this one, oldest first."""
        return self._recipe(point, snapshots=False)

    def _recipe(self, point: Point, *, snapshots: bool) -> list[Point]:
        for run, last in self.lineage.ancestry(point):
            snapshot = max((s for s in run.snapshots if snapshots and s <= last), default=None)
            if (claimed := last - (snapshot or run.first.sequence)) > _TRUSTED_STEPS:
                logged = self.objects.listed(f"{names.LOG}{run.first.writer}.")
                if len(logged) + len(self.marks) < claimed:
                    raise DamagedError(
                        f"session {self.id} is damaged: checkpoints before {point.id} are missing"
                    )
            if snapshot is not None:
                break
        return self.lineage.recipe(point, snapshots=snapshots)

    def at(self, when: str | None, branch: str | None = None, workspace: str | None = None) -> Point:
        """A checkpoint by id or by number, or the last one made by a time or an age ago. None is the head."""
        writer, _, number = (when or "").rpartition(".")
        numbered = number.isascii() and number.isdigit() and len(number) <= 10 and ":" not in writer
        head = self.branch(branch or (writer if numbered and writer else None), workspace).head
        if when is None:
            return head
        history = self.history(head)
        if numbered:
            found = [p for p in history if p.sequence == int(number) and p.writer.startswith(writer)]
        else:
            moment = _moment(when)
            found = history[: bisect_right(history, moment, key=lambda point: self.header(point).time)]
        if not found:
            raise NotFoundError(f"session {self.id} has no checkpoint at {when} on this branch")
        return found[-1]

    def header(self, point: Point) -> Header:
        return self.objects.header(point)

    def checkpoints(self, points: Iterable[Point]) -> Iterator[Checkpoint]:
        return ahead(self.objects.checkpoint, points, 32)

    def state(self, point: Point) -> State:
        try:
            return self._replay(point, snapshots=True)
        except DamagedError:
            # A snapshot is only a short cut, and a pruner may have dropped it, or the whole session.
            fresh = self.fresh()
            if point.writer in fresh.dead:
                raise NotFoundError(f"session {self.id} has just been removed") from None
            if not self._recipe(point, snapshots=True)[0].snapshot:
                raise
            return fresh._replay(point, snapshots=False)

    def continues(self, state: State) -> bool:
        """Whether a writer may go on from a state that it kept, rather than start in full.

        If so, `state.places` is brought up to date in place, so that nothing new refers to a thinned piece.
        """
        if state.point is None or state.point.writer not in self.lineage.runs:
            return False
        places = self.objects.relocate(dict(state.places))
        if not state.places_of(state.files.values()).keys() <= places.keys():
            return False
        state.places.clear()
        state.places.update(places)
        return True

    def _replay(self, point: Point, *, snapshots: bool) -> State:
        state = State()
        steps = self._recipe(point, snapshots=snapshots)
        for step, checkpoint in zip(steps, self.checkpoints(steps), strict=True):
            with self.objects.blame(step.name):
                state.apply(step, checkpoint)
        state.point = point
        if len(steps) > 1:
            state.places = state.live_places()
        return state

    def file(self, state: State, entry: Entry) -> StoredFile:
        return StoredFile(self.objects, entry, state.places)

    def read(self, state: State, pieces: Iterable[Piece]) -> Iterator[bytes]:
        """Each piece's bytes, in order. For many files, chain their pieces into one call."""
        return read_pieces(self.objects, pieces, state.places)

    def _extends(self, outsider: Run, heads: list[Run]) -> bool:
        """Whether a writer that started from nothing held a transcript that a native one had stored."""
        with suppress(DamagedError, DecryptionError, ThinnedError):
            state = self.state(outsider.last)
            if state.main not in state.files:
                return False
            theirs, began = self.file(state, state.files[state.main]), self._written(outsider.first)
            newest = sorted(heads, key=lambda run: -run.modified)[:_COMPARED]
            ends = {point for run in newest for point in self._ends_by(run.last, began)}
            for point in sorted(ends, key=self._written, reverse=True)[:_COMPARED]:
                before = self.state(point)
                ours = before.files.get(before.main)
                if ours and 0 < ours.size <= theirs.entry.size and matching(ours.pieces, theirs.read):
                    return True
        return False

    def _written(self, point: Point) -> float:
        header = self.header(point)
        return header.store_time or header.time

    def _ends_by(self, head: Point, moment: float) -> list[Point]:
        """The last checkpoints that a branch's last few writers had made by then, or else its first."""
        history = self.history(head)
        past = history[: max(bisect_right(history, moment, key=self._written), 1)]
        return list({point.writer: point for point in past}.values())[-_COMPARED:]
