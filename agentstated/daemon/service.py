"""The daemon's life: start, signals, health and shutdown."""

import contextlib
import gc
import os
import resource
import signal
import sys
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from queue import Empty, SimpleQueue

from msgspec.structs import replace

from agentstated import logs
from agentstated.agents.registry import is_agent_process
from agentstated.archive.codec import Codec
from agentstated.background import aside
from agentstated.daemon import control, health, systemd
from agentstated.daemon.maintenance import Maintenance, first_answer, probe
from agentstated.daemon.status import Status, StatusRequest
from agentstated.daemon.supervisor import Supervisor
from agentstated.errors import Error, Exit, RefusedError, StoreError, TenantError, UsageError
from agentstated.jobs.requests import Answer, Flush, Settle, Sync
from agentstated.logs import log
from agentstated.runtimes.base import Reach
from agentstated.runtimes.factory import open_daemon_runtime
from agentstated.settings import Settings
from agentstated.spool.destination import Destination, Destinations
from agentstated.state import directory
from agentstated.stores.factory import open_store

SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
_TICK = 1.0
# The engine may be waiting for our readiness before it starts, so we cannot wait long for its answer.
_ENGINE_GRACE = 1.0
_ADOPT_EVERY = 10.0

_Request = StatusRequest | Sync | Settle | Flush


class Restart(Exception):
    """The program must start afresh, under the same pid."""


