"""Attaching to a container before its command runs.

An engine reports a start only once the command is running, and a short one has ended by then. But the runtime
makes the first process earlier, and leaves it waiting, with its mounts in place, for the order to start.
"""

import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from agentstated.background import aside
from agentstated.runtimes.base import ExitDelay
from agentstated.runtimes.container import Container
from agentstated.runtimes.procfs.exit_delay import shim_stream
from agentstated.runtimes.procfs.pinned_process import PinnedProcess, UnreachableError
from agentstated.runtimes.procfs.process_table import ProcessTable, parent_of

# `docker run` starts its container well within this. One that starts later is attached at its event.
WAITS_FOR = 15.0
_FOR_PROCESS, _FOR_MOUNTS = 0.01, 0.002
_DESCRIBED_WITHIN = 0.5


def catch(
    table: ProcessTable,
    container: str,
    inspect: Callable[[], Container],
    over: threading.Event,
    exit_delay: ExitDelay | None,
) -> tuple[Container, PinnedProcess] | None:
    """Wait for a new container to start. None if `over` is set first, or if it cannot be caught."""
    deadline, began_ns = time.monotonic() + WAITS_FOR, time.time_ns()
    # The start holds the container's lock, and so will the exit while it waits for our hold. So the engine is
    # asked before the start, and again during it, to be answered between the two.
    answers = [aside(inspect)]
    while time.monotonic() < deadline:
        pids = table.members(container)
        if pids and len(answers) == 1:
            answers.append(aside(inspect))
        for pid in filter(lambda pid: _is_set_up(container, pid), pids):
            with suppress(UnreachableError):
                first = PinnedProcess(container, pid, exit_delay)
                if described := _describe(first, answers, inspect, over, deadline):
                    return replace(described, started_ns=described.started_ns or began_ns), first
                first.close()
                return None
        started = (answer := _answer(answers[-1])) and answer.is_live and len(answers) > 1
        if started or over.wait(_FOR_MOUNTS if pids else _FOR_PROCESS):
            break
    return None


def _is_set_up(container: str, pid: int) -> bool:
    """Whether the process has its mounts, and the parent that will report its exit."""
    try:
        parent = parent_of(pid)
        if Path(f"/proc/{parent}/comm").read_bytes() == b"conmon\n":
            return not os.path.samefile(f"/proc/{pid}/root", f"/proc/{parent}/root")
    except OSError:
        # It has ended, or may not be looked into. Attaching at the start's event reports the latter.
        return False
    return shim_stream(container, pid) is not None


def _answer(answer: Future[Container]) -> Container | None:
    return answer.result() if answer.done() and not answer.exception() else None


def _describe(
    first: PinnedProcess,
    answers: list[Future[Container]],
    inspect: Callable[[], Container],
    over: threading.Event,
    deadline: float,
) -> Container | None:
    """The container as it is, or was, while this is its first process. None if the engine names another."""
    while True:
        first.answered(answers[-1], _DESCRIBED_WITHIN)
        known = [answer for answer in map(_answer, answers) if answer]
        if known and known[-1].is_live:
            return known[-1] if known[-1].pid == first.pid else None
        # Podman makes the process as a client attaches, and starts it in a later call.
        heard = over.is_set()
        while not (first.ended or over.wait(_FOR_MOUNTS)) and time.monotonic() < deadline:
            continue
        if first.ended:
            return replace(known[-1], state="running", pid=first.pid) if known else None
        if (heard and len(answers) > 2) or time.monotonic() >= deadline:
            return None
        answers.append(aside(inspect))
