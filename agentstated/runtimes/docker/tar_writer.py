"""The steps of a restore as one tar for each mount, staged whole so that a failing source sends nothing.

Unpacking removes a file before it writes the new one. So where the destination can rename, a file that
replaces another is unpacked into a folder beside it, and then moved in.
"""

import errno
import os
import stat
import tarfile
import tempfile
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from posixpath import normpath
from typing import IO, Protocol

from msgspec.structs import replace

from agentstated.fs.base import Stat, Write
from agentstated.fs.symlinks import follow, join, split
from agentstated.fs.write_steps import PARENT_MODE, TEMPORARY_PREFIX, ContentError, cause, pieces, safe_mode
from agentstated.paths import within
from agentstated.runtimes.container import Container

TYPES = {"file": tarfile.REGTYPE, "dir": tarfile.DIRTYPE, "link": tarfile.SYMTYPE}
# One listing is cheaper than looking up this many of a folder's entries.
MANY = 2
# Docker's unpacking fills holes. Making them again changes the file's time, so that is set once more.
DIG_HOLES = 'fallocate --dig-holes "$1" && touch -m -d "@$2" "$1"'
PATHS_PER_COMMAND = 30


class TarTarget(Protocol):
    def stat(self, path: str) -> Stat | None: ...
    def readlink(self, path: str) -> str: ...
    def forget(self) -> None: ...
    def on_tmpfs(self, path: str) -> bool: ...
    def refusal(self, path: str) -> str | None: ...
    def unpack(self, folder: str, archive: IO[bytes], size: int) -> None: ...
    def can_rename_in(self, folder: str) -> bool: ...
    def move_in(self, staging: str, folder: str | None) -> None: ...
    def try_running(self, command: Sequence[str]) -> None: ...
    def expect_writes(self, folder: str) -> None: ...
    def remove(self, path: str, found: Stat) -> None: ...


