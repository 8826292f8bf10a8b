"""A state's files as a read-only filesystem, so that git's readers can open a stored repository."""

import errno
from bisect import bisect_right
from collections.abc import Iterable
from itertools import accumulate, islice
from stat import S_IFDIR, S_IFLNK, S_IFREG

from agentstated.archive.cache import ByteCache
from agentstated.archive.content import packing_order
from agentstated.archive.records import Entry, Piece
from agentstated.archive.session import Session
from agentstated.archive.state import State
from agentstated.fs.base import File, Filesystem, Stat, Write
from agentstated.paths import parents, within

_CACHE_BYTES = 128 << 20
_TYPES = {"file": S_IFREG, "dir": S_IFDIR, "link": S_IFLNK}


class StoredFilesystem(Filesystem):
    """It holds one folder of the state, and follows no link."""

    tick_ns = 0

    def __init__(self, session: Session, state: State, folder: str) -> None:
        self._session, self._state, self._pieces = session, state, ByteCache(_CACHE_BYTES)
        stored = state.layout.stored(folder)
        self._entries = {state.layout.absolute(p): e for p, e in state.files.items() if within(p, stored)}
        self._children: dict[str, set[str]] = {}
        for path in self._entries:
            for inner in (path, *parents(path)):
                parent, _, name = inner.rpartition("/")
                self._children.setdefault(parent, set()).add(name)
        self._prefetch()

    def _prefetch(self) -> None:
        """Loose objects are many and small. One by one, each would cost a request."""
        entries = sorted(
            (e for e in self._entries.values() if not self._state.thinned(e)), key=lambda e: e.size
        )
        fitting = bisect_right(list(accumulate(entry.size for entry in entries)), _CACHE_BYTES // 2)
        ordered = sorted(islice(entries, fitting), key=lambda entry: packing_order(entry, self._state.places))
        pieces = [piece for entry in ordered for piece in entry.pieces]
        for (key, _), data in zip(pieces, self._session.read(self._state, pieces), strict=True):
            self._pieces.add(key, data)

    def piece(self, piece: Piece) -> bytes:
        if (data := self._pieces.get(piece[0])) is None:
            self._pieces.add(piece[0], data := b"".join(self._session.read(self._state, [piece])))
        return data

    def resolve(self, path: str) -> str:
        return path

    def stat(self, path: str) -> Stat | None:
        if entry := self._entries.get(path):
            return _stat(entry)
        return Stat(S_IFDIR | 0o755, 0, 0, 0, 0, 0, 0) if path in self._children else None

    def scan(self, path: str) -> dict[str, Stat] | None:
        names = self._children.get(path, ())
        return {name: stat for name in names if (stat := self.stat(f"{path}/{name}"))}

    def open(self, path: str) -> File:
        entry = self._entries.get(path)
        if not entry or entry.type != "file" or self._state.thinned(entry):
            raise FileNotFoundError(errno.ENOENT, "it is missing", path)
        return _File(self, entry)

    def readlink(self, path: str) -> str:
        raise OSError(errno.EINVAL, "links are not followed", path)

    def write(self, steps: Iterable[Write]) -> list[tuple[str, str]]:
        raise OSError(errno.EROFS, "the session cannot be written to")


class _File(File):
    def __init__(self, fs: StoredFilesystem, entry: Entry) -> None:
        self.stat, self._fs, self._pieces = _stat(entry), fs, entry.pieces
        self._starts = [0, *accumulate(size for _, size in entry.pieces)]

    def read(self, offset: int, size: int) -> bytes:
        end, parts = min(offset + size, self._starts[-1]), []
        while offset < end:
            index = bisect_right(self._starts, offset) - 1
            start = self._starts[index]
            parts.append(self._fs.piece(self._pieces[index])[offset - start : end - start])
            offset = self._starts[index + 1]
        return b"".join(parts)

    def close(self) -> None:
        pass


def _stat(entry: Entry) -> Stat:
    return Stat(_TYPES[entry.type] | entry.mode, entry.size, entry.mtime_ns, 0, 0, 0, 0)
