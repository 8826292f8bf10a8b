"""One start of one container, from expecting it until it is thawed or stopped."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from enum import Enum, auto

from agentstated.background import aside
from agentstated.errors import Error, NotFoundError
from agentstated.logs import log
from agentstated.runtimes.base import Runtime
from agentstated.runtimes.container import Container, short_id
from agentstated.runtimes.freezer import Freezer, Lateness
from agentstated.settings import RestoreSettings
from agentstated.units import format_duration


class Phase(Enum):
    # It has not been seen to start.
    WAITING = auto()
    # Its command is held until the restore is over, or until the deadline.
    FROZEN = auto()
    # It is restored while it runs: it is a devcontainer, or its start was missed.
    RUNNING = auto()
    # The restore has failed, and the engine is killing it.
    STOPPING = auto()
    DONE = auto()


class AbandonedError(Error):
    """The restore was given up before it was done."""


class FrozenStart:
    """Any thread may end it. The first to do so decides how. Only its own methods write its fields."""

    def __init__(
        self,
        container: str,
        settings: RestoreSettings,
        runtime: Runtime,
        freezer: Freezer,
        report: Callable[[str], None],
    ) -> None:
        self.id = container
        self._settings, self._runtime, self._freezer, self._report = settings, runtime, freezer, report
        self._lock = threading.RLock()
        self._timer: threading.Timer | None = None
        self.phase = Phase.WAITING
        # The freezer has been told of it before its start.
        self.is_expected = False
        # Known once it has started.
        self.container: Container | None = None
        # Why its command ran before the restore, if it did.
        self.lateness: Lateness | None = None
        self.failure: str | None = None
        # Set once the restore has failed and the container is being killed for it.
        self.stopping: Future[None] | None = None

    @property
    def is_restoring(self) -> bool:
        return self.phase in (Phase.FROZEN, Phase.RUNNING)

    def expect(self, seconds: float | None = None) -> None:
        """Have it frozen as its command begins, should that be within this time."""
        with self._lock:
            if self.phase is not Phase.WAITING:
                return
            self._cancel_timer()
            if seconds is not None:
                self._after(seconds, self.stop_expecting)
            if self.is_expected:
                return
            self.is_expected = True
            try:
                self._freezer.expect(self.id)
            except OSError as error:
                self._report(f"{short_id(self.id)}: it cannot be frozen as its command begins: {error}")

    def stop_expecting(self) -> None:
        with self._lock:
            if self.phase is Phase.WAITING:
                self.is_expected = False
                self._thaw()

    def freeze(self, container: Container) -> None:
        with self._lock:
            if self.phase is not Phase.WAITING:
                return
            self.phase, self.container = Phase.FROZEN, container
            cause = f"it took longer than restore.deadline ({format_duration(self._settings.deadline)})"
            self._after(self._settings.deadline, lambda: self.fail(cause))
            try:
                self.lateness = self._freezer.freeze(container)
            except (Error, OSError) as error:
                self.lateness = Lateness(f"it could not be frozen: {error}", usual=isinstance(error, Error))
                self._report(f"{container.name}: it is not held while it is restored: {error}")

    def leave_running(self, container: Container, lateness: Lateness | None = None) -> None:
        with self._lock:
            if self.phase is Phase.WAITING:
                self.phase, self.container, self.lateness = Phase.RUNNING, container, lateness
                self._thaw()

    def check(self) -> None:
        """Raise if the restore is not to go on."""
        if not self.is_restoring:
            raise AbandonedError(self.failure or "the restore was given up")

    def finish(self, *notes: str) -> None:
        """Say this to the container, and let it go on."""
        with self._lock:
            if self.is_restoring:
                self._say(*notes)
            if self.phase is not Phase.STOPPING:
                self.close()

    def fail(self, cause: str, *, stop: bool | None = None) -> None:
        """By default, `restore.on_failure` says whether a frozen container is stopped."""
        with self._lock:
            if stop is None:
                stop = self._settings.on_failure == "stop"
            if self.is_restoring:
                self.failure = cause
            if stop and self.phase is Phase.FROZEN:
                self._say(f"the restore failed, so the container is stopped: {cause}")
                # The engine answers only once the container's end has been read, perhaps by this thread.
                self.phase, self.stopping = Phase.STOPPING, aside(self._kill)
            else:
                self.finish(f"the restore failed: {cause}")

    def close(self) -> None:
        """Thaw it, whatever its phase. After this, the container's next start is not affected by this one."""
        with self._lock:
            if self.phase is not Phase.DONE:
                self.phase = Phase.DONE
                self._thaw()

    def _kill(self) -> None:
        try:
            with suppress(NotFoundError):
                # It is frozen, so it would not hear a gentler signal before its agent ran.
                self._runtime.kill(self.id)
        except Error as error:
            log().warning("cannot stop", container=short_id(self.id), cause=str(error))
        finally:
            self.close()

    def _after(self, seconds: float, action: Callable[[], object]) -> None:
        self._cancel_timer()
        self._timer = threading.Timer(seconds, action)
        self._timer.daemon = True
        self._timer.start()

    def _cancel_timer(self) -> None:
        if self._timer:
            self._timer.cancel()

    def _say(self, *lines: str) -> None:
        assert self.container
        if lines:
            more = f" (and {len(lines) - 1} more lines in its log and the marker)" if lines[1:] else ""
            self._report(f"{self.container.name}: {lines[0]}{more}")
            self._freezer.tell(self.container, lines)

    def _thaw(self) -> None:
        self._cancel_timer()
        try:
            if margin := self._freezer.thaw(self.id):
                log().debug("frozen in time", container=short_id(self.id), margin=margin)
        except (Error, OSError) as error:
            # The freezer's supervisor tries again at the deadline.
            log().error("cannot thaw", container=short_id(self.id), cause=str(error))
