"""Opens the container engine of this host."""

from agentstated.runtimes.base import IsAgent, Runtime


def open_runtime(host_id: str, is_agent: IsAgent = lambda _: False) -> Runtime:
    """Raises `EngineError` if there is none. Whoever captures must pass `is_agent`."""
    from agentstated.runtimes.docker.runtime import DockerRuntime

    return DockerRuntime(host_id, is_agent)
