"""What is particular to the DaemonSet: whose sessions a pod gets, and that no pod depends on it."""

import json
import os
import signal
import uuid
from contextlib import suppress

import pytest

from tests.kubernetes.site import SYSTEM, TEAM, new_name
from tests.rig.agents import Stored
from tests.rig.cluster_images import AGENT_IMAGE
from tests.rig.waiting import until

SOAK = [pytest.mark.soak, pytest.mark.timeout(3600)]


def _speak(session):
    folder = "~/.claude/projects/-workspaces-demo"
    line = f'{{"type":"user","uuid":"$HOSTNAME","cwd":"$PWD","sessionId":"{session}"}}'.replace('"', '\\"')
    return f'mkdir -p {folder}; echo "{line}" >>{folder}/{session}.jsonl'


def _bare(script, **annotations):
    container = {"name": "agent", "image": AGENT_IMAGE, "command": ["sh", "-ec", script]}
    notes = {f"agentstated.{name}": value for name, value in annotations.items()}
    return {"metadata": {"annotations": notes}, "spec": {"restartPolicy": "Never", "containers": [container]}}


def test_a_job_is_its_own_workspace_and_no_other_namespace_reaches_it(site):
    session = str(uuid.uuid4())
    job = site.start_job(_bare(_speak(session), retain="14d"))
    found = site.closed(session)
    assert found.state.header.provenance.workspace == f"{TEAM}/job/{job}"
    assert found.summary.retain == 14 * 86400

    site.add_namespace(other := new_name())
    look = "ls ~/.claude/projects/* || echo nothing"
    names = (f"job/{job}", f"{TEAM}/job/{job}", f"../{TEAM}/job/{job}")
    by_name = [site.start(_bare(look, workspace=name, restore="latest"), other) for name in names]
    by_id = site.start(_bare(look, restore=session), other)
    assert session in site.start(_bare(look, workspace=names[0], restore=session)).ended().log()
    assert all("nothing" in pod.ended().log() for pod in by_name)
    assert "the restore failed" in by_id.ended("Failed").log()


def test_only_the_first_container_is_restored_and_a_restart_loses_nothing(site):
    session, workspace = str(uuid.uuid4()), new_name()

    def pod(script):
        template = _bare(script, workspace=workspace, restore="latest")
        spec, mounts = template["spec"], [{"name": "work", "mountPath": "/workspaces/demo"}]
        spec["containers"][0]["volumeMounts"] = mounts
        seed = ["sh", "-ec", 'test -z "$(ls)"; echo base >seed']
        spec["initContainers"] = [
            {"name": "seed", "image": AGENT_IMAGE, "command": seed, "volumeMounts": mounts}
        ]
        spec |= {"volumes": [{"name": "work", "emptyDir": {}}], "restartPolicy": "OnFailure"}
        return site.start(template).ended()

    pod(f"{_speak(session)}; [ -e first ] || {{ echo 1 >first; exit 1; }}; echo 2 >second")
    assert pod("ls").log().split() == ["first", "second", "seed"]
    found = site.closed(session)
    assert len(found.session.branches) == 1 and "seed" not in found


def test_a_session_moves_between_the_forms(site):
    session, workspace = str(uuid.uuid4()), new_name()
    forms = ["daemonset", "sidecar", "daemonset"]
    for form in forms:
        script = f"cat /tmp/.agentstated-restored; {_speak(session)}; echo {form} >>log; cat log"
        marker, *printed = site.start(site.template(form, script, workspace)).ended().log().splitlines()
        assert json.loads(marker)["notes"] == []
    assert printed == forms
    assert len(site.closed(session).session.branches) == 1


