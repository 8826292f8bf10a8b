"""Looks after one container. It has a thread only while there is something to do."""

import threading
import time
from collections.abc import Callable, Collection
from concurrent.futures import Future
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from enum import Enum, auto

from agentstated.capture import abandoned
from agentstated.capture.container import ContainerCapture
from agentstated.capture.options import CaptureOptions
from agentstated.capture.result import CaptureResult
from agentstated.errors import EngineError, Error, NotFoundError, RemovedError
from agentstated.jobs import ending
from agentstated.logs import log
from agentstated.runtimes import labels, runner_label
from agentstated.runtimes.access import Access
from agentstated.runtimes.base import Runtime
from agentstated.runtimes.container import Container, short_id
from agentstated.runtimes.events import EventKind
from agentstated.spool.destination import Destination, Destinations
from agentstated.state.endings import Ending, Endings
from agentstated.state.ledger import Ledgers

_CLAIM_POLL = 0.1
_RESTORE_POLL = 0.01
_LAST_UPLOADS = 10.0
_UNREAD = "the container was removed before its end could be read"

# Reading a stopped container is hard work for the engine, and a host may have hundreds. The limit is by
# store, since a capture may have to wait for room in its spool.
_stopped_at_once: dict[str, threading.Semaphore] = {}


class Phase(Enum):
    # Without a thread: due another look at the next listing, done until an event, and done for good.
    IDLE = auto()
    SETTLED = auto()
    GONE = auto()
    # It has just been created, and may be about to start.
    AWAITING_START = auto()
    ATTACHING = auto()
    RESTORING = auto()
    # Another process, such as `sync`, is capturing it.
    AWAITING_CLAIM = auto()
    CAPTURING = auto()
    # Its sessions are closed in the spool. What remains is compaction, or the wait for the store.
    FINISHING = auto()

    @property
    def has_thread(self) -> bool:
        return self not in (Phase.IDLE, Phase.SETTLED, Phase.GONE)

    @property
    def is_caught_up(self) -> bool:
        """All that can be known of the container is either in the spool or being captured."""
        return self not in (Phase.ATTACHING, Phase.RESTORING)


@dataclass(frozen=True)
class WorkerState:
    """Replaced whole, so that any thread sees parts that belong together."""

    phase: Phase = Phase.IDLE
    # As the engine last described it.
    container: Container | None = None
    access: Access | None = None
    capture: ContainerCapture | None = None
    # Why the container is not being captured, though it should be.
    problem: str | None = None


