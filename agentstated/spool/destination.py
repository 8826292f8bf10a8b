"""What a process's captures into one store share: the spool, its uploader, and a view of the store."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack
from pathlib import Path
from typing import Self, TypeVar

from agentstated import config
from agentstated.archive.archive import Archive
from agentstated.archive.codec import Codec
from agentstated.background import aside
from agentstated.errors import UsageError
from agentstated.settings import Settings, matches, same_store
from agentstated.spool import files as spool_files
from agentstated.spool.files import Spooled
from agentstated.spool.overlay import SpooledStore
from agentstated.spool.spool import Spool
from agentstated.spool.uploader import Uploader
from agentstated.state import directory, ledger
from agentstated.state.recovery import LedgerRecovery
from agentstated.stores.factory import open_store

T = TypeVar("T")


class Destination:
    def __init__(self, settings: Settings) -> None:
        """`settings` are those of one store, as `Settings.for_workspace` gives them."""
        assert not settings.tenants
        self.settings = settings
        self.host = config.host_id(settings)
        self.codec = Codec.from_settings(settings.encryption)
        self.store = open_store(settings)
        self.ledgers = ledger.root(settings)
        try:
            root = spool_files.root(settings.state_dir, self.store.url)
            for folder in (root, self.ledgers):
                directory.require_ours(folder.parent)
            self.spool = Spool(
                root,
                settings.spool,
                LedgerRecovery(settings, self.codec),
                self.store.clock,
                shares_disk=bool(settings.other_paths),
            )
            self.spool.adopt()
        except OSError as error:
            raise UsageError(
                f"cannot use the state directory {settings.state_dir}: {error.strerror}"
            ) from None
        self.uploader = Uploader(self.spool, self.store)
        # These show what is still in the spool too.
        self.spooled: SpooledStore = _OwnView(self)
        self.archive = Archive(self.spooled, self.codec)

    def background(self, work: Callable[[], T]) -> Future[T]:
        """Run something that needs the network. A store that hangs holds up neither capture nor exit."""
        return aside(work)

    def close(self) -> None:
        """Whatever the store has not acknowledged stays in the spool, for the next process to send."""
        self.uploader.stop()
        self.spool.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Destinations:
    """One for each store, the default one first. They share nothing but the disk."""

    def __init__(self, settings: Settings) -> None:
        if settings.only_store and not same_store(settings.only_store, settings.store):
            raise UsageError(
                f"{settings.only_store} is a tenant's store, so it cannot be the default one too"
            )
        self.settings, self.host = settings, config.host_id(settings)
        # The patterns of tenants that a reload could not set up. Their sessions stay out of other stores.
        self.refused: tuple[str, ...] = ()
        with ExitStack() as opened:
            self._all = [opened.enter_context(Destination(each)) for each in settings.every_store()]
            self._opened = opened.pop_all()

    def __iter__(self) -> Iterator[Destination]:
        return iter(self._all)

    def for_workspace(self, name: str) -> Destination:
        found = self.of_store(self.settings.for_workspace(name).store)
        assert found
        if found is self._all[0] and matches(name, self.refused):
            raise UsageError(f"the [[tenants]] entry for workspace {name} was refused: correct it and reload")
        return found

    def of_store(self, url: str) -> Destination | None:
        return next((each for each in self._all if same_store(each.settings.store, url)), None)

    def update(self, settings: Settings) -> None:
        """Take on settings that have the same stores and keys."""
        self.settings, self.refused = settings, ()
        for destination, own in zip(self._all, settings.every_store(), strict=True):
            destination.settings = own

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._opened.close()


class _OwnView(SpooledStore):
    """It also knows what this process has in memory: objects that wait there, and some that it has sent."""

    def __init__(self, destination: Destination) -> None:
        super().__init__(destination.store, destination.settings.state_dir)
        self._spool, self._uploader = destination.spool, destination.uploader

    def waiting(self, prefix: str = "") -> dict[str, tuple[Spooled, Path | bytes]]:
        # Memory is read first, since objects move from there to the disk.
        in_memory = {
            file.key: (file, data)
            for file, data in self._spool.in_memory().items()
            if file.key.startswith(prefix)
        }
        return {**in_memory, **super().waiting(prefix)}

    def get(self, key: str, start: int = 0, length: int | None = None) -> bytes:
        if (data := self._uploader.recall(key)) is None:
            return super().get(key, start, length)
        return data[start:][:length]
