"""The `Runtime` for a Kubernetes node.

NRI answers no questions, so this keeps a table of what it has told. A container is pinned in the call that
precedes its command, and from its end on, only those handles reach it.
"""

import os
import signal as signals
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn
from urllib.parse import quote
from weakref import WeakSet

from agentstated.errors import EngineError, NotFoundError, RemovedError
from agentstated.logs import log
from agentstated.runtimes import labels
from agentstated.runtimes.access import Access
from agentstated.runtimes.base import Reach
from agentstated.runtimes.container import Container, State, short_id
from agentstated.runtimes.events import Event, EventKind, Events
from agentstated.runtimes.freezer import Freezer
from agentstated.runtimes.nri.describe import PodContainer, workspace_of
from agentstated.runtimes.nri.freezer import TraceFreezer
from agentstated.runtimes.nri.plugin import Plugin
from agentstated.runtimes.nri.pod_spec import first_container
from agentstated.runtimes.nri.starts import Start, StartRecords, read_start
from agentstated.runtimes.procfs.access import DirectAccess
from agentstated.runtimes.procfs.exit_delay import MAX_HOLD, OutputStreams
from agentstated.runtimes.procfs.pinned_process import SANDBOXES, PinnedProcess, UnreachableError
from agentstated.runtimes.procfs.process_table import ProcessTable, is_in_container
from agentstated.settings import HOUR, MINUTE, AccessMode, Settings

# A pod with a container of this name has a sidecar, or is the DaemonSet's own.
OWN_NAME = "agentstated"
_NEEDS = "the daemon needs hostPID, and the capabilities that the Helm chart gives it"


@dataclass
class _Entry:
    told: PodContainer
    # Both are had before its command runs, unless it was running when we registered.
    start: Start | None = None
    pinned: PinnedProcess | None = None
    described: Container | None = None
    # The monotonic time at which NRI told of its end.
    ended_at: float | None = None

    @property
    def has_ended(self) -> bool:
        return self.ended_at is not None

    @property
    def is_gone(self) -> bool:
        return self.has_ended and self.pinned is None

    @property
    def record_names(self) -> tuple[str, str]:
        """Of its own start, and of the first start of a container with its name in its pod."""
        told = self.told
        return quote(os.fsencode(told.id), ""), quote(os.fsencode(f"{told.pod.uid}_{told.name}"), "")


