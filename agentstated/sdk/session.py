"""A session that is open for writing under one project key. One thread uses it at a time."""

import time
from contextlib import suppress

from agentstated.archive import compaction
from agentstated.archive.records import digest
from agentstated.archive.sink import DeferredSink, StoreSink
from agentstated.errors import Error, StoreUnavailableError
from agentstated.sdk import entries
from agentstated.sdk.context import StoreContext
from agentstated.sdk.entries import Item
from agentstated.sdk.keys import Key
from agentstated.sdk.reader import SessionReader
from agentstated.sdk.writer import EntryWriter
from agentstated.settings import MIB

# After this many quiet seconds, another process may have continued or removed the session.
RECHECK_AFTER = 5.0
MAX_WAITING = 16 * MIB


class OpenSession:
    def __init__(self, context: StoreContext, key: Key) -> None:
        self._context, self._key = context, key.main
        self._sink = DeferredSink(context.archive.store)
        self._entries: EntryWriter | None = None
        self._checked = 0.0
        # A load has shown a head that is not ours.
        self._behind = False
        # By path, the digest of its last batch, if the caller was told that it failed.
        self._failed: dict[str, str] = {}

    def append(self, key: Key, items: list[Item]) -> None:
        batch = digest(entries.encode(items))
        if self._failed.get(key.path) != batch:
            if self._sink.size > MAX_WAITING:
                self._sink.flush()
            current = self._current()
            current.add(key, items)
            if current.changed:
                current.commit()
            self._failed[key.path] = batch
        self._flush()
        del self._failed[key.path]

    def remove(self, key: Key) -> None:
        current = self._current()
        current.remove(key)
        if current.changed:
            current.commit()
        self._failed.pop(key.path, None)
        self._flush()

    def reader(self) -> SessionReader:
        """Whoever resumes from it will append to what it shows, so the next append goes on from there."""
        self._sink.flush()
        reader = self._context.reader(self._key)
        point = self._entries.writer.state.point if self._entries else None
        self._behind = not (point and reader.heads and reader.heads[0].head.id == point.id)
        return reader

    def close(self) -> None:
        self._sink.flush()
        if self._entries is None or not self._entries.writer.started:
            return
        reader = self._context.reader(self._key)
        if self._end_run(reader) and reader.captured:
            # The newest head is the one restored, so it must hold the container's files too.
            self._entries = self._open(reader)
            self._entries.commit(close=True)
            self._flush(closing=True)

    def _end_run(self, reader: SessionReader) -> bool:
        """If another writer has gone on from here, a closing checkpoint would only fork the branch."""
        if self._entries is None or not self._entries.writer.started or not self._is_head(reader):
            return False
        self._entries.commit(close=True)
        self._flush(closing=True)
        return True

    def _current(self) -> EntryWriter:
        if self._entries is None or self._behind:
            self._sink.flush()
            successor = self._open(reader := self._context.reader(self._key))
            self._end_run(reader)
            self._entries, self._behind = successor, False
        elif not self._sink.size and time.time() - self._checked > RECHECK_AFTER:
            # In an outage the batch is better kept in memory than refused.
            with suppress(StoreUnavailableError):
                if not self._is_head(reader := self._context.reader(self._key)):
                    self._entries = self._open(reader)
        return self._entries

    def _open(self, reader: SessionReader) -> EntryWriter:
        return EntryWriter(self._context, reader, self._key, self._sink)

    def _is_head(self, reader: SessionReader) -> bool:
        """Whether our last checkpoint still ends a branch."""
        state = self._entries.writer.state if self._entries else None
        if state is None or state.point is None or reader.own is None:
            return False
        heads = {branch.head.id for branch in reader.session.branches if branch.lane == reader.own.lane}
        return state.point.id in heads and reader.session.continues(state)

    def _flush(self, *, closing: bool = False) -> None:
        self._sink.flush()
        self._checked = time.time()
        writer = self._entries.writer if self._entries else None
        if writer and (closing or writer.started) and compaction.due(writer.state, closing=closing):
            archive = self._context.archive
            # A snapshot is only a short cut: the entries are stored, and the next append tries again.
            with suppress(Error):
                objects = archive.session(self._key.session).objects
                writer.adopt(compaction.compact(objects, StoreSink(archive.store), writer.state.copy()))
