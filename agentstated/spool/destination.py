"""What all of a process's captures share: the spool, its uploader, and a view of the store through it."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Self, TypeVar

from agentstated import config
from agentstated.archive.archive import Archive
from agentstated.archive.codec import Codec
from agentstated.background import aside
from agentstated.errors import UsageError
from agentstated.settings import Settings
from agentstated.spool import files as spool_files
from agentstated.spool.overlay import SpooledStore
from agentstated.spool.spool import Spool
from agentstated.spool.uploader import Uploader
from agentstated.state import ledger
from agentstated.state.recovery import LedgerRecovery
from agentstated.stores.factory import open_store

T = TypeVar("T")


class Destination:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.host = config.host_id(settings)
        self.codec = Codec.from_settings(settings.encryption)
        self.store = open_store(settings)
        self.ledgers = ledger.root(settings)
        try:
            root = spool_files.root(settings.state_dir, self.store.url)
            self.spool = Spool(root, settings.spool, LedgerRecovery(settings, self.codec))
            self.spool.adopt()
        except OSError as error:
            raise UsageError(
                f"cannot use the state directory {settings.state_dir}: {error.strerror}"
            ) from None
        self.uploader = Uploader(self.spool, self.store)
        # It shows what is still in the spool too.
        self.archive = Archive(_Recalling(self), self.codec)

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


class _Recalling(SpooledStore):
    def __init__(self, pipeline: Destination) -> None:
        super().__init__(pipeline.store, pipeline.settings.state_dir)
        self._uploader = pipeline.uploader

    def get(self, key: str, start: int = 0, length: int | None = None) -> bytes:
        if (data := self._uploader.recall(key)) is None:
            return super().get(key, start, length)
        return data[start:] if length is None else data[start : start + length]