class NriRuntime:
    name = "containerd"
    early_attach = None

    def __init__(self, socket: str, settings: Settings) -> None:
        self._socket, self._settings = socket, settings
        self.exit_delay = OutputStreams()
        self._table = ProcessTable()
        self._records = StartRecords(Path(settings.state_dir, "starts"))
        self._lock = threading.Lock()
        self._entries: dict[str, _Entry] = {}
        # By uid, the pods that run a container of ours, with that container's id.
        self._own_pods: dict[str, str] = {}
        self._attached: WeakSet[DirectAccess] = WeakSet()
        self._freezer: TraceFreezer | None = None
        self._version = ""

    # What the plugin tells, on its thread.

    def synchronized(self, running: Sequence[PodContainer]) -> None:
        self._own_pods = {told.pod.uid: told.id for told in running if told.name == OWN_NAME}
        for container in self._entries.copy().keys() - {told.id for told in running}:
            self.ended(container)
        with self._lock:
            for told in filter(self._is_wanted, running):
                self._entries.setdefault(told.id, _Entry(told))

    def starting(self, container: PodContainer) -> Sequence[Event]:
        if container.name == OWN_NAME:
            self._own_pods[container.pod.uid] = container.id
        if not self._is_wanted(container):
            return ()
        entry, own = _Entry(container), container.own_labels()
        # `inspect` and `attach` try again, and report a failure.
        with suppress(OSError, UnreachableError):
            entry.start = read_start(container.pid)
            entry.pinned = self._pin(container)
        is_main = container.pod.named_container in (None, container.name)
        if self._freezer and entry.pinned and is_main and labels.restore_reference(own):
            self._freezer.hold(container.id, container.pid, entry.pinned.pidfd)
        with self._lock:
            self._entries[container.id] = entry
        return [Event(container.id, EventKind.STARTED, own)]

    def ended(self, container: str) -> Sequence[Event]:
        self._own_pods = {pod: own for pod, own in self._own_pods.items() if own != container}
        if not (entry := self._entries.get(container)) or entry.has_ended:
            return ()
        entry.ended_at = time.monotonic()
        return [Event(container, EventKind.EXITED), Event(container, EventKind.REMOVED)]

    def _is_wanted(self, told: PodContainer) -> bool:
        """No other container is pinned, held or listed."""
        given, only = told.pod.labels, self._settings.only_label
        if only and not (only in given or any(f"{name}={value}" == only for name, value in given.items())):
            return False
        if told.pod.uid in self._own_pods or not labels.is_enabled(given, opt_in=self._settings.opt_in):
            return False
        if SANDBOXES.search(told.pod.runtime):
            log().warning("its runtime hides its files: use the sidecar", container=told.title)
            return False
        return True

    def _pin(self, told: PodContainer) -> PinnedProcess:
        return PinnedProcess(told.id, told.pid, self.exit_delay, needs_layer_marks=False)

    # The `Runtime`.

    def freezer(self, state_dir: str, deadline: float, mode: AccessMode) -> Freezer:
        self._freezer = TraceFreezer(deadline)
        return self._freezer

    def reach(self) -> Reach:
        return Reach.BEST

    def version(self) -> str:
        return self._version

    def containers(self, label: str | None = None) -> dict[str, State]:
        with self._lock:
            for entry in self._entries.values():
                # No worker has come for it, and its files are gone by now.
                if entry.pinned and entry.ended_at and time.monotonic() - entry.ended_at > MINUTE:
                    entry.pinned.close()
                    entry.pinned = None
            self._entries = {id: entry for id, entry in self._entries.items() if not entry.is_gone}
            entries = dict(self._entries)
        self._records.keep_only({name for entry in entries.values() for name in entry.record_names}, HOUR)
        return dict.fromkeys(entries, "running")

    def events(self, label: str | None = None) -> Events:
        # A registration waits for each start or exit that we hold, and every new pod would wait behind it.
        limit = time.monotonic() + self._settings.restore.deadline + MAX_HOLD
        while self._is_holding() and time.monotonic() < limit:
            time.sleep(0.02)
        plugin = Plugin(self._socket, self)
        self._version = plugin.version
        return plugin

    def _is_holding(self) -> bool:
        with self._lock:
            attached = list(self._attached)
        return bool(self._freezer and self._freezer.is_holding) or any(a.holds_engine() for a in attached)

    def inspect(self, ref: str) -> Container:
        entry = self._entry(ref)
        if entry.described is None:
            # Two threads may ask at once, and must be given the same.
            described = self._describe(entry)
            with self._lock:
                entry.described = entry.described or described
        return entry.described

    def _entry(self, container: str) -> _Entry:
        if (entry := self._entries.get(container)) is None or entry.is_gone:
            raise NotFoundError(f"container {short_id(container)} has ended")
        return entry

    def _describe(self, entry: _Entry) -> Container:
        told, (own_name, first_name) = entry.told, entry.record_names
        try:
            seen = entry.start or read_start(told.pid)
        except OSError as error:
            raise self._unreachable(entry, error.strerror or str(error)) from None
        with self._lock:
            start = self._records.first(own_name, seen) or seen
            first = self._records.first(first_name, None if told.is_restart else start)
        is_main = (told.pod.named_container or first_container(told.pod)) in (None, told.name)
        return Container(
            id=told.id,
            name=told.title,
            workspace=workspace_of(told.pod, start.started_ns / 1e9),
            image=told.image,
            state="running",
            pid=told.pid,
            user=start.user,
            workdir=start.workdir,
            argv=told.argv,
            env=told.env,
            labels=told.own_labels(is_main=is_main),
            mounts=told.own_mounts(is_main=is_main),
            # What an earlier run left in the pod's volumes is the agent's work, and no base.
            created_ns=first.started_ns if first else 1,
            started_ns=start.started_ns,
            auto_remove=True,
            read_only=start.read_only,
            runtime=told.pod.runtime,
        )

    def _unreachable(self, entry: _Entry, reason: str) -> EngineError:
        if entry.has_ended:
            return RemovedError(f"container {entry.told.title} has ended")
        return EngineError(f"no access to {entry.told.title}: {reason}; {_NEEDS}")

    def preview(self, container: str) -> Container | None:
        entry = self._entries.get(container)
        return entry.described if entry else None

    def is_sandboxed(self, container: Container) -> bool:
        return False

    def attach(self, container: Container, mode: AccessMode = "auto") -> Access:
        with self._lock:
            entry = self._entry(container.id)
            first, entry.pinned = entry.pinned, None
        try:
            first = first or self._pin(entry.told)
        except UnreachableError as error:
            raise self._unreachable(entry, str(error)) from None
        # Once an exit is no longer held, the kubelet may empty the volumes, and tells nobody.
        hold = first.hold
        access = DirectAccess(container, first, self._table, lambda: not hold.active, None)
        with self._lock:
            self._attached.add(access)
        return access

    def is_removed(self, container: str) -> bool:
        return (entry := self._entries.get(container)) is None or entry.is_gone

    def finish_removal(self, container: str) -> None:
        pass

    def kill(self, container: str, signal: int | str = "KILL") -> None:
        pid = self._entry(container).told.pid
        number = signal if isinstance(signal, int) else signals.Signals[f"SIG{signal}"]
        try:
            # The handle comes before the check, so a reused pid gets nothing.
            with open(os.pidfd_open(pid), "rb", 0) as handle:
                if is_in_container(pid, container):
                    signals.pidfd_send_signal(handle.fileno(), number)
        except ProcessLookupError:
            return
        except OSError as error:
            raise EngineError(f"cannot signal {short_id(container)}: {error.strerror}; {_NEEDS}") from None

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise EngineError("only Kubernetes makes and removes a pod's containers")

    wait = remove = launcher = _refuse

    def close(self) -> None:
        with self._lock:
            entries, self._entries = self._entries, {}
        for entry in entries.values():
            if entry.pinned:
                entry.pinned.close()
