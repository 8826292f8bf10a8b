"""What this host last captured of each session in each container, so that it can carry on offline.

A ledger is only a cache. One that is lost or damaged costs a comparison with the store, and no more.
"""

import contextlib
import errno
import math
import os
import shutil
import struct
import time
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import lru_cache
from itertools import islice, repeat
from pathlib import Path
from typing import BinaryIO

import msgspec
from msgspec import Struct, field
from msgspec.structs import replace

from agentstated.archive import names
from agentstated.archive.layout import Layout
from agentstated.archive.names import Point
from agentstated.archive.records import Checkpoint, Entry, Place
from agentstated.archive.state import State
from agentstated.errors import DamagedError
from agentstated.settings import DAY, Settings
from agentstated.state import directory

# A record's length and CRC.
_FRAME = struct.Struct("<II")
_OWN, _RESTORED = ".ledger", ".restored"
# An empty file that says: what this ledger builds on will never be in the store.
_DISOWNED = ".disowned"
_FOLLOWING, _FINISHED, _LISTING = "following", "finished", "listing"
_PART_FILES = 5_000
_UNUSED_FOR = 30 * DAY


class Ledger(Struct):
    """On disk it is one of these, then an `Update` for each checkpoint since."""

    state: State
    # By stored path, the fingerprint of each file met in this container. Any other value matches no file.
    stats: dict[str, object] = field(default_factory=dict)
    # When the container had last started.
    started_ns: int = 0
    # Where a restore put the session, if a restore wrote this.
    restored: Layout | None = None
    # How many updates followed on disk; None if the last was torn, so that no more may.
    updates: int | None = 0
    # On disk, this many `_Part`s follow with the files, so that no record is large.
    parts: int = 0


# By stored path: the entry, the places of its pieces, and its fingerprint or None.
_Part = dict[str, tuple[Entry, list[Place | None], object]]


class Update(Struct):
    # None removes a path.
    stats: dict[str, object]
    started_ns: int
    point: Point | None = None
    checkpoint: Checkpoint | None = None


