"""From settings to a store."""

from agentstated.settings import Settings
from agentstated.stores.folder import FolderStore
from agentstated.stores.retrying import RetryingStore
from agentstated.stores.s3 import S3Store
from agentstated.stores.store import Store


def open_store(settings: Settings, *, warm: bool = False) -> Store:
    """Make no request and create nothing. With `warm`, get ready for S3 in the background."""
    if not settings.store.startswith("s3://"):
        return FolderStore(settings.store, settings.folder.min_free)
    store = S3Store(settings.store, settings.s3)
    if warm:
        store.warm()
    return RetryingStore(store)
