"""A repository's refs and their logs, kept as files or as reftables."""

import os
from collections.abc import Iterator
from stat import S_ISDIR

from agentstated import regex
from agentstated.fs.base import Filesystem
from agentstated.git.parsing import Budget, first_line, object_id, parsing, read_whole
from agentstated.git.reftable import SYMBOLIC, LogEntry, Table

MAX_REFS_FILE = 32 << 20
_MAX_MEMORY = 64 << 20
_ENTRY_OVERHEAD = 200
# A file costs more to read than a line, so at most about 60,000 refs can be loose.
_FILE_COST = 1024
_PACKED = regex.lazy(rb"([0-9a-f]{40}(?:[0-9a-f]{24})?) (refs/[^\s]{1,4096})")
_LOGGED = regex.lazy(
    rb"([0-9a-f]{40,64}) ([0-9a-f]{40,64}) ([^<]*+)<([^>]*+)> (\d{1,18}) ([-+]\d{4})(?:\t(.*))?"
)
# A ref's name becomes a path.
_BAD_NAME = regex.lazy(r"/\.|//|[\0-\x20]|/$|\.lock$")
# Beside these, FETCH_HEAD and MERGE_HEAD are lists, and files in either form.
_ROOT_REFS = ("HEAD", "ORIG_HEAD", "CHERRY_PICK_HEAD", "REVERT_HEAD", "REBASE_HEAD", "BISECT_HEAD")
_OWN = ("refs/bisect/", "refs/worktree/", "refs/rewritten/")


def is_shared(name: str) -> bool:
    """Whether all the work trees of a repository see the same ref by this name."""
    return name.startswith("refs/") and not name.startswith(_OWN)


def _is_name(name: str) -> bool:
    return name in _ROOT_REFS or (name.startswith("refs/") and not _BAD_NAME.search(name))


class Refs:
    """The refs that one work tree sees. Nothing is cached, and each method may raise `UnreadableError`."""

    def __init__(self, fs: Filesystem, git_dir: str, common: str, reftable: bool) -> None:
        self._fs, self._git_dir, self._common, self.reftable = fs, git_dir, common, reftable

    def of(self, git_dir: str) -> "Refs":
        """Those that another work tree of the repository sees."""
        return Refs(self._fs, git_dir, self._common, self.reftable)

    def folder_of(self, name: str) -> str:
        return self._common if is_shared(name) else self._git_dir

    def value(self, name: str) -> str:
        """An id, "ref: NAME", or nothing."""
        if not _is_name(name):
            return ""
        if self.reftable:
            return self._stacked(self.folder_of(name)).get(name, "")
        return first_line(self._fs, f"{self.folder_of(name)}/{name}") or self.packed().get(name, "")

    def resolve(self, name: str) -> str:
        """The id that a ref leads to, or nothing."""
        value = SYMBOLIC + name
        for _ in range(5):
            if value.startswith(SYMBOLIC):
                value = self.value(value.removeprefix(SYMBOLIC))
        return object_id(value)

    def values(self) -> dict[str, str]:
        """HEAD, its like, and each ref under refs/, with its id or "ref: NAME"."""
        found = {} if self.reftable else self.packed()
        for folder in dict.fromkeys((self._common, self._git_dir)):
            held = self._stacked(folder) if self.reftable else self._loose(folder)
            found.update((name, value) for name, value in held.items() if self.folder_of(name) == folder)
        valid = ((name, value) for name, value in found.items() if _is_name(name))
        return {name: value for name, value in valid if object_id(value) or _is_symbolic(value)}

    def logs(self, only: str | None = None) -> dict[str, list[LogEntry]]:
        """By ref, oldest first."""
        found: dict[str, list[LogEntry]] = {}
        for folder in dict.fromkeys((self._common, self._git_dir)):
            held = self._stacked_logs(folder) if self.reftable else self._loose_logs(folder, only)
            for name, entry in held:
                if only in (None, name) and self.folder_of(name) == folder and _is_name(name):
                    found.setdefault(name, []).append(entry)
        return found

    def packed(self) -> dict[str, str]:
        budget = Budget(_MAX_MEMORY, "packed-refs")
        lines = _lines(read_whole(self._fs, f"{self._common}/packed-refs", MAX_REFS_FILE), budget)
        return {os.fsdecode(found[2]): found[1].decode() for found in map(_PACKED.fullmatch, lines) if found}

    def tables(self, folder: str) -> dict[str, Table]:
        """The stack in a git folder, oldest first."""
        budget, tables = Budget(_MAX_MEMORY, "the reftable"), {}
        with parsing("the reftable"):
            for name in os.fsdecode(read_whole(self._fs, f"{folder}/reftable/tables.list", 1 << 16)).split():
                if "/" in name or "\0" in name:
                    raise ValueError("not a file name")
                data = read_whole(self._fs, f"{folder}/reftable/{name}", MAX_REFS_FILE)
                budget.spend(len(data))
                tables[name] = Table(data, budget)
        return tables

    def _stacked(self, folder: str) -> dict[str, str]:
        with parsing("the reftable"):
            return {name: value for table in self.tables(folder).values() for name, value in table.refs()}

    def _stacked_logs(self, folder: str) -> Iterator[tuple[str, LogEntry]]:
        with parsing("the reftable"):
            tables = self.tables(folder).values()
            entries = {(update, name): entry for table in tables for name, update, entry in table.logs()}
        for key in sorted(entries):
            # An entry from nothing to nothing only says that the log exists.
            if (entry := entries[key]) and (entry.old + entry.new).strip("0"):
                yield key[1], entry

    def _loose(self, folder: str) -> dict[str, str]:
        names = self._names(folder, Budget(_MAX_MEMORY, "the refs folder"))
        return {name: first_line(self._fs, f"{folder}/{name}") for name in names}

    def _loose_logs(self, folder: str, only: str | None) -> Iterator[tuple[str, LogEntry]]:
        budget = Budget(_MAX_MEMORY, "the reflog")
        for name in [only] if only else self._names(f"{folder}/logs", budget):
            for line in _lines(read_whole(self._fs, f"{folder}/logs/{name}", MAX_REFS_FILE), budget):
                if found := _LOGGED.fullmatch(line):
                    old, new, who, email, time, zone, message = found.groups(b"")
                    ids = (old.decode(), new.decode())
                    yield name, LogEntry(*ids, who.rstrip(b" "), email, int(time), int(zone), message)

    def _names(self, folder: str, budget: Budget) -> Iterator[str]:
        yield from _ROOT_REFS
        pending = ["refs"]
        while pending:
            parent = pending.pop()
            with parsing(f"{folder}/{parent}"):
                entries = self._fs.scan(f"{folder}/{parent}") or {}
            for name, stat in entries.items():
                budget.spend(_FILE_COST + len(parent))
                if S_ISDIR(stat.mode):
                    pending.append(f"{parent}/{name}")
                else:
                    yield f"{parent}/{name}"


def log_line(entry: LogEntry) -> bytes:
    """An entry as a file under logs/ holds it."""
    who = b"%s <%s> %d %+05d" % (entry.name, entry.email, entry.time, entry.zone)
    return (
        f"{entry.old} {entry.new} ".encode() + who + (b"\t" + entry.message if entry.message else b"") + b"\n"
    )


def _is_symbolic(value: str) -> bool:
    return value.startswith(SYMBOLIC) and _is_name(value.removeprefix(SYMBOLIC))


def _lines(data: bytes, budget: Budget) -> list[bytes]:
    budget.spend(len(data) + _ENTRY_OVERHEAD * data.count(b"\n"))
    return data.split(b"\n")
