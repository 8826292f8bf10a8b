"""What a tree's files are a difference from: the image, a git commit, a listing, or nothing.

A base leaves a path out only on evidence that it holds the path as it is. Every doubt answers "no".
"""

import posixpath
from collections.abc import Callable, Collection, Mapping, Sequence
from stat import S_IFDIR, S_IFMT, S_IMODE, S_ISDIR, S_ISLNK, S_ISREG
from typing import TypeVar

from agentstated.archive import records
from agentstated.errors import EngineError
from agentstated.fs.base import Filesystem, Stat
from agentstated.fs.fingerprint import fingerprint
from agentstated.fs.single_file import SingleFile
from agentstated.git.checkout import Checkout
from agentstated.git.objects import SUBMODULE
from agentstated.git.snapshot import Snapshot
from agentstated.paths import within

# By folder and name: a file's fingerprint, or for a folder a negative number that stands for its inode.
Listing = dict[str, dict[str, int]]

T = TypeVar("T")

_CHUNK = 1 << 20


class Base:
    """By itself, this is the base that holds nothing. Its methods may raise `OSError`."""

    def __init__(self, record: records.Base) -> None:
        self.record = record
        # Why the base could not be read, if it could not.
        self.fault: str | None = None
        # The fingerprint that each file had when reading it showed that the base holds it.
        self.verified: dict[str, int] = {}

    def children(self, folder: str, entries: Mapping[str, Stat] | None = None) -> Mapping[str, bool]:
        """The base's names in a folder, and whether each is a folder. `entries` are the live ones."""
        return {}

    def is_folder(self, path: str) -> bool | None:
        """None if the base does not have the path."""
        folder, name = posixpath.split(path)
        return self.children(folder).get(name)

    def holds(self, path: str, stat: Stat) -> bool | None:
        """None if it takes `matches` to tell."""
        return False

    def stand_ins(self, path: str) -> Mapping[str, bytes]:
        """If it holds a file but for a small part: that part, as files that the container does not have."""
        return {}

    def tracks(self, path: str) -> bool:
        """Whether git tracks the path, or something under it, in the base. It may have stopped since."""
        return False

    def is_untouched(self, path: str, stat: Stat) -> bool:
        """Whether the file is known to be as the session found it, even if it has to be stored."""
        return bool(self.holds(path, stat))

    def matches(self, path: str, stat: Stat) -> bool:
        """Whether the live file has the base's content, by reading it."""
        return False

    def expect_reads(self, paths: Sequence[str]) -> None:
        """A hint that `matches` or `original` will be asked of these."""

    def original(self, path: str) -> Filesystem | None:
        """Where the base's own version can be read, if anywhere."""
        return None

    def pushed(self, path: str) -> bytes | None:
        """The file as the pushed history has it. What that holds is no secret."""
        return None


NOTHING = Base(records.Base("nothing"))


