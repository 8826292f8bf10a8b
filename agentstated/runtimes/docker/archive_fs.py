"""A container's files through the archive calls alone."""

import errno
import os
import stat
import tarfile
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import IO

from blake3 import blake3

from agentstated.errors import UsageError
from agentstated.fs.base import MAX_ENTRIES, File, Filesystem, Stat, Write, too_many_entries
from agentstated.fs.search import SKIPPED_PATHS, worth_searching
from agentstated.fs.symlinks import follow, join, split
from agentstated.paths import within
from agentstated.runtimes.accounts import Accounts
from agentstated.runtimes.container import Container
from agentstated.runtimes.docker.archive_api import ArchiveApi, path_in, stat_of
from agentstated.runtimes.docker.archive_batches import Batches
from agentstated.runtimes.docker.client import DELETED, Api
from agentstated.runtimes.docker.tar_writer import TarWriter

SMALL_FILE = 1 << 20
CACHE_BYTES = 48 << 20
MAX_PATH = 4095
MAX_CHANGED_ENTRIES = 500


def off_limits(path: str) -> bool:
    return any(within(path, folder) for folder in SKIPPED_PATHS) and not within(path, "/dev/shm")


class FetchedFile(File):
    """Read in windows: `fetch` gives at least the bytes asked for, unless the file ends first."""

    def __init__(
        self, found: Stat, fetch: Callable[[int, int], bytes], done: Callable[[], None] | None = None
    ) -> None:
        self.stat, self._fetch, self._done = found, fetch, done
        self._start, self._window = 0, b""

    def read(self, offset: int, size: int) -> bytes:
        size = min(size, self.stat.size - offset)
        if size <= 0:
            return b""
        if not self._start <= offset <= self._start + len(self._window) - size:
            self._start, self._window = offset, self._fetch(offset, size)
        return self._window[offset - self._start : offset - self._start + size]

    def close(self) -> None:
        self._window = b""
        if self._done:
            self._done()


