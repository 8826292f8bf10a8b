"""Folder watches for one container, on the inotify instance that watchdog shares among all."""

import os
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from watchdog.observers.inotify_c import CallbackId, InotifyEvent, InotifyFD, Mask, WatchDescriptor
from watchdog.observers.inotify_c import InotifyConstants as In

from agentstated.fs.safe_open import NO_FOLDER, Folder, Handles, fd_path
from agentstated.fs.symlinks import join, split
from agentstated.paths import within

MAX_WATCHES = 131_072
MAX_HINTS = 10_000
GONE = In.IN_DELETE_SELF | In.IN_MOVE_SELF
ENTRIES = In.IN_CREATE | In.IN_DELETE | In.IN_MOVE
# A write through mmap shows only as a close.
CONTENT = In.IN_MODIFY | In.IN_ATTRIB | In.IN_CLOSE_WRITE
MASK = Mask(GONE | ENTRIES | CONTENT | In.IN_ONLYDIR | In.IN_EXCL_UNLINK)


@cache
def watch_share() -> int:
    """The most that one container may take of the limit that all share."""
    try:
        return min(MAX_WATCHES, int(Path("/proc/sys/fs/inotify/max_user_watches").read_text()) // 4)
    except OSError:
        return MAX_WATCHES


@dataclass(eq=False)
class _Watch:
    owner: "Watches"
    folder: str
    # The device and inode watched and, where that is only the folder's nearest ancestor, the name awaited.
    target: tuple[int, int, bytes]
    descriptor: WatchDescriptor | None = None

    def on_event(self, event: InotifyEvent) -> None:
        awaited = self.target[2]
        if event.mask & GONE:
            self.owner.lose(self, moved=event.is_move_self)
        elif not event.name or event.name == awaited:
            self.owner.hint(self.folder)
        elif not awaited:
            self.owner.hint(join(self.folder, os.fsdecode(event.name)))

    def on_watch_deleted(self, wd: WatchDescriptor) -> None:
        self.owner.lose(self, moved=False)

    def on_queue_overflow(self) -> None:
        # The lost events may include this folder's deletion, and its inode may have been reused.
        self.target = (-1, -1, self.target[2])

    def on_events_lost(self) -> None:
        self.owner.hint(None)


class Watches:
    def __init__(self, handles: Handles, wake: Callable[[], None]) -> None:
        self._handles = handles
        self._wake = wake
        self._lock = threading.RLock()
        self._watches: dict[str, _Watch] = {}
        self._paths: set[str] = set()
        self._everything = False
        self._unwatched: set[str] = set()
        self._overrun = False

    @property
    def incomplete(self) -> bool:
        """Some folder has no watch, and must be polled."""
        return self._overrun or bool(self._unwatched)

    def add(self, folder: str) -> None:
        try:
            handle, awaited = self._nearest(folder)
            watched = self._add(folder, handle, awaited)
            # It may have appeared before its ancestor's watch did.
            if awaited and self._nearest(folder)[1] != awaited:
                self.hint(folder)
        except OSError:
            watched = False
        if watched:
            self._unwatched.discard(folder)
        elif len(self._unwatched) < MAX_HINTS:
            self._unwatched.add(folder)
        else:
            self._overrun = True

    def hint(self, path: str | None) -> None:
        """Report that a path may have changed, or with None that any path may have."""
        with self._lock:
            if self._everything:
                return
            if not self._paths:
                self._wake()
            if path is None or len(self._paths) >= MAX_HINTS:
                self._everything = True
            else:
                self._paths.add(path)

    def take(self) -> tuple[set[str], bool]:
        with self._lock:
            taken = self._paths, self._everything
            self._paths, self._everything = set(), False
        return taken

    def lose(self, watch: _Watch, moved: bool) -> None:
        with self._lock:
            if self._watches.get(watch.folder) is watch:
                # The watches below a moved folder hear nothing of it, and would report the old paths.
                below = [path for path in self._watches if within(path, watch.folder)] if moved else []
                self._drop(below or [watch.folder])
                self.hint(watch.folder)

    def close(self) -> None:
        with self._lock:
            self._drop(list(self._watches))

    def _nearest(self, folder: str) -> tuple[Folder, bytes]:
        find, name = self._handles.exact, ""
        while True:
            try:
                return find(folder), os.fsencode(name)
            except OSError as error:
                if error.errno not in NO_FOLDER or folder == "/":
                    raise
            find = self._handles.folder
            folder, name = split(folder)

    def _add(self, folder: str, handle: Folder, awaited: bytes) -> bool:
        target = handle.device, handle.inode, awaited
        with self._lock:
            if old := self._watches.get(folder):
                if old.target == target:
                    return True
                self._drop([folder])
            if len(self._watches) >= watch_share():
                return False
            watch = _Watch(self, folder, target)
            path = f"{fd_path(handle.fd)}/".encode()
            watch.descriptor = InotifyFD.get_instance().add_callback(path, MASK, watch, CallbackId(id(watch)))
            self._watches[folder] = watch
            if watch.descriptor < 0:
                # watchdog's way of saying "permission denied".
                self._drop([folder])
            return watch.descriptor >= 0

    def _drop(self, folders: list[str]) -> None:
        for watch in map(self._watches.pop, folders):
            if watch.descriptor is not None:
                with suppress(OSError):
                    InotifyFD.get_instance().remove_callbacks([(watch.descriptor, CallbackId(id(watch)))])
