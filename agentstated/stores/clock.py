"""The store's clock, estimated from its answers. It is the one clock that all hosts have in common."""

import time
from collections.abc import Callable

# HTTP dates, and some filesystems' times, are cut to whole seconds.
_RESOLUTION = 1.0
# An offset that is this much too high is left alone, so that times do not step back between two answers.
_TOLERANCE = 1.0


class StoreClock:
    """It costs no request. A host whose clock agrees with the store's keeps its own, finer times."""

    def __init__(self, host: Callable[[], float] = time.time) -> None:
        self.host = host
        # The seconds to add to this host's times, and whether any answer has borne that out.
        self.offset, self.known = 0.0, False

    def now(self) -> float:
        return self.host() + self.offset

    def observe(self, stamp: float, asked: float) -> None:
        """The store's clock showed `stamp` at some moment between the host's time `asked` and now."""
        low, high = stamp - self.host(), stamp + _RESOLUTION - asked
        if not low <= self.offset <= high + _TOLERANCE:
            self.offset = 0.0 if low <= 0 <= high else low
        self.known = True

    def pass_beyond(self, moment: float) -> None:
        """This host has seen what happened at that moment, so whatever it does next comes later."""
        self.offset = max(self.offset, moment - self.host())
