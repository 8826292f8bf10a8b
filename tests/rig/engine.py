"""The docker command, and private engines of each kind that the product supports."""

import json
import os
import shutil
import socket
import subprocess
from dataclasses import dataclass, field

from tests.rig import packages
from tests.rig.host import PATH, USER, Host
from tests.rig.processes import Background

# These suit a host without systemd.
PODMAN_SETTINGS = """\
[containers]
default_ulimits = []
pids_limit = 0
log_driver = "k8s-file"

[engine]
runtime = "crun"
cgroup_manager = "cgroupfs"
events_logger = "file"
"""


def docker(*args, host=None, input=None, check=True, timeout=150):
    """Run the docker command. Output is bytes."""
    command = ["docker", *(["--host", host] if host else []), *map(str, args)]
    done = subprocess.run(command, input=input or b"", capture_output=True, timeout=timeout, check=False)
    assert not check or done.returncode == 0, f"{command} gave {done.returncode}: {done.stdout + done.stderr}"
    return done


@dataclass(frozen=True)
class Kind:
    podman: bool = False
    rootless: bool = False
    # The machine's own dockerd, in place of the unpacked one.
    installed: bool = False
    settings: dict = field(default_factory=dict)


KINDS = {
    "docker": Kind(settings={"storage-driver": "overlay2"}),
    "docker-containerd": Kind(settings={"features": {"containerd-snapshotter": True}}),
    "docker-userns": Kind(settings={"userns-remap": USER}),
    "docker-rootless": Kind(rootless=True),
    "podman": Kind(podman=True),
    "podman-rootless": Kind(podman=True, rootless=True),
    "docker-installed": Kind(installed=True),
}


def lacking(kind="docker"):
    """Why this machine cannot start an engine of that kind, or None if it can."""
    if os.geteuid():
        return "it needs root"
    for program in ("ip", "nsenter", "setpriv", *(["dockerd"] if KINDS[kind].installed else [])):
        if not shutil.which(program, path=PATH):
            return f"{program} is not installed"
    if not KINDS[kind].installed and not os.path.exists(packages.KEYRING):
        return "the engines are Debian's packages, and debian-archive-keyring is not installed"
    return None


class PrivateEngine:
    """An engine with no images, on a `Host` of its own. It needs root."""

    def __init__(self, kind="docker", *, for_user=False, **settings):
        """`for_user` is the host's, and a rootless engine implies it. The rest are daemon.json settings."""
        self.name, self.kind = kind, KINDS[kind]
        unpacked = None if self.kind.installed else packages.unpacked()
        self.machine = Host(unpacked, for_user=for_user or self.kind.rootless)
        self.folder = self.machine.folder
        self._socket = self.machine.home / "engine.sock"
        self.host = f"unix://{self._socket}"
        self.env = {"DOCKER_HOST": self.host}
        self._command = self._podman() if self.kind.podman else self._dockerd(settings)
        self._process = None

    def prefix(self, *, as_user=False):
        """What to put before a command to run it beside the engine, as root or as the engine's own user."""
        return self.machine.prefix(as_user=as_user)

    def start(self):
        command = [*self.prefix(as_user=self.kind.rootless), *self._command]
        self._process = Background(command, self.folder / "log", env={"PATH": PATH}, cwd="/")
        self._process.wait_until(self._answers)
        # dockerd 28 panics in /version if RootlessKit answers that it has no network driver.
        (self.machine.home / "rootlesskit/api.sock").unlink(missing_ok=True)
        return self

    def stop(self):
        self._process.stop()

    def kill(self):
        self._process.kill()

    def restart(self):
        self.stop()
        self.start()

    def log(self):
        return self._process.log()

    def close(self):
        self.machine.close()
        if self._process:
            self._process.kill()

    def __enter__(self):
        try:
            return self.start()
        except BaseException:
            self.close()
            raise

    def __exit__(self, *_):
        self.close()

    def _answers(self):
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(60)
            try:
                connection.connect(str(self._socket))
                connection.sendall(b"GET /_ping HTTP/1.0\r\nHost: engine\r\n\r\n")
                return b" 200 " in connection.recv(64)
            except (FileNotFoundError, ConnectionError):
                return False

    def _dockerd(self, settings):
        defaults = {"hosts": [self.host], "bridge": "none", "iptables": False, "ip6tables": False}
        if not self.kind.rootless:
            # The paths that the engine reports then mean the same outside its host.
            defaults["data-root"] = f"{self.folder}/data"
            # For a container that mounts the socket from its usual place, on the engine's host.
            defaults["hosts"].append("unix:///run/docker.sock")
        chosen = {name.replace("_", "-"): value for name, value in settings.items()}
        file = self.folder / "daemon.json"
        file.write_text(json.dumps(defaults | {"shutdown-timeout": 2} | self.kind.settings | chosen))
        rootlesskit = ["rootlesskit", f"--state-dir={self.machine.home}/rootlesskit"]
        rootlesskit += ["--copy-up=/etc", "--copy-up=/run"]
        return [*(rootlesskit if self.kind.rootless else []), "dockerd", "--config-file", file]

    def _podman(self):
        self.machine.write("/etc/containers/containers.conf", PODMAN_SETTINGS)
        self.machine.write("/etc/containers/policy.json", '{"default": [{"type": "insecureAcceptAnything"}]}')
        return ["podman", "system", "service", "--time=0", self.host]
