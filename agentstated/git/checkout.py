"""A git checkout inside a container, read as plain files. Git itself is never run."""

import posixpath
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from stat import S_ISDIR
from typing import Self

from agentstated import regex
from agentstated.fs.base import Filesystem
from agentstated.git.config import MAX_CONFIG, Config
from agentstated.git.history import History
from agentstated.git.ignores import Ignores
from agentstated.git.index import Index, IndexEntry
from agentstated.git.objects import SUBMODULE, GitObjects, TreeEntry
from agentstated.git.parsing import (
    UnreadableError,
    first_line,
    object_id,
    parsing,
    pointed,
    read_whole,
)
from agentstated.git.refs import Refs
from agentstated.git.snapshot import Snapshot
from agentstated.git.unpushed import TaggedObjects, Unpushed
from agentstated.paths import within

_MAX_WORKTREES = 1000
# What git rebuilds, and what would run code.
_UNNEEDED = regex.lazy(
    r"(?:^|/)(?:hooks/|lfs/(?!objects/)|objects/info/(?!alternates)"
    r"|objects/pack/(?:multi-pack-index|tmp_|[^/]*\.bitmap$))"
)
# In a git folder, the files that no cached answer rests on.
_INCIDENTAL = regex.lazy(r"objects/[0-9a-f]{2}(?:/|$)|hooks/|logs/(?!refs/stash)|COMMIT_EDITMSG$")


def is_lock(path: str) -> bool:
    """Whether a file in a git folder only says that git is at work there."""
    return path.endswith((".lock", "/gc.pid"))


