"""What signals mean to `run`."""

import math
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue

from agentstated.errors import Error
from agentstated.jobs.deadline import Deadline

_CANCELLING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_OTHERS = (signal.SIGUSR1, signal.SIGUSR2)
# As with `docker run`, this many signals force an end. What is left gets this many seconds.
_FORCING, _LAST_SECONDS = 3, 5.0
_TICK = 0.05


class CancelledError(BaseException):
    """A signal came while there was no agent to pass it to."""

    def __init__(self, number: int) -> None:
        self.exit_code = 128 + number


class Cancellation:
    def __init__(self, deadline: Deadline, grace: float | None, *, proxy: bool) -> None:
        """`grace` is how long whoever sends a signal waits before killing us."""
        self._deadline, self._grace, self._proxy = deadline, grace, proxy
        self._received: list[int] = []
        self._interrupts = True
        # Signals wait here until the container has started. A handler may put to this kind of queue.
        self._unsent: SimpleQueue[int] = SimpleQueue()
        for number in (*_CANCELLING, *_OTHERS):
            # Under nohup, for one, it is meant to be ignored.
            if signal.getsignal(number) is not signal.SIG_IGN:
                signal.signal(number, self._handle)

    def defer(self) -> None:
        """From here, a signal is noted and passed on, and interrupts nothing."""
        self._interrupts = False

    def resume(self) -> None:
        """Raise `CancelledError` for a signal that has come, or when one does."""
        self._interrupts = not self._received
        if self._received:
            raise CancelledError(self._received[0])

    def cancelled(self) -> bool:
        return bool(self._received)

    def forward_to(self, send: Callable[[int], None]) -> None:
        """Pass signals on to the container from now, and kill it at `kill_at`."""

        def deliver(number: int) -> None:
            # It may have ended already.
            with suppress(Error):
                send(int(number))

        def forward() -> None:
            while time.monotonic() < self.kill_at():
                with suppress(Empty):
                    deliver(self._unsent.get(timeout=_TICK))
            deliver(signal.SIGKILL)

        threading.Thread(target=forward, name="signals", daemon=True).start()

    def kill_at(self) -> float:
        """The monotonic time, so far, at which the container must be killed."""
        if len(self._received) >= _FORCING:
            return 0
        return self._deadline.kill_at if self._received else math.inf

    def _handle(self, number: int, _frame: object) -> None:
        if self._proxy:
            self._unsent.put(number)
        if number in _CANCELLING:
            self._received.append(number)
            self._deadline.start()
            if self._grace:
                self._deadline.cut(self._grace)
            if len(self._received) >= _FORCING:
                self._deadline.cut(_LAST_SECONDS)
            if self._interrupts:
                self.resume()
