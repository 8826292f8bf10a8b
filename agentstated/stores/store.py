"""What the archive needs from a place that keeps objects."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from agentstated.stores.clock import StoreClock


class Listed(NamedTuple):
    key: str
    size: int
    # Seconds since the epoch, by the store's clock. S3 rounds it to whole seconds.
    modified: float


class Store(ABC):
    """Immutable objects under ASCII keys, relative to the store's prefix. Safe to share among threads.

    Methods raise `StoreUnavailableError` when a later try may work, and `StoreError` otherwise.
    """

    url: str

    @cached_property
    def clock(self) -> StoreClock:
        return StoreClock()

    @abstractmethod
    def put(self, key: str, data: bytes) -> None:
        """Store the whole object or nothing. Returning means that it is durable."""

    def put_copy(self, key: str, data: bytes, source: str | None) -> bool:
        """As `put`, but if the object `source` has the same bytes, copy it in the store. True if it did."""
        if source and self._copy(source, key, data):
            return True
        self.put(key, data)
        return False

    def _copy(self, source: str, key: str, data: bytes) -> bool:
        """False for any failure: a `put` follows, which says what is wrong if anything is."""
        return False

    @abstractmethod
    def get(self, key: str, start: int = 0, length: int | None = None) -> bytes:
        """Read an object or a range of it; a negative start reads the last bytes.

        A range that passes either end gives what there is. Raises `MissingObjectError`.
        """

    @abstractmethod
    def objects(self, prefix: str, *, after: str = "", limit: int | None = None) -> Iterator[Listed]:
        """List the keys that start with `prefix` and sort after `after`, in order, a page at a time."""

    @abstractmethod
    def folders(self, prefix: str, *, after: str = "") -> Iterator[str]:
        """List the distinct `KEY/` that start with `prefix` and end at the next slash, in order."""

    @abstractmethod
    def delete(self, keys: Sequence[str]) -> None:
        """Delete objects. One that is already gone is no error."""
