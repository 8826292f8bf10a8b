"""All that direct access has to open while a container's first process is alive."""

import os
import re
from concurrent.futures import Future, wait
from contextlib import ExitStack
from typing import Any

from agentstated.fs.idmap import owners_of
from agentstated.runtimes.base import ExitDelay
from agentstated.runtimes.procfs.exit_delay import Hold, readable
from agentstated.runtimes.procfs.process_table import groups_of
from agentstated.runtimes.procfs.root_mount import RootMount
from agentstated.runtimes.procfs.user_namespace import CAP_DAC_OVERRIDE, has_capability

# Under these OCI runtimes, the pid on the host is a sandbox's, and its root is not the container's.
SANDBOXES = re.compile("runsc|gvisor|kata|firecracker|krun")


class UnreachableError(Exception):
    """Why there is no direct way into a container."""

    def __init__(self, reason: str, maybe_dead: bool = False) -> None:
        super().__init__(reason)
        self.maybe_dead = maybe_dead


class PinnedProcess:
    """It asks the engine nothing, so it can be taken while the engine is busy starting the container."""

    def __init__(
        self, container: str, pid: int, exit_delay: ExitDelay | None, *, needs_layer_marks: bool = True
    ) -> None:
        """`needs_layer_marks` is passed on to `RootMount`."""
        self.pid, self.exit_delay, self._needs_layer_marks = pid, exit_delay, needs_layer_marks
        with ExitStack() as stack:
            try:
                self._open(container, stack)
            except PermissionError:
                raise UnreachableError("this user may not look into its processes or files") from None
            except OSError as error:
                reason = f"its first process cannot be opened from here ({error.strerror})"
                raise UnreachableError(reason, maybe_dead=True) from None
            self._resources = stack.pop_all()

    def _open(self, container: str, stack: ExitStack) -> None:
        def kept(fd: int) -> int:
            stack.callback(os.close, fd)
            return fd

        pid = self.pid
        self.pidfd = kept(os.pidfd_open(pid))
        groups = [group for group in groups_of(f"/proc/{pid}/cgroup") if group.endswith(container)]
        if not groups:
            reason = "its processes are not visible from here, or have no cgroup of their own"
            raise UnreachableError(reason, maybe_dead=True)
        self.group = groups[0]
        # The namespace keeps tmpfs and volumes mounted under the root once the last process has gone.
        kept(os.open(f"/proc/{pid}/ns/mnt", os.O_RDONLY))
        self.root = kept(os.open(f"/proc/{pid}/root", os.O_PATH | os.O_DIRECTORY))
        self.pid_namespace = os.stat(f"/proc/{pid}/ns/pid").st_ino
        self.owners = owners_of(pid)
        # The owner of a user namespace may look into its processes, but not into its other users' folders.
        if self.owners and not has_capability(CAP_DAC_OVERRIDE):
            raise UnreachableError("its files belong to ids that this process may not act as")
        # FUSE can refuse even root.
        os.close(os.open(".", os.O_RDONLY, dir_fd=self.root))
        self.hold = Hold(self.pidfd, self.exit_delay.handles(container, pid) if self.exit_delay else [])
        stack.callback(self.hold.drop)
        self.mount = RootMount(pid, self.root, needs_layer_marks=self._needs_layer_marks)
        stack.callback(self.mount.close)
        # Alive now means that the pid was not reused in between, and that the hold came in time.
        if self.ended:
            raise UnreachableError("it has ended", maybe_dead=True)

    @property
    def ended(self) -> bool:
        return bool(readable([self.pidfd], 0))

    def answered(self, answer: Future[Any], patience: float) -> bool:
        """Wait for the engine's answer, but only about this long once the container has ended."""
        ended = False
        while not ended and not answer.done():
            ended = self.ended
            wait([answer], patience)
        return answer.done()

    def close(self) -> None:
        self._resources.close()
