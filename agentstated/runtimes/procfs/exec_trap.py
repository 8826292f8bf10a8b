"""Stopping a container's first process between its exec and its command's first instruction.

runc and crun make that process well before they run the command: it joins the cgroup, sets up the mounts,
and then waits on a FIFO until the engine says "start". At any time in between it can be traced, which does
not hold it up. The kernel then stops it as its exec completes, however slow the tracer is. If the tracer
dies first, the kernel lets it go.
"""

import ctypes
import os
import signal
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

# From <linux/ptrace.h>, <linux/wait.h> and <linux/sched.h>. They are the same on every architecture.
_CONT, _DETACH, _SEIZE, _LISTEN = 7, 17, 0x4206, 0x4208
_TRACE_EXEC = 0x10
_EVENT_EXEC, _EVENT_STOP = 4, 128
_WAIT_ALL = 0x40000000
_FORKED_WITHOUT_EXEC, _KERNEL_THREAD = 0x40, 0x200000

_libc = ctypes.CDLL(None, use_errno=True)
_libc.ptrace.argtypes = [ctypes.c_long, ctypes.c_long, ctypes.c_void_p, ctypes.c_void_p]
_libc.ptrace.restype = ctypes.c_long


def _ptrace(request: int, pid: int, data: int = 0) -> None:
    if _libc.ptrace(request, pid, None, data) == -1:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number))


def _stat(pid: int) -> list[bytes]:
    """The fields of /proc/PID/stat from the state on. Empty if the process is gone."""
    try:
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return []


def is_stopped(pid: int) -> bool:
    """Also true of a process that has ended."""
    return _stat(pid)[:1] in ([], [b"T"], [b"t"], [b"Z"])


def is_traced(pid: int) -> bool:
    try:
        return b"\nTracerPid:\t0\n" not in Path(f"/proc/{pid}/status").read_bytes()
    except OSError:
        return False


def is_before_exec(pid: int) -> bool:
    fields = _stat(pid)
    return bool(fields) and int(fields[6]) & (_FORKED_WITHOUT_EXEC | _KERNEL_THREAD) == _FORKED_WITHOUT_EXEC


def holds_start_fifo(pid: int, container: str) -> bool:
    """Whether the process is part of the runtime that is making this container."""
    folder = f"/proc/{pid}/fd"
    # The process may end, or close a descriptor, while we look.
    with suppress(OSError):
        for name in os.listdir(folder):
            with suppress(OSError):
                if os.readlink(f"{folder}/{name}").endswith(f"/{container}/exec.fifo"):
                    return True
    return False


class ForkScanner:
    """Finds the processes that have been forked and have not yet run a program of their own."""

    def __init__(self) -> None:
        self._counts = b""
        # By name and inode in /proc, which together tell a process from an earlier one with its pid.
        self._listed: set[tuple[str, int]] = set()
        self._forked: dict[int, float] = {}

    def scan(self, now: float, within: float) -> list[int]:
        """Those first seen at most `within` seconds ago. A shell's or a server's forks may last for ever."""
        # The number of tasks and the last pid. While neither changes, no process has appeared.
        counts = Path("/proc/loadavg").read_bytes().partition(b"/")[2]
        if counts != self._counts:
            with os.scandir("/proc") as entries:
                listed = {(entry.name, entry.inode()) for entry in entries if entry.name.isdigit()}
            self._forked |= {int(name): now for name, _ in listed - self._listed}
            self._counts, self._listed = counts, listed
        self._forked = {
            pid: seen for pid, seen in self._forked.items() if now - seen <= within and is_before_exec(pid)
        }
        return list(self._forked)


def trace(pid: int) -> bool:
    """Attach to a process. False if it had already run its exec. Raises if it may not be traced.

    The calling thread becomes its tracer, until `stop_at_exec` returns or the thread ends.
    """
    _ptrace(_SEIZE, pid, _TRACE_EXEC)
    return is_before_exec(pid)


def stop_at_exec(pid: int, container: str, stop: Callable[[], object]) -> None:
    """Wait for a traced process's exec, and call `stop` if that began the container's command.

    A SIGSTOP that `stop` sends takes effect before the first instruction.
    """
    # These mean that it was killed meanwhile.
    with suppress(ChildProcessError, ProcessLookupError):
        while os.WIFSTOPPED(status := os.waitpid(pid, _WAIT_ALL)[1]):
            event, number = status >> 16, os.WSTOPSIG(status)
            if event == _EVENT_EXEC:
                if _is_the_command(pid, container):
                    stop()
                _ptrace(_DETACH, pid)
                return
            if event != _EVENT_STOP:
                # A signal is on its way to it. Go's runtime sends itself many.
                _ptrace(_CONT, pid, number)
            elif number == signal.SIGTRAP:
                _ptrace(_CONT, pid)
            else:
                # It has obeyed a SIGSTOP, and stays stopped until a SIGCONT.
                _ptrace(_LISTEN, pid)


def _is_the_command(pid: int, container: str) -> bool:
    """The runtime also runs hooks, and itself again. To stop one of those would hold up the engine."""
    parents = [int(field) for field in _stat(pid)[1:2]]
    return not any(holds_start_fifo(each, container) for each in (pid, *parents))
