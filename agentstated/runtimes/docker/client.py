"""The connection to Docker, with its failures turned into ours."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from http.client import HTTPException
from typing import Any

import docker
import requests
import urllib3
from docker.errors import APIError, DockerException, NotFound

from agentstated.errors import EngineError, NotFoundError, RemovedError

TIMEOUT = 60
# Every command that we run in a container carries this word, so that its events can be told from others.
OWN_EXEC = "agentstated-session"
# How the name of each container that we make for ourselves begins. Listings and events leave those out.
OWN_CONTAINER = "agentstated-image-"
DELETED = 2
BROKEN = (DockerException, requests.RequestException, urllib3.exceptions.HTTPError, HTTPException)


class RejectedError(EngineError):
    """Docker answered, and the answer was no."""

    def __init__(self, doing: str, explanation: str) -> None:
        super().__init__(f"Docker refused to {doing}: {explanation}")
        self.explanation = explanation


def _unreachable(address: str, error: BaseException) -> EngineError:
    while deeper := error.__cause__ or error.__context__:
        error = deeper
    reason = " ".join(str(getattr(error, "strerror", None) or error).split())
    if isinstance(error, PermissionError):
        advice = "run as root or as a member of the docker group"
    else:
        advice = "check that it is running, or set DOCKER_HOST"
    return EngineError(f"cannot reach Docker at {address}: {reason}; {advice}")


class Api:
    def __init__(self) -> None:
        self.address = os.environ.get("DOCKER_HOST") or "its default socket"
        try:
            self.client: Any = docker.from_env(timeout=TIMEOUT).api
        except (*BROKEN, OSError, ValueError, ImportError) as error:
            raise _unreachable(self.address, error) from None
        adapter = self.client.get_adapter(self.client.base_url)
        # None for an engine that is reached over the network.
        self.socket_path: str | None = getattr(adapter, "socket_path", None)
        if self.socket_path:
            # Looking up proxies costs more than the request.
            self.client.trust_env = False

    @contextmanager
    def calling(self, doing: str, container: str = "") -> Iterator[Any]:
        try:
            yield self.client
        except APIError as error:
            if container and isinstance(error, NotFound):
                raise NotFoundError(f"there is no container {container!r}: see `docker ps -a`") from None
            raise RejectedError(doing, " ".join(str(error.explanation or error).split())) from None
        except BROKEN as error:
            raise _unreachable(self.address, error) from None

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

    def top(self, container: str) -> list[dict[str, str]]:
        """Its processes as the engine's `ps` shows them; none if it is not running."""
        try:
            with self.calling("list a container's processes", container) as client:
                table = client.top(container)
        except (RejectedError, NotFoundError):
            return []
        return [dict(zip(table["Titles"], row, strict=False)) for row in table.get("Processes") or ()]
