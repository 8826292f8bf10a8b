"""Holding a container's processes still with SIGSTOP. Unlike `docker pause`, that lets `docker exec` work.

Each process is written down before it is stopped, so that anyone can thaw what a dead daemon left:

    python -m agentstated.runtimes.procfs.freezer STATE_DIR
"""

import fcntl
import os
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from agentstated.errors import Error
from agentstated.runtimes.procfs import stderr
from agentstated.runtimes.procfs.process_table import groups_of

_THROUGH_API = "api"
_STOP_WAIT = 0.02


class Freeze:
    """One container's record. It can be frozen only between `allow` and `thaw`, by whichever process."""

    def __init__(self, state_dir: str, container: str) -> None:
        self.container = container
        self._path = Path(state_dir, "frozen", container)

    def allow(self) -> None:
        self._path.parent.mkdir(0o700, exist_ok=True)
        self._path.touch(0o600)

    @property
    def size(self) -> int | None:
        """It grows with each stop, and is None once the container is thawed."""
        with suppress(FileNotFoundError):
            return self._path.stat().st_size
        return None

    def stop(self, first: int) -> bool:
        """Stop the first process and its descendants. False if it is out of this process's reach."""
        with self._record() as record:
            return record is not None and self._stop_tree(record, first)

    def stop_through_api(self) -> None:
        from agentstated.runtimes.docker import signals

        with self._record() as record:
            if record:
                signals.freezer().require_harmless(self.container)
                print(_THROUGH_API, file=record, flush=True)
                signals.freezer().stop(self.container)

    def tell(self, first: int, text: str) -> None:
        stderr.tell(self.container, first, text, self.holds)

    def thaw(self, *, unfinished: bool = False) -> None:
        with self._record() as record:
            if record is None:
                return
            lines = list(dict.fromkeys(record.read().split()))
            if unfinished and lines:
                first = int(lines[0]) if all(map(str.isdecimal, lines)) else 0
                self.tell(first, "the daemon did not finish the restore; the container goes on without it")
            # Children first: a shell that found its child stopped would take it for a suspended job.
            for line in reversed(lines):
                if line == _THROUGH_API:
                    from agentstated.runtimes.docker import signals

                    signals.freezer().resume(self.container)
                elif line.isdecimal():
                    self._signal(int(line), signal.SIGCONT)
            self._path.unlink()

    def holds(self, pid: int) -> bool:
        with suppress(OSError):
            return any(group.endswith(self.container) for group in groups_of(f"/proc/{pid}/cgroup"))
        return False

    def _stop_tree(self, record: IO[str], first: int) -> bool:
        """What `docker exec` starts is no descendant, and runs on."""
        pids = [first]
        for pid in pids:
            print(pid, file=record, flush=True)
            if self._signal(pid, signal.SIGSTOP):
                pids += _children_once_stopped(pid)
            elif pid == first:
                return False
        return True

    def _signal(self, pid: int, number: int) -> bool:
        with suppress(OSError):
            # The handle comes before the check, so a reused pid gets nothing.
            handle = os.pidfd_open(pid)
            try:
                if self.holds(pid):
                    signal.pidfd_send_signal(handle, number)
                    return True
            finally:
                os.close(handle)
        return False

    @contextmanager
    def _record(self) -> Iterator[IO[str] | None]:
        try:
            descriptor = os.open(self._path, os.O_RDWR | os.O_APPEND)
        except FileNotFoundError:
            yield None
            return
        with open(descriptor, "r+") as record:
            fcntl.flock(record, fcntl.LOCK_EX)
            yield record if os.fstat(descriptor).st_nlink else None


def _children_once_stopped(pid: int) -> list[int]:
    """Until then it may fork again. The wait is short, as one inside `vfork` stops only after its child."""
    children: list[int] = []
    until = time.monotonic() + _STOP_WAIT
    with suppress(OSError):
        stat = Path(f"/proc/{pid}/stat")
        while stat.read_bytes().rpartition(b")")[2][1:2] not in b"TtZ" and time.monotonic() < until:
            time.sleep(0.0005)
        for task in Path(f"/proc/{pid}/task").iterdir():
            with suppress(OSError):
                children += map(int, (task / "children").read_bytes().split())
    return children


def thaw_all(state_dir: str) -> list[str]:
    """Returns what went wrong. Those containers keep their records, for the next try."""
    failures = []
    for path in Path(state_dir, "frozen").glob("*"):
        try:
            Freeze(state_dir, path.name).thaw(unfinished=True)
        except (Error, OSError) as error:
            failures.append(f"cannot thaw container {path.name[:12]}: {error}")
    return failures


if __name__ == "__main__":
    sys.exit("\n".join(thaw_all(sys.argv[1])) or 0 if len(sys.argv) == 2 else "give the state directory")
