"""What signals mean to `run`."""

import math
import signal

from agentstated.jobs.deadline import Deadline
from agentstated.runtimes.docker.run_signals import Relay

_CANCELLING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_OTHERS = (signal.SIGUSR1, signal.SIGUSR2)
# As with `docker run`, this many signals force an end. What is left gets this many seconds.
_FORCING, _LAST_SECONDS = 3, 5.0


class CancelledError(BaseException):
    """A signal came while there was no agent to pass it to."""

    def __init__(self, number: int) -> None:
        self.exit_code = 128 + number


class Cancellation:
    def __init__(self, budget: Deadline, *, proxy: bool) -> None:
        self._budget, self._proxy = budget, proxy
        self._received: list[int] = []
        self._interrupts = True
        self.relay = Relay()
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

    def kill_at(self) -> float:
        if len(self._received) >= _FORCING:
            return 0
        return self._budget.kill_at if self._received else math.inf

    def _handle(self, number: int, _frame: object) -> None:
        if self._proxy:
            self.relay.send(number)
        if number in _CANCELLING:
            self._received.append(number)
            self._budget.start()
            if len(self._received) >= _FORCING:
                self._budget.cut(_LAST_SECONDS)
            if self._interrupts:
                self.resume()
