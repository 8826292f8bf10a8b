"""The ignore rules of a work tree."""

import posixpath
from contextlib import suppress

from agentstated.fs.base import Filesystem
from agentstated.git.config import MAX_CONFIG, Config
from agentstated.git.parsing import UnreadableError, read_whole
from agentstated.git.patterns import IgnoreRules, lines_of

# For the files that apply to one folder, together.
_MAX_IN_FORCE = 1 << 20
_MAX_CACHED = 4 << 20
_FOLDER_OVERHEAD = 100

# The files in force, innermost first: the length of each one's folder, its size, and its rules.
_InForce = tuple[tuple[int, int, IgnoreRules], ...]


class Ignores:
    """Paths are relative to the top. Where a file of rules cannot be read, those outside it do not apply."""

    def __init__(self, fs: Filesystem, top: str, common: str, home: str) -> None:
        self._fs, self._top = fs, top
        configs = [posixpath.join(home, name) for name in (".config/git/config", ".gitconfig") if home]
        excludes = posixpath.join(home, ".config/git/ignore") if home else ""
        for path in (*configs, f"{common}/config"):
            with suppress(UnreadableError):
                excludes = Config(read_whole(fs, path, MAX_CONFIG)).get("core.excludesfile") or excludes
        if excludes.startswith("~/"):
            excludes = posixpath.join(home, excludes[2:]) if home else ""
        named = [posixpath.normpath(posixpath.join(top, excludes))] if excludes else []
        self.user_files = (*configs, *named)
        self._root: _InForce = ()
        for path in (*named, f"{common}/info/exclude", posixpath.join(top, ".gitignore")):
            self._root = self._with_file(self._root, path, 0)
        # None for a folder that is itself ignored.
        self._folders: dict[str, _InForce | None] = {}
        self._cached = 0

    def match(self, path: str, is_dir: bool) -> bool:
        in_force = self._in_force(path.rpartition("/")[0])
        return in_force is None or _verdict(in_force, path, is_dir)

    def _in_force(self, folder: str) -> _InForce | None:
        missing = []
        while folder and folder not in self._folders:
            missing.append(folder)
            folder = folder.rpartition("/")[0]
        found = self._folders[folder] if folder else self._root
        for folder in reversed(missing):
            if found is None or _verdict(found, folder, True):
                found = None
            else:
                found = self._with_file(
                    found, posixpath.join(self._top, folder, ".gitignore"), len(folder) + 1
                )
            if self._cached > _MAX_CACHED:
                # A walk comes back to the parents, whose rules would be compiled again for each subfolder.
                self._folders = {f: rules for f, rules in self._folders.items() if folder.startswith(f"{f}/")}
                self._cached = 0
            own = found[0][1] if found and found[0][0] > len(folder) else 0
            self._cached += len(folder) + _FOLDER_OVERHEAD + 4 * own
            self._folders[folder] = found
        return found

    def _with_file(self, outer: _InForce, path: str, start: int) -> _InForce:
        try:
            data = read_whole(self._fs, path, _MAX_IN_FORCE - sum(size for _, size, _ in outer))
        except UnreadableError:
            # It may hold a "!" pattern that takes a file back.
            return ()
        return ((start, len(data), IgnoreRules(lines_of(data))), *outer) if data else outer


def _verdict(in_force: _InForce, path: str, is_dir: bool) -> bool:
    for start, _, rules in in_force:
        if (verdict := rules.match(path[start:], is_dir)) is not None:
            return verdict
    return False
