"""An agent's container as a sidecar sees it: the volumes that the two share, mounted under one folder."""

import os
import time
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from stat import S_ISDIR

import msgspec
from msgspec import Struct

from agentstated.fs.base import Write
from agentstated.fs.local import LocalFilesystem
from agentstated.runtimes.container import Container, Mount, Workspace
from agentstated.runtimes.events import EventKind
from agentstated.runtimes.procfs.watched_access import WatchedAccess

# The sidecar's variables that begin with this are the agent's. The rest, such as the store's keys, are not.
AGENT_PREFIX = "AGENT_"
# Stands for the agent's image, which is unknown here.
_IMAGE = "(behind a sidecar)"


class _Identity(Struct, frozen=True):
    """It is the same for the pod's whole life, though the sidecar may be restarted."""

    id: str
    created_ns: int
    started_ns: int


def agent_environment(env: Mapping[str, str]) -> dict[str, str]:
    return {
        name.removeprefix(AGENT_PREFIX): value for name, value in env.items() if name.startswith(AGENT_PREFIX)
    }


def sidecar_container(
    root: str, workspace: str, labels: Mapping[str, str], record: Path, *, used: bool
) -> Container:
    """`record` is a file for its identity. `used` says that an agent has worked in these volumes before."""
    try:
        identity = msgspec.json.decode(record.read_bytes(), type=_Identity)
    except (FileNotFoundError, ValueError):
        # What is there by now, such as an init container's clone, is the base. An agent's work never is.
        now = time.time_ns() - LocalFilesystem.tick_ns
        identity = _Identity(os.urandom(32).hex(), 1 if used else now, now)
        record.write_bytes(msgspec.json.encode(identity))
    return Container(
        id=identity.id,
        name=os.uname().nodename,
        workspace=Workspace(workspace, "label"),
        image=_IMAGE,
        state="running",
        user=f"{os.geteuid()}:{os.getegid()}",
        env=agent_environment(os.environ),
        labels=labels,
        mounts=(Mount("/", "volume", root),),
        created_ns=identity.created_ns,
        started_ns=identity.started_ns,
    )


class VolumesFilesystem(LocalFilesystem):
    def write(self, steps: Iterable[Write]) -> list[tuple[str, str]]:
        return super().write(step for step in steps if not (step.type == "dir" and self._is_lent(step.path)))

    def _is_lent(self, path: str) -> bool:
        """A volume's top folder is root's. The agent cannot change its mode or owner, and neither can we."""
        try:
            found = self.stat(path)
        except OSError:
            # The write fails too, and says why.
            return False
        return bool(found and S_ISDIR(found.mode) and found.uid == 0 != os.geteuid())


class SidecarAccess(WatchedAccess):
    """The agent's processes cannot be seen from here, so its end is whatever `notify` is told."""

    reason = "its volumes are mounted in the sidecar"
    exposure = None
    dies_with_container = True

    def __init__(self, filesystem: LocalFilesystem, container: Container) -> None:
        """The caller closes `filesystem`."""
        self.container, self.filesystem = container, filesystem
        with ExitStack() as stack:
            end = os.eventfd(0, os.EFD_CLOEXEC)
            stack.callback(os.close, end)
            super().__init__(end, stack)

    def notify(self, kind: EventKind) -> None:
        """It takes no lock, so a signal handler may call it."""
        if kind is EventKind.EXITED and not self._closed:
            os.eventfd_write(self._end, 1)

    def release(self) -> None:
        pass
