"""Follows symlinks for code that only names paths. Whoever then reads one meets any error, and reports it."""

import posixpath
from stat import S_ISDIR

from agentstated.fs.base import Filesystem


class Resolver:
    def __init__(self, fs: Filesystem) -> None:
        self._fs = fs
        self._folders: dict[str, str] = {}

    def real(self, path: str) -> str:
        """With the symlinks in its parents followed. Those are cached: through a shell they are slow."""
        folder, name = posixpath.split(path)
        if folder not in self._folders:
            self._folders[folder] = self.resolve(folder)
        return posixpath.join(self._folders[folder], name)

    def resolve(self, path: str) -> str:
        try:
            return path and self._fs.resolve(path)
        except OSError:
            return path

    def is_folder(self, path: str) -> bool:
        try:
            stat = self._fs.stat(self._fs.resolve(path))
        except OSError:
            return False
        return bool(stat and S_ISDIR(stat.mode))
