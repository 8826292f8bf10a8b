"""Stages one session's changes, commits them as checkpoints, and keeps its ledger and its snapshots."""

from collections.abc import Iterable, Sequence
from concurrent.futures import Future

from msgspec.structs import replace

from agentstated.archive import compaction
from agentstated.archive.layout import Layout
from agentstated.archive.records import (
    CONVERSATION,
    Base,
    Changes,
    Checkpoint,
    Entry,
    Kind,
    Provenance,
    SetupPart,
    Skip,
    Summary,
    extension,
)
from agentstated.archive.writer import Writer
from agentstated.capture.scan.changes import Departure
from agentstated.capture.scan.known import KnownPaths
from agentstated.clock import SYSTEM_CLOCK, Clock
from agentstated.errors import Error
from agentstated.fs.fingerprint import UNVERIFIED
from agentstated.logs import log
from agentstated.saver.file_saver import same_version
from agentstated.spool.destination import Destination
from agentstated.spool.sink import SpoolSink
from agentstated.state.ledger import Ledger, Ledgers, Update
from agentstated.units import format_size

# How much of a container's id an entry records.
ORIGIN = 8
_MOST_SKIPS = 10_000
_MOST_REPLACED = 50
_LEDGER_UPDATES = 500
_SNAPSHOT_RETRY = 30.0


