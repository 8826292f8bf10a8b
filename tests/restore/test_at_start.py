"""The daemon's restore at start, on the real engine. tests/patterns does the same with the real CLI."""

import json
import os
import secrets
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from agentstated.archive.records import Changes
from agentstated.restore.marker import MARKER
from agentstated.spool.overlay import open_archive
from tests.rig.agents import Stored
from tests.rig.engine import docker
from tests.rig.tools import require_root

LATEST = {"agentstated.workspace": "w", "agentstated.restore": "latest"}
WAIT = f"until test -e {MARKER}; do sleep 0.02; done"
IDLE = "trap exit TERM; while :; do sleep 0.05; done"
PROJECT = "/home/agent/.claude/projects/-workspaces-demo"
HANG = {"kind": "hang", "times": None, "method": "GET"}


@pytest.fixture
def session(stored):
    stored.commit({stored.transcript: b"{}\n", "work/a": b"stored\n"})
    stored.writer.commit(Changes(), close=True)
    return stored


@pytest.fixture(params=["direct", "exec"])
def access(request, cli):
    if request.param == "direct":
        require_root()
    cli.env["AGENTSTATED_ACCESS"] = request.param


@pytest.fixture
def hanging(cli, wire, daemon):
    """Starts a daemon whose store then stops answering."""

    def start(**settings):
        cli.env |= wire.env | {f"AGENTSTATED_RESTORE_{name.upper()}": v for name, v in settings.items()}
        running = daemon()
        wire.fail(**HANG)
        return running

    return start


def children(pid):
    return [int(child) for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]


def helper_of(running):
    """The process beside the daemon that freezes and thaws."""
    tasks = Path(f"/proc/{running.pid}/task").glob("*/children")
    pids = {int(pid) for task in tasks for pid in task.read_text().split()}
    (helper,) = (pid for pid in pids if b"runtimes.thaw" in Path(f"/proc/{pid}/cmdline").read_bytes())
    return helper


def frozen(pid):
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "T"


def marker(box, until):
    until(lambda: box.exists(MARKER))
    return json.loads(box.read(MARKER))


def notices(running):
    return "\n".join(running.status()["notices"])


def test_the_marker_follows_the_files_and_an_empty_workspace_starts_normally(
    cli, daemon, containers, session, access
):
    running = daemon()
    box = containers.run(labels=LATEST, command=f"{WAIT}; cat a {MARKER}")
    empty = containers.run(
        labels=LATEST | {"agentstated.workspace": "new"}, command=f"{WAIT}; ls; cat {MARKER}"
    )
    assert (box.wait(), empty.wait()) == (0, 0)
    content, text = box.logs().splitlines()
    assert (content, [each["id"] for each in json.loads(text)["sessions"]]) == ("stored", [session.id])
    nothing = {"container": empty.id, "sessions": [], "notes": [], "error": None}
    assert json.loads(empty.logs()) == nothing | {"late": cli.env["AGENTSTATED_ACCESS"] == "exec"}
    assert notices(running) == ""


def test_exec_works_while_it_is_frozen_with_its_children_and_they_all_go_on(
    hanging, containers, wire, until, access
):
    hanging(deadline=600)
    box = containers.run("--init", labels=LATEST, command=f"{WAIT}; echo went on")
    assert box.sh("echo inside") == "inside\n"
    first = box.pid
    until(lambda: frozen(first) and all(map(frozen, children(first))))
    assert box.inspect()["State"]["Status"] == "running" and not box.exists(MARKER)
    wire.heal()
    wire.down()
    wire.up()
    assert (box.wait(), box.logs()) == (0, "went on\n")


def test_the_first_instruction_finds_the_files_however_it_is_started(daemon, containers, session):
    require_root()
    look = {"labels": LATEST, "command": ["test", "-e", "a"]}
    before_the_daemon = containers.create(**look)
    running = daemon()
    boxes = [containers.run(flag, **look) for flag in ("--tty", "--init", "--ipc=none")]
    assert [(box.wait(), box.logs()) for box in (*boxes, before_the_daemon.start())] == [(0, "")] * 4
    assert notices(running) == ""


def test_a_session_that_began_blank_after_a_late_freeze_is_not_the_latest(
    cli, daemon, containers, session, until
):
    require_root()
    running = daemon()
    os.kill(helper := helper_of(running), signal.SIGSTOP)
    try:
        line = json.dumps({"type": "user", "cwd": "/workspaces/demo", "message": {"content": "from nothing"}})
        begin = f"mkdir -p {PROJECT}; echo '{line}' > {PROJECT}/blank.jsonl"
        box = containers.run(labels=LATEST, command=f"{WAIT}; {begin}; cat {MARKER}")
        assert box.wait() == 0
    finally:
        os.kill(helper, signal.SIGCONT)
    assert '"late": true' in box.logs() and "agentstated: the restore came late" in box.logs()
    assert "came late" in notices(running)
    until(lambda: Stored.find(cli, "blank"))
    after = containers.run(labels=LATEST)
    assert [each["id"] for each in marker(after, until)["sessions"]] == [session.id]


