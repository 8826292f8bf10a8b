"""Places in the state directory.

A state directory that the user made keeps its mode, so each folder and file that we put in it is private.
"""

import errno
import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from agentstated.archive.records import digest

SOCKET = "control.sock"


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


@contextmanager
def socket_address(state_dir: str) -> Iterator[str]:
    """A socket's path may be only 107 bytes long, so it is reached through a handle on its folder."""
    folder = os.open(state_dir, os.O_PATH | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{folder}/{SOCKET}"
    finally:
        os.close(folder)


def has_daemon(state_dir: str) -> bool:
    """Whether one listens there. It may be too busy to answer."""
    import socket

    try:
        with socket.socket(socket.AF_UNIX) as connection, socket_address(state_dir) as address:
            connection.setblocking(False)
            return connection.connect_ex(address) in (0, errno.EAGAIN)
    except OSError:
        return False


def entries(folder: Path) -> list[str]:
    """The names in a folder. One that is missing, or another user's, has none."""
    try:
        return os.listdir(folder)
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return []
