"""Applying the steps of a restore through folder handles."""

import errno
import os
import re
import stat
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from itertools import islice
from pathlib import Path

from msgspec.structs import replace

from agentstated.fs.base import Write
from agentstated.fs.idmap import Owners
from agentstated.fs.safe_open import NO_FOLDER, Handles, fd_path
from agentstated.fs.symlinks import split
from agentstated.fs.write_steps import PARENT_MODE, TEMPORARY_PREFIX, ContentError, cause, pieces, safe_mode
from agentstated.paths import parents

CREATE = os.O_RDWR | os.O_CREAT | os.O_EXCL
OPEN_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW

_BLOCK = 4096
_ZEROS = bytes(_BLOCK)
# Up to this size, a file is one call of `write`.
_SMALL = 64 << 10


def _umask() -> int:
    # `os.umask` can only read it by changing it, under the feet of other threads.
    found = re.search(rb"Umask:\s*(\d+)", Path("/proc/self/status").read_bytes())
    return int(found[1], 8) if found else 0o777


def _write(fd: int, data: bytes | memoryview, offset: int) -> None:
    done = os.pwrite(fd, data, offset)
    while done < len(data):
        done += os.pwrite(fd, data[done:], offset + done)


def _fill(fd: int, content: Iterable[bytes | memoryview], sparse: bool = False) -> None:
    offset = 0
    for piece in content:
        if not sparse:
            _write(fd, piece, offset)
        elif (data := bytes(piece)) != bytes(len(data)):
            # Pieces need not begin where the file's blocks do.
            for end in range(_BLOCK - offset % _BLOCK, len(data) + _BLOCK, _BLOCK):
                start = max(end - _BLOCK, 0)
                if not _ZEROS.startswith(block := data[start:end]):
                    _write(fd, block, offset + start)
        offset += len(piece)
    if sparse:
        os.ftruncate(fd, offset)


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
        # The folders and the files that this call has made.
        self._made: set[str] = set()
        self._written: set[str] = set()
        self._as_creator: Callable[[], AbstractContextManager[None]] = nullcontext
        if owners and not self._me[0]:
            from agentstated.fs.fsuid import creating_as

            # Any id that the namespace maps will do, since each file is then given to its owner.
            self._as_creator = partial(creating_as, owners.users.ranges[0][1], owners.groups.ranges[0][1])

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
            made: list[str] = []
            fd = self._handles.folder(path, partial(self._make, step, made)).fd
            self._made.update(islice(parents(step.path), len(made)))
        is_new, self._parent_path = path != self._parent_path, path
        if is_new and self._me[0] and path not in self._made:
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

    def _make(self, step: Write, made: list[str], parent: int, name: str) -> None:
        with suppress(FileExistsError):
            self._mkdir(name, PARENT_MODE, parent)
            made.append(name)
            self._set_folder_attributes(step, parent, name, PARENT_MODE)

    def _mkdir(self, name: str, mode: int, parent: int) -> None:
        with self._as_creator():
            os.mkdir(name, mode, dir_fd=parent)

    def _set_folder_attributes(self, step: Write, parent: int, name: str, mode: int) -> None:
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
            self._mkdir(name, 0o700, parent)
            self._made.add(step.path)
        except FileExistsError:
            if stat.S_ISLNK(os.lstat(name, dir_fd=parent).st_mode):
                os.unlink(name, dir_fd=parent)
                self._mkdir(name, 0o700, parent)
        mode = safe_mode(step.mode, True)
        self._set_folder_attributes(step, parent, name, mode | stat.S_IRWXU)
        if step.mtime_ns or ~step.mode & stat.S_IRWXU:
            self._last[step.path] = mode, step.mtime_ns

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
        if step.same_as:
            self._hard_link(step)
            return
        parent, name = self._parent(step)
        if step.size <= _SMALL and not step.sparse and self._parent_path in self._made:
            self._new_file(step, parent, name)
        else:
            self._replace_file(step, parent, name)
        self._written.add(step.path)

    def _new_file(self, step: Write, parent: int, name: str) -> None:
        """In a folder that has just been made there is nothing to replace, which saves a rename.

        The file has mode 0 until it is whole, so that one left by a killed restore can be recognised.
        """
        content = list(pieces(step))
        try:
            fd = self._create(name, 0, parent)
        except FileExistsError:
            self._replace_file(replace(step, content=content), parent, name)
            return
        try:
            _fill(fd, content)
            self._set_attributes(fd, step, 0)
        except BaseException:
            with suppress(OSError):
                os.unlink(name, dir_fd=parent)
            raise
        finally:
            os.close(fd)

    def _replace_file(self, step: Write, parent: int, name: str) -> None:
        mode = safe_mode(step.mode, False)
        try:
            fd = self._create(self._temporary, mode, parent)
        except OSError as error:
            if error.errno != errno.EROFS or not os.access(
                name, os.W_OK, dir_fd=parent, follow_symlinks=False
            ):
                raise
            self._mounted_file(step)
            return
        try:
            _fill(fd, pieces(step), step.sparse)
            self._set_attributes(fd, step, mode & ~self._umask)
            self._rename(parent, name)
        except BaseException as error:
            with suppress(OSError):
                os.unlink(self._temporary, dir_fd=parent)
            if not isinstance(error, OSError) or error.errno != errno.EBUSY:
                raise
            self._overwrite(step, fd)
        finally:
            os.close(fd)

    def _create(self, name: str, mode: int, parent: int) -> int:
        with self._as_creator():
            return os.open(name, CREATE, mode, dir_fd=parent)

    def _rename(self, parent: int, name: str) -> None:
        with self._as_creator():
            os.rename(self._temporary, name, src_dir_fd=parent, dst_dir_fd=parent)

    def _set_attributes(self, fd: int, step: Write, mode_now: int) -> None:
        if (owner := self._owner(step)) and (owner != self._me or self._owners):
            os.fchown(fd, *owner)
        if (mode := safe_mode(step.mode, False)) != mode_now:
            os.fchmod(fd, mode)
        if step.mtime_ns:
            os.utime(fd, ns=(step.mtime_ns, step.mtime_ns))

    def _hard_link(self, step: Write) -> None:
        if step.same_as not in self._written:
            raise OSError(errno.ENOENT, f"it is a hard link to {step.same_as}, which was not written")
        source_folder, source_name = split(step.same_as)
        source = os.dup(self._handles.folder(source_folder).fd)
        try:
            parent, name = self._parent(step)
            with self._as_creator():
                os.link(
                    source_name, self._temporary, src_dir_fd=source, dst_dir_fd=parent, follow_symlinks=False
                )
        except OSError as error:
            if error.errno not in (errno.EXDEV, errno.EPERM, errno.EMLINK, errno.EOPNOTSUPP):
                raise
            self._copy(step)
            return
        finally:
            os.close(source)
        try:
            self._rename(parent, name)
        except BaseException:
            with suppress(OSError):
                os.unlink(self._temporary, dir_fd=parent)
            raise

    def _copy(self, step: Write) -> None:
        """In place of a hard link that the filesystem refuses."""
        handle, _ = self._handles.regular(step.same_as)
        try:
            with open(fd_path(handle), "rb") as source:
                content = iter(partial(source.read, 1 << 20), b"")
                self._file(replace(step, same_as="", content=content))
        finally:
            os.close(handle)

    def _mounted_file(self, step: Write) -> None:
        """A writable file mounted into a read-only folder, which has no room for a temporary one."""
        import tempfile

        with tempfile.TemporaryFile() as staged:
            _fill(staged.fileno(), pieces(step))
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
        with self._as_creator():
            os.symlink(step.target, self._temporary, dir_fd=parent)
        try:
            if owner := self._owner(step):
                os.chown(self._temporary, *owner, dir_fd=parent, follow_symlinks=False)
            if step.mtime_ns:
                times = step.mtime_ns, step.mtime_ns
                os.utime(self._temporary, ns=times, dir_fd=parent, follow_symlinks=False)
            self._rename(parent, name)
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
