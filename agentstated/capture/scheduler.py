"""When to store a change: at once after a quiet spell, and less often for what keeps changing."""

from msgspec import Struct

# Writes that belong together, such as a temp file and its rename, arrive within this. It outlasts a tick of
# the clock that dates files, or each would have to be read a second time.
GATHER = 0.021
# A session may run this far ahead of its pace, so that a short burst is not held back.
_CREDIT = 4.0
# What a checkpoint costs, in seconds of pace. The first keeps up with one write a second without delay.
# The second, for a stream of writes, leaves room under one request a second for hints and snapshots.
_SINGLE, _STREAM = 0.9, 1.35
_FIRST_BACKOFF, _LONGEST_BACKOFF = 1.0, 60.0


class _Hot(Struct):
    changed: float
    read: float = 0
    backoff: float = 0


class Pace:
    def __init__(self, quiet: float) -> None:
        """A file that has not changed for `quiet` seconds has come to rest."""
        self._quiet = quiet
        self._hot: dict[str, _Hot] = {}
        self._ready = 0.0
        self._first: float | None = None
        self._last = 0.0

    def changed(self, path: str, now: float, *, urgent: bool) -> None:
        """Note a change. An urgent file is never held back for changing often."""
        hot = None if urgent else self._hot.get(path)
        if hot:
            if now - hot.changed >= self._quiet:
                hot.backoff = 0
            hot.changed = now
        if not (hot and hot.backoff):
            self._first = now if self._first is None else self._first
            self._last = now

    def due(self, path: str) -> float:
        hot = self._hot.get(path)
        if hot and hot.backoff:
            return max(self._ready, min(hot.read + hot.backoff, hot.changed + self._quiet))
        return self._ready

    def read(self, path: str, now: float) -> None:
        """Note that a file which is not urgent is being stored."""
        hot = self._hot.setdefault(path, _Hot(now))
        hot.read, hot.backoff = now, min(max(hot.backoff * 3, _FIRST_BACKOFF), _LONGEST_BACKOFF)

    def unchanged(self) -> None:
        """Note that all the changes since the last checkpoint came to nothing."""
        self._first = None

    def stored(self, now: float) -> None:
        """Note a checkpoint."""
        single = self._first is not None and self._last - self._first < 4 * GATHER
        self._ready = max(self._ready, now - _CREDIT) + (_SINGLE if single else _STREAM)
        self._ready = min(self._ready, now + _STREAM)
        self._first = None
        self._hot = {path: hot for path, hot in self._hot.items() if now - hot.changed < 2 * self._quiet}
