"""What a session is known to have in this container."""

from collections.abc import Iterator, Mapping
from typing import TypeVar

from agentstated.archive.state import State
from agentstated.fs.fingerprint import UNVERIFIED
from agentstated.paths import parents

T = TypeVar("T")


class KnownPaths:
    """All paths are stored ones."""

    def __init__(self, state: State, seen: dict[str, object]) -> None:
        self.state = state
        # Each path that has been met in this container, with its fingerprint when it was last read.
        # A path of the session that is not here never arrived, so its absence is no deletion.
        self.seen = seen
        # Since when each of these has been believed on less than a full reading: a log that was only read at
        # its end, a file that is mapped for writing, or one that was left out.
        self.doubtful: dict[str, float] = {}
        # The paths whose deletion waits for the next checkpoint.
        self.deleting: set[str] = set()
        # The folders above the session's files, and above all the paths that have been met.
        self.folders: set[str] = set()
        self._seen_folders: set[str] = set()
        for stored in state.files:
            _add_parents(self.folders, stored)
        for stored in seen:
            _add_parents(self._seen_folders, stored)

    def holds(self, stored: str) -> bool:
        """Whether the session has its own word on the path, so that the base's no longer counts."""
        state = self.state
        return (
            stored in self.seen or stored in state.files or stored in state.deleted or stored in self.deleting
        )

    def note(self, stored: str, mark: int) -> None:
        if stored not in self.seen:
            _add_parents(self._seen_folders, stored)
        self.seen[stored] = mark

    def store(self, stored: str) -> None:
        _add_parents(self.folders, stored)

    def forget(self, stored: str) -> None:
        self.seen.pop(stored, None)
        self.doubtful.pop(stored, None)

    def distrust(self, stored: str) -> None:
        self.note(stored, UNVERIFIED)

    def under(self, tops: Mapping[str, T]) -> Iterator[tuple[str, T]]:
        """Each path that has been met at or under a top, with the nearest top's value, in one pass."""
        yield from ((stored, value) for stored, value in tops.items() if stored in self.seen)
        if self._seen_folders.isdisjoint(tops):
            return
        nearest: dict[str, str] = {}
        for stored in self.seen:
            folder = stored.rpartition("/")[0]
            if (top := nearest.get(folder)) is None:
                top = nearest[folder] = next((p for p in parents(stored) if p in tops), "")
            if top and stored not in tops:
                yield stored, tops[top]


def _add_parents(folders: set[str], stored: str) -> None:
    while (stored := stored.rpartition("/")[0]) and stored not in folders:
        folders.add(stored)
