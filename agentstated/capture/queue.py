"""The changes of one session that have been noticed and not yet read."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import chain

from agentstated.capture.scan.changes import Departure
from agentstated.capture.scan.findings import Found, Gone

Change = Found | tuple[Departure, Gone]

# Git-ignored output of more than this many bytes waits for the end of the turn, or for this many seconds.
_BULKY = 4 << 20
LONGEST_DEFERRAL = 300.0


@dataclass
class ChangeQueue:
    """One priority's changes, by stored path, and the batch of them that is being read."""

    waiting: dict[str, Change] = field(default_factory=dict)
    # It pauses between files and pieces, with whether the spool has room to go on.
    batch: Iterator[bool] | None = None
    half_read: str | None = None

    def __bool__(self) -> bool:
        return bool(self.waiting or self.batch)

    def unread(self) -> Iterator[str]:
        return chain(filter(None, [self.half_read]), self.waiting)

    def size(self) -> int:
        return sum(change.stat.size for change in self.waiting.values() if isinstance(change, Found))


def bulky(changes: dict[str, Change], already: int, is_written: Callable[[str], bool]) -> list[str]:
    """The git-ignored files among the changes, if with `already` bytes of others they are many."""
    files = [(stored, c) for stored, c in changes.items() if isinstance(c, Found) and c.folder.checkout]
    if already + sum(found.stat.size for _, found in files) <= _BULKY:
        return []
    ignored = {
        stored: found.stat.size
        for stored, found in files
        if found.folder.checkout
        and found.folder.checkout.ignored(found.path, False)
        and not is_written(found.path)
    }
    return list(ignored) if already + sum(ignored.values()) > _BULKY else []
