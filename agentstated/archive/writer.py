"""One writer's run of checkpoints on one session."""

import time
from collections.abc import Callable

from msgspec.structs import replace

from agentstated.archive import hints, names
from agentstated.archive.codec import Codec
from agentstated.archive.compaction import Compacted
from agentstated.archive.names import Point, Start
from agentstated.archive.packer import Packer
from agentstated.archive.recency import SLACK, STEP
from agentstated.archive.records import Changes, Checkpoint, Header, Provenance, Summary
from agentstated.archive.sink import Sink
from agentstated.archive.state import State, default_main


class Writer:
    """Continues `state`, which it keeps up to date. Pack a file's bytes with `packer`, then `commit`.

    Nothing is written before the first commit. After a closing or failed one, the next starts a new run.
    """

    def __init__(
        self,
        sink: Sink,
        codec: Codec,
        session: str,
        state: State,
        provenance: Provenance,
        *,
        succeeds: bool = False,
        lane: str = "",
        clock: Callable[[], float] = time.time,
        after: float = 0,
    ) -> None:
        """`after` is the `spoken` of another branch that this one takes in, and so must rank before."""
        self.session, self.state = session, state
        self.id = names.new_writer(provenance.host)
        self.packer = Packer(sink, codec, session, self.id, state.places)
        self._sink, self._provenance, self._clock = sink, provenance, clock
        self._succeeds, self._lane = succeeds, lane
        self._workspace = names.workspace_key(provenance.workspace)
        self._after = after
        # The last `spoken` that the caller gave, and the times in the last hints.
        self._given = self._hinted_written = self._hinted_spoken = 0.0

    @property
    def started(self) -> bool:
        """Whether this writer has made a checkpoint, and has yet to close."""
        return self.state.point is not None and self.state.point.writer == self.id

    @property
    def summary(self) -> Summary:
        return self.state.header.summary if self.state.header else Summary()

    def commit(self, changes: Changes, summary: Summary | None = None, *, close: bool = False) -> Checkpoint:
        """Write a checkpoint. The summary defaults to the parent's; its counts are filled in here.

        If the conversation has grown, the summary's `spoken` says when, by this host's clock.
        """
        state, parent, now = self.state, self.state.point, self._clock()
        start = None
        if not self.started:
            start = Start(
                self._workspace, parent and parent.writer, self._succeeds and bool(parent), self._lane
            )
        point = Point(self.id, parent.sequence + 1 if parent else 1, start, close)
        given = _counted(summary or self.summary, state, changes)
        summary = replace(given, spoken=self._spoken(given, changes, now))
        store_time = max(now + self._sink.clock.offset, summary.spoken)
        try:
            checkpoint = self.packer.commit(
                point, state.digest, changes, now, self._provenance, summary, store_time
            )
        except BaseException:
            # The object may land all the same, so its name is never used again.
            self.packer.discard()
            self._restart()
            raise
        if given.spoken != self.summary.spoken:
            self._given = given.spoken
        state.apply(point, checkpoint)
        if close:
            self._restart()
        if self._lane != names.REPLACED:
            self._hint(checkpoint.header, always=bool(start or close))
        return checkpoint

    def _spoken(self, summary: Summary, changes: Changes, now: float) -> float:
        """The time to record: by the store's clock, not in the future, and rising along the branch."""
        clock, parent, given = self._sink.clock, self.state.header, summary.spoken
        before, main = self.summary.spoken, summary.main or default_main(self.session)
        written = main in changes.files or main in changes.appended
        grown = given not in (0, before, self._given)
        if before and written and not given:
            given, grown = now, True
        if parent and not before and not self.started and (grown or not written):
            # The parent recorded no such time, so readers go by when it was written.
            before = parent.store_time or parent.time
        if self._after >= before and self._after:
            before = self._after + STEP
        if clock.known and before > max(now + clock.offset, clock.now()) + SLACK:
            # A host wrote it with a fast clock, before it had heard from the store. No reader believes it.
            before = now + clock.offset
        return round(max(before + STEP, min(given, now) + clock.offset) if grown else before, 3)

    def _hint(self, header: Header, *, always: bool) -> None:
        written, spoken = header.store_time, header.summary.spoken or header.store_time
        keys = []
        if always or abs(written - self._hinted_written) >= hints.INTERVAL:
            self._hinted_written = written
            keys.append(hints.written_key(self.session, header.writer, written, closed=header.closed))
        if always or abs(spoken - self._hinted_spoken) >= hints.INTERVAL:
            self._hinted_spoken = spoken
            keys.append(
                hints.spoken_key(self._workspace, self.session, header.writer, spoken, closed=header.closed)
            )
        for key in keys:
            self._sink.draft().finish(key)

    def adopt(self, compacted: Compacted) -> None:
        """Refer to a snapshot's packing from now on. The packer must hold no piece awaiting a commit."""
        state = self.state
        for path, (before, after) in compacted.merged.items():
            entry = state.files.get(path)
            if entry and entry.pieces[: len(before)] == before:
                state.files[path] = replace(entry, pieces=after + entry.pieces[len(before) :])
        state.places.update(compacted.places)
        self.packer.places = state.places = state.live_places()
        if state.point:
            state.depth = 1 + state.point.sequence - compacted.sequence

    def _restart(self) -> None:
        self._succeeds = self._succeeds or self.started
        self.id = names.new_writer(self._provenance.host)


def _counted(summary: Summary, state: State, changes: Changes) -> Summary:
    """The summary with its counts as they will be after the changes, in time that only they decide."""
    written = changes.files | changes.appended
    touched = {*changes.removed, *changes.deleted, *written}
    before = [state.files[path] for path in touched if path in state.files]
    skips = [state.skipped[path] for path in touched | changes.skipped.keys() if path in state.skipped]
    lost = state.header.summary.lost if state.header else 0
    return replace(
        summary,
        size=state.size - sum(entry.size for entry in before) + sum(entry.size for entry in written.values()),
        files=len(state.files) - len(before) + len(written),
        lost=lost - sum(skip.lost for skip in skips) + sum(skip.lost for skip in changes.skipped.values()),
    )
