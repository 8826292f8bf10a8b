"""Which tmpfs mounts `run` must keep. Otherwise one exists only from the start to the end."""

from dataclasses import replace

from agentstated.agents.registry import AGENTS
from agentstated.paths import within
from agentstated.redact.credential_files import credential
from agentstated.runtimes.container import Container

_SYSTEM = ("/dev", "/etc", "/proc", "/run", "/sys", "/var/cache", "/var/lock", "/var/log", "/var/run")


def may_hold_state(path: str) -> bool:
    """The others are left as they are, and what lies on them ends with the container."""
    return not (
        any(within(path, folder) for folder in _SYSTEM) or credential(path) or "secret" in path.lower()
    )


def stranded(container: Container) -> str | None:
    """A place for state that the container's settings put on a tmpfs which is not kept."""
    env, work = container.env, container.workdir
    for place in (work, *(folder for agent in AGENTS for folder in agent.state_folders(env, work))):
        mount = container.mount_of(place)
        if mount.type == "tmpfs" if mount else within(place, "/dev"):
            return place
    return None


def without_stateless(container: Container) -> Container:
    """As capture should see it: the loss of a tmpfs that holds no state is no gap."""
    mounts = (
        replace(mount, writable=False) if mount.type == "tmpfs" and not may_hold_state(mount.path) else mount
        for mount in container.mounts
    )
    return replace(container, mounts=tuple(mounts))
