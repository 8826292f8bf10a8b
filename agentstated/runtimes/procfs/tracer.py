"""A process that holds containers before their commands, in a way that the kernel undoes by itself.

A SIGSTOP would outlast us, and when a pod is killed, every process that could undo it is killed too. So each
container is instead held by a child of this process, as its tracer. The kernel lets a process go on when its
tracer ends, and a timer ends the tracer at the limit, even if that has been stopped.

It runs as a script, on the standard library alone, with a socket as its standard input and the limit as its
argument. Each message is a pid, with its pidfd and a socket. That socket gets 0 or an errno, and its closing
ends the hold.
"""

import ctypes
import os
import select
import signal
import socket
import sys
import time

# From <linux/ptrace.h>.
_SEIZE, _INTERRUPT = 0x4206, 0x4207


class _TimerEvent(ctypes.Structure):
    """struct sigevent. All zero but `signal`, it asks for a plain signal."""

    _fields_ = (("value", ctypes.c_void_p), ("signal", ctypes.c_int), ("rest", ctypes.c_int * 16))


def _hold(pid: int, pidfd: int, owner: int, limit: float, libc: ctypes.CDLL, librt: ctypes.CDLL) -> None:
    timer, number = ctypes.c_void_p(), ctypes.c_long
    # struct itimerspec: no interval, and then the seconds and nanoseconds.
    after = (number * 4)(0, 0, int(limit), int(limit % 1 * 1e9))
    event = _TimerEvent(signal=signal.SIGKILL)
    failed = (
        librt.timer_create(time.CLOCK_MONOTONIC, ctypes.byref(event), ctypes.byref(timer))
        or librt.timer_settime(timer, 0, after, None)
        or libc.ptrace(number(_SEIZE), number(pid), None, None)
        or libc.ptrace(number(_INTERRUPT), number(pid), None, None)
    )
    os.write(owner, b"%d" % (ctypes.get_errno() if failed else 0))
    if not failed:
        # The engine hears of a traced process's death only once its tracer has gone.
        select.select([owner, pidfd], [], [])


def main(limit: float) -> None:
    inbox = socket.socket(fileno=0)
    libc, librt = ctypes.CDLL(None, use_errno=True), ctypes.CDLL("librt.so.1", use_errno=True)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        message, fds, _, _ = socket.recv_fds(inbox, 16, 2)
        if not message:
            return
        if os.fork() == 0:
            try:
                _hold(int(message), fds[0], fds[1], limit, libc, librt)
            finally:
                os._exit(0)
        for fd in fds:
            os.close(fd)


if __name__ == "__main__":
    main(float(sys.argv[1]))