def test_a_turn_that_ran_and_ended_with_no_daemon_is_not_the_latest(daemon, containers, session, until):
    line = json.dumps({"type": "user", "cwd": "/workspaces/demo", "message": {"content": "from nothing"}})
    reset = f"mkdir -p {PROJECT}; echo '{line}' > {PROJECT}/{session.id}.jsonl; echo reset > a"
    assert containers.run(labels=LATEST, command=reset).wait() == 0
    running = daemon()
    until(lambda: "session closed" in running.log())
    assert "ran without its restore" in notices(running)
    after = containers.run(labels=LATEST, command=f"{WAIT}; cat a")
    assert after.wait() == 0
    assert after.logs().startswith("stored\n") and "has forked" in after.logs()


def test_a_failed_restore_stops_the_container_and_says_why(cli, daemon, containers, session, access):
    running = daemon()
    asking = {"agentstated.restore": session.id}
    stranger = containers.run(labels=asking | {"agentstated.workspace": "tenant"}, command=WAIT)
    unknown = containers.run("-t", labels={"agentstated.restore": "nothing\x1b[2J"}, command=WAIT)
    for box, cause in ((stranger, "belongs to another workspace"), (unknown, "there is no session nothing")):
        assert box.wait() == 137
        assert cause in box.logs() and "\x1b" not in box.logs()
        assert cause in running.log() and cause in notices(running)
    assert docker("cp", f"{stranger.id}:/workspaces/demo/a", "-", check=False).returncode
    assert running.status()["healthy"]
    assert stranger.start().wait() == 137 and stranger.logs().count("another workspace") == 2


def test_the_deadline_stops_it_even_with_a_restart_policy(hanging, containers, until):
    require_root()
    hanging(deadline=0.5)
    box = containers.run("--restart", "always", labels=LATEST, command=WAIT)
    until(lambda: box.inspect()["State"]["Status"] == "exited")
    assert "the container is stopped: it took longer than restore.deadline" in box.logs()


def test_it_can_go_on_after_a_failure_and_the_marker_says_so(hanging, containers):
    hanging(deadline=0.5, on_failure="continue")
    box = containers.run(labels=LATEST, command=f"{WAIT}; cat {MARKER}")
    assert box.wait() == 0
    assert "restore.deadline" in json.loads(box.logs().splitlines()[0])["error"]


def test_a_frozen_container_obeys_docker_stop(hanging, containers, until):
    hanging(deadline=600)
    box = containers.run(labels=LATEST, command=WAIT)
    until(lambda: frozen(box.pid))
    box.docker("stop", "--time", "600", timeout=60)
    assert "told to end" in box.logs()


def test_the_api_leaves_a_restart_policy_intact(cli, daemon, containers, session, until):
    cli.env["AGENTSTATED_ACCESS"] = "exec"
    running = daemon()
    box = containers.run("--restart", "on-failure:1", labels=LATEST, command=f"{WAIT}; cat a; exit 1")
    until(lambda: box.logs().count("stored\n") == 2)
    assert "not held" in notices(running)


def test_the_helper_thaws_when_the_daemon_is_killed(hanging, containers, until, access):
    running = hanging(deadline=600)
    box = containers.run("--init", labels=LATEST, command=IDLE)
    first = box.pid
    until(lambda: frozen(first))
    running.kill()
    until(lambda: not frozen(first) and "did not finish the restore" in box.logs())
    box.docker("stop", "--time", "600", timeout=60)


def test_the_helper_thaws_when_the_daemon_hangs(hanging, containers, until):
    running = hanging(deadline=2, on_failure="continue")
    box = containers.run(labels=LATEST, command=IDLE)
    first = box.pid
    until(lambda: frozen(first))
    running.signal(signal.SIGSTOP)
    until(lambda: not frozen(first))
    running.kill()


@pytest.mark.parametrize("by", ["ExecStopPost", "the next daemon"])
def test_what_outlives_daemon_and_helper_is_thawed(cli, hanging, daemon, wire, containers, until, by):
    running = hanging(deadline=600)
    box = containers.run(labels=LATEST, command=f"{WAIT}; cat {MARKER}")
    first = box.pid
    until(lambda: frozen(first))
    os.kill(helper_of(running), signal.SIGKILL)
    running.kill()
    assert frozen(first)
    if by == "ExecStopPost":
        subprocess.run([sys.executable, "-I", "-m", "agentstated.runtimes.thaw", cli.state_dir], check=True)
        assert not frozen(first)
    else:
        wire.heal()
        daemon()
        assert box.wait() == 0
    assert "did not finish the restore" in box.logs()


