"""A container that is not running, for root on Docker's host: its mounts are read where the host has them.

The archive calls give no ctime, which is the evidence that a file is older than the container. They also
download a tree to list it, and fill holes when they write.
"""

import os
import stat
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import groupby

from msgspec.structs import replace

from agentstated.errors import RemovedError
from agentstated.fs.base import File, Stat, Write
from agentstated.fs.local import LocalFilesystem
from agentstated.fs.symlinks import split
from agentstated.runtimes.container import Container, Mount
from agentstated.runtimes.docker.client import Api
from agentstated.runtimes.docker.exec_fs import ExecFilesystem


def can_read_mounts(api: Api) -> bool:
    """Whether we are root on the host of an engine whose containers have the host's user ids."""
    if os.geteuid() or not api.socket_path or api.is_podman:
        return False
    return os.stat(api.socket_path).st_uid == 0 and api.root_ids == (0, 0)


class _HostFolder(LocalFilesystem):
    # A path that exists for as long as the folder's files are safe from the engine.
    witness = "/"

    def _confirm(self, path: str) -> None:
        if not os.path.exists(self.witness):
            raise RemovedError("the container was removed while its volume was being read")


class HostMountsFilesystem(ExecFilesystem):
    """Symlinks are followed in the container's own tree, and only real paths reach a host folder."""

    def __init__(self, api: Api, container: Container) -> None:
        super().__init__(api, container)
        self._folders: dict[Mount, LocalFilesystem | None] = {}

    def forget(self) -> None:
        super().forget()
        for folder in filter(None, self._folders.values()):
            folder.forget()

    def close(self) -> None:
        super().close()
        for folder in filter(None, self._folders.values()):
            folder.close()
        self._folders = {}

    def scan(self, path: str) -> dict[str, Stat] | None:
        found = self.stat(path)
        if not (found and stat.S_ISDIR(found.mode) and (place := self._on_host(path := self.real(path)))):
            return super().scan(path)
        entries = place[0].scan(place[1])
        for mount in self._container.mounts:
            parent, name = split(mount.path)
            if entries is not None and parent == path and mount.type != "tmpfs":
                entries |= {name: mounted} if (mounted := self._lookup(mount.path)) else {}
        return entries

    def readlink(self, path: str) -> str:
        place = self._on_host(self.real(path))
        return place[0].readlink(place[1]) if place else super().readlink(path)

    def open(self, path: str) -> File:
        place = self._on_host(self.real(path))
        return place[0].open(place[1]) if place else super().open(path)

    def expect_tree(self, path: str, skip: Collection[str]) -> None:
        if not self._on_host(path):
            super().expect_tree(path, skip)

    def write(self, steps: Iterable[Write]) -> list[tuple[str, str]]:
        failures: list[tuple[str, str]] = []

        def for_the_engine() -> Iterator[Write]:
            # A file's other names come straight after it, and have to go the same way.
            for mount, run in groupby(steps, self._mount_for_holes):
                if mount and (folder := self._folders[mount]):
                    failed = folder.write(map(partial(self._within, mount), run))
                    failures.extend((mount.path + path, cause) for path, cause in failed)
                else:
                    yield from run

        return super().write(for_the_engine()) + failures

    def _mount_for_holes(self, step: Write) -> Mount | None:
        mount = self._container.mount_of(step.path) if step.sparse else None
        is_real = mount and mount.writable and self.real(step.path) == step.path
        return mount if is_real and self._on_host(step.path) else None

    @staticmethod
    def _within(mount: Mount, step: Write) -> Write:
        return replace(
            step, path=step.path.removeprefix(mount.path), same_as=step.same_as.removeprefix(mount.path)
        )

    def _lookup(self, path: str) -> Stat | None:
        place = self._on_host(path)
        return place[0].stat(place[1]) if place else super()._lookup(path)

    def _on_host(self, path: str) -> tuple[LocalFilesystem, str] | None:
        """The host's folder that holds a real path, and the path within it."""
        if not ((mount := self._container.mount_of(path)) and mount.host_folder):
            return None
        if mount not in self._folders:
            self._folders[mount] = self._open_folder(mount)
        folder = self._folders[mount]
        return (folder, path.removeprefix(mount.path) or "/") if folder else None

    def _open_folder(self, mount: Mount) -> LocalFilesystem | None:
        """None for a single file, and where we see something else at the path than the engine does."""
        # Docker removes a container's own folder before it empties that container's volumes.
        witness = os.path.normpath(f"{mount.host_folder}/../../../containers/{self._container.id}")
        if mount.type == "volume" and not os.path.exists(witness):
            return None
        with suppress(OSError):
            root = os.open(mount.host_folder, os.O_PATH | os.O_DIRECTORY)
            folder, is_same = _HostFolder(root), False
            try:
                is_same = self._archive.modified_ns(mount.path) == os.fstat(root).st_mtime_ns
            finally:
                if not is_same:
                    folder.close()
            if is_same:
                folder.witness = witness if mount.type == "volume" else "/"
                return folder
        return None
