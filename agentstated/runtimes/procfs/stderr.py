"""Lines on a container's standard error, where `docker run` and `docker logs` show them."""

import os
import stat
from collections.abc import Callable, Iterable

from agentstated.fs.safe_open import fd_path

_PTY_MAJORS = range(136, 144)
# At up to four bytes a character, a line of this length is written to a pipe in one piece.
_LINE = 1000


def format_lines(lines: Iterable[str]) -> str:
    """A line may quote a label or a stored path, so nothing in it may control a terminal."""
    safe = ("".join(char if char.isprintable() else "?" for char in line[:_LINE]) for line in lines)
    return "".join(f"agentstated: {line}\n" for line in safe)


def write(first: int, text: str, holds: Callable[[int], bool]) -> bool:
    """Write through the container's first process. False if that is out of reach.

    The container chooses what the descriptor leads to, so only its own pipe or terminal is written, and
    never waited for. `holds` says whether a pid is still the container's.
    """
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
                stream.writelines(text.encode().splitlines(keepends=True))
        return True
    finally:
        os.close(handle)
