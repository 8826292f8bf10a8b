"""One writer's run of checkpoints on one session."""

import time
from collections.abc import Callable

from msgspec.structs import replace

from agentstated.archive import hints, names
from agentstated.archive.codec import Codec
from agentstated.archive.compaction import Compacted
from agentstated.archive.names import Point, Start
from agentstated.archive.packer import Packer
from agentstated.archive.records import Changes, Checkpoint, Provenance, Summary
from agentstated.archive.sink import Sink
from agentstated.archive.state import State
from agentstated.settings import MINUTE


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
    ) -> None:
        self.session, self.state = session, state
        self.id = names.new_writer(provenance.host)
        self.packer = Packer(sink, codec, session, self.id, state.places)
        self._sink, self._provenance, self._clock = sink, provenance, clock
        self._succeeds, self._lane = succeeds, lane
        self._workspace = names.workspace_key(provenance.workspace)
        self._hinted = 0.0

    @property
    def started(self) -> bool:
        """Whether this writer has made a checkpoint, and has yet to close."""
        return self.state.point is not None and self.state.point.writer == self.id

    @property
    def summary(self) -> Summary:
        return self.state.header.summary if self.state.header else Summary()

    def commit(self, changes: Changes, summary: Summary | None = None, *, close: bool = False) -> Checkpoint:
        """Write a checkpoint. The summary defaults to the parent's; its counts are filled in here."""
        state, parent, now = self.state, self.state.point, self._clock()
        start = None
        if not self.started:
            start = Start(
                self._workspace, parent and parent.writer, self._succeeds and bool(parent), self._lane
            )
        point = Point(self.id, parent.sequence + 1 if parent else 1, start, close)
        summary = _counted(summary or self.summary, state, changes)
        try:
            checkpoint = self.packer.commit(point, state.digest, changes, now, self._provenance, summary)
        except BaseException:
            # The object may land all the same, so its name is never used again.
            self.packer.discard()
            self._restart()
            raise
        state.apply(point, checkpoint)
        if close:
            self._restart()
        if self._lane != names.REPLACED and (start or close or abs(now - self._hinted) >= MINUTE):
            self._hinted = now
            for key in hints.keys(self.session, point.writer, self._workspace, now, closed=close):
                self._sink.draft().finish(key)
        return checkpoint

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