class Checkpointer:
    """Of no further use once it has raised `SpoolError`."""

    def __init__(
        self,
        destination: Destination,
        ledgers: Ledgers,
        session: str,
        ledger: Ledger,
        provenance: Provenance,
        *,
        succeeds: bool,
        lane: str = "",
        clock: Clock = SYSTEM_CLOCK,
    ) -> None:
        """With `succeeds`, `ledger` is this container's own, as it is on disk."""
        self._destination, self._ledgers, self._session, self._clock = destination, ledgers, session, clock
        self.started_ns = ledger.started_ns
        self.origin = provenance.container[:ORIGIN]
        self.sink = SpoolSink(destination.spool, ledgers.container, session)
        self.state, self.known = ledger.state, KnownPaths(ledger.state, ledger.stats)
        self.writer = Writer(
            self.sink,
            destination.codec,
            session,
            self.state,
            provenance,
            succeeds=succeeds,
            lane=lane,
            clock=clock.time,
        )
        # How many updates the ledger on disk has. None while that is not this one's.
        self._updates = ledger.updates if succeeds else None
        self._new_marks: dict[str, object] = {}
        # Files whose bytes `prune` has removed are stored again, though they have not changed.
        self._thinned = {path for path, entry in self.state.files.items() if self.state.thinned(entry)}
        for path in self._thinned & ledger.stats.keys():
            self.known.distrust(path)
        self.staged: dict[str, Entry | Skip | Departure] = {}
        self._originals: dict[str, Entry] = {}
        self._bases: dict[str, Base] = {}
        self._setup: dict[str, SetupPart] = {}
        # With what is staged: the size and count of all files, and of the conversation's.
        self._size, self._count, self._skips = self.state.size, len(self.state.files), 0
        self._conversation = _conversation(self.state.files.values())
        self._snapshot: Future[compaction.Compacted] | None = None
        self._snapshot_after = 0.0

    @property
    def has_staged(self) -> bool:
        return bool(self.staged or self._originals or self._setup)

    def over_limit(self, stored: str, kind: Kind, size: int) -> str | None:
        limits, previous = self._destination.settings.capture, self.state.files.get(stored)
        if size > limits.max_file_size:
            return f"it is over capture.max_file_size ({format_size(limits.max_file_size)})"
        # Working files cannot crowd out the conversation.
        total, count = self._conversation if kind in CONVERSATION else (self._size, self._count)
        growth = size - (previous.size if previous else 0)
        if growth > 0 and total + growth > limits.max_session_size:
            return (
                f"the session would be over capture.max_session_size ({format_size(limits.max_session_size)})"
            )
        if previous is None and count >= limits.max_files:
            return f"the session has as many files as capture.max_files ({limits.max_files})"
        return None

    def remember(self, stored: str, mark: int, *, lasting: bool = True) -> None:
        """Note a path's fingerprint. Unless it is `lasting`, the next process reads the file again."""
        self.known.note(stored, mark)
        self._new_marks[stored] = mark if lasting else UNVERIFIED
        if lasting:
            self.known.doubtful.pop(stored, None)
        else:
            self.known.doubtful.setdefault(stored, self._clock.monotonic())

    def put(self, stored: str, entry: Entry) -> bool:
        """True if it differs from the last checkpoint's."""
        before = self.state.files.get(stored)
        growth, more = entry.size - (before.size if before else 0), 0 if before else 1
        self._size, self._count = self._size + growth, self._count + more
        if entry.kind in CONVERSATION:
            self._conversation = (self._conversation[0] + growth, self._conversation[1] + more)
        self.known.store(stored)
        same = before is not None and same_version(before, entry)
        return self._stage(
            stored, entry, same and stored not in self.state.skipped and stored not in self._thinned
        )

    def skip(self, stored: str, skip: Skip, mark: int = UNVERIFIED) -> None:
        if stored not in self.state.skipped and len(self.state.skipped) + self._skips >= _MOST_SKIPS:
            stored, mark = stored.partition("/")[0], UNVERIFIED
            earlier = self.staged.get(stored) or self.state.skipped.get(stored)
            lost = skip.lost or (isinstance(earlier, Skip) and earlier.lost)
            skip = Skip("more is left out here than can be listed", lost)
        self._skips += 1
        # A later process may have other limits.
        self.remember(stored, mark, lasting=False)
        self._stage(stored, skip, self.state.skipped.get(stored) == skip)

    def depart(self, stored: str, how: Departure) -> None:
        self.known.forget(stored)
        self._new_marks[stored] = None
        if how is Departure.SWEPT:
            return
        state = self.state
        absent = stored not in state.files and stored not in state.skipped
        if self._stage(stored, how, absent and (how is Departure.REMOVED or stored in state.deleted)):
            self.known.deleting.add(stored)

    def lacks_original(self, stored: str) -> bool:
        return stored not in self.state.originals and stored not in self._originals

    def put_original(self, stored: str, entry: Entry) -> None:
        self._originals[stored] = entry

    def setup_part(self, name: str) -> SetupPart | None:
        part = self._setup.get(name) or self.state.setup.get(name)
        return None if part == SetupPart() else part

    def put_setup(self, name: str, part: SetupPart) -> None:
        if self.state.setup.get(name, SetupPart()) == part:
            self._setup.pop(name, None)
        else:
            self._setup[name] = part

    def put_base(self, stored: str, base: Base) -> None:
        """It goes with the next checkpoint, and is no reason for one."""
        if self.state.bases.get(stored) == base:
            self._bases.pop(stored, None)
        else:
            self._bases[stored] = base

    def _stage(self, stored: str, change: Entry | Skip | Departure, unchanged: bool) -> bool:
        if unchanged:
            self.staged.pop(stored, None)
        else:
            self.staged[stored] = change
        return not unchanged

    def commit(
        self,
        layout: Layout,
        summary: Summary,
        lagging: Sequence[str] = (),
        *,
        close: bool = False,
        always: bool = False,
    ) -> bool:
        """Write a checkpoint if anything differs, or to close an open writer. True if one was written."""
        state = self.state
        described = layout == state.layout and summary == self.writer.summary
        differs = (
            always or self.has_staged or (state.point and (not described or (state.lagging and not lagging)))
        )
        if not (
            differs or (close and self.is_ours and state.point and (not state.point.closed or self._bases))
        ):
            self._write_ledger(None)
            return False
        changes = self._changes(layout, lagging)
        if state.point and state.main in changes.files and state.main in state.files:
            replaced = (*summary.replaced, state.point.sequence + 1)
            summary = replace(summary, replaced=replaced[-_MOST_REPLACED:])
        with self.sink.holding():
            checkpoint = self.writer.commit(changes, summary, close=close)
            self._thinned -= self.staged.keys()
            self.staged, self._originals, self._bases, self._skips = {}, {}, {}, 0
            self._setup = {}
            self.known.deleting.clear()
            self._size, self._count = state.size, len(state.files)
            if changes.removed or changes.deleted:
                self._conversation = _conversation(state.files.values())
            self._write_ledger(checkpoint)
        return True

    @property
    def is_ours(self) -> bool:
        """Whether this container wrote the last checkpoint."""
        header = self.state.header
        return header is not None and header.provenance.container[:ORIGIN] == self.origin

    def _changes(self, layout: Layout, lagging: Sequence[str]) -> Changes:
        files = self.state.files
        changes = Changes(
            layout if layout != self.state.layout else None,
            originals=self._originals,
            bases=self._bases,
            lagging=list(lagging),
            setup=self._setup,
        )
        for stored, change in self.staged.items():
            if isinstance(change, Entry):
                before = None if stored in self._thinned else files.get(stored)
                if before and (added := extension(before, change)):
                    changes.appended[stored] = added
                else:
                    changes.files[stored] = change
            elif isinstance(change, Skip):
                changes.skipped[stored] = change
                # A file that has outgrown a limit keeps its last version.
                if stored in files and not change.lost:
                    changes.removed.append(stored)
            else:
                (changes.deleted if change is Departure.DELETED else changes.removed).append(stored)
        return changes

    def _write_ledger(self, checkpoint: Checkpoint | None) -> None:
        if not self.state.point or not (checkpoint or self._new_marks or self._updates is None):
            return
        if self.sink.broken:
            return
        try:
            if self._updates is None or self._updates >= _LEDGER_UPDATES:
                marks = self.known.seen | dict.fromkeys(self.known.doubtful, UNVERIFIED)
                self._ledgers.save(self._session, Ledger(self.state, marks, self.started_ns))
                self._updates = 0
            else:
                point = self.state.point if checkpoint else None
                self._ledgers.append(
                    self._session, Update(self._new_marks, self.started_ns, point, checkpoint)
                )
                self._updates += 1
        except OSError as error:
            # A ledger only saves work, but one that lags would mislead.
            log().debug("cannot write a ledger", session=self._session, cause=str(error))
            self._ledgers.empty(self._session)
            self._updates = None
        self._new_marks = {}

    @property
    def compacting(self) -> bool:
        return self._snapshot is not None

    def compact(self, *, closing: bool = False, wait: float = 0) -> None:
        """Start a snapshot if one is due, or take up one that is done. Nothing may be staged or half read."""
        destination, state = self._destination, self.state
        if self._snapshot is None:
            ready = closing or self._clock.monotonic() >= self._snapshot_after
            if not (ready and compaction.due(state, closing=closing) and self.is_ours):
                return
            if destination.uploader.error_of(self._session):
                return
            objects, frozen = destination.archive.session(self._session).objects, state.copy()
            self._snapshot = destination.background(lambda: compaction.compact(objects, self.sink, frozen))
            closing = False
        try:
            self.writer.adopt(self._snapshot.result(wait))
        except TimeoutError:
            return
        except Error as error:
            log().debug(
                "cannot write a snapshot; trying again later", session=self._session, cause=str(error)
            )
            self._snapshot_after, closing = self._clock.monotonic() + _SNAPSHOT_RETRY, False
        self._snapshot = self._updates = None
        self._write_ledger(None)
        if closing:
            self.compact(closing=True, wait=wait)


def _conversation(entries: Iterable[Entry]) -> tuple[int, int]:
    sizes = [entry.size for entry in entries if entry.kind in CONVERSATION]
    return sum(sizes), len(sizes)
