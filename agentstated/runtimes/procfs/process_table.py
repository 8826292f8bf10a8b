"""Containers' processes, from the host's /proc. A container's own /proc could be anything."""

import os
import re
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import pairwise

from agentstated.fs.base import Process
from agentstated.fs.idmap import Owners
from agentstated.runtimes.container import environment

TICK = 0.2
# A new process may yet join a container's cgroup, or exec into something of interest.
YOUNG_TICKS = 4
# However many threads wait for containers to start, /proc is read no more often than this.
FRESH = 0.005
MAX_PROCESSES = 1024
MAX_DESCRIPTORS = 1024
MAX_READ = 256 << 10
MAX_TOTAL = 16 << 20
# Podman puts conmon in a cgroup that is named after the container too.
CONTAINER_ID = re.compile("(?<!conmon-)[0-9a-f]{64}")


def _read(path: str, folder: int | None = None) -> str:
    fd = os.open(path, os.O_RDONLY, dir_fd=folder)
    try:
        return os.fsdecode(os.read(fd, MAX_READ))
    finally:
        os.close(fd)


def parent_of(pid: int) -> int:
    return int(_read(f"/proc/{pid}/stat").rpartition(")")[2].split()[1])


def conmon_options(pid: int, option: str) -> list[str]:
    """The values that Podman gave to the parent of a container's first process, or to its exit command."""
    words = [
        word for word in _read(f"/proc/{parent_of(pid)}/cmdline").split("\0") if word != "--exit-command-arg"
    ]
    return [value for name, value in pairwise(words) if name == option]


def groups_of(path: str, folder: int | None = None) -> list[str]:
    """A /proc/<pid>/cgroup, cut after each container id in it.

    The whole prefix names the container, since one may give its inner cgroups the id of another.
    """
    for line in _read(path, folder).splitlines():
        if groups := [line[: found.end()] for found in CONTAINER_ID.finditer(line)]:
            return groups
    return []


def is_in_container(pid: int, container: str) -> bool:
    try:
        return any(group.endswith(container) for group in groups_of(f"/proc/{pid}/cgroup"))
    except OSError:
        return False


def _describe(pid: str, group: str, owners: Owners | None) -> Process | None:
    # Through one handle, so that a reused pid cannot mix a stranger's details in.
    folder = os.open(f"/proc/{pid}", os.O_PATH)
    try:
        if group not in groups_of("cgroup", folder):
            return None
        status = dict(line.partition(":")[::2] for line in _read("status", folder).split("\n"))
        uid = int(status["Uid"].split()[1])
        pids = status.get("NSpid", pid).split()
        return Process(
            pid=int(pids[min(1, len(pids) - 1)]),
            uid=owners.users.inward(uid) if owners else uid,
            argv=tuple(_read("cmdline", folder).rstrip("\0").split("\0")),
            env=environment(_read("environ", folder).split("\0")),
            cwd=os.readlink("cwd", dir_fd=folder).removesuffix(" (deleted)"),
        )
    finally:
        os.close(folder)


class ProcessTable:
    """Which processes are in which container. One poller serves them all, and runs only while it must."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._last_pid = ""
        self._refreshed = 0.0
        self._groups: dict[str, list[str]] = {}
        self._members: dict[str, set[str]] = {}
        self._unplaced: dict[str, float] = {}
        self._listeners: dict[Callable[[], None], str] = {}
        self._ticks_left: dict[str, int] = {}
        self._polling = False

    def pids(self, group: str) -> list[str]:
        with self._lock:
            self._refresh()
            return sorted(self._members.get(group, ()), key=int)

    def processes(self, group: str, owners: Owners | None) -> list[Process]:
        found, total = [], 0
        for pid in self.pids(group)[:MAX_PROCESSES]:
            with suppress(OSError):
                if process := _describe(pid, group, owners):
                    found.append(process)
                    total += sum(map(len, (*process.argv, *process.env, *process.env.values())))
            if total > MAX_TOTAL:
                break
        return found

    def open_files(self, group: str, program: str) -> set[str]:
        found = set()
        for pid in self.pids(group)[:MAX_PROCESSES]:
            # A process may end, or close a file, at any moment.
            with suppress(FileNotFoundError, ProcessLookupError, PermissionError):
                if _read(f"/proc/{pid}/comm").startswith(program):
                    for fd in os.listdir(f"/proc/{pid}/fd")[:MAX_DESCRIPTORS]:
                        with suppress(FileNotFoundError):
                            found.add(os.readlink(f"/proc/{pid}/fd/{fd}"))
        return found

    def members(self, container: str) -> list[int]:
        """The host's pids for a container's processes."""
        with self._lock:
            if time.monotonic() - self._refreshed >= FRESH:
                self._refresh()
            groups = (pids for group, pids in self._members.items() if group.endswith(container))
            return [int(pid) for pids in groups for pid in pids]

    def listen(self, group: str, listener: Callable[[], None]) -> None:
        with self._lock:
            self._refresh()
            self._listeners[listener] = group
            self._ticks_left[group] = YOUNG_TICKS
            if not self._polling:
                self._polling = True
                threading.Thread(target=self._poll, name="processes", daemon=True).start()

    def leave(self, listener: Callable[[], None]) -> None:
        with self._lock:
            self._listeners.pop(listener, None)

    def _poll(self) -> None:
        while True:
            time.sleep(TICK)
            with self._lock:
                if not self._listeners:
                    self._polling = False
                    return
                with suppress(OSError):
                    self._refresh()
                due = self._ticks_left
                self._ticks_left = {group: left - 1 for group, left in due.items() if left > 1}
                listeners = [each for each, group in self._listeners.items() if group in due] if due else []
            for listener in listeners:
                listener()

    def _refresh(self) -> None:
        now, last_pid = time.monotonic(), _read("/proc/loadavg").split()[-1]
        if last_pid != self._last_pid:
            pids = set(filter(str.isdigit, os.listdir("/proc")))
            self._last_pid = last_pid
            for pid in self._groups.keys() - pids:
                for group in self._groups.pop(pid):
                    self._members[group].discard(pid)
                    if not self._members[group]:
                        del self._members[group]
            for pid in pids - self._groups.keys():
                self._groups[pid] = []
                self._unplaced[pid] = now + YOUNG_TICKS * TICK
        for pid, until in list(self._unplaced.items()):
            if not self._place(pid) or now > until:
                del self._unplaced[pid]
        self._refreshed = time.monotonic()

    def _place(self, pid: str) -> bool:
        """Whether the process is still worth another look."""
        try:
            known, groups = self._groups[pid], groups_of(f"/proc/{pid}/cgroup")
        except (KeyError, OSError):
            return False
        for group in set(groups).difference(known):
            known.append(group)
            self._members.setdefault(group, set()).add(pid)
            self._ticks_left[group] = YOUNG_TICKS
        return True
