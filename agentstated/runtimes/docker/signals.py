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


class ApiFreezer:
    def __init__(self, api: Api) -> None:
        self._api = api

    def require_harmless(self, container: str) -> None:
        with self._api.calling("describe a container", container) as client:
            if client.inspect_container(container)["HostConfig"]["RestartPolicy"]["Name"] not in ("", "no"):
                raise RefusedError("a signal sent through the Docker API would cancel its restart policy")

    def stop(self, container: str) -> None:
        with self._api.calling("stop a container for its restore", container) as client:
            client.kill(container, "STOP")
        self._run_beside(container, _DESCENDANTS, "STOP", user="0")

    def resume(self, container: str) -> None:
        self._run_beside(container, _DESCENDANTS, "CONT", user="0")
        with (
            suppress(NotFoundError, RejectedError),
            self._api.calling("resume a container", container) as client,
        ):
            client.kill(container, "CONT")

    def tell(self, container: str, line: str) -> None:
        self._run_beside(container, 'printf "%s\\n" "$1" >>/proc/1/fd/2', line)

    def _run_beside(self, container: str, script: str, argument: str, user: str = "") -> None:
        """Run a script, if the container has a shell and pid 1 there is its own first process."""
        with suppress(NotFoundError, RejectedError), self._api.calling("run a shell", container) as client:
            if not client.inspect_container(container)["HostConfig"].get("PidMode"):
                command = ["sh", "-c", script, OWN_EXEC, argument]
                client.exec_start(client.exec_create(container, command, user=user, workdir="/"))


@cache
def freezer() -> ApiFreezer:
    return ApiFreezer(Api())
