"""A file's stat as one number. The stats of 200,000 files would take too much memory to keep."""

from stat import S_ISDIR

from agentstated.fs.base import Stat

# It stands for a path that is in the container, but whose stored version no stat vouches for.
UNVERIFIED = 0
# Python keeps a larger number in more memory.
_RANGE = (1 << 60) - 1


def fingerprint(stat: Stat) -> int:
    """Always positive. A folder's times move with its entries, so only its mode counts."""
    return hash((stat.mode,) if S_ISDIR(stat.mode) else stat[:5]) % _RANGE + 1


def is_racy(stat: Stat, now: float, tick_ns: int) -> bool:
    """Whether the file changed so recently that another write could leave it with the same times."""
    return not S_ISDIR(stat.mode) and abs(now * 1e9 - stat.changed_ns) < tick_ns
