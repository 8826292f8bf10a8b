"""A real Kubernetes of one node: containerd from Debian, and the rest from conda-forge. It needs no registry.

As a program, this module only downloads those.
"""

import ctypes
import json
import os
import secrets
import shutil
import signal
import ssl
import subprocess
import sys
import tempfile
import urllib.error
import urllib.request
from contextlib import ExitStack, suppress
from pathlib import Path

from tests.rig import cluster_images, node, packages
from tests.rig.host import PATH
from tests.rig.model import CLONE_NEWNET
from tests.rig.waiting import until

CONDA_PACKAGES = (
    *(f"kubernetes-{part}=1.34" for part in ("server", "node", "client")),
    *("kubernetes-helm", "etcd", "cni-plugins"),
)
# Its containerd is 2.1 or later.
SUITE = "forky"


def lacking():
    """Why this machine cannot start a cluster, or None if it can."""
    if os.geteuid():
        return "it needs root"
    if "memory" not in node.hierarchies():
        return "it needs the cgroup controllers mounted as cgroup v1"
    needed = ["ip", "nsenter", "openssl", "minio", *([] if _programs_folder().exists() else ["micromamba"])]
    missing = [name for name in needed if not (shutil.which(name) or shutil.which(name, path=PATH))]
    return f"{missing[0]} is not installed" if missing else None


def _programs_folder():
    return Path(os.environ.get("RIG_CACHE", packages.DEFAULT_CACHE)).resolve() / "kubernetes"


def programs():
    """The folder with Kubernetes, etcd, Helm and the network plugins. The first call downloads them."""
    if not ((folder := _programs_folder()) / "bin/kubelet").exists():
        create = ["micromamba", "create", "--yes", "--quiet", "--override-channels", "-c", "conda-forge"]
        subprocess.run([*create, "--prefix", folder, *CONDA_PACKAGES], check=True, stdout=subprocess.DEVNULL)
    return folder


class Cluster:
    """While it is up, the calling thread is in the node's network, and so is all that this thread starts."""

    def __enter__(self):
        with ExitStack() as stack:
            self._start(stack)
            self._resources = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._resources.close()

    def _start(self, stack):
        debian, self._programs = packages.unpacked(SUITE), programs()
        self.folder = Path(tempfile.mkdtemp(prefix="cluster-", dir="/tmp"))
        self._write_credentials()
        supervisor = subprocess.Popen(
            [sys.executable, "-I", node.__file__, "supervise", self.folder, debian, self._programs],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={"PATH": PATH},
            start_new_session=True,
        )
        stack.callback(supervisor.communicate)
        assert supervisor.stdout.readline(), "the node could not be set up; the cause is on stderr"
        (self.pid,) = _children(*_children(supervisor.pid))
        outside = stack.enter_context(open("/proc/thread-self/ns/net"))  # noqa: SIM115
        with open(f"/proc/{self.pid}/ns/net") as inside:
            _join(inside)
        stack.callback(_join, outside)
        for archive in cluster_images.write_all(self.folder, debian):
            until(self.path("/run/containerd/containerd.sock").exists)
            self.run("ctr", "--namespace=k8s.io", "images", "import", "--local", archive)
            archive.unlink()
        until(self._is_ready, 240, "the cluster")

    def _write_credentials(self):
        names = f"subjectAltName=IP:{node.ADDRESS},IP:{node.SERVICE_ADDRESS}"
        certificate = ["req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=rig", "-addext", names]
        command = ["openssl", *certificate, "-keyout", "key", "-out", "cert"]
        subprocess.run(command, cwd=self.folder, check=True, capture_output=True)
        self._token = secrets.token_hex(16)
        (self.folder / "tokens").write_text(f"{self._token},admin,admin,system:masters\n")
        server = {"server": f"https://{node.ADDRESS}", "certificate-authority": str(self.folder / "cert")}
        settings = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "rig", "cluster": server}],
            "users": [{"name": "rig", "user": {"token": self._token}}],
            "contexts": [{"name": "rig", "context": {"cluster": "rig", "user": "rig"}}],
            "current-context": "rig",
        }
        (self.folder / "kubeconfig").write_text(json.dumps(settings))
        trusting = urllib.request.HTTPSHandler(
            context=ssl.create_default_context(cafile=self.folder / "cert")
        )
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), trusting)

    def _is_ready(self):
        with suppress(OSError, AssertionError):
            found = self.api("GET", f"/api/v1/nodes/{node.NAME}")
            has_account = self.api("GET", "/api/v1/namespaces/default/serviceaccounts/default")
            return found and has_account and not found["spec"].get("taints")
        return False

    def api(self, method, path, body=None):
        """The API server's answer, or None where it has no such thing."""
        headers = {"Authorization": f"Bearer {self._token}", "Content-Type": "application/json"}
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(f"https://{node.ADDRESS}{path}", data, headers, method=method)
        try:
            with self._opener.open(request, timeout=60) as answer:
                text = answer.read().decode(errors="replace")
                return json.loads(text) if answer.headers.get_content_subtype() == "json" else text
        except urllib.error.HTTPError as error:
            assert error.code == 404, f"{method} {path} gave {error.code}: {error.read()}"
            return None

    def run(self, *command, input=""):
        """Run a program on the node, where kubectl, helm and ctr work, and return what it printed."""
        env = {"PATH": f"{self._programs}/bin:{PATH}", "KUBECONFIG": self.folder / "kubeconfig"}
        enter = ["nsenter", f"--target={self.pid}", "--mount", "--net", "--pid"]
        done = subprocess.run(
            [*enter, *command], env=env | {"HOME": self.folder}, input=input, capture_output=True, text=True
        )
        assert done.returncode == 0, f"{command} gave {done.returncode}: {done.stdout}{done.stderr}"
        return done.stdout

    def restart(self, service):
        """End one of the node's own programs, such as containerd. The node starts it again."""
        for loop in _children(self.pid):
            if service in Path(f"/proc/{loop}/cmdline").read_text().split("\0")[4:5]:
                os.kill(_children(loop)[0], signal.SIGTERM)

    def path(self, inside):
        """Where a path of the node can be reached from outside it."""
        return Path(f"/proc/{self.pid}/root{inside}")


def _children(pid):
    return [int(child) for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]


def _join(namespace):
    if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), "cannot change the network namespace")


if __name__ == "__main__":
    packages.unpacked(SUITE)
    programs()
