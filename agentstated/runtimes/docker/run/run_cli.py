"""Creates and starts a container through the engine's command, which knows every flag and the terminal."""

import os
import shutil
import signal
import subprocess
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import TYPE_CHECKING, Any

from agentstated.errors import EngineError
from agentstated.runtimes.docker.run import run_tmpfs
from agentstated.runtimes.docker.run.run_args import Arguments, Tmpfs

if TYPE_CHECKING:
    from agentstated.runtimes.docker.client import Api

_CREATION = 2.0


@cache
def help_text() -> str:
    return subprocess.run(
        [_program(podman=True), "run", "--help"], capture_output=True, text=True, check=False
    ).stdout


def _program(*, podman: bool) -> str:
    """The docker command serves for either engine, and `podman` only for its own."""
    if found := shutil.which("docker") or (podman and shutil.which("podman")):
        return found
    raise EngineError("`run` needs the docker command, or podman for Podman: install it, or add it to PATH")


class CliLauncher:
    def __init__(self, api: "Api", arguments: Arguments) -> None:
        self._api, self._arguments = api, arguments
        self._program = _program(podman=api.is_podman)
        self._volumes: dict[str, Tmpfs] = {}

    def create(
        self, labels: Mapping[str, str], lasting: Callable[[str], bool], cancelled: Callable[[], bool]
    ) -> str | None:
        arguments, self._volumes = self._arguments.labelled(labels).with_volumes(
            lasting, run_tmpfs.new_prefix()
        )
        if self._volumes:
            run_tmpfs.create_volumes(self._api, self._volumes)
        words = ["create", *arguments.for_create()]
        with self._spawn(words, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as client:
            while client.poll() is None:
                # On cancellation a pull is stopped, but a creation gets time to finish, so we can remove it.
                asked = cancelled()
                try:
                    client.wait(_CREATION)
                except subprocess.TimeoutExpired:
                    if asked:
                        client.kill()
            printed = client.communicate()[0].split()
        return printed[-1].decode() if printed else None

    def keeping_tmpfs(self, container: str) -> AbstractContextManager[None]:
        if not self._volumes:
            return nullcontext()
        return run_tmpfs.keeping(self._api, self._spawn, container, self._volumes, self._arguments.limits())

    def start(self, container: str) -> subprocess.Popen[bytes]:
        arguments = self._arguments
        attached = {name.lower() for name in arguments.values("--attach")}
        flags = ["--attach", *(f"--detach-keys={keys}" for keys in arguments.values("--detach-keys"))]
        if arguments.switch("--interactive"):
            flags.append("--interactive")
        muted = {
            name: subprocess.DEVNULL for name in ("stdout", "stderr") if attached and name not in attached
        }
        client = self._spawn(["start", *flags, container], **muted)
        if arguments.switch("--tty"):
            signal.signal(signal.SIGWINCH, lambda number, _: client.send_signal(number))
        return client

    def close(self) -> None:
        run_tmpfs.remove_volumes(self._api, self._volumes)

    def _spawn(self, words: list[str], **streams: Any) -> subprocess.Popen[bytes]:
        # It must reach the engine that we did. `docker` may be another name for `podman`.
        env = os.environ | dict.fromkeys(("DOCKER_HOST", "CONTAINER_HOST"), self._api.address)
        # In our process group it would pass on a Ctrl-C too, and the container would get two.
        return subprocess.Popen([self._program, *words], env=env, start_new_session=True, **streams)
