"""Handles to folders under a root, opened one name at a time.

The kernel never follows a symlink or a ".." for us: through /proc/<pid>/root, either leads to the host.
`openat2` would do this in one call, but systemd's sandboxing blocks it.
"""

import errno
import os
import stat
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from agentstated.fs.symlinks import follow, join, split

CACHED = 12
NO_FOLDER = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP)
FOLDER = os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW

# The statfs(2) types of filesystems whose files are kernel interfaces, not data.
KERNEL_TYPES = {
    0x9FA0: "proc",
    0x62656572: "sysfs",
    0x1CD1: "devpts",
    0x27E0EB: "cgroup",
    0x63677270: "cgroup2",
    0x19800202: "mqueue",
    0x64626720: "debugfs",
    0x74726163: "tracefs",
    0x73636673: "securityfs",
    0xF97CFF8C: "selinuxfs",
    0x43415D53: "smackfs",
    0xCAFE4A11: "bpf",
    0x62656570: "configfs",
    0x6165676C: "pstore",
    0xDE5E81E4: "efivarfs",
    0x42494E4D: "binfmt_misc",
    0x65735543: "fusectl",
    0x6E736673: "nsfs",
    0x6E667364: "nfsd",
    0x7655821: "resctrl",
}


class Folder(NamedTuple):
    fd: int
    device: int
    inode: int
    # A /dev: passed through on the way to /dev/shm, and otherwise off limits.
    devices: bool = False


def fd_path(fd: int) -> str:
    """A name for the very file that a handle holds, whatever has happened to its path."""
    return f"/proc/self/fd/{fd}"


def _is_kernel(fd: int) -> bool:
    if os.fstatvfs(fd).f_blocks:
        return False
    import ctypes

    answer = (ctypes.c_ulong * 32)()
    return ctypes.CDLL(None).fstatfs(fd, answer) != 0 or answer[0] & 0xFFFFFFFF in KERNEL_TYPES


def _off_limits(path: str) -> OSError:
    return FileNotFoundError(errno.ENOENT, "it is on one of the kernel's own filesystems", path)


class Handles:
    """Owns the root handle. A handle that it returns is good until the next call."""

    def __init__(self, root: int) -> None:
        found = os.fstat(root)
        self._root = Folder(root, found.st_dev, found.st_ino, _is_kernel(root))
        self._cache: dict[str, Folder] = {}
        self._host_devices = os.stat("/dev").st_dev if os.path.ismount("/dev") else None

    def folder(self, path: str, make: Callable[[int, str], None] | None = None) -> Folder:
        """The folder at a path, through symlinks. `make` is given each parent and name that is missing."""
        found = self._cache.get(path)
        if found is None:
            try:
                found = self._walk(path, make)
            except NotADirectoryError:
                found = self._walk(self.resolve(path), make)
        if found.devices:
            raise _off_limits(path)
        return found

    def exact(self, path: str) -> Folder:
        """As `folder`, but a symlink as the last part is not a folder."""
        try:
            found = self._walk(path, None)
        except NotADirectoryError:
            parent, name = split(path)
            found = self._walk(join(self.resolve(parent), name), None)
        if found.devices:
            raise _off_limits(path)
        return found

    def regular(self, path: str) -> tuple[int, os.stat_result]:
        """An O_PATH handle for the caller to close. Unlike opening, this wakes no device or FIFO."""
        parent, name = split(path)
        folder = self.folder(parent)
        fd = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=folder.fd)
        try:
            found = os.fstat(fd)
            if not stat.S_ISREG(found.st_mode):
                raise FileNotFoundError(errno.ENOENT, "not a regular file", path)
            if found.st_dev != folder.device and _is_kernel(fd):
                raise _off_limits(path)
        except BaseException:
            os.close(fd)
            raise
        return fd, found

    def resolve(self, path: str) -> str:
        return follow(path, self._target)

    def forget(self) -> None:
        while self._cache:
            os.close(self._cache.popitem()[1].fd)

    def close(self) -> None:
        self.forget()
        if self._root.fd >= 0:
            os.close(self._root.fd)
            self._root = self._root._replace(fd=-1)

    def _target(self, path: str) -> str | None:
        parent, name = split(path)
        if path not in self._cache:
            with suppress(OSError):
                return os.readlink(name, dir_fd=self._walk(parent, None).fd)
        return None

    def _walk(self, path: str, make: Callable[[int, str], None] | None) -> Folder:
        """Raises `NotADirectoryError` at a symlink, so only real paths are ever cached."""
        cache, names = self._cache, []
        while path != "/" and path not in cache:
            path, name = split(path)
            names.append(name)
        folder = self._root
        if path != "/":
            folder = cache[path] = cache.pop(path)
        for name in reversed(names):
            path = join(path, name)
            folder = cache[path] = self._enter(folder, name, path, make)
            if len(cache) > CACHED:
                os.close(cache.pop(next(iter(cache))).fd)
        return folder

    def _enter(self, parent: Folder, name: str, path: str, make: Callable[[int, str], None] | None) -> Folder:
        try:
            fd = os.open(name, FOLDER, dir_fd=parent.fd)
        except FileNotFoundError:
            if make is None or parent.devices:
                raise
            make(parent.fd, name)
            fd = os.open(name, FOLDER, dir_fd=parent.fd)
        try:
            found = os.fstat(fd)
            if found.st_dev == parent.device:
                return Folder(fd, found.st_dev, found.st_ino, parent.devices)
            if _is_kernel(fd):
                raise _off_limits(path)
        except BaseException:
            os.close(fd)
            raise
        return Folder(fd, found.st_dev, found.st_ino, path == "/dev" or found.st_dev == self._host_devices)
