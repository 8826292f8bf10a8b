"""An access to files on this host, with inotify for changes and a file descriptor that tells of the end."""

import os
import threading
import time
from contextlib import ExitStack
from typing import TYPE_CHECKING

from agentstated.fs.local import LocalFilesystem
from agentstated.runtimes.access import Access, Activity
from agentstated.runtimes.procfs.exit_delay import readable

if TYPE_CHECKING:
    from agentstated.fs.inotify import Watches

POLL_EVERY = 1.0


class WatchedAccess(Access):
    way = "direct"
    filesystem: LocalFilesystem

    def __init__(self, end: int, resources: ExitStack) -> None:
        """`end` is readable once the container has ended. Takes over `resources`, unless it raises."""
        self._end = end
        self._lock = threading.Lock()
        self._watches: Watches | None = None
        self._woken = self._new_processes = self._closed = False
        self._polled = time.monotonic()
        self._wakeup = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        resources.callback(os.close, self._wakeup)
        self._resources = resources.pop_all()

    def watch(self, folder: str) -> None:
        if self._watches is None:
            from agentstated.fs.inotify import Watches

            self._watches = Watches(self.filesystem.handles, self._signal_wakeup)
            self._resources.callback(self._watches.close)
        self._watches.add(folder)

    def wait(self, timeout: float | None) -> Activity:
        # Cached handles would keep deleted folders alive, and their watches silent.
        self.filesystem.forget()
        deadline = None if timeout is None else time.monotonic() + timeout
        while True:
            poll_at = self._polled + POLL_EVERY if self._watches and self._watches.incomplete else None
            idle_at = self._close_idle()
            until = min(
                (moment for moment in (deadline, poll_at, idle_at) if moment is not None), default=None
            )
            ready = readable([self._end, self._wakeup], None if until is None else until - time.monotonic())
            if self._wakeup in ready:
                os.eventfd_read(self._wakeup)
            hints, now = Activity(ended=self._end in ready), time.monotonic()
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
        readable([self._end], seconds)

    def wake(self) -> None:
        with self._lock:
            self._woken = True
        self._signal_wakeup()

    def close(self) -> None:
        with self._lock:
            self._closed = True
        self._resources.close()

    def _close_idle(self) -> float | None:
        """Close what has not been used for a while. Returns the monotonic time at which to ask again."""
        return None

    def _process_started(self) -> None:
        with self._lock:
            self._new_processes = True
        self._signal_wakeup()

    def _signal_wakeup(self) -> None:
        with self._lock:
            if not self._closed:
                os.eventfd_write(self._wakeup, 1)
