"""An image's files, through the archive calls on a container that is made from it and never started."""

import os
import subprocess
import sys
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace

from agentstated.errors import EngineError, Error, NotFoundError, RemovedError
from agentstated.fs.base import Stat, Write
from agentstated.runtimes.access import FetchedImage
from agentstated.runtimes.container import Container
from agentstated.runtimes.docker.archive_api import ArchiveApi
from agentstated.runtimes.docker.archive_fs import ArchiveFilesystem
from agentstated.runtimes.docker.client import OWN_CONTAINER, Api
from agentstated.runtimes.labels import ENABLE

_IDLE = 5.0
# Runs its arguments unless it is sent a line first, and so whenever its parent dies.
_ON_ORPHANING = 'read -r line || exec "$@"'


class _ImageArchive(ArchiveApi):
    """The container exists only while it is in use, and is made again if someone prunes it."""

    def __init__(self, api: Api, image: str) -> None:
        super().__init__(api, "")
        self._image = image
        self._cleaner: subprocess.Popen[bytes] | None = None
        self.used = 0.0

    def discard(self) -> None:
        self.rest()
        if cleaner := self._cleaner:
            self._cleaner = None
            try:
                _remove(self._api, self._container)
            except Error:
                # The cleaner process tries again. If that fails, the next daemon removes it.
                cleaner.communicate()
            else:
                cleaner.communicate(b"\n")

    def _before_mounting(self) -> None:
        self.used = time.monotonic()
        if self._cleaner:
            try:
                return super()._before_mounting()
            except RemovedError:
                self.discard()
        self._container = name = OWN_CONTAINER + os.urandom(8).hex()
        self._cleaner = subprocess.Popen(
            ["/bin/sh", "-c", _ON_ORPHANING, "sh", sys.executable, "-P", "-m", __name__, name],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            start_new_session=True,
        )
        config = {
            "Image": self._image,
            "Entrypoint": ["/never-started"],
            "WorkingDir": "/",
            "Labels": {ENABLE: "false"},
            "HostConfig": {"NetworkMode": "none"},
        }
        try:
            with self._api.calling("open a container's image") as client:
                self._container = client.create_container_from_config(config, name)["Id"]
        except EngineError:
            self.discard()
            raise
        return None


class ImageFilesystem(ArchiveFilesystem, FetchedImage):
    """Times are in whole seconds, and there are no ctimes."""

    _archive: _ImageArchive

    def __init__(self, api: Api, container: Container) -> None:
        bare = replace(container, mounts=(), state="created")
        super().__init__(api, bare, _ImageArchive(api, container.image_id))

    def forget(self) -> None:
        """An image never changes, so listings are kept."""
        self._archive.rest()
        self._forget_contents()

    def close_if_idle(self) -> float | None:
        if time.monotonic() < (idle_at := self._archive.used + _IDLE):
            return idle_at
        self.close()
        return None

    def close(self) -> None:
        self._forget_contents()
        self._archive.discard()

    def write(self, steps: Iterable[Write]) -> list[tuple[str, str]]:
        return [(step.path, "an image is read-only") for step in steps]

    def scan_changed(self, path: str) -> dict[str, Stat] | None:
        return self.scan(path)


def _remove(api: Api, container: str) -> None:
    with suppress(NotFoundError), api.calling("remove a container", container) as client:
        client.remove_container(container, v=True)


if __name__ == "__main__":
    # The request that makes the container may still be on its way through the engine.
    for pause in (0, 2):
        time.sleep(pause)
        with suppress(Error):
            _remove(Api(), sys.argv[1])
