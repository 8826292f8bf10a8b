"""Bringing the tracked files that a session does not hold to its base commit."""

import os
import posixpath
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import filterfalse
from stat import S_ISDIR, S_ISLNK

from agentstated.archive.layout import escape
from agentstated.archive.records import Entry
from agentstated.fs.base import Filesystem, Stat
from agentstated.git.attributes import Conversion
from agentstated.git.checkout import Checkout
from agentstated.git.history import History
from agentstated.git.index import IndexEntry
from agentstated.git.objects import SUBMODULE, TreeEntry
from agentstated.git.snapshot import Snapshot
from agentstated.paths import parents
from agentstated.restore.git.edits import Edits
from agentstated.restore.options import RestoreReport
from agentstated.restore.plan import is_folder
from agentstated.restore.target import TargetItem

# The files that come from git's objects wait in memory until they are written.
_MAX_BYTES = 256 << 20


@dataclass
class WorkTree:
    """One checkout of the session."""

    saved: Checkout
    # The target's checkout in the same place.
    target: Checkout | None
    # The commit that the files which the session does not hold were as. Empty if there were no such files,
    # and None if git cannot tell.
    base: str | None
    # Whether the session holds this work tree's files, rather than only the repository's record of it.
    captured: bool = True
    # 0.1.0 could miss a deletion, so what its index no longer lists counts as deleted.
    index_decides: bool = False
    # Why the target's checkout stays as it is.
    guard: str = ""
    # The files of the target's HEAD.
    committed: Snapshot | None = None

    def is_clean(self, item: TargetItem) -> bool:
        """Whether git can bring the target's file back."""
        return bool(self.committed and item.found and self.committed.is_unmodified(item.path, item.found))


def uncommitted(fs: Filesystem, tree: WorkTree, is_settled: Callable[[str], bool]) -> Iterator[str]:
    """What `git status` would show in the target, less the settled paths. It trusts sizes and times."""
    target, committed = tree.target, tree.committed
    if not (target and committed and (index := target.index)):
        return
    pending, staged = [""], target.staged()
    while pending:
        prefix = pending.pop()
        folder = posixpath.normpath(posixpath.join(target.top, prefix))
        entries = fs.scan(folder) or {}
        differing = [name for name in committed.listing(folder) or () if name not in entries]
        for name, stat in entries.items():
            inside, is_dir = prefix + name, S_ISDIR(stat.mode)
            if is_dir and index.has_folder(inside):
                pending.append(f"{inside}/")
            elif cached := index.get(inside):
                if cached.mode != SUBMODULE and (inside in staged or not _seems_as_cached(stat, cached)):
                    path = posixpath.join(folder, name)
                    if not (is_settled(path) or committed.is_unmodified(path, stat)):
                        yield path
            elif name != ".git" and not target.ignored(posixpath.join(folder, name), is_dir):
                differing.append(name)
        yield from filterfalse(is_settled, (posixpath.join(folder, name) for name in differing))


def _seems_as_cached(stat: Stat, cached: IndexEntry) -> bool:
    # Without a ctime, the times are in whole seconds.
    mtime_ns = cached.mtime_ns if stat.ctime_ns else cached.mtime_ns - cached.mtime_ns % 10**9
    return (stat.size, stat.mtime_ns) == (cached.size, mtime_ns)


