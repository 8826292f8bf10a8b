"""Joining a rootless engine's user namespace.

Its containers' files belong to its user's subordinate ids. That user can read and write them only from
inside, as `podman unshare` does. Inside, the user is called root, and has no more rights over anything else.
"""

import os
from contextlib import suppress
from pathlib import Path

_CLONE_NEWUSER = 0x10000000
CAP_DAC_OVERRIDE, CAP_SYS_ADMIN = 1, 21
# A variable, so that it outlasts an exec.
_JOINED = "_AGENTSTATED_JOINED"

_tried: set[int] = set()


def has_capability(number: int) -> bool:
    """In this process's user namespace and those below it."""
    effective = Path("/proc/self/status").read_text().partition("\nCapEff:")[2].split()[0]
    return bool(int(effective, 16) >> number & 1)


def is_initial() -> bool:
    return Path("/proc/self/uid_map").read_text().split() == ["0", "0", "4294967295"]


def can_join(pid: int) -> bool:
    """Whether the process is in a user namespace that is not ours, and that we need and may enter."""
    with suppress(OSError):
        theirs, ours = (os.stat(f"/proc/{process}/ns/user").st_ino for process in (pid, "self"))
        return theirs != ours and theirs not in _tried and not has_capability(CAP_DAC_OVERRIDE)
    return False


def join(pid: int) -> None:
    """The kernel allows it only while this process has one thread. A failure shows in the access chosen."""
    import ctypes

    with suppress(OSError), open(f"/proc/{pid}/ns/user", "rb") as namespace:
        _tried.add(os.fstat(namespace.fileno()).st_ino)
        if ctypes.CDLL(None).setns(namespace.fileno(), _CLONE_NEWUSER) == 0:
            os.environ[_JOINED] = "1"


def is_out_of_reach(pid: int) -> bool:
    """We have joined an engine's namespace, and the process is in another."""
    try:
        os.stat(f"/proc/{pid}/ns/user")
    except OSError as error:
        return isinstance(error, PermissionError) and _JOINED in os.environ
    return False
