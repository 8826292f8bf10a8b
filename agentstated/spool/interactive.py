"""The destination of a command that someone is waiting for."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

from agentstated.archive import hints
from agentstated.errors import StoreUnavailableError
from agentstated.settings import Settings
from agentstated.spool.destination import Destination

T = TypeVar("T")

_TICK = 0.1
# Most questions are answered sooner, and cost no second request.
_SUSPECT_AFTER = 0.5
_ASK_EVERY = 1.0
_CHECK_KEY, _CHECK_PATIENCE = "checks/writable", 10.0


class InteractiveDestination(Destination):
    """It waits for a store that is slow, but not for one that leaves even the smallest listing unanswered."""

    def __init__(self, settings: Settings, patience: float) -> None:
        super().__init__(settings)
        self._patience = patience
        self._lock = threading.Lock()
        self._ping: Future[object] | None = None
        self._pinged = 0.0

    def check(self) -> Future[None]:
        """Make a real write. It needs no right to delete, and leaves only the one empty object."""
        return self._watched(lambda: self.store.put(_CHECK_KEY, b""), _CHECK_PATIENCE)

    def silence(self, patience: float) -> StoreUnavailableError | None:
        """Whether the store has stopped answering. It never blocks, so ask repeatedly."""
        with self._lock:
            now = time.monotonic()
            if self._ping is None or (self._ping.done() and now - self._pinged >= _ASK_EVERY):
                self._ping = super().background(lambda: list(hints.recent(self.store, limit=1)))
                self._pinged = now
            if self._ping.done() or now - self._pinged < patience:
                return None
        return StoreUnavailableError(f"{self.store.url} does not answer: check its endpoint and the network")

    def background(self, work: Callable[[], T]) -> Future[T]:
        return self._watched(work, self._patience)

    def _watched(self, work: Callable[[], T], patience: float) -> Future[T]:
        answer = super().background(work)

        def await_answer() -> T:
            pause = _SUSPECT_AFTER
            while not wait([answer], pause).done:
                if error := self.silence(patience):
                    raise error
                pause = _TICK
            return answer.result()

        return super().background(await_answer)