class Ledgers:
    """Those of one container."""

    def __init__(self, root: Path, container: str) -> None:
        self.container = container
        self._folder = root / container

    @property
    def exist(self) -> bool:
        return self._folder.exists()

    @contextlib.contextmanager
    def claim(self, keep_waiting: Callable[[], bool] = lambda: False) -> Iterator[bool]:
        """Keeps other processes from capturing the container. False if one already is.

        `keep_waiting` is called between attempts. It pauses, and says whether to try again.
        """
        try:
            while (lock := self._lock()) is None and keep_waiting():
                pass
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            # A full disk must not stop capture. At worst, two captures make two branches.
            yield True
            return
        try:
            yield lock is not None
        finally:
            if lock is not None:
                os.close(lock)

    def _lock(self) -> int | None:
        while True:
            directory.make_private(self._folder)
            # Another process may remove the folder between any two of these calls.
            with contextlib.suppress(FileNotFoundError):
                lock = directory.lock(self._folder, os.O_RDONLY)
                if lock is None or os.fstat(lock).st_nlink:
                    return lock
                os.close(lock)

    def sessions(self) -> set[str]:
        files = (os.path.splitext(name) for name in directory.entries(self._folder))
        return {names.unescape_id(stem) for stem, suffix in files if suffix in (_OWN, _RESTORED, _DISOWNED)}

    def load(self, session: str) -> Ledger | None:
        """What was captured or restored last."""
        found = []
        for suffix in (_OWN, _RESTORED):
            with contextlib.suppress(OSError):
                found.append((self._path(session, suffix).stat().st_mtime_ns, suffix))
        if not found:
            return None
        try:
            with self._path(session, max(found)[1]).open("rb") as file:
                ledger = _read_ledger(file)
        except (OSError, ValueError, DamagedError):
            return None
        if self.disowned(session):
            ledger.state = State(layout=ledger.state.layout)
        return ledger

    def restored_ns(self, session: str) -> int:
        """When a restore last put the session into the container, if no capture has gone on from there."""
        try:
            return os.stat(self._path(session, _RESTORED)).st_mtime_ns
        except OSError:
            return 0

    def load_listing(self) -> dict[str, dict[str, int]]:
        """What the container's mounts held when they were first scanned. Empty if that has been lost."""
        try:
            with (self._folder / _LISTING).open("rb") as file:
                folders = msgspec.msgpack.decode(_read(file), type=dict[bytes, tuple[bytes, list[int]]])
        except (OSError, ValueError):
            return {}
        return {
            os.fsdecode(folder): dict(zip(os.fsdecode(names).split("/"), marks, strict=False))
            for folder, (names, marks) in folders.items()
        }

    def save_listing(self, listing: dict[str, dict[str, int]]) -> None:
        """Without it, the next process lists the mounts afresh, so a full disk is no error here."""
        # Names need not be UTF-8.
        folders = {
            os.fsencode(f): (os.fsencode("/".join(marks)), list(marks.values()))
            for f, marks in listing.items()
        }
        with contextlib.suppress(OSError):
            self._replace(self._folder / _LISTING, [folders])

    def _replace(self, path: Path, records: Iterable[object]) -> None:
        directory.make_private(self._folder)
        draft = path.with_name(f".{os.urandom(4).hex()}")
        try:
            _write(draft, os.O_CREAT | os.O_EXCL, records)
            draft.rename(path)
        finally:
            draft.unlink(missing_ok=True)

    def save(self, session: str, ledger: Ledger) -> None:
        self._replace(self._path(session, _RESTORED if ledger.restored else _OWN), _in_parts(ledger))
        self._path(session, _DISOWNED).unlink(missing_ok=True)
        if not ledger.restored:
            self._path(session, _RESTORED).unlink(missing_ok=True)

    def append(self, session: str, update: Update) -> None:
        _write(self._path(session, _OWN), os.O_APPEND, [update])

    def drop(self, session: str) -> None:
        for suffix in (_OWN, _RESTORED, _DISOWNED):
            with contextlib.suppress(OSError):
                self._path(session, suffix).unlink()

    def empty(self, session: str) -> None:
        """Keep only the fact that the session ran here, which takes no room on a full disk."""
        with contextlib.suppress(OSError):
            os.close(os.open(self._path(session, _OWN), os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600))

    def disown(self, session: str) -> None:
        """Until the next `save`, the ledger has no checkpoint, and the container counts as unread."""
        with contextlib.suppress(OSError):
            self._path(session, _DISOWNED).touch(0o600)

    def disowned(self, session: str | None = None) -> bool:
        """Whether this session's ledger is, or else any."""
        if session is None:
            return any(name.endswith(_DISOWNED) for name in directory.entries(self._folder))
        return self._path(session, _DISOWNED).exists()

    @property
    def following(self) -> int | None:
        """If the end of a container with sessions has yet to be read: when it had started."""
        return self._marked(_FINISHED if self._marked(_FINISHED) and self.disowned() else _FOLLOWING)

    @property
    def finished(self) -> int | None:
        """When the container had started, the last time that its end was read."""
        return None if self.disowned() else self._marked(_FINISHED)

    def mark(self, started_ns: int, *, finished: bool) -> None:
        with contextlib.suppress(OSError):
            directory.make_private(self._folder)
            (self._folder / (_FINISHED if finished else _FOLLOWING)).write_text(str(started_ns))
            (self._folder / (_FOLLOWING if finished else _FINISHED)).unlink(missing_ok=True)

    @property
    def stale(self) -> bool:
        """Nothing has been captured here for a long time."""
        try:
            return (
                time.time() - max(p.stat().st_mtime for p in (self._folder, *self._folder.iterdir()))
                > _UNUSED_FOR
            )
        except OSError:
            return False

    def remove(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

    def _marked(self, name: str) -> int | None:
        try:
            return int((self._folder / name).read_bytes())
        except OSError:
            return None
        except ValueError:
            # It is damaged, but still says that the container was followed.
            return -1

    def _path(self, session: str, suffix: str) -> Path:
        return _file_in(self._folder, session, suffix)


@lru_cache(1024)
def _file_in(folder: Path, session: str, suffix: str) -> Path:
    """Each checkpoint asks for these, and joining a `Path` takes longer than the system call on it."""
    return folder / (names.escape_id(session) + suffix)


def root(settings: Settings) -> Path:
    return directory.for_store(settings.state_dir, "ledgers", settings.store)


def every(settings: Settings) -> list[Ledgers]:
    folder = root(settings)
    return [Ledgers(folder, name) for name in directory.entries(folder) if not name.startswith(".")]


def note_restore(
    settings: Settings,
    container: str,
    session: str,
    state: State,
    layout: Layout,
    present: Collection[str] = (),
    marks: dict[str, object] | None = None,
) -> None:
    """Tell a later capture which checkpoint it continues, and which stored paths the container now has.

    `marks` are further paths, with their fingerprints. It is taken over.
    """
    stats = marks or {}
    stats.update(zip(present, repeat(0)))
    with contextlib.suppress(OSError):
        ledger = Ledger(state, stats, restored=layout)
        Ledgers(root(settings), container).save(session, ledger)


def forget(settings: Settings, sessions: Collection[str]) -> None:
    """Delete this host's ledgers of these sessions."""
    for ledgers in every(settings):
        for session in ledgers.sessions() & set(sessions):
            ledgers.drop(session)


def _write(path: Path, flags: int, records: Iterable[object]) -> None:
    with open(os.open(path, os.O_WRONLY | flags, 0o600), "wb") as file:
        for data in map(msgspec.msgpack.encode, records):
            file.writelines((_FRAME.pack(len(data), zlib.crc32(data)), data))


def _read(file: BinaryIO) -> bytes:
    """The next record. Raises `ValueError` if it is torn or damaged."""
    length, check = _FRAME.unpack(file.read(_FRAME.size).ljust(_FRAME.size, b"\xff"))
    if length > os.fstat(file.fileno()).st_size or zlib.crc32(record := file.read(length)) != check:
        raise ValueError("a record is torn")
    return record


def _in_parts(ledger: Ledger) -> Iterator[Ledger | _Part]:
    state, stats = ledger.state, ledger.stats
    rest = replace(state, files={}, places=state.places_of(state.other_entries()))
    others = {path: mark for path, mark in stats.items() if path not in state.files}
    yield replace(ledger, state=rest, stats=others, parts=math.ceil(len(state.files) / _PART_FILES))
    files = iter(state.files.items())
    while part := list(islice(files, _PART_FILES)):
        yield {path: (e, [state.places.get(key) for key, _ in e.pieces], stats.get(path)) for path, e in part}


def _read_ledger(file: BinaryIO) -> Ledger:
    ledger = msgspec.msgpack.decode(_read(file), type=Ledger)
    state, size = ledger.state, os.fstat(file.fileno()).st_size
    # Equal values share one object.
    one = lru_cache(None)(lambda value: value)
    for _ in range(ledger.parts):
        for path, (entry, places, mark) in msgspec.msgpack.decode(_read(file), type=_Part).items():
            state.files[path] = replace(entry, mode=one(entry.mode), origin=one(entry.origin))
            if mark is not None:
                ledger.stats[path] = mark
            for (key, _), place in zip(entry.pieces, places, strict=True):
                if place:
                    name, offset, length = one(place[:3])
                    state.places[key] = name, offset, length, place[3]
    updates = 0
    while file.tell() < size:
        try:
            record = _read(file)
        except ValueError:
            return replace(ledger, updates=None)
        _apply(ledger, msgspec.msgpack.decode(record, type=Update))
        updates += 1
    return replace(ledger, updates=updates)


def _apply(ledger: Ledger, update: Update) -> None:
    if update.point and update.checkpoint:
        ledger.state.apply(update.point, update.checkpoint)
    for path, stat in update.stats.items():
        if stat is not None:
            ledger.stats[path] = stat
        else:
            ledger.stats.pop(path, None)
    ledger.started_ns = update.started_ns
