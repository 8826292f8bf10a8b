"""The connection to an engine that speaks Docker's API, with its failures turned into ours."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from http.client import HTTPException
from typing import Any

import docker
import requests
import urllib3
from docker.constants import MINIMUM_DOCKER_API_VERSION
from docker.errors import APIError, DockerException, NotFound

from agentstated.errors import EngineError, NotFoundError, RemovedError
from agentstated.runtimes.docker import address
from agentstated.runtimes.docker.server_process import SocketUnit

TIMEOUT = 60
# Every command that we run in a container carries this word, so that its events can be told from others.
OWN_EXEC = "agentstated-session"
# How the name of each container that we make for ourselves begins. Listings and events leave those out.
OWN_CONTAINER = "agentstated-image-"
DELETED = 2
BROKEN = (DockerException, requests.RequestException, urllib3.exceptions.HTTPError, HTTPException)


class RejectedError(EngineError):
    """The engine answered, and the answer was no."""

    def __init__(self, engine: str, doing: str, explanation: str) -> None:
        super().__init__(f"{engine} refused to {doing}: {explanation}")
        self.explanation = explanation


def _client(url: str, tls: Any, version: str) -> Any:
    client = docker.APIClient(url, version, TIMEOUT, tls)
    # Looking up proxies costs more than a local request.
    client.trust_env = "unix://" not in url
    return client


class Api:
    def __init__(self) -> None:
        self.name = "Docker"
        self.is_podman = False
        self.socket_unit = SocketUnit(None)
        self._found = address.find()
        self.address, self.socket_path = self._found.url, self._found.socket_path
        self.connect()

    def connect(self) -> None:
        """Agree on an API version. An upgraded engine may refuse the last one."""
        found = self._found
        self._require_running()
        url = address.ssh_tunnel(found.url) if found.url.startswith("ssh://") else found.url
        try:
            # Podman takes a quarter of a second to answer /version, which the library would ask.
            with _client(url, found.tls, MINIMUM_DOCKER_API_VERSION) as first:
                answer = first.get(f"{first.base_url}/_ping", timeout=TIMEOUT)
                answer.raise_for_status()
            self.client: Any = _client(url, found.tls, answer.headers.get("Api-Version", "auto"))
        except (*BROKEN, OSError, ValueError) as error:
            raise self._unreachable(error) from None
        self.is_podman = "Libpod-Api-Version" in answer.headers
        self.name = "Podman" if self.is_podman else "Docker"
        self.socket_unit = SocketUnit(None)
        self._remapped: tuple[int, int] | None = None

    def _require_running(self) -> None:
        if self.socket_unit.would_start_engine:
            raise EngineError(f"cannot reach Docker at {self.address}: it has been stopped")

    def _unreachable(self, error: BaseException) -> EngineError:
        while deeper := error.__cause__ or error.__context__:
            error = deeper
        reason = " ".join(str(getattr(error, "strerror", None) or error).split())
        if isinstance(error, PermissionError):
            advice = "run as root or as a member of the docker group"
        else:
            advice = "check that it (or podman.socket) is running, or set DOCKER_HOST"
        return EngineError(f"cannot reach {self.name} at {self.address}: {reason}; {advice}")

    @contextmanager
    def calling(self, doing: str, container: str = "") -> Iterator[Any]:
        self._require_running()
        try:
            yield self.client
        except APIError as error:
            if container and isinstance(error, NotFound):
                raise NotFoundError(f"there is no container {container!r}: see `docker ps -a`") from None
            raise RejectedError(self.name, doing, " ".join(str(error.explanation or error).split())) from None
        except BROKEN as error:
            raise self._unreachable(error) from None

    def url(self, path: str) -> str:
        return f"{self.client.base_url}/v{self.client.api_version}{path}"

    def listing(self, **filters: str) -> list[dict[str, Any]]:
        """Docker answers this without waiting for a container's lock, unlike `inspect`."""
        with self.calling("list containers") as client:
            return list(client.containers(all=True, filters=filters))

    def statuses(self, **filters: str) -> dict[str, str]:
        return {found["Id"]: found["State"] for found in self.listing(**filters)}

    def is_whole(self, container: str) -> bool:
        """Whether none of its files has been removed yet: Docker publishes "removing" before it begins."""
        return self.statuses(id=container).get(container, "dead") not in ("removing", "dead")

    def before_mounting(self, container: str) -> None:
        """Call this right before each call for which Docker mounts the container's files.

        Docker does so even while it deletes them. The removal then fails, and the container is left dead.
        """
        try:
            with self.calling("describe a container", container) as client:
                found = client.inspect_container(container)
            status = found["State"]["Status"]
            going = status in ("removing", "dead") or (
                status == "exited" and found["HostConfig"]["AutoRemove"]
            )
        except NotFoundError:
            going = True
        if going:
            raise RemovedError("the container was removed before its last files were read")

    def changes(self, container: str) -> dict[str, int]:
        """The paths of the root filesystem that differ from the image, and how."""
        self.before_mounting(container)
        with self.calling("compare a container with its image", container) as client:
            return {change["Path"]: change["Kind"] for change in client.diff(container) or ()}

    def container_ids(self, uid: int, gid: int) -> tuple[int, int]:
        """With userns-remap, a download names its owners as the host does. An upload does not."""
        if max(uid, gid) < 1 << 16 or self.is_podman:
            return uid, gid
        root_uid, root_gid = self.root_ids
        return uid - root_uid if uid >= root_uid else uid, gid - root_gid if gid >= root_gid else gid

    @property
    def root_ids(self) -> tuple[int, int]:
        """The host's ids for a container's root, under a rootful Docker."""
        if self._remapped is None:
            with self.calling("describe itself") as client:
                info = client.info()
            # Only the name of its data folder tells which ids the containers' root has.
            root = re.search(r"/(\d+)\.(\d+)$", info["DockerRootDir"])
            remaps = "name=userns" in (info.get("SecurityOptions") or ())
            self._remapped = (int(root[1]), int(root[2])) if root and remaps else (0, 0)
        return self._remapped

    def top(self, container: str) -> list[dict[str, str]]:
        """Its processes as the engine's `ps` shows them; none if it is not running."""
        try:
            with self.calling("list a container's processes", container) as client:
                table = client.top(container)
        except (RejectedError, NotFoundError):
            return []
        return [dict(zip(table["Titles"], row, strict=False)) for row in table.get("Processes") or ()]
