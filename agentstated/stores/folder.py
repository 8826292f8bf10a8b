"""A store in a local folder: one private file for each object."""

import errno
import os
import shutil
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from stat import S_ISREG

from agentstated.errors import MissingObjectError, StoreError, StoreUnavailableError
from agentstated.stores.store import Listed, Store
from agentstated.units import format_size

# Objects are written here and then renamed, so a listing never meets half of one.
PARTIAL = ".partial"
ABANDONED_AFTER = 86400
# Small objects may use half of the floor: `prune` has to write a tombstone before it can make room.
SMALL_OBJECT = 64 << 10

# A hard link shares its date with its source, and `prune` takes a very old pack for an abandoned one.
_LINKABLE_FOR = 30 * 86400
_CLOCK_EVERY = 10.0
_ABSENT = (FileNotFoundError, NotADirectoryError, IsADirectoryError)
_PASSING = {errno.ENOSPC, errno.EDQUOT, errno.EIO, errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ESTALE}


class FolderStore(Store):
    def __init__(self, path: str | os.PathLike[str], min_free: int = 0) -> None:
        self.url = self._root = os.path.abspath(path)
        self._partial = os.path.join(self._root, PARTIAL)
        self._min_free = min_free
        self._swept = False
        self._clock_due = 0.0

    def put(self, key: str, data: bytes) -> None:
        path = self._path(key)
        with self._explained("write to"):
            _make_folder(self._partial)
            self._sweep_once()
            self._read_clock()
            self._check_room(len(data))
            descriptor, partial = tempfile.mkstemp(dir=self._partial)
            try:
                with open(descriptor, "wb") as file:
                    file.write(data)
                    file.flush()
                    os.fsync(descriptor)
                _move_into_place(partial, path)
            except BaseException:
                with suppress(OSError):
                    os.unlink(partial)
                raise

    def _copy(self, source: str, key: str, data: bytes) -> bool:
        partial = os.path.join(self._partial, os.urandom(8).hex())
        try:
            os.link(self._path(source), partial, follow_symlinks=False)
            found = os.lstat(partial)
            is_usable = S_ISREG(found.st_mode) and self.clock.now() - found.st_mtime < _LINKABLE_FOR
            if is_usable and found.st_size == len(data) and Path(partial).read_bytes() == data:
                _move_into_place(partial, self._path(key))
                return True
            return False
        except OSError:
            return False
        finally:
            # A rename onto another link to the same file leaves both.
            with suppress(OSError):
                os.unlink(partial)

    def get(self, key: str, start: int = 0, length: int | None = None) -> bytes:
        with self._explained("read"):
            try:
                with open(self._path(key), "rb") as file:
                    size = os.fstat(file.fileno()).st_size
                    offset = file.seek(max(size + start, 0) if start < 0 else min(start, size))
                    return file.read(size - offset if length is None else min(length, size - offset))
            except _ABSENT:
                raise MissingObjectError(f"the store {self.url} has no object {key!r}") from None

    def objects(self, prefix: str, *, after: str = "", limit: int | None = None) -> Iterator[Listed]:
        with self._explained("list"):
            self._read_clock()
            yield from islice(self._walk(prefix, after), limit)

    def folders(self, prefix: str, *, after: str = "") -> Iterator[str]:
        with self._explained("list"):
            for key, entry in self._children(prefix):
                if key.endswith("/") and key > after and _holds_a_file(entry.path):
                    yield key

    def delete(self, keys: Sequence[str]) -> None:
        paths = [self._path(key) for key in keys]
        with self._explained("delete from"):
            for path in paths:
                with suppress(*_ABSENT):
                    os.unlink(path)
        for folder in {os.path.dirname(path) for path in paths}:
            with suppress(OSError):
                while folder != self._root:
                    os.rmdir(folder)
                    folder = os.path.dirname(folder)

    def _path(self, key: str) -> str:
        parts = key.split("/")
        if "\0" in key or parts[0] == PARTIAL or any(part in ("", ".", "..") for part in parts):
            raise StoreError(f"{key!r} is not a key inside the store {self.url}")
        return os.path.join(self._root, key)

    def _children(self, prefix: str) -> list[tuple[str, os.DirEntry[str]]]:
        """The entries of one folder in key order. A folder's key ends in a slash, and sorts by it."""
        parent, slash, start = prefix.rpartition("/")
        try:
            with os.scandir(self._path(parent) if slash else self._root) as entries:
                found = {
                    parent + slash + entry.name + ("/" if entry.is_dir(follow_symlinks=False) else ""): entry
                    for entry in entries
                    if entry.name.startswith(start)
                }
        except (FileNotFoundError, NotADirectoryError):
            if os.path.isfile(self._root):
                raise
            return []
        found.pop(PARTIAL + "/", None)
        return [(key, found[key]) for key in sorted(found)]

    def _walk(self, prefix: str, after: str) -> Iterator[Listed]:
        for key, entry in self._children(prefix):
            if key.endswith("/"):
                if key > after or after.startswith(key):
                    yield from self._walk(key, after)
            elif key > after and entry.is_file(follow_symlinks=False):
                try:
                    status = entry.stat()
                except FileNotFoundError:
                    continue
                yield Listed(key, status.st_size, status.st_mtime)

    def _check_room(self, size: int) -> None:
        floor = self._min_free // 2 if size <= SMALL_OBJECT else self._min_free
        if floor and (free := shutil.disk_usage(self._root).free) - size < floor:
            raise StoreUnavailableError(
                f"the store {self.url} has reached its free-space floor: {format_size(free)} is free and "
                f"folder.min_free is {format_size(self._min_free)}; free space or run `agentstated prune`"
            )

    def _read_clock(self) -> None:
        """A network filesystem dates files by its server's clock."""
        if time.monotonic() >= self._clock_due:
            # A store that does not exist yet, or that this user can only read, tells no time.
            with suppress(OSError):
                asked = self.clock.host()
                os.utime(self._partial)
                self.clock.observe(os.stat(self._partial).st_mtime, asked)
                self._clock_due = time.monotonic() + _CLOCK_EVERY

    def _sweep_once(self) -> None:
        """Remove what a killed writer left."""
        if self._swept:
            return
        self._swept = True
        with os.scandir(self._partial) as entries:
            for entry in entries:
                with suppress(OSError):
                    if entry.stat().st_mtime < time.time() - ABANDONED_AFTER:
                        os.unlink(entry.path)

    @contextmanager
    def _explained(self, action: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            failure = f"cannot {action} the store {self.url}: {error.strerror}"
            if error.errno in _PASSING:
                raise StoreUnavailableError(f"{failure}; check its disk") from error
            raise StoreError(f"{failure}; check that it is a folder which this user may use") from error


def _move_into_place(partial: str, path: str) -> None:
    folder = os.path.dirname(path)
    while True:
        try:
            _make_folder(folder)
            os.replace(partial, path)
            break
        except FileNotFoundError:
            # A concurrent delete removes folders that it finds empty, which ours is until the rename.
            if not os.path.exists(partial):
                raise
    _flush_folder(folder)


def _make_folder(path: str) -> None:
    """Unlike os.makedirs, make every new level private and durable."""
    if os.path.isdir(path):
        return
    parent = os.path.dirname(path)
    _make_folder(parent)
    try:
        os.mkdir(path, 0o700)
    except FileExistsError:
        if os.path.isfile(path) or (os.path.islink(path) and not os.path.isdir(path)):
            raise NotADirectoryError(errno.ENOTDIR, os.strerror(errno.ENOTDIR)) from None
    _flush_folder(parent)


def _flush_folder(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _holds_a_file(folder: str) -> bool:
    """S3 has no empty folders, so one that a crash left here is not listed either."""
    try:
        with os.scandir(folder) as entries:
            return any(
                _holds_a_file(entry.path)
                if entry.is_dir(follow_symlinks=False)
                else entry.is_file(follow_symlinks=False)
                for entry in entries
            )
    except FileNotFoundError:
        return False
