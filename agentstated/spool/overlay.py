"""A read-only view of a store that includes what this host has spooled for it."""

import contextlib
import io
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

from agentstated.archive import names
from agentstated.archive.archive import Archive
from agentstated.errors import StoreError
from agentstated.settings import Settings, same_store
from agentstated.spool import files
from agentstated.spool.files import Spooled
from agentstated.stores.factory import open_store
from agentstated.stores.store import Listed, Store


class SpooledStore(Store):
    """For reading: a store as it will be once every spool in a state directory has emptied into it."""

    def __init__(self, store: Store, state_dir: str, *, offline: bool = False) -> None:
        """With `offline`, listings show the spool alone."""
        self.url, self.clock = store.url, store.clock
        self._store, self._offline = store, offline
        self._root = files.root(state_dir, store.url)

    def waiting(self, prefix: str = "") -> dict[str, tuple[Spooled, Path | bytes]]:
        """What the store has yet to acknowledge, by key, with its file or its bytes."""
        return {
            item.key: (item, folder / item.name)
            for folder in files.folders(self._root)
            for item in files.contents(folder)
            if item.key.startswith(prefix)
        }

    def holds(self, session: str) -> bool:
        """Whether some of a session has yet to reach the store."""
        return bool(self.waiting(names.session_prefix(session)))

    def get(self, key: str, start: int = 0, length: int | None = None) -> bytes:
        if found := self.waiting(key).get(key):
            with contextlib.suppress(FileNotFoundError), opened(found[1]) as file:
                file.seek(max(file.seek(0, os.SEEK_END) + start, 0) if start < 0 else start)
                return file.read(-1 if length is None else length)
        return self._store.get(key, start, length)

    def objects(self, prefix: str, *, after: str = "", limit: int | None = None) -> Iterator[Listed]:
        # The spool is read first: an object leaves it only once the store has it.
        waiting = [item for item, _ in self.waiting(prefix).values() if item.key > after]
        stored = iter(()) if self._offline else self._store.objects(prefix, after=after, limit=limit)
        if not waiting:
            return stored
        found = {item.key: item for item in stored}
        # Whatever the store's clock says, it will date these after all that it holds, and in this order.
        latest = max([self.clock.now(), *(item.modified for item in found.values())])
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


def for_writing(view: Store, settings: Settings) -> Store:
    """The settings' store. If `view` reads that one, its client serves: another would take 50 ms to make."""
    if isinstance(view, SpooledStore) and same_store(view.url, settings.store):
        return view._store
    return open_store(settings)


def opened(source: Path | bytes) -> BinaryIO:
    return source.open("rb") if isinstance(source, Path) else io.BytesIO(source)


def open_archive(settings: Settings) -> Archive:
    """For reading: the store, with whatever this host has spooled for it."""
    return with_spool(Archive.from_settings(settings), settings)


def with_spool(archive: Archive, settings: Settings) -> Archive:
    return Archive(SpooledStore(archive.store, settings.state_dir), archive.codec)
