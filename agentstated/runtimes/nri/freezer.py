"""The `Freezer` for NRI, which tells of each start before the command runs. `procfs.tracer` holds it."""

import os
import socket
import threading
from collections.abc import Sequence
from contextlib import ExitStack, suppress

from agentstated.runtimes.container import Container
from agentstated.runtimes.freezer import Lateness
from agentstated.runtimes.procfs import stderr, tracer
from agentstated.runtimes.procfs.exit_delay import ScriptProcess, readable
from agentstated.runtimes.procfs.process_table import is_in_container

# The daemon acts at the deadline itself, and may need this long to stop the container.
_GRACE = 1.0
# NRI drops a plugin that takes 2 s over a call.
_TRACED_WITHIN = 1.0


class TraceFreezer:
    def __init__(self, deadline: float) -> None:
        self._tracer = ScriptProcess(tracer.__file__, str(deadline + _GRACE))
        self._tracer.start()
        self._lock = threading.Lock()
        # By container: the socket whose closing thaws it, or why it could not be held.
        self._held: dict[str, socket.socket] = {}
        self._failures: dict[str, str] = {}

    def hold(self, container: str, pid: int, pidfd: int) -> None:
        """Freeze a first process that still waits for its start. `freeze` tells whether it worked."""
        try:
            with ExitStack() as stack:
                ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
                stack.enter_context(ours).settimeout(_TRACED_WITHIN)
                with theirs:
                    self._tracer.send([pidfd, theirs.fileno()], b"%d" % pid)
                if not (answer := ours.recv(16)):
                    raise OSError("the tracer has ended")
                if number := int(answer):
                    raise OSError(number, os.strerror(number))
                stack.pop_all()
            with self._lock:
                self._held[container] = ours
        except OSError as error:
            self._failures[container] = f"the daemon cannot hold it with ptrace ({error})"

    @property
    def is_holding(self) -> bool:
        return any(map(self._holds, list(self._held)))

    def expect(self, container: str) -> None:
        pass

    def freeze(self, container: Container) -> Lateness | None:
        if self._holds(container.id):
            return None
        return Lateness(self._failures.get(container.id, "it was not held at its start"))

    def tell(self, container: Container, lines: Sequence[str]) -> None:
        # The daemon's log and status have the same lines.
        with suppress(OSError):
            stderr.write(
                container.pid, stderr.format_lines(lines), lambda pid: is_in_container(pid, container.id)
            )

    def thaw(self, container: str) -> None:
        with self._lock:
            self._failures.pop(container, None)
            if held := self._held.pop(container, None):
                held.close()

    def thaw_abandoned(self) -> list[str]:
        """The kernel has done so."""
        return []

    def close(self) -> None:
        for container in list(self._held):
            self.thaw(container)
        self._tracer.close()

    def _holds(self, container: str) -> bool:
        # The socket is readable once the tracer has ended.
        with self._lock:
            return container in self._held and not readable([self._held[container].fileno()], 0)
