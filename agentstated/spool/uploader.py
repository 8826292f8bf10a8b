"""Empties the spool into the store, and never gives up on an object."""

import threading
import time
from collections.abc import Callable, Collection

from agentstated.archive import hints
from agentstated.archive.cache import ByteCache
from agentstated.errors import StoreError, StoreUnavailableError
from agentstated.logs import log
from agentstated.spool.files import session_of
from agentstated.spool.queue import QueuedObject
from agentstated.spool.spool import Spool
from agentstated.stores.store import Store

_THREADS = 16
_SYNC_AFTER = 1.0
# Small checkpoints are remembered after their upload, so that a snapshot need not fetch them again.
_REMEMBERED = 24 << 20
_REMEMBERED_EACH = 1 << 20


class Uploader:
    def __init__(self, spool: Spool, store: Store) -> None:
        self._spool, self._store = spool, store
        self.objects_sent = self.bytes_sent = self.failures = 0
        # On the monotonic clock: the last success, and the last attempt that ended either way.
        self.progressed = self.attempted = time.monotonic()
        self._recent = ByteCache(_REMEMBERED)
        self._threads = self._idle = 0
        self._stopped = threading.Event()
        self._lock = threading.Lock()
        self._add_thread()
        threading.Thread(target=self._sync, name="spool-sync", daemon=True).start()

    @property
    def error(self) -> StoreError | None:
        """Why the last upload of some session failed. `error_of` is about one."""
        return self._spool.error()

    def error_of(self, session: str) -> StoreError | None:
        return self._spool.error([session])

    def recall(self, key: str) -> bytes | None:
        return self._recent.get(key)

    def forget(self, sessions: Collection[str]) -> None:
        self._recent.drop(lambda key: session_of(key) in sessions)

    def flush(
        self,
        deadline: float | None = None,
        patience: float | None = None,
        progress: Callable[[int, int], None] | None = None,
        sessions: Collection[str] | None = None,
    ) -> None:
        """Wait until the store has acknowledged all that the spool holds now, or raise why it has not.

        It gives up when the store refuses, at `deadline` on the monotonic clock, and once the store has
        failed for `patience` seconds. `progress` gets the bytes sent and the bytes left.
        """
        began = time.monotonic()

        def check(error: StoreError | None) -> None:
            now = time.monotonic()
            if progress:
                progress(self.bytes_sent, self._spool.size)
            tired = patience is not None and now - max(began, self.progressed) >= patience
            if error and (tired or not isinstance(error, StoreUnavailableError)):
                raise error
            if deadline is not None and now >= deadline:
                raise error or StoreUnavailableError(f"{self._store.url} did not take everything in time")

        self._spool.drain(sessions, check)

    def stop(self) -> None:
        """The upload threads end once the spool is closed."""
        self._stopped.set()

    def _add_thread(self) -> None:
        with self._lock:
            if not self._idle and self._threads < _THREADS:
                self._threads += 1
                self._idle += 1
                threading.Thread(target=self._work, name="upload", daemon=True).start()

    def _work(self) -> None:
        while item := self._spool.take():
            with self._lock:
                self._idle -= 1
            self._add_thread()
            self._send(item)
            with self._lock:
                self._idle += 1

    def _send(self, item: QueuedObject) -> None:
        try:
            if (data := self._spool.read(item)) is None:
                return
            twin = item.twin and item.twin()
            self._store.put_copy(hints.restamp(item.file.key, time.time()), data, twin)
        except Exception as cause:
            error = cause if isinstance(cause, StoreError) else StoreError(f"upload failed: {cause!r}")
            news = str(error) != str(self.error)
            with self._lock:
                self.attempted = time.monotonic()
                self.failures += 1
            self._spool.failed(item, error)
            if news:
                log().warning("the store takes no uploads; they wait in the spool", cause=str(error))
            return
        with self._lock:
            self.progressed = self.attempted = time.monotonic()
            self.objects_sent += 1
            self.bytes_sent += len(data)
        if 0 < len(data) <= _REMEMBERED_EACH:
            self._recent.add(item.file.key, data)
        self._spool.acknowledge(item)

    def _sync(self) -> None:
        while not self._stopped.wait(_SYNC_AFTER):
            self._spool.sync(_SYNC_AFTER)
