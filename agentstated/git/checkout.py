"""A git checkout inside a container, read as plain files. Git itself is never run."""

import posixpath
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from stat import S_ISDIR
from typing import TYPE_CHECKING, Self

from agentstated.fs.base import Filesystem
from agentstated.paths import within

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec

    from agentstated.git.objects import GitObjects, Tracked

_LINE = 4096
_MAX_IGNORE = 256 << 10
_MAX_PACKED_REFS = 32 << 20
_MAX_REFS = 50_000
# Matching takes time that grows with a name's length to the power of a pattern's wildcards.
_MAX_WILDCARDS = 4
_ID = re.compile(r"[0-9a-f]{40}(?:[0-9a-f]{24})?")
_PACKED_REF = re.compile(r"(?m)^([0-9a-f]{40}(?:[0-9a-f]{24})?) (refs/\S+)$")
# What git rebuilds, what a remote holds, and what would run code.
_UNNEEDED = re.compile(
    r"(?:^|/)(?:hooks/|lfs/|objects/info/(?!alternates)|objects/pack/(?:multi-pack-index|tmp_|.*\.bitmap$))"
)


def is_lock(path: str) -> bool:
    """Whether a file in a git folder only says that git is at work there."""
    return path.endswith((".lock", "/gc.pid"))


def packed_refs(data: bytes) -> dict[str, str]:
    return {name: target for target, name in _PACKED_REF.findall(data.decode(errors="surrogateescape"))}


def object_id(text: str) -> str:
    """The text if it is an object's id, else nothing."""
    return text if _ID.fullmatch(text) else ""


