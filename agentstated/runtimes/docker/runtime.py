"""The `Runtime` for Docker, and for Podman through the same API."""

import re
import threading
import time
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from weakref import WeakValueDictionary

from agentstated.errors import EngineError, NotFoundError
from agentstated.logs import log
from agentstated.runtimes.access import Access, FetchedImage
from agentstated.runtimes.base import EarlyAttach, ExitDelay, IsAgent, Reach
from agentstated.runtimes.container import Container, State
from agentstated.runtimes.docker.client import OWN_CONTAINER, Api, RejectedError
from agentstated.runtimes.docker.events import DockerEvents
from agentstated.runtimes.docker.images import ImageConfigs
from agentstated.runtimes.docker.inspect import describe, state_of
from agentstated.runtimes.docker.run import run_tmpfs
from agentstated.runtimes.docker.run.run_args import Arguments
from agentstated.runtimes.docker.run.run_cli import CliLauncher
from agentstated.runtimes.docker.server_process import ServerProcess, SocketUnit, server_process
from agentstated.runtimes.docker.signals import DockerSignals
from agentstated.runtimes.events import Events
from agentstated.runtimes.freezer import Freezer
from agentstated.runtimes.labels import RUNNER
from agentstated.runtimes.launcher import Launcher
from agentstated.runtimes.procfs import early_attach, user_namespace
from agentstated.runtimes.procfs.access import DirectAccess
from agentstated.runtimes.procfs.exit_delay import OutputStreams, PoststopHook
from agentstated.runtimes.procfs.pinned_process import SANDBOXES, PinnedProcess, UnreachableError
from agentstated.runtimes.procfs.process_table import ProcessTable, conmon_options
from agentstated.runtimes.workspace import own_labels, workspace_of
from agentstated.settings import AccessMode

# How long an engine may go on calling a container running after its last process has gone.
EXIT_LAG = 3.0
# A container that was made to read an image, and is this many seconds old, was left by a crash.
LEFT_OVER = 600
REFERENCE = re.compile(r"/?[A-Za-z0-9][\w.-]*", re.ASCII)


