"""Keeps one worker for each container. The engine's events are hints: a periodic listing is the truth."""

import gc
import signal
import threading
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass

from agentstated import heap
from agentstated.background import aside
from agentstated.capture.options import CaptureOptions
from agentstated.daemon.start_restore import StartRestorer
from agentstated.daemon.worker import Phase, Worker
from agentstated.errors import Error
from agentstated.logs import log
from agentstated.runtimes.base import Reach, Runtime
from agentstated.runtimes.events import Event, EventKind, Events
from agentstated.spool.destination import Destination, Destinations
from agentstated.state import ledger
from agentstated.state.endings import Endings

_RECONNECT = 0.25
_LIST_EVERY, _RETRY_EVERY = 15.0, 2.0
_COLLECT_EVERY = 5.0
_FREEZE_AND_THAW = (signal.SIGSTOP, signal.SIGCONT)


@dataclass(frozen=True)
class _Engine:
    runtime: Runtime
    restorer: StartRestorer


class Supervisor:
    def __init__(self, destinations: Destinations, open_runtime: Callable[[], Runtime]) -> None:
        """It calls `open_runtime` until that succeeds."""
        self._destinations, self._open_runtime = destinations, open_runtime
        self._workers: dict[str, Worker] = {}
        self._lock = threading.Lock()
        self._stopping = threading.Event()
        # None until the engine has first answered, and while no events come in.
        self._engine: _Engine | None = None
        self._events: Events | None = None
        # The workers of the containers that ran at the first listing, until each has caught up.
        self._adopting: list[Worker] | None = None
        self._events_error: str | None = None
        self._listing_error: str | None = None
        self._listed_at = self._collected_at = 0.0
        self._has_garbage, self._sent = False, 0
        self._spooling = [(0, True) for _ in destinations]
        self.listener = threading.Thread(target=self._listen, name="events", daemon=True)
        self.listener.start()

    @property
    def workers(self) -> list[Worker]:
        with self._lock:
            return list(self._workers.values())

    @property
    def ready(self) -> bool:
        """Events have come in, and the containers that were running at first are being captured."""
        if self._adopting:
            self._adopting = [worker for worker in self._adopting if not worker.state.phase.is_caught_up]
        return self._adopting == []

    @property
    def problem(self) -> str | None:
        return self._events_error or self._listing_error

    @property
    def notices(self) -> list[str]:
        return self._engine.restorer.notices if self._engine else []

    @property
    def reach(self) -> Reach:
        return self._engine.runtime.reach() if self._engine and self._events else Reach.BEST

    def worker(self, container: str) -> Worker | None:
        return self._workers.get(container)

    def settle(self, destination: Destination, workspace: str | None, but: str, deadline: float) -> None:
        """Wait until a store's spool has all that the other containers of a workspace have written."""
        # One that is being restored has written nothing yet, and may itself be waiting here.
        restoring = self._engine.restorer.preparing if self._engine else ()
        for worker in self.workers:
            container = worker.state.container
            if worker.id == but or not container or workspace not in (None, container.workspace.name):
                continue
            store = self._destinations.settings.for_workspace(container.workspace.name).store
            if self._destinations.of_store(store) is destination:
                worker.flush(CaptureOptions(), deadline, unless_among=restoring)

    def tend(self) -> None:
        """Call this every second or so."""
        self._collect_garbage()
        with self._lock:
            self._workers = {i: w for i, w in self._workers.items() if w.state.phase is not Phase.GONE}
        states = [worker.state for worker in self.workers]
        failed = self._listing_error or any(state.problem and state.phase is Phase.IDLE for state in states)
        due = time.monotonic() - self._listed_at >= (_RETRY_EVERY if failed else _LIST_EVERY)
        # No event tells that a container which has ended needs another look, after a loss or an outage.
        spooling = [(each.spool.losses.total(), each.uploader.error is None) for each in self._destinations]
        if (due or spooling != self._spooling) and self._events and (engine := self._engine):
            self._listed_at, self._spooling = time.monotonic(), spooling
            aside(lambda: self._compare_again(engine))

    def stop(self, deadline: float) -> None:
        self._stopping.set()
        if events := self._events:
            events.close()
        workers = self.workers
        for worker in workers:
            worker.stop(deadline)
        for worker in workers:
            worker.join(deadline + 0.5)
        if self._engine:
            self._engine.restorer.close()

    def _collect_garbage(self) -> None:
        """A finished capture leaves reference cycles in the oldest generation, which is rarely collected."""
        sent, now = sum(each.uploader.objects_sent for each in self._destinations), time.monotonic()
        if (self._has_garbage or sent != self._sent) and now - self._collected_at >= _COLLECT_EVERY:
            if self._has_garbage:
                self._has_garbage = False
                gc.collect()
            heap.trim()
            self._sent, self._collected_at = sent, now

    def _note_garbage(self) -> None:
        self._has_garbage = True

    def _listen(self) -> None:
        while not self._stopping.is_set():
            try:
                if self._engine is None:
                    runtime = self._open_runtime()
                    self._engine = _Engine(runtime, StartRestorer(self._destinations, runtime, self.settle))
                self._follow_events(self._engine)
            except Exception as error:
                if self._events_error != str(error):
                    log().warning(
                        "waiting for the engine", cause=str(error), exc_info=not isinstance(error, Error)
                    )
                self._events_error, self._events = str(error), None
                self._stopping.wait(_RECONNECT)

    def _follow_events(self, engine: _Engine) -> None:
        with closing(engine.runtime.events(self._destinations.settings.only_label)) as events:
            self._listed_at, self._events = time.monotonic(), events
            live = self._compare(engine)
            if self._adopting is None:
                self._adopting = live
            if self._events_error:
                log().info("connected", engine=engine.runtime.name)
            self._events_error = self._listing_error = None
            if not self._stopping.is_set():
                for event in events:
                    self._dispatch(engine, event)

    def _dispatch(self, engine: _Engine, event: Event) -> None:
        engine.restorer.notice(event)
        if (
            event.kind not in (EventKind.CREATING, EventKind.DISMISSED)
            and event.signal not in _FREEZE_AND_THAW
        ):
            self._worker(engine, event.id).notify(event.kind, event.name)

    def _worker(self, engine: _Engine, container: str) -> Worker:
        with self._lock:
            if container not in self._workers:
                self._workers[container] = Worker(
                    self._destinations, engine.runtime, container, engine.restorer.prepare, self._note_garbage
                )
            return self._workers[container]

    def _compare_again(self, engine: _Engine) -> None:
        try:
            self._compare(engine)
            self._listing_error = None
        except Exception as error:
            problem = f"cannot list the containers, so a missed start would go unnoticed: {error}"
            if problem != self._listing_error:
                log().warning(
                    "cannot list containers", cause=str(error), exc_info=not isinstance(error, Error)
                )
            self._listing_error = problem

    def _compare(self, engine: _Engine) -> list[Worker]:
        """Catch up with whatever happened without an event. Returns the workers of live containers."""
        known = {worker.id for worker in self.workers}
        states = engine.runtime.containers(self._destinations.settings.only_label)
        engine.restorer.compare(states)
        known |= Endings(self._destinations.settings.state_dir).open_containers() - states.keys()
        for ledgers in (found for each in self._destinations for found in ledger.every(each.settings)):
            if ledgers.container not in states:
                if ledgers.following is not None or ledgers.finished is not None:
                    known.add(ledgers.container)
                elif ledgers.stale:
                    ledgers.remove()
        for container in sorted({*states, *known}, key=lambda other: states.get(other) != "running"):
            if self._stopping.is_set():
                break
            worker, listed = self._worker(engine, container), states.get(container)
            phase, seen = worker.state.phase, worker.state.container
            changed = seen is None or seen.state != listed
            if not phase.has_thread:
                # A stopped container may have run again since it was last read.
                if changed or phase is not Phase.SETTLED or listed == "stopped":
                    worker.look()
            elif (
                changed
                and listed in ("stopped", None)
                and container in known
                and (access := worker.state.access)
            ):
                access.notify(EventKind.EXITED)
        return [
            self._worker(engine, other) for other, state in states.items() if state in ("running", "paused")
        ]