class ArchiveFilesystem(Filesystem):
    """Answers are cached under real paths until `forget`."""

    tick_ns = 1_000_000_000

    def __init__(self, api: Api, container: Container, archive: ArchiveApi | None = None) -> None:
        self._api, self._container = api, container
        self._archive = archive or ArchiveApi(api, container.id, [m.path for m in container.mounts])
        # Whether its tmpfs mounts hold, or held, files that we would be wrong to call missing.
        self.tmpfs_matters = container.state == "stopped"
        # A download from Podman shows what these mounts cover, not what they hold.
        self._uncrossed = {m.path for m in container.mounts if m.type != "tmpfs" and api.is_podman}
        self._stats: dict[str, Stat | None] = {}
        self._listings: dict[str, dict[str, Stat]] = {}
        self._targets: dict[str, str] = {}
        # By each name of a file that has several: its size, a stand-in for its inode, and how many names.
        self._hard_links: dict[str, tuple[int, int, int]] = {}
        self._contents: dict[str, bytes] = {}
        self._room, self._batches = CACHE_BYTES, Batches(CACHE_BYTES)
        self._changes: dict[str, int] | None = None
        self._accounts: Accounts | None = None

    @property
    def knows_owners(self) -> bool:
        """Podman names the container's user, as the host sees it, for every file."""
        return not self._api.is_podman

    def forget(self) -> None:
        self._archive.rest()
        self._stats, self._listings, self._targets, self._hard_links = {}, {}, {}, {}
        self._batches, self._changes = Batches(CACHE_BYTES), None
        self._forget_contents()

    def _forget_contents(self) -> None:
        self._contents, self._room = {}, CACHE_BYTES

    def on_tmpfs(self, path: str) -> bool:
        mount = self._container.mount_of(path)
        return mount.type == "tmpfs" if mount else within(path, "/dev/shm")

    def resolve(self, path: str) -> str:
        return follow(path, self._target)

    def real(self, path: str) -> str:
        """With its parents resolved."""
        parent, name = split(path)
        return path if path == "/" or parent in self._listings else join(self.resolve(parent), name)

    def stat(self, path: str) -> Stat | None:
        try:
            return self._lookup(self.real(path))
        except OSError as error:
            if error.errno == errno.ELOOP:
                return None
            raise

    def scan(self, path: str) -> dict[str, Stat] | None:
        found = self.stat(path)
        if found is None or not stat.S_ISDIR(found.mode) or off_limits(path := self.real(path)):
            return None
        return dict(self._listings[path]) if path in self._listings else self._list(path)

    def deleted(self, path: str) -> list[str]:
        gone = (split(changed) for changed, kind in self._changed().items() if kind == DELETED)
        return [name for folder, name in gone if folder == path]

    def scan_changed(self, path: str) -> dict[str, Stat] | None:
        """A full listing means downloading the tree, so the engine's list of changes serves instead."""
        found = self.stat(path)
        if found is None or not stat.S_ISDIR(found.mode) or off_limits(path := self.real(path)):
            return None
        if path in self._listings or self._container.mount_of(path) or self.on_tmpfs(path):
            return self.scan(path)
        return self._list_changes(path)

    def readlink(self, path: str) -> str:
        found = self.stat(path)
        if found is None or not stat.S_ISLNK(found.mode):
            raise OSError(errno.EINVAL if found else errno.ENOENT, "not a symbolic link", path)
        if (path := self.real(path)) not in self._targets:
            self._targets[path] = self._read_link(path)
        return self._targets[path]

    def open(self, path: str) -> File:
        found = self.stat(path)
        if found is None or not stat.S_ISREG(found.mode):
            raise FileNotFoundError(errno.ENOENT, "not a regular file", path)
        if (content := self._contents.get(path := self.real(path))) is not None:
            return FetchedFile(found, lambda offset, _: content[offset:])
        return self._open(path, found)

    def write(self, steps: Iterable[Write]) -> list[tuple[str, str]]:
        if self._container.is_live:
            self.forget()
        try:
            return TarWriter(self, self._container).apply(steps)
        finally:
            self.forget()

    def refusal(self, path: str) -> str | None:
        """Why nothing can be written at this real path."""
        if off_limits(path):
            return "it is on one of the kernel's own filesystems"
        if self.on_tmpfs(path):
            return "it is on a tmpfs, which can be written only while the container runs a shell for us"
        return None

    def unpack(self, folder: str, archive: IO[bytes], size: int) -> None:
        self._archive.put(folder, archive)

    def can_rename_in(self, folder: str) -> bool:
        return False

    def move_in(self, staging: str, folder: str | None) -> None:
        """Rename a folder's entries into `folder`, or with None discard them, and remove it."""
        raise OSError(errno.ENOTSUP, "Docker cannot rename in a container that runs no shell")

    def try_running(self, command: Sequence[str]) -> None:
        """Run a command in the container, if it runs a shell for us. It may fail."""

    def expect_writes(self, folder: str) -> None:
        """A hint that many of this folder's entries are about to be looked up."""

    def remove(self, path: str, found: Stat) -> None:
        self._archive.remove(path, is_folder=stat.S_ISDIR(found.mode))
        self._stats[path] = None

    def search(self, *names: str) -> list[str]:
        named = [
            path for path in self._changed() if path.rpartition("/")[2] in names and worth_searching(path)
        ]
        return [
            path for path in named[:MAX_CHANGED_ENTRIES] if (s := self.stat(path)) and stat.S_ISDIR(s.mode)
        ]

    def expect_tree(self, path: str, skip: Collection[str]) -> None:
        with suppress(OSError):
            if path != "/" and (found := self.stat(path)) and stat.S_ISDIR(found.mode):
                path = self.real(path)
                if path not in self._listings and not off_limits(path):
                    self._load_tree(path, skip)

    def expect_reads(self, reads: Sequence[tuple[str, int]]) -> None:
        sizes = {path: s.size for path, _ in reads if (s := self._stats.get(path)) and s.size <= SMALL_FILE}
        # The first batch takes the place of what the listing kept.
        if not sizes.keys() <= self._contents.keys():
            self._batches.expect(sizes)

    def _target(self, path: str) -> str | None:
        with suppress(OSError):
            if (found := self._lookup(path)) and stat.S_ISLNK(found.mode):
                return self.readlink(path)
        return None

    def _lookup(self, path: str) -> Stat | None:
        if path in self._stats:
            return self._stats[path]
        parent, name = split(path)
        if off_limits(path):
            return None
        if path != "/" and parent in self._listings:
            return self._listings[parent].get(name)
        if (above := self._stats.get(parent, True)) is None and not off_limits(parent):
            return None
        if isinstance(above, Stat) and not stat.S_ISDIR(above.mode):
            return None
        if len(path) > MAX_PATH:
            raise OSError(errno.ENAMETOOLONG, "the path is too long for Docker's API", path)
        try:
            found = self._stat(path)
        except OSError:
            # Docker answers with an error, not with "no such file", for a path that leads through a file.
            if path == "/" or ((outer := self._lookup(parent)) and stat.S_ISDIR(outer.mode)):
                raise
            found = None
        found = self._stats[path] = found and self._with_links(path, found)
        return found

    def _hidden(self, path: str) -> bool:
        """Whether Docker would show what lies under a tmpfs instead. Raises if that could hide a file."""
        if self.on_tmpfs(path) and self.tmpfs_matters:
            raise OSError(errno.EIO, "it is on a tmpfs, which Docker's archive calls cannot see", path)
        return self.on_tmpfs(path)

    def _stat(self, path: str) -> Stat | None:
        if self._hidden(path):
            return None
        try:
            return self._archive.head(path)
        except OSError:
            if path not in self._uncrossed:
                raise
        # Podman cannot read a single file that is mounted. As a file that has just changed, it fails
        # when it is opened, and its folder does not.
        return Stat(stat.S_IFREG | 0o644, 1, int(time.time()) * 10**9, 0, 0, 0, 0)

    def _changed(self) -> dict[str, int]:
        if self._changes is None:
            self._changes = self._archive.changes()
        return self._changes

    def _list(self, path: str) -> dict[str, Stat] | None:
        if self._hidden(path):
            return None
        self._load_tree(path, ())
        if path not in self._listings:
            raise OSError(errno.EIO, "the engine's copy of the folder lacks the folder itself", path)
        return dict(self._listings[path])

    def _list_changes(self, folder: str) -> dict[str, Stat]:
        paths = [path for path, kind in self._changed().items() if kind != DELETED]
        paths += [mount.path for mount in self._container.mounts if mount.type != "tmpfs"]
        prefix = join(folder, "")
        names = sorted({path[len(prefix) :].partition("/")[0] for path in paths if path.startswith(prefix)})
        if len(names) > MAX_CHANGED_ENTRIES and folder != "/":
            self._load_tree(folder, ())
            return dict(self._listings.get(folder, {}))
        return {name: found for name in names if (found := self._lookup(join(folder, name)))}

    def _load_tree(self, top: str, skip: Collection[str]) -> None:
        if self._hidden(top):
            return
        top = self._archive.nameable(top)
        listings: dict[str, dict[str, Stat]] = {"/": {}} if top == "/" else {}
        # By the first name of each file that has several, the others.
        links: dict[str, list[str]] = {}
        self._read_accounts()
        with self._archive.get(top) as tar:
            for count, member in enumerate(tar):
                if count > MAX_ENTRIES:
                    raise too_many_entries(top)
                parent, name = split(path := path_in(top, member.name))
                if member.islnk():
                    links.setdefault(path_in(top, member.linkname), []).append(path)
                if path != top:
                    self._batches.saw(parent, member.size)
                    if parent not in listings:
                        continue
                found = self._with_links(path, self._stat_of(path, member))
                if path != top:
                    listings[parent][name] = self._stats[path] = found
                if path != top and path in self._uncrossed:
                    continue
                if member.isdir() and (path == top or name not in skip) and not self.on_tmpfs(path):
                    listings[path] = {}
                elif member.issym():
                    self._targets[path] = member.linkname
                elif member.isreg() and member.size <= min(SMALL_FILE, self._room):
                    self._keep(path, tar, member)
        for first, others in links.items():
            self._link(listings, first, others)
        for path in self._uncrossed - {top}:
            parent, name = split(path)
            if name in listings.get(parent, ()) and (mounted := self._stat(path)):
                listings[parent][name] = self._stats[path] = mounted
        self._listings |= listings

    def _link(self, listings: dict[str, dict[str, Stat]], first: str, others: list[str]) -> None:
        """A tar has no inodes, and gives only the first name of a file its size."""
        folder, name = split(first)
        if first in self._hard_links:
            return
        if found := listings.get(folder, {}).get(name) or self._archive.head(first):
            inode = int.from_bytes(blake3(os.fsencode(first)).digest(7)) | 1 << 56
            for path in (first, *others):
                # A name in a skipped folder may be listed later, from a tar that lacks the other names.
                self._hard_links[path] = found.size, inode, 1 + len(others)
                folder, name = split(path)
                if entry := listings.get(folder, {}).get(name):
                    listings[folder][name] = self._stats[path] = self._with_links(path, entry)

    def _with_links(self, path: str, found: Stat) -> Stat:
        if path not in self._hard_links:
            return found
        size, inode, links = self._hard_links[path]
        return found._replace(size=size, inode=inode, links=links)

    def _read_accounts(self) -> None:
        """Call it before a download, during which the engine answers nothing else about the container."""
        if self._api.is_podman and self._accounts is None:
            texts = []
            for path in ("/etc/passwd", "/etc/group"):
                try:
                    texts.append(os.fsdecode(self._archive.read(path, 0, SMALL_FILE)))
                except OSError:
                    # An image need not have them.
                    texts.append("")
            self._archive.rest()
            self._accounts = Accounts(*texts)

    def _stat_of(self, path: str, member: tarfile.TarInfo) -> Stat:
        uid, gid = self._api.container_ids(member.uid, member.gid)
        if self._accounts:
            container = self._container
            with suppress(UsageError):
                _, uid, gid, _ = self._accounts.likely_owner(path, container.user, container.env.get("HOME"))
        return stat_of(member)._replace(uid=uid, gid=gid)

    def _keep(self, path: str, tar: tarfile.TarFile, member: tarfile.TarInfo) -> None:
        if source := tar.extractfile(member):
            self._contents[path] = source.read()
            self._room -= member.size

    def _read_link(self, path: str) -> str:
        self._hidden(path)
        if self._api.is_podman:
            # Podman follows a symlink that is asked for by name, but not one inside a folder.
            if (folder := split(path)[0]) == "/":
                return self._archive.link_end(path)
            self._load_tree(folder, ())
            if path not in self._targets:
                raise OSError(errno.EINVAL, "not a symbolic link", path)
            return self._targets[path]
        with self._archive.get(path) as tar:
            if (member := tar.next()) is None or not member.issym():
                raise OSError(errno.EINVAL, "not a symbolic link", path)
            return member.linkname

    def _download(self, folder: str, wanted: set[str]) -> None:
        """What does not come, or has changed since it was listed, is left to a call of its own."""
        self._contents, folder = {}, self._archive.nameable(folder)
        with suppress(OSError), self._archive.get(folder) as tar:
            for member in tar:
                if (path := path_in(folder, member.name)) in wanted:
                    wanted.remove(path)
                    listed = self._stats.get(path)
                    if (
                        member.isreg()
                        and path not in self._uncrossed
                        and listed
                        and listed[:3] == stat_of(member)[:3]
                    ):
                        self._keep(path, tar, member)
                    if not wanted:
                        break

    def _open(self, path: str, found: Stat) -> File:
        self._hidden(path)
        batch = self._batches.take(path)
        if not batch and (top := self._archive.nameable(path)) != path and found.size <= CACHE_BYTES:
            self._stats[path], batch = found, (top, {path})
        if batch:
            self._download(*batch)
            if path in self._contents:
                return self.open(path)
        self._read_accounts()
        with self._archive.get(path) as tar:
            if (member := tar.next()) is None or not member.isreg():
                raise FileNotFoundError(errno.ENOENT, "not a regular file", path)
            found = self._stat_of(path, member)._replace(
                ctime_ns=found.ctime_ns, inode=found.inode, links=found.links
            )
            if member.size <= SMALL_FILE and (source := tar.extractfile(member)):
                content = source.read()
                return FetchedFile(found, lambda offset, _: content[offset:])
        return FetchedFile(found, partial(self._archive.read, path), self._archive.rest)
