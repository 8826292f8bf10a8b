"""A process beside the daemon. It freezes a container the moment that its command begins, and thaws it if
the daemon dies or hangs.

It reads one line for each container: its id, the deadline in seconds, and whether to catch its start.
"""

import os
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

from agentstated.errors import Error
from agentstated.runtimes.procfs.freezer import Freeze

# The daemon acts at the deadline itself, and may need this long to stop the container.
_GRACE = 1.0
# The name that runc gives a container's first process until it runs the command.
_WAITING = b"runc:[2:INIT]\n"


class FreezerSupervisor:
    """The daemon's end. The process starts when it is first needed, and again if it has died."""

    def __init__(self, state_dir: str) -> None:
        self._state_dir = state_dir
        self._process: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()

    def watch(self, container: str, seconds: float, *, catch: bool) -> None:
        with self._lock:
            if self._process is None or self._process.poll() is not None:
                command = [sys.executable, "-P", "-m", __name__, self._state_dir]
                # In a session of its own, it outlives a signal to the daemon's process group.
                self._process = subprocess.Popen(command, 0, stdin=subprocess.PIPE, start_new_session=True)
            assert self._process.stdin
            self._process.stdin.write(f"{container} {seconds} {catch:d}\n".encode())

    def close(self) -> None:
        with self._lock, suppress(subprocess.TimeoutExpired):
            if process := self._process:
                self._process = None
                process.communicate(timeout=_GRACE)


def _name(pid: str) -> bytes:
    with suppress(OSError):
        return Path(f"/proc/{pid}/comm").read_bytes()
    return b""


def _catch(freeze: Freeze, orphaned: threading.Event) -> None:
    """Docker reports a start only after it has synced its own records, and a busy disk makes that late."""
    others: set[str] = set()
    while freeze.size == 0 and not orphaned.wait(0.005):
        pids = set(filter(str.isdigit, os.listdir("/proc")))
        others &= pids
        for pid in pids - others:
            if not (name := _name(pid)).startswith(b"runc"):
                others.add(pid)
            elif name == _WAITING and freeze.holds(int(pid)):
                # Stopped any sooner, it would hold up the engine.
                while _name(pid) == _WAITING:
                    if freeze.size != 0 or orphaned.wait(0.0005):
                        return
                freeze.stop(int(pid))
                return


def _guard(freeze: Freeze, seconds: float, catch: bool, orphaned: threading.Event) -> None:
    try:
        if catch:
            _catch(freeze, orphaned)
        seen, until = 0, float("inf")
        while (size := freeze.size) is not None and time.monotonic() < until and not orphaned.wait(0.05):
            if size != seen:
                seen, until = size, time.monotonic() + seconds + _GRACE if size else float("inf")
        if size is not None:
            freeze.thaw(unfinished=True)
    except (Error, OSError) as error:
        print(f"cannot thaw container {freeze.container[:12]}: {error}", file=sys.stderr)


def main() -> None:
    orphaned = threading.Event()
    try:
        for container, seconds, catch in map(str.split, sys.stdin):
            watch = Freeze(sys.argv[1], container), float(seconds), catch == "1", orphaned
            threading.Thread(target=_guard, args=watch).start()
    finally:
        orphaned.set()


if __name__ == "__main__":
    main()