def test_no_restart_restores_twice(cli, daemon, containers, session, until, tmp_path):
    running = daemon()
    plain = containers.run(labels=LATEST, command=IDLE)
    wiped = containers.run("--tmpfs", "/tmp", labels=LATEST, command=IDLE)
    markers = {box: marker(box, until) for box in (plain, wiped)}
    transcript = session.layout.absolute(session.transcript)
    for box in markers:
        box.exec("rm", transcript)
        box.docker("restart")
    for state_dir in (cli.state_dir, tmp_path / "empty"):
        assert {box: marker(box, until) for box in markers} == markers
        running.stop()
        running = daemon(env={"AGENTSTATED_STATE_DIR": state_dir})
    assert not plain.exists(transcript) and not wiped.exists(transcript)


def test_a_restart_that_wipes_the_home_restores_again(daemon, containers, session, until):
    require_root()
    daemon()
    box = containers.run("--tmpfs", "/home/agent:uid=1000", labels=LATEST, command=IDLE)
    marker(box, until)
    transcript = session.layout.absolute(session.transcript)
    assert box.exists(transcript)
    box.docker("restart")
    until(lambda: box.exists(transcript))


def test_a_start_that_was_missed_only_gains_files(daemon, containers, session, until):
    box, lost = containers.run(labels=LATEST), containers.run(labels={"agentstated.restore": "nothing"})
    box.write("a", "its own")
    running = daemon()
    assert [each["resumable"] for each in marker(box, until)["sessions"]] == [True]
    assert box.read("a") == b"its own"
    assert "there is no session" in marker(lost, until)["error"]
    assert "came late" in notices(running)


def test_a_session_still_open_elsewhere_is_restored_as_it_stands(cli, daemon, containers, stored):
    stored.commit({stored.transcript: b"{}\n", "work/a": b"so far\n"})
    cli.env["AGENTSTATED_RESTORE_WAIT_FOR_OPEN"] = 0.3
    running = daemon()
    box = containers.run(labels=LATEST, command=f"{WAIT}; cat a")
    assert box.wait() == 0
    assert "so far" in box.logs() and "is still open on host" in box.logs()
    assert "is still open on host" in notices(running)


def test_a_session_open_elsewhere_is_waited_for(cli, daemon, containers, stored, until):
    stored.commit({stored.transcript: b"{}\n", "work/a": b"so far\n"})
    cli.env |= {"AGENTSTATED_RESTORE_WAIT_FOR_OPEN": 600, "AGENTSTATED_RESTORE_DEADLINE": 600}
    daemon()
    box = containers.run(labels=LATEST, command=f"{WAIT}; cat a")
    until(lambda: frozen(box.pid))
    stored.commit({"work/a": b"the end\n"})
    stored.writer.commit(Changes(), close=True)
    assert (box.wait(), box.logs()) == (0, "the end\n")


def test_what_was_written_between_create_and_start_arrives_too(daemon, containers, session, until):
    daemon()
    earlier = containers.run(labels=LATEST)
    marker(earlier, until)
    boxes = [containers.create(labels=LATEST, command=f"{WAIT}; cat a") for _ in range(2)]
    earlier.write("a", "newer\n")
    with ThreadPoolExecutor() as pool:
        assert list(pool.map(lambda box: (box.start().wait(), box.logs()), boxes)) == [(0, "newer\n")] * 2


def test_with_the_store_down_the_spool_serves(cli, wire, daemon, containers):
    cli.env |= wire.env
    daemon()
    wire.down()
    script = f"mkdir -p {PROJECT}; echo {{}} > {PROJECT}/s.jsonl; echo spooled > a"
    assert containers.run(labels={"agentstated.workspace": "w"}, command=script).wait() == 0
    box = containers.run(labels=LATEST, command=f"{WAIT}; cat a")
    assert box.wait() == 0
    assert "spooled\n" in box.logs() and "spool alone" in box.logs()


def test_others_get_nothing(cli, daemon, containers, session, until):
    tag = f"agentstated-test-labelled:{secrets.token_hex(6)}"
    changes = [f"--change=LABEL {name}={value}" for name, value in LATEST.items()]
    docker("commit", *changes, "--change=ENV DEVPOD_WORKSPACE_ID=w", containers.create().id, tag)
    try:
        running = daemon()
        boxes = [
            containers.run(image=tag),
            containers.run(labels={"agentstated.workspace": "w"}),
            containers.run(labels=LATEST | {"agentstated.restore": "off"}),
        ]
        until(lambda: len(running.status()["containers"]) == len(boxes))
        assert [box.sh("ls -A /tmp .").split() for box in boxes] == [[".:", "/tmp:"]] * len(boxes)
        assert "ignoring inherited values" in running.log()
    finally:
        containers.remove_all()
        docker("rmi", tag)


