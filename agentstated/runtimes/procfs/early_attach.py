"""Getting a grip on a container before its program runs.

Docker reports a start only once the program is running, and a short one has ended by then. But the runtime
makes the first process earlier, and leaves it waiting, with its mounts in place, for the order to start.
"""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress

from agentstated.background import aside
from agentstated.runtimes.base import ExitDelay
from agentstated.runtimes.container import Container
from agentstated.runtimes.procfs.exit_delay import shim_stream
from agentstated.runtimes.procfs.pinned_process import PinnedProcess, UnreachableError
from agentstated.runtimes.procfs.process_table import ProcessTable

# `docker run` starts its container well within this. One that starts later is attached at its event.
WAITS_FOR = 15.0
_FOR_PROCESS, _FOR_STREAM = 0.01, 0.002
_DESCRIBED_WITHIN = 0.5


def catch(
    census: ProcessTable,
    container: str,
    inspect: Callable[[], Container],
    over: threading.Event,
    exit_delay: ExitDelay | None,
) -> tuple[Container, PinnedProcess] | None:
    """Wait for a new container to start. None if `over` is set first, or if it cannot be caught."""
    deadline = time.monotonic() + WAITS_FOR
    described: Future[Container] | None = None
    while time.monotonic() < deadline:
        if pids := census.members(container):
            # The start holds the container's lock, and so will the exit while it waits for our hold.
            # Only a question that is already queued is answered in between.
            described = described or aside(inspect)
            for pid in pids:
                if shim_stream(container, pid):
                    with suppress(UnreachableError):
                        return _confirm(PinnedProcess(container, pid, exit_delay), described)
        if (described and described.done()) or over.wait(_FOR_STREAM if pids else _FOR_PROCESS):
            break
    return None


def _confirm(grip: PinnedProcess, described: Future[Container]) -> tuple[Container, PinnedProcess] | None:
    answered = grip.answered(described, _DESCRIBED_WITHIN) and not described.exception()
    if answered and described.result().pid == grip.pid:
        return described.result(), grip
    grip.close()
    return None
