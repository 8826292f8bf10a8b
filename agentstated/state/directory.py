"""Places in the state directory.

A state directory that the user made keeps its mode, so each folder and file that we put in it is private.
"""

import errno
import fcntl
import os
from contextlib import suppress
from pathlib import Path

from agentstated.archive.records import digest


def for_store(state_dir: str, part: str, store_url: str) -> Path:
    """Local state is kept apart by store, so that a change of setting sends nothing to the wrong one."""
    return Path(state_dir, part, digest(os.fsencode(store_url.rstrip("/")))[:16])


def make_private(folder: Path) -> None:
    """Make a folder, and any missing parents, for the owner alone."""
    if not folder.is_dir():
        make_private(folder.parent)
        folder.mkdir(0o700, exist_ok=True)


def require_ours(part: Path) -> None:
    """Where others can write to the state directory, one of them may have made a folder by our name."""
    with suppress(FileNotFoundError):
        if part.lstat().st_uid not in (os.geteuid(), part.parent.stat().st_uid):
            raise PermissionError(errno.EACCES, f"{part.name}/ in it belongs to another user")


def lock(path: Path, flags: int = os.O_RDWR | os.O_CREAT) -> int | None:
    """A descriptor that holds the path's lock until it is closed, or None if another has it."""
    descriptor = os.open(path, flags, 0o600)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        return None
    return descriptor


def entries(folder: Path) -> list[str]:
    """The names in a folder. One that is missing, or another user's, has none."""
    try:
        return os.listdir(folder)
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return []
