"""What the target holds where a session's paths go."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator
from functools import cache
from itertools import chain, repeat
from posixpath import split
from stat import S_ISDIR, S_ISLNK, S_ISREG
from typing import NamedTuple

from msgspec.structs import replace

from agentstated.agents.base import Agent
from agentstated.archive.layout import Layout, escape, unescape
from agentstated.archive.records import Entry
from agentstated.archive.state import State
from agentstated.fs.base import Filesystem, Stat
from agentstated.paths import parents
from agentstated.restore.options import RestoreOptions
from agentstated.restore.relocation import moved_path
from agentstated.runtimes.container import Container
from agentstated.saver.sqlite import SIDE_ENDINGS

# With more paths than this to look at in a folder, one listing is cheaper.
_SCAN_FROM = 16
# A SQLite database is a whole number of pages.
_SMALLEST_PAGE = 512


class TargetItem(NamedTuple):
    """One path of the target. No parent of `path` is a symlink that the restore would follow."""

    path: str
    stored: str
    # None where the path is to be deleted.
    entry: Entry | None
    found: Stat | None
    # Bytes that stand in for the entry's pieces.
    data: bytes | None = None
    # It only lies in a folder that is to be deleted. If it exists nowhere else, it stays with no conflict.
    optional: bool = False
    # The log and journal of the database that the target has here. They go when the database does.
    side_files: tuple["TargetItem", ...] = ()
    # It refers to other files, as git's refs do to objects, so it is written after them.
    last: bool = False

    def holding(self, data: bytes) -> "TargetItem":
        entry = self.entry if self.entry and self.entry.type == "file" else Entry("artifact", 0o644, 0)
        return self._replace(entry=replace(entry, size=len(data), pieces=(), hard_link=""), data=data)


def is_agent_file(item: TargetItem) -> bool:
    """Whether it lies in the agent's own folders, rather than among the files that it works on."""
    return not is_working_path(item.stored)


def is_working_path(stored: str) -> bool:
    return stored.startswith(("work", "home", "root"))


def deleted_memory(state: State, agent: Agent) -> Iterator[str]:
    """A deletion records no kind, so its place has to tell."""
    for stored in state.deleted:
        path = state.layout.absolute(stored)
        if (
            stored.startswith(("config/", "memory/"))
            or agent.is_memory(*split(path), False)
            or any(agent.is_memory(*split(folder), True) for folder in parents(path))
        ):
            yield stored


def on_host(container: Container, path: str) -> bool:
    """Whether the host's own programs see this path."""
    mount = container.mount_of(path)
    return container.is_folder or (mount is not None and mount.type == "bind")


