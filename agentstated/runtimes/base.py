"""A container engine, as the rest of the program sees it. `runtimes.factory` opens one.

Whatever rests on an engine's internals is a capability, which is None where the engine lacks it.
"""

import threading
from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import TYPE_CHECKING, Protocol

from agentstated.runtimes.access import Access
from agentstated.runtimes.container import Container, State
from agentstated.runtimes.events import Events
from agentstated.runtimes.freezer import Freezer
from agentstated.runtimes.launcher import Launcher
from agentstated.settings import AccessMode

if TYPE_CHECKING:
    from agentstated.runtimes.docker.run.run_args import Arguments

# Whether a process with these arguments is a coding agent.
IsAgent = Callable[[Sequence[str]], bool]


class Reach(Enum):
    """Whether another process of this user would have a better way into the engine's containers."""

    BEST = auto()
    # A rootless engine came up after we did, and its user namespace can be joined only at a start.
    AFTER_EXEC = auto()
    # It has restarted with a new namespace, and no process can leave the one that it has joined.
    FROM_A_NEW_PROCESS = auto()


class EarlyAttach(Protocol):
    def __call__(self, container: str, mode: AccessMode, over: threading.Event) -> Access | None:
        """Wait for a new container to start, and have direct access to it however soon it ends.

        None where that fails, or once `over` is set.
        """


class ExitDelay(Protocol):
    """Makes the engine wait between a container's exit and the removal of its files."""

    # Why `handles` may give none, and what to do about it.
    advice: str

    def missing(self) -> str | None:
        """What this host lacks for it to work at all, and the remedy."""

    def handles(self, container: str, pid: int) -> list[int]:
        """File descriptors, for the caller to close. The engine waits while one is open."""


class Runtime(Protocol):
    """Safe to share between threads. Failures are `EngineError`, or `NotFoundError` for a container."""

    @property
    def name(self) -> str:
        """For messages, such as "Docker"."""

    @property
    def early_attach(self) -> EarlyAttach | None: ...

    @property
    def exit_delay(self) -> ExitDelay | None: ...

    def freezer(self, state_dir: str, deadline: float, mode: AccessMode) -> Freezer:
        """For the caller to close. Each freeze says whether it came in time, and if not, why."""

    def reach(self) -> Reach:
        """As of the last call of `events`."""

    def version(self) -> str: ...

    def containers(self, label: str | None = None) -> dict[str, State]:
        """The state of every container, by id."""

    def events(self, label: str | None = None) -> Events:
        """Calling it again connects anew, to an engine that may have been upgraded meanwhile."""

    def inspect(self, ref: str) -> Container:
        """By name or id. It may wait for a start that is under way."""

    def preview(self, container: str) -> Container | None:
        """Its name, own labels and the workspace that those give, without waiting. None if it is gone."""

    def is_sandboxed(self, container: Container) -> bool:
        """Its pid on the host is a sandbox's, whose root and signals are not the container's."""

    def attach(self, container: Container, mode: AccessMode = "auto") -> Access:
        """`Access.container` is newer than the one given if that had ended or restarted meanwhile."""

    def is_removed(self, container: str) -> bool:
        """Also true once its removal has begun."""

    def finish_removal(self, container: str) -> None:
        """Try again to remove a self-removing container, if the engine failed to."""

    def kill(self, container: str, signal: int | str = "KILL") -> None: ...

    def wait(self, container: str) -> int:
        """Its exit code, once it is not running. Release its access first."""

    def remove(self, container: str) -> None:
        """With its anonymous volumes. A running container is refused."""

    def launcher(self, arguments: "Arguments") -> Launcher:
        """For a new container, as `docker run` with these arguments would make it."""

    def close(self) -> None: ...
