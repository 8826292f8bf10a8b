"""The durable queue in front of the store."""

import contextlib
import errno
import os
import shutil
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from blake3 import blake3

from agentstated.archive.names import Point
from agentstated.archive.sink import Draft, Sink
from agentstated.errors import SpoolError, StoreError
from agentstated.logs import log
from agentstated.settings import SpoolSettings
from agentstated.spool import files as spool_files
from agentstated.spool.files import Spooled, session_of
from agentstated.spool.queue import Backlog, QueuedObject
from agentstated.state import directory

# Bulk files stop at this part of the spool, which leaves the rest to transcripts and memory.
_BULK_SHARE = 0.75
# A container with over an eighth of the spool stops at this part of its limit, which leaves room for others.
_HOG_SHARE = 0.7
# These say nothing about the file that could not be read.
_PASSING = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)


class Recovery(Protocol):
    """Told of what happens to spooled objects behind their writer's back."""

    def lost(self, session: str, keys: Collection[str]) -> None:
        """These objects will never reach the store."""

    def found(self, session: str, spooled: Mapping[Point, Path]) -> None:
        """A process that has ended left these checkpoints, in this order."""


@dataclass(frozen=True)
class Waiting:
    """What the store has yet to acknowledge of one session."""

    objects: int
    size: int
    # When the oldest was spooled, on the wall clock.
    since: float


class Spool:
    """Safe to use from any thread."""

    def __init__(self, root: Path, settings: SpoolSettings, recovery: Recovery) -> None:
        self.root, self.settings, self._recovery = root, settings, recovery
        self.backlog = Backlog()
        guard = threading.RLock()
        # Both guard the backlog. One is notified when an upload ends, and the other when one can begin.
        self.changed, self.arrived = threading.Condition(guard), threading.Condition(guard)
        # By session, how often spooled objects turned out damaged. Its writer must then start afresh.
        self.losses: Counter[str] = Counter()
        self.drafted = 0
        self._ticket = 0
        self._free = (0.0, 0)
        self._lock: int | None = None
        self._claim_folder()

    def _claim_folder(self) -> None:
        directory.make_private(self.root)
        # Hidden until locked, or another process would take it for abandoned.
        hidden = Path(tempfile.mkdtemp(prefix=".", dir=self.root))
        if self._lock is not None:
            os.close(self._lock)
        self._lock = directory.lock(hidden, os.O_RDONLY)
        self.folder = hidden.rename(self.root / hidden.name[1:])

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self.folder.rmdir()
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None

    def adopt(self) -> None:
        """Take over what processes that have ended left behind."""
        with contextlib.ExitStack() as held:
            left: dict[str, list[tuple[Spooled, Path]]] = {}
            for folder in spool_files.folders(self.root):
                with contextlib.suppress(OSError):
                    if folder != self.folder and (lock := directory.lock(folder, os.O_RDONLY)) is not None:
                        held.callback(os.close, lock)
                        held.callback(_remove_if_emptied, folder)
                        for file in spool_files.contents(folder):
                            left.setdefault(session_of(file.key), []).append((file, folder / file.name))
            for session, files in left.items():
                self._adopt(session, sorted(files))

    def _adopt(self, session: str, files: list[tuple[Spooled, Path]]) -> None:
        sound: dict[Path, QueuedObject] = {}
        packs: list[str] = []
        sequences: dict[str, int] = {}
        for index, (file, path) in enumerate(files):
            data = _read_intact(file, path)
            item = QueuedObject(file, len(data or b""), "", min(file.ticket / 1e9, time.time()))
            point = item.point
            # A snapshot has the number of the checkpoint that it sums up, which need not be the last.
            after_hole = point and point.sequence > sequences.get(point.writer, point.sequence) + 1
            if data is None or after_hole:
                with self.changed:
                    self._lose(session, files[index:])
                break
            if item.is_pack:
                packs.append(file.key)
            elif point:
                item.needs, packs = packs, []
                if not point.snapshot:
                    sequences[point.writer] = point.sequence
            sound[path] = item
        points = {item.point: path for path, item in sound.items() if item.point and not item.point.snapshot}
        self._recovery.found(session, points)
        with self.changed:
            for path, item in sound.items():
                self._ticket = max(self._ticket, item.file.ticket)
                self._enqueue(path, item)

    @property
    def size(self) -> int:
        return self.backlog.size

    def holds(self, session: str) -> bool:
        """Whether the store has yet to acknowledge something that this process spooled of a session."""
        return session in self.backlog.queues

    def waiting(self) -> dict[str, Waiting]:
        with self.changed:
            queues = {session: list(queue) for session, queue in self.backlog.queues.items()}
        return {
            session: Waiting(len(items), sum(item.size for item in items), min(item.since for item in items))
            for session, items in queues.items()
        }

    def error(self, sessions: Collection[str] | None = None) -> StoreError | None:
        """Why the last upload of one of these sessions failed, or of any."""
        with self.changed:
            return self.backlog.error(sessions)

    def damaged(self) -> int:
        """How many objects lie set aside in `damaged/`, where they stay until someone deletes them."""
        return len(spool_files.contents(self.root / spool_files.DAMAGED))

    def has_room(self, container: str, *, urgent: bool) -> bool:
        limit = self.settings.max_size * (1 if urgent else _BULK_SHARE)
        if self.backlog.size_of(container) > self.settings.max_size / 8:
            limit *= _HOG_SHARE
        if self.backlog.size and self.backlog.size + self.drafted >= limit:
            return False
        return self._free_bytes() >= self.settings.min_free // (8 if urgent else 1)

    def _free_bytes(self) -> int:
        if time.monotonic() - self._free[0] > 0.01:
            with contextlib.suppress(FileNotFoundError):
                self._free = time.monotonic(), shutil.disk_usage(self.folder).free
        return self._free[1]

    def create(self) -> tuple[int, str]:
        """A new file for a draft."""
        with self.changed:
            if not self.folder.is_dir():
                self._claim_folder()
        return tempfile.mkstemp(prefix=".", dir=self.folder)

    def publish(
        self, path: str, key: str, checksum: str, size: int, container: str, needs: Collection[str]
    ) -> None:
        with self.changed:
            self._ticket = max(self._ticket + 1, time.time_ns())
            self._enqueue(
                path, QueuedObject(Spooled(self._ticket, checksum, key), size, container, time.time(), needs)
            )

    def _enqueue(self, path: str | Path, item: QueuedObject) -> None:
        os.rename(path, self.folder / item.file.name)
        self.backlog.add(item)
        self.arrived.notify()

    def read(self, item: QueuedObject) -> bytes | None:
        """The object, or None if it is damaged. It is then set aside, with all that depends on it."""
        if (data := _read_intact(item.file, self.folder / item.file.name)) is not None:
            return data
        with self.changed:
            lost = [
                other
                for other in self.backlog.queues.get(item.session, ())
                if other is item or (other.file.ticket > item.file.ticket and not other.sending)
            ]
            self._lose(item.session, sorted((other.file, self.folder / other.file.name) for other in lost))
            for other in lost:
                self.backlog.remove(other)
            self.changed.notify_all()
        return None

    def losses_of(self, session: str) -> int:
        """It waits for a loss that is being dealt with, so the files and ledgers agree with the count."""
        with self.changed:
            return self.losses[session]

    def _lose(self, session: str, files: list[tuple[Spooled, Path]]) -> None:
        """The first, which is the damaged one, is moved last: after a crash it still stops the others."""
        aside = self.root / spool_files.DAMAGED
        log().error(
            "a spooled object is damaged or missing: its session is captured again if its container exists",
            session=session,
            objects=len(files),
            moved_to=str(aside),
        )
        self.losses[session] += 1
        self._recovery.lost(session, {file.key for file, _ in files})
        for _, path in reversed(files):
            with contextlib.suppress(OSError):
                directory.make_private(aside)
                path.rename(aside / path.name)

    def acknowledge(self, item: QueuedObject) -> None:
        # If it stays, the next process sends it again, which does no harm.
        with contextlib.suppress(OSError):
            os.unlink(self.folder / item.file.name)
        with self.changed:
            self._free = (0.0, self._free[1])
            self.backlog.remove(item)
            self.changed.notify_all()

    def sync(self, age: float) -> None:
        """Make whatever has waited this long survive a power cut. Most objects are gone before."""
        with self.changed:
            items = [item for item in self.backlog if not item.synced and time.time() - item.since >= age]
        for path in [self.folder / item.file.name for item in items] + [self.folder] * bool(items):
            with contextlib.suppress(OSError):
                descriptor = os.open(path, os.O_RDONLY)
                try:
                    os.fsync(descriptor)
                finally:
                    os.close(descriptor)
        for item in items:
            item.synced = True


