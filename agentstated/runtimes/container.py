"""What is known about a container, apart from its files."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal

State = Literal["created", "running", "paused", "stopped"]


def short_id(container: str) -> str:
    return container[:12]


def environment(entries: Iterable[str] | None) -> dict[str, str]:
    """From NAME=VALUE entries."""
    return {name: value for name, _, value in (entry.partition("=") for entry in entries or ()) if name}


@dataclass(frozen=True)
class Mount:
    path: str
    type: Literal["bind", "volume", "tmpfs"]
    source: str = ""
    writable: bool = True
    # The host or another container can write here too: every bind mount, and a volume with other users.
    shared: bool = False
    # When it is new, the engine fills it with what the image has at its path.
    seeded: bool = False
    # Where its files lie on the engine's host, if the engine says.
    host_folder: str = field(default="", compare=False)


@dataclass(frozen=True)
class Workspace:
    name: str
    origin: Literal["label", "gitlab", "devpod", "devcontainer", "compose", "name", "folder", "pod"]
    # Its container is a devcontainer, whatever gave the name.
    is_devcontainer: bool = False
    # Names under which earlier versions may have stored its sessions.
    former: tuple[str, ...] = ()

    @property
    def is_exclusive(self) -> bool:
        """It was chosen on purpose, so it neither gets nor continues another workspace's sessions."""
        return self.origin in ("label", "gitlab", "pod")


@dataclass(frozen=True)
class Container:
    """A container as its engine last described it, or a folder that stands in for one."""

    id: str
    name: str
    workspace: Workspace
    image: str = ""
    state: State = "stopped"
    pid: int = 0
    user: str = ""
    workdir: str = "/"
    argv: tuple[str, ...] = ()
    env: Mapping[str, str] = field(default_factory=dict, repr=False)
    # Its own labels: none that merely came with the image.
    labels: Mapping[str, str] = field(default_factory=dict)
    mounts: tuple[Mount, ...] = ()
    # Zero for a folder, where every file counts as new.
    created_ns: int = 0
    started_ns: int = 0
    finished_ns: int = 0
    auto_remove: bool = False
    read_only: bool = False
    runtime: str = ""
    image_id: str = ""
    # The labels and variables that would have chosen something, had they not come with the image.
    ignored: tuple[str, ...] = ()
    # The folders of its image's layers, topmost first, where the engine reports them.
    layers: tuple[str, ...] = field(default=(), repr=False)

    @property
    def short_id(self) -> str:
        return short_id(self.id)

    @property
    def is_live(self) -> bool:
        return self.state in ("running", "paused")

    @property
    def is_folder(self) -> bool:
        return not self.created_ns

    def mount_of(self, path: str) -> Mount | None:
        """The innermost mount that holds the path; None for the root filesystem."""
        holders = (m for m in self.mounts if f"{path}/".startswith(m.path.rstrip("/") + "/"))
        return max(holders, key=lambda mount: len(mount.path), default=None)

    def shares(self, path: str) -> bool:
        """Whether the host or another container can write there too."""
        mount = self.mount_of(path)
        return bool(mount and mount.shared)