def test_a_container_of_run_is_left_to_it(cli, daemon, containers, session):
    running = daemon()
    arguments = containers.arguments(labels=LATEST, command="cat a; echo changed > a; sleep 0.3; cat a")
    assert cli.ok("run", "--", *arguments) == "stored\nchanged\n"
    assert "restore" not in running.log()


WORK = f"""
for name in one two; do
  id=$name-$(hostname)
  mkdir -p {PROJECT}/memory /tmp/claude-1000/-workspaces-demo/$id/scratchpad
  echo $name > /tmp/claude-1000/-workspaces-demo/$id/scratchpad/note
  echo '{{"cwd":"/workspaces/demo"}}' > {PROJECT}/$id.jsonl
done
echo remembered > {PROJECT}/memory/MEMORY.md; echo made > artifact
"""
HOOK = f"timeout 60 sh -c 'until [ -e {MARKER} ]; do sleep 0.1; done'"
SHOW = f"{HOOK}; ls . {PROJECT} || true; cat {PROJECT}/memory/* /tmp/claude-1000/*/*/scratchpad/note || true"


def test_a_rebuilt_devcontainer_or_devpod_gets_its_own_state_unasked(daemon, containers, until, tmp_path):
    running = daemon()
    folder = {"labels": {"devcontainer.local_folder": "/src/app"}}
    devpod = {"env": {"DEVPOD_WORKSPACE_ID": "app"}}
    compose = {
        "labels": {f"com.docker.compose.{key}": "1" for key in ("project", "service", "container-number")}
    }
    for kind in (folder, devpod, compose):
        box = containers.run(command=WORK, **kind)
        assert box.wait() == 0
        until(lambda name=box.name: name in running.log().partition("session closed")[2])
    for kind in (folder, devpod):
        box = containers.run(command=SHOW, **kind)
        assert box.wait() == 0
        assert {"remembered", "one", "two"} <= set(box.logs().split()) and box.logs().count(".jsonl") == 2
        assert "artifact" not in box.logs()

    (home := tmp_path / "home").mkdir()
    mounted = containers.run("-v", f"{home}:/home/agent/.claude", command=SHOW, **folder)
    other = containers.run(command=SHOW, labels={"devcontainer.local_folder": "/src/other"})
    assert (mounted.wait(), other.wait()) == (0, 0)
    assert not os.listdir(home) and "one" in mounted.logs().split()
    assert not any(word in other.logs() for word in ("one", ".jsonl", "remembered"))
    worker = containers.run(**compose)
    until(lambda: worker.id in [each["id"] for each in running.status()["containers"]])
    assert not worker.exists(PROJECT)


def test_sessions_that_came_back_unasked_do_not_take_a_persons_edits(
    cli, daemon, containers, until, tmp_path
):
    running, labels = daemon(), {"devcontainer.local_folder": "/src/app"}
    containers.run(labels=labels, command=WORK).wait()
    (checkout := tmp_path / "checkout").mkdir()
    box = containers.run("-v", f"{checkout}:/workspaces/demo", labels=labels)
    sessions = [each["id"] for each in marker(box, until)["sessions"]]
    (checkout / "by-hand").write_text("x")
    box.kill()
    until(lambda: running.log().count("session closed") == 4)
    assert [Stored(cli, id).files("artifact") for id in sessions] == [{"/workspaces/demo/artifact"}] * 2


def test_a_devcontainer_is_neither_frozen_nor_stopped(hanging, containers):
    hanging(deadline=0.5)
    script = f"ls {MARKER} || true; {WAIT}; cat {MARKER}"
    box = containers.run(labels={"devcontainer.local_folder": "/src/app"}, command=script)
    assert box.wait() == 0
    assert "No such file" in box.logs() and "restore.deadline" in box.logs()


def test_sync_of_a_turn_that_ran_with_no_daemon_says_so_and_keeps_it_from_being_the_latest(
    cli, containers, session
):
    line = json.dumps({"type": "user", "cwd": "/workspaces/demo", "message": {"content": "from nothing"}})
    box = containers.run(labels=LATEST, command=f"mkdir -p {PROJECT}; echo '{line}' > {PROJECT}/blank.jsonl")
    assert box.wait() == 0
    assert "ran without its restore" in cli("sync", box.id).stderr
    archive = open_archive(session.settings)
    assert [each.id for each in archive.newest_first("w")] == [session.id, "blank"]
