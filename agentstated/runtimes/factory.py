"""Opens the container engine of this host."""

import os
from contextlib import suppress

from agentstated.errors import EngineError
from agentstated.runtimes.base import IsAgent, Runtime


def open_runtime(host_id: str, is_agent: IsAgent | None = None, state_dir: str | None = None) -> Runtime:
    """Raises `EngineError` if there is none. Whoever captures must pass `is_agent`."""
    from agentstated.runtimes.docker.runtime import DockerRuntime

    return DockerRuntime(host_id, is_agent, state_dir)


def join_rootless_engine() -> None:
    """If the engine is this user's own, enter its user namespace. Call it before any thread starts.

    If it fails, the engine's containers are read through its API.
    """
    if os.geteuid() == 0:
        return
    from agentstated.runtimes.docker import address
    from agentstated.runtimes.docker.server_process import server_process
    from agentstated.runtimes.procfs import user_namespace

    with suppress(EngineError):
        path = address.find().socket_path
        if path and (server := server_process(path)) and user_namespace.can_join(server.pid):
            user_namespace.join(server.pid)
