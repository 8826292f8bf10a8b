"""A plain folder, described as if it were a container."""

import os

from blake3 import blake3

from agentstated.fs.local import LocalFilesystem
from agentstated.runtimes.access import Access, Activity
from agentstated.runtimes.container import Container, Workspace
from agentstated.runtimes.events import EventKind
from agentstated.runtimes.workspace import derived


def folder_container(path: str | os.PathLike[str], workspace_name: str | None, host_id: str) -> Container:
    real = os.path.realpath(path)
    own = derived("folder", host_id, real)
    return Container(
        id=blake3(own.name.encode()).hexdigest(),
        name=os.fsencode(real).decode(errors="replace"),
        workspace=Workspace(workspace_name, "label") if workspace_name else own,
        env=dict(os.environ),
    )


class FolderAccess(Access):
    """For one look at a folder. It has no events, and never ends."""

    way = "direct"
    reason = "it is a folder"
    exposure = None
    filesystem: LocalFilesystem

    def __init__(self, path: str, container: Container) -> None:
        self.container = container
        self.filesystem = LocalFilesystem.of_folder(path)

    def watch(self, folder: str) -> None:
        pass

    def wait(self, timeout: float | None) -> Activity:
        return Activity(everything=True)

    def wake(self) -> None:
        pass

    def notify(self, kind: EventKind) -> None:
        pass

    def release(self) -> None:
        pass

    def close(self) -> None:
        self.filesystem.close()
