"""The thread that looks after one container."""

import os
import threading
import time
from collections.abc import Callable, Collection
from concurrent.futures import CancelledError
from contextlib import nullcontext, suppress

from agentstated.capture import abandoned
from agentstated.capture.container import ContainerCapture
from agentstated.capture.options import CaptureOptions
from agentstated.capture.result import CaptureResult
from agentstated.errors import EngineError, Error, NotFoundError, RemovedError
from agentstated.logs import log
from agentstated.runtimes import runner_label
from agentstated.runtimes.access import Access
from agentstated.runtimes.base import Runtime
from agentstated.runtimes.container import Container
from agentstated.runtimes.events import EventKind
from agentstated.settings import Settings
from agentstated.spool.destination import Destination
from agentstated.state.ledger import Ledgers

ENABLE_LABEL = "agentstated.enable"
_NO = ("false", "0", "no", "off")
_CLAIM_POLL = 0.1
_LAST_UPLOADS = 10.0

# Reading a stopped container is hard work for the engine, and a host may have hundreds.
_stopped_at_once = threading.Semaphore(2)


def is_wanted(container: Container, settings: Settings) -> bool:
    enable = container.labels.get(ENABLE_LABEL)
    return not settings.opt_in if enable is None else enable.strip().lower() not in _NO