@pytest.mark.parametrize("restarted", ["daemonset", pytest.param("containerd", marks=SOAK)])
def test_a_running_pod_is_taken_up_again_after_a_restart(site, restarted):
    session, daemon = str(uuid.uuid4()), site.daemon()
    script = f"{_speak(session)}; trap 'echo 1 >last; exit' TERM; echo waiting; sleep 600 & wait"
    pod = site.start(_bare(script, restore="latest"))
    pod.printed("waiting")
    until(lambda: Stored.find(site.cli, session))
    if restarted == "daemonset":
        daemon.delete()
        daemon.gone()
    else:
        site.cluster.restart("containerd")
        daemon.printed('"connected"', "agentstated")
    until(lambda: site.daemon().metrics().get("agentstated_sessions") == 1)
    pod.delete()
    found = site.closed(session)
    assert "last" in found and not found.summary.gaps and len(found.session.branches) == 1
    assert pod.name not in "".join(
        line for line in site.daemon().log("agentstated").split("\n") if "notice" in line
    )


def _signal(pids, number):
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, number)


@pytest.mark.parametrize(
    ("during", "blow", "rounds"),
    [
        ("restore", "kill", 1),
        ("restore", "hang", 1),
        ("hold", "kill", 1),
        *(
            pytest.param(during, blow, rounds, marks=SOAK)
            for during in ("restore", "hold")
            # The liveness probe ends a "stop", which takes most of a minute.
            for blow, rounds in {"kill": 5, "delete": 5, "hang": 3, "stop": 1}.items()
        ),
    ],
)
def test_no_pod_is_stuck_when_the_daemonset_is_hit(site, during, blow, rounds):
    """A "kill" or a "stop" is for all of its processes, and a "hang" stops the daemon alone."""
    for _ in range(rounds):
        daemon = site.daemon()
        pod = _frozen(site, daemon) if during == "restore" else _held(site, daemon)
        victims = _main_process(daemon) if blow == "hang" else list(daemon.processes())
        try:
            if blow == "delete":
                daemon.delete(force=True)
            else:
                _signal(victims, signal.SIGKILL if blow == "kill" else signal.SIGSTOP)
            site.minio.signal(signal.SIGCONT)
            site.start(_bare("true")).ended()
            pod.ended()
        finally:
            site.minio.signal(signal.SIGCONT)
        if blow == "hang":
            _signal(set(victims) & set(daemon.processes()), signal.SIGCONT)
        else:
            # This spares the wait before the kubelet restarts it.
            daemon.delete()
            daemon.gone()
        site.daemon()
        marker = site.start(_bare("cat /tmp/.agentstated-restored", restore="latest")).ended().log()
        assert '"late": false' in marker


def _main_process(daemon):
    return [pid for pid, command in daemon.processes().items() if " daemon " in command]


def _frozen(site, daemon):
    site.minio.signal(signal.SIGSTOP)
    # With its container named, it is held for the restore alone.
    pod = site.start(_bare("echo began", restore="latest", container="agent"))
    until(
        lambda: sum("tracer.py" in command for command in daemon.processes().values()) == 2, what="a tracer"
    )
    assert pod.status()["phase"] == "Pending"
    return pod


def _held(site, daemon):
    pod = site.start(_bare("echo waiting; sleep 600 & wait || true"))
    pod.printed("waiting")
    pod.wait_for(lambda: pod.status()["phase"] == "Running", "its status")
    _signal(_main_process(daemon), signal.SIGSTOP)
    _signal([pid for pid, command in pod.processes().items() if command.startswith("sleep")], signal.SIGTERM)
    until(lambda: not pod.processes())
    assert pod.status()["phase"] == "Running"
    return pod


def test_the_prune_job_runs_and_the_daemon_may_only_get_pods(site):
    kubectl = ("kubectl", f"--namespace={SYSTEM}")
    site.cluster.run(*kubectl, "create", "job", "prune-now", "--from=cronjob/agentstated-prune")
    until(lambda: site.pods(SYSTEM, "job-name=prune-now"))[0].ended()

    def rights(account):
        asked = ("auth", "can-i", "--list", "--no-headers", f"--as=system:serviceaccount:{SYSTEM}:{account}")
        return {" ".join(line.split()) for line in site.cluster.run(*kubectl, *asked).splitlines()}

    assert rights("agentstated") - rights("default") == {"pods [] [] [get]"}
    assert rights("agentstated-prune") == rights("default")
