"""Restores state into containers as they start.

Each container has an inbox, in which the engine's events and its worker's arrival are handled one at a time,
in order. Only those handlers make or replace its `FrozenStart`.
"""

import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from stat import S_ISREG
from typing import Any, TypeVar

from agentstated.archive.layout import unescape
from agentstated.background import aside
from agentstated.daemon.frozen_start import AbandonedError, FrozenStart, Phase
from agentstated.daemon.start_fetch import Settle, StartFetcher
from agentstated.errors import Error, NotFoundError
from agentstated.logs import log
from agentstated.restore import late, marker, on_start
from agentstated.restore.on_start import Fetched, Request, Restored
from agentstated.restore.receipts import Receipt
from agentstated.runtimes import labels
from agentstated.runtimes.access import Access
from agentstated.runtimes.base import Runtime
from agentstated.runtimes.container import Container, State
from agentstated.runtimes.events import Event, EventKind
from agentstated.runtimes.freezer import Lateness
from agentstated.spool.destination import Destinations
from agentstated.state import late_start, ledger
from agentstated.state.late_start import LateStart
from agentstated.state.ledger import Ledgers

T = TypeVar("T")

# How long what was fetched at `create` is kept in memory for the start.
_PREFETCH_KEPT = 20.0
# How long after its exit a container that would need its restore again is watched for a restart.
_RESTART_WITHIN = 120.0
# A start that we learn of this many seconds late counts as missed.
_MISSED_AFTER = 20.0
# The longest that a container which asks for nothing is held for its worker to attach.
_ATTACHED_WITHIN = 3.0
_STOP_WAIT = 2.0
_NOTICES = 20
_INTERRUPTS = (signal.SIGINT, signal.SIGTERM)
_ENDED = "the container ended before it was restored"
_MISSED = Lateness("its start was missed, so files were only added")


@dataclass
class _Tracked:
    """A container that has asked for something. Only the handlers in its inbox write this."""

    start: FrozenStart
    # The last handler in its inbox.
    inbox: Future[Any] | None = None
    prefetch: Future[Fetched] | None = None
    fetch: Future[Fetched] | None = None


