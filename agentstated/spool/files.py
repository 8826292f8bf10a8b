"""The spool on disk: `spool/<store>/<process>/<ticket>~<checksum>~<key>`, one file for each object.

Each process has a folder, and holds a lock on it while it lives. The next one takes over what it leaves.
"""

import contextlib
import fcntl
import os
import re
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from agentstated.archive import names
from agentstated.archive.archive import Archive
from agentstated.archive.records import digest
from agentstated.errors import StoreError
from agentstated.settings import Settings
from agentstated.stores.store import Listed, Store

CHECKSUM = 12
DAMAGED = "damaged"
_NAME = re.compile(r"([0-9a-f]{16})~([0-9a-f]{12})~(.+)")


class Spooled(NamedTuple):
    ticket: int
    checksum: str
    key: str

    @property
    def name(self) -> str:
        return f"{self.ticket:016x}~{self.checksum}~{self.key.replace('/', '+')}"

    def intact(self, data: bytes) -> bool:
        return digest(data).startswith(self.checksum)


def for_store(state_dir: str, part: str, store_url: str) -> Path:
    """Local state is kept apart by store, so that a change of setting sends nothing to the wrong one."""
    return Path(state_dir, part, digest(os.fsencode(store_url.rstrip("/")))[:16])


def make_private(folder: Path) -> None:
    """Make a folder, and any missing parents, for the owner alone."""
    if not folder.is_dir():
        make_private(folder.parent)
        folder.mkdir(0o700, exist_ok=True)


def lock(path: Path, flags: int = os.O_RDWR | os.O_CREAT) -> int | None:
    """A descriptor that holds the path's lock until it is closed, or None if another has it."""
    descriptor = os.open(path, flags, 0o600)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        return None
    return descriptor


def entries(folder: Path) -> list[str]:
    try:
        return os.listdir(folder)
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return []


def folders(root: Path) -> list[Path]:
    return [root / name for name in entries(root) if name != DAMAGED and not name.startswith(".")]


def contents(folder: Path) -> list[Spooled]:
    """In the order of their tickets."""
    matches = filter(None, map(_NAME.fullmatch, entries(folder)))
    return sorted(Spooled(int(match[1], 16), match[2], match[3].replace("+", "/")) for match in matches)


class SpooledStore(Store):
    """For reading: a store as it will be once every spool in a state directory has emptied into it."""

    def __init__(self, store: Store, state_dir: str, *, offline: bool = False) -> None:
        """With `offline`, listings show the spool alone."""
        self.url = store.url
        self._store, self._offline = store, offline
        self._root = for_store(state_dir, "spool", store.url)

    def waiting(self, prefix: str = "") -> dict[str, tuple[Spooled, Path]]:
        """What the store has yet to acknowledge, by key."""
        return {
            item.key: (item, folder / item.name)
            for folder in folders(self._root)
            for item in contents(folder)
            if item.key.startswith(prefix)
        }

    def holds(self, session: str) -> bool:
        """Whether some of a session has yet to reach the store."""
        return bool(self.waiting(names.session_prefix(session)))

    def get(self, key: str, start: int = 0, length: int | None = None) -> bytes:
        if found := self.waiting(key).get(key):
            with contextlib.suppress(FileNotFoundError), found[1].open("rb") as file:
                file.seek(max(os.fstat(file.fileno()).st_size + start, 0) if start < 0 else start)
                return file.read(length)
        return self._store.get(key, start, length)

    def objects(self, prefix: str, *, after: str = "", limit: int | None = None) -> Iterator[Listed]:
        # The spool is read first: an object leaves it only once the store has it.
        waiting = [item for item, _ in self.waiting(prefix).values() if item.key > after]
        stored = iter(()) if self._offline else self._store.objects(prefix, after=after, limit=limit)
        if not waiting:
            return stored
        found = {item.key: item for item in stored}
        # Whatever the store's clock says, it will date these after all that it holds, and in this order.
        latest = max([time.time(), *(item.modified for item in found.values())])
        for place, item in enumerate(sorted(waiting), 1):
            found.setdefault(item.key, Listed(item.key, 0, latest + place / 1e4))
        return iter(sorted(found.values())[:limit])

    def folders(self, prefix: str, *, after: str = "") -> Iterator[str]:
        ends = ((key, key.find("/", len(prefix))) for key in self.waiting(prefix))
        waiting = {key[: end + 1] for key, end in ends if end >= 0 and key[: end + 1] > after}
        stored = iter(()) if self._offline else self._store.folders(prefix, after=after)
        return iter(sorted(waiting.union(stored))) if waiting else stored

    def put(self, key: str, data: bytes) -> None:
        raise StoreError("this view of the store is for reading")

    def delete(self, keys: Sequence[str]) -> None:
        raise StoreError("this view of the store is for reading")


def open_archive(settings: Settings) -> Archive:
    """For reading: the store, with whatever this host has spooled for it."""
    return with_spool(Archive.from_settings(settings), settings)


def with_spool(archive: Archive, settings: Settings) -> Archive:
    return Archive(SpooledStore(archive.store, settings.state_dir), archive.codec)
