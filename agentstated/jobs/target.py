"""Where a restore or a rewind goes, for the commands and the Python API alike."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from agentstated import config
from agentstated.agents.registry import is_agent_process
from agentstated.errors import RefusedError
from agentstated.fs.base import Filesystem
from agentstated.fs.local import LocalFilesystem
from agentstated.restore.restorer import Image, RestoreOptions
from agentstated.runtimes.container import Container
from agentstated.runtimes.folder import folder_container
from agentstated.settings import Settings


@dataclass(frozen=True)
class Opened:
    container: Container
    fs: Filesystem
    options: RestoreOptions
    image: Image = lambda: None


class Target:
    """A container, a folder that stands for one, or else this host. Nothing is touched before `open`."""

    def __init__(
        self, settings: Settings, container: str | None, folder: str | None, workspace: str | None
    ) -> None:
        self._settings, self._host = settings, config.host_id(settings)
        self._is_container, self._folder = bool(container), folder
        # The only workspace whose sessions it may be given, if any.
        self.workspace = workspace
        if container:
            from agentstated.runtimes.factory import open_runtime

            self._runtime = open_runtime(self._host, is_agent_process, settings.state_dir)
            self._container = self._runtime.inspect(container)
            if (own := self._container.workspace).origin == "label":
                if self.workspace not in (None, own.name):
                    raise RefusedError(
                        f"{self._container.name} is labelled with workspace {own.name}, not {self.workspace}"
                    )
                self.workspace = own.name

    @contextmanager
    def open(self, options: RestoreOptions) -> Iterator[Opened]:
        folder = self._folder
        if self._is_container:
            with self._runtime.attach(self._container, self._settings.access) as access:
                access.found_state()
                yield Opened(access.container, access.filesystem, options, access.image)
        elif not folder:
            user, home = f"{os.geteuid()}:{os.getegid()}", os.path.realpath(os.path.expanduser("~"))
            options = replace(options, here=True, workdir=os.getcwd(), user=user, home=home)
            with LocalFilesystem.of_folder("/") as fs:
                yield Opened(folder_container("/", None, self._host), fs, options)
        elif options.dry_run and not os.path.lexists(folder):
            from tempfile import TemporaryDirectory

            with TemporaryDirectory() as empty, LocalFilesystem.of_folder(empty) as fs:
                yield Opened(folder_container(folder, self.workspace, self._host), fs, options)
        else:
            if not os.path.lexists(folder):
                os.makedirs(folder)
            with LocalFilesystem.of_folder(folder) as fs:
                yield Opened(folder_container(folder, self.workspace, self._host), fs, options)
