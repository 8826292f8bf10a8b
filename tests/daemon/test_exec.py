"""The daemon with nothing but Docker's API."""

import os
import re
from contextlib import closing
from itertools import takewhile
from pathlib import Path

import docker as docker_api
import pytest

from agentstated.daemon import control
from agentstated.runtimes.docker.client import OWN_EXEC
from tests.rig.agents import Stored, unpacked
from tests.rig.engine import docker
from tests.rig.exits import FILESYSTEMS, Script, each, signal
from tests.rig.host import USER
from tests.rig.images import IDLE
from tests.rig.tools import require_root
from tests.rig.waiting import until


@pytest.fixture
def through_api(cli, daemon):
    cli.env["AGENTSTATED_ACCESS"] = "exec"
    return daemon


def stored(cli, script, condition=lambda _: True):
    return until(lambda: (found := Stored.find(cli, script.id)) and condition(found) and [found])[0]


def ended(cli, script):
    return until(lambda: (verdict := script.verdict(cli)) not in ("unseen", "open") and verdict)


def followed(cli):
    return {box["id"]: box for box in control.ask(str(cli.state_dir), {"ask": "status"})["containers"]}


def as_agent(script):
    """A command that runs the script in a process named as the CLI's is."""
    return ["bash", "-c", 'exec -a claude bash -ec "$0"', script]


def test_every_kind_of_image_is_followed_to_its_end(cli, containers, through_api):
    through_api()
    scripts = {image: Script() for image in ("busybox", "gnu", "bare")}
    boxes = [
        containers.run(image=image, command=f"printf through > passing; {script.until_told()}")
        for image, script in scripts.items()
    ]
    for box, script in zip(boxes, scripts.values(), strict=True):
        assert stored(cli, script, lambda found: "passing" in found)["passing"] == b"through"
        box.sh("rm passing")
    for script in scripts.values():
        stored(cli, script, lambda found: "passing" not in found)
    assert {(box["access"], box["exposure"]) for box in followed(cli).values()} == {("exec", None)}
    signal(boxes)
    assert [ended(cli, script) for script in scripts.values()] == ["whole"] * 3


def test_a_long_transcript_is_tailed(cli, containers, through_api):
    require_root()
    size = 8 << 20

    def start(image):
        script = Script()
        filler = f"yes '{script.line('filler ' * 500)}' | head -n {size // 3600} >> {script.transcript}"
        box = containers.run(image=image, command=f"{script.first}; {filler}; touch /tmp/done; {IDLE}")
        until(lambda: box.exists("/tmp/done"))
        return box, script

    def received(box):
        """What the tools of the daemon's first shell have written, which the kernel adds to its count."""
        rows = box.docker("top").stdout.decode().splitlines()
        shell = next(row.split()[1] for row in rows if OWN_EXEC in row and row.startswith("root"))
        return int(re.search(r"wchar: (\d+)", Path(f"/proc/{shell}/io").read_text())[1])

    def append(case):
        box, script = case
        box.sh(script.say("more"))
        whole = box.read(script.transcript)
        assert stored(cli, script, lambda found: found.summary.size == len(whole))[script.transcript] == whole
        return received(box)

    cases = each(start, ["busybox", "gnu"])
    through_api()
    before = each(append, cases)
    for earlier, later in zip(before, each(append, cases), strict=True):
        assert earlier > size * 0.9
        assert later - earlier < size / 4


def test_a_tmpfs_is_read_and_its_end_is_marked(cli, containers, through_api):
    through_api()
    script = Script()
    box = containers.run(*FILESYSTEMS["tmpfs"], command=as_agent(script.until_told("sleep 2147483647")))
    stored(cli, script)
    assert f"{box.name} is exposed: it is read through the Docker API" in cli.ok("status")
    signal([box])
    stored(cli, script, lambda found: "new/folder/file" in found and f"{script.scratchpad}/note" in found)
    box.kill()
    assert ended(cli, script) == "marked"
    assert Stored(cli, script.id)["new/folder/file"] == b"last\n"
    assert "tmpfs" in cli("show", script.id).stdout


