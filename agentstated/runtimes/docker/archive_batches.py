"""Which folder to download so as to get many small files with one of Docker's slow archive calls."""

from collections import Counter, deque
from collections.abc import Mapping

from agentstated.paths import parents, within

# What a call and an entry of its tar cost, in bytes that could have been downloaded meanwhile.
_CALL, _ENTRY = 4 << 20, 8 << 10


class Batches:
    def __init__(self, room: int) -> None:
        """A batch ends at `room` bytes."""
        self._room = room
        # By folder, what downloading its own entries costs.
        self._own: Counter[str] = Counter()
        self.expect({})

    def saw(self, folder: str, size: int) -> None:
        self._own[folder] += size + _ENTRY

    def expect(self, sizes: Mapping[str, int]) -> None:
        """These files are about to be read, in this order, in which a folder's files lie together."""
        self._waiting, self._order = dict(sizes), deque(sizes)
        # By folder, for all that lies under it.
        self._cost: Counter[str] = Counter()
        self._count: Counter[str] = Counter()
        self._size: Counter[str] = Counter()
        for folder, cost in self._own.items() if sizes else ():
            self._cost.update(dict.fromkeys(parents(f"{folder}/"), cost))
        for path, size in sizes.items():
            self._tally(path, 1, size)

    def take(self, path: str) -> tuple[str, set[str]] | None:
        """A folder that is worth its download, and the files to keep from it, this one among them."""
        if path not in self._waiting:
            return None
        while self._order[0] != path:
            self._next()
        best = None
        for folder in parents(path):
            if folder not in self._own or (best and self._size[folder] > self._room):
                break
            if self._count[folder] > 1 + self._cost[folder] / _CALL:
                best = folder
        if best is None:
            return None
        batch, room = set(), self._room
        while self._order and room > 0 and within(self._order[0], best):
            batch.add(self._order[0])
            room -= self._next()
        return best, batch

    def _next(self) -> int:
        size = self._waiting.pop(path := self._order.popleft())
        self._tally(path, -1, -size)
        return size

    def _tally(self, path: str, count: int, size: int) -> None:
        for folder in parents(path):
            self._count[folder] += count
            self._size[folder] += size
