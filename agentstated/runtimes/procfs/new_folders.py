"""Reports each folder that an engine makes for a new container, at once."""

import errno
import os
import re
from collections.abc import Callable

from watchdog.observers.inotify_c import (
    CallbackId,
    InotifyConstants,
    InotifyEvent,
    InotifyFD,
    Mask,
    WatchDescriptor,
)


class NewFolders:
    def __init__(
        self, parent: str, on_new: Callable[[str], object], on_end: Callable[[], object] = lambda: None
    ) -> None:
        """`on_new` gets the container's id. `on_end` is called at the close, or if the parent goes."""
        self._on_new, self._on_end = on_new, on_end
        # watchdog's Observer holds events back for half a second after a rename, and Podman makes many.
        # The instance that capture shares may have a container's burst of events to get through first.
        self._inotify = InotifyFD()
        self._inotify.start()
        try:
            mask = Mask(InotifyConstants.IN_CREATE)
            if self._inotify.add_callback(os.fsencode(parent), mask, self, CallbackId(id(self))) < 0:
                raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
        except OSError:
            self.close()
            raise

    def close(self) -> None:
        self._inotify.stop()

    def on_event(self, event: InotifyEvent) -> None:
        if re.fullmatch("[0-9a-f]{64}", container := os.fsdecode(event.name)):
            self._on_new(container)

    def on_watch_deleted(self, wd: WatchDescriptor) -> None:
        self._on_end()

    def on_queue_overflow(self) -> None:
        """The engine's own events still come, and a start that is late for this is reported."""

    on_events_lost = on_queue_overflow
