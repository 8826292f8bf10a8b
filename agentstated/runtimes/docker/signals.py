"""Freezing with the Docker API alone. It comes later than a direct signal, and needs a shell for children."""

from contextlib import suppress
from functools import cache

from agentstated.errors import NotFoundError, RefusedError
from agentstated.runtimes.docker.client import OWN_EXEC, Api, RejectedError

# Parents stop before their children, and continue after them.
_DESCENDANTS = """
walk() {
  for list in /proc/$1/task/*/children; do
    children=; read -r children <"$list"
    for child in $children; do
      [ "$2" = STOP ] && kill -STOP $child
      (walk $child "$2")
      [ "$2" = CONT ] && kill -CONT $child
    done
  done
}
walk 1 "$1"
"""


@cache
def api() -> Api:
    return Api()


def require_harmless(container: str) -> None:
    with api().calling("describe a container", container) as client:
        if client.inspect_container(container)["HostConfig"]["RestartPolicy"]["Name"] not in ("", "no"):
            raise RefusedError("a signal sent through the Docker API would cancel its restart policy")


def stop(container: str) -> None:
    with api().calling("stop a container for its restore", container) as client:
        client.kill(container, "STOP")
    run_beside(container, _DESCENDANTS, "STOP", user="0")


def resume(container: str) -> None:
    run_beside(container, _DESCENDANTS, "CONT", user="0")
    with suppress(NotFoundError, RejectedError), api().calling("resume a container", container) as client:
        client.kill(container, "CONT")


def run_beside(container: str, script: str, argument: str, user: str = "") -> None:
    """Run a script in which pid 1 is the container's first process, if it has a shell and such a pid 1."""
    with suppress(NotFoundError, RejectedError), api().calling("run a shell", container) as client:
        if not client.inspect_container(container)["HostConfig"].get("PidMode"):
            command = ["sh", "-c", script, OWN_EXEC, argument]
            client.exec_start(client.exec_create(container, command, user=user, workdir="/"))
