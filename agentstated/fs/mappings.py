"""Files that processes have mapped shared and writable. A write to such a mapping moves no timestamp."""

import os
import re
from collections.abc import Callable, Iterable

# A line of /proc/<pid>/maps from its permissions on: the offset, the device, the inode and the path.
_SHARED_WRITABLE = re.compile(rb" rw.s [0-9a-f]+ \S+ ([1-9]\d*) +(/.*)")
_MAX_MAPS = 16 << 20


def mapped_files(maps: bytes) -> set[tuple[int, str]]:
    """The inode and path of each, from the text of /proc/<pid>/maps."""
    return {(int(inode), os.fsdecode(path)) for inode, path in _SHARED_WRITABLE.findall(maps)}


def mapped_by(pid: int | str) -> set[tuple[int, str]]:
    """Raises `PermissionError` for another user's process."""
    try:
        with open(f"/proc/{pid}/maps", "rb") as maps:
            return mapped_files(maps.read(_MAX_MAPS))
    except (FileNotFoundError, ProcessLookupError):
        return set()


def inodes_of(mapped: Iterable[tuple[int, str]], inode_at: Callable[[str], int]) -> set[int]:
    """On overlayfs, `maps` and `stat` can give one file different inode numbers, so both count."""
    inodes = set()
    for inode, path in mapped:
        inodes.add(inode)
        try:
            inodes.add(inode_at(path))
        except OSError:
            continue
    return inodes - {0}
