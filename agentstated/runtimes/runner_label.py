"""The label by which `run` tells a daemon that it captures a container itself."""

import os
from pathlib import Path

from agentstated import config
from agentstated.archive.records import digest
from agentstated.settings import Settings

LABEL = "agentstated.runner"


def label(settings: Settings) -> str:
    """This process, and the store that it captures to."""
    return f"{_store(settings)}:{config.host_id(settings)}:{os.getpid()}:{_started(os.getpid())}"


def is_capturing(value: str, settings: Settings) -> bool:
    """Whether a daemon must leave the container to its `run`.

    One that is meant for another store is never the daemon's, whose store may have other readers and keys.
    One for the same store is once that `run` has died. A `run` on another host is taken to be alive.
    """
    store, _, rest = value.partition(":")
    host, pid, started = ["", "", *rest.rsplit(":", 2)][-3:]
    if not pid.isdecimal():
        return False
    return store != _store(settings) or host != config.host_id(settings) or _started(int(pid)) == started


def _store(settings: Settings) -> str:
    """With tenants it stands for all of the stores, as the label is set before the workspace is known."""
    own = _one_store(settings)
    routes = [(tenant.workspaces, tenant.own.store.rstrip("/")) for tenant in settings.tenants]
    stores = list(map(_one_store, settings.every_store()))
    return digest(ascii((routes, stores)).encode())[:12] if routes else own


def _one_store(settings: Settings) -> str:
    """The same URL is another store at another endpoint, and has other readers under another key."""
    endpoint = settings.s3.endpoint_url or os.environ.get("AWS_ENDPOINT_URL")
    keys = sorted(settings.encryption.recipients) or settings.encryption.identity_file
    url = settings.store.rstrip("/")
    return digest(ascii((url, endpoint if url.startswith("s3://") else None, keys)).encode())[:12]


def _started(pid: int) -> str | None:
    """A process's start time, which tells it from a later one with the same pid."""
    try:
        state, *fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return None
    return None if state == b"Z" else fields[18].decode()
