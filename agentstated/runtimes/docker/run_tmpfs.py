"""A tmpfs that outlasts its container, so that `run` can fill it before the start and read it after the end.

It is given to the container as an anonymous volume of type tmpfs, which the engine keeps mounted while any
container uses it. A second container, the keeper, does nothing but use it. The keeper reads our pipe, so it
ends when we do, and its memory is then freed like that of any tmpfs.
"""

import posixpath
import subprocess
import tarfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import TYPE_CHECKING

from agentstated.errors import EngineError, Error
from agentstated.runtimes import labels
from agentstated.runtimes.container import Container, Mount, short_id
from agentstated.runtimes.docker.run_args import Tmpfs

if TYPE_CHECKING:
    from agentstated.runtimes.docker.client import Api

_KEEPER = (
    *("--rm", "--interactive", "--entrypoint=cat", "--user=0", "--workdir=/", "--no-healthcheck"),
    *("--network=none", "--cap-drop=all", "--security-opt=no-new-privileges", "--log-driver=none"),
    f"--label={labels.ENABLE}=false",
)


@contextmanager
def keeping(
    api: "Api",
    spawn: Callable[..., subprocess.Popen[bytes]],
    container: str,
    mounts: Sequence[Tmpfs],
    limits: Sequence[str],
) -> Iterator[None]:
    """The keeper runs a program of the container's image, so it gets the container's `limits` too."""
    with api.calling("describe a container", container) as client:
        found = client.inspect_container(container)
    volumes = {posixpath.normpath(mount["Destination"]): mount.get("Name") for mount in found["Mounts"]}
    places = {f"agentstated-tmpfs-{number}": mount for number, mount in enumerate(mounts)}
    name = f"agentstated-tmpfs-{short_id(container)}"
    flags = [f"--volume={volumes[mount.path]}:/{place}:nocopy" for place, mount in places.items()]
    words = ["run", f"--name={name}", *_KEEPER, *limits, *flags, found["Image"]]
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
                f"cannot keep the tmpfs at {mounts[0].path}, which takes `cat` in the image: "
                f"mount a volume there instead ({said})"
            )
        with api.calling("prepare a tmpfs", name) as client:
            # Mount options name owners as the host does. An upload names them as the container does.
            client.put_archive(name, "/", _folders(places))
        yield
    finally:
        # It must be gone before the container goes, or the volumes would stay. It also removes itself.
        with suppress(Error), api.calling("remove a container", name) as client:
            client.remove_container(name, v=True, force=True)
        keeper.kill()
        keeper.communicate()


def described(api: "Api", container: Container) -> Container:
    """A volume of type tmpfs is a volume only for as long as its keeper runs."""

    def mount_as_it_is(mount: Mount) -> Mount:
        if mount.type != "volume" or len(mount.source) != 64:
            return mount
        with api.calling("describe a volume") as client:
            options = client.inspect_volume(mount.source).get("Options") or {}
        if options.get("type") != "tmpfs":
            return mount
        users = api.statuses(volume=mount.source)
        held = any(state == "running" for user, state in users.items() if user != container.id)
        return replace(mount, type="volume" if held else "tmpfs", shared=False, seeded=False)

    return replace(container, mounts=tuple(map(mount_as_it_is, container.mounts)))


def _folders(places: dict[str, Tmpfs]) -> bytes:
    headers = []
    for name, mount in places.items():
        entry = tarfile.TarInfo(name)
        entry.type, entry.mtime = tarfile.DIRTYPE, int(time.time())
        entry.mode, entry.uid, entry.gid = mount.mode, mount.uid, mount.gid
        headers.append(entry.tobuf())
    return b"".join(headers) + bytes(2 * tarfile.BLOCKSIZE)
