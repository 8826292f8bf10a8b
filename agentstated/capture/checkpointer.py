"""Turns one session's changed files into checkpoints, and keeps its ledger and its snapshots."""

import time
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from enum import Enum
from stat import S_ISREG

from msgspec.structs import replace

from agentstated.agents.registry import agent_named
from agentstated.archive import compaction
from agentstated.archive.layout import Layout
from agentstated.archive.records import (
    CONVERSATION,
    Changes,
    Checkpoint,
    Entry,
    Kind,
    Provenance,
    Skip,
    Summary,
)
from agentstated.archive.session import transcript_path
from agentstated.archive.writer import Writer
from agentstated.capture.scanner import Found, unreadable
from agentstated.errors import Error
from agentstated.fs.base import Filesystem, Stat
from agentstated.redact.known_secrets import KnownSecrets
from agentstated.saver.file_saver import FileSaver, Source, same_version
from agentstated.saver.samples import Samples
from agentstated.spool.destination import Destination
from agentstated.spool.sink import SpoolSink
from agentstated.state.ledger import UNKNOWN, Entries, Ledgers, Update
from agentstated.units import format_size

ORIGIN = 8
_MOST_SKIPS = 10_000
_MOST_REPLACED = 50
_LEDGER_UPDATES = 500
_SNAPSHOT_RETRY = 30.0


class Gone(Enum):
    REMOVED = "removed"
    # It may have come with the image, so a restore has to delete it.
    DELETED = "deleted"


