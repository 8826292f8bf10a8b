"""The chart's other shapes, as the API server judges them."""

import pytest
import yaml

from tests.kubernetes.site import TEAM


def test_each_kind_of_agent_is_accepted_and_only_the_sidecar_has_the_credentials(site):
    container = {"image": "a", "env": [{"name": "CLAUDE_CONFIG_DIR", "value": "/state"}]}
    agent = {"container": container, "secret": "agent", "extraPaths": ["/state"], "restore": ""}
    agent["initContainers"] = [{"name": "clone", "image": "a"}]
    agents = {kind.lower(): agent | {"kind": kind} for kind in ("Job", "Deployment", "Pod")}
    text = site.helm("template", TEAM, "--show-only=templates/agents.yaml", agents=agents)
    site.cluster.run("kubectl", "create", "--dry-run=server", "--filename=-", input=text)
    spec = next(item["spec"] for item in yaml.safe_load_all(text) if item["kind"] == "Pod")
    (agent,), (clone, sidecar) = spec["containers"], spec["initContainers"]
    assert agent["envFrom"] == [{"secretRef": {"name": "agent"}}]
    assert "agentstated" not in str([agent, clone]) and "--restore" not in str(sidecar["args"])
    assert {"name": "AGENT_CLAUDE_CONFIG_DIR", "value": "/state"} in sidecar["env"]
    assert "/pod/state" in (mount["mountPath"] for mount in sidecar["volumeMounts"])


def test_a_store_that_would_go_with_its_pod_is_refused(site):
    with pytest.raises(AssertionError, match="set store to a bucket"):
        site.helm("template", TEAM, store="/data")
