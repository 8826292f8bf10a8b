"""Direct access to a running container: its root, mounts and first process, all held by handle."""

import os
from collections.abc import Callable, Collection
from contextlib import ExitStack, closing

from agentstated.errors import EngineError, RemovedError
from agentstated.fs.base import Filesystem, Process
from agentstated.fs.local import LocalFilesystem
from agentstated.fs.mappings import inodes_of, mapped_by
from agentstated.fs.search import SearchScope
from agentstated.runtimes.access import Activity, FetchedImage
from agentstated.runtimes.container import Container
from agentstated.runtimes.events import EventKind
from agentstated.runtimes.procfs.exit_delay import loses_files_on_removal
from agentstated.runtimes.procfs.pinned_process import PinnedProcess
from agentstated.runtimes.procfs.process_table import MAX_PROCESSES, ProcessTable
from agentstated.runtimes.procfs.watched_access import WatchedAccess


class ContainerFilesystem(LocalFilesystem):
    def __init__(
        self, container: Container, table: ProcessTable, first: PinnedProcess, lost: Callable[[], bool]
    ) -> None:
        scope = SearchScope(
            container.created_ns, {mount.path: mount.type == "bind" for mount in container.mounts}
        )
        super().__init__(os.dup(first.root), scope, first.owners)
        self._namespace = first.pid_namespace
        self._mount_of = container.mount_of
        self._removable = loses_files_on_removal(container)
        self._name = container.name
        self._table = table
        self._group = first.group
        self._lost = lost

    def processes(self) -> list[Process]:
        return self._table.processes(self._group, self._owners)

    def open_files(self, program: str) -> Collection[str]:
        return self._table.open_files(self._group, program)

    def pid_namespace(self) -> int | None:
        return self._namespace

    def mapped_inodes(self) -> Collection[int] | None:
        if self._mapped is None:
            if len(pids := self._table.pids(self._group)) > MAX_PROCESSES:
                return None
            try:
                mapped = {file for pid in pids for file in mapped_by(pid)}
            except PermissionError:
                return None
            self._mapped = inodes_of(mapped, lambda path: found.inode if (found := self.stat(path)) else 0)
        return self._mapped

    def _confirm(self, path: str) -> None:
        if self._removable and self._lost():
            mount = self._mount_of(path)
            if mount is None or mount.type == "volume":
                raise RemovedError(f"container {self._name} was removed while its files were being read")


class DirectAccess(WatchedAccess):
    filesystem: ContainerFilesystem

    def __init__(
        self,
        container: Container,
        first: PinnedProcess,
        table: ProcessTable,
        is_removed: Callable[[], bool],
        fetch_image: Callable[[], FetchedImage] | None,
    ) -> None:
        """Takes over `first`. The two functions ask the engine, where /proc has no answer."""
        self.container = container
        self._first, self._hold = first, first.hold
        self._is_removed, self._fetch_image = is_removed, fetch_image
        self._table = table
        self._listening = self._removed = False
        self._image: Filesystem | None = None
        self._fetched: FetchedImage | None = None
        with ExitStack() as stack:
            stack.callback(first.close)
            self.filesystem = ContainerFilesystem(container, table, first, self._lost)
            stack.callback(self.filesystem.close)
            super().__init__(first.pidfd, stack)
        self.reason = "its files can be reached through /proc"
        if not first.mount.has_layers(container.layers):
            instead = "the engine is asked for them, which is slower" if fetch_image else "it has no base"
            self.reason += f"; its image's layers cannot, so {instead}"
        self.exposure = None
        if container.auto_remove and not self._hold.possible and loses_files_on_removal(container):
            advice = first.exit_delay.advice if first.exit_delay else "drop --rm"
            self.exposure = f"it has --rm, and may be removed before its last writes are read: {advice}"

    def wait(self, timeout: float | None) -> Activity:
        if self._image:
            self._image.forget()
        if not self._listening:
            self._listening = True
            self._table.listen(self._first.group, self._process_started)
            self._resources.callback(self._table.leave, self._process_started)
        return super().wait(timeout)

    def notify(self, kind: EventKind) -> None:
        # An exit that the engine reports may be that of an earlier run. The pidfd cannot be mistaken.
        if kind is EventKind.EXEC:
            self._process_started()

    def holds_engine(self) -> bool:
        """Whether calls that need the container's lock would now wait for our `release`."""
        with self._lock:
            return not self._closed and self._hold.active and self._first.ended

    def image(self) -> Filesystem | None:
        if self._image is None:
            if layers := self._first.mount.image(self._first.owners, self.container.layers):
                self._image = self._resources.enter_context(closing(layers))
            elif self._fetch_image:
                self._image = self._fetched = self._resources.enter_context(closing(self._fetch_image()))
        return self._image

    def release(self) -> str | None:
        try:
            if loses_files_on_removal(self.container) and self._lost():
                return "the container was removed before its last files were read"
        except EngineError:
            return "the engine could not confirm that the container outlasted the last reads"
        finally:
            self._hold.drop()
        return None

    def _lost(self) -> bool:
        """The engine is asked last. Podman's answer waits for our hold, and a stopping Docker gives none.

        At a shutdown, systemd unmounts the root long before the engine would.
        """
        first = self._first
        if not self._removed and first.ended and not (first.mount.mounted or self._hold.engine_is_waiting):
            self._removed = self._is_removed()
        return self._removed

    def _close_idle(self) -> float | None:
        return self._fetched.close_if_idle() if self._fetched else None