def _read_intact(file: Spooled, path: Path) -> bytes | None:
    try:
        data = path.read_bytes()
    except OSError as error:
        if error.errno in _PASSING:
            raise
        return None
    return data if file.intact(data) else None


def _remove_if_emptied(folder: Path) -> None:
    if not spool_files.contents(folder):
        shutil.rmtree(folder, ignore_errors=True)


class SpoolSink(Sink):
    """The way into the spool for one session in one container."""

    def __init__(self, spool: Spool, container: str, session: str) -> None:
        self.spool, self.container, self._session = spool, container, session
        # How many losses its writer has taken account of.
        self.losses = spool.losses[session]

    @property
    def broken(self) -> bool:
        """Something that was written here is lost, so nothing may be built on it."""
        return self.spool.losses[self._session] != self.losses

    def draft(self) -> Draft:
        return _SpoolDraft(self)

    @contextlib.contextmanager
    def holding(self) -> Iterator[None]:
        """Nothing of the session leaves meanwhile, so after a crash the spool has what a ledger lacks."""
        with self.spool.changed:
            self.spool.backlog.held.append(self._session)
        try:
            yield
        finally:
            with self.spool.changed:
                self.spool.backlog.held.remove(self._session)
                self.spool.arrived.notify()


class _SpoolDraft(Draft):
    def __init__(self, sink: SpoolSink) -> None:
        self._sink, self._spool = sink, sink.spool
        with self._writing():
            descriptor, self._path = self._spool.create()
        self._file = os.fdopen(descriptor, "wb")
        self._checksum = blake3()
        self._counted = 0

    def write(self, data: bytes) -> None:
        with self._writing():
            self._file.write(data)
        self._checksum.update(data)
        self.size += len(data)
        self._count(self.size)

    def finish(self, key: str, needs: Collection[str] = ()) -> None:
        with self._writing():
            self._file.close()
        checksum = self._checksum.hexdigest()[: spool_files.CHECKSUM]
        with self._writing(), self._spool.changed:
            if self._sink.broken:
                raise SpoolError("the spool has lost an earlier object of this session")
            self._spool.publish(self._path, key, checksum, self.size, self._sink.container, needs)
            self._count(0)

    def discard(self) -> None:
        self._count(0)
        with contextlib.suppress(OSError):
            os.unlink(self._path)
        with contextlib.suppress(OSError):
            self._file.close()

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        """Keeps a failure here apart from one to read the container."""
        try:
            yield
        except OSError as error:
            raise SpoolError(f"cannot write to the spool in {self._spool.root}: {error.strerror}") from None

    def _count(self, size: int) -> None:
        with self._spool.changed:
            self._spool.drafted += size - self._counted
        self._counted = size
