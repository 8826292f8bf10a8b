"""Creates and starts a container through the docker command, which knows every flag and the terminal."""

import io
import os
import signal
import subprocess
import tarfile
import time
from collections.abc import Callable, Sequence
from typing import Any

from agentstated.errors import EngineError
from agentstated.runtimes.docker.client import Api
from agentstated.runtimes.docker.run_args import Arguments, Tmpfs

# What `docker run` exits with when Docker itself fails.
DOCKER_FAILED = 125
_CREATION = 2.0


def use_context() -> None:
    """Point the library at the engine that the docker command uses: only the command knows of contexts."""
    if os.environ.get("DOCKER_HOST"):
        return
    from docker.utils.config import load_general_config

    if (
        os.environ.get("DOCKER_CONTEXT") or load_general_config().get("currentContext", "default")
    ) != "default":
        asked = _docker(
            ["context", "inspect", "--format", "{{.Endpoints.docker.Host}}"], stdout=subprocess.PIPE
        )
        address = os.fsdecode(asked.communicate()[0]).strip()
        if not address.startswith("unix://"):
            raise EngineError("Docker's current context is not a local engine: set DOCKER_HOST to it")
        os.environ["DOCKER_HOST"] = address


def create(arguments: Arguments, cancelled: Callable[[], bool]) -> str | None:
    """The new container's id. None if it was cancelled, or once Docker has said why there is none."""
    words = ["create", *arguments.for_create()]
    with _docker(words, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, start_new_session=True) as client:
        while client.poll() is None:
            # A pull is cut short. A mere creation may finish, so that its container is known and removed.
            asked = cancelled()
            try:
                client.wait(_CREATION)
            except subprocess.TimeoutExpired:
                if asked:
                    client.kill()
        printed = client.communicate()[0].split()
    return printed[-1].decode() if printed else None


def set_up_volumes(container: str, mounts: Sequence[Tmpfs]) -> None:
    """Give each volume the owner and mode of the tmpfs that it stands in for."""
    with Api().calling("prepare a volume", container) as client:
        for mount in sorted(mounts):
            # Docker skips an entry named ".", and applies "/" to the folder itself.
            entry = tarfile.TarInfo("/")
            entry.type, entry.mtime = tarfile.DIRTYPE, int(time.time())
            entry.mode, entry.uid, entry.gid = mount.mode, mount.uid, mount.gid
            client.put_archive(
                container, mount.path, io.BytesIO(entry.tobuf() + bytes(2 * tarfile.BLOCKSIZE))
            )


def start(container: str, arguments: Arguments) -> subprocess.Popen[bytes]:
    """Start it, joined to our own streams."""
    attached = {name.lower() for name in arguments.values("--attach")}
    flags = ["--attach", *(f"--detach-keys={keys}" for keys in arguments.values("--detach-keys"))]
    flags += ["--interactive"] * arguments.switch("--interactive")
    muted = {name: subprocess.DEVNULL for name in ("stdout", "stderr") if attached and name not in attached}
    # In our process group it would pass on a Ctrl-C too, and the container would get two.
    client = _docker(["start", *flags, container], start_new_session=True, **muted)
    if arguments.switch("--tty"):
        signal.signal(signal.SIGWINCH, lambda number, _: client.send_signal(number))
    return client


def _docker(words: list[str], **options: Any) -> subprocess.Popen[bytes]:
    try:
        return subprocess.Popen(["docker", *words], **options)
    except FileNotFoundError:
        raise EngineError("`run` needs the docker command: install it, or add it to PATH") from None
