"""Where a writer's objects go: the spool, or straight to a store."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Collection

from agentstated.stores.clock import StoreClock
from agentstated.stores.store import Store


class Draft(ABC):
    """An object being written. It gets its key last, when it is known to be a pack or a checkpoint."""

    size = 0
    # Gives the key of a stored object that may have the same bytes. It may wait for the store.
    twin: Callable[[], str | None] | None = None

    @abstractmethod
    def write(self, data: bytes) -> None: ...

    @abstractmethod
    def finish(self, key: str, needs: Collection[str] = ()) -> None:
        """The packs in `needs`, and the session's earlier checkpoints, reach the store first."""

    @abstractmethod
    def discard(self) -> None: ...


class Sink(ABC):
    # That of the store which the objects will reach.
    clock: StoreClock

    @abstractmethod
    def draft(self) -> Draft: ...


class StoreSink(Sink):
    """Each object is stored by the time that `finish` returns."""

    def __init__(self, store: Store) -> None:
        self._store, self.clock = store, store.clock

    def draft(self) -> Draft:
        return BufferedDraft(self._put)

    def _put(self, key: str, data: bytes, twin: str | None) -> None:
        self._store.put_copy(key, data, twin)


class DeferredSink(StoreSink):
    """Objects wait in memory until `flush` has had each acknowledged.

    A PUT that failed may land all the same. Sending the same object again, first, cannot fork a branch.
    """

    def __init__(self, store: Store) -> None:
        super().__init__(store)
        self._waiting: deque[tuple[str, bytes]] = deque()

    @property
    def size(self) -> int:
        return sum(len(key) + len(data) for key, data in self._waiting)

    def flush(self) -> None:
        while self._waiting:
            self._store.put(*self._waiting[0])
            self._waiting.popleft()

    def _put(self, key: str, data: bytes, twin: str | None) -> None:
        self._waiting.append((key, data))


class BufferedDraft(Draft):
    """It is held in memory, and given to `put` with its key and its twin's."""

    def __init__(self, put: Callable[[str, bytes, str | None], None]) -> None:
        self._put = put
        self._parts: list[bytes] = []

    def write(self, data: bytes) -> None:
        self._parts.append(data)
        self.size += len(data)

    def finish(self, key: str, needs: Collection[str] = ()) -> None:
        self._put(key, b"".join(self._parts), self.twin and self.twin())

    def discard(self) -> None:
        self._parts.clear()
