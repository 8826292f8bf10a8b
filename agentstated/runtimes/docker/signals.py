"""Freezing with the Docker API alone. It comes later than a direct signal, and needs a shell for children."""

from contextlib import suppress

from agentstated.errors import NotFoundError, RefusedError
from agentstated.runtimes.docker.client import OWN_EXEC, Api, RejectedError

# Linux takes 128 KiB in one argument, and a character is up to four bytes.
_ARGUMENT = 30_000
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


class DockerSignals:
    def __init__(self, api: Api) -> None:
        self._api = api

    def require_harmless(self, container: str) -> None:
        with self._api.calling("describe a container", container) as client:
            policy = client.inspect_container(container)["HostConfig"]["RestartPolicy"]["Name"]
        if policy not in ("", "no"):
            raise RefusedError("a signal sent through the Docker API would cancel its restart policy")

    def stop(self, container: str) -> None:
        with self._api.calling("stop a container for its restore", container) as client:
            client.kill(container, "STOP")
        self._run_beside(container, _DESCENDANTS, "STOP", user="0")

    def resume(self, container: str) -> None:
        self._run_beside(container, _DESCENDANTS, "CONT", user="0")
        # The engine refuses if the container has ended.
        with (
            suppress(NotFoundError, RejectedError),
            self._api.calling("thaw a container", container) as client,
        ):
            client.kill(container, "CONT")

    def write_stderr(self, container: str, text: str) -> None:
        self._run_beside(container, 'printf %s "$1" >>/proc/1/fd/2', text[:_ARGUMENT])

    def _run_beside(self, container: str, script: str, argument: str, user: str = "") -> None:
        """Run a script in which pid 1 is the container's first process, given a shell and such a pid 1."""
        with suppress(NotFoundError, RejectedError), self._api.calling("run a shell", container) as client:
            if client.inspect_container(container)["HostConfig"].get("PidMode") in (None, "", "private"):
                command = ["sh", "-c", script, OWN_EXEC, argument]
                client.exec_start(client.exec_create(container, command, user=user, workdir="/"))
