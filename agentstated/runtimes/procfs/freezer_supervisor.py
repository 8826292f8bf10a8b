"""A process beside the daemon. It freezes each expected container as its command begins, and thaws every
container if the daemon dies or hangs.

It is a process of its own so that it outlives the daemon, and never waits for a thread that is capturing.
"""

import os
import select
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from subprocess import PIPE

from agentstated.errors import Error
from agentstated.runtimes.container import Container
from agentstated.runtimes.freezer import Lateness
from agentstated.runtimes.procfs import exec_trap
from agentstated.runtimes.procfs.freezer import EngineSignals, Freeze, thaw_all

# The daemon sends a line for each container: one of these words, and the id.
_EXPECT, _FROZEN = "expect", "frozen"
# The daemon acts at the deadline itself, and may need this long to stop the container.
_GRACE = 1.0
# How often /proc is scanned while a container is expected, and once all have been waiting for _SOON.
_SCAN_EVERY, _SCAN_IDLY_EVERY, _SOON = 0.002, 0.01, 20.0
# A runtime puts the first process into the container's cgroup well within this time of forking it.
_JOINS_WITHIN = 5.0
_CHECK_EVERY = 0.05
# How long a container that the supervisor noticed by itself is expected, or held, without the daemon's word.
_CONFIRMED_WITHIN = 2.0
_ID_LENGTH = 64
_STARTS_WITHIN = 10.0


class SignalFreezer:
    """A `Freezer` that signals processes itself where it can, and otherwise asks the engine to."""

    def __init__(
        self,
        state_dir: str,
        deadline: float,
        engine: EngineSignals,
        out_of_reach: Callable[[Container | None], str | None],
        containers_folder: str,
    ) -> None:
        """`out_of_reach` says why a container's processes cannot be signalled. None asks about all.

        Where events come too late, `containers_folder` is where the engine makes a folder for each container.
        """
        self._containers_folder = containers_folder
        self._state_dir, self._deadline = state_dir, deadline
        self._engine, self._out_of_reach = lambda: engine, out_of_reach
        self._process: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()
        if not out_of_reach(None):
            # Python takes longer to start than a container does, so it is started now, and waited for.
            output = self._running().stdout
            assert output
            select.select([output], [], [], _STARTS_WITHIN)

    def expect(self, container: str) -> None:
        if not self._out_of_reach(None):
            self._record(container).allow()
            self._send(_EXPECT, container)

    def freeze(self, container: Container) -> Lateness | None:
        record = self._record(container.id)
        record.allow()
        self._send(_FROZEN, container.id)
        if not (reason := self._out_of_reach(container)):
            late = record.why_late(container.pid)
            if record.stop(container.pid):
                return Lateness(late) if late else None
            reason = "the daemon cannot signal its processes"
        record.stop_through_api()
        return Lateness(reason, usual=True)

    def tell(self, container: Container, lines: Sequence[str]) -> None:
        self._record(container.id).tell(0 if self._out_of_reach(container) else container.pid, lines)

    def thaw(self, container: str) -> float | None:
        return self._record(container).thaw()

    def thaw_abandoned(self) -> list[str]:
        return thaw_all(self._state_dir, self._engine)

    def close(self) -> None:
        """The supervisor thaws what is left as its input ends. It is given a moment, but not cut short."""
        with self._lock, suppress(subprocess.TimeoutExpired):
            if process := self._process:
                self._process = None
                process.communicate(timeout=_GRACE)

    def _record(self, container: str) -> Freeze:
        return Freeze(self._state_dir, container, self._engine)

    def _send(self, word: str, container: str) -> None:
        with self._lock:
            stream = self._running().stdin
            assert stream
            stream.write(f"{word} {container}\n".encode())

    def _running(self) -> subprocess.Popen[bytes]:
        if self._process is None or self._process.poll() is not None:
            module = ["-P", "-m", "agentstated.runtimes.thaw"]
            command = [
                sys.executable,
                *module,
                "--supervise",
                self._state_dir,
                str(self._deadline),
                self._containers_folder,
            ]
            # In a session of its own, it outlives a signal to the daemon's process group.
            self._process = subprocess.Popen(command, 0, stdin=PIPE, stdout=PIPE, start_new_session=True)
        return self._process


@dataclass
class _Watched:
    """A container that is expected or frozen."""

    record: Freeze
    # The daemon has asked for it.
    confirmed: bool
    since: float = field(default_factory=time.monotonic)
    # When it is thawed, whatever the daemon is doing. None until it is frozen.
    thaw_at: float | None = None
    traced: set[int] = field(default_factory=set)

    def is_overdue(self, now: float) -> bool:
        if not self.confirmed:
            return now > self.since + _CONFIRMED_WITHIN
        return self.thaw_at is not None and now > self.thaw_at


