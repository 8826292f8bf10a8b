"""Keeping the engine from removing a container until its last files are read.

After an exit, containerd's shim and then dockerd each wait up to 2 s for the end of the container's output.
Being one more writer of those streams uses that time: 4 s, or 2 s with a terminal. Both are open files, so
they end if we do.

An unfinished upload would hold the container's lock for longer, but cannot be withdrawn once it is queued.
When the removal overtakes it, it mounts a layer that is being deleted, and the container is left stuck.
"""

import os
import re
import select
import stat
import threading
import time
from contextlib import suppress
from pathlib import Path

from agentstated.fs.safe_open import fd_path
from agentstated.runtimes.container import Container

STREAM_HOLDS_FOR = 1.5
MAX_HOLD = 4.5


def readable(fds: list[int], timeout: float | None) -> list[int]:
    poller = select.poll()
    for fd in fds:
        poller.register(fd, select.POLLIN)
    return [fd for fd, _ in poller.poll(None if timeout is None else max(timeout, 0) * 1000)]


def _join_stream(link: str) -> int | None:
    with suppress(OSError):
        handle = os.open(link, os.O_PATH)
        try:
            if stat.S_ISFIFO(os.fstat(handle).st_mode):
                return os.open(fd_path(handle), os.O_WRONLY | os.O_NONBLOCK)
        finally:
            os.close(handle)
    return None


def shim_stream(container: str, pid: int) -> str | None:
    """A link to the FIFO from containerd's shim to dockerd. It is there with a terminal too, unlike the pipe.

    The shim becomes the process's parent, and opens this, once the container's mounts are in place.
    """
    with suppress(OSError):
        parent = re.findall(rb"\nPPid:\s*(\d+)", Path(f"/proc/{pid}/status").read_bytes())[0]
        folder = f"/proc/{int(parent)}/fd"
        # Docker 20.10 names it ID/init-stdout. Later ones say ID-stdout, in a folder whose name varies.
        endings = (f"/{container}/init-stdout", f"/{container}-stdout")
        for name in os.listdir(folder):
            with suppress(OSError):
                if os.readlink(link := f"{folder}/{name}").endswith(endings):
                    return link
    return None


def _own_stream(pid: int) -> int | None:
    link = f"/proc/{pid}/fd/1"
    with suppress(OSError):
        if os.readlink(link).startswith("pipe:"):
            return _join_stream(link)
    return None


def loses_files_on_removal(container: Container) -> bool:
    return not container.read_only or any(m.type == "volume" and m.writable for m in container.mounts)


class ExitDelay:
    def __init__(self, container: str, pid: int, pidfd: int) -> None:
        """`pidfd` must stay open until `drop` has returned."""
        self._pidfd = pidfd
        self._safe_until = 0.0
        self._exited = threading.Event()
        self._dropped = os.eventfd(0, os.EFD_CLOEXEC)
        shim = _join_stream(link) if (link := shim_stream(container, pid)) else None
        self._shim = shim
        self._streams = [fd for fd in (shim, _own_stream(pid)) if fd is not None]
        self.possible = bool(self._streams)
        # Its own thread, since the reader may be busy at the moment of the exit.
        self._thread = threading.Thread(target=self._keep, name=f"hold-{container[:12]}", daemon=True)
        self._thread.start()

    @property
    def active(self) -> bool:
        return self._thread.is_alive()

    def in_force(self) -> bool:
        """After the exit: whether the engine is known to be waiting for us right now."""
        self._exited.wait(0.1)
        # The clock starts late if we were stalled. But an engine that has moved on has closed its end.
        return (
            self._shim is not None and not readable([self._shim], 0) and time.monotonic() < self._safe_until
        )

    def drop(self) -> None:
        if self._dropped >= 0:
            os.eventfd_write(self._dropped, 1)
            self._thread.join()
            os.close(self._dropped)
            self._dropped = -1

    def _keep(self) -> None:
        try:
            if self._dropped in readable([self._pidfd, self._dropped], None):
                return
            if self._shim is not None:
                self._safe_until = time.monotonic() + STREAM_HOLDS_FOR
            self._exited.set()
            readable([self._dropped], MAX_HOLD)
        finally:
            self._safe_until = 0.0
            self._exited.set()
            for stream in self._streams:
                os.close(stream)
