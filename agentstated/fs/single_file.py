"""Bytes in memory, offered as a file or a symlink to code that reads through a `Filesystem`."""

import errno
import os
from collections.abc import Iterable

from agentstated.fs.base import File, Filesystem, Stat, Write


class MemoryFile(File):
    def __init__(self, data: bytes, stat: Stat) -> None:
        self._data, self.stat = data, stat

    def read(self, offset: int, size: int) -> bytes:
        return self._data[offset : offset + size]

    def close(self) -> None:
        """It holds no file descriptor."""


class SingleFile(Filesystem):
    """It holds one path, and cannot be written."""

    tick_ns = 0

    def __init__(self, path: str, mode: int, data: bytes) -> None:
        self._path, self._file = path, MemoryFile(data, Stat(mode, len(data), 0, 0, 0, 0, 0))

    def resolve(self, path: str) -> str:
        return path

    def stat(self, path: str) -> Stat | None:
        return self._file.stat if path == self._path else None

    def scan(self, path: str) -> None:
        return None

    def open(self, path: str) -> File:
        if path != self._path:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
        return self._file

    def readlink(self, path: str) -> str:
        return os.fsdecode(self.open(path).read(0, self._file.stat.size))

    def write(self, steps: Iterable[Write]) -> list[tuple[str, str]]:
        return [(step.path, os.strerror(errno.EROFS)) for step in steps]