class Checkpointer:
    """Of no further use once it has raised `SpoolError`."""

    def __init__(
        self,
        pipeline: Destination,
        ledgers: Ledgers,
        session: str,
        entries: Entries,
        provenance: Provenance,
        *,
        succeeds: bool,
    ) -> None:
        """With `succeeds`, the entries are this container's ledger as it is on disk."""
        self._pipeline, self._ledgers, self._session, self.entries = pipeline, ledgers, session, entries
        self.origin = provenance.container[:ORIGIN]
        self.sink = SpoolSink(pipeline.spool, ledgers.container, session)
        self.state, self.stats = entries.state, entries.stats
        self.writer = Writer(self.sink, pipeline.codec, session, self.state, provenance, succeeds=succeeds)
        # None while the ledger on disk is not this one's.
        self._updates = entries.updates if succeeds else None
        # Files whose bytes `prune` has removed are stored again, though they have not changed.
        self._thinned = {path for path, entry in self.state.files.items() if self.state.thinned(entry)}
        self.staged: dict[str, Entry | Skip | Gone] = {}
        self._new_stats: dict[str, Stat | None] = {}
        self.samples = Samples(entries.samples)
        self._size, self._count, self._skips = self.state.size, len(self.state.files), 0
        self._conversation = _conversation(self.state.files.values())
        # Logs whose earlier bytes were believed, not read: since when.
        self.tailed: dict[str, float] = {}
        # Paths that may have changed again while, or just after, they were read.
        self.unsure: set[str] = set()
        self._snapshot: Future[compaction.Compacted] | None = None
        self._snapshot_after = 0.0

    def grown(self, stored: str, stat: Stat) -> bool:
        seen = self.stats.get(stored)
        if not (seen and seen.mode and seen.inode == stat.inode):
            return False
        return seen.size <= stat.size and (seen.size < stat.size or not seen.ctime_ns)

    def take(self, fs: Filesystem, secrets: KnownSecrets, stored: str, found: Found) -> Iterator[None]:
        """Stage a path's present version. It pauses before each piece of a large file."""
        path, kind, stat = found
        previous, opened = self.state.files.get(stored), time.time_ns()
        if reason := self._over_limit(previous, kind, stat.size if S_ISREG(stat.mode) else 0):
            self.skip(stored, Skip(reason, lost=True), stat)
            return
        saver = FileSaver(self.writer.packer, secrets, agent_named(""), self.origin, self.samples)
        try:
            saved = yield from saver.save(
                fs, Source(path, stored, kind, stat), previous, grown=self.grown(stored, stat)
            )
        except FileNotFoundError:
            self.unsure.add(path)
            return
        except OSError as error:
            self.skip(stored, unreadable(error))
            return
        if isinstance(saved, Skip):
            self.skip(stored, saved, stat)
            return
        if saved.tailed:
            self.tailed.setdefault(stored, time.monotonic())
        else:
            self.tailed.pop(stored, None)
        stat = saved.stat
        racy = S_ISREG(stat.mode) and abs(opened - stat.ctime_ns) < fs.tick_ns
        if racy or stat.size > 1 << 20:
            self.unsure.add(path)
        self._stage(stored, saved.entry, stat._replace(ctime_ns=0) if racy else stat)

    def _over_limit(self, previous: Entry | None, kind: Kind, size: int) -> str | None:
        limits = self._pipeline.settings.capture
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

    def skip(self, stored: str, skip: Skip, stat: Stat = UNKNOWN) -> None:
        if stored not in self.state.skipped and len(self.state.skipped) + self._skips >= _MOST_SKIPS:
            stored, stat = stored.partition("/")[0], UNKNOWN
            earlier = self.staged.get(stored) or self.state.skipped.get(stored)
            skip = Skip(
                "more is left out here than can be listed",
                skip.lost or (isinstance(earlier, Skip) and earlier.lost),
            )
        self._skips += 1
        self._stage(stored, skip, stat)

    def remove(self, stored: str, how: Gone) -> None:
        self._stage(stored, how, None)

    def forget(self, stored: str) -> None:
        """The path is no longer in the container, through no wish of the agent's. It stays in the session."""
        self._remember(stored, None)

    def _remember(self, stored: str, stat: Stat | None) -> None:
        if stat:
            self.stats[stored] = stat
        else:
            self.stats.pop(stored, None)
            self.tailed.pop(stored, None)
        # After a restart, what was over a limit or was only believed gets another look.
        self._new_stats[stored] = UNKNOWN if stored in self.tailed else stat

    def _stage(self, stored: str, change: Entry | Skip | Gone, stat: Stat | None) -> None:
        self._remember(stored, stat)
        state, before = self.state, self.state.files.get(stored)
        if isinstance(change, Entry):
            unchanged = before is not None and same_version(before, change)
            unchanged = unchanged and stored not in state.skipped and stored not in self._thinned
            growth, more = change.size - (before.size if before else 0), before is None
            self._size, self._count = self._size + growth, self._count + more
            if change.kind in CONVERSATION:
                self._conversation = (self._conversation[0] + growth, self._conversation[1] + more)
        elif isinstance(change, Skip):
            unchanged = state.skipped.get(stored) == change
            self._new_stats[stored] = UNKNOWN
        else:
            unchanged = before is None and stored not in state.skipped
            unchanged = unchanged and (change is Gone.REMOVED or stored in state.deleted)
        if unchanged:
            self.staged.pop(stored, None)
        else:
            self.staged[stored] = change

    def commit(self, layout: Layout, summary: Summary, *, close: bool = False) -> bool:
        """Write a checkpoint if anything differs, or to close an open run. True if one was written."""
        state, changes = self.state, self._changes(layout)
        open_here = (
            state.header
            and not (state.point and state.point.closed)
            and state.header.provenance.container[:ORIGIN] == self.origin
        )
        differs = self.staged or (state.point and (changes.layout or summary != self.writer.summary))
        if not (differs or (close and open_here)):
            self._write_ledger(None)
            return False
        main = transcript_path(self._session)
        if state.point and main in changes.files and main in state.files:
            summary = replace(
                summary, replaced=(*summary.replaced, state.point.sequence + 1)[-_MOST_REPLACED:]
            )
        with self.sink.holding():
            checkpoint = self.writer.commit(changes, summary, close=close)
            self._thinned -= self.staged.keys()
            self.staged, self._skips = {}, 0
            self._size, self._count = state.size, len(state.files)
            if changes.removed or changes.deleted:
                self._conversation = _conversation(state.files.values())
            self._write_ledger(checkpoint)
        return True

    def _changes(self, layout: Layout) -> Changes:
        changes, files = Changes(layout if layout != self.state.layout else None), self.state.files
        for stored, change in self.staged.items():
            if isinstance(change, Entry):
                before = None if stored in self._thinned else files.get(stored)
                kept = len(before.pieces) if before and before.type == change.type == "file" else -1
                if before and kept >= 0 and change.pieces[:kept] == before.pieces:
                    changes.appended[stored] = replace(change, pieces=change.pieces[kept:])
                else:
                    changes.files[stored] = change
            elif isinstance(change, Skip):
                changes.skipped[stored] = change
                # A file that has outgrown a limit keeps its last version.
                if stored in files and not change.lost:
                    changes.removed.append(stored)
            else:
                (changes.deleted if change is Gone.DELETED else changes.removed).append(stored)
        return changes

    def _write_ledger(self, checkpoint: Checkpoint | None) -> None:
        if not self.state.point or not (checkpoint or self._new_stats or self._updates is None):
            return
        if self.sink.broken:
            return
        entries = self.entries
        try:
            if self._updates is None or self._updates >= _LEDGER_UPDATES:
                doubtful = dict.fromkeys(
                    (self.tailed.keys() | self.state.skipped.keys()) & self.stats.keys(), UNKNOWN
                )
                self._ledgers.save(
                    self._session,
                    Entries(self.state, self.stats | doubtful, entries.samples, entries.started_ns),
                )
                self._updates = 0
            else:
                point = self.state.point if checkpoint else None
                update = Update(
                    self._new_stats, self.samples.take_new(), entries.started_ns, point, checkpoint
                )
                self._ledgers.append(self._session, update)
                self._updates += 1
        except OSError:
            self._ledgers.empty(self._session)
            self._updates = None
        self._new_stats = {}

    @property
    def compacting(self) -> bool:
        return self._snapshot is not None

    def compact(self, *, closing: bool = False, wait: float = 0) -> None:
        """Start a snapshot if one is due, or take up one that is done. Nothing may be staged or half read."""
        pipeline, state = self._pipeline, self.state
        if self._snapshot is None:
            ours = state.header and state.header.provenance.container[:ORIGIN] == self.origin
            ready = closing or time.monotonic() >= self._snapshot_after
            if not (ours and ready and compaction.due(state, closing=closing)) or pipeline.uploader.error:
                return
            objects, frozen = pipeline.archive.session(self._session).objects, state.copy()
            self._snapshot = pipeline.background(lambda: compaction.compact(objects, self.sink, frozen))
            closing = False
        try:
            self.writer.adopt(self._snapshot.result(wait))
        except TimeoutError:
            return
        except Error:
            self._snapshot_after, closing = time.monotonic() + _SNAPSHOT_RETRY, False
        self._snapshot = self._updates = None
        self._write_ledger(None)
        if closing:
            self.compact(closing=True, wait=wait)

    def discard(self) -> None:
        self.writer.packer.discard()


def _conversation(entries: Iterable[Entry]) -> tuple[int, int]:
    sizes = [entry.size for entry in entries if entry.kind in CONVERSATION]
    return sum(sizes), len(sizes)
