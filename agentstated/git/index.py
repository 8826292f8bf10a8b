"""Git's index, in versions 2 to 4, split or sparse."""

import os
import posixpath
import re
import struct
from collections.abc import Callable, Iterator
from itertools import zip_longest
from typing import NamedTuple

from agentstated.fs.base import Filesystem, Stat
from agentstated.git.parsing import MAX_PATH, Budget, UnreadableError, parsing, read_whole, varint

MAX_INDEX = 64 << 20
_MAX_ENTRIES = 1 << 20
_MAX_UNPACKED = 64
# What Python spends on a folder beside its name.
_FOLDER_OVERHEAD = 200
_STAT = struct.Struct(">10I")
_EXTENDED, _STAGE = 0x40, 0x30
_SKIP_WORKTREE, _INTENT_TO_ADD = 0x40, 0x20
_CACHED_TREE = re.compile(rb"([^\0/]{0,255})\0(-?\d{1,9}) (\d{1,9})\n")
_SECOND = 1_000_000_000


class IndexEntry(NamedTuple):
    mode: int
    id: str
    # In conflict, or only announced by `git add --intent-to-add`.
    unsettled: bool
    skip_worktree: bool
    # The file as git last saw it. Sizes and inodes are cut to 32 bits.
    size: int
    mtime_ns: int
    ctime_ns: int
    inode: int


