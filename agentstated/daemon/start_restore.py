"""Restores state into containers as they start."""

import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress

from agentstated.archive.archive import Archive
from agentstated.daemon.frozen_start import AbandonedError, FrozenStart
from agentstated.daemon.worker import is_wanted
from agentstated.errors import Error, NotFoundError, StoreUnavailableError
from agentstated.logs import log
from agentstated.restore import on_start
from agentstated.restore.on_start import Fetched, Request
from agentstated.restore.receipts import Receipt
from agentstated.runtimes import runner_label
from agentstated.runtimes.access import Access
from agentstated.runtimes.base import Runtime
from agentstated.runtimes.container import Container
from agentstated.runtimes.events import Event, EventKind
from agentstated.runtimes.procfs import early_attach
from agentstated.runtimes.procfs.freezer import thaw_all
from agentstated.runtimes.procfs.freezer_supervisor import FreezerSupervisor
from agentstated.spool.destination import Destination
from agentstated.spool.overlay import SpooledStore
from agentstated.state.ledger import Ledgers

# How long after `create` a start is looked out for, and what was fetched for it is kept.
# A container that the lookout catches comes to `prepare` before its event, and must still be expected.
_EXPECT_FOR = early_attach.WAITS_FOR + 5
_STOP_WAIT = 2.0
_NOTICES = 20
_INTERRUPTS = (2, 15)
_ENDED = "the container ended before it was restored"