class TargetScan:
    """Nothing is asked about a path below a folder that is known to be missing."""

    def __init__(self, fs: Filesystem) -> None:
        self._fs = fs
        # By folder, with the root as "": its real path, and whether it exists.
        self._folders: dict[str, tuple[str, bool]] = {"": ("", True)}
        self._listings: dict[str, dict[str, Stat]] = {}
        self._asked: Counter[str] = Counter()
        # The session's own paths. They take much memory, so they are listed only once a link is met.
        self._not_followed: Callable[[], set[str]] = set
        # The links met in place of one of the session's folders.
        self.links: set[str] = set()
        # The folders that are to be deleted, but hold things that their base did not.
        self.kept_folders: set[str] = set()
        self.unreadable: dict[str, str] = {}

    def is_owned_by(self, found: Stat, uid: int) -> bool:
        """False where owners can only be guessed, so that a restore sets them."""
        return found.uid == uid and self._fs.knows_owners

    def items(
        self, state: State, layout: Layout, options: RestoreOptions, agent: Agent
    ) -> dict[str, TargetItem]:
        deleted: Collection[str] = state.deleted
        if "artifact" not in options.only or options.additive:
            deleted = list(deleted_memory(state, agent)) if "memory" in options.only else ()
        omitted = {"/", *map(layout.absolute, options.omit)}

        def wanted() -> Iterator[tuple[str, str, Entry | None]]:
            files = (pair for pair in state.files.items() if pair[1].kind in options.only)
            for stored, entry in chain(zip(deleted, repeat(None)), files):
                if (path := layout.absolute(stored)) not in omitted:
                    yield path, stored, entry

        # The target may keep an anchor anywhere. Below those, a link where we have a path is in our way.
        above = {path for folder in layout.anchors.values() for path in parents(f"{folder}/")}
        folders = (stored for stored, entry in state.files.items() if entry.type == "dir")
        for path in above.intersection(map(layout.absolute, chain(deleted, folders))):
            if (found := self.look(path)[1]) and S_ISLNK(found.mode):
                omitted.add(path)
        self._not_followed = cache(lambda: {path for path, _, _ in wanted()})
        items = {}
        for path, stored, entry in wanted():
            real, found = self.look(path)
            if entry and entry.type == "link":
                entry = replace(
                    entry, target=escape(moved_path(unescape(entry.target), state.layout, layout))
                )
            if entry or found:
                items[real] = TargetItem(real, stored, entry, found)
        for item in [item for item in items.values() if item.found]:
            if not (item.found and S_ISDIR(item.found.mode)) or (item.entry and item.entry.type == "dir"):
                continue
            if item.entry or not state.bases:
                # A session with no bases, as 0.1.0 stored it, names a deleted folder but not its files.
                for child in self._below(item):
                    items.setdefault(child.path, child)
            elif any(f"{item.path}/{name}" not in items for name in self.listing(item.path)):
                self.kept_folders.add(item.path)
        return items

    def side_files(self, item: TargetItem, state: State) -> tuple[TargetItem, ...]:
        """What would be the log and journal of a database at this path, less any that the state holds."""
        sizes = (item.entry.size if item.entry else 0, item.found.size if item.found else 0)
        if not any(size and size % _SMALLEST_PAGE == 0 for size in sizes):
            return ()
        sides = (
            TargetItem(item.path + end, item.stored + end, None, self.look(item.path + end)[1])
            for end in SIDE_ENDINGS
        )
        return tuple(s for s in sides if s.found and S_ISREG(s.found.mode) and s.stored not in state.files)

    def look(self, path: str) -> tuple[str, Stat | None]:
        """The path with the links in its parents followed, and what is there."""
        parent, _, name = path.rpartition("/")
        folder, exists = self._folders.get(parent) or self._folder(parent)
        return f"{folder}/{name}", self._stat(folder, name) if exists else None

    def real(self, folder: str) -> str:
        return self._folder(folder.rstrip("/"))[0] or "/"

    def listing(self, folder: str) -> dict[str, Stat]:
        real, exists = self._folder(folder)
        if exists and real not in self._listings:
            try:
                self._listings[real] = self._fs.scan(real or "/") or {}
            except OSError:
                return {}
        return self._listings[real] if exists else {}

    def _folder(self, path: str) -> tuple[str, bool]:
        missing = []
        known = path
        while known not in self._folders:
            missing.append(known)
            known = known.rpartition("/")[0]
        for folder in reversed(missing):
            real, found = self.look(folder)
            if found and S_ISLNK(found.mode) and folder in self._not_followed():
                self.links.add(real)
            elif found and S_ISLNK(found.mode):
                try:
                    real = self._fs.resolve(real)
                    found, real = self._fs.stat(real), real.rstrip("/")
                except OSError:
                    # A loop. The write fails on it too, and says so.
                    found = None
            self._folders[folder] = (real, bool(found and S_ISDIR(found.mode)))
        return self._folders[path]

    def _stat(self, folder: str, name: str) -> Stat | None:
        self._asked[folder] += 1
        if self._asked[folder] == _SCAN_FROM and folder:
            self.listing(folder)
        if folder in self._listings:
            return self._listings[folder].get(name)
        try:
            return self._fs.stat(f"{folder}/{name}")
        except OSError as error:
            self.unreadable[f"{folder}/{name}"] = error.strerror or str(error)
            return None

    def _below(self, top: TargetItem) -> Iterator[TargetItem]:
        """A folder goes only if each thing in it may."""
        pending = [top]
        while pending:
            item = pending.pop()
            if item.found and S_ISDIR(item.found.mode):
                for name, found in self.listing(item.path).items():
                    path, stored = f"{item.path}/{name}", f"{item.stored}/{escape(name)}"
                    pending.append(TargetItem(path, stored, None, found, optional=not top.entry))
                    yield pending[-1]