class StartRestorer:
    def __init__(self, destinations: Destinations, runtime: Runtime, settle: Settle) -> None:
        self._destinations, self._runtime, self._settle = destinations, runtime, settle
        self._settings = settings = destinations.settings
        self._freezer = runtime.freezer(settings.state_dir, settings.restore.deadline, settings.access)
        self._tracked: dict[str, _Tracked] = {}
        self._lock = threading.Lock()
        # The containers whose workers are waiting in `prepare`.
        self.preparing: set[str] = set()
        self._notices: deque[str] = deque(maxlen=_NOTICES)
        for failure in self._freezer.thaw_abandoned():
            self._report(failure)

    @property
    def notices(self) -> list[str]:
        return list(self._notices.copy())

    def notice(self, event: Event) -> None:
        """Called on the thread that reads the engine's events, so it waits for nothing."""
        begins = event.kind in (EventKind.CREATED, EventKind.STARTED) and self._may_freeze(event)
        if not (begins or event.kind is EventKind.CREATING or event.id in self._tracked):
            return
        if event.kind is EventKind.CREATING:
            self._track(event.id).start.expect()
        elif event.kind is EventKind.CREATED and begins:
            # The start follows within milliseconds. Whether the labels are its own is asked afterwards.
            self._track(event.id).start.expect()
            self._post(event.id, self._on_created)
        elif event.kind is EventKind.CREATED:
            self._post(event.id, lambda tracked: self._on_created_unasking(tracked, event))
        elif event.kind is EventKind.STARTED:
            self._post(event.id, self._on_started)
        elif event.kind is EventKind.EXITED:
            self._post(event.id, self._on_exited)
        elif event.kind in (EventKind.REMOVED, EventKind.DISMISSED):
            self._post(event.id, self._on_removed)
        elif event.kind is EventKind.STOPPING and event.signal in _INTERRUPTS:
            self._post(event.id, self._on_interrupted)

    def compare(self, states: Mapping[str, State]) -> None:
        """Catch up with containers that were created or removed while nobody listened."""
        tracked = set(self._tracked)
        for container in tracked - states.keys():
            self._post(container, self._on_unlisted)
        for container in states.keys() - tracked:
            if states[container] == "created":
                self._post(container, self._on_found_created)

    def prepare(self, access: Access) -> None:
        """Called on the container's worker, before it is captured. Returns once its restore is over."""
        container = access.container
        if not (request := self._request(container)):
            if container.id in self._tracked:
                self._post(container.id, lambda tracked: self._let_go(tracked, container))
            return
        receipt = Receipt(self._ledgers(container), container)
        if receipt.is_valid(access.filesystem):
            if container.is_live:
                receipt.renew_marker(access.filesystem)
                self._post(container.id, lambda tracked: self._let_go(tracked, container))
            return
        known = Ledgers(self._ledgers(container), container.id).sessions()
        self.preparing.add(container.id)
        try:
            if not container.is_live:
                raise AbandonedError(_ENDED)
            attached = self._post(
                container.id, lambda tracked: self._on_attached(tracked, container, request)
            )
            start, fetch = _await(attached, access)
        except AbandonedError:
            # Only an explicit request is reported: a stopped devcontainer may predate the daemon.
            if request.asked:
                self._note_unrestored(container, request, known)
        else:
            self._restore(start, fetch, access, request, known)
        finally:
            self.preparing.discard(container.id)

    def close(self) -> None:
        starts = [tracked.start for tracked in list(self._tracked.values())]
        for start in starts:
            start.fail("the daemon is shutting down")
        wait([start.stopping for start in starts if start.stopping], _STOP_WAIT)
        self._freezer.close()

    # The inbox, and its handlers.

    def _track(self, container: str) -> _Tracked:
        with self._lock:
            if container not in self._tracked:
                self._tracked[container] = _Tracked(self._new_start(container))
            return self._tracked[container]

    def _post(self, container: str, handler: Callable[[_Tracked], T]) -> Future[T]:
        def handle() -> T:
            wait([before] if before else [])
            try:
                return handler(tracked)
            except Exception as error:
                # The worker tries again as it attaches, and the freezer has a deadline of its own.
                unexpected = not isinstance(error, Error)
                log().error(
                    "cannot follow a start", container=container, cause=str(error), exc_info=unexpected
                )
                raise

        tracked = self._track(container)
        with self._lock:
            before = tracked.inbox
            # Only its end is kept: its result may hold a whole session.
            tracked.inbox = ended = Future[None]()
            future = aside(handle)
        future.add_done_callback(lambda _: ended.set_result(None))
        return future

    def _on_created(self, tracked: _Tracked) -> None:
        container = self._runtime.preview(tracked.start.id)
        request = container and self._request(container)
        if not (container and request and request.freezes):
            tracked.start.stop_expecting()
        elif request.asked:
            tracked.prefetch = aside(lambda: self._fetcher(container).prefetch(container, request))
            timer = threading.Timer(_PREFETCH_KEPT, setattr, (tracked, "prefetch", None))
            timer.daemon = True
            timer.start()

    def _on_created_unasking(self, tracked: _Tracked, event: Event) -> None:
        """Keep a container with no restore frozen until its worker attaches, so a quick exit is captured."""
        captured = labels.is_enabled(event.labels, opt_in=self._settings.opt_in)
        if captured and labels.RUNNER not in event.labels and tracked.start.is_expected:
            tracked.start.expect(_ATTACHED_WITHIN)
        else:
            tracked.start.stop_expecting()

    def _on_found_created(self, tracked: _Tracked) -> None:
        container = self._runtime.preview(tracked.start.id)
        if container and (request := self._request(container)) and request.freezes:
            tracked.start.expect()

    def _on_unlisted(self, tracked: _Tracked) -> None:
        # The container may have been created after the listing was made.
        if self._runtime.is_removed(tracked.start.id):
            self._on_removed(tracked)

    def _on_started(self, tracked: _Tracked) -> None:
        if tracked.start.phase is not Phase.WAITING:
            # Its worker attached before this event came.
            return
        try:
            container = self._runtime.inspect(tracked.start.id)
        except NotFoundError:
            tracked.start.close()
            return
        request = self._request(container)
        if request is None and tracked.start.is_expected:
            # It stays frozen until its worker attaches, or a timer expires.
            return
        if request is None and not container.labels.keys() & {labels.ENABLE, labels.RUNNER}:
            # With `opt_in`, a misspelt label may be the very reason that it is left alone.
            self._let_go(tracked, container, *on_start.label_problems(container.labels, self._settings))
        elif request is None or Receipt(self._ledgers(container), container).is_valid():
            self._let_go(tracked, container)
        elif container.is_live:
            self._begin(tracked, container, request, missed=False)
        else:
            tracked.start.leave_running(container)
            tracked.start.fail(_ENDED)

    def _on_attached(
        self, tracked: _Tracked, container: Container, request: Request
    ) -> tuple[FrozenStart, Future[Fetched] | None]:
        seen = tracked.start.container
        if seen and seen.started_ns != container.started_ns:
            # It has restarted, and the events for that were lost.
            self._renew(tracked)
        if tracked.start.phase is Phase.WAITING:
            recent = time.time() - container.started_ns / 1e9 < _MISSED_AFTER
            self._begin(tracked, container, request, missed=not (tracked.start.is_expected and recent))
        fetch, tracked.fetch = tracked.fetch, None
        return tracked.start, fetch

    def _let_go(self, tracked: _Tracked, container: Container, *notes: str) -> None:
        tracked.start.leave_running(container)
        tracked.start.finish(*notes)

    def _on_interrupted(self, tracked: _Tracked) -> None:
        # A first process that has set no handler yet would never get the signal.
        if tracked.start.phase is Phase.FROZEN:
            tracked.start.fail("the container was told to end", stop=True)

    def _on_exited(self, tracked: _Tracked) -> None:
        container = tracked.start.container
        self._renew(tracked)
        if container and not container.auto_remove and (request := self._request(container)):
            receipt = Receipt(self._ledgers(container), container)
            # A restart has no `create` event to warn us, so it is expected from now on.
            if request.asked and (not receipt.is_valid() or receipt.is_lost_at_restart()):
                tracked.start.expect(_RESTART_WITHIN)

    def _on_removed(self, tracked: _Tracked) -> None:
        tracked.start.fail(_ENDED, stop=False)
        with self._lock:
            self._tracked.pop(tracked.start.id, None)

    def _renew(self, tracked: _Tracked) -> None:
        tracked.start.fail(_ENDED, stop=False)
        tracked.start.close()
        tracked.start, tracked.prefetch, tracked.fetch = self._new_start(tracked.start.id), None, None

    def _begin(self, tracked: _Tracked, container: Container, request: Request, *, missed: bool) -> None:
        if request.freezes and not missed:
            tracked.start.freeze(container)
        else:
            tracked.start.leave_running(container, _MISSED if request.asked else None)
        prefetch, tracked.prefetch = tracked.prefetch, None
        tracked.fetch = aside(lambda: self._fetcher(container).fetch(container, request, prefetch))

    def _new_start(self, container: str) -> FrozenStart:
        return FrozenStart(container, self._settings.restore, self._runtime, self._freezer, self._report)

    # What a container asks for. It is only ever given sessions from its own workspace's store.

    def _fetcher(self, container: Container) -> StartFetcher:
        return StartFetcher(self._destinations.for_workspace(container.workspace.name), self._settle)

    def _ledgers(self, container: Container) -> Path:
        return ledger.root(self._settings.for_workspace(container.workspace.name))

    def _may_freeze(self, event: Event) -> bool:
        """Judged by the event's labels, which include the image's."""
        asks = labels.restore_reference(event.labels) or on_start.label_problems(event.labels, self._settings)
        return bool(asks) and labels.RUNNER not in event.labels

    def _request(self, container: Container) -> Request | None:
        if labels.RUNNER in container.labels:
            return None
        if not labels.is_enabled(container.labels, opt_in=self._settings.opt_in):
            return None
        return on_start.wanted(container, self._settings)

    # Writing the session. These run on the container's worker thread.

    def _restore(
        self,
        start: FrozenStart,
        fetch: Future[Fetched] | None,
        access: Access,
        request: Request,
        known: set[str],
    ) -> None:
        container, fs, began = access.container, access.filesystem, time.monotonic()
        fetched = Fetched(request)
        try:
            if fetch is None:
                raise AbandonedError(start.failure or "the restore was given up")
            fetched = _await(fetch, access, lambda: self._check(start, began))
            restored = on_start.write_sessions(
                self._destinations.for_workspace(container.workspace.name).settings,
                fetched,
                container,
                fs,
                additive=start.phase is Phase.RUNNING,
                progress=lambda *_: start.check(),
                image=access.image,
            )
            start.check()
            notes = [*self._note_lateness(start, access, restored, known), *restored.notes]
            notes += marker.mark(container, fs, restored.reports, notes, late=start.lateness is not None)
        except Exception as error:
            if not isinstance(error, Error):
                log().error("cannot restore", container=container.name, exc_info=True)
            for session, _ in fetched.heads:
                # Capture would take the files that never arrived for ones that the agent deleted.
                Ledgers(self._ledgers(container), container.id).drop(session.id)
            self._fail(start, access, str(error) or repr(error))
            if start.lateness or not start.stopping:
                self._note_unrestored(container, request, known)
            return
        Receipt(self._ledgers(container), container).keep(fs)
        start.finish(*notes)
        sessions, seconds = [session.id for session, _ in fetched.heads], round(time.monotonic() - began, 3)
        log().info("restored", container=container.name, sessions=sessions, seconds=seconds)

    def _check(self, start: FrozenStart, began: float) -> None:
        """A frozen start has a timer. For any other, this is what keeps capture from waiting for ever."""
        start.check()
        if start.phase is Phase.RUNNING and time.monotonic() - began > self._settings.restore.deadline:
            raise AbandonedError("it took longer than restore.deadline")

    def _fail(self, start: FrozenStart, access: Access, cause: str) -> None:
        container, fs = access.container, access.filesystem
        ended = access.wait(0).ended
        start.fail(_ENDED if ended else cause, stop=False if ended else None)
        # The failure has been reported, and the container may be past reaching.
        with suppress(Error):
            if start.stopping or ended:
                marker.remove(container, fs)
            else:
                marker.mark(container, fs, late=start.lateness is not None, error=start.failure or cause)

    def _note_lateness(
        self, start: FrozenStart, access: Access, restored: Restored, known: set[str]
    ) -> list[str]:
        """Tell capture which sessions began blank. Returns what the user should hear of that."""
        record, notes = None, list[str]()
        if start.lateness and restored.reports:
            (report,) = restored.reports
            folder = unescape(report.layout.project)
            mount = access.container.mount_of(folder)
            # Transcripts in a shared mount may be another container's.
            found = (folder and not (mount and mount.shared) and access.filesystem.scan(folder)) or {}
            present = [name for name, stat in found.items() if S_ISREG(stat.mode)]
            record, notes = late.judge(
                access.container, start.lateness, report, known=known, present=present, now=time.time()
            )
        self._record(access.container, record)
        return notes

    def _note_unrestored(self, container: Container, request: Request, known: set[str]) -> None:
        if record := late.unrestored(self._ledgers(container), container, request, known):
            self._record(container, record)
            self._report(f"{container.name}: {late_start.UNRESTORED}")

    def _record(self, container: Container, record: LateStart | None) -> None:
        try:
            late_start.note(self._ledgers(container), container.id, record)
        except OSError as error:
            self._report(f"{container.name}: a restart of the daemon would forget its late start: {error}")

    def _report(self, text: str) -> None:
        log().warning("restore at start", notice=text)
        self._notices.append(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {text}")


def _await(future: Future[T], access: Access, check: Callable[[], None] = lambda: None) -> T:
    """Capture waits meanwhile, so this gives way to a container that ends."""
    future.add_done_callback(lambda _: access.wake())
    while not future.done():
        check()
        if access.wait(0.05).ended:
            raise AbandonedError(_ENDED)
    return future.result()
