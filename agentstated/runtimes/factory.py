"""Opens the container engine of this host."""

import os
from contextlib import suppress

from agentstated.errors import EngineError
from agentstated.runtimes.base import IsAgent, Runtime
from agentstated.settings import Settings


def open_runtime(host_id: str, is_agent: IsAgent | None = None, state_dir: str | None = None) -> Runtime:
    """Raises `EngineError` if there is none. Whoever captures must pass `is_agent`."""
    from agentstated.runtimes.docker.runtime import DockerRuntime

    return DockerRuntime(host_id, is_agent, state_dir)


def open_daemon_runtime(settings: Settings, host_id: str, is_agent: IsAgent) -> Runtime:
    """Only the daemon can use NRI, which answers no questions and tells of containers as they start."""
    if not settings.nri_socket:
        return open_runtime(host_id, is_agent, settings.state_dir)
    from agentstated.runtimes.nri.runtime import NriRuntime

    return NriRuntime(settings.nri_socket, settings)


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
