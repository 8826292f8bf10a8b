"""A session that is open for writing under one project key. One thread uses it at a time."""

import os
import threading
import time
from contextlib import suppress

from agentstated import config
from agentstated.archive import compaction
from agentstated.archive.archive import Archive
from agentstated.archive.records import digest
from agentstated.archive.sink import DeferredSink, StoreSink
from agentstated.errors import Error, StoreUnavailableError
from agentstated.redact.known_secrets import KnownSecrets
from agentstated.redact.masker import Masker
from agentstated.sdk import entries
from agentstated.sdk.entries import Item
from agentstated.sdk.keys import Key
from agentstated.sdk.reader import SessionReader
from agentstated.sdk.writer import EntryWriter
from agentstated.settings import MIB, Settings

# After this many quiet seconds, another process may have continued or removed the session.
RECHECK_AFTER = 5.0
MAX_WAITING = 16 * MIB


class ProjectContext:
    """What the sessions of one `SessionStore` share."""

    def __init__(self, settings: Settings, workspace: str | None) -> None:
        self.settings, self.workspace = settings, workspace
        self.archive = Archive.from_settings(settings)
        self.host = config.host_id(settings)
        self._vault, self._lock = KnownSecrets(settings.capture.mask_env), threading.Lock()

    def view(self, key: Key) -> SessionReader:
        return SessionReader(self.archive.session(key.session), key.project, self.workspace)

    def masker(self) -> Masker:
        with self._lock:
            self._vault.learn_environment(os.environ.copy())
            return self._vault.masker


class OpenSession:
    def __init__(self, scope: ProjectContext, key: Key) -> None:
        self._scope, self._key = scope, key.main
        self._outbox = DeferredSink(scope.archive.store)
        self._scribe: EntryWriter | None = None
        self._checked = 0.0
        # A load has shown a head that is not ours.
        self._behind = False
        # By path, the digest of its last batch, if the caller was told that it failed.
        self._failed: dict[str, str] = {}

    def append(self, key: Key, items: list[Item]) -> None:
        batch = digest(entries.encode(items))
        if self._failed.get(key.path) != batch:
            if self._outbox.size > MAX_WAITING:
                self._outbox.flush()
            scribe, masker = self._current(), self._scope.masker()
            scribe.add(key, items, masker)
            if scribe.changed:
                scribe.commit(masker)
            self._failed[key.path] = batch
        self._flush()
        del self._failed[key.path]

    def remove(self, key: Key) -> None:
        scribe = self._current()
        scribe.remove(key)
        if scribe.changed:
            scribe.commit(self._scope.masker())
        self._failed.pop(key.path, None)
        self._flush()

    def view(self) -> SessionReader:
        """Whoever resumes from it will append to what it shows, so the writer follows suit."""
        self._outbox.flush()
        view = self._scope.view(self._key)
        point = self._scribe.writer.state.point if self._scribe else None
        self._behind = not (point and view.heads and view.heads[0].head.id == point.id)
        return view

    def close(self) -> None:
        self._outbox.flush()
        if self._scribe is None or not self._scribe.writer.started:
            return
        view = self._scope.view(self._key)
        if self._end_run(view) and view.captured:
            # The newest head is the one restored, so it must hold the container's files too.
            self._scribe = self._open(view)
            self._scribe.commit(self._scope.masker(), close=True)
            self._flush(closing=True)

    def _end_run(self, view: SessionReader) -> bool:
        """If another writer has gone on from here, a closing checkpoint would hide its work behind ours."""
        if self._scribe is None or not self._scribe.writer.started or not self._leads(view):
            return False
        self._scribe.commit(self._scope.masker(), close=True)
        self._flush(closing=True)
        return True

    def _current(self) -> EntryWriter:
        if self._scribe is None or self._behind:
            self._outbox.flush()
            scribe = self._open(view := self._scope.view(self._key))
            self._end_run(view)
            self._scribe, self._behind = scribe, False
        elif not self._outbox.size and time.time() - self._checked > RECHECK_AFTER:
            # In an outage the batch is better kept in the outbox than refused.
            with suppress(StoreUnavailableError):
                if not self._leads(view := self._scope.view(self._key)):
                    self._scribe = self._open(view)
        return self._scribe

    def _open(self, view: SessionReader) -> EntryWriter:
        scope = self._scope
        return EntryWriter(view, self._key, self._outbox, scope.host, scope.workspace, scope.masker())

    def _leads(self, view: SessionReader) -> bool:
        """Whether our last checkpoint still ends a branch."""
        if self._scribe is None or (point := self._scribe.writer.state.point) is None or view.own is None:
            return False
        heads = {branch.head.id for branch in view.session.branches if branch.lane == view.own.lane}
        return point.id in heads and view.session.continues(self._scribe.writer.state)

    def _flush(self, *, closing: bool = False) -> None:
        self._outbox.flush()
        self._checked = time.time()
        writer = self._scribe.writer if self._scribe else None
        if writer and (closing or writer.started) and compaction.due(writer.state, closing=closing):
            archive = self._scope.archive
            # A snapshot is only a short cut: the entries are stored, and the next append tries again.
            with suppress(Error):
                objects = archive.session(self._key.session).objects
                writer.adopt(compaction.compact(objects, StoreSink(archive.store), writer.state.copy()))