class ImageBase(Base):
    """Where the image cannot be read, it holds nothing."""

    def __init__(self, fs: Filesystem, image: Filesystem | None, image_id: str) -> None:
        super().__init__(records.Base("image", image_id) if image else records.Base("nothing"))
        self._fs, self._image = fs, image
        # A walk asks about one folder's files in a row.
        self._listed: tuple[str, Mapping[str, Stat]] = "", {}
        self._tracked: dict[str, bool] = {}

    def children(self, folder: str, entries: Mapping[str, Stat] | None = None) -> Mapping[str, bool]:
        found = self._ask(lambda image: image.scan(folder) if image.resolve(folder) == folder else None) or {}
        self._listed = folder, found
        return {name: S_ISDIR(stat.mode) for name, stat in found.items()}

    def is_folder(self, path: str) -> bool | None:
        old = self._stat(path)
        return S_ISDIR(old.mode) if old else None

    def holds(self, path: str, stat: Stat) -> bool | None:
        old = self._stat(path)
        if old is None or old.mode != stat.mode:
            return False
        if S_ISDIR(stat.mode):
            return True
        # An overlay shows the image's own inode until the file is first changed. It may use the high bits.
        if stat.ctime_ns and stat[:4] == old[:4] and not (stat.inode ^ old.inode) & 0xFFFFFFFF:
            return True
        # Equal bytes do not show that hard links are as they were.
        return None if stat.size == old.size and stat.links == old.links == 1 else False

    def tracks(self, path: str) -> bool:
        def in_index(image: Filesystem) -> bool:
            checkout = Checkout.find(image, posixpath.dirname(path))
            return bool(checkout and checkout.tracks(path))

        if path not in self._tracked:
            self._tracked[path] = bool(self._ask(in_index))
        return self._tracked[path]

    def matches(self, path: str, stat: Stat) -> bool:
        assert self._image
        try:
            if S_ISLNK(stat.mode):
                return self._fs.readlink(path) == self._image.readlink(path)
            with self._fs.open(path) as live, self._image.open(path) as old:
                offsets = range(0, stat.size, _CHUNK)
                return live.stat.size == old.stat.size and all(
                    live.read(offset, _CHUNK) == old.read(offset, _CHUNK) for offset in offsets
                )
        except (OSError, EngineError):
            # The file is then stored, and if the fault was the container's, that reports it.
            return False

    def expect_tree(self, top: str, skip: Collection[str]) -> None:
        self._ask(lambda image: image.expect_tree(top, skip))

    def expect_reads(self, paths: Sequence[str]) -> None:
        self._ask(lambda image: image.expect_reads([(path, 0) for path in paths]))

    def original(self, path: str) -> Filesystem | None:
        return self._image if self._stat(path) else None

    def _stat(self, path: str) -> Stat | None:
        folder, name = posixpath.split(path)
        if folder == self._listed[0]:
            return self._listed[1].get(name)
        # The image may have a symlink where the container has a folder.
        return self._ask(lambda image: image.stat(path) if image.resolve(folder) == folder else None)

    def _ask(self, question: Callable[[Filesystem], T]) -> T | None:
        cause = "it is gone"
        try:
            if self._image:
                return question(self._image)
        except (OSError, EngineError) as error:
            cause = str(error)
        self.fault = f"the container's image could not be read, so deletions from it may be missing: {cause}"
        return None


class ListingBase(Base):
    """The files of a mount that are older than the container, as each folder held them when first scanned."""

    def __init__(self, fs: Filesystem, top: str, created_ns: int, listing: Listing) -> None:
        super().__init__(records.Base("listing"))
        self._fs, self._top, self.created_ns, self._listing = fs, top, created_ns, listing

    def children(self, folder: str, entries: Mapping[str, Stat] | None = None) -> Mapping[str, bool]:
        return {name: mark < 0 for name, mark in self._folder(folder, entries).items()}

    def is_folder(self, path: str) -> bool | None:
        mark = self._mark(path)
        return None if mark is None else mark < 0

    def holds(self, path: str, stat: Stat) -> bool:
        if path == self._top:
            return self._is_old(stat)
        if S_ISDIR(stat.mode):
            return self._is_old(stat) and self._mark(path) == _folder_mark(stat)
        return self._mark(path) == fingerprint(stat)

    def _mark(self, path: str) -> int | None:
        folder, _, name = path.rpartition("/")
        return self._folder(folder or "/").get(name)

    def _is_old(self, stat: Stat) -> bool:
        return 0 < stat.ctime_ns < self.created_ns

    def _folder(self, folder: str, entries: Mapping[str, Stat] | None = None) -> Mapping[str, int]:
        if (known := self._listing.get(folder)) is not None:
            return known
        if not (self.created_ns and within(folder, self._top)):
            return {}
        unlisted = [folder]
        while unlisted[-1] != self._top and (parent := posixpath.dirname(unlisted[-1])) not in self._listing:
            unlisted.append(parent)
        for path in reversed(unlisted):
            if path != self._top and (mark := self._mark(path) or 0) >= 0:
                return {}
            stat = self._fs.stat(path)
            if stat is None or not S_ISDIR(stat.mode) or (path != self._top and mark != _folder_mark(stat)):
                return {}
            found = entries if path == folder and entries is not None else self._fs.scan(path) or {}
            # A rename leaves the ctimes under a folder as they were, but changes its own and its parent's.
            unmoved = self._is_old(stat) or "/.git/" in f"{path}/"
            self._listing[path] = {
                name: _folder_mark(child) if S_ISDIR(child.mode) else fingerprint(child)
                for name, child in found.items()
                if self._is_old(child) or (S_ISDIR(child.mode) and (unmoved or name == ".git"))
            }
        return self._listing[folder]


