"""User and group ids as a container with a user namespace sees them, and as the host does."""

from pathlib import Path
from typing import NamedTuple

NOBODY = 65534


class IdMap(NamedTuple):
    # The first id inside, the first outside, and how many.
    ranges: tuple[tuple[int, ...], ...]

    def inward(self, number: int) -> int:
        return next((number - out + inner for inner, out, n in self.ranges if 0 <= number - out < n), NOBODY)

    def outward(self, number: int) -> int:
        return next(
            (number - inner + out for inner, out, n in self.ranges if 0 <= number - inner < n), NOBODY
        )


class Owners(NamedTuple):
    users: IdMap
    groups: IdMap


def owners_of(pid: int) -> Owners | None:
    """None where a process sees the same ids as we do."""

    def maps(process: int | str) -> Owners:
        texts = (Path(f"/proc/{process}/{name}").read_text() for name in ("uid_map", "gid_map"))
        return Owners(*(IdMap(tuple(tuple(map(int, row.split())) for row in t.splitlines())) for t in texts))

    try:
        theirs = maps(pid)
        return None if theirs == maps("self") else theirs
    except FileNotFoundError:
        return None
