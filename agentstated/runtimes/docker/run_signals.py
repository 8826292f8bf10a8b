"""Passes our signals on to a container."""

import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue

from agentstated.errors import Error
from agentstated.runtimes.base import Runtime

_TICK = 0.05


class Relay:
    """A signal waits here until the container has started. `send` is safe in a signal handler."""

    def __init__(self) -> None:
        self._queue: SimpleQueue[int] = SimpleQueue()

    def send(self, number: int) -> None:
        self._queue.put(number)

    def open(self, engine: Runtime, container: str, kill_at: Callable[[], float]) -> None:
        """`kill_at` gives the monotonic time, so far, at which the container must be killed."""

        def pass_on() -> None:
            while True:
                with suppress(Empty):
                    deliver(self._queue.get(timeout=_TICK))
                if time.monotonic() >= kill_at():
                    deliver(signal.SIGKILL)
                    return

        def deliver(number: int) -> None:
            # It may have ended already.
            with suppress(Error):
                engine.kill(container, int(number))

        threading.Thread(target=pass_on, name="signals", daemon=True).start()
