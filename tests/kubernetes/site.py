"""The chart, installed in both forms on a cluster with MinIO and a scripted model, and pods that use it."""

import base64
import copy
import http.client
import json
import secrets
import shlex
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import yaml

from agentstated.redact.keyring import write_key
from tests.rig import images, node, servers
from tests.rig.agents import Stored
from tests.rig.cluster import Cluster
from tests.rig.cluster_images import AGENT_IMAGE, PRODUCT_IMAGE
from tests.rig.host import PROJECT
from tests.rig.model import Model, claude_binary
from tests.rig.product import Cli
from tests.rig.waiting import until

CHART = PROJECT / "deploy/kubernetes"
SYSTEM, TEAM = "agentstated", "default"
FORMS = ("sidecar", "daemonset")
# One of the agent's secrets.
TOKEN = "Zq8xW3vK5mN2pL7rT4yB9cD6"
RESTORE_DEADLINE = 10
PATIENCE = 90


@contextmanager
def installed(folder):
    with ExitStack() as stack:
        cluster = stack.enter_context(Cluster())
        minio = stack.enter_context(servers.Minio(folder / "minio", node.ADDRESS))
        yield Site(cluster, minio, stack.enter_context(Model()), folder)


class Site:
    def __init__(self, cluster, minio, model, folder):
        self.cluster, self.api, self.minio, self.model = cluster, cluster.api, minio, model
        self.bucket = minio.bucket()
        self.cli = Cli(folder, None)
        self.cli.env |= self.bucket.env
        write_key(key := folder / "key")
        self.add_namespace(SYSTEM)
        for namespace in (SYSTEM, TEAM):
            self._add_secret(namespace, "agentstated-key", {"key": key.read_text()})
            self._add_secret(namespace, "store", self.bucket.aws_env)
        self._add_secret(TEAM, "agent", model.env | {"DEPLOY_TOKEN": TOKEN})
        self._values = {"image": PRODUCT_IMAGE, "store": self.bucket.url, "credentialsSecret": "store"}
        self._values["settings"] = f'[restore]\ndeadline = "{RESTORE_DEADLINE}s"'
        self.helm("install", SYSTEM)
        self.helm("install", TEAM, daemonSet={"enabled": False}, prune={"enabled": False})
        # The model listens on the node's loopback.
        pod = {"hostNetwork": True, "restartPolicy": "Never", "terminationGracePeriodSeconds": 20}
        pod["volumes"] = [{"name": "claude", "hostPath": {"path": str(claude_binary())}}]
        container = {"name": "agent", "image": AGENT_IMAGE}
        container["volumeMounts"] = [
            {"name": "claude", "mountPath": "/usr/local/bin/claude", "readOnly": True}
        ]
        agent = {
            "kind": "Pod",
            "workdir": images.WORKDIR,
            "secret": "agent",
            "container": container,
            "pod": pod,
        }
        text = self.helm("template", TEAM, "--show-only=templates/agents.yaml", agents={"WORKSPACE": agent})
        self._specs = {
            "sidecar": yaml.safe_load(text)["spec"],
            "daemonset": pod | {"containers": [container | {"envFrom": [{"secretRef": {"name": "agent"}}]}]},
        }
        self.daemon()

    def helm(self, verb, namespace, *args, **values):
        command = ["helm", verb, "agentstated", CHART, f"--namespace={namespace}", "--values=-", *args]
        return self.cluster.run(*command, input=json.dumps(self._values | values))

    def add_namespace(self, name):
        self.api("POST", "/api/v1/namespaces", {"metadata": {"name": name}})
        until(lambda: self.api("GET", f"/api/v1/namespaces/{name}/serviceaccounts/default"))

    def _add_secret(self, namespace, name, entries):
        data = {key: base64.b64encode(value.encode()).decode() for key, value in entries.items()}
        self.api(
            "POST", f"/api/v1/namespaces/{namespace}/secrets", {"metadata": {"name": name}, "data": data}
        )

    def template(self, form, script, workspace=None, restore="latest"):
        """A pod's metadata and spec. The DaemonSet's has no volume that the agent can write to."""
        workspace, spec = workspace or new_name(), copy.deepcopy(self._specs[form])
        spec["containers"][0]["command"] = ["sh", "-ec", script]
        if form == "sidecar":
            arguments = spec["initContainers"][0]["args"]
            arguments[:] = (a.replace("WORKSPACE", workspace).replace("latest", restore) for a in arguments)
            return {"metadata": {}, "spec": spec}
        notes = {"agentstated.workspace": workspace, "agentstated.restore": restore}
        return {"metadata": {"annotations": notes}, "spec": spec}

    def start(self, template, namespace=TEAM):
        template = template | {"metadata": template["metadata"] | {"name": new_name()}}
        self.api("POST", f"/api/v1/namespaces/{namespace}/pods", template)
        return Pod(self, namespace, template["metadata"]["name"])

    def start_job(self, template, namespace=TEAM, **spec):
        job = {"metadata": {"name": (name := new_name())}, "spec": {"template": template, **spec}}
        self.api("POST", f"/apis/batch/v1/namespaces/{namespace}/jobs", job)
        return name

    def pods(self, namespace, selector):
        found = self.api("GET", f"/api/v1/namespaces/{namespace}/pods?labelSelector={selector}")["items"]
        return [Pod(self, namespace, pod["metadata"]["name"]) for pod in found]

    def daemon(self):
        """The DaemonSet's pod, once it is healthy."""

        def healthy():
            for pod in self.pods(SYSTEM, "app.kubernetes.io/component=daemon"):
                if pod.metrics().get("agentstated_ready") == pod.metrics().get("agentstated_healthy") == 1:
                    return pod
            return None

        return until(healthy, PATIENCE, "the DaemonSet")

    def claude(self, prompt, *flags):
        return shlex.join(self.model.command(prompt, *flags)) + " </dev/null"

    def closed(self, session, condition=lambda _: True):
        """A session, once the store has its end."""

        def ended():
            found = Stored.find(self.cli, session)
            return found and found.state.point.closed and condition(found) and [found]

        return until(ended, PATIENCE / 2, f"the end of {session}")[0]