class StartRestorer:
    def __init__(
        self, pipeline: Destination, engine: Runtime, settle: Callable[[str | None, str, float], None]
    ) -> None:
        self._pipeline, self._engine, self._settle = pipeline, engine, settle
        self._guard = FreezerSupervisor(pipeline.settings.state_dir)
        self._arrivals: dict[str, FrozenStart] = {}
        self._lock = threading.Lock()
        # The containers whose threads are held up in `prepare`.
        self.preparing: set[str] = set()
        self._notices: deque[str] = deque(maxlen=_NOTICES)
        for failure in thaw_all(pipeline.settings.state_dir):
            self._report(failure)

    @property
    def notices(self) -> list[str]:
        return list(self._notices.copy())

    def notice(self, event: Event) -> None:
        """Called on the thread that reads Docker's events."""
        background = self._pipeline.background
        with self._lock:
            arrival = self._arrivals.get(event.id)
            if event.kind in (EventKind.CREATED, EventKind.STARTED) and on_start.LABEL in event.labels:
                # The container's own thread may have dealt with this very start before its event came.
                if arrival is None or arrival.died or (arrival.over and not arrival.container):
                    arrival = self._arrivals[event.id] = self._new(event.id)
                new = arrival
                if event.kind is EventKind.CREATED:
                    new.prefetch = background(lambda: self._prefetch(new))
                elif new.fetch is None and not new.over:
                    new.fetch = background(lambda: self._started(new))
                return
            if arrival and event.kind is EventKind.EXITED:
                arrival.died = True
            if event.kind is EventKind.REMOVED:
                self._arrivals.pop(event.id, None)
        if arrival is None or arrival.over:
            return
        if event.kind in (EventKind.EXITED, EventKind.REMOVED):
            background(lambda: arrival.fail(_ENDED, stop=False))
        elif event.signal in _INTERRUPTS and arrival.prompt:
            # A first process that has set no handler yet would never get the signal.
            background(lambda: arrival.fail("the container was told to end", stop=True))

    def prepare(self, access: Access) -> None:
        """Called on the container's own thread, before it is captured."""
        container = access.container
        if container.state not in ("running", "paused") or not (request := self._request(container)):
            return
        receipt = self._receipt(container)
        if receipt.stands(access.filesystem):
            if arrival := self._arrivals.get(container.id):
                arrival.release()
            return
        with self._lock:
            arrival = self._arrivals.get(container.id)
            seen = arrival and arrival.container
            if not arrival or (arrival.over and not (seen and seen.started_ns == container.started_ns)):
                arrival = self._arrivals[container.id] = self._new(container.id)
                arrival.begin(container, prompt=False)
                late = arrival
                arrival.fetch = self._pipeline.background(lambda: self._fetch(late, container, request))
            elif arrival.fetch is None and not arrival.over:
                expected = arrival
                arrival.fetch = self._pipeline.background(lambda: self._started(expected))
        self.preparing.add(container.id)
        try:
            self._restore(arrival, access, receipt)
        finally:
            self.preparing.discard(container.id)
            arrival.fetch = None

    def close(self) -> None:
        arrivals = list(self._arrivals.values())
        for arrival in arrivals:
            arrival.fail("the daemon is shutting down")
        until = time.monotonic() + _STOP_WAIT
        for stopping in filter(None, (arrival.stopping for arrival in arrivals)):
            stopping.join(until - time.monotonic())
        self._guard.close()

    def _new(self, container: str) -> FrozenStart:
        return FrozenStart(container, self._pipeline.settings, self._engine, self._guard, self._report)

    def _receipt(self, container: Container) -> Receipt:
        return Receipt(self._pipeline.ledgers, container)

    def _request(self, container: Container) -> Request | None:
        settings = self._pipeline.settings
        if runner_label.LABEL in container.labels or not is_wanted(container, settings):
            return None
        return on_start.wanted(container, settings)

    def _report(self, text: str) -> None:
        log().warning("restore at start", notice=text)
        self._notices.append(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {text}")

    def _prefetch(self, arrival: FrozenStart) -> Fetched | None:
        container = self._engine.preview(arrival.id)
        if not (container and (request := self._request(container)) and request.asked):
            return None
        arrival.expect(_EXPECT_FOR)
        if request.workspace is not None:
            self._catch_up(arrival, request)
        return on_start.fetch(self._pipeline.archive, container, request, arrival.settings, patient=False)

    def _started(self, arrival: FrozenStart) -> Fetched | None:
        """Freeze it if it asks for a restore, and fetch that."""
        try:
            container = self._engine.inspect(arrival.id)
        except NotFoundError:
            arrival.release()
            return None
        request = self._request(container)
        if request is None or self._receipt(container).stands():
            arrival.release()
            return None
        running = container.state != "stopped"
        arrival.begin(container, prompt=request.asked and running)
        if running:
            return self._fetch(arrival, container, request)
        arrival.fail(_ENDED)
        return None

    def _catch_up(self, arrival: FrozenStart, request: Request) -> list[str]:
        """Wait until the spool has what earlier containers wrote. Returns a note if it may not."""
        until = time.monotonic() + arrival.settings.restore.deadline / 2
        settled = self._pipeline.background(lambda: self._settle(request.workspace, arrival.id, until))
        if settled.exception() or time.monotonic() >= until:
            return ["an earlier container is still being captured, so its last changes may be missing"]
        return []

    def _fetch(self, arrival: FrozenStart, container: Container, request: Request) -> Fetched:
        pipeline, settings = self._pipeline, arrival.settings
        notes = self._catch_up(arrival, request)
        try:
            fetched = on_start.fetch(pipeline.archive, container, request, settings, earlier=arrival.prefetch)
            return fetched.noting(*notes)
        except StoreUnavailableError as error:
            spool = Archive(SpooledStore(pipeline.store, settings.state_dir, offline=True), pipeline.codec)
            with suppress(Error):
                if (fetched := on_start.fetch(spool, container, request, settings)).heads and request.asked:
                    return fetched.noting(*notes, f"restored from this host's spool alone: {error}")
            raise

    def _restore(self, arrival: FrozenStart, access: Access, receipt: Receipt) -> None:
        container, fs, began = access.container, access.filesystem, time.monotonic()
        fetched = None
        try:
            if (fetched := self._await(arrival, arrival.fetch, access)) is None:
                return
            notes = on_start.apply(
                arrival.settings,
                fetched,
                container,
                fs,
                additive=not arrival.prompt,
                progress=lambda *_: arrival.check(),
            )
            arrival.check()
        except Exception as error:
            if not isinstance(error, Error):
                log().error("cannot restore", container=container.name, exc_info=True)
            for session, _ in fetched.heads if fetched else ():
                # Capture would take the files that never arrived for ones that the agent deleted.
                Ledgers(self._pipeline.ledgers, container.id).drop(session.id)
            ended = access.wait(0).ended
            arrival.fail(_ENDED if ended else str(error) or repr(error), stop=False if ended else None)
            with suppress(Error):
                if arrival.stopping or ended:
                    on_start.unmark(container, fs)
                else:
                    on_start.mark(container, fs, error=arrival.failure or str(error))
            return
        if fetched.request.asked and fetched.heads and not arrival.prompt:
            notes.append("its start was missed, so the restore came late and only added files")
        receipt.keep(fs)
        arrival.release(*notes)
        sessions = [session.id for session, _ in fetched.heads]
        seconds = round(time.monotonic() - began, 3)
        log().info("restored", container=container.name, sessions=sessions, seconds=seconds)

    def _await(
        self, arrival: FrozenStart, fetch: Future[Fetched | None] | None, access: Access
    ) -> Fetched | None:
        """Capture waits meanwhile, so this gives way to a container that ends."""
        until = time.monotonic() + arrival.settings.restore.deadline
        if fetch:
            fetch.add_done_callback(lambda _: access.wake())
        while fetch and not fetch.done():
            arrival.check()
            if not arrival.prompt and time.monotonic() > until:
                raise AbandonedError("it took longer than restore.deadline")
            if access.wait(0.05).ended:
                raise AbandonedError(_ENDED)
        if fetched := fetch and fetch.result():
            arrival.check()
        return fetched or None