class Worker:
    def __init__(
        self, pipeline: Destination, engine: Runtime, container: str, prepare: Callable[[Access], None]
    ) -> None:
        """`prepare` runs once a container is attached, and before it is captured."""
        self._pipeline, self._engine, self._prepare, self.id = pipeline, engine, prepare, container
        self._ledgers = Ledgers(pipeline.ledgers, container)
        self.container: Container | None = None
        self.access: Access | None = None
        self.follower: ContainerCapture | None = None
        # Why the container is not being captured, though it should be.
        self.problem: str | None = None
        # There is nothing more to do until Docker reports an event.
        self.settled = False
        # Set while all that can be known of the container is either in the spool or being followed.
        self.caught_up = threading.Event()
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self._again = self.destroyed = False
        # A capture has ended, and what it knew is garbage.
        self.littered = False
        self._stop_by: float | None = None
        # Set unless the container has just been created, and is about to start.
        self._begun = threading.Event()
        self._begun.set()
        self._ran = False

    @property
    def running(self) -> bool:
        return self._thread is not None

    def poke(self) -> None:
        """Look at the container, now or once the present look is over."""
        with self._lock:
            self._again, self.settled = True, False
            if self._thread is None and self._stop_by is None:
                self.caught_up.clear()
                self._thread = threading.Thread(
                    target=self._run, name=f"container-{self.id[:12]}", daemon=True
                )
                self._thread.start()

    def notify(self, kind: EventKind) -> None:
        if kind is EventKind.CREATED:
            self._begun.clear()
        elif kind in (EventKind.STARTED, EventKind.EXITED, EventKind.REMOVED):
            self._begun.set()
        self._ran |= kind in (EventKind.STARTED, EventKind.EXITED)
        if access := self.access:
            access.notify(kind)

    def stop(self, deadline: float) -> None:
        with self._lock:
            self._stop_by = deadline
            self._begun.set()
            if self.follower:
                self.follower.stop(deadline)

    def flush(
        self, options: CaptureOptions, deadline: float, unless_among: Collection[str] = ()
    ) -> CaptureResult | None:
        """Have everything spooled now. None if this worker is not following, or no longer is."""
        future = None
        while self.running and time.monotonic() < deadline and self.id not in unless_among:
            if future is None and (follower := self.follower):
                future = follower.request(options)
            if future is None and self.caught_up.wait(0.002):
                if self.follower is None:
                    break
            elif future:
                try:
                    return future.result(0.002)
                except (TimeoutError, CancelledError):
                    future = future if self.follower is follower and not future.cancelled() else None
        return None

    def _run(self) -> None:
        while True:
            with self._lock:
                if not self._again or self._stop_by is not None:
                    self._thread = None
                    return
                self._again = False
            try:
                self._look()
                self.problem = None
            except Exception as error:
                # The next comparison with Docker tries again.
                if self.problem != str(error):
                    name = self.container.name if self.container else self.id[:12]
                    unexpected = not isinstance(error, Error)
                    log().error("cannot capture", container=name, cause=str(error), exc_info=unexpected)
                self.problem = str(error) or repr(error)
            finally:
                self.access = self.follower = None
                self.caught_up.set()

    def _look(self) -> None:
        try:
            with self._await_start() or nullcontext() as early:
                self.container = container = early.container if early else self._engine.inspect(self.id)
                runner = container.labels.get(runner_label.LABEL, "")
                if runner_label.is_capturing(runner, self._pipeline.settings):
                    return
                done = container.state == "stopped" and self._ledgers.finished == container.started_ns
                if done or container.state == "created" or not is_wanted(container, self._pipeline.settings):
                    self.settled = not self._again
                    return
                if container.state == "stopped" and container.auto_remove:
                    self._engine.finish_removal(self.id)
                waits = container.state == "stopped" and not container.auto_remove
                with _stopped_at_once if waits else nullcontext():
                    self._capture(container, early)
        except (NotFoundError, EngineError) as error:
            if self._engine.is_removed(self.id):
                self._bury()
            elif not isinstance(error, RemovedError):
                raise

    def _await_start(self) -> Access | None:
        if self._begun.is_set() or not self._engine.early_attach:
            return None
        self.caught_up.set()
        try:
            return self._engine.early_attach(self.id, self._pipeline.settings.access, self._begun)
        finally:
            self._begun.set()
            self.caught_up.clear()

    def _capture(self, container: Container, early: Access | None) -> None:
        follower = None
        with early or self._engine.attach(container, self._pipeline.settings.access) as access:
            self.access, self.container = access, access.container
            self._prepare(access)
            # `sync` may have it for a moment.
            while (claim := self._ledgers.claim()) is None:
                self.caught_up.set()
                if self._stop_by is not None or access.wait(_CLAIM_POLL).ended:
                    return
            try:
                with self._lock:
                    self.follower = follower = ContainerCapture(self._pipeline, access, CaptureOptions())
                    if self._stop_by is not None:
                        follower.stop(self._stop_by)
                self.problem = None
                self.caught_up.set()
                log().debug("following", container=container.name, access=access.way, reason=access.reason)
                outcome = follower.follow()
                self.access = self.follower = None
                access.close()
                if self._stop_by is None:
                    self._report(container, outcome)
                    follower.compact()
            finally:
                os.close(claim)
                self.littered = True
        self.settled = self._ledgers.finished == access.container.started_ns and not self._again

    def _report(self, container: Container, outcome: CaptureResult) -> None:
        for session in outcome.sessions:
            if session.gaps or session.lost:
                log().warning(
                    "session closed incomplete",
                    session=session.id,
                    container=container.name,
                    gaps=session.gaps,
                    lost=len(session.lost),
                )
            else:
                log().info(
                    "session closed",
                    session=session.id,
                    container=container.name,
                    files=session.files,
                    size=session.size,
                )

    def _bury(self) -> None:
        """The container no longer exists."""
        if (claim := self._ledgers.claim()) is not None:
            try:
                ledgers, reason = self._ledgers, "the container was removed before its end could be read"
                wanted = self.container is None or is_wanted(self.container, self._pipeline.settings)
                unread = wanted and self._ran and ledgers.finished is None
                if unread and self.container is None:
                    log().info("a container was removed before it could be looked at", container=self.id[:12])
                for session in abandoned.close_unread(
                    self._pipeline, ledgers, ledgers.sessions(), reason, restored=unread
                ):
                    log().warning("session closed incomplete", session=session, gaps=[reason])
                self.caught_up.set()
                self._release()
            finally:
                os.close(claim)
        self.destroyed = True

    def _release(self) -> None:
        """Ledgers stay while the spool, which may yet be damaged, has their objects. The fleet retries."""
        uploader, sessions = self._pipeline.uploader, self._ledgers.sessions()
        with suppress(Error):
            uploader.flush(time.monotonic() + _LAST_UPLOADS, patience=0, sessions=sessions)
            if not self._ledgers.disowned():
                uploader.forget(sessions)
                self._ledgers.remove()
