"""A tmpfs that outlasts its container, so that `run` can fill it before the start and read it after the end.

It is given to the container as a volume of type tmpfs, which the engine keeps mounted while any
container uses it. A second container, the keeper, does nothing but use it. The keeper reads our pipe, so it
ends when we do, and its memory is then freed like that of any tmpfs.
"""

import os
import re
import subprocess
import tarfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import TYPE_CHECKING

from agentstated.errors import EngineError, Error
from agentstated.runtimes import labels
from agentstated.runtimes.container import Container, Mount, short_id
from agentstated.runtimes.docker.run.run_args import Tmpfs
from agentstated.settings import DAY

if TYPE_CHECKING:
    from agentstated.runtimes.docker.client import Api

# A volume's name tells when it was made. One that is still unused after a day was left by a killed `run`.
_PREFIX = "agentstated-tmpfs-"
_VOLUME = re.compile(_PREFIX + r"(\d+)-[0-9a-f]{16}-\d+")
_REMOVAL = 10
_KEEPER = (
    *("--rm", "--interactive", "--entrypoint=cat", "--user=0", "--workdir=/", "--no-healthcheck"),
    *("--network=none", "--cap-drop=all", "--security-opt=no-new-privileges", "--log-driver=none"),
    f"--label={labels.ENABLE}=false",
)


def new_prefix() -> str:
    return f"{_PREFIX}{int(time.time())}-{os.urandom(8).hex()}-"


def create_volumes(api: "Api", volumes: Mapping[str, Tmpfs]) -> None:
    # A tmpfs of Docker's is noexec unless it says otherwise, and one of Podman's is not.
    usual = ("nosuid", "nodev") if api.is_podman else ("nosuid", "nodev", "noexec")
    with api.calling("make a tmpfs") as client:
        unused = [found["Name"] for found in client.volumes({"dangling": True})["Volumes"] or ()]
        for name, tmpfs in volumes.items():
            kept = (option for option in usual if option.removeprefix("no") not in tmpfs.options)
            options = {"type": "tmpfs", "device": "tmpfs", "o": ",".join((*kept, *tmpfs.options))}
            client.create_volume(name, "local", options)
    matches = filter(None, map(_VOLUME.fullmatch, unused))
    remove_volumes(api, [match[0] for match in matches if time.time() - int(match[1]) > DAY])


def remove_volumes(api: "Api", names: Iterable[str]) -> None:
    for name in names:
        # The engine refuses while a container that was kept has it. By then it holds nothing.
        with suppress(Error), api.calling("remove a tmpfs") as client:
            client.remove_volume(name)


@contextmanager
def keeping(
    api: "Api",
    spawn: Callable[..., subprocess.Popen[bytes]],
    container: str,
    volumes: Mapping[str, Tmpfs],
    limits: Sequence[str],
) -> Iterator[None]:
    """The keeper runs a program of the container's image, so it gets the container's `limits` too."""
    with api.calling("describe a container", container) as client:
        image = client.inspect_container(container)["Image"]
    name, flags = _PREFIX + short_id(container), [f"--volume={volume}:/{volume}:nocopy" for volume in volumes]
    words = ["run", f"--name={name}", *_KEEPER, *limits, *flags, image]
    keeper = spawn(words, bufsize=0, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    try:
        assert keeper.stdin
        assert keeper.stdout
        assert keeper.stderr
        with suppress(BrokenPipeError):
            keeper.stdin.write(b"\n")
        if not keeper.stdout.read(1):
            said = keeper.stderr.read(1000).decode(errors="replace").strip().partition("\n")[0]
            raise EngineError(
                f"cannot keep a tmpfs, which takes `cat` in the image: mount a volume instead ({said})"
            )
        with api.calling("prepare a tmpfs", name) as client:
            # Mount options name owners as the host does. An upload names them as the container does.
            client.put_archive(name, "/", _folders(volumes))
        yield
    finally:
        # The volumes cannot go until it has gone. It removes itself, unless it never started.
        with suppress(Error), api.calling("stop a container", name) as client:
            client.kill(name)
            client.wait(name, _REMOVAL, "removed")
        with suppress(Error), api.calling("remove a container", name) as client:
            client.remove_container(name, v=True)
        keeper.kill()
        keeper.communicate()


def described(api: "Api", container: Container) -> Container:
    """Such a volume keeps its content only for as long as its keeper runs. After that it is a plain tmpfs."""

    def mount_as_it_is(mount: Mount) -> Mount:
        if mount.type != "volume" or not _VOLUME.fullmatch(mount.source):
            return mount
        users = api.statuses(volume=mount.source)
        kept = any(state == "running" for user, state in users.items() if user != container.id)
        return replace(mount, type="volume" if kept else "tmpfs", shared=False, seeded=False)

    return replace(container, mounts=tuple(map(mount_as_it_is, container.mounts)))


def _folders(volumes: Mapping[str, Tmpfs]) -> bytes:
    headers = []
    for name, mount in volumes.items():
        entry = tarfile.TarInfo(name)
        entry.type, entry.mtime = tarfile.DIRTYPE, int(time.time())
        entry.mode, entry.uid, entry.gid = mount.mode, mount.uid, mount.gid
        headers.append(entry.tobuf())
    return b"".join(headers) + bytes(2 * tarfile.BLOCKSIZE)
