"""A container's files through a shell inside it, and through the archive calls whenever there is none."""

import errno
import io
import os
import re
import stat
import tarfile
import time
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from typing import IO

from agentstated.errors import NotFoundError, RemovedError
from agentstated.fs.base import File, Process, Stat, Write
from agentstated.fs.mappings import inodes_of
from agentstated.fs.search import BIND_DEPTH, MAX_DEPTH, worth_searching
from agentstated.fs.symlinks import split
from agentstated.runtimes.container import Container
from agentstated.runtimes.docker.archive_fs import SMALL_FILE, ArchiveFilesystem, FetchedFile
from agentstated.runtimes.docker.client import Api
from agentstated.runtimes.docker.exec_processes import ExecProcesses
from agentstated.runtimes.docker.exec_shell import MAX_COMMAND, Answer, NoShellError, Shell, ShellLostError

BLOCK = 4096
WINDOW = 8 << 20
MAX_LISTING = 64 << 20
MAX_FAILED_STARTS = 3
TOP_LASTS = 0.5
# A name may hold anything but two slashes in a row, so those end a record.
FORMAT = "%f %s %i %u %g %h %b %Y %y %Z %z %n//"
TIME = rb"(-?\d+) \S+ [\d:]+(?:\.(\d{9}))?(?: [-+]\d{4})? "
RECORD = re.compile(
    rb"([0-9a-f]+) (\d+) (\d+) (\d+) (\d+) (\d+) (\d+) " + TIME + TIME + rb"(/.*?)//\n", re.DOTALL
)
FAILURE = re.compile(r": (?!No such file|Not a directory)([A-Z][\w /]+)$", re.MULTILINE)
READ = '[ -f "$1" ] && [ "$(stat -c %i "$1")" = "$2" ] && dd if="$1" bs=4096 skip="$3" count="$4"'
# With a folder of staged files, and where they go. Only what was unpacked in full is moved.
MOVE_IN = """
if [ -n "$2" ]; then find "$1" -mindepth 1 -exec sh -c 'mv -f -- "$@" "$0"' "$2" {} +; fi
moved=$?; rm -rf "$1"; exit $moved
"""


def _records(output: bytes) -> dict[str, Stat]:
    found = {}
    for mode, *numbers, mtime, mtime_ns, ctime, ctime_ns, name in RECORD.findall(output):
        size, inode, uid, gid, links, blocks = map(int, numbers)
        # Rounded up where only seconds are known, so that a new file never seems older than its container.
        times = (
            int(mtime) * 10**9 + int(mtime_ns or 0),
            int(ctime) * 10**9 + (int(ctime_ns or 0) or 10**9 - 1),
        )
        entry = Stat(int(mode, 16), size, *times, inode, uid, gid)
        if stat.S_ISREG(entry.mode):
            entry = entry._replace(links=links, sparse=blocks * 512 + BLOCK <= size)
        found[os.fsdecode(name)] = entry
    return found


def _checked(answer: Answer, path: str) -> bytes:
    """Its output, unless something other than a missing file went wrong."""
    if failure := FAILURE.search(answer.errors):
        raise OSError(errno.EIO, failure[1], path)
    if not answer.ok and not answer.errors:
        raise OSError(errno.EIO, "a tool in the container failed", path)
    return answer.output