class BaseWriter:
    """May raise `UnreadableError`."""

    def __init__(self, edits: Edits, report: RestoreReport) -> None:
        self._edits, self._report = edits, report
        self._room = _MAX_BYTES

    @property
    def has_written(self) -> bool:
        return self._room < _MAX_BYTES

    def bring(
        self,
        tree: WorkTree,
        base: Snapshot | None,
        is_settled: Callable[[str], bool],
        is_gone: Callable[[str], bool],
    ) -> None:
        """`base` is None for no files at all. `is_settled` names the paths on which the base has no say.

        `is_gone` names those in a folder that the session deleted. The target's commit may have more
        there than the session ever saw.
        """
        scan, items, top = self._edits.scan, self._edits.items, tree.saved.top
        # The folders that will take the place of a file or a link. Nothing lies below them yet.
        fresh: set[str] = set()
        paths = sorted(posixpath.join(top, inside) for inside in _differences(tree, base))
        for path in paths:
            wanted = base.entry(path) if base and not base.leaves_out(path) else None
            if is_settled(path):
                continue
            if is_gone(path) or (tree.index_decides and not tree.saved.tracks(path)):
                wanted = None
            real, found = (path, None) if fresh.intersection(parents(path)) else scan.look(path)
            item = TargetItem(path, self._edits.layout.stored(path), None, found)
            if real != path:
                if wanted:
                    self._report.conflicts[path] = "the target has a link in place of one of its folders"
            elif wanted and base and not _is_folder(wanted):
                self._write(item, wanted, base)
            elif wanted and not is_folder(item):
                items[path] = item._replace(entry=Entry("artifact", 0o755, time.time_ns(), "dir"))
                if found:
                    fresh.add(path)
                    self._move_out_of_link(item)
            elif found and not wanted:
                items[path] = item
        touched = {place for path in paths if path in items for place in parents(f"{path}/")}
        for going in filter(is_folder, (items[path] for path in touched if path in items)):
            stays = going.entry and going.entry.type == "dir"
            if not stays and any(f"{going.path}/{name}" not in items for name in scan.listing(going.path)):
                scan.kept_folders.add(going.path)
            else:
                scan.kept_folders.discard(going.path)

    def _write(self, item: TargetItem, wanted: TreeEntry, base: Snapshot) -> None:
        same_mode = bool(item.found and not (item.found.mode ^ wanted.mode) & 0o100)
        if item.found and (same_mode or S_ISLNK(wanted.mode)) and base.matches(item.path, item.found):
            return
        if (data := base.original(item.path, self._room)) is None:
            why = {
                Conversion.LFS: "its LFS content is not in this clone",
                Conversion.UNKNOWN: "it takes one of git's filters to write it",
            }.get(base.conversion(item.path), "its content is not in this clone, or is too much to write")
            self._report.failed[item.path] = f"{why}: run `git restore --source={base.commit[:12]}` on it"
            return
        self._room -= len(data)
        if S_ISLNK(wanted.mode):
            link = Entry("artifact", 0o777, time.time_ns(), "link", target=escape(os.fsdecode(data)))
            self._edits.items[item.path] = item._replace(entry=link)
        else:
            entry = Entry("artifact", 0o755 if wanted.mode & 0o100 else 0o644, time.time_ns())
            self._edits.items[item.path] = item._replace(entry=entry).holding(data)

    def _move_out_of_link(self, link: TargetItem) -> None:
        """The session's own files below this path were looked for where the target's link leads."""
        if not (link.found and S_ISLNK(link.found.mode)):
            return
        items = self._edits.items
        self._edits.scan.links.add(link.path)
        for item in [item for item in items.values() if item.stored.startswith(f"{link.stored}/")]:
            del items[item.path]
            if item.entry:
                path = link.path + self._edits.layout.absolute(item.stored)[len(link.path) :]
                items[path] = item._replace(path=path, found=None)


def _differences(tree: WorkTree, base: Snapshot | None) -> set[str]:
    """The paths, from the top, at which a clean work tree of the target may differ from the base."""
    old, objects = tree.committed, tree.saved.objects
    changes = History(objects).changes(old.commit if old else "", base.commit if base else "")
    paths = {path for path, _, _ in changes}
    if tree.target and old:
        paths.update(tree.target.staged())
    if (
        old
        and base
        and (old.settings != base.settings or old.is_sparse or base.is_sparse or _has_rules(paths))
    ):
        for inside, _, _ in History(objects).changes("", base.commit):
            path = posixpath.join(tree.saved.top, inside)
            if old.leaves_out(path) != base.leaves_out(path) or old.conversion(path) != base.conversion(path):
                paths.add(inside)
    if base and tree.index_decides:
        listed = (inside for inside, _, _ in History(objects).changes("", base.commit))
        paths.update(
            inside for inside in listed if not tree.saved.tracks(posixpath.join(tree.saved.top, inside))
        )
    # An index can name any path.
    return {path for path in paths if not {"", ".", "..", ".git"}.intersection(path.lower().split("/"))}


def _has_rules(paths: Iterable[str]) -> bool:
    return any(posixpath.basename(path) == ".gitattributes" for path in paths)


def _is_folder(entry: TreeEntry) -> bool:
    return S_ISDIR(entry.mode) or entry.mode == SUBMODULE