class DockerRuntime:
    def __init__(self, host_id: str, is_agent: IsAgent | None = None, state_dir: str | None = None) -> None:
        self.host_id, self._is_agent = host_id, is_agent
        self._api = Api()
        self._table = ProcessTable()
        self._attached: WeakValueDictionary[str, DirectAccess] = WeakValueDictionary()
        self._images = ImageConfigs(self._api, Path(state_dir, "images") if state_dir else None)
        self._report_once = lru_cache(1024)(self._report_ignored)
        self._subscribed = False
        self._server: ServerProcess | None = None

    @property
    def name(self) -> str:
        return self._api.name

    @property
    def early_attach(self) -> EarlyAttach | None:
        return self._attach_at_start if self._api.socket_path else None

    @property
    def exit_delay(self) -> ExitDelay | None:
        if not self._api.socket_path:
            return None
        return PoststopHook() if self._api.is_podman else OutputStreams()

    def reach(self) -> Reach:
        if server := self._server:
            if user_namespace.can_join(server.pid):
                return Reach.AFTER_EXEC
            if user_namespace.is_out_of_reach(server.pid):
                return Reach.FROM_A_NEW_PROCESS
        return Reach.BEST

    def version(self) -> str:
        with self._api.calling("tell its version") as client:
            return str(client.version()["Version"])

    def containers(self, label: str | None = None) -> dict[str, State]:
        states, listed = {}, self._api.listing(label=label) if label else self._api.listing()
        self._images.keep_only({found["ImageID"] for found in listed})
        for found in listed:
            if not any(name.startswith(f"/{OWN_CONTAINER}") for name in found["Names"] or ()):
                states[found["Id"]] = state_of(found["State"])
            elif found["State"] == "created" and time.time() - found["Created"] > LEFT_OVER:
                with suppress(NotFoundError, RejectedError):
                    self.remove(found["Id"])
        return states

    def events(self, label: str | None = None) -> Events:
        if self._subscribed:
            self._api.connect()
        self._subscribed = True
        self._server = server_process(path) if (path := self._api.socket_path) else None
        self._api.socket_unit = SocketUnit(self._server)
        events = DockerEvents(self._api, label)
        if self._api.is_podman and self._api.socket_path:
            from agentstated.runtimes.docker.creations import with_early_creations

            return with_early_creations(self._api, events, label)
        return events

    def inspect(self, ref: str) -> Container:
        if (access := self._attached.get(ref)) and access.holds_engine():
            # The engine would not answer until our own hold ended.
            return replace(access.container, state="stopped", pid=0)
        if not REFERENCE.fullmatch(ref):
            raise NotFoundError(f"{ref!r} is not the name or id of a container: see `docker ps -a`")
        with self._api.calling("describe a container", ref) as client:
            found = client.inspect_container(ref.lstrip("/"))
        image = self._images.get(found["Image"])
        volumes = (mount["Name"] for mount in found.get("Mounts") or () if mount["Type"] == "volume")
        shared = [name for name in volumes if self._api.statuses(volume=name).keys() - {found["Id"]}]
        container = describe(found, image, shared, self.host_id)
        if self._api.is_podman and self._api.socket_path and container.pid:
            # Podman calls every runtime "oci".
            with suppress(OSError, IndexError):
                container = replace(container, runtime=Path(conmon_options(container.pid, "-r")[0]).name)
        if RUNNER in container.labels:
            container = run_tmpfs.described(self._api, container)
        if container.ignored:
            self._report_once(container.name, ", ".join(container.ignored), image is None)
        return container

    def preview(self, container: str) -> Container | None:
        for found in self._api.listing(id=container):
            image = self._images.get(found["ImageID"])
            labels = own_labels(found["Labels"] or {}, image and image["Labels"])
            name = found["Names"][0].lstrip("/")
            workspace = workspace_of(name, labels, {}, self.host_id)
            return Container(container, name, workspace, state="created", labels=labels)
        return None

    def freezer(self, state_dir: str, deadline: float, mode: AccessMode) -> Freezer:
        from agentstated.runtimes.procfs.freezer_supervisor import SignalFreezer

        def out_of_reach(container: Container | None) -> str | None:
            if mode == "exec":
                return "the access setting is exec"
            if not self._api.socket_path:
                return "the engine is reached over the network"
            if container and self.is_sandboxed(container):
                return f"the {container.runtime} runtime hides its processes from the host"
            return None

        folder = ""
        if self._api.is_podman and not out_of_reach(None):
            from agentstated.runtimes.docker.creations import containers_folder

            folder = containers_folder(self._api)
        return SignalFreezer(state_dir, deadline, DockerSignals(self._api), out_of_reach, folder)

    def is_sandboxed(self, container: Container) -> bool:
        return bool(SANDBOXES.search(container.runtime))

    def is_removed(self, container: str) -> bool:
        """Also true once its removal has begun."""
        return not self._api.is_whole(container)

    def finish_removal(self, container: str) -> None:
        """Try again to remove a --rm container, if Docker failed to: our archive calls can cause that."""
        with self._api.calling("describe a container", container) as client:
            found = client.inspect_container(container)
        if found["HostConfig"]["AutoRemove"] and found["State"]["Status"] == "dead":
            self.remove(container)

    def attach(self, container: Container, mode: AccessMode = "auto") -> Access:
        """`Access.container` is newer than the one given if that had ended or restarted meanwhile."""
        deadline = time.monotonic() + EXIT_LAG
        while container.is_live:
            if mode == "exec":
                return self._through_api(container, "the access setting is exec")
            try:
                return self._directly(container)
            except UnreachableError as error:
                reason = str(error)
                dying = error.maybe_dead and time.monotonic() < deadline and not self._api.top(container.id)
            latest = self.inspect(container.id)
            if dying:
                time.sleep(0.01)
            elif latest.pid == container.pid:
                if mode == "direct":
                    raise EngineError(
                        f"no direct access to {container.name}: {reason}; "
                        "run as root on the engine's host, or set access to auto"
                    )
                return self._through_api(latest, reason)
            container = latest
        return self._through_api(container, "the container is not running", host_mounts=mode != "exec")

    def _attach_at_start(self, container: str, mode: AccessMode, over: threading.Event) -> Access | None:
        if mode == "exec":
            return None
        if not (
            caught := early_attach.catch(
                self._table, container, lambda: self.inspect(container), over, self.exit_delay
            )
        ):
            return None
        described, first = caught
        if self.is_sandboxed(described):
            first.close()
            return None
        return self._take_over(described, first)

    def kill(self, container: str, signal: int | str = "KILL") -> None:
        with self._api.calling("signal a container", container) as client:
            client.kill(container, signal)

    def remove(self, container: str) -> None:
        """With its anonymous volumes, as `--rm` would. A running container is refused."""
        with self._api.calling("remove a container", container) as client:
            client.remove_container(container, v=True)

    def wait(self, container: str) -> int:
        """Its exit code, once it is not running. Release its access first."""
        with self._api.calling("wait for a container", container) as client:
            return int(client.wait(container)["StatusCode"])

    def launcher(self, arguments: Arguments) -> Launcher:
        return CliLauncher(self._api, arguments)

    def close(self) -> None:
        self._api.client.close()

    def _directly(self, container: Container) -> Access:
        if not self._api.socket_path:
            raise UnreachableError("the engine is reached over the network")
        if self.is_sandboxed(container):
            raise UnreachableError(f"the {container.runtime} runtime hides its files from the host")
        return self._take_over(container, PinnedProcess(container.id, container.pid, self.exit_delay))

    def _take_over(self, container: Container, first: PinnedProcess) -> Access:
        def fetch_image() -> FetchedImage:
            from agentstated.runtimes.docker.image_fs import ImageFilesystem

            return ImageFilesystem(self._api, container)

        access = DirectAccess(
            container, first, self._table, lambda: self.is_removed(container.id), fetch_image
        )
        self._attached[container.id] = access
        return access

    def _through_api(self, container: Container, reason: str, *, host_mounts: bool = False) -> Access:
        from agentstated.runtimes.docker.exec_access import ExecAccess

        return ExecAccess(self._api, container, reason, self._is_agent, host_mounts=host_mounts)

    @staticmethod
    def _report_ignored(name: str, keys: str, image_gone: bool) -> None:
        why = "its image is gone, and may have set them" if image_gone else "its image has the same values"
        log().warning("ignoring inherited values", container=name, names=keys, reason=why)
