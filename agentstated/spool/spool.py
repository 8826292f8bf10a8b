"""The durable queue in front of the store.

Objects wait in files. While the disk is full they wait in memory instead, so that a store that is up still
gets them. A session's files are always the oldest of its objects, so a crash leaves no hole among them.
"""

import contextlib
import errno
import math
import os
import shutil
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Protocol

from agentstated.archive.names import Point
from agentstated.errors import SpoolError, StoreError
from agentstated.logs import log
from agentstated.settings import MIB, SpoolSettings
from agentstated.spool import files as spool_files
from agentstated.spool.files import Spooled, session_of
from agentstated.spool.queue import Backlog, QueuedObject
from agentstated.state import directory
from agentstated.stores.clock import StoreClock

DISK_FULL = (errno.ENOSPC, errno.EDQUOT)
# With no room on the disk, the spool still takes this much of what is urgent.
RESERVE = 32 * MIB
# Bulk files stop at this part of the spool, which leaves the rest to transcripts and memory.
_BULK_SHARE = 0.75
# A container with over an eighth of the spool stops at this part of its limit, which leaves room for others.
_HOG_SHARE = 0.7
# These say nothing about the file that could not be read.
_PASSING = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)
_TICK = 0.1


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

    def __init__(
        self,
        root: Path,
        settings: SpoolSettings,
        recovery: Recovery,
        clock: StoreClock,
        *,
        shares_disk: bool = False,
    ) -> None:
        """With `shares_disk`, it leaves other tenants' spools as much of the disk as it takes."""
        self._shares_disk = shares_disk
        self.root, self.settings, self._recovery, self.clock = root, settings, recovery, clock
        self._backlog = Backlog()
        guard = threading.RLock()
        # Both guard the backlog. One is notified when an upload ends, and the other when one can begin.
        self._changed, self._ready = threading.Condition(guard), threading.Condition(guard)
        # After each, the session's writer must start afresh.
        self._losses: Counter[str] = Counter()
        # Why what waits would not survive a crash or a power cut.
        self.trouble: str | None = None
        self._syncing = threading.Lock()
        self._drafted = self._ticket = 0
        self._free = (0.0, 0)
        self._lock: int | None = None
        self._closed = False
        # It is made again if someone deletes it, or once the disk has room.
        self.folder = root / ".unmade"
        try:
            self._claim_folder()
        except OSError as error:
            if error.errno not in DISK_FULL:
                raise

    def close(self) -> None:
        """Leave whatever waits to the next process."""
        with self._changed:
            self._closed = True
            self._ready.notify_all()
        self.sync(0)
        with self._changed:
            for session, queue in self._backlog.queues.items():
                if keys := {item.file.key for item in queue if item.data is not None}:
                    log().error("objects are lost: neither the disk nor the store took them", session=session)
                    self._recovery.lost(session, keys)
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
                # Another process may have adopted and removed it. Another user's is not ours to take.
                with contextlib.suppress(FileNotFoundError, PermissionError):
                    if folder != self.folder and (lock := directory.lock(folder, os.O_RDONLY)) is not None:
                        held.callback(os.close, lock)
                        held.callback(_remove_if_emptied, folder)
                        for file in spool_files.contents(folder):
                            left.setdefault(session_of(file.key), []).append((file, folder / file.name))
            for session, files in left.items():
                try:
                    self._adopt(session, sorted(files))
                except OSError as error:
                    if error.errno not in DISK_FULL:
                        raise
                    self.note_trouble(error)

    @property
    def size(self) -> int:
        return self._backlog.size

    def holds(self, session: str) -> bool:
        """Whether the store has yet to acknowledge something that this process spooled of a session."""
        return session in self._backlog.queues

    def waiting(self) -> dict[str, Waiting]:
        with self._changed:
            queues = {session: list(queue) for session, queue in self._backlog.queues.items()}
        return {
            session: Waiting(len(items), sum(item.size for item in items), min(item.since for item in items))
            for session, items in queues.items()
        }

    def in_memory(self) -> dict[Spooled, bytes]:
        """The objects that no file holds."""
        with self._changed:
            return {item.file: item.data for item in self._backlog.in_memory if item.data is not None}

    def error(self, sessions: Collection[str] | None = None) -> StoreError | None:
        """Why the last upload of one of these sessions failed, or of any."""
        with self._changed:
            return self._backlog.error(sessions)

    def damaged(self) -> int:
        """How many objects lie set aside in `damaged/`, where they stay until someone deletes them."""
        return len(spool_files.contents(self.root / spool_files.DAMAGED))

    def losses_of(self, session: str) -> int:
        """It waits for a loss that is being dealt with, so the files and ledgers agree with the count."""
        with self._changed:
            return self._losses[session]

    @property
    def losses(self) -> Counter[str]:
        """By session, how often spooled objects turned out damaged."""
        with self._changed:
            return self._losses.copy()

    def has_room(self, container: str, *, urgent: bool) -> bool:
        left_to_others = self._backlog.size if self._shares_disk else 0
        short = self._free_bytes() - left_to_others < self.settings.min_free // (8 if urgent else 1)
        if short and not urgent:
            # One object at a time, for as long as the store takes each.
            return not self._backlog.size and self._drafted < RESERVE / 2
        size = RESERVE if short or self._backlog.in_memory else self.settings.max_size
        limit = size if urgent else size * _BULK_SHARE
        if self._backlog.size_of(container) > size / 8:
            limit *= _HOG_SHARE
        return not self._backlog.size or self._backlog.size + self._drafted < limit

    # For `SpoolSink`.

    def create(self) -> tuple[int, str]:
        """A new file for a draft."""
        return tempfile.mkstemp(prefix=".", dir=self._own_folder())

    def count_drafted(self, change: int) -> None:
        with self._changed:
            self._drafted += change

    def note_trouble(self, error: OSError) -> None:
        before, self.trouble = self.trouble, f"cannot write to the spool in {self.root}: {error.strerror}"
        if before != self.trouble:
            log().error("what waits for the store would not survive a crash", cause=self.trouble)

    def publish(self, item: QueuedObject, path: str | None, losses: int) -> None:
        """Queue a finished draft, which is the file at `path` or else `item.data`.

        `losses` is how many of its session's losses the writer has taken account of.
        """
        with self._changed:
            if self._losses[item.session] != losses:
                raise SpoolError("the spool has lost an earlier object of this session")
            self._ticket = max(self._ticket + 1, time.time_ns())
            item.file = item.file._replace(ticket=self._ticket)
            if path and not any(other.session == item.session for other in self._backlog.in_memory):
                try:
                    self._enqueue(item, Path(path))
                    return
                except OSError as error:
                    if error.errno not in DISK_FULL:
                        raise
                    self.note_trouble(error)
            if path:
                item.data = Path(path).read_bytes()
                os.unlink(path)
            self._enqueue(item, None)

    @contextlib.contextmanager
    def holding(self, session: str) -> Iterator[None]:
        """Nothing of the session leaves meanwhile."""
        with self._changed:
            self._backlog.held.append(session)
        try:
            yield
        finally:
            with self._changed:
                self._backlog.held.remove(session)
                self._ready.notify()

    # For `Uploader`.

    def take(self) -> QueuedObject | None:
        """Wait for an object that may be sent now. None once the spool is closed."""
        with self._changed:
            while not self._closed:
                if item := self._backlog.take(time.monotonic()):
                    self._ready.notify()
                    return item
                self._ready.wait(_TICK if self._backlog.error() else None)
        return None

    def read(self, item: QueuedObject) -> bytes | None:
        """The object, or None if it is damaged. It is then set aside, with all that depends on it."""
        if (data := item.data) is not None or (data := _read_intact(item.file, self._path(item))) is not None:
            return data
        with self._changed:
            if item.gone:
                return None
            lost = [
                other
                for other in self._backlog.queues.get(item.session, ())
                if other is item or (other.file.ticket > item.file.ticket and not other.sending)
            ]
            self._lose(item.session, sorted((other.file, self._path(other)) for other in lost))
            for other in lost:
                self._backlog.remove(other)
            self._changed.notify_all()
        return None

    def failed(self, item: QueuedObject, error: StoreError) -> None:
        with self._changed:
            self._backlog.failed(item, error, time.monotonic())
            self._changed.notify_all()

    def acknowledge(self, item: QueuedObject) -> None:
        with self._changed:
            # If it stays, the next process sends it again, which does no harm.
            with contextlib.suppress(OSError):
                os.unlink(self._path(item))
            self._free = (0.0, self._free[1])
            self._backlog.remove(item)
            self._changed.notify_all()

    def drain(self, sessions: Collection[str] | None, check: Callable[[StoreError | None], None]) -> None:
        """Wait until what waits now is stored. `check` gets its upload error often, and raises to give up."""
        with self._changed:
            items = [item for item in self._backlog if sessions is None or item.session in sessions]
            losses = {item.session: self._losses[item.session] for item in items}
            while items := [item for item in items if not item.gone]:
                check(self._backlog.error({item.session for item in items}))
                self._changed.wait(_TICK)
            if any(self._losses[session] != count for session, count in losses.items()):
                raise SpoolError(f"objects in {self.root} were damaged before they were stored: try again")

    def sync(self, age: float) -> None:
        """Make whatever has waited this long survive a power cut. Most objects are gone before."""
        with self._syncing:
            with self._changed:
                due = math.inf if not age else time.time() - age
                items = [item for item in self._backlog if not item.synced and item.since <= due]
            items.sort(key=lambda item: item.file.ticket)
            # Those on the disk go first, since they need no more room.
            on_disk = [item for item in items if item.data is None]
            try:
                for batch in filter(None, (on_disk, [item for item in items if item.data is not None])):
                    for item in batch:
                        self._sync(item)
                    with contextlib.suppress(FileNotFoundError):
                        _fsync(self.folder)
                    for item in batch:
                        item.synced = True
            except OSError as error:
                self.note_trouble(error)
                return
            if self.trouble and not self._backlog.in_memory and self._free_bytes() >= MIB:
                self.trouble = None

    def _sync(self, item: QueuedObject) -> None:
        if item.data is None and not item.suspect:
            item.suspect = True
            # If it is missing it has been stored, or its upload will report it.
            with contextlib.suppress(FileNotFoundError):
                _fsync(self._path(item))
        elif (data := self.read(item)) is not None:
            # After a failed fsync, Linux calls the pages clean and a second one succeeds: write them anew.
            descriptor, path = self.create()
            try:
                with open(descriptor, "wb") as file:
                    file.write(data)
                _fsync(Path(path))
                with self._changed:
                    if not item.gone:
                        os.rename(path, self._path(item))
                        item.data = None
                        self._backlog.in_memory.discard(item)
            finally:
                Path(path).unlink(missing_ok=True)
        item.suspect = False

    def _claim_folder(self) -> None:
        directory.make_private(self.root)
        # Hidden until locked, or another process would take it for abandoned.
        hidden = Path(tempfile.mkdtemp(prefix=".", dir=self.root))
        if self._lock is not None:
            os.close(self._lock)
        self._lock = directory.lock(hidden, os.O_RDONLY)
        self.folder = hidden.rename(self.root / hidden.name[1:])

    def _own_folder(self) -> Path:
        with self._changed:
            if not self.folder.is_dir():
                self._claim_folder()
            return self.folder

    def _path(self, item: QueuedObject) -> Path:
        return self.folder / item.file.name

    def _free_bytes(self) -> int:
        if time.monotonic() - self._free[0] > 0.01:
            nearest = next(path for path in chain([self.folder], self.folder.parents) if path.exists())
            with contextlib.suppress(FileNotFoundError):
                self._free = time.monotonic(), shutil.disk_usage(nearest).free
        return self._free[1]

    def _enqueue(self, item: QueuedObject, path: Path | None) -> None:
        if path:
            os.rename(path, self._path(item))
        self._backlog.add(item)
        self._ready.notify()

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
                with self._changed:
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
        self._own_folder()
        with self._changed:
            for path, item in sound.items():
                self._ticket = max(self._ticket, item.file.ticket)
                self._enqueue(item, path)

    def _lose(self, session: str, files: list[tuple[Spooled, Path]]) -> None:
        """The first, which is the damaged one, is moved last: after a crash it still stops the others."""
        aside = self.root / spool_files.DAMAGED
        log().error(
            "a spooled object is damaged or missing: its session is captured again if its container exists",
            session=session,
            objects=len(files),
            moved_to=str(aside),
        )
        self._losses[session] += 1
        self._recovery.lost(session, {file.key for file, _ in files})
        for _, path in reversed(files):
            with contextlib.suppress(OSError):
                directory.make_private(aside)
                path.rename(aside / path.name)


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


def _fsync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