class _Supervisor:
    def __init__(self, state_dir: str, deadline: float, engine: Callable[[], EngineSignals]) -> None:
        self._state_dir, self._deadline, self._engine = state_dir, deadline, engine
        self._watched: dict[str, _Watched] = {}
        self._scanner = exec_trap.ForkScanner()
        self._checked = 0.0

    def run(self, orders: int, containers_folder: str) -> None:
        pending = b""
        noticed, notice = os.pipe()
        if containers_folder:
            from agentstated.runtimes.procfs.new_folders import NewFolders

            # The daemon watches it too, and reports if that fails. But it may be too busy to be in time.
            with suppress(OSError):
                NewFolders(containers_folder, lambda container: os.write(notice, container.encode()))
        # Later scans then have only new processes to look at.
        self._scanner.scan(-_JOINS_WITHIN, 0)
        # A daemon that has died by now may have left orders, which still count.
        with suppress(BrokenPipeError):
            os.write(sys.stdout.fileno(), b"ready\n")
        try:
            while True:
                ready = select.select([orders, noticed], [], [], self._pause())[0]
                if noticed in ready:
                    self._notice(os.read(noticed, _ID_LENGTH).decode())
                if orders in ready:
                    if not (data := os.read(orders, 1 << 16)):
                        return
                    *lines, pending = (pending + data).split(b"\n")
                    for line in lines:
                        self._obey(*line.decode().split())
                self._trace_expected()
                self._check_deadlines()
        finally:
            for watched in self._watched.values():
                self._thaw(watched)

    def _expected(self) -> list[_Watched]:
        return [watched for watched in self._watched.values() if watched.thaw_at is None]

    def _pause(self) -> float | None:
        if expected := self._expected():
            soon = time.monotonic() - max(watched.since for watched in expected) < _SOON
            return _SCAN_EVERY if soon else _SCAN_IDLY_EVERY
        return _CHECK_EVERY if self._watched else None

    def _obey(self, word: str, container: str) -> None:
        watched = self._watched.get(container)
        if watched is None or watched.confirmed:
            watched = self._watched[container] = _Watched(self._record(container), confirmed=True)
        watched.confirmed = True
        if word == _FROZEN:
            self._start_deadline(watched)

    def _notice(self, container: str) -> None:
        if container not in self._watched:
            record = self._record(container)
            # The daemon meets the same error as it expects the container, and reports it.
            with suppress(OSError):
                record.allow()
                self._watched[container] = _Watched(record, confirmed=False)

    def _record(self, container: str) -> Freeze:
        return Freeze(self._state_dir, container, self._engine)

    def _start_deadline(self, watched: _Watched) -> None:
        watched.thaw_at = time.monotonic() + self._deadline + _GRACE

    def _trace_expected(self) -> None:
        if not (expected := self._expected()):
            return
        for pid in self._scanner.scan(time.monotonic(), _JOINS_WITHIN):
            for watched in expected:
                record = watched.record
                new = pid not in watched.traced and record.holds(pid)
                if new and exec_trap.holds_start_fifo(pid, record.container):
                    watched.traced.add(pid)
                    # A process has one tracer, which is a thread.
                    threading.Thread(target=self._trap, args=(watched, pid), daemon=True).start()

    def _trap(self, watched: _Watched, pid: int) -> None:
        record = watched.record

        def stop() -> None:
            self._start_deadline(watched)
            margin = time.monotonic() - traced_at
            record.stop(pid)
            record.note_margin(margin)

        try:
            if exec_trap.trace(pid):
                traced_at = time.monotonic()
                record.note_traced(pid)
                exec_trap.stop_at_exec(pid, record.container, stop)
        except ProcessLookupError:
            # It was one of the runtime's short-lived helpers.
            return
        except OSError as error:
            if not exec_trap.is_stopped(pid):
                record.note_not_traced(error)

    def _check_deadlines(self) -> None:
        if (now := time.monotonic()) - self._checked < _CHECK_EVERY:
            return
        self._checked = now
        for container, watched in list(self._watched.items()):
            if not watched.record.path.exists():
                del self._watched[container]
            elif watched.is_overdue(now):
                del self._watched[container]
                # It may have to wait for the engine, or for a lock that the daemon holds.
                threading.Thread(target=self._thaw, args=(watched,)).start()

    @staticmethod
    def _thaw(watched: _Watched) -> None:
        try:
            watched.record.thaw(unfinished=watched.confirmed)
        except (Error, OSError) as error:
            print(f"cannot thaw container {watched.record.container[:12]}: {error}", file=sys.stderr)


def supervise(
    state_dir: str, deadline: float, containers_folder: str, engine: Callable[[], EngineSignals]
) -> None:
    """Follow the daemon's orders on standard input, until that ends."""
    _Supervisor(state_dir, deadline, engine).run(sys.stdin.fileno(), containers_folder)
