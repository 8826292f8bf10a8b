"""Keeping the engine from removing a container until its last files are read.

Each way of doing so is a set of open files, so a hold ends when this process does. Each has a time limit.
"""

import fcntl
import os
import select
import stat
import threading
from contextlib import closing, suppress

from agentstated.fs.local import LocalFilesystem
from agentstated.fs.safe_open import fd_path
from agentstated.runtimes.container import Container, short_id
from agentstated.runtimes.procfs.process_table import conmon_options, parent_of

MAX_HOLD = 10.0
HOOK = "agentstated.json"
DEFAULT_HOOKS = "/usr/share/containers/oci/hooks.d"


def readable(fds: list[int], timeout: float | None) -> list[int]:
    poller = select.poll()
    for fd in fds:
        poller.register(fd, select.POLLIN)
    return [fd for fd, _ in poller.poll(None if timeout is None else max(timeout, 0) * 1000)]


def loses_files_on_removal(container: Container) -> bool:
    return not container.read_only or any(m.type == "volume" and m.writable for m in container.mounts)


def shim_stream(container: str, pid: int) -> str | None:
    """A link to the FIFO from containerd's shim to dockerd. It is there with a terminal too, unlike the pipe.

    The shim becomes the process's parent, and opens this, once the container's mounts are in place.
    """
    with suppress(OSError):
        folder = f"/proc/{parent_of(pid)}/fd"
        # Docker 20.10 names it ID/init-stdout. Later ones say ID-stdout, in a folder whose name varies.
        endings = (f"/{container}/init-stdout", f"/{container}-stdout")
        for name in os.listdir(folder):
            with suppress(OSError):
                if os.readlink(link := f"{folder}/{name}").endswith(endings):
                    return link
    return None


class OutputStreams:
    """After an exit, containerd's shim and then dockerd each wait for the end of the container's output.

    Being one more writer of those streams uses that time: 2 s for dockerd and, without a terminal, 2 or 10 s
    for the shim, by its version. An unfinished upload would hold the container's lock for longer, but cannot
    be withdrawn, and leaves the container stuck if the removal overtakes it.
    """

    advice = "its output stream cannot be held; use `agentstated run`, or drop --rm"

    def handles(self, container: str, pid: int) -> list[int]:
        links = [shim_stream(container, pid)]
        with suppress(OSError):
            if os.readlink(own := f"/proc/{pid}/fd/1").startswith("pipe:"):
                links.append(own)
        return [fd for link in links if link and (fd := _join_stream(link)) is not None]


def _join_stream(link: str) -> int | None:
    with suppress(OSError):
        handle = os.open(link, os.O_PATH)
        try:
            if stat.S_ISFIFO(os.fstat(handle).st_mode):
                return os.open(fd_path(handle), os.O_WRONLY | os.O_NONBLOCK)
        finally:
            os.close(handle)
    return None


class PoststopHook:
    """Podman runs its poststop hooks in the container's bundle folder, before it unmounts the root.

    Ours, deploy/podman-hook.json, is `flock` waiting for an exclusive lock on that folder. Readers share one.
    """

    advice = (
        "Podman did not have the agentstated hook when it started; "
        "run deploy/install and start it again, use `agentstated run`, or drop --rm"
    )

    def handles(self, container: str, pid: int) -> list[int]:
        try:
            bundle, folders = conmon_options(pid, "-b")[0], conmon_options(pid, "--hooks-dir")
            with closing(LocalFilesystem(os.open(f"/proc/{parent_of(pid)}/root", os.O_PATH))) as engine:
                # Podman chooses a container's hooks as it writes this file, at each start.
                config = engine.stat(f"{bundle}/config.json")
                hooks = filter(
                    None, (engine.stat(f"{folder}/{HOOK}") for folder in folders or [DEFAULT_HOOKS])
                )
                if not (config and any(hook.ctime_ns <= config.ctime_ns for hook in hooks)):
                    return []
                lock = os.open(fd_path(engine.handles.folder(bundle).fd), os.O_RDONLY)
        except (OSError, IndexError):
            return []
        try:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError:
            os.close(lock)
            return []
        return [lock]


class Hold:
    """Keeps an `ExitDelay`'s handles open until `drop`, or for `MAX_HOLD` after the exit."""

    def __init__(self, container: str, pidfd: int, handles: list[int]) -> None:
        """Takes over the handles. `pidfd` must stay open until `drop` has returned."""
        self.possible = bool(handles)
        self._pidfd, self._handles = pidfd, handles
        self._dropped = os.eventfd(0, os.EFD_CLOEXEC)
        # Its own thread, so that the limit holds even if the reader is stuck.
        self._thread = threading.Thread(target=self._keep, name=f"hold-{short_id(container)}", daemon=True)
        self._thread.start()

    @property
    def active(self) -> bool:
        return self.possible and self._thread.is_alive()

    def drop(self) -> None:
        if self._dropped >= 0:
            os.eventfd_write(self._dropped, 1)
            self._thread.join()
            os.close(self._dropped)
            self._dropped = -1

    def _keep(self) -> None:
        try:
            if self._dropped not in readable([self._pidfd, self._dropped], None):
                readable([self._dropped], MAX_HOLD)
        finally:
            for handle in self._handles:
                os.close(handle)