class TarWriter:
    def __init__(self, destination: TarTarget, container: Container) -> None:
        self._destination, self._container = destination, container
        self._files = ExitStack()
        self._archives: dict[str, tuple[IO[bytes], list[str]]] = {}
        self._staged: dict[str, Write] = {}
        # By a step's path, the archive that holds its file and the name there, for hard links to it.
        self._members: dict[str, tuple[str, str]] = {}
        self._fresh: set[str] = set()
        self._staging = TEMPORARY_PREFIX + os.urandom(8).hex()
        # By folder, the steps whose files wait to be moved into it.
        self._replacing: dict[str, list[str]] = {}
        self._visits: Counter[str] = Counter()
        self._failures: list[tuple[str, str]] = []

    def apply(self, steps: Iterable[Write]) -> list[tuple[str, str]]:
        with self._files:
            for step in steps:
                try:
                    self._step(step)
                except OSError as error:
                    self._failures.append((step.path, cause(error)))
                except ContentError as failure:
                    raise failure.error from None
            self._send()
        return self._failures

    def _existing(self, path: str) -> Stat | None:
        return None if split(path)[0] in self._fresh else self._destination.stat(path)

    def _type(self, path: str) -> str | None:
        if staged := self._staged.get(path):
            return staged.type
        found = self._existing(path)
        return found and {stat.S_IFDIR: "dir", stat.S_IFLNK: "link"}.get(stat.S_IFMT(found.mode), "file")

    def _target(self, path: str) -> str | None:
        if self._destination.refusal(path) or self._type(path) != "link":
            return None
        return self._staged[path].target if path in self._staged else self._destination.readlink(path)

    def _step(self, step: Write) -> None:
        parent, name = split(step.path)
        path = join(follow(parent, self._target), name)
        if refusal := self._destination.refusal(path):
            if step.type == "absent":
                return
            raise OSError(errno.EPERM, refusal)
        self._visits[folder := split(path)[0]] += 1
        if self._visits[folder] == MANY and folder not in self._fresh:
            self._destination.expect_writes(folder)
        if step.type == "absent":
            if path in self._staged:
                self._send()
            if found := self._existing(path):
                self._destination.remove(path, found)
            return
        if step.type != "dir" and any(mount.path == path for mount in self._container.mounts):
            raise OSError(errno.EBUSY, "it is a mount point, which only direct access can write")
        missing = []
        while (kind := self._type(folder)) is None:
            missing.append(folder)
            folder = split(folder)[0]
        present = self._type(path)
        if kind != "dir" or (step.type, present) == ("dir", "file"):
            raise OSError(errno.ENOTDIR, os.strerror(errno.ENOTDIR))
        if present == "dir" and step.type != "dir":
            raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
        for folder in reversed(missing):
            self._stage(folder, Write(step.path, "dir", step.uid, step.gid, PARENT_MODE))
        if present and step.type != "dir" and self._replaces(path):
            self._stage_beside(path, step)
        else:
            self._stage(path, step)
        self._fresh.update(missing, [path] if present != "dir" else [])

    def _replaces(self, path: str) -> bool:
        # Over a symlink, busybox's `mv` would follow it.
        found = self._existing(path)
        return bool(found and stat.S_ISREG(found.mode)) and self._destination.can_rename_in(split(path)[0])

    def _stage_beside(self, path: str, step: Write) -> None:
        folder, name = split(path)
        staging = join(folder, self._staging)
        if folder not in self._replacing:
            owner = self._existing(folder) or step
            self._stage(staging, Write(step.path, "dir", owner.uid, owner.gid, 0o700))
            self._replacing[folder] = []
        self._stage(join(staging, name), step)
        self._replacing[folder].append(step.path)
        self._staged[path] = replace(step, content=())

    def _stage(self, path: str, step: Write) -> None:
        # Docker judges whether an upload may be written by the folder that it is sent to.
        mount = self._container.mount_of(split(path)[0])
        base = mount.path if mount else "/"
        if self._destination.on_tmpfs(path):
            base = ""
        elif (own := self._container.mount_of(path)) and own.path == path and step.type == "dir":
            base = path
        elif step.type == "link" and not within(normpath(f"{split(path)[0]}/{step.target}"), base):
            # Docker refuses a whole upload for one relative symlink that leads out of that folder.
            base = "/"
        if base not in self._archives:
            self._archives[base] = self._files.enter_context(tempfile.TemporaryFile()), []  # noqa: SIM115
        archive, paths = self._archives[base]
        member = tarfile.TarInfo(path[len(base) :].lstrip("/") or ".")
        member.type, member.linkname = TYPES[step.type], step.target
        member.mode = safe_mode(step.mode, step.type == "dir")
        if step.same_as:
            first_base, member.linkname = self._members.get(step.same_as, (None, ""))
            if first_base != base:
                raise OSError(errno.ENOENT, f"it is a hard link to {step.same_as}, which was not written")
            member.type = tarfile.LNKTYPE
        member.uid, member.gid = step.uid, step.gid
        member.mtime = (step.mtime_ns or time.time_ns()) // 10**9
        member.size = step.size if member.isreg() else 0
        start = archive.tell()
        try:
            body = start + archive.write(member.tobuf(tarfile.GNU_FORMAT))
            if member.isreg():
                archive.writelines(pieces(step))
                size = archive.tell() - body
                archive.write(bytes(-size % tarfile.BLOCKSIZE))
                if size != member.size:
                    # In this format, the size does not change the header's length.
                    member.size = size
                    archive.seek(start)
                    archive.write(member.tobuf(tarfile.GNU_FORMAT))
                    archive.seek(0, os.SEEK_END)
        except OSError:
            archive.truncate(start)
            archive.seek(start)
            raise
        paths.append(step.path)
        if member.isreg():
            self._members[step.path] = base, member.name
        self._staged[path] = replace(step, content=())

    def _send(self) -> None:
        for base, (archive, paths) in self._archives.items():
            try:
                archive.write(bytes(2 * tarfile.BLOCKSIZE))
                size = archive.tell()
                archive.seek(0)
                self._destination.unpack(base, archive, size)
            except OSError as error:
                self._failures += [(path, cause(error)) for path in dict.fromkeys(paths)]
        self._move_in()
        self._add_what_tar_drops()
        self._archives, self._staged, self._fresh, self._replacing = {}, {}, set(), {}
        self._visits.clear()
        self._members.clear()
        self._destination.forget()

    def _move_in(self) -> None:
        failed = {path for path, _ in self._failures}
        for folder, paths in self._replacing.items():
            # An unpacking that broke off has failed all of its paths, and may have left one half written.
            whole = not failed.issuperset(paths)
            try:
                self._destination.move_in(join(folder, self._staging), folder if whole else None)
            except OSError as error:
                self._failures += [(path, cause(error)) for path in paths if path not in failed]

    def _add_what_tar_drops(self) -> None:
        failed = {path for path, _ in self._failures}
        links: dict[str, list[str]] = {}
        for path, step in self._staged.items():
            if step.path in failed or TEMPORARY_PREFIX in path:
                continue
            if step.sparse and not step.same_as:
                seconds = str((step.mtime_ns or time.time_ns()) // 10**9)
                self._destination.try_running(["sh", "-c", DIG_HOLES, "sh", path, seconds])
            elif step.type == "link" and self._destination.on_tmpfs(path):
                # Busybox's tar gives a symlink no owner.
                links.setdefault(f"{step.uid}:{step.gid}", []).append(path)
        for owner, paths in links.items():
            for start in range(0, len(paths), PATHS_PER_COMMAND):
                self._destination.try_running(
                    ["chown", "-h", owner, *paths[start : start + PATHS_PER_COMMAND]]
                )