class Checkout:
    """Paths are absolute. Whatever cannot be read errs towards capturing: it is needed, and not ignored."""

    def __init__(self, fs: Filesystem, top: str, git_dir: str, home: str = "") -> None:
        """`home` is that of the user whose own ignore rules apply."""
        self._fs, self._home = fs, home
        self._tagged = TaggedObjects()
        self.top, self.git_dir = top, git_dir
        self.common = pointed(fs, git_dir, first_line(fs, f"{git_dir}/commondir")) or git_dir
        self.folders: tuple[str, ...] = tuple(dict.fromkeys((git_dir, self.common)))
        holder, name = posixpath.split(self.common)
        self.main = top if self.common == git_dir else holder if name == ".git" else self.common

    @classmethod
    def at(cls, fs: Filesystem, folder: str, home: str = "") -> Self | None:
        """The checkout whose top is this folder."""
        marker = posixpath.join(folder, ".git")
        link = first_line(fs, marker)
        git_dir = pointed(fs, folder, link[8:] if link.startswith("gitdir: ") else marker)
        if not git_dir or not _has_head(fs, git_dir):
            return None
        found = cls(fs, folder, git_dir, home)
        # Its folders are captured whole, so a stray pointer must not name just any folder.
        plausible = "/" not in found.folders and (found.common == git_dir or _has_head(fs, found.common))
        return found if plausible else None

    @classmethod
    def find(cls, fs: Filesystem, folder: str, home: str = "") -> Self | None:
        """The checkout at or above this folder."""
        while not (found := cls.at(fs, folder, home)):
            folder, name = posixpath.split(folder)
            if not name:
                return None
        return found

    @cached_property
    def unsupported(self) -> str | None:
        """Why this repository cannot be read, if so."""
        try:
            self.config.check_format()
            self.refs.resolve("HEAD")
        except UnreadableError as error:
            return str(error)
        return self._index if isinstance(self._index, str) else None

    @cached_property
    def config(self) -> Config:
        """Raises `UnreadableError`."""
        config = Config(read_whole(self._fs, f"{self.common}/config", MAX_CONFIG))
        if config.is_true("extensions.worktreeconfig"):
            config.values |= Config(
                read_whole(self._fs, f"{self.git_dir}/config.worktree", MAX_CONFIG)
            ).values
        return config

    @property
    def refs(self) -> Refs:
        """Raises `UnreadableError`."""
        return Refs(self._fs, self.git_dir, self.common, self.config.reftable)

    @cached_property
    def objects(self) -> GitObjects:
        return GitObjects(self._fs, self.common)

    @property
    def index(self) -> Index | None:
        """None if it cannot be read."""
        return None if isinstance(self._index, str) else self._index

    def head(self) -> str:
        """The commit that is checked out, or nothing."""
        try:
            return self.refs.resolve("HEAD")
        except UnreadableError:
            return ""

    def worktrees(self) -> list[str]:
        """The tops of the repository's linked work trees, where they exist."""
        tops = []
        with suppress(UnreadableError):
            for git_dir in self.linked_git_dirs():
                marker = pointed(self._fs, git_dir, first_line(self._fs, f"{git_dir}/gitdir"))
                linked = Checkout.at(self._fs, posixpath.dirname(marker)) if marker else None
                if linked and linked.git_dir == git_dir:
                    tops.append(linked.top)
        return tops

    def base_commit(self, before_ns: int) -> str:
        """The newest commit of HEAD's history that another clone can be expected to have, or nothing."""
        if self.unsupported or not (head := self.head()):
            return ""
        history = History(self.objects)
        try:
            pushed = self.remote_tips()
            if head in pushed:
                return head
            if pushed:
                return history.newest_known(head, history.commits_among(pushed))
            return history.newest_before(head, before_ns)
        except UnreadableError:
            return ""

    def remote_tips(self) -> set[str]:
        """Raises `UnreadableError`."""
        refs = self.refs.values().items()
        return {key for name, key in refs if name.startswith("refs/remotes/") and object_id(key)}

    def snapshot(self, commit: str) -> Snapshot | None:
        """None if the commit cannot be read. It stays valid after `forget`."""
        if self.unsupported or not object_id(commit):
            return None
        try:
            return Snapshot(
                self._fs, self.top, self.common, commit, self.config, self.objects, lambda: self.index
            )
        except UnreadableError:
            return None

    def needs(self, path: str) -> bool:
        """Whether a fresh clone could lack this file of the git folders, and `loose_copies` will not do."""
        folder = next((folder for folder in self.folders if within(path, folder)), None)
        if folder is None or is_lock(path):
            return False
        inside = path[len(folder) + 1 :]
        if not inside.startswith(("refs/", "logs/")) and _UNNEEDED.search(inside):
            return False
        if inside.startswith("objects/pack/") and (unpushed := self._unpushed):
            pack = posixpath.splitext(path)[0]
            return pack in unpushed.packs and pack not in unpushed.copies
        if inside.startswith("lfs/objects/") and (unpushed := self._unpushed):
            return inside in unpushed.lfs_files
        return True

    def loose_copies(self, path: str) -> dict[str, bytes]:
        """By path, loose objects for the unpushed ones in a pack that `needs` leaves out for their sake."""
        pack, extension = posixpath.splitext(path)
        return self._unpushed.copies.get(pack, {}) if extension == ".pack" and self._unpushed else {}

    def staged(self) -> set[str]:
        """The paths, from the top, that the index adds to HEAD or changes. Raises `UnreadableError`."""
        return {inside for inside, _ in self._staged_entries()}

    def tracks(self, path: str) -> bool:
        """Whether the index has this file, or anything in this folder."""
        if not within(path, self.top) or not (index := self.index):
            return False
        inside = path[len(self.top) :].lstrip("/")
        return not inside or index.has_folder(inside) or index.get(inside) is not None

    def ignored(self, path: str, is_dir: bool) -> bool:
        """Whether git ignores the path. A tracked file, or a folder that holds one, is never ignored."""
        if path == self.top or not within(path, self.top) or any(within(path, f) for f in self.folders):
            return False
        matched = self._ignores.match(path[len(self.top) :].lstrip("/"), is_dir)
        return matched and self.index is not None and not self.tracks(path)

    def depends_on(self, path: str) -> bool:
        """Whether a change to this path calls for `forget`."""
        for folder in self.folders:
            if within(path, folder):
                return not is_lock(path) and not _INCIDENTAL.match(path, len(folder) + 1)
        if path.endswith("/.gitignore"):
            return within(path, self.top)
        return "_ignores" in self.__dict__ and path in self._ignores.user_files

    def forget(self) -> None:
        """Drop all that was read."""
        for name, member in vars(Checkout).items():
            if isinstance(member, cached_property):
                self.__dict__.pop(name, None)

    @cached_property
    def _index(self) -> Index | str:
        """Or why it cannot be read."""
        try:
            self.config.check_format()
            return Index(self._fs, self.git_dir, self.config.id_size)
        except UnreadableError as error:
            return str(error)

    @cached_property
    def _ignores(self) -> Ignores:
        return Ignores(self._fs, self.top, self.common, self._home)

    def linked_git_dirs(self) -> list[str]:
        """Raises `UnreadableError`."""
        with parsing(f"{self.common}/worktrees"):
            entries = self._fs.scan(f"{self.common}/worktrees") or {}
        if len(entries) > _MAX_WORKTREES:
            raise UnreadableError("there are too many work trees")
        return [f"{self.common}/worktrees/{name}" for name in sorted(entries) if S_ISDIR(entries[name].mode)]

    @cached_property
    def _unpushed(self) -> Unpushed | None:
        """None stands for all objects."""
        # A clone has a submodule's objects only if it was asked to fetch them.
        if self.unsupported or "/.git/modules/" in self.common:
            return None
        history, tips, kinds = History(self.objects), set[str](), dict[str, bytes]()
        try:
            if not (remote := self.remote_tips()):
                return None
            for git_dir in (self.common, *self.linked_git_dirs()):
                each = self if git_dir == self.git_dir else Checkout(self._fs, git_dir, git_dir)
                tips.update(each._tips())
                kinds |= dict.fromkeys(each._staged_blobs(), b"blob")
            tags = {key for name, key in self.refs.values().items() if name.startswith("refs/tags/")}
            tips, tags = (
                {k for k in keys - remote if object_id(k) and self.objects.has(k)} for keys in (tips, tags)
            )
            pushed = history.commits_among(remote) if tips or tags else set()
            kinds |= history.objects_beyond(tips, pushed)
            if tags:
                since = min((entry.time for entry in self.refs.logs("HEAD").get("HEAD", ())), default=0)
                kinds |= self._tagged.find(self.objects, tags, pushed, since)
            return Unpushed(self.objects, self.common, kinds)
        except UnreadableError:
            return None

    def _tips(self) -> Iterator[str]:
        """What a work tree's refs name, apart from tags. ORIG_HEAD only records the past, like a reflog."""
        yield from (
            key
            for name, key in self.refs.values().items()
            if not name.startswith(("refs/tags/", "ORIG_HEAD"))
        )
        yield first_line(self._fs, f"{self.git_dir}/MERGE_HEAD")
        # Only its reflog holds the older stashes.
        yield from (entry.new for entry in self.refs.logs("refs/stash").get("refs/stash", ()))

    def _staged_entries(self) -> Iterator[tuple[str, IndexEntry]]:
        """The entries of the index that HEAD does not have as they are."""
        if not (index := self.index):
            raise UnreadableError("the index cannot be read")
        committed = self.snapshot(self.head())

        def entry_at(inside: str) -> TreeEntry | None:
            return committed.entry(posixpath.join(self.top, inside)) if committed else None

        def is_committed(folder: str, tree: str) -> bool:
            return (entry := entry_at(folder)) is not None and entry.id == tree

        for inside, entry in index.entries(is_committed):
            if entry_at(inside) != (entry.mode, entry.id):
                yield inside, entry

    def _staged_blobs(self) -> Iterator[str]:
        for _, entry in self._staged_entries():
            if S_ISDIR(entry.mode):
                raise UnreadableError("a folder outside the sparse checkout has staged changes")
            if entry.mode != SUBMODULE:
                yield entry.id


def _has_head(fs: Filesystem, git_dir: str) -> bool:
    text = first_line(fs, f"{git_dir}/HEAD")
    return text.startswith("ref: refs/") or bool(object_id(text))
