"""Which tmpfs mounts `run` must replace. One cannot be written before the start, nor read after the end."""

from dataclasses import replace

from agentstated.agents.claude import locations
from agentstated.paths import within
from agentstated.redact.credential_files import credential
from agentstated.runtimes.container import Container

_SYSTEM = ("/dev", "/etc", "/proc", "/run", "/sys", "/var/cache", "/var/lock", "/var/log", "/var/run")


def may_hold_state(path: str) -> bool:
    """The others stay in memory, where their owner may have put them to keep secrets off the disk."""
    return not (
        any(within(path, folder) for folder in _SYSTEM) or credential(path) or "secret" in path.lower()
    )


def stranded(container: Container) -> str | None:
    """A place for state that the container's settings put on a tmpfs which stayed one."""
    env, work = container.env, container.workdir
    configs = [path for path, _ in locations.config_dirs(env, work)]
    for place in (work, *configs[:1], *list(locations.temp_parents(env))[:1]):
        mount = container.mount_of(place)
        if mount.type == "tmpfs" if mount else within(place, "/dev"):
            return place
    return None


def without_stateless(container: Container) -> Container:
    """As capture should see it: the loss of a tmpfs that holds no state is no gap."""
    mounts = (
        replace(mount, writable=False) if mount.type == "tmpfs" else mount for mount in container.mounts
    )
    return replace(container, mounts=tuple(mounts))
