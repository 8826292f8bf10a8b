"""What both forms promise, with the real CLI."""

import json
import shutil
import uuid

import pytest

from tests.kubernetes.site import FORMS, TEAM, TOKEN, new_name
from tests.rig import images
from tests.rig.model import tool
from tests.rig.servers import SECRET_KEY
from tests.rig.waiting import until

pytestmark = pytest.mark.parametrize("form", FORMS)
SOAK = pytest.param(20, marks=[pytest.mark.soak, pytest.mark.timeout(3600)])
ENDS = ("job", "delete", "force", "eviction", "oom")


@pytest.mark.parametrize("turns", [2, SOAK])
def test_successive_pods_make_one_history(site, form, turns):
    workspace, session = new_name(), None
    script = 'echo "$DEPLOY_TOKEN" >>tokens; env >environment; ls /run/secrets/agentstated >keys || true'
    site.model.on("Note turn", tool("Bash", command=script), "Noted.")
    for turn in range(1, turns + 1):
        ask = site.claude(f"Note turn <{turn}>", *(["--continue"] if session else []))
        count = 'grep -c "$DEPLOY_TOKEN" tokens'
        pod = site.start(site.template(form, f"{ask}; {count}", workspace)).ended()
        *_, result, unsealed = pod.log().splitlines()
        session = session or json.loads(result)["session_id"]
        assert (json.loads(result)["session_id"], int(unsealed)) == (session, turn)
        assert all(f"<{earlier}>" in site.model.last_conversation() for earlier in range(1, turn + 1))
        pod.delete()
        pod.gone()
        found = site.closed(session, lambda found, turn=turn: found["tokens"].count(b"\n") == turn)
        _empty_the_node(site)
    assert len(found.session.branches) == 1 and not found.summary.gaps and not found.summary.lost
    assert found.state.header.provenance.workspace == f"{TEAM}/{workspace}"
    assert not any(TOKEN.encode() in data for data in found.contents().values())
    assert b"AWS_" not in found["environment"] and found["keys"] == b""


def _empty_the_node(site):
    state = site.cluster.path("/var/lib/agentstated/state")
    until(lambda: not site.daemon().metrics()["agentstated_spool_objects"])
    until(lambda: not list(state.glob("ledgers/*/*")), what="the daemon to forget the pod")
    for part in filter(lambda part: part.is_dir(), state.iterdir()):
        shutil.rmtree(part, ignore_errors=True)


@pytest.mark.parametrize("rounds", [1, SOAK])
def test_the_last_write_is_stored_however_the_pod_ends(site, form, rounds):
    stored = dict.fromkeys(ENDS, 0)
    for _ in range(rounds):
        sessions = {end: str(uuid.uuid4()) for end in ENDS}
        pods = {end: _start(site, form, end, session) for end, session in sessions.items()}
        for end in ("delete", "eviction", "force"):
            pods[end].printed("waiting")
            pods[end].evict() if end == "eviction" else pods[end].delete(force=end == "force")
        state = pods["oom"].ended("Failed").status()["containerStatuses"][0]["state"]
        assert state["terminated"]["exitCode"] == 137
        for end, session in sessions.items():
            found = site.closed(session)
            files = sum(path.startswith(f"{images.WORKDIR}/last/") for path in found.files())
            said = found[found.state.layout.absolute(found.state.main)].endswith(b'"the end"}\n')
            stored[end] += files == 20 and said and not found.summary.gaps
        pods["oom"].delete()
        print(form, stored, flush=True)
    assert stored == dict.fromkeys(ENDS, rounds)


def _start(site, form, end, session):
    last = f"""last() {{
        mkdir last; for n in $(seq 20); do echo $n >last/$n; done
        echo '{{"type":"note","text":"the end"}}' >>"$(ls ~/.claude/projects/*/{session}.jsonl)"
    }}"""
    ending = {"job": "last", "oom": "last; exec tail /dev/zero"}.get(
        end, "trap 'last; exit' TERM; echo waiting; sleep 600 & wait"
    )
    template = site.template(form, f"{last}; {site.claude('Hello', '--session-id', session)}; {ending}")
    if end == "job":
        return site.start_job(template, ttlSecondsAfterFinished=0)
    if end == "oom":
        template["spec"]["containers"][0]["resources"] = {"limits": {"memory": "400Mi"}}
    return site.start(template)


def test_a_failed_restore_keeps_the_agent_from_starting_and_says_why(site, form):
    pod = site.start(site.template(form, "echo began", restore="0badc0de"))
    teller = "agentstated" if form == "sidecar" else "agent"
    pod.printed("there is no session 0badc0de", teller)
    if form == "daemonset":
        pod.ended("Failed")
    assert "began" not in pod.log() and SECRET_KEY not in pod.log(teller)
