"""One cluster for all of these tests. Run them in one process: `scripts/test tests/kubernetes -n0`."""

import pytest

from tests.kubernetes.site import SYSTEM, installed
from tests.rig import cluster, node, tools


@pytest.fixture(scope="session")
def _site(tmp_path_factory):
    if reason := cluster.lacking():
        tools.unavailable(f"no cluster can be started: {reason}")
    with pytest.MonkeyPatch.context() as patch:
        for name in ("no_proxy", "NO_PROXY"):
            patch.setenv(name, f"127.0.0.1,{node.ADDRESS}")
        with installed(tmp_path_factory.mktemp("site")) as site:
            yield site


@pytest.fixture
def site(_site, sign_in):
    sign_in(_site.bucket)
    _site.daemon()
    yield _site
    # pytest shows this for a test that has failed.
    for pod in _site.pods(SYSTEM, "app.kubernetes.io/component=daemon"):
        print(pod.log("agentstated")[-6000:])
    _site.api("DELETE", "/api/v1/namespaces/default/pods", {"gracePeriodSeconds": 0})
