"""Direct access to a running container: its root, mounts and first process, all held by handle."""

import os
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import TYPE_CHECKING

from agentstated.background import aside
from agentstated.errors import EngineError
from agentstated.fs.base import Process
from agentstated.fs.local import LocalFilesystem
from agentstated.runtimes.access import Access, Activity
from agentstated.runtimes.container import Container
from agentstated.runtimes.docker.client import Api, RemovedError
from agentstated.runtimes.procfs.exit_delay import loses_files_on_removal, readable
from agentstated.runtimes.procfs.pinned_process import PinnedProcess
from agentstated.runtimes.procfs.process_table import ProcessTable

if TYPE_CHECKING:
    from agentstated.fs.inotify import Watches

POLL_EVERY = 1.0
ANSWER_WITHIN = 0.05


class ContainerFilesystem(LocalFilesystem):
    def __init__(
        self, container: Container, census: ProcessTable, grip: PinnedProcess, lost: Callable[[], bool]
    ) -> None:
        super().__init__(os.dup(grip.root), container, grip.owners)
        self._namespace = grip.pid_namespace
        self._mount_of = container.mount_of
        self._removable = loses_files_on_removal(container)
        self._name = container.name
        self._census = census
        self._group = grip.group
        self._lost = lost

    def processes(self) -> list[Process]:
        return self._census.processes(self._group, self._owners)

    def pid_namespace(self) -> int | None:
        return self._namespace

    def _confirm(self, path: str) -> None:
        if self._removable and self._lost():
            mount = self._mount_of(path)
            if mount is None or mount.type == "volume":
                raise RemovedError(f"container {self._name} was removed while its files were being read")


class DirectAccess(Access):
    way = "direct"
    reason = "its files can be reached through /proc"
    filesystem: ContainerFilesystem

    def __init__(self, api: Api, census: ProcessTable, container: Container, grip: PinnedProcess) -> None:
        """Takes over the grip."""
        self.container = container
        self._grip, self._hold, self._pidfd = grip, grip.hold, grip.pidfd
        self._api = api
        self._census = census
        self._lock = threading.Lock()
        self._watches: Watches | None = None
        self._woken = self._new_processes = self._listening = self._removed = self._closed = False
        self._polled = time.monotonic()
        self._deleted: list[str] = []
        with ExitStack() as stack:
            stack.callback(grip.close)
            self.filesystem = ContainerFilesystem(container, census, grip, self._lost)
            stack.callback(self.filesystem.close)
            self._bell = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
            stack.callback(os.close, self._bell)
            self._resources = stack.pop_all()
        self.exposure = None
        if container.auto_remove and not self._hold.possible and loses_files_on_removal(container):
            self.exposure = (
                "it has --rm and its output stream cannot be held, so it may be removed before its last "
                "writes are read; use `agentstated run`, or drop --rm"
            )

    def watch(self, folder: str) -> None:
        if self._watches is None:
            from agentstated.fs.inotify import Watches

            self._watches = Watches(self.filesystem.handles, self._ring)
            self._resources.callback(self._watches.close)
        self._watches.add(folder)

    def wait(self, timeout: float | None) -> Activity:
        # Cached handles would keep deleted folders alive, and their watches silent.
        self.filesystem.forget()
        if not self._listening:
            self._listening = True
            self._census.listen(self._grip.group, self._process_started)
            self._resources.callback(self._census.leave, self._process_started)
        deadline = None if timeout is None else time.monotonic() + timeout
        while True:
            poll_at = self._polled + POLL_EVERY if self._watches and self._watches.incomplete else None
            until = min((moment for moment in (deadline, poll_at) if moment is not None), default=None)
            ready = readable([self._pidfd, self._bell], None if until is None else until - time.monotonic())
            if self._bell in ready:
                os.eventfd_read(self._bell)
            hints, now = Activity(ended=self._pidfd in ready), time.monotonic()
            if self._watches:
                hints.paths, hints.everything = self._watches.take()
            with self._lock:
                hints.processes, woken = self._new_processes, self._woken
                self._new_processes = self._woken = False
            # At the end, the last events may still be on their way.
            if hints.ended or (poll_at is not None and now >= poll_at):
                hints.everything, self._polled = True, now
            if woken or hints != Activity() or (deadline is not None and now >= deadline):
                return hints

    def linger(self, seconds: float) -> None:
        readable([self._pidfd], seconds)

    def wake(self) -> None:
        with self._lock:
            self._woken = True
        self._ring()

    def notify(self, action: str) -> None:
        # A `die` may be that of an earlier run. The pidfd cannot be mistaken.
        if action == "exec_start":
            self._process_started()

    def holds_engine(self) -> bool:
        """Whether calls that need the container's lock would now wait for our `release`."""
        with self._lock:
            return not self._closed and self._hold.active and self._grip.ended

    def deleted_from_image(self) -> list[str]:
        """Between the end and `release`, Docker cannot be asked, and the last answer stands."""
        if not self.holds_engine():
            # The call needs the container's lock, which the engine may keep until our own hold ends.
            answer = aside(lambda: self._api.deleted(self.container.id))
            if self._grip.answered(answer, ANSWER_WITHIN) and (deleted := answer.result()) is not None:
                self._deleted = deleted
        return self._deleted

    def release(self) -> str | None:
        try:
            if loses_files_on_removal(self.container) and self._lost():
                return "the container was removed before its last files were read"
        except EngineError:
            return "Docker could not confirm that the container outlasted the last reads"
        finally:
            self._hold.drop()
        return None

    def close(self) -> None:
        with self._lock:
            self._closed = True
        self._resources.close()

    def _is_whole(self) -> bool:
        self._removed = self._removed or not self._api.is_whole(self.container.id)
        return not self._removed

    def _lost(self) -> bool:
        return self._grip.ended and not self._hold.in_force() and not self._is_whole()

    def _process_started(self) -> None:
        with self._lock:
            self._new_processes = True
        self._ring()

    def _ring(self) -> None:
        with self._lock:
            if not self._closed:
                os.eventfd_write(self._bell, 1)
