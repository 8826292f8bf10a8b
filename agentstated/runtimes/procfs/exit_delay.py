"""Keeping the engine from removing a container until its last files are read.

Each way of doing so is a set of open files, which the `holder` process keeps for a limited time.
"""

import fcntl
import os
import select
import socket
import stat
import subprocess
import sys
import threading
from contextlib import closing, suppress
from subprocess import DEVNULL

from agentstated.fs.local import LocalFilesystem
from agentstated.fs.safe_open import fd_path
from agentstated.logs import log
from agentstated.runtimes.container import Container
from agentstated.runtimes.procfs import holder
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

    Being one more writer of those streams uses that time. Docker 20.10 waits 4 s, or 2 s with a terminal,
    and later versions may wait without limit.
    """

    advice = "its output stream cannot be held; use `agentstated run`, or drop --rm"

    def missing(self) -> None:
        pass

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


def _hook_folders() -> list[str]:
    """Where the installer may put the hook. Only newer Podmans say where they look."""
    config = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    return [DEFAULT_HOOKS, "/etc/agentstated/hooks.d", f"{config}/agentstated/hooks.d"]


class PoststopHook:
    """Podman runs its poststop hooks in the container's bundle folder, before it unmounts the root.

    Ours, deploy/podman-hook.json, is `flock` waiting for an exclusive lock on that folder. Readers share one.
    """

    advice = (
        "Podman did not have the agentstated hook when it started; "
        "run deploy/install-podman-hook, use `agentstated run`, or drop --rm"
    )

    def missing(self) -> str | None:
        if any(os.path.exists(f"{folder}/{HOOK}") for folder in _hook_folders()):
            return None
        return (
            "its hook is not installed, so containers with --rm are exposed: run deploy/install-podman-hook"
        )

    def handles(self, container: str, pid: int) -> list[int]:
        try:
            bundle, folders = conmon_options(pid, "-b")[0], conmon_options(pid, "--hooks-dir")
            with closing(LocalFilesystem(os.open(f"/proc/{parent_of(pid)}/root", os.O_PATH))) as engine:
                # Podman chooses a container's hooks as it writes this file, at each start.
                config = engine.stat(f"{bundle}/config.json")
                hooks = filter(
                    None, (engine.stat(f"{folder}/{HOOK}") for folder in folders or _hook_folders())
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


class ScriptProcess:
    """Our end of the `holder` or the `tracer`. It starts when first needed, and again if it has died."""

    def __init__(self, script: str, argument: str) -> None:
        self._command = [sys.executable, "-I", "-S", script, argument]
        self._lock = threading.RLock()
        self._running: tuple[subprocess.Popen[bytes], socket.socket] | None = None

    def start(self) -> socket.socket:
        with self._lock:
            if self._running and self._running[0].poll() is not None:
                self.close()
            if self._running is None:
                ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
                with theirs:
                    # In a session of its own, a terminal's Ctrl-Z does not stop it with us.
                    process = subprocess.Popen(
                        self._command,
                        stdin=theirs.fileno(),
                        stdout=DEVNULL,
                        stderr=DEVNULL,
                        cwd="/",
                        start_new_session=True,
                    )
                self._running = process, ours
            return self._running[1]

    def send(self, fds: list[int], message: bytes = b".") -> None:
        with self._lock:
            socket.send_fds(self.start(), [message], fds)

    def close(self) -> None:
        """It exits as its socket closes."""
        with self._lock:
            if self._running:
                self._running[1].close()
                self._running = None


_holder = ScriptProcess(holder.__file__, str(MAX_HOLD))


class Hold:
    """Has an `ExitDelay`'s handles kept open until `drop`, or for `MAX_HOLD` after the exit."""

    def __init__(self, pidfd: int, handles: list[int]) -> None:
        """Takes over the handles."""
        self._lock = threading.Lock()
        self._pipe: int | None = None
        # The shim's FIFO. Opened like this, it keeps nobody waiting.
        self._fifo: int | None = None
        try:
            for path in map(fd_path, handles):
                if stat.S_ISFIFO(os.stat(path).st_mode) and not os.readlink(path).startswith("pipe:"):
                    self._fifo = os.open(path, os.O_PATH)
            if handles:
                theirs, self._pipe = os.pipe()
                handles = [theirs, *handles]
                _holder.send([pidfd, *handles])
        except OSError as error:
            log().warning("cannot delay a container's exit", cause=str(error))
            self.drop()
        finally:
            for handle in handles:
                os.close(handle)
        self.possible = self._pipe is not None

    @property
    def active(self) -> bool:
        # A pipe whose other end is closed polls as an error.
        with self._lock:
            return self._pipe is not None and not readable([self._pipe], 0)

    @property
    def engine_is_waiting(self) -> bool:
        """Whether Docker still reads the container's output, which it stops doing before any removal."""
        with self._lock:
            # A FIFO with no reader cannot be opened for writing.
            if self._fifo is None or (probe := _join_stream(fd_path(self._fifo))) is None:
                return False
            os.close(probe)
        return self.active

    def drop(self) -> None:
        with self._lock:
            for fd in (self._pipe, self._fifo):
                if fd is not None:
                    os.close(fd)
            self._pipe = self._fifo = None
