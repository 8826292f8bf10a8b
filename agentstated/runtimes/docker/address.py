"""Where the engine listens: DOCKER_HOST, the docker command's context, or else a usual socket."""

import os
import socket
import subprocess
import tempfile
import threading
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from docker.context import ContextAPI
from docker.errors import DockerException
from docker.utils import kwargs_from_env

from agentstated.errors import EngineError

DOCKER, PODMAN = "/var/run/docker.sock", "/run/podman/podman.sock"


class Address(NamedTuple):
    url: str
    tls: Any = False

    @property
    def socket_path(self) -> str | None:
        """None for an engine that is reached over the network."""
        scheme, _, path = self.url.partition("://")
        return "/" + path.lstrip("/") if scheme in ("unix", "http+unix") and path else None


def find() -> Address:
    try:
        if os.environ.get("DOCKER_HOST"):
            given = kwargs_from_env()
            return Address(given["base_url"], given.get("tls", False))
        name = os.environ.get("DOCKER_CONTEXT")
        context = ContextAPI.get_context(name)
    except (DockerException, OSError, ValueError) as error:
        raise EngineError(f"cannot use the settings of the docker command: {error}") from None
    if context is None:
        raise EngineError("the docker command's current context does not exist: see `docker context ls`")
    if context.Name != "default" and context.Host:
        return Address(context.Host, context.TLSConfig or False)
    usable = (path for path in _usual_sockets() if os.access(path, os.W_OK))
    return Address(f"unix://{next(usable, DOCKER)}")


def _usual_sockets() -> list[str]:
    """Root takes another user's engine only for the user who ran sudo: an engine says which files to read."""
    uid = os.environ.get("SUDO_UID", "") if os.geteuid() == 0 else ""
    own = f"/run/user/{uid or os.geteuid()}"
    own = own if uid else os.environ.get("XDG_RUNTIME_DIR") or own
    return [DOCKER, PODMAN, f"{own}/docker.sock", f"{own}/podman/podman.sock"]


@cache
def ssh_tunnel(url: str) -> str:
    """A local socket's URL. Each connection to it runs what the docker command runs for an ssh:// address.

    The library's own way needs paramiko, which would add a third to the start-up time of every command.
    """
    try:
        parts = urlsplit(url)
        options = [
            *(["-p", str(parts.port)] if parts.port else []),
            *(["-l", parts.username] if parts.username else []),
        ]
    except ValueError as error:
        raise EngineError(f"{url!r} is not an address such as ssh://user@host: {error}") from None
    if not parts.hostname or parts.path.strip("/"):
        raise EngineError(f"{url!r} is not an address such as ssh://user@host")
    command = ["ssh", "-T", *options, "--", parts.hostname, "docker", "system", "dial-stdio"]
    folder, listener = tempfile.TemporaryDirectory(prefix="agentstated-"), socket.socket(socket.AF_UNIX)
    listener.bind(path := f"{folder.name}/ssh.sock")
    listener.listen()

    def relay(connection: socket.socket) -> None:
        with suppress(OSError):
            with connection:
                ssh = subprocess.Popen(command, stdin=connection.fileno(), stdout=connection.fileno())
            ssh.wait()

    def accept() -> None:
        with folder, listener:
            while True:
                threading.Thread(target=relay, args=listener.accept()[:1], name="ssh", daemon=True).start()

    threading.Thread(target=accept, name="ssh", daemon=True).start()
    return f"unix://{path}"
