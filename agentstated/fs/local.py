"""The direct way in: files read and written through handles under a root."""

import errno
import fcntl
import os
import struct
from collections.abc import Collection, Iterable
from contextlib import suppress
from functools import cache
from itertools import islice
from stat import S_ISREG
from typing import Self

from agentstated.errors import NotFoundError, UsageError
from agentstated.fs.base import MAX_ENTRIES, File, Filesystem, Stat, Write, too_many_entries
from agentstated.fs.idmap import Owners
from agentstated.fs.mappings import inodes_of, mapped_by
from agentstated.fs.safe_open import NO_FOLDER, Handles, fd_path
from agentstated.fs.search import SearchScope, search_folders
from agentstated.fs.symlinks import split

# O_NONBLOCK, or a lease on the file would hold the open for most of a minute.
READ = os.O_RDONLY | os.O_NONBLOCK
# The kernel's struct flock: type, whence, start, length and pid.
_FLOCK = struct.Struct("hhqqi0q")


@cache
def _own_descriptors(pid: int) -> int:
    """Finding this folder anew for each file would cost as much as opening the file."""
    return os.open("/proc/self/fd", os.O_PATH | os.O_DIRECTORY)


class LocalFile(File):
    def __init__(self, fd: int, stat: Stat) -> None:
        self._fd = fd
        self.stat = stat

    def read(self, offset: int, size: int) -> bytes:
        data = os.pread(self._fd, size, offset)
        while len(data) < size and offset + len(data) < self.stat.size:
            if not (more := os.pread(self._fd, size - len(data), offset + len(data))):
                break
            data += more
        return data

    def is_write_locked(self, offset: int, size: int) -> bool:
        """It asks what would block a read lock, and takes none."""
        asked = _FLOCK.pack(fcntl.F_RDLCK, os.SEEK_SET, offset, size, 0)
        return bool(_FLOCK.unpack(fcntl.fcntl(self._fd, fcntl.F_OFD_GETLK, asked))[0] != fcntl.F_UNLCK)

    def close(self) -> None:
        if self._fd >= 0:
            os.close(self._fd)
            self._fd = -1


class LocalFilesystem(Filesystem):
    # File times come from a clock that moves once a jiffy, which is 10 ms at most.
    tick_ns = 20_000_000

    def __init__(self, root: int, scope: SearchScope | None = None, owners: Owners | None = None) -> None:
        """Takes over the `root` handle."""
        self.handles = Handles(root)
        self._scope = scope or SearchScope()
        self._owners = owners
        self._read_flags = READ | os.O_NOATIME
        self._listed: dict[str, tuple[dict[str, int], int]] = {}
        self._mapped: set[int] | None = None

    @classmethod
    def of_folder(cls, path: str | os.PathLike[str]) -> Self:
        try:
            return cls(os.open(path, os.O_PATH | os.O_DIRECTORY))
        except FileNotFoundError:
            raise NotFoundError(f"there is no folder {os.fspath(path)!r}: check the path") from None
        except OSError as error:
            raise UsageError(f"cannot use {os.fspath(path)!r} as a folder: {error.strerror}") from None

    def close(self) -> None:
        self.handles.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def forget(self) -> None:
        self.handles.forget()
        self._listed, self._mapped = {}, None

    def resolve(self, path: str) -> str:
        return self.handles.resolve(path)

    def stat(self, path: str) -> Stat | None:
        try:
            parent, name = split(path)
            return self._stat(os.lstat(name, dir_fd=self.handles.folder(parent).fd))
        except OSError as error:
            self._confirm(path)
            if error.errno in NO_FOLDER:
                return None
            raise

    def scan(self, path: str) -> dict[str, Stat] | None:
        try:
            return self._scan(path)
        finally:
            self._confirm(path)

    def open(self, path: str) -> File:
        try:
            handle, found = self.handles.regular(path)
        except OSError as error:
            self._confirm(path)
            if error.errno in NO_FOLDER:
                raise FileNotFoundError(errno.ENOENT, error.strerror, path) from None
            raise
        try:
            return LocalFile(self._reopen(handle), self._stat(found))
        finally:
            os.close(handle)

    def readlink(self, path: str) -> str:
        parent, name = split(path)
        try:
            return os.readlink(name, dir_fd=self.handles.folder(parent).fd)
        except OSError:
            self._confirm(path)
            raise

    def write(self, steps: Iterable[Write]) -> list[tuple[str, str]]:
        from agentstated.fs.local_writer import LocalWriter

        return LocalWriter(self.handles, self._owners).apply(steps)

    def search(self, *names: str) -> list[str]:
        return search_folders(names, self._searched, self._scope)

    def mapped_inodes(self) -> Collection[int] | None:
        """Those of the host's processes that this user may look into."""
        if self._mapped is None:
            mapped: set[tuple[int, str]] = set()
            for pid in filter(str.isdigit, os.listdir("/proc")):
                with suppress(PermissionError):
                    mapped |= mapped_by(pid)
            self._mapped = inodes_of(mapped, lambda path: os.lstat(path).st_ino)
        return self._mapped

    def _confirm(self, path: str) -> None:
        """Raise `EngineError` if what was just found missing here may have gone with the root itself."""

    def _stat(self, s: os.stat_result) -> Stat:
        uid, gid = s.st_uid, s.st_gid
        if self._owners:
            uid, gid = self._owners.users.inward(uid), self._owners.groups.inward(gid)
        # Skips the named tuple's constructor, a Python call that costs as much as the system call.
        mode, size = s.st_mode, s.st_size
        links, sparse = (s.st_nlink, s.st_blocks * 512 + 4096 <= size) if S_ISREG(mode) else (1, False)
        return tuple.__new__(
            Stat, (mode, size, s.st_mtime_ns, s.st_ctime_ns, s.st_ino, uid, gid, links, sparse)
        )

    def _reopen(self, handle: int) -> int:
        try:
            return os.open(str(handle), self._read_flags, dir_fd=_own_descriptors(os.getpid()))
        except PermissionError as error:
            if error.errno != errno.EPERM:
                raise
            # O_NOATIME is for a file's owner and for root.
            self._read_flags = READ
            return os.open(fd_path(handle), READ)

    def _scan(self, path: str) -> dict[str, Stat] | None:
        try:
            fd = self._reopen(self.handles.exact(path).fd)
        except OSError as error:
            if error.errno in NO_FOLDER:
                return None
            raise
        entries, convert = {}, self._stat
        try:
            with os.scandir(fd) as listing:
                for entry in islice(listing, MAX_ENTRIES):
                    try:
                        entries[entry.name] = convert(entry.stat(follow_symlinks=False))
                    except FileNotFoundError:
                        continue
                if next(listing, None):
                    raise too_many_entries(path)
        except FileNotFoundError:
            return None
        finally:
            os.close(fd)
        return entries

    def _searched(self, path: str, limit: int) -> tuple[dict[str, int], int]:
        """Searches for several names share one walk."""
        if path not in self._listed:
            self._listed[path] = self._subfolders(path, limit)
        return self._listed[path]

    def _subfolders(self, path: str, limit: int) -> tuple[dict[str, int], int]:
        folders, seen = {}, 0
        try:
            with os.scandir(fd_path(self.handles.exact(path).fd)) as listing:
                for entry in islice(listing, limit):
                    seen += 1
                    if entry.is_dir(follow_symlinks=False):
                        folders[entry.name] = entry.stat(follow_symlinks=False).st_ctime_ns
        except OSError:
            pass
        return folders, seen
