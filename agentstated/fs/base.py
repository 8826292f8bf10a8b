"""One interface over the ways into a container's files.

Paths are absolute, normalised, as the container sees them, and decoded by `os.fsdecode`. Symlinks in a
path's parents are followed inside the container; its last part is followed only by `resolve`.
"""

import errno
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Self

from msgspec import Struct

MAX_ENTRIES = 500_000


def too_many_entries(path: str) -> OSError:
    return OSError(errno.E2BIG, f"the folder has more than {MAX_ENTRIES:,} entries", path)


class Stat(NamedTuple):
    """`ctime_ns` and `inode` are zero where the way in cannot tell them."""

    mode: int
    size: int
    mtime_ns: int
    ctime_ns: int
    inode: int
    uid: int
    gid: int
    # How many names a regular file has.
    links: int = 1
    # A regular file takes less disk than its size, so it may have holes.
    sparse: bool = False

    @property
    def changed_ns(self) -> int:
        """The ctime. Without one, the latest moment that an mtime in whole seconds could stand for."""
        return self.ctime_ns or self.mtime_ns + 10**9 - 1


@dataclass(frozen=True)
class Process:
    pid: int  # as seen in the container
    uid: int
    argv: tuple[str, ...]
    env: Mapping[str, str]
    cwd: str | None


class Write(Struct, frozen=True):
    """One step of a restore. Missing parents are made, with the same owner."""

    path: str
    type: Literal["file", "dir", "link", "absent"]
    uid: int
    gid: int
    mode: int = 0o644
    mtime_ns: int = 0
    size: int = 0
    content: Iterable[bytes | memoryview] = ()
    target: str = ""
    # Leave a hole for each block of zeros, if this way of writing can.
    sparse: bool = False
    # Make it a hard link to this file, which an earlier step wrote on the same mount. It has no content.
    same_as: str = ""


class File(ABC):
    """An open regular file."""

    stat: Stat

    @abstractmethod
    def read(self, offset: int, size: int) -> bytes:
        """Fewer than `size` bytes means that the file ends there."""

    def is_write_locked(self, offset: int, size: int) -> bool:
        """Whether a process holds a write lock in this range. False where the way in cannot tell."""
        return False

    @abstractmethod
    def close(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Filesystem(ABC):
    """Used by one thread at a time.

    A path that cannot be read raises `OSError`. Losing the way in raises `EngineError`, and never looks
    like an empty or missing file.
    """

    # Two writes this close together may leave a file with the same times.
    tick_ns: int

    @property
    def knows_owners(self) -> bool:
        """Otherwise the owner in a `Stat` is a guess."""
        return True

    @abstractmethod
    def resolve(self, path: str) -> str:
        """The path with every symlink followed. Parts that do not exist are kept as they are."""

    @abstractmethod
    def stat(self, path: str) -> Stat | None: ...

    @abstractmethod
    def scan(self, path: str) -> dict[str, Stat] | None:
        """A folder's entries by name, or None where there is no folder (a symlink to one is none)."""

    def scan_changed(self, path: str) -> dict[str, Stat] | None:
        """As `scan`, but it may leave out what is still as the image has it. For a home, or /tmp."""
        return self.scan(path)

    def deleted(self, path: str) -> list[str]:
        """For use with `scan_changed`: the image's names in this folder that have been deleted."""
        return []

    @abstractmethod
    def open(self, path: str) -> File:
        """Raises `FileNotFoundError` unless the path is a regular file."""

    @abstractmethod
    def readlink(self, path: str) -> str: ...

    @abstractmethod
    def write(self, steps: Iterable[Write]) -> list[tuple[str, str]]:
        """Apply the steps in order, and return the path and cause of each that failed.

        A file appears whole or not at all, even if its `content` raises, which is passed on. A symlink at
        the path is replaced, not followed. "absent" removes a file, a link or an empty folder.
        """

    def search(self, *names: str) -> list[str]:
        """Folders with these names that were made since the container was. Bounded, so it may miss some."""
        return []

    def processes(self) -> list[Process]:
        return []

    def open_files(self, program: str) -> Collection[str]:
        """The paths held open by the processes whose name starts so, where the way in can tell."""
        return ()

    def mapped_inodes(self) -> Collection[int] | None:
        """The files that a process has mapped for writing, and can change unseen. None if unknown."""
        return None

    def pid_namespace(self) -> int | None:
        """The inode of the container's pid namespace, where it can be known."""
        return None

    def forget(self) -> None:  # noqa: B027
        """Drop whatever was cached: the answers that follow are no older than this call."""

    def expect_tree(self, path: str, skip: Collection[str]) -> None:  # noqa: B027
        """A hint that this tree is about to be scanned, less the folders with a name in `skip`."""

    def expect_reads(self, reads: Sequence[tuple[str, int]]) -> None:  # noqa: B027
        """A hint that these files are about to be read in this order, each from its offset on."""

    def read_if_there(self, path: str, limit: int) -> bytes | None:
        """The start of a small file, through symlinks; None if it is missing. Raises `OSError`."""
        try:
            with self.open(self.resolve(path)) as file:
                return file.read(0, min(limit, file.stat.size))
        except FileNotFoundError:
            return None

    def read(self, path: str, limit: int) -> bytes | None:
        """As `read_if_there`, for a file that the caller can do without: None if it is unreadable too."""
        try:
            return self.read_if_there(path, limit)
        except OSError:
            return None
