"""Holding a container's processes still with SIGSTOP. Unlike `docker pause`, that lets `docker exec` work.

Each process is written down before it is stopped, so that anyone can thaw what a dead daemon left.
"""

import fcntl
import os
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Protocol

from agentstated.errors import Error
from agentstated.runtimes.procfs import exec_trap, stderr
from agentstated.runtimes.procfs.process_table import is_in_container

# A record has one entry a line: the pid of a process that was stopped, or one of these.
_THROUGH_API = "api"
_TRACED = "traced:"
_NOT_TRACED = "errno:"
_MARGIN = "margin:"
_STOP_WAIT = 0.02
_UNFINISHED = "the daemon did not finish the restore; the container goes on without it"


class EngineSignals(Protocol):
    """The engine's own ways to reach a container's processes, for those that this host cannot signal."""

    def require_harmless(self, container: str) -> None: ...
    def stop(self, container: str) -> None: ...
    def resume(self, container: str) -> None: ...
    def write_stderr(self, container: str, text: str) -> None: ...


class Freeze:
    """One container's record. It can be frozen only between `allow` and `thaw`, by whichever process."""

    def __init__(self, state_dir: str, container: str, engine: Callable[[], EngineSignals]) -> None:
        self.container, self._engine = container, engine
        self.path = Path(state_dir, "frozen", container)

    def allow(self) -> None:
        self.path.parent.mkdir(0o700, exist_ok=True)
        self.path.touch(0o600)

    def note_traced(self, pid: int) -> None:
        self._append(f"{_TRACED}{pid}")

    def note_margin(self, seconds: float) -> None:
        self._append(f"{_MARGIN}{seconds:.4f}")

    def note_not_traced(self, error: OSError) -> None:
        self._append(f"{_NOT_TRACED}{error.errno}")

    def why_late(self, first: int) -> str | None:
        """Why the first process may have run some of its command. None if it has not, and will not."""
        with self._record() as record:
            entries = record.read().split() if record else []
            if f"{_TRACED}{first}" in entries and (str(first) in entries or exec_trap.is_traced(first)):
                return None
        if number := _value(entries, _NOT_TRACED):
            return f"the daemon may not use ptrace ({os.strerror(int(number))})"
        return "its first process was not found before it ran the command"

    def stop(self, first: int) -> bool:
        """Stop the first process and its descendants. False if it is out of this process's reach.

        What `docker exec` starts is no descendant, and runs on.
        """
        with self._record() as record:
            if record is None:
                return False
            pids = [first]
            for pid in pids:
                print(pid, file=record, flush=True)
                if self._signal(pid, signal.SIGSTOP):
                    pids += _children_once_stopped(pid)
                elif pid == first:
                    return False
            return True

    def stop_through_api(self) -> None:
        self._engine().require_harmless(self.container)
        with self._record() as record:
            if record:
                print(_THROUGH_API, file=record, flush=True)
                self._engine().stop(self.container)

    def tell(self, first: int, lines: Sequence[str]) -> None:
        """`first` is the container's first process, or 0 to go through the engine. It never fails."""
        text = stderr.format_lines(lines)
        # The daemon's log and status have the same lines.
        with suppress(OSError, Error):
            if not (first and stderr.write(first, text, self.holds)):
                self._engine().write_stderr(self.container, text)

    def thaw(self, *, unfinished: bool = False) -> float | None:
        """Returns for how long the first process had been traced when its exec came."""
        with self._record() as record:
            if record is None:
                return None
            entries = list(dict.fromkeys(record.read().split()))
            pids = [int(entry) for entry in entries if entry.isdecimal()]
            through_api = _THROUGH_API in entries
            if unfinished and (pids or through_api):
                self.tell(0 if through_api else pids[0], [_UNFINISHED])
            # Children first: a shell that found its child stopped would take it for a suspended job.
            for pid in reversed(pids):
                self._signal(pid, signal.SIGCONT)
            if through_api:
                self._engine().resume(self.container)
            self.path.unlink()
        return float(margin) if (margin := _value(entries, _MARGIN)) else None

    def holds(self, pid: int) -> bool:
        """Whether the process is the container's."""
        return is_in_container(pid, self.container)

    def _signal(self, pid: int, number: int) -> bool:
        try:
            # The handle comes before the check, so a reused pid gets nothing.
            handle = os.pidfd_open(pid)
        except OSError:
            return False
        try:
            if held := self.holds(pid):
                signal.pidfd_send_signal(handle, number)
            return held
        except (ProcessLookupError, PermissionError):
            return False
        finally:
            os.close(handle)

    def _append(self, entry: str) -> None:
        with self._record() as record:
            if record:
                print(entry, file=record, flush=True)

    @contextmanager
    def _record(self) -> Iterator[IO[str] | None]:
        """The record, locked and read from its start. None if the container is not to be frozen."""
        try:
            descriptor = os.open(self.path, os.O_RDWR | os.O_APPEND)
        except FileNotFoundError:
            yield None
            return
        with open(descriptor, "r+") as record:
            fcntl.flock(record, fcntl.LOCK_EX)
            yield record if os.fstat(descriptor).st_nlink else None


def _value(entries: list[str], key: str) -> str | None:
    return next((entry.removeprefix(key) for entry in entries if entry.startswith(key)), None)


def _children_once_stopped(pid: int) -> list[int]:
    """Until then it may fork again. The wait is short, as one inside `vfork` stops only after its child."""
    children: list[int] = []
    until = time.monotonic() + _STOP_WAIT
    while not exec_trap.is_stopped(pid) and time.monotonic() < until:
        time.sleep(0.0005)
    # The process, or one of its threads, may have ended.
    with suppress(FileNotFoundError, ProcessLookupError):
        for task in Path(f"/proc/{pid}/task").iterdir():
            with suppress(FileNotFoundError, ProcessLookupError):
                children += map(int, (task / "children").read_bytes().split())
    return children


def thaw_all(state_dir: str, engine: Callable[[], EngineSignals]) -> list[str]:
    """Returns what went wrong. Those containers keep their records, for the next try."""
    failures = []
    for path in Path(state_dir, "frozen").glob("*"):
        try:
            Freeze(state_dir, path.name, engine).thaw(unfinished=True)
        except (Error, OSError) as error:
            failures.append(f"cannot thaw container {path.name[:12]}: {error}")
    return failures
