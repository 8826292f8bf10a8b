import re
import socket
import urllib.request
from pathlib import Path

import yaml
from prometheus_client.parser import text_string_to_metric_families

from agentstated.daemon import metrics
from agentstated.daemon.status import ContainerStatus, SessionStatus, SpoolStatus, Status
from tests.rig.processes import free_port

RULES = Path(__file__).parents[2] / "deploy/alerts.yaml"


def report(containers):
    followed = [
        ContainerStatus(f"c{n}", f"c{n}", "w", "direct", "", None, 0, [SessionStatus(f"s{n}", n, 5, 1)])
        for n in range(containers)
    ]
    return Status(True, False, ["down"], [], 1, "store", SpoolStatus(10, 2, 1.5, "down", 3, 4, 5), followed)


def series(families):
    return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}


def test_series_sum_over_containers_and_do_not_multiply():
    found = series(metrics.families(report(500)))
    assert found.keys() == series(metrics.families(report(0))).keys()
    assert found["agentstated_containers", "direct"] == found["agentstated_lost_paths",] == 500
    assert found["agentstated_lag_seconds",] == 499
    assert found["agentstated_healthy",] == 0


def test_the_daemon_serves_every_metric_that_the_alerts_use(daemon, containers):
    port = free_port()
    daemon(env={"AGENTSTATED_METRICS_PORT": port})
    with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics") as answer:
        found = series(text_string_to_metric_families(answer.read().decode()))
    assert found["agentstated_ready",] == found["agentstated_healthy",] == 1
    rules = yaml.safe_load(RULES.read_text())["groups"][0]["rules"]
    used = {name for rule in rules for name in re.findall(r"agentstated_\w+", rule["expr"])}
    assert used
    assert used <= {key[0] for key in found}


def test_a_port_in_use_takes_one_line(cli, containers):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = cli("daemon", env={"AGENTSTATED_METRICS_PORT": taken.getsockname()[1]})
    [line] = done.stderr.splitlines()
    assert (done.returncode, "in use; change metrics.port" in line) == (2, True)
