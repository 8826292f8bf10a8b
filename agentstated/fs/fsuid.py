"""Creating files as another user, in the calling thread alone."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

_CAPABILITY_VERSION_3 = 0x20080522
_libc = ctypes.CDLL(None, use_errno=True)


@contextmanager
def creating_as(uid: int, gid: int) -> Iterator[None]:
    """For root, which keeps its capabilities. Start no thread inside: it would inherit the ids.

    A filesystem that was mounted in a user namespace refuses to create a file for an id that the namespace
    does not map, such as the host's root, with EOVERFLOW.
    """
    header, capabilities = (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION_3, 0), (ctypes.c_uint32 * 6)()
    _check(_libc.capget(header, capabilities))
    gid_before, uid_before = _libc.setfsgid(ctypes.c_uint32(gid)), _libc.setfsuid(ctypes.c_uint32(uid))
    try:
        # Leaving filesystem uid 0 drops the capabilities that override file permissions.
        _check(_libc.capset(header, capabilities))
        yield
    finally:
        _libc.setfsuid(uid_before)
        _libc.setfsgid(gid_before)


def _check(result: int) -> None:
    if result:
        raise OSError(ctypes.get_errno(), "cannot keep this thread's capabilities")