class Worker:
    def __init__(
        self,
        destinations: Destinations,
        runtime: Runtime,
        container: str,
        restore: Callable[[Access], None],
        on_capture_end: Callable[[], None] = lambda: None,
    ) -> None:
        """`restore` runs once the container is attached, and before it is captured."""
        self.id = container
        self.state = WorkerState()
        self._destinations, self._runtime = destinations, runtime
        self._restore, self._on_capture_end = restore, on_capture_end
        self._endings = Endings(destinations.settings.state_dir)
        self._changed = threading.Condition()
        self._look_requested = False
        self._stop_by: float | None = None
        # Cleared from the container's creation until its start.
        self._no_start_expected = threading.Event()
        self._no_start_expected.set()
        self._seen_running = False
        # From its events, for a container that is gone before it can be looked at.
        self._heard_name, self._heard_ns = "", time.time_ns()

    @property
    def name(self) -> str:
        container = self.state.container
        return container.name if container else self._heard_name or short_id(self.id)

    def look(self) -> None:
        """Look at the container, now or once the present look is over."""
        with self._changed:
            self._look_requested = True
            if not self.state.phase.has_thread and self._stop_by is None:
                threading.Thread(target=self._run, name=f"container-{short_id(self.id)}", daemon=True).start()
                self._enter(Phase.ATTACHING)

    def notify(self, kind: EventKind, name: str = "") -> None:
        self._heard_name = name or self._heard_name
        if kind is EventKind.CREATED:
            self._no_start_expected.clear()
        elif kind in (EventKind.STARTED, EventKind.EXITED, EventKind.REMOVED):
            self._no_start_expected.set()
        if kind in (EventKind.STARTED, EventKind.EXITED):
            self._seen_running = True
        state = self.state
        if state.access:
            state.access.notify(kind)
        # A capture reads the container's end by itself.
        ended_unread = kind is EventKind.EXITED and state.phase is not Phase.CAPTURING
        if ended_unread or kind in (EventKind.CREATED, EventKind.STARTED, EventKind.REMOVED):
            self.look()

    def stop(self, deadline: float) -> None:
        """Have it spool what it can by this monotonic time, and look no more."""
        with self._changed:
            self._stop_by = deadline
            self._no_start_expected.set()
            if self.state.capture:
                self.state.capture.stop(deadline)

    def join(self, deadline: float) -> bool:
        """Wait until it has nothing to do. False if that has not happened by this monotonic time."""
        with self._changed:
            return self._changed.wait_for(
                lambda: not self.state.phase.has_thread, deadline - time.monotonic()
            )

    def flush(
        self, options: CaptureOptions, deadline: float, unless_among: Collection[str] = ()
    ) -> CaptureResult | None:
        """Have everything spooled now. None if the container is not being captured, or no longer is."""
        asked: ContainerCapture | None = None
        answer: Future[CaptureResult] | None = None
        with self._changed:
            while (left := deadline - time.monotonic()) > 0 and self.id not in unless_among:
                phase, capture = self.state.phase, self.state.capture
                if answer and answer.done() and not answer.cancelled():
                    return answer.result()
                if capture is None and phase.is_caught_up:
                    break
                if capture and capture is not asked:
                    asked, answer = capture, capture.request(options)
                    answer.add_done_callback(self._wake_waiters)
                    continue
                # Nothing tells us when `unless_among` changes.
                self._changed.wait(min(left, _RESTORE_POLL) if phase is Phase.RESTORING else left)
        return None

    def _wake_waiters(self, _: object) -> None:
        with self._changed:
            self._changed.notify_all()

    def _enter(self, phase: Phase, access: Access | None = None) -> None:
        container = access.container if access else self.state.container
        self._publish(replace(self.state, phase=phase, container=container, access=access, capture=None))

    def _publish(self, state: WorkerState) -> None:
        with self._changed:
            self.state = state
            self._changed.notify_all()

    def _run(self) -> None:
        resting = Phase.IDLE
        while True:
            with self._changed:
                if not self._look_requested or self._stop_by is not None:
                    self._enter(resting)
                    return
                self._look_requested = False
                self._enter(Phase.ATTACHING)
            try:
                resting, problem = self._look(), None
            except Exception as error:
                resting, problem = Phase.IDLE, str(error) or repr(error)
                if problem != self.state.problem:
                    unexpected = not isinstance(error, Error)
                    log().error("cannot capture", container=self.name, cause=problem, exc_info=unexpected)
            self._publish(replace(self.state, problem=problem))

    def _look(self) -> Phase:
        """Returns the phase to rest in."""
        try:
            with self._await_start() or nullcontext() as early:
                container = early.container if early else self._runtime.inspect(self.id)
                self._publish(replace(self.state, container=container))
                if runner_label.is_capturing(
                    container.labels.get(labels.RUNNER, ""), self._destinations.settings
                ):
                    return Phase.IDLE
                if container.state == "created" or not self._is_enabled(container):
                    return Phase.SETTLED
                destination = self._destinations.for_workspace(container.workspace.name)
                stopped = container.state == "stopped"
                if stopped and self._ledgers(destination).finished == container.started_ns:
                    # A crash may have come between the reading and its record.
                    self._record_end(destination)
                    return Phase.SETTLED
                self._endings.begin(self.id, container.name, container.started_ns)
                if stopped and container.auto_remove:
                    self._runtime.finish_removal(self.id)
                limit = _stopped_at_once.setdefault(destination.store.url, threading.Semaphore(2))
                with limit if stopped and not container.auto_remove else nullcontext():
                    return self._attach_and_capture(destination, container, early)
        except (NotFoundError, EngineError) as error:
            self._enter(Phase.ATTACHING)
            if self._runtime.is_removed(self.id):
                self._close_removed()
                return Phase.GONE
            if not isinstance(error, RemovedError):
                raise
            return Phase.IDLE

    def _ledgers(self, destination: Destination) -> Ledgers:
        return Ledgers(destination.ledgers, self.id)

    def _is_enabled(self, container: Container) -> bool:
        return labels.is_enabled(container.labels, opt_in=self._destinations.settings.opt_in)

    def _await_start(self) -> Access | None:
        if self._no_start_expected.is_set() or not (attach := self._runtime.early_attach):
            return None
        self._enter(Phase.AWAITING_START)
        try:
            return attach(self.id, self._destinations.settings.access, self._no_start_expected)
        finally:
            self._no_start_expected.set()
            self._enter(Phase.ATTACHING)

    def _attach_and_capture(
        self, destination: Destination, container: Container, early: Access | None
    ) -> Phase:
        ledgers = self._ledgers(destination)

        def keep_waiting() -> bool:
            self._enter(Phase.AWAITING_CLAIM, access)
            return self._stop_by is None and not access.wait(_CLAIM_POLL).ended

        with early or self._runtime.attach(container, destination.settings.access) as access:
            self._enter(Phase.RESTORING, access)
            self._restore(access)
            with ledgers.claim(keep_waiting) as held:
                if not held:
                    return Phase.IDLE
                try:
                    self._capture(destination, access)
                finally:
                    self._on_capture_end()
        return Phase.SETTLED if ledgers.finished == access.container.started_ns else Phase.IDLE

    def _capture(self, destination: Destination, access: Access) -> None:
        container, capture = access.container, ContainerCapture(destination, access, CaptureOptions())
        with self._changed:
            self._publish(WorkerState(Phase.CAPTURING, container, access, capture))
            if self._stop_by is not None:
                capture.stop(self._stop_by)
        log().debug("following", container=container.name, access=access.way, reason=access.reason)
        result = capture.follow()
        self._enter(Phase.FINISHING)
        access.close()
        if self._stop_by is None:
            _log_closed(container, result)
        ending.finish(destination, capture, compact=self._stop_by is None)

    def _close_removed(self) -> None:
        """Close the sessions of a container that no longer exists, and then drop its ledgers."""
        if self._seen_running and self.state.container is None:
            log().info("a container was removed before it could be looked at", container=self.name)
        # Its workspace may be unknown by now, and the tenants may have changed while it ran.
        used = [each for each in self._destinations if self._ledgers(each).exist]
        for destination in used:
            with (ledgers := self._ledgers(destination)).claim() as held:
                if not held:
                    return
                self._close_unread(destination, ledgers)
                self._record_end(destination)
                self._enter(Phase.FINISHING)
                _drop_once_stored(destination, ledgers)
        if not used:
            self._record_end(next(iter(self._destinations)))
        self._seen_running = False

    def _record_end(self, destination: Destination) -> None:
        """Tell `wait` what the ledgers show, unless a capture has told it."""
        record, container, ledgers = (
            self._endings.read(self.id),
            self.state.container,
            self._ledgers(destination),
        )
        is_ours = container is None or (self._is_enabled(container) and labels.RUNNER not in container.labels)
        if record.ending is None if record else self._seen_running and is_ours:
            name, started_ns = (record.name, record.started_ns) if record else (self.name, self._heard_ns)
            read = ledgers.finished == started_ns
            sessions = ending.last_checkpoints(destination, ledgers, read=read)
            complete = read and all(each.complete for each in sessions)
            self._endings.end(Ending(self.id, name, destination.store.url, sessions, complete), started_ns)

    def _close_unread(self, destination: Destination, ledgers: Ledgers) -> None:
        container = self.state.container
        enabled = container is None or self._is_enabled(container)
        unread = enabled and self._seen_running and ledgers.finished is None
        for session in abandoned.close_unread(
            destination, ledgers, ledgers.sessions(), _UNREAD, restored=unread
        ):
            log().warning("session closed incomplete", session=session, gaps=[_UNREAD])
            # What a capture had recorded of its end no longer holds.
            if (record := self._endings.read(self.id)) and record.ending:
                self._endings.begin(self.id, record.name, record.started_ns)


def _drop_once_stored(destination: Destination, ledgers: Ledgers) -> None:
    """Spooled objects may yet be damaged. The uploader reports a failure, and a listing retries."""
    uploader, sessions = destination.uploader, ledgers.sessions()
    with suppress(Error):
        uploader.flush(time.monotonic() + _LAST_UPLOADS, patience=0, sessions=sessions)
        if not ledgers.disowned():
            uploader.forget(sessions)
            ledgers.remove()


def _log_closed(container: Container, result: CaptureResult) -> None:
    for session in result.sessions:
        logger = log().bind(session=session.id, container=container.name)
        if session.gaps or session.lost:
            logger.warning("session closed incomplete", gaps=session.gaps, lost=len(session.lost))
        else:
            logger.info("session closed", files=session.files, size=session.size)
