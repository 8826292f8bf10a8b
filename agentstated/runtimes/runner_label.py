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
    """Whether the labelled process still captures to our store. One on another host is taken to."""
    store, _, rest = value.partition(":")
    host, pid, started = ["", "", *rest.rsplit(":", 2)][-3:]
    if store != _store(settings) or not pid.isdecimal():
        return False
    return host != config.host_id(settings) or _started(int(pid)) == started


def _store(settings: Settings) -> str:
    return digest(os.fsencode(settings.store.rstrip("/")))[:12]


def _started(pid: int) -> str | None:
    """A process's start time, which tells it from a later one with the same pid."""
    try:
        state, *fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return None
    return None if state == b"Z" else fields[18].decode()