def _folder_mark(stat: Stat) -> int:
    return -1 - stat.inode % (1 << 62)


class GitBase(Base):
    """A commit for the tracked files, and the mount's listing for the ignored ones.

    Untracked files are in no clone, so it never holds them. With no snapshot, that is all of the work tree.
    """

    def __init__(
        self, fs: Filesystem, checkout: Checkout, snapshot: Snapshot | None, listing: ListingBase
    ) -> None:
        super().__init__(records.Base("git", snapshot.commit) if snapshot else records.Base("nothing"))
        self._fs, self._checkout, self._snapshot, self._listing = fs, checkout, snapshot, listing

    def children(self, folder: str, entries: Mapping[str, Stat] | None = None) -> Mapping[str, bool]:
        committed = (self._snapshot.listing(folder) if self._snapshot else None) or {}
        return {
            **self._listing.children(folder, entries),
            **{name: S_ISDIR(entry.mode) or entry.mode == SUBMODULE for name, entry in committed.items()},
        }

    def is_folder(self, path: str) -> bool | None:
        folder, name = posixpath.split(path)
        entry = ((self._snapshot.listing(folder) if self._snapshot else None) or {}).get(name)
        return S_ISDIR(entry.mode) or entry.mode == SUBMODULE if entry else self._listing.is_folder(path)

    def holds(self, path: str, stat: Stat) -> bool | None:
        checkout, is_dir = self._checkout, S_ISDIR(stat.mode)
        if any(within(path, folder) for folder in checkout.folders):
            # Git dates its own files truthfully, so this holds where there is no ctime too.
            return self._written_ns(path, stat) < self._listing.created_ns and (
                is_dir or not checkout.needs(path)
            )
        if not (self._snapshot and (entry := self._snapshot.entry(path))):
            return self._listing.holds(path, stat) and checkout.ignored(path, is_dir)
        # Git records neither hard links nor most permissions. A fresh clone's will do for an untouched file.
        if is_dir:
            fresh = stat.mode == S_IFDIR | 0o755
            return (S_ISDIR(entry.mode) or entry.mode == SUBMODULE) and (
                fresh or self._listing.holds(path, stat)
            )
        if S_IFMT(stat.mode) != S_IFMT(entry.mode) or (
            S_ISREG(stat.mode) and (stat.mode ^ entry.mode) & 0o100
        ):
            return False
        fresh = S_ISLNK(stat.mode) or (S_IMODE(stat.mode) == S_IMODE(entry.mode) and stat.links == 1)
        if not (fresh or self._listing.holds(path, stat)):
            return False
        if verdict := self._snapshot.holds_unread(path, stat):
            # Asking git's index again would take most of the time of each later scan.
            self.verified[path] = fingerprint(stat)
        return verdict

    def _written_ns(self, path: str, stat: Stat) -> int:
        """Git touches a pack whenever it would write an object that is in it, but never the pack's index."""
        stem, extension = posixpath.splitext(path)
        index = self._fs.stat(f"{stem}.idx") if extension == ".pack" else None
        return (index or stat).changed_ns

    def pushed(self, path: str) -> bytes | None:
        return pushed_version(self._checkout, path)

    def stand_ins(self, path: str) -> Mapping[str, bytes]:
        return self._checkout.loose_copies(path)

    def tracks(self, path: str) -> bool:
        return bool(self._snapshot and self._snapshot.entry(path))

    def is_untouched(self, path: str, stat: Stat) -> bool:
        if self._snapshot and self._snapshot.entry(path):
            return super().is_untouched(path, stat)
        return self._listing.holds(path, stat)

    def matches(self, path: str, stat: Stat) -> bool:
        return bool(self._snapshot and self._snapshot.matches(path, stat))

    def original(self, path: str) -> Filesystem | None:
        if not (self._snapshot and (entry := self._snapshot.entry(path))):
            return None
        if S_ISDIR(entry.mode):
            return SingleFile(path, S_IFDIR | 0o755, b"")
        data = self._snapshot.original(path)
        return None if data is None else SingleFile(path, entry.mode, data)


def pushed_version(checkout: Checkout, path: str) -> bytes | None:
    """The file as the newest pushed commit of HEAD's history has it."""
    snapshot = checkout.snapshot(checkout.base_commit(0))
    return snapshot.original(path) if snapshot else None