class Index:
    """Paths are relative to the work tree. Entries stay packed, by folder, until they are asked for."""

    def __init__(self, fs: Filesystem, git_dir: str, id_size: int) -> None:
        """Raises `UnreadableError`."""
        self._id_size = id_size
        # Times, mode and size; the id; two pairs of flag bytes. A name and a NUL follow in `_packed`.
        self._fixed = _STAT.size + id_size + 4
        self._packed: dict[bytes, bytearray] = {}
        # Each folder that holds an entry at any depth, and whether one of them lacks the skip-worktree bit.
        self._folders: dict[bytes, bool] = {}
        self._budget = Budget(MAX_INDEX, "the index")
        # For the folders that were last asked about, where each name's entry lies.
        self._unpacked: dict[bytes, dict[bytes, int]] = {}
        self._cached_trees = b""
        with parsing("the index"):
            # Before the read, so that a rewrite in between makes entries look racy, and never settled.
            stat = fs.stat(f"{git_dir}/index")
            self._written_ns = stat.mtime_ns if stat else 0
            if stat:
                self._load(fs, git_dir)

    def get(self, path: str) -> IndexEntry | None:
        folder, _, name = os.fsencode(path).rpartition(b"/")
        at = self._names(folder).get(name) if folder in self._packed else None
        return None if at is None else self._entry(self._packed[folder], at)

    def has_folder(self, path: str) -> bool:
        return os.fsencode(path) in self._folders

    def skips(self, path: str) -> bool:
        """Whether the path, or all that it holds, has the skip-worktree bit."""
        if (checked_out := self._folders.get(os.fsencode(path))) is not None:
            return not checked_out
        return bool((entry := self.get(path)) and entry.skip_worktree)

    def __iter__(self) -> Iterator[tuple[str, IndexEntry]]:
        return self.entries()

    def entries(self, is_known: Callable[[str, str], bool] | None = None) -> Iterator[tuple[str, IndexEntry]]:
        """A path in conflict comes once for each side. `is_known(folder, tree id)` passes over a folder."""
        passed_over = self._passed_over(is_known) if is_known else ()
        for folder, packed in self._packed.items():
            for name, at in () if folder in passed_over else self._records(packed):
                yield os.fsdecode(posixpath.join(folder, name)), self._entry(packed, at)

    def same_entries(self, other: "Index") -> bool:
        """Whether both stage the same, whatever they cache about files."""
        pairs = zip_longest(self, other)
        return all(a and b and (a[0], a[1][:4]) == (b[0], b[1][:4]) for a, b in pairs)

    def is_fresh(self, entry: IndexEntry, stat: Stat) -> bool:
        """Whether the file is untouched since git hashed it. Only its ctime can show that."""
        cached = (entry.size, entry.mtime_ns, entry.ctime_ns, entry.inode)
        found = (stat.size & 0xFFFFFFFF, stat.mtime_ns, stat.ctime_ns, stat.inode & 0xFFFFFFFF)
        # Git's "racy" case: a second write in the clock tick of the first leaves the same times.
        racy = max(entry.mtime_ns, entry.ctime_ns) >= self._written_ns
        return cached == found and bool(stat.ctime_ns) and not racy and not entry.unsettled

    def _entry(self, packed: bytearray, at: int) -> IndexEntry:
        ctime, ctime_ns, mtime, mtime_ns, _, inode, mode, _, _, size = _STAT.unpack_from(packed, at)
        flags = at + self._fixed - 4
        unsettled = bool(packed[flags] & _STAGE or packed[flags + 2] & _INTENT_TO_ADD)
        skipped = bool(packed[flags + 2] & _SKIP_WORKTREE)
        times = (mtime * _SECOND + mtime_ns, ctime * _SECOND + ctime_ns)
        return IndexEntry(
            mode, packed[at + _STAT.size : flags].hex(), unsettled, skipped, size, *times, inode
        )

    def _records(self, packed: bytearray) -> Iterator[tuple[bytes, int]]:
        at = 0
        while at < len(packed):
            end = packed.index(0, at + self._fixed)
            yield bytes(packed[at + self._fixed : end]), at
            at = end + 1

    def _names(self, folder: bytes) -> dict[bytes, int]:
        if (names := self._unpacked.pop(folder, None)) is None:
            names = {}
            for name, at in self._records(self._packed[folder]):
                names.setdefault(name, at)
            if len(self._unpacked) >= _MAX_UNPACKED:
                del self._unpacked[next(iter(self._unpacked))]
        self._unpacked[folder] = names
        return names

    def _passed_over(self, is_known: Callable[[str, str], bool]) -> set[bytes]:
        """The folders whose tree, as the index caches it, is known. Trees are listed parents first."""
        data, at, known = self._cached_trees, 0, set[bytes]()
        # For each tree that is still to come, its parent's path with a slash, and whether that is known.
        pending = [(b"", False)]
        budget = Budget(MAX_INDEX, "the index")
        while pending and (found := _CACHED_TREE.match(data, at)):
            parent, is_passed = pending.pop()
            folder, at, children = parent + found[1], found.end(), int(found[3])
            budget.spend(len(folder) + _FOLDER_OVERHEAD + 8 * children)
            if not found[2].startswith(b"-"):
                tree, at = data[at : at + self._id_size], at + self._id_size
                is_passed = is_passed or is_known(os.fsdecode(folder), tree.hex())
            if is_passed:
                known.add(folder)
            pending += [(folder + b"/" if folder else b"", is_passed)] * children
        return known

    def _load(self, fs: Filesystem, git_dir: str) -> None:
        extensions: dict[bytes, bytes] = {}
        # A split index begins with nameless entries, which replace some of the shared index's.
        replacements = []
        for path, fixed in self._parse(read_whole(fs, f"{git_dir}/index", MAX_INDEX), extensions):
            if path:
                self._add(path, fixed)
            else:
                self._budget.spend(2 * len(fixed))
                replacements.append(fixed)
        self._cached_trees = extensions.get(b"TREE", b"")
        link = extensions.get(b"link", b"")
        if not any(shared := link[: self._id_size]):
            return
        deleted, end = _bitmap(link, self._id_size)
        replaced, _ = _bitmap(link, end)
        replacements.reverse()
        data = read_whole(fs, f"{git_dir}/sharedindex.{shared.hex()}", MAX_INDEX)
        for place, (path, fixed) in enumerate(self._parse(data, {})):
            current = replacements.pop() if _is_set(replaced, place) else fixed
            if not _is_set(deleted, place):
                self._add(path, current)

    def _parse(self, data: bytes, extensions: dict[bytes, bytes]) -> Iterator[tuple[bytes, bytes]]:
        """Each entry's path and fixed part. Fills in `extensions` at the end."""
        signature, version, count = struct.unpack_from(">4sII", data)
        if signature != b"DIRC":
            raise ValueError("not an index")
        if version not in (2, 3, 4):
            raise UnreadableError(f"the index has the unknown version {version}")
        at, path, flags = 12, b"", self._fixed - 4
        for _ in range(count):
            if data[at + flags] & _EXTENDED:
                start = at + self._fixed
                fixed = data[at:start]
            else:
                start = at + flags + 2
                fixed = data[at:start] + b"\0\0"
            if version == 4:
                dropped, start = varint(data, start)
                end = data.index(0, start)
                path, at = path[: len(path) - dropped] + data[start:end], end + 1
            else:
                end = data.index(0, start)
                path, at = data[start:end], at + ((end - at + 8) & ~7)
            if len(path) > MAX_PATH:
                raise UnreadableError(f"the index has a path of over {MAX_PATH:,} bytes")
            yield path, fixed
        while at < len(data) - self._id_size:
            name, size = struct.unpack_from(">4sI", data, at)
            self._budget.spend(_FOLDER_OVERHEAD)
            if name in (b"link", b"TREE"):
                extensions[name] = data[at + 8 : at + 8 + size]
            elif name != b"sdir" and not name[:1].isupper():
                # Only an extension that starts with a capital may be passed over.
                raise UnreadableError(f"the index has the unknown extension {name.decode('latin-1')!r}")
            at += 8 + size
        if at != len(data) - self._id_size:
            raise ValueError("cut short")

    def _add(self, path: bytes, fixed: bytes) -> None:
        # A sparse index names a whole folder, with a slash at its end.
        folder, _, name = path.rstrip(b"/").rpartition(b"/")
        self._budget.spend(len(fixed) + len(name))
        if (packed := self._packed.get(folder)) is None:
            packed = self._packed[folder] = bytearray()
        packed += fixed + name + b"\0"
        checked_out = not fixed[-2] & _SKIP_WORKTREE
        while folder and self._folders.get(folder) not in (True, checked_out):
            self._budget.spend(len(folder) + _FOLDER_OVERHEAD)
            self._folders[folder] = checked_out
            folder = folder.rpartition(b"/")[0]


def _bitmap(data: bytes, at: int) -> tuple[bytearray, int]:
    """The bits of an EWAH-compressed bitmap, lowest first, and where it ends."""
    _, words = struct.unpack_from(">II", data, at)
    at, end = at + 8, at + 8 + 8 * words
    bits, budget = bytearray(), Budget(_MAX_ENTRIES // 64, "the split index")
    while at < end:
        (marker,) = struct.unpack_from(">Q", data, at)
        run, literals = marker >> 1 & 0xFFFFFFFF, marker >> 33
        budget.spend(max(run + literals, 1))
        bits += (b"\xff" if marker & 1 else b"\0") * (8 * run)
        bits += struct.pack(f"<{literals}Q", *struct.unpack_from(f">{literals}Q", data, at + 8))
        at += 8 + 8 * literals
    return bits, end + 4


def _is_set(bits: bytearray, place: int) -> bool:
    return place >> 3 < len(bits) and bool(bits[place >> 3] >> (place & 7) & 1)