class Service:
    def __init__(self, settings: Settings, reload: Callable[[], Settings], *, wait_for_engine: bool) -> None:
        self._settings, self._reload, self._wait_for_engine = settings, reload, wait_for_engine
        self._signals: SimpleQueue[int] = SimpleQueue()
        self._lock: int | None = None
        self._restarting = False
        self._refused: str | None = None
        self._state_dir_error: str | None = None
        self._adopted_at = time.monotonic()
        self._started = threading.Event()

    def run(self) -> int:
        for number in SIGNALS:
            signal.signal(number, lambda received, _: self._signals.put(received))
        # They are blocked across a restart's exec, so that none kills us before the handlers are set.
        signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)
        # An append takes dozens of system calls, and after each a busy thread may keep the GIL this long.
        sys.setswitchinterval(0.0005)
        # Each container takes a few dozen file descriptors.
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        logs.configure(self._settings.log_level)
        self._take_state_dir()
        # Later collections then skip the modules' objects, and keep the event thread waiting far less.
        gc.freeze()
        with Destinations(self._settings) as self._destinations:
            self._maintenance = {each: Maintenance(each) for each in self._destinations}
            connect = partial(open_daemon_runtime, self._settings, self._destinations.host, is_agent_process)
            runtime = None if self._wait_for_engine else connect()
            # Among tenants, a store that refuses is a problem in `status`, and holds up no other.
            for maintenance in () if self._settings.tenants else self._maintenance.values():
                maintenance.check_store()
            self._serve_metrics(self._settings)
            self._supervisor = Supervisor(self._destinations, lambda: runtime or connect())
            self._server = self._listen()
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
        began = time.monotonic()
        while True:
            waited = self._wait_for_engine and time.monotonic() - began >= _ENGINE_GRACE
            if not announced and (self._supervisor.ready or waited):
                announced = True
                log().info(
                    "ready",
                    store=next(iter(self._destinations)).store.url,
                    state_dir=self._settings.state_dir,
                )
                systemd.notify("READY=1")
            with contextlib.suppress(Empty):
                if self._signals.get(timeout=_TICK if announced else 0.02) != signal.SIGHUP:
                    return
                self._apply_new_settings()
            if self._must_exit_for_engine():
                return
            self._supervisor.tend()
            for maintenance in self._maintenance.values():
                maintenance.tend()
            self._tend_state_dir()
            if announced and not self._stuck():
                systemd.notify("WATCHDOG=1")

    def _tend_state_dir(self) -> None:
        """Set it up again if it was emptied, and take over what other processes have left in the spool."""
        try:
            if not self._server.reachable:
                log().warning("the state directory has been emptied: setting it up again")
                self._take_state_dir()
                self._server.close()
                self._server = self._listen()
            if time.monotonic() - self._adopted_at >= _ADOPT_EVERY:
                self._adopted_at = time.monotonic()
                for destination in self._destinations:
                    destination.spool.adopt()
                self._state_dir_error = None
        except OSError as error:
            problem = f"cannot use the state directory {self._settings.state_dir}: {error.strerror}"
            if problem != self._state_dir_error:
                log().error("cannot use the state directory", cause=str(error))
            self._state_dir_error = problem

    def _apply_new_settings(self) -> None:
        systemd.reloading()
        new = None
        try:
            new = self._reload()
            keys = [Codec.from_settings(each.encryption).recipients for each in new.every_store()]
            self._try_out(new)
        except Error as error:
            log().error("keeping the old settings", cause=str(error))
            self._refused = f"the last reload kept the old settings: {error}"
            claimed = [pattern for tenant in (new.tenants if new else ()) for pattern in tenant.workspaces]
            claimed += error.workspaces if isinstance(error, TenantError) else ()
            in_force = {pattern for tenant in self._settings.tenants for pattern in tenant.workspaces}
            self._destinations.refused = tuple({*self._destinations.refused, *claimed} - in_force)
        else:
            self._refused = None
            rekeyed = keys != [each.codec.recipients for each in self._destinations]
            if rekeyed or _needing_restart(new) != _needing_restart(self._settings):
                log().info("restarting for the new settings")
                self._restarting = True
                raise Restart
            self._settings = new
            self._destinations.update(new)
            logs.configure(new.log_level)
            log.cache_clear()
            log().info("reloaded the settings")
        systemd.notify("READY=1")

    def _try_out(self, new: Settings) -> None:
        """Raise what would end a process with these settings, while the old ones still work."""
        old = self._settings
        if not new.tenants and (new.store, new.s3) != (old.store, old.s3):
            first_answer(probe(open_store(new)))
        if new.metrics.port != old.metrics.port:
            self._serve_metrics(new)()

    def _stuck(self) -> list[str]:
        deaf = [] if self._supervisor.listener.is_alive() else ["nothing reads the engine's events"]
        return deaf + health.stuck(self._destinations, self._supervisor.workers)

    def _must_exit_for_engine(self) -> bool:
        """A rootless engine's files can be read directly only from its user namespace."""
        reach = self._supervisor.reach
        if reach is Reach.AFTER_EXEC:
            log().info("restarting to join the engine's user namespace")
            self._restarting = True
            raise Restart
        if reach is Reach.FROM_A_NEW_PROCESS and systemd.is_supervising():
            log().info("exiting, for systemd to start a process that joins the engine's new user namespace")
            self._restarting = True
        return self._restarting

    def _shut_down(self) -> bool:
        if not self._restarting:
            systemd.notify("STOPPING=1")
        deadline = time.monotonic() + self._settings.shutdown_deadline
        self._supervisor.stop(deadline - self._settings.shutdown_deadline / 4)
        # No container is watched while we flush, so a restart leaves the backlog to the next process.
        until = 0 if self._restarting else deadline
        try:
            flushes = [aside(partial(_flush, each, until)) for each in self._destinations]
            stored = [flush.result() for flush in flushes]
        finally:
            self._server.close()
        if all(stored):
            log().info("stopped, with everything stored")
        return all(stored)

    def report(self) -> Status:
        self._started.wait()
        supervisor, destinations = self._supervisor, self._destinations
        waiting = {each.store.url: each.spool.waiting() for each in destinations}
        containers, of_containers = health.of_containers(supervisor.workers, waiting)
        stores, problems, notices = [], [supervisor.problem], [*supervisor.notices, self._refused]
        for destination, maintenance in self._maintenance.items():
            url, spool = destination.store.url, destination.spool
            stores.append(health.of_store(destinations, destination, waiting[url], maintenance.store_error))
            whose = f"{url}: " if self._settings.tenants else ""
            problems += (text if url in text else whose + text for text in stores[-1].problems)
            notices.append(maintenance.prune_error and whose + maintenance.prune_error)
            if damaged := spool.damaged():
                notices.append(
                    f"{damaged} spooled objects were damaged, and are set aside in {spool.root / 'damaged'}"
                )
        if refused := destinations.refused:
            problems.append(
                f"until the settings are corrected, nothing new is captured of {', '.join(refused)}"
            )
        problems += [self._state_dir_error, *of_containers, *self._stuck()]
        if supervisor.reach is Reach.FROM_A_NEW_PROCESS:
            notices.append(
                "the rootless engine has restarted: restart the daemon to give it direct access again"
            )
        return Status(
            ready=supervisor.ready,
            healthy=not any(problems),
            problems=list(dict.fromkeys(filter(None, problems))),
            notices=list(filter(None, notices)),
            pid=os.getpid(),
            store=stores[0].store,
            spool=health.total([each.spool for each in stores]),
            containers=containers,
            stores=stores,
        )

    def _listen(self) -> control.Server[_Request]:
        return control.Server(self._settings.state_dir, _Request, self._handle)

    def _handle(self, request: _Request) -> Status | Answer:
        if isinstance(request, StatusRequest):
            return self.report()
        if not (destination := self._destinations.of_store(request.store)):
            return Answer()
        deadline = time.monotonic() + request.seconds
        match request:
            case Sync():
                if request.recipients and request.recipients != destination.codec.recipients:
                    raise UsageError("the daemon that captures this container has other encryption settings")
                if worker := self._supervisor.worker(request.container):
                    return Answer(worker.flush(request.options, deadline))
            case Settle():
                self._supervisor.settle(destination, request.workspace, "", deadline)
            case Flush():
                destination.uploader.flush(deadline, request.patience, sessions=request.sessions)
        return Answer()


def _needing_restart(settings: Settings) -> object:
    """The part of the settings that a running daemon cannot take on."""
    soft = dict.fromkeys(("capture", "restore", "retention", "log_level", "shutdown_deadline"))
    routes = [(tenant.workspaces, tenant.own.store) for tenant in settings.tenants]
    return routes, settings.capture.mask_env, [replace(each, **soft) for each in settings.every_store()]


def _flush(destination: Destination, deadline: float) -> bool:
    try:
        destination.uploader.flush(deadline, patience=3)
    except StoreError as error:
        log().warning(
            "stopping with a backlog; the next start sends it",
            store=destination.store.url,
            size=destination.spool.size,
            cause=str(error),
        )
        return False
    return True
