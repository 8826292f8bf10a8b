"""The target as it would be if the session's files were copied over it, for git's readers to look at."""

import errno
from collections.abc import Iterable, Mapping, Set
from functools import cached_property
from itertools import islice
from stat import S_IFDIR, S_IFLNK, S_IFREG

from agentstated.archive.content import packing_order
from agentstated.archive.records import Entry
from agentstated.archive.session import Session
from agentstated.archive.state import State
from agentstated.fs.base import File, Filesystem, Stat, Write
from agentstated.paths import parents
from agentstated.redact.unsealer import Unsealer
from agentstated.restore.target import TargetItem, TargetScan

# What one request for many small files may hold.
_MAX_BATCH = 64 << 20
_TYPES = {"file": S_IFREG, "dir": S_IFDIR, "link": S_IFLNK}
_FOLDER = Stat(S_IFDIR | 0o755, 0, 0, 0, 0, 0, 0)
OBJECT_FOLDERS = ("objects", "lfs")


class SavedFilesystem(Filesystem):
    """Read-only. It follows none of the session's links."""

    tick_ns = 0

    def __init__(
        self,
        items: Mapping[str, TargetItem],
        git_folders: Set[str],
        whole: Set[str],
        session: Session,
        state: State,
        unsealer: Unsealer,
        fs: Filesystem,
        scan: TargetScan,
    ) -> None:
        """In the git folders that the session holds `whole`, only the target's objects show through."""
        self._items, self._git_folders, self._whole = dict(items), git_folders, whole
        self._session, self._state, self._unsealer = session, state, unsealer
        self._fs, self._scan = fs, scan
        self._batches: dict[tuple[str, bool], dict[str, bytes]] = {}

    def resolve(self, path: str) -> str:
        return path if path in self._items or path in self._children else self._scan.real(path)

    def stat(self, path: str) -> Stat | None:
        if item := self._items.get(path):
            return _stat(item.entry) if item.entry else None
        if path in self._children:
            return _FOLDER
        return self._scan.look(path)[1] if self._shows_through(path) else None

    def scan(self, path: str) -> dict[str, Stat] | None:
        theirs = self._scan.listing(path) if self._shows_through(path) else {}
        found = ((name, self.stat(f"{path}/{name}")) for name in {*theirs, *self._children.get(path, ())})
        return {name: stat for name, stat in found if stat}

    def open(self, path: str) -> File:
        item = self._items.get(path)
        if not item and self.stat(path) and path not in self._children:
            return self._fs.open(path)
        if not (item and item.entry and item.entry.type == "file") or self._state.thinned(item.entry):
            raise FileNotFoundError(errno.ENOENT, "it is missing", path)
        folder, is_object = self._place(path)
        if item.found and is_object and item.found.size == item.entry.size:
            # An object's name stands for its content.
            return self._fs.open(path)
        data = item.data if item.data is not None else self._batch(folder, is_object).get(path)
        return _SavedFile(item.entry, data, self._session, self._state, self._unsealer)

    def readlink(self, path: str) -> str:
        raise OSError(errno.EINVAL, "links are not followed", path)

    def write(self, steps: Iterable[Write]) -> list[tuple[str, str]]:
        raise OSError(errno.EROFS, "the session cannot be written to")

    @cached_property
    def _children(self) -> dict[str, set[str]]:
        children: dict[str, set[str]] = {}
        for path in (path for path, item in self._items.items() if item.entry):
            while path:
                path, _, name = path.rpartition("/")
                is_known = path in children
                children.setdefault(path, set()).add(name)
                if is_known:
                    break
        return children

    def _place(self, path: str) -> tuple[str, bool]:
        """The innermost git folder that holds the path, and whether it lies among the objects."""
        folder = next((parent for parent in parents(path) if parent in self._git_folders), "")
        return folder, bool(folder) and path[len(folder) + 1 :].partition("/")[0] in OBJECT_FOLDERS

    def _shows_through(self, path: str) -> bool:
        folder, is_object = self._place(path)
        return is_object or folder not in self._whole

    @cached_property
    def _groups(self) -> dict[tuple[str, bool], list[tuple[str, Entry]]]:
        groups: dict[tuple[str, bool], list[tuple[str, Entry]]] = {}
        for path, item in self._items.items():
            if (entry := item.entry) and entry.type == "file" and (place := self._place(path))[0]:
                groups.setdefault(place, []).append((path, entry))
        return groups

    def _batch(self, folder: str, is_object: bool) -> dict[str, bytes]:
        """A git folder's objects, or its other files, in one read: one by one, each would cost a request."""
        if (folder, is_object) not in self._batches:
            files, room = [], _MAX_BATCH
            for path, entry in sorted(self._groups.get((folder, is_object), ()), key=lambda f: f[1].size):
                room -= sum(size for _, size in entry.pieces)
                if room >= 0 and not self._state.thinned(entry):
                    files.append((path, entry))
            files.sort(key=lambda file: packing_order(file[1], self._state.places))
            pieces = self._session.read(self._state, (piece for _, entry in files for piece in entry.pieces))
            read = {path: b"".join(islice(pieces, len(entry.pieces))) for path, entry in files}
            self._batches[folder, is_object] = read
        return self._batches[folder, is_object]


class _SavedFile(File):
    def __init__(
        self, entry: Entry, data: bytes | None, session: Session, state: State, unsealer: Unsealer
    ) -> None:
        self.stat = _stat(entry)
        self._entry, self._data, self._unsealer = entry, data, unsealer
        self._stored = session.file(state, entry)

    def read(self, offset: int, size: int) -> bytes:
        data = self._stored.read(offset, size) if self._data is None else self._data[offset : offset + size]
        return self._unsealer.patch(self._entry, data, offset)

    def close(self) -> None:
        pass


def _stat(entry: Entry) -> Stat:
    return Stat(_TYPES[entry.type] | entry.mode, entry.size, entry.mtime_ns, 0, 0, 0, 0)