class Pod:
    def __init__(self, site, namespace, name):
        self._api, self.namespace, self.name = site.api, namespace, name
        self._path = f"/api/v1/namespaces/{namespace}/pods/{name}"

    def status(self):
        return (self._api("GET", self._path) or {}).get("status", {})

    def log(self, container="agent"):
        # It is an error to ask before the container's start.
        with suppress(AssertionError):
            return self._api("GET", f"{self._path}/log?container={container}") or ""
        return ""

    def wait_for(self, condition, what):
        try:
            return until(condition, PATIENCE, what)
        except AssertionError as error:
            raise AssertionError(
                f"{error}\n{self.status()}\n{self.log()}\n{self.log('agentstated')}"
            ) from None

    def printed(self, text, container="agent"):
        self.wait_for(lambda: text in self.log(container), repr(text))

    def ended(self, phase="Succeeded"):
        self.wait_for(lambda: self.status().get("phase") in ("Succeeded", "Failed"), "its end")
        assert self.status()["phase"] == phase, f"{self.log()}\n{self.log('agentstated')}"
        return self

    def delete(self, *, force=False):
        self._api("DELETE", self._path, {"gracePeriodSeconds": 0} if force else None)

    def evict(self):
        body = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": self.name}}
        self._api("POST", f"{self._path}/eviction", body)

    def gone(self):
        self.wait_for(lambda: not self.status(), "its removal")

    def metrics(self):
        if not (address := self.status().get("podIP")):
            return {}
        connection = http.client.HTTPConnection(address, 9464, timeout=5)
        try:
            connection.request("GET", "/metrics")
            lines = connection.getresponse().read().decode().splitlines()
        except OSError:
            return {}
        finally:
            connection.close()
        return {line.split()[0]: float(line.split()[-1]) for line in lines if line[0] != "#"}

    def processes(self):
        """The command lines of its first container's processes, by their pids on this machine."""
        container, found = self.status()["containerStatuses"][0]["containerID"].rpartition("/")[2], {}
        for folder in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                if container in (folder / "cgroup").read_text():
                    found[int(folder.name)] = (folder / "cmdline").read_text().replace("\0", " ")
        return found


def new_name():
    return f"t{secrets.token_hex(5)}"
