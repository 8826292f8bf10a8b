"""From settings to a store."""

from functools import cache

from agentstated.settings import Settings
from agentstated.stores.clock import StoreClock
from agentstated.stores.folder import FolderStore
from agentstated.stores.retrying import RetryingStore
from agentstated.stores.s3 import S3Store
from agentstated.stores.store import Store


def open_store(settings: Settings) -> Store:
    """Make no request and create nothing."""
    if settings.store.startswith("s3://"):
        return RetryingStore(_with_clock(S3Store(settings.store, settings.s3)))
    return _with_clock(FolderStore(settings.store, settings.folder.min_free))


def _with_clock(store: Store) -> Store:
    store.clock = _clock(store.url)
    return store


@cache
def _clock(url: str) -> StoreClock:
    """One for the process, so that a capture knows what the restore before it saw."""
    return StoreClock()
