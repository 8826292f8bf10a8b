"""A line on a container's standard error, where `docker run` and `docker logs` show it."""

import os
import stat
from collections.abc import Callable
from contextlib import suppress

from agentstated.errors import Error
from agentstated.fs.safe_open import fd_path

_PTY_MAJORS = range(136, 144)


def tell(container: str, first: int, text: str, holds: Callable[[int], bool]) -> None:
    """`first` is the container's first process, or 0 to go through the API. It never fails.

    `holds` says whether a pid is still the container's.
    """
    # The text may quote a label or a stored path. Under this length, a write to a pipe is whole.
    line = "agentstated: " + "".join(char if char.isprintable() else "?" for char in text[:1000])
    with suppress(OSError, Error):
        if not (first and _write(first, f"{line}\n".encode(), holds)):
            from agentstated.runtimes.docker.signals import freezer

            freezer().tell(container, line)


def _write(first: int, data: bytes, holds: Callable[[int], bool]) -> bool:
    """The container chooses what the descriptor leads to, so only its own pipe or terminal is written."""
    try:
        handle = os.open(f"/proc/{first}/fd/2", os.O_PATH)
    except OSError:
        return False
    try:
        found = os.fstat(handle)
        is_terminal = stat.S_ISCHR(found.st_mode) and os.major(found.st_rdev) in _PTY_MAJORS
        if not holds(first):
            return False
        if is_terminal or os.readlink(fd_path(handle)).startswith("pipe:"):
            with open(os.open(fd_path(handle), os.O_WRONLY | os.O_NONBLOCK | os.O_NOCTTY), "wb", 0) as stream:
                stream.write(data)
        return True
    finally:
        os.close(handle)
