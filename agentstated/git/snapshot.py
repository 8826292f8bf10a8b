"""The files that a fresh checkout of a commit would write."""

import hashlib
import os
from collections.abc import Callable, Iterator, Mapping
from stat import S_IFDIR, S_ISDIR, S_ISLNK, S_ISREG

from agentstated.fs.base import File, Filesystem, Stat
from agentstated.git.attributes import MAX_RULES, Attributes, Conversion, lfs_pointer, with_line_endings
from agentstated.git.config import Config
from agentstated.git.index import Index
from agentstated.git.objects import MAX_OBJECT, GitObjects, TreeEntry, blob_id
from agentstated.git.parsing import UnreadableError, read_whole

_MAX_CACHED_ENTRIES = 20_000
_CHUNK = 1 << 20


class Snapshot:
    """Paths are absolute. Trees are read when they are asked for, and few are kept."""

    def __init__(
        self,
        fs: Filesystem,
        top: str,
        common: str,
        commit: str,
        config: Config,
        objects: GitObjects,
        index: Callable[[], Index | None],
    ) -> None:
        """Raises `UnreadableError`."""
        self.commit, self._fs, self._common, self._objects, self._index = commit, fs, common, objects, index
        self._prefix = top.rstrip("/") + "/"
        self.is_sparse = config.is_true("core.sparsecheckout")
        self._top = TreeEntry(S_IFDIR, objects.commit(commit).tree)
        self._root = objects.tree(self._top.id)
        self._trees: dict[str, dict[str, TreeEntry]] = {}
        self._cached = 0
        overrides = read_whole(fs, f"{common}/info/attributes", MAX_RULES)
        self._attributes = Attributes(self._attributes_in, overrides, config)
        # What decides on conversions, beside the commit itself.
        self.settings = (overrides, config.get("core.autocrlf"), config.get("core.eol"))

    def listing(self, folder: str) -> Mapping[str, TreeEntry] | None:
        """None where the commit has no folder, has a submodule, or cannot be read."""
        if not f"{folder}/".startswith(self._prefix):
            return None
        inside = folder[len(self._prefix) :]
        try:
            entries = self._tree(inside)
        except UnreadableError:
            return None
        if entries is None or not self.is_sparse:
            return entries
        if self._is_left_out(inside):
            return None
        start, index = f"{inside}/" if inside else "", self._index()
        return {name: entry for name, entry in entries.items() if not (index and index.skips(start + name))}

    def entry(self, path: str) -> TreeEntry | None:
        """What the commit has at this path, even if a sparse checkout leaves it out."""
        try:
            return self._entry(path[len(self._prefix) :]) if path.startswith(self._prefix) else None
        except UnreadableError:
            return None

    def holds(self, path: str, stat: Stat) -> bool:
        """Whether a checkout would write exactly this file or link, whatever its permissions."""
        if (known := self.holds_unread(path, stat)) is not None:
            return known
        return self.matches(path, stat)

    def holds_unread(self, path: str, stat: Stat) -> bool | None:
        """As `holds`, or None if that takes reading the file."""
        entry, inside = self.entry(path), path[len(self._prefix) :]
        if not entry or not _same_type(entry, stat) or self._is_left_out(inside):
            return False
        try:
            conversion = self._conversion(inside, entry)
        except UnreadableError:
            return False
        if conversion is Conversion.UNKNOWN:
            return False
        # Where line endings are converted, different files give the same id.
        is_exact = conversion in (Conversion.NONE, Conversion.LFS)
        return True if is_exact and self._is_cached(inside, entry, stat) else None

    def is_unmodified(self, path: str, stat: Stat) -> bool:
        """Whether `git status` would pass over the file. Filters and line endings may make it differ."""
        entry = self.entry(path)
        is_cached = entry is not None and self._is_cached(path[len(self._prefix) :], entry, stat)
        return is_cached or self.matches(path, stat)

    def leaves_out(self, path: str) -> bool:
        """Whether the path lies outside a sparse checkout."""
        return self._is_left_out(path[len(self._prefix) :])

    def matches(self, path: str, stat: Stat) -> bool:
        """Whether the file or link has the commit's content, by reading it."""
        entry = self.entry(path)
        if not entry or not _same_type(entry, stat):
            return False
        try:
            if S_ISLNK(stat.mode):
                return _is_blob(os.fsencode(self._fs.readlink(path)), entry)
            conversion = self._conversion(path[len(self._prefix) :], entry)
            with self._fs.open(path) as file:
                return self._has_content(file, entry, conversion)
        except (OSError, UnreadableError):
            # The caller then reads the file itself, and reports what goes wrong.
            return False

    def original(self, path: str, limit: int = MAX_OBJECT) -> bytes | None:
        """What a checkout would write as this file, or as this link's target."""
        entry = self.entry(path)
        if not entry or not (S_ISREG(entry.mode) or S_ISLNK(entry.mode)):
            return None
        try:
            conversion = self._conversion(path[len(self._prefix) :], entry)
            if conversion is Conversion.UNKNOWN:
                return None
            blob = self._objects.read(entry.id, limit).data
            if conversion is Conversion.LFS and (pointer := lfs_pointer(blob)):
                content = read_whole(self._fs, f"{self._common}/{pointer.path}", limit)
                return content if hashlib.sha256(content).hexdigest() == pointer.sha256 else None
        except UnreadableError:
            return None
        return with_line_endings(blob, conversion)

    def conversion(self, path: str) -> Conversion:
        entry = self.entry(path)
        try:
            return self._conversion(path[len(self._prefix) :], entry) if entry else Conversion.NONE
        except UnreadableError:
            return Conversion.UNKNOWN

    def _is_cached(self, inside: str, entry: TreeEntry, stat: Stat) -> bool:
        index = self._index() if stat.ctime_ns else None
        cached = index.get(inside) if index else None
        return bool(index and cached and cached.id == entry.id and index.is_fresh(cached, stat))

    def _has_content(self, file: File, entry: TreeEntry, conversion: Conversion) -> bool:
        size = file.stat.size
        if conversion in (Conversion.CRLF, Conversion.CRLF_IF_TEXT):
            if size > MAX_OBJECT:
                return False
            data = file.read(0, size)
            blobs = (data.replace(b"\r\n", b"\n"), data)
            return any(_is_blob(b, entry) and with_line_endings(b, conversion) == data for b in blobs)
        if conversion is Conversion.LFS:
            pointer = lfs_pointer(self._objects.read(entry.id).data)
            digest = hashlib.sha256()
            if pointer and pointer.size == size:
                for chunk in _chunks(file):
                    digest.update(chunk)
                if digest.hexdigest() == pointer.sha256:
                    return True
            # Without git-lfs, a checkout writes the pointer itself.
        return (
            conversion is not Conversion.UNKNOWN
            and blob_id(_chunks(file), size, len(entry.id) // 2) == entry.id
        )

    def _conversion(self, inside: str, entry: TreeEntry) -> Conversion:
        return self._attributes.conversion(inside) if S_ISREG(entry.mode) else Conversion.NONE

    def _is_left_out(self, inside: str) -> bool:
        index = self._index() if self.is_sparse else None
        while index and inside:
            if index.skips(inside):
                return True
            inside = inside.rpartition("/")[0]
        return False

    def _attributes_in(self, folder: str) -> bytes:
        entry = (self._tree(folder) or {}).get(".gitattributes")
        return self._objects.read(entry.id, MAX_RULES).data if entry and S_ISREG(entry.mode) else b""

    def _entry(self, inside: str) -> TreeEntry | None:
        folder, _, name = inside.rpartition("/")
        return (self._tree(folder) or {}).get(name) if name else self._top

    def _tree(self, folder: str) -> dict[str, TreeEntry] | None:
        missing = []
        while folder and folder not in self._trees:
            missing.append(folder)
            folder = folder.rpartition("/")[0]
        entries = self._trees[folder] if folder else self._root
        for folder in reversed(missing):
            entry = entries.get(folder.rpartition("/")[2])
            if not entry or not S_ISDIR(entry.mode):
                return None
            entries = self._objects.tree(entry.id)
            self._remember(folder, entries)
        return entries

    def _remember(self, folder: str, entries: dict[str, TreeEntry]) -> None:
        if self._cached > _MAX_CACHED_ENTRIES:
            # A walk comes back to the parents, and a large one would be parsed again for each subfolder.
            self._trees = {f: tree for f, tree in self._trees.items() if folder.startswith(f"{f}/")}
            self._cached = 0
            if sum(map(len, self._trees.values())) > 25 * _MAX_CACHED_ENTRIES:
                raise UnreadableError("the trees along one path are too large")
        self._trees[folder] = entries
        self._cached += len(entries) + 1


def _same_type(entry: TreeEntry, stat: Stat) -> bool:
    return S_ISLNK(stat.mode) if S_ISLNK(entry.mode) else S_ISREG(entry.mode) and S_ISREG(stat.mode)


def _is_blob(data: bytes, entry: TreeEntry) -> bool:
    return blob_id([data], len(data), len(entry.id) // 2) == entry.id


def _chunks(file: File) -> Iterator[bytes]:
    for offset in range(0, file.stat.size, _CHUNK):
        yield file.read(offset, min(_CHUNK, file.stat.size - offset))
