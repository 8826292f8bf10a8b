"""The daemon's life: start, signals, health and shutdown."""

import contextlib
import os
import resource
import signal
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from queue import Empty, SimpleQueue

import msgspec
from msgspec.structs import replace

from agentstated import logs
from agentstated.agents.registry import is_agent_process
from agentstated.archive.codec import Codec
from agentstated.capture.options import CaptureOptions
from agentstated.daemon import control, status, systemd
from agentstated.daemon.control import Message
from agentstated.daemon.maintenance import Maintenance, first_answer, probe
from agentstated.daemon.supervisor import Supervisor
from agentstated.errors import Error, Exit, RefusedError, StoreError, UsageError
from agentstated.logs import log
from agentstated.runtimes.factory import open_runtime
from agentstated.settings import MINUTE, Settings
from agentstated.spool.destination import Destination
from agentstated.state import directory
from agentstated.stores.factory import open_store

SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
_TICK = 1.0
# Docker may be waiting for our readiness before it starts, so we cannot wait long for its answer.
_ENGINE_GRACE = 1.0
_ADOPT_EVERY = 10.0
# No step of capture, and no attempt at an upload, takes this long unless it is stuck.
_STUCK = 5 * MINUTE


class Restart(Exception):
    """The new settings need a new process."""


class Service:
    def __init__(self, settings: Settings, reload: Callable[[], Settings], *, wait_for_engine: bool) -> None:
        self._settings, self._reload, self._wait_for_engine = settings, reload, wait_for_engine
        self._signals: SimpleQueue[int] = SimpleQueue()
        self._lock: int | None = None
        self._restarting = False
        self._refused: str | None = None
        self._started = threading.Event()

    def run(self) -> int:
        for number in SIGNALS:
            signal.signal(number, lambda received, _: self._signals.put(received))
        # A restart blocks them, so that none ends the new process before this point.
        signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)
        # An append takes dozens of system calls, and after each it waits this long for a thread that is busy.
        sys.setswitchinterval(0.0005)
        # Each container takes a few dozen handles.
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        logs.configure(self._settings.log_level)
        self._take_state_dir()
        with Destination(self._settings) as self._pipeline:
            self._chores = Maintenance(self._pipeline)
            engine = None
            if not self._wait_for_engine:
                engine = open_runtime(self._pipeline.host, is_agent_process)
                engine.version()
            self._chores.check_store()
            self._serve_metrics(self._settings)
            self._fleet = Supervisor(self._pipeline, engine)
            self._server = control.Server(self._settings.state_dir, self._handle)
            self._started.set()
            try:
                self._serve()
            finally:
                stored = self._shut_down()
        return Exit.OK if stored else Exit.PARTIAL

    def _serve_metrics(self, settings: Settings) -> Callable[[], None]:
        if not settings.metrics.port:
            return lambda: None
        from agentstated.daemon import metrics

        return metrics.serve(settings.metrics, self.report)

    def _take_state_dir(self) -> None:
        folder = Path(self._settings.state_dir)
        try:
            directory.make_private(folder)
            lock = directory.lock(folder, os.O_RDONLY)
        except OSError as error:
            raise UsageError(f"cannot use the state directory {folder}: {error.strerror}") from None
        if lock is not None:
            if self._lock is not None:
                os.close(self._lock)
            self._lock = lock
        elif self._lock is None or not os.path.samestat(os.fstat(self._lock), folder.stat()):
            raise RefusedError(f"a daemon is already running on {folder}: see `agentstated status`")

    def _serve(self) -> None:
        announced = False
        began = adopted = time.monotonic()
        while True:
            waited = self._wait_for_engine and time.monotonic() - began >= _ENGINE_GRACE
            if not announced and (self._fleet.ready or waited):
                announced = True
                log().info("ready", store=self._pipeline.store.url, state_dir=self._settings.state_dir)
                systemd.notify("READY=1")
            with contextlib.suppress(Empty):
                if self._signals.get(timeout=_TICK if announced else 0.02) != signal.SIGHUP:
                    return
                self._apply_new_settings()
            self._fleet.tend()
            self._chores.tend()
            with contextlib.suppress(OSError):
                if not self._server.reachable:
                    log().warning("the state directory has been emptied: setting it up again")
                    self._take_state_dir()
                    self._server.close()
                    self._server = control.Server(self._settings.state_dir, self._handle)
                if time.monotonic() - adopted >= _ADOPT_EVERY:
                    adopted = time.monotonic()
                    self._pipeline.spool.adopt()
            if announced and not self._stuck():
                systemd.notify("WATCHDOG=1")

    def _apply_new_settings(self) -> None:
        systemd.reloading()
        try:
            new = self._reload()
            rekeyed = Codec.from_settings(new.encryption).recipients != self._pipeline.codec.recipients
            self._try_out(new)
        except Error as error:
            log().error("keeping the old settings", cause=str(error))
            self._refused = f"the last reload kept the old settings: {error}"
        else:
            old, self._refused = self._settings, None
            soft = {
                name: getattr(old, name)
                for name in ("capture", "restore", "retention", "log_level", "shutdown_deadline")
            }
            if rekeyed or replace(new, **soft) != old or new.capture.mask_env != old.capture.mask_env:
                log().info("restarting for the new settings")
                self._restarting = True
                raise Restart
            self._settings = self._pipeline.settings = new
            logs.configure(new.log_level)
            log.cache_clear()
            log().info("reloaded the settings")
        systemd.notify("READY=1")

    def _try_out(self, new: Settings) -> None:
        """Raise what would end a process with these settings, while the old ones still work."""
        old = self._settings
        if (new.store, new.s3) != (old.store, old.s3):
            first_answer(probe(self._pipeline, open_store(new)))
        if new.metrics.port != old.metrics.port:
            self._serve_metrics(new)()

    def _stuck(self) -> list[str]:
        """What a restart could mend. A store that fails is not that, as long as we keep trying it."""
        now, stuck = time.monotonic(), []
        if not self._fleet.listener.is_alive():
            stuck.append("nothing reads Docker's events")
        for worker in self._fleet.workers:
            if (follower := worker.follower) and now - (follower.working_since or now) > _STUCK:
                stuck.append(f"the capture of container {worker.id[:12]} is stuck")
        if now - self._pipeline.uploader.attempted > _STUCK:
            with self._pipeline.spool.changed:
                if any(time.time() - item.since > _STUCK for item in self._pipeline.spool.backlog):
                    stuck.append("uploads are stuck")
        return stuck

    def _shut_down(self) -> bool:
        if not self._restarting:
            systemd.notify("STOPPING=1")
        deadline = time.monotonic() + self._settings.shutdown_deadline
        self._fleet.stop(deadline - self._settings.shutdown_deadline / 4)
        try:
            # No container is watched meanwhile, so a restart leaves the backlog to the next process.
            self._pipeline.uploader.flush(0 if self._restarting else deadline, patience=3)
        except StoreError as error:
            log().warning(
                "stopping with a backlog; the next start sends it",
                size=self._pipeline.spool.backlog.size,
                cause=str(error),
            )
            return False
        finally:
            self._server.close()
        log().info("stopped, with everything stored")
        return True

    def report(self) -> status.Status:
        self._started.wait()
        fleet, chores = self._fleet, self._chores
        spool, containers, problems = status.spool_and_containers(self._pipeline, fleet.workers)
        problems = list(
            dict.fromkeys(filter(None, (fleet.engine_error, chores.store_error, *problems, *self._stuck())))
        )
        notices = [
            *(fleet.arrivals.notices if fleet.arrivals else ()),
            *filter(None, (chores.prune_error, self._refused)),
        ]
        return status.Status(
            fleet.ready,
            not problems,
            problems,
            notices,
            os.getpid(),
            self._pipeline.store.url,
            spool,
            containers,
        )

    def _handle(self, request: Message) -> Message:
        answer: object = {}
        if request["ask"] == "status":
            answer = self.report()
        elif request["store"] != self._pipeline.store.url:
            pass
        elif request["ask"] == "sync":
            if request["recipients"] and request["recipients"] != self._pipeline.codec.recipients:
                raise UsageError("the daemon that captures this container has other encryption settings")
            worker = self._fleet.worker(request["container"])
            options, deadline = (
                msgspec.convert(request["options"], CaptureOptions),
                time.monotonic() + request["seconds"],
            )
            answer = {"outcome": worker and worker.flush(options, deadline)}
        elif request["ask"] == "settle":
            self._fleet.settle(request["workspace"], "", time.monotonic() + request["seconds"])
        elif request["ask"] == "flush":
            self._pipeline.uploader.flush(
                time.monotonic() + request["seconds"], request["patience"], sessions=request["sessions"]
            )
        message: Message = msgspec.to_builtins(answer)
        return message