class Checkout:
    """Whatever cannot be read errs towards capturing: it is needed, and not ignored."""

    def __init__(self, fs: Filesystem, top: str, git_dir: str) -> None:
        self._fs = fs
        self.top, self.git_dir = top, git_dir
        self.common = _pointed(fs, git_dir, _line(fs, f"{git_dir}/commondir")) or git_dir
        self.folders: tuple[str, ...] = tuple(dict.fromkeys((git_dir, self.common)))
        holder, name = posixpath.split(self.common)
        self.main = top if self.common == git_dir else holder if name == ".git" else self.common
        self._rules: dict[str, GitIgnoreSpec | None] = {}
        self._matched_folders: dict[str, bool] = {}

    @classmethod
    def find(cls, fs: Filesystem, work: str) -> Self | None:
        """The repository at or above `work`."""
        top = work
        while True:
            marker = posixpath.join(top, ".git")
            link = _line(fs, marker)
            git_dir = _pointed(fs, top, link[8:] if link.startswith("gitdir: ") else marker)
            if git_dir and _is_ref(_line(fs, f"{git_dir}/HEAD")):
                found = cls(fs, top, git_dir)
                if found._is_plausible():
                    return found
            top, name = posixpath.split(top)
            if not name:
                return None

    def _is_plausible(self) -> bool:
        """Its folders are captured whole, so a stray pointer must not name just any folder."""
        inside = self.common == self.git_dir or _is_ref(_line(self._fs, f"{self.common}/HEAD"))
        return inside and "/" not in self.folders

    def head(self) -> str:
        """The commit that is checked out, or nothing."""
        value = _line(self._fs, f"{self.git_dir}/HEAD")
        for _ in range(5):
            name = value.removeprefix("ref: ")
            if not name.startswith("refs/") or ".." in name:
                break
            value = _line(self._fs, f"{self.common}/{name}") or self._packed().get(name, "")
        return object_id(value)

    def refs(self) -> dict[str, str]:
        """Each ref that names an object directly."""
        loose = {name: object_id(_line(self._fs, f"{self.common}/{name}")) for name in self._loose_refs()}
        return {name: target for name, target in (self._packed() | loose).items() if target}

    def needs(self, path: str) -> bool:
        """Whether a fresh clone could lack this file of the git folders, however old it is."""
        folder = next((folder for folder in self.folders if within(path, folder)), None)
        if folder is None or is_lock(path):
            return False
        inside = path[len(folder) + 1 :]
        if not inside.startswith(("refs/", "logs/")) and _UNNEEDED.search(inside):
            return False
        if inside.startswith("objects/pack/") and self._unpushed_packs is not None:
            return posixpath.splitext(path)[0] in self._unpushed_packs
        return True

    def ignored(self, path: str, is_dir: bool) -> bool:
        """Whether git ignores the path. A tracked file, or a folder that holds one, is never ignored."""
        if path == self.top or not within(path, self.top) or any(within(path, f) for f in self.folders):
            return False
        inside = path[len(self.top) :].lstrip("/")
        if not self._matched(inside, is_dir):
            return False
        return self.index is not None and inside not in self.index and inside not in self._tracked_folders

    def missing(self) -> list[str]:
        """The tracked files that the work tree lacks. No scan finds those deleted before the first one."""
        folders: dict[str, list[str]] = {}
        for inside in self.index or ():
            if ".." not in inside.split("/"):
                folder, name = posixpath.split(posixpath.join(self.top, inside.lstrip("/")))
                folders.setdefault(folder, []).append(name)
        gone: list[str] = []
        for folder, names in folders.items():
            with suppress(OSError):
                entries = self._fs.scan(folder) or {}
                gone += (posixpath.join(folder, name) for name in names if name not in entries)
        return gone

    def forget(self) -> None:
        self._rules.clear()
        self._matched_folders.clear()
        for cached in ("objects", "index", "_tracked_folders", "_unpushed_packs"):
            self.__dict__.pop(cached, None)

    @cached_property
    def objects(self) -> "GitObjects":
        from agentstated.git.objects import GitObjects

        return GitObjects(self._fs, f"{self.common}/objects")

    @cached_property
    def index(self) -> "Tracked | None":
        """None if it cannot be read."""
        from agentstated.git.objects import read_index

        return read_index(self._fs, f"{self.git_dir}/index")

    @cached_property
    def _tracked_folders(self) -> set[str]:
        folders: set[str] = set()
        for path in self.index or ():
            while (path := path.rpartition("/")[0]) and path not in folders:
                folders.add(path)
        return folders

    @cached_property
    def _unpushed_packs(self) -> set[str] | None:
        """None stands for all of them."""
        from agentstated.git.objects import UnreadableError

        refs = self.refs()
        pushed = {target for name, target in refs.items() if name.startswith("refs/remotes/")}
        if not pushed or self.index is None:
            return None
        # Only its reflog holds the older stashes.
        stashes = self._fs.read(f"{self.common}/logs/refs/stash", _MAX_IGNORE) or b""
        tips = {*refs.values(), self.head(), *_ID.findall(stashes.decode("latin-1"))}
        try:
            local = self.objects.beyond({tip for tip in tips if tip.strip("0")}, pushed)
            committed = self.objects.files(head) if (head := self.head()) else {}
            local |= {file[1] for path, file in self.index.items() if committed.get(path) != file}
            return self.objects.packs_with(local)
        except UnreadableError:
            return None

    def _packed(self) -> dict[str, str]:
        return packed_refs(self._fs.read(f"{self.common}/packed-refs", _MAX_PACKED_REFS) or b"")

    def _loose_refs(self) -> Iterator[str]:
        pending = ["refs"]
        for _ in range(_MAX_REFS):
            if not pending:
                return
            folder = pending.pop()
            try:
                entries = self._fs.scan(f"{self.common}/{folder}") or {}
            except OSError:
                continue
            for name, stat in entries.items():
                if S_ISDIR(stat.mode):
                    pending.append(f"{folder}/{name}")
                elif not is_lock(name):
                    yield f"{folder}/{name}"

    def _matched(self, inside: str, is_dir: bool) -> bool:
        if is_dir and inside in self._matched_folders:
            return self._matched_folders[inside]
        parent = inside.rpartition("/")[0]
        matched = (bool(parent) and self._matched(parent, True)) or self._verdict(inside, is_dir)
        if is_dir:
            self._matched_folders[inside] = matched
        return matched

    def _verdict(self, inside: str, is_dir: bool) -> bool:
        """What the innermost file of rules that mentions the path says."""
        parts = inside.split("/")
        sources = [
            (posixpath.join(self.top, *parts[:depth], ".gitignore"), "/".join(parts[depth:]))
            for depth in reversed(range(len(parts)))
        ]
        for source, name in (*sources, (f"{self.common}/info/exclude", inside)):
            if source not in self._rules:
                self._rules[source] = _rules(self._fs.read(source, _MAX_IGNORE))
            rules = self._rules[source]
            if rules and (verdict := rules.check_file(name + "/" * is_dir).include) is not None:
                return verdict
        return False


def _rules(data: bytes | None) -> "GitIgnoreSpec | None":
    if not data:
        return None
    from pathspec import GitIgnoreSpec

    lines = data.decode("utf-8-sig", "surrogateescape").splitlines()
    specs = []
    for line in lines:
        if len(re.findall(r"\*+", line)) <= _MAX_WILDCARDS:
            try:
                specs.append(GitIgnoreSpec.from_lines([line]))
            except (ValueError, re.error):
                # Git skips a malformed pattern too.
                continue
    return GitIgnoreSpec([pattern for spec in specs for pattern in spec.patterns])


def _is_ref(text: str) -> bool:
    return text.startswith("ref: refs/") or bool(object_id(text))


def _line(fs: Filesystem, path: str) -> str:
    line = (fs.read(path, _LINE) or b"").partition(b"\n")[0].rstrip(b"\r")
    return "" if b"\0" in line else line.decode(errors="surrogateescape")


def _pointed(fs: Filesystem, folder: str, pointer: str) -> str:
    """The real path that a pointer file in `folder` names, or nothing."""
    if not pointer:
        return ""
    try:
        return fs.resolve(posixpath.normpath("/" + posixpath.join(folder, pointer).lstrip("/")))
    except OSError:
        return ""
