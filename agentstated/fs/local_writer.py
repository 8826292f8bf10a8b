"""Applying the steps of a restore through folder handles."""

import errno
import os
import re
import stat
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path

from agentstated.fs.base import Write
from agentstated.fs.idmap import Owners
from agentstated.fs.safe_open import NO_FOLDER, Handles, fd_path
from agentstated.fs.symlinks import split
from agentstated.fs.write_steps import PARENT_MODE, SAFE_MODE, TEMPORARY_PREFIX, ContentError, cause, pieces

CREATE = os.O_RDWR | os.O_CREAT | os.O_EXCL
OPEN_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


def _umask() -> int:
    # `os.umask` can only read it by changing it, under the feet of other threads.
    found = re.search(rb"Umask:\s*(\d+)", Path("/proc/self/status").read_bytes())
    return int(found[1], 8) if found else 0o777


def _fill(fd: int, step: Write) -> None:
    for piece in pieces(step):
        done = os.write(fd, piece)
        while done < len(piece):
            done += os.write(fd, piece[done:])


class LocalWriter:
    """Serves one call of `Filesystem.write`."""

    def __init__(self, handles: Handles, owners: Owners | None) -> None:
        self._handles = handles
        self._owners = owners
        self._me = os.geteuid(), os.getegid()
        self._umask = _umask()
        self._temporary = TEMPORARY_PREFIX + os.urandom(8).hex()
        # The modes and times of folders come last, since the steps inside them need and change both.
        self._last: dict[str, tuple[int, int]] = {}
        self._parent_path = ""

    def apply(self, steps: Iterable[Write]) -> list[tuple[str, str]]:
        actions = {"file": self._file, "dir": self._folder, "link": self._link, "absent": self._remove}
        failures = []
        self._handles.forget()
        try:
            for step in steps:
                try:
                    actions[step.type](step)
                except OSError as error:
                    failures.append((step.path, cause(error)))
                except ValueError:
                    failures.append((step.path, "not a valid file name"))
        except ContentError as failure:
            raise failure.error from None
        finally:
            failures += self._finish_folders()
        return failures

    def _parent(self, step: Write) -> tuple[int, str]:
        path, name = split(step.path)
        try:
            fd = self._handles.folder(path).fd
        except FileNotFoundError:
            if step.type == "absent":
                raise
            fd = self._handles.folder(path, partial(self._make, step)).fd
        if self._me[0] and path != self._parent_path:
            self._parent_path = path
            found = os.fstat(fd)
            if found.st_uid == self._me[0] and not found.st_mode & stat.S_IWUSR:
                os.chmod(fd_path(fd), found.st_mode | stat.S_IRWXU)
                self._last.setdefault(self._handles.resolve(path), (stat.S_IMODE(found.st_mode), 0))
        return fd, name

    def _owner(self, step: Write) -> tuple[int, int] | None:
        """None where the owner stays as it comes: only root may give a file away."""
        if self._me[0]:
            return None
        if self._owners:
            return self._owners.users.outward(step.uid), self._owners.groups.outward(step.gid)
        return step.uid, step.gid

    def _make(self, step: Write, parent: int, name: str) -> None:
        with suppress(FileExistsError):
            os.mkdir(name, PARENT_MODE, dir_fd=parent)
            self._dress_folder(step, parent, name, PARENT_MODE)

    def _dress_folder(self, step: Write, parent: int, name: str, mode: int) -> None:
        fd = os.open(name, OPEN_FOLDER, dir_fd=parent)
        try:
            if owner := self._owner(step):
                os.fchown(fd, *owner)
            os.fchmod(fd, mode)
        finally:
            os.close(fd)

    def _folder(self, step: Write) -> None:
        parent, name = self._parent(step)
        try:
            os.mkdir(name, 0o700, dir_fd=parent)
        except FileExistsError:
            if stat.S_ISLNK(os.lstat(name, dir_fd=parent).st_mode):
                os.unlink(name, dir_fd=parent)
                os.mkdir(name, 0o700, dir_fd=parent)
        self._dress_folder(step, parent, name, step.mode & SAFE_MODE | stat.S_IRWXU)
        if step.mtime_ns or ~step.mode & stat.S_IRWXU:
            self._last[step.path] = step.mode & SAFE_MODE, step.mtime_ns

    def _finish_folders(self) -> list[tuple[str, str]]:
        failures = []
        for path, (mode, mtime_ns) in sorted(self._last.items(), reverse=True):
            try:
                folder = fd_path(self._handles.exact(path).fd)
                if mtime_ns:
                    os.utime(folder, ns=(mtime_ns, mtime_ns))
                if ~mode & stat.S_IRWXU:
                    os.chmod(folder, mode)
            except OSError as error:
                failures.append((path, cause(error)))
        return failures

    def _file(self, step: Write) -> None:
        parent, name = self._parent(step)
        mode = step.mode & SAFE_MODE
        try:
            fd = os.open(self._temporary, CREATE, mode, dir_fd=parent)
        except OSError as error:
            if error.errno != errno.EROFS or not os.access(
                name, os.W_OK, dir_fd=parent, follow_symlinks=False
            ):
                raise
            self._mounted_file(step)
            return
        try:
            _fill(fd, step)
            if (owner := self._owner(step)) and owner != self._me:
                os.fchown(fd, *owner)
            if mode & self._umask:
                os.fchmod(fd, mode)
            if step.mtime_ns:
                os.utime(fd, ns=(step.mtime_ns, step.mtime_ns))
            os.rename(self._temporary, name, src_dir_fd=parent, dst_dir_fd=parent)
        except BaseException as error:
            with suppress(OSError):
                os.unlink(self._temporary, dir_fd=parent)
            if not isinstance(error, OSError) or error.errno != errno.EBUSY:
                raise
            self._overwrite(step, fd)
        finally:
            os.close(fd)

    def _mounted_file(self, step: Write) -> None:
        """A writable file mounted into a read-only folder, which has no room for a temporary one."""
        import tempfile

        with tempfile.TemporaryFile() as staged:
            _fill(staged.fileno(), step)
            self._overwrite(step, staged.fileno())

    def _overwrite(self, step: Write, source: int) -> None:
        """A mount point cannot be renamed over. It is the host's file, so it keeps its owner and mode."""
        handle, _ = self._handles.regular(step.path)
        try:
            with open(os.open(fd_path(handle), os.O_WRONLY | os.O_NONBLOCK), "wb", buffering=0) as target:
                done = 0
                while sent := os.sendfile(target.fileno(), source, done, 1 << 30):
                    done += sent
                target.truncate(done)
                if step.mtime_ns:
                    os.utime(target.fileno(), ns=(step.mtime_ns, step.mtime_ns))
        finally:
            os.close(handle)

    def _link(self, step: Write) -> None:
        parent, name = self._parent(step)
        os.symlink(step.target, self._temporary, dir_fd=parent)
        try:
            if owner := self._owner(step):
                os.chown(self._temporary, *owner, dir_fd=parent, follow_symlinks=False)
            if step.mtime_ns:
                times = step.mtime_ns, step.mtime_ns
                os.utime(self._temporary, ns=times, dir_fd=parent, follow_symlinks=False)
            os.rename(self._temporary, name, src_dir_fd=parent, dst_dir_fd=parent)
        except BaseException:
            with suppress(OSError):
                os.unlink(self._temporary, dir_fd=parent)
            raise

    def _remove(self, step: Write) -> None:
        try:
            parent, name = self._parent(step)
            try:
                os.unlink(name, dir_fd=parent)
            except IsADirectoryError:
                os.rmdir(name, dir_fd=parent)
                self._last.pop(step.path, None)
                self._handles.forget()
        except OSError as error:
            if error.errno not in NO_FOLDER:
                raise
