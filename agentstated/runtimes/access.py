"""A way into one container, from attaching until its end has been read."""

import time
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Literal, Self

from agentstated.fs.base import Filesystem
from agentstated.runtimes.container import Container
from agentstated.runtimes.events import EventKind


@dataclass
class Activity:
    """What may have happened since the last `Access.wait`."""

    paths: set[str] = field(default_factory=set)
    # Events were lost, or this access has none: look at everything.
    everything: bool = False
    # A process started, and may have state in a new place.
    processes: bool = False
    # It has been told to end, and its end may be out of reach: put nothing off.
    ending: bool = False
    ended: bool = False


class FetchedImage(Filesystem):
    """An image that is read through the engine, which keeps something open for it."""

    @abstractmethod
    def close_if_idle(self) -> float | None:
        """It opens again at its next use. Returns the monotonic time at which to ask again, if it is open."""

    @abstractmethod
    def close(self) -> None: ...


class Access(ABC):
    """Used by one thread, except `wake` and `notify`."""

    container: Container
    filesystem: Filesystem
    # A word for `status`. Code asks for the capabilities below instead.
    way: Literal["direct", "exec"]
    # Why this way was chosen, for `status` and `doctor`.
    reason: str
    # Why the container's last writes could be lost, and how to close the gap. None if they cannot.
    exposure: str | None
    # `wait` names the paths that changed. Otherwise it only says when to look at everything.
    has_file_events = True
    # Listing a folder costs little. Otherwise it may fetch all that lies under the folder.
    cheap_listing = True
    sees_tmpfs_after_exit = True
    # This process may be killed within a second of the end.
    dies_with_container = False
    # A file that has shown no change for this many seconds has come to rest.
    quiet_period = 1.0

    @abstractmethod
    def watch(self, folder: str) -> None:
        """Hint at changes to this folder's entries from now on. Call it before scanning the folder.

        It is cheap to repeat, and never fails: what cannot be watched is polled through `everything`.
        """

    @abstractmethod
    def wait(self, timeout: float | None) -> Activity:
        """Block until there are hints, `wake` is called or the time is up. Once `ended`, always so."""

    def linger(self, seconds: float) -> None:
        """Let hints gather, but keep no container waiting that has ended."""
        time.sleep(seconds)

    @abstractmethod
    def wake(self) -> None:
        """Make the current or next `wait` return."""

    @abstractmethod
    def notify(self, kind: EventKind) -> None:
        """Pass on what the engine has reported of the container."""

    def found_state(self) -> None:  # noqa: B027
        """The container shows agent state. Until this is called, nothing is run inside it."""

    def image(self) -> Filesystem | None:
        """The container's image, read-only and with nothing mounted on it. None if it cannot be read.

        It is opened at the first call, stays readable after the container's end, and is closed with this.
        Its reads raise `EngineError` if the image turns out to be gone.
        """
        return None

    @abstractmethod
    def release(self) -> str | None:
        """Let the engine finish with a container that has ended, once its files are read.

        Returns why those reads may have missed something, or None if they saw the container's true end.
        """

    @abstractmethod
    def close(self) -> None:
        """Give up every handle, watch and thread."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