class ExecFilesystem(ArchiveFilesystem):
    def __init__(self, api: Api, container: Container) -> None:
        super().__init__(api, container)
        self.running = container.state == "running"
        self.ended = not container.is_live
        self._mapped: set[int] | None = None
        self._allowed = self._lost = False
        self._failed_starts = 0
        self._shell: Shell | None = None
        self._expected: list[str] = []
        self._places: dict[str, int] = {}
        self._processes = ExecProcesses(api, container.id)
        self._top: tuple[float, list[Process]] = 0, []
        self._renames: dict[str, bool] = {}

    def allow_exec(self) -> None:
        if not self._allowed and self._container.is_live:
            self._allowed = self.tmpfs_matters = True
            self.forget()

    @property
    def has_shell(self) -> bool:
        return self._shell is not None

    @property
    def knows_owners(self) -> bool:
        return self.has_shell or super().knows_owners

    def stand_back(self) -> None:
        self._archive.stand_back()

    def halt(self) -> None:
        """From any thread: the container is paused or has ended."""
        self.running = False
        self._processes.interrupt()
        if shell := self._shell:
            shell.interrupt()

    def close(self) -> None:
        self._archive.rest()
        self._processes.close()
        if self._shell:
            self._shell.close()
            self._shell = None

    def forget(self) -> None:
        super().forget()
        self._mapped = None
        self._lost, self._expected, self._places, self._renames = False, [], {}, {}

    def write(self, steps: Iterable[Write]) -> list[tuple[str, str]]:
        self.allow_exec()
        return super().write(steps)

    def refusal(self, path: str) -> str | None:
        return None if self.on_tmpfs(path) and self._session() else super().refusal(path)

    def unpack(self, folder: str, archive: IO[bytes], size: int) -> None:
        if folder:
            return super().unpack(folder, archive, size)
        errors = "the container's shell ended"
        with suppress(ShellLostError):
            if shell := self._session():
                ok, _, errors = shell.unpack(archive, size)
                if ok:
                    return None
        raise OSError(errno.EIO, errors.partition("\n")[0] or "tar failed in the container")

    def can_rename_in(self, folder: str) -> bool:
        if not (shell := self._session()) or not shell.weak:
            return shell is not None
        if folder not in self._renames:
            answer = self._run(["sh", "-c", '[ -O "$1" ] && [ -w "$1" ]', "sh", folder])
            self._renames[folder] = bool(answer and answer.ok)
        return self._renames[folder]

    def move_in(self, staging: str, folder: str | None) -> None:
        if (answer := self._run(["sh", "-c", MOVE_IN, "sh", staging, folder or ""])) is None:
            raise OSError(errno.EIO, "the container's shell ended")
        _checked(answer, staging)

    def try_running(self, command: Sequence[str]) -> None:
        self._run(command)

    def expect_writes(self, folder: str) -> None:
        with suppress(OSError):
            if self._session() and folder not in self._listings:
                self.scan(folder)

    def remove(self, path: str, found: Stat) -> None:
        answer = self._run(["rmdir", path] if stat.S_ISDIR(found.mode) else ["rm", "-f", path])
        if answer is None:
            return super().remove(path, found)
        _checked(answer, path)
        self._stats[path] = None
        return None

    def search(self, *names: str) -> list[str]:
        found = set(super().search(*names))
        named = [word for name in names for word in ("-o", "-name", name)][1:]
        for mount in self._container.mounts:
            depth = str(BIND_DEPTH if mount.type == "bind" else MAX_DEPTH)
            skip = ["(", "-name", "node_modules", "-o", "-name", ".git", ")", "-prune", "-o"]
            test = ["-type", "d", "(", *named, ")", "-exec", "stat", "-c", FORMAT, "{}", "+"]
            if answer := self._run(["find", mount.path, "-xdev", "-maxdepth", depth, *skip, *test]):
                since = self._container.created_ns
                records = _records(answer.output).items()
                found.update(path for path, s in records if s.ctime_ns >= since and worth_searching(path))
        return sorted(found)

    def processes(self) -> list[Process]:
        """Without a shell, only their commands are known."""
        if (found := self._processes.read(self._run)) is not None:
            return found
        return self._commands() if self.running else []

    def _commands(self) -> list[Process]:
        """Each answer costs the engine a run of `ps`, so one serves a whole poll."""
        if time.monotonic() >= self._top[0]:
            rows = self._api.top(self._container.id)
            found = [
                Process(0, 0, tuple(row.get("CMD", row.get("COMMAND", "")).split(" ")), {}, None)
                for row in rows
            ]
            self._top = time.monotonic() + TOP_LASTS, found
        return self._top[1]

    def mapped_inodes(self) -> Collection[int] | None:
        if self.ended:
            return set()
        if self._mapped is None and (mapped := self._processes.mapped(self._run)) is not None:
            self._mapped = inodes_of(mapped, lambda path: found.inode if (found := self.stat(path)) else 0)
        return self._mapped

    def scan_changed(self, path: str) -> dict[str, Stat] | None:
        return self.scan(path) if self._session() else super().scan_changed(path)

    def pid_namespace(self) -> int | None:
        answer = self._run(["readlink", "/proc/self/ns/pid"])
        found = re.search(rb"\d{1,20}", answer.output) if answer else None
        return int(found[0]) if found else None

    def expect_reads(self, reads: Sequence[tuple[str, int]]) -> None:
        super().expect_reads(reads)
        small = (path for path, _ in reads if (s := self._stats.get(path)) and s.size <= SMALL_FILE)
        self._expected = list(small)
        self._places = {path: place for place, path in enumerate(self._expected)}

    def _session(self) -> Shell | None:
        if not (self._allowed and self.running) or self._lost or self._failed_starts >= MAX_FAILED_STARTS:
            return None
        if self._shell is None:
            try:
                self._shell, self._failed_starts = Shell(self._api, self._container.id), 0
            except ShellLostError as error:
                self._lost = True
                self.stand_back()
                self._failed_starts += isinstance(error, NoShellError)
            except NotFoundError as error:
                raise RemovedError(str(error)) from None
        return self._shell

    def _run(self, command: Sequence[str], limit: int = MAX_LISTING) -> Answer | None:
        """None without a shell. A shell that has died is not restarted before `forget`."""
        try:
            return shell.run(command, limit) if (shell := self._session()) else None
        except ShellLostError:
            self._shell, self._lost = None, True
            self.stand_back()
            return None

    def _stat(self, path: str) -> Stat | None:
        answer = self._run(["stat", "-c", FORMAT, path])
        return super()._stat(path) if answer is None else _records(_checked(answer, path)).get(path)

    def _find(self, top: str, tests: Sequence[str]) -> dict[str, Stat] | None:
        answer = self._run(["find", top, *tests, "-exec", "stat", "-c", FORMAT, "{}", "+"])
        return None if answer is None else _records(_checked(answer, top))

    def _list(self, path: str) -> dict[str, Stat] | None:
        if (records := self._find(path, ["-maxdepth", "1"])) is None:
            return super()._list(path)
        if (top := records.pop(path, None)) is None or not stat.S_ISDIR(top.mode):
            return None
        self._stats |= records
        self._listings[path] = {split(entry)[1]: found for entry, found in records.items()}
        return dict(self._listings[path])

    def _load_tree(self, top: str, skip: Collection[str]) -> None:
        names = [word for name in skip for word in ("-name", re.sub(r"[][*?\\]", r"\\\g<0>", name), "-o")]
        pruned = ["(", "(", *names[:-1], ")", "-prune", "-o", "-name", "*", ")"] if names else []
        if (records := self._find(top, pruned)) is None:
            return super()._load_tree(top, skip)
        listings: dict[str, dict[str, Stat]] = {}
        for path, found in records.items():
            parent, name = split(path)
            if parent in listings:
                listings[parent][name] = self._stats[path] = found
            if stat.S_ISDIR(found.mode) and name not in skip and (path == top or parent in listings):
                listings[path] = {}
        self._listings |= listings
        return None

    def _read_link(self, path: str) -> str:
        answer = self._run(["readlink", path])
        return super()._read_link(path) if answer is None else os.fsdecode(_checked(answer, path)[:-1])

    def _open(self, path: str, found: Stat) -> File:
        if not found.inode or not self._session():
            return super()._open(path, found)
        if path in self._places:
            self._fetch_batch(self._places[path])
            if path in self._contents:
                return self.open(path)
        return FetchedFile(
            found, lambda offset, size: self._fetch(path, found, offset, size), self._archive.rest
        )

    def _fetch_batch(self, first: int) -> None:
        batch: dict[str, Stat] = {}
        length, size = 100, 0
        for path in self._expected[first : first + MAX_COMMAND]:
            length += len(os.fsencode(path))
            if length > MAX_COMMAND or size > WINDOW:
                break
            self._places.pop(path, None)
            if found := self._stats.get(path):
                batch[path[1:]] = found
                size += found.size + 3 * tarfile.BLOCKSIZE
        self._contents = {}
        if not (answer := self._run(["tar", "-cf", "-", "--no-recursion", "--", *batch], size + WINDOW)):
            return
        with suppress(tarfile.TarError), tarfile.open(fileobj=io.BytesIO(answer.output), mode="r:") as tar:
            for member in tar:
                # A file that shrinks is padded with zeros, and tar then fails.
                found = batch.get(member.name) if member.type == tarfile.REGTYPE and answer.ok else None
                if found and (member.size, member.mtime) == (found.size, found.mtime_ns // 10**9):
                    self._keep(f"/{member.name}", tar, member)

    def _fetch(self, path: str, found: Stat, offset: int, size: int) -> bytes:
        first, lead = divmod(offset, BLOCK)
        blocks = (lead + min(max(size, WINDOW), found.size - offset)) // BLOCK + 1
        answer = self._run(
            ["sh", "-c", READ, "sh", path, str(found.inode), str(first), str(blocks)], blocks * BLOCK
        )
        if answer is None:
            self._hidden(path)
            return self._archive.read(path, offset, size)
        if not answer.ok:
            raise OSError(errno.EIO, "it was replaced while being read, or cannot be read", path)
        return answer.output[lead:]
