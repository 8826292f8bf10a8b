"""Access through the Docker API alone. It has no file events, so it polls."""

import threading
import time

from docker.errors import NotFound

from agentstated.errors import EngineError
from agentstated.runtimes.access import Access, Activity
from agentstated.runtimes.base import IsAgent
from agentstated.runtimes.container import Container
from agentstated.runtimes.docker.client import Api
from agentstated.runtimes.docker.exec_fs import ExecFilesystem
from agentstated.runtimes.docker.host_mounts import HostMountsFilesystem, can_read_mounts
from agentstated.runtimes.docker.image_fs import ImageFilesystem
from agentstated.runtimes.docker.inspect import nanoseconds, state_of
from agentstated.runtimes.events import EventKind

POLL_EVERY = 1.0
# With no agent state, its processes are polled, and its files ever more rarely.
IDLE_POLL_EVERY, IDLE_LOOK_EVERY = 1.25, 8.0
# After a signal, for as long as `docker stop` usually waits.
ENDING_POLL_EVERY, ENDING_FOR = 0.1, 10.0


class ExecAccess(Access):
    way = "exec"
    has_file_events = cheap_listing = sees_tmpfs_after_exit = False
    quiet_period = 2.5
    filesystem: ExecFilesystem

    def __init__(
        self,
        api: Api,
        container: Container,
        reason: str,
        is_agent: IsAgent | None,
        *,
        host_mounts: bool = False,
    ) -> None:
        """`host_mounts` allows reading the mounts of a container that is not running from the host."""
        self.container, self.reason = container, reason
        on_host = host_mounts and bool(container.mounts) and can_read_mounts(api)
        self.filesystem = (HostMountsFilesystem if on_host else ExecFilesystem)(api, container)
        self._api, self._is_agent = api, is_agent
        self._image = ImageFilesystem(api, container)
        self._changed = threading.Condition()
        self._was_live = container.is_live
        self._has_tmpfs = any(mount.type == "tmpfs" and mount.writable for mount in container.mounts)
        self._ended = not self._was_live
        self._has_state = self._woken = self._urgent = False
        self._ending_until = self._idle_pause = 0.0
        self._polled = self._looked = time.monotonic()
        self.exposure = None
        if self._was_live and container.auto_remove:
            self.exposure = (
                "it has --rm and is read through the Docker API, so its last second of writes may be lost; "
                "use `agentstated run`, give the daemon direct access, or drop --rm"
            )
        elif self._was_live and self._has_tmpfs:
            self.exposure = (
                "it is read through the Docker API, so its last second of writes to a tmpfs may be lost; "
                "give the daemon direct access, or use a volume"
            )
        self._look_for_agent()

    def watch(self, folder: str) -> None:
        """Everything is polled."""

    def wait(self, timeout: float | None) -> Activity:
        self._image.close_if_idle()
        with self._changed:
            due = self._polled + self._interval() - time.monotonic()
            signalled = self._changed.wait_for(
                lambda: self._ended or self._woken or self._urgent,
                due if timeout is None else min(due, timeout),
            )
            polling = self._urgent or (not signalled and (timeout is None or due <= timeout))
            self._woken = self._urgent = False
            if polling:
                self._polled = time.monotonic()
        if polling and not self._ended:
            self._check_state()
            self._look_for_agent()
        if self._ended:
            self.filesystem.halt()
            self.filesystem.ended = True
            return Activity(everything=True, ended=True)
        if not (polling and (self._has_state or self._polled - self._looked >= self._idle_pause)):
            return Activity()
        self._looked, self._idle_pause = self._polled, min(self._idle_pause * 1.5 + 0.5, IDLE_LOOK_EVERY)
        return Activity(everything=True, processes=True, ending=self._polled < self._ending_until)

    def wake(self) -> None:
        with self._changed:
            self._woken = True
            self._changed.notify()

    def notify(self, kind: EventKind) -> None:
        if kind in (EventKind.STOPPING, EventKind.EXITED):
            self.filesystem.stand_back()
        if kind in (EventKind.PAUSED, EventKind.EXITED, EventKind.REMOVED):
            self.filesystem.halt()
        # An exit may be that of an earlier run, so the poll that it brings on decides.
        if kind not in (EventKind.CREATED, EventKind.STARTED, EventKind.PAUSED):
            with self._changed:
                self._urgent = True
                if kind is EventKind.EXEC:
                    self._idle_pause = 0
                elif kind is EventKind.STOPPING:
                    self._ending_until = time.monotonic() + ENDING_FOR
                self._ended = self._ended or kind is EventKind.REMOVED
                self._changed.notify()

    def found_state(self) -> None:
        self._has_state = True
        self.filesystem.allow_exec()

    def image(self) -> ImageFilesystem:
        return self._image

    def release(self) -> str | None:
        try:
            if not self._api.is_whole(self.container.id):
                return "the container was removed before its last files were read"
        except EngineError:
            return "Docker could not confirm that the container outlasted the last reads"
        if self._ended and self._has_tmpfs and self.container.state != "created":
            return "its tmpfs mounts vanished when it ended, with whatever was written there last"
        return None

    def close(self) -> None:
        self.filesystem.close()
        self._image.close()

    def _interval(self) -> float:
        if not self._has_state:
            return IDLE_POLL_EVERY
        ending = self._polled < self._ending_until and self.filesystem.has_shell
        return ENDING_POLL_EVERY if ending else POLL_EVERY

    def _check_state(self) -> None:
        """Events are hints, and `sync` has none."""
        with self._api.calling("describe a container") as client:
            try:
                state = client.inspect_container(self.container.id)["State"]
            except NotFound:
                state = {"Status": "dead"}
        restarted = nanoseconds(state.get("StartedAt")) != self.container.started_ns
        self._ended = self._ended or restarted or state_of(state["Status"]) == "stopped"
        self.filesystem.running = state["Status"] == "running" and not self._ended

    def _look_for_agent(self) -> None:
        """Its process stands for state that the archive calls cannot find: on a tmpfs, or somewhere odd."""
        if self._has_state or self._ended or not self._is_agent:
            return
        if any(self._is_agent(process.argv) for process in self.filesystem.processes()):
            self.found_state()
