"""Joining a rootless engine's user namespace.

Its containers' files belong to its user's subordinate ids. That user can read and write them only from
inside, as `podman unshare` does. Inside, the user is called root, and has no more rights over anything else.
"""

import os
from contextlib import suppress
from pathlib import Path

_CLONE_NEWUSER = 0x10000000
CAP_DAC_OVERRIDE, CAP_SYS_ADMIN = 1, 21


def has_capability(number: int) -> bool:
    """In this process's user namespace and those below it."""
    effective = Path("/proc/self/status").read_text().partition("\nCapEff:")[2].split()[0]
    return bool(int(effective, 16) >> number & 1)


def is_initial() -> bool:
    return Path("/proc/self/uid_map").read_text().split() == ["0", "0", "4294967295"]


def can_join(pid: int) -> bool:
    """Whether the process is in a user namespace that is not ours, and that we need and may enter."""
    with suppress(OSError):
        theirs, ours = (os.stat(f"/proc/{process}/ns/user") for process in (pid, "self"))
        return not os.path.samestat(theirs, ours) and not has_capability(CAP_DAC_OVERRIDE)
    return False


def join(pid: int) -> bool:
    """The kernel allows it only while this process has one thread."""
    import ctypes

    with suppress(OSError), open(f"/proc/{pid}/ns/user", "rb") as namespace:
        return bool(ctypes.CDLL(None).setns(namespace.fileno(), _CLONE_NEWUSER) == 0)
    return False


def is_out_of_reach(pid: int) -> bool:
    """We are in an engine's namespace, and the process is not: the engine has since made a new one."""
    try:
        os.stat(f"/proc/{pid}/ns/user")
    except OSError as error:
        return isinstance(error, PermissionError) and not is_initial()
    return False