def test_a_credential_that_only_the_agents_process_has_is_masked(cli, containers, through_api):
    through_api()
    script, box, secret = Script(), containers.run(), "s3cr3t-" + os.urandom(12).hex()
    leak = f"{script.first}; echo $DEPLOY_TOKEN > leak; sleep 2147483647 & wait"
    box.exec("sh", "-ec", leak, env={"DEPLOY_TOKEN": secret}, detach=True)
    assert (
        len(stored(cli, script, lambda found: "leak" in found and found["leak"])["leak"]) == len(secret) + 1
    )
    assert secret.encode() not in unpacked(cli.store)


def test_a_signal_has_everything_stored_at_once(cli, containers, through_api):
    """A file that never rests is otherwise stored ever more rarely: the fourth time after 9 s, then 27 s."""
    through_api()
    script = Script()
    churn = "trap : HUP; i=0; while :; do i=$((i+1)); echo $i > hot.new; mv hot.new hot; sleep 0.1; done"
    box = containers.run("--rm", command=f"{script.first}; {churn}")
    stored(cli, script, lambda found: "hot" in found)
    signal([box], "HUP")
    versions = set()
    until(lambda: versions.add(Stored(cli, script.id)["hot"]) or len(versions) > 5)


@pytest.mark.parametrize("rounds", [1, pytest.param(30, marks=[pytest.mark.soak, pytest.mark.timeout(1800)])])
def test_containers_that_outrun_the_api_are_marked_and_do_go(cli, containers, through_api, rounds):
    """An archive call that lands in the middle of a removal would leave the container dead."""
    running = through_api()
    for _ in range(rounds):
        cases = [(Script(), image, flags) for image in ("busybox", "bare") for flags in (["--rm"], [])]
        boxes = each(lambda c: containers.run(*c[2], image=c[1], command=c[0].until_told()), cases)
        for script, *_ in cases:
            stored(cli, script)
        status = cli.ok("status")
        assert [f"{box.name} is exposed: it has --rm" in status for box in boxes] == [True, False] * 2
        assert "use `agentstated run`" in status
        signal(boxes[::2])
        each(lambda box: box.remove(), boxes[1::2])
        until(lambda: not docker("ps", "--all", "--quiet", "--filter", f"label={containers.label}").stdout)
        assert [ended(cli, script) for script, *_ in cases] == ["marked"] * 4
    assert "incomplete" in cli.ok("ls")
    assert "removed" in cli("show", cases[0][0].id).stdout
    assert "cannot capture" not in running.log()


def test_nothing_is_run_in_a_container_without_agent_state(cli, containers, through_api):
    script = Script()
    wanted = {"label": containers.label, "event": ["exec_create", "destroy"]}
    events = docker_api.from_env().events(filters=wanted, decode=True)
    plain = [containers.run(*flags) for flags in FILESYSTEMS.values()]
    through_api()
    agent = containers.run(command=script.until_told())
    stored(cli, script)
    for box in plain:
        box.write("file", "not an agent's")
    # Each of these takes a poll, and the others are polled meanwhile.
    for name in ("a", "b"):
        agent.write(name, "x")
        stored(cli, script, lambda found, name=name: name in found)
    assert followed(cli).keys() == {box.id for box in (agent, *plain)}
    signal(plain, "TERM")
    until(lambda: followed(cli).keys() == {agent.id})
    agent.remove()
    with closing(events):
        execs = list(takewhile(lambda event: event["Action"] != "destroy", events))
    assert {event["Actor"]["ID"] for event in execs if OWN_EXEC in event["Action"]} == {agent.id}


def test_a_daemon_without_root_goes_through_the_api(cli, private_engine, daemon):
    engine = private_engine(for_user=True, group=USER)
    cli.use(engine, as_user=True)
    running = daemon()
    script = Script()
    box = engine.containers.run(command=script.until_told())
    stored(cli.reader(), script)
    (report,) = running.status()["containers"]
    assert (report["access"], report["reason"]) == (
        "exec",
        "this user may not look into its processes or files",
    )
    box.kill("USR1")
    assert ended(cli.reader(), script) == "whole"
