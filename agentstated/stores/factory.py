"""From settings to a store."""

from agentstated.settings import Settings
from agentstated.stores.folder import FolderStore
from agentstated.stores.retrying import RetryingStore
from agentstated.stores.s3 import S3Store
from agentstated.stores.store import Store


def open_store(settings: Settings) -> Store:
    """Make no request and create nothing."""
    if settings.store.startswith("s3://"):
        return RetryingStore(S3Store(settings.store, settings.s3))
    return FolderStore(settings.store, settings.folder.min_free)
