"""A cache of objects' bytes."""

import threading
from collections import OrderedDict
from collections.abc import Callable


class ByteCache:
    """It drops the oldest entries to stay within a number of bytes. Safe to share among threads."""

    def __init__(self, limit: int) -> None:
        self._limit, self._size = limit, 0
        self._entries: OrderedDict[str, bytes] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: str) -> bytes | None:
        return self._entries.get(key)

    def add(self, key: str, data: bytes) -> None:
        with self._lock:
            if key not in self._entries and len(data) <= self._limit:
                self._entries[key] = data
                self._size += len(data)
                while self._size > self._limit:
                    self._size -= len(self._entries.popitem(last=False)[1])

    def drop(self, unwanted: Callable[[str], bool]) -> None:
        with self._lock:
            for key in list(filter(unwanted, self._entries)):
                self._size -= len(self._entries.pop(key))
