"""Keeps one worker for each container. Docker's events are hints: a periodic listing is the truth."""

import ctypes
import gc
import signal
import threading
import time
from contextlib import closing, suppress

from agentstated import heap
from agentstated.agents.registry import is_agent_process
from agentstated.capture.options import CaptureOptions
from agentstated.daemon.start_restore import StartRestorer
from agentstated.daemon.worker import Worker
from agentstated.errors import Error
from agentstated.logs import log
from agentstated.runtimes.base import Runtime
from agentstated.runtimes.events import Event, EventKind, Events
from agentstated.runtimes.factory import open_runtime
from agentstated.spool.destination import Destination
from agentstated.state import ledger

_RECONNECT = 0.25
_COMPARE_EVERY = 15.0
_COLLECT_EVERY = 5.0
_FREEZE_AND_THAW = (signal.SIGSTOP, signal.SIGCONT)


class Supervisor:
    def __init__(self, pipeline: Destination, engine: Runtime | None) -> None:
        """Without an engine, it waits for one."""
        self._pipeline, self._engine = pipeline, engine
        self._workers: dict[str, Worker] = {}
        self._lock = threading.Lock()
        self._stopping = threading.Event()
        self._events: Events | None = None
        self._compared = self._collected = 0.0
        self._littered, self._sent = False, 0
        self._spooling = 0, True
        self._adopted: list[Worker] | None = None
        self.arrivals: StartRestorer | None = None
        self.engine_error: str | None = None
        self.listener = threading.Thread(target=self._listen, name="docker-events", daemon=True)
        self.listener.start()

    @property
    def workers(self) -> list[Worker]:
        with self._lock:
            return list(self._workers.values())

    @property
    def ready(self) -> bool:
        """Events are coming in, and the containers that were running at first are being followed."""
        if self._adopted:
            self._adopted = [worker for worker in self._adopted if not worker.caught_up.is_set()]
        return self._adopted == []

    def worker(self, container: str) -> Worker | None:
        return self._workers.get(container)

    def settle(self, workspace: str | None, but: str, deadline: float) -> None:
        """Wait until the spool has all that this host's other containers of a workspace have written."""
        # One that is being restored has written nothing yet, and may itself be waiting here.
        arriving = self.arrivals.preparing if self.arrivals else ()
        for worker in self.workers:
            container = worker.container
            if worker.id != but and container and workspace in (None, container.workspace.name):
                worker.flush(CaptureOptions(), deadline, unless_among=arriving)

    def tend(self) -> None:
        """Call this every second or so."""
        self._collect_garbage()
        with self._lock:
            self._workers = {i: w for i, w in self._workers.items() if w.running or not w.destroyed}
        troubled = any(worker.problem and not worker.running for worker in self.workers)
        due = time.monotonic() - self._compared >= (2 if troubled else _COMPARE_EVERY)
        # No event tells that a container which has ended needs another look, after a loss or an outage.
        spooling = self._pipeline.spool.losses.total(), self._pipeline.uploader.error is None
        if (due or spooling != self._spooling) and self._events and self._compared:
            self._compared, self._spooling = time.monotonic(), spooling
            self._pipeline.background(self._compare)

    def _collect_garbage(self) -> None:
        """A finished capture is a cycle of old objects, which Python by itself may not look at for months."""
        for worker in self.workers:
            if worker.littered and not worker.running:
                worker.littered, self._littered = False, True
        sent = self._pipeline.uploader.objects_sent
        if (self._littered or sent != self._sent) and time.monotonic() - self._collected >= _COLLECT_EVERY:
            if self._littered:
                gc.collect()
            heap.trim()
            self._littered, self._sent, self._collected = False, sent, time.monotonic()
            # glibc keeps what each thread has freed. Other C libraries have neither the habit nor the call.
            with suppress(AttributeError):
                ctypes.CDLL(None).malloc_trim(0)

    def stop(self, deadline: float) -> None:
        self._stopping.set()
        if events := self._events:
            events.close()
        workers = self.workers
        for worker in workers:
            worker.stop(deadline)
        while any(worker.running for worker in workers) and time.monotonic() < deadline + 0.5:
            time.sleep(0.005)
        if self.arrivals:
            self.arrivals.close()

    def _listen(self) -> None:
        while not self._stopping.is_set():
            try:
                engine = self._engine = self._engine or open_runtime(self._pipeline.host, is_agent_process)
                self.arrivals = self.arrivals or StartRestorer(self._pipeline, engine, self.settle)
                with closing(engine.events(self._pipeline.settings.only_label)) as events:
                    self._events = events
                    running = self._compare()
                    self._adopted = running if self._adopted is None else self._adopted
                    if self.engine_error:
                        log().info("connected to Docker")
                    self.engine_error = None
                    for event in events:
                        self._dispatch(event)
            except Exception as error:
                if self.engine_error != str(error):
                    log().warning(
                        "waiting for Docker", cause=str(error), exc_info=not isinstance(error, Error)
                    )
                self.engine_error, self._events = str(error), None
                self._stopping.wait(_RECONNECT)

    def _dispatch(self, event: Event) -> None:
        assert self.arrivals
        self.arrivals.notice(event)
        if event.kind in (EventKind.CREATING, EventKind.DISMISSED):
            return
        worker = self._worker(event.id)
        if event.signal not in _FREEZE_AND_THAW:
            worker.notify(event.kind)
        if event.kind in (EventKind.CREATED, EventKind.STARTED, EventKind.REMOVED) or (
            event.kind is EventKind.EXITED and not worker.follower
        ):
            worker.poke()

    def _worker(self, container: str) -> Worker:
        assert self._engine and self.arrivals
        with self._lock:
            if container not in self._workers:
                self._workers[container] = Worker(
                    self._pipeline, self._engine, container, self.arrivals.prepare
                )
            return self._workers[container]

    def _compare(self) -> list[Worker]:
        """Catch up with whatever happened without an event. Returns the workers of running containers."""
        assert self._engine
        self._compared = time.monotonic()
        before = {worker.id for worker in self.workers}
        states = self._engine.containers(self._pipeline.settings.only_label)
        if self.arrivals:
            self.arrivals.compare(states)
        for ledgers in ledger.every(self._pipeline.settings):
            if ledgers.container not in states:
                if ledgers.following is not None or ledgers.finished is not None:
                    before.add(ledgers.container)
                elif ledgers.stale:
                    ledgers.remove()
        for container in sorted({*states, *before}, key=lambda other: states.get(other) != "running"):
            if self._stopping.is_set():
                break
            worker, state = self._worker(container), states.get(container)
            changed = worker.container is None or worker.container.state != state
            if not worker.running and (changed or not worker.settled or state == "stopped"):
                worker.poke()
            elif worker.running and state in ("stopped", None) and changed and container in before:
                worker.notify(EventKind.EXITED)
        return [
            self._worker(container) for container, state in states.items() if state in ("running", "paused")
        ]
