"""How a deadline is shared among stopping a container, reading it, uploading, and writing leftovers."""

import math
import time

from agentstated.settings import DAY

_STOPPING, _LONGEST_STOP = 0.4, 10.0
_READING, _UPLOADING = 0.7, 1.0
# What has been read is safe in the leftovers too, so reading gets more, and writing them the end.
_READING_FOR_LEFTOVERS, _UPLOADING_FOR_LEFTOVERS = 0.8, 0.85


class Deadline:
    """Its times are monotonic, and infinite while there is no limit. Signal handlers may call it."""

    def __init__(self, seconds: float | None, *, leftovers: bool) -> None:
        self.seconds = seconds
        self._reading = _READING_FOR_LEFTOVERS if leftovers else _READING
        self._uploading = _UPLOADING_FOR_LEFTOVERS if leftovers else _UPLOADING
        self.kill_at = self.read_by = self.upload_by = math.inf

    def start(self) -> None:
        """Only the first call counts."""
        if self.seconds is not None:
            self.cut(self.seconds)

    def cut(self, seconds: float) -> None:
        """Allow at most this long from now."""
        now = time.monotonic()
        self.kill_at = min(self.kill_at, now + min(seconds * _STOPPING, _LONGEST_STOP))
        self.read_by = min(self.read_by, now + seconds * self._reading)
        self.upload_by = min(self.upload_by, now + seconds * self._uploading)


def seconds_until(moment: float) -> float:
    """A day stands for no limit, where a number must be given."""
    return min(max(moment - time.monotonic(), 0), DAY)
