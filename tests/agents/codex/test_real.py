"""The real Codex CLI, on a scripted model."""

import json
import os
import re

import pytest

from tests.rig.agents import Stored, unpacked
from tests.rig.codex import API_KEY, call, shell, thread_id
from tests.rig.engine import docker
from tests.rig.tools import require_root

HYBRID = {"agentstated.workspace": "shop", "agentstated.restore": "latest"}
PATCH = (
    "apply_patch <<'EOF'\n*** Begin Patch\n*** Add File: /tmp/outside.txt\n+far away\n*** End Patch\nEOF\n"
)
LOGIN = "made-up-login-7f3a9c1e5b2d"


@pytest.fixture
def turn(containers, codex):
    """One prompt in a container of its own, which is gone afterwards."""
    require_root()

    def turn(prompt, *verb, labels=None, env=None):
        command = codex.command(prompt, *verb)
        arguments = containers.arguments("--rm", *codex.docker_args, labels=labels, env=env, command=command)
        return thread_id(docker("run", *arguments).stdout.decode())

    return turn


def closed(cli, until, count):
    def rows():
        found = [row for row in cli.json("ls") if not row["live"] and not row["pending"]]
        return len(found) == count and found

    return until(rows)


def wait_for_subagent(request):
    started = re.findall(r'agent_id\\":\\"([\w-]+)', json.dumps(request["input"]))
    return call("wait_agent", namespace="multi_agent_v1", targets=started[-1:])


SOAK = pytest.param(int(os.environ.get("SOAK_TURNS", 20)), marks=[pytest.mark.soak, pytest.mark.timeout(900)])


@pytest.mark.parametrize("turns", [3, SOAK])
def test_hybrid_turns_make_one_history(cli, daemon, codex, turn, until, turns):
    running = daemon()
    codex.on("TURN", shell("echo x >> tally; echo count-$(wc -l < tally)."), "Done.")
    session = turn("TURN-1.", labels=HYBRID)
    for number in range(2, turns + 1):
        assert turn(f"TURN-{number}.", "resume", "--last", labels=HYBRID) == session
        said = codex.last_conversation()
        assert all(f"TURN-{each}." in said and f"count-{each}." in said for each in range(1, number + 1))
    (row,) = closed(cli, until, 1)
    assert (row["agent"], row["branches"], row["complete"], row["title"]) == ("codex", 1, True, "TURN-1.")
    assert running.status()["notices"] == []


def test_a_subagent_and_a_fork_each_resume_in_a_fresh_container(cli, daemon, containers, codex, turn, until):
    daemon()
    spawn = call("spawn_agent", namespace="multi_agent_v1", message="SUB-TASK")
    leak = shell("echo $RIG_API_KEY; cat /tmp/odd/auth.json; echo be brief > /tmp/odd/AGENTS.md")
    codex.on("OPENER", leak, shell(PATCH), spawn, wait_for_subagent, "Opened.")
    codex.on("SUB-TASK", shell("echo from-below > sub.txt"), "Helped.")
    box, env = containers.run(*codex.docker_args), {"CODEX_HOME": "/tmp/odd"}
    box.write("/tmp/odd/auth.json", json.dumps({"OPENAI_API_KEY": LOGIN}))
    parent = codex.ask(box, "OPENER", env=env)
    fork = codex.ask(box, "FORKED", "fork", parent, env=env)
    codex.ask(box, "AFTERWARDS", "resume", parent, env=env)
    box.remove()
    assert {row["id"] for row in closed(cli, until, 2) if row["complete"]} == {parent, fork}

    everything = unpacked(cli.store)
    assert not any(
        word.encode() in everything for word in (API_KEY, LOGIN, "SQLite format", "skills/.system/.")
    )
    held = Stored(cli, parent)
    assert len(held.files("transcript")) == 2 and held.files("memory") == {"/tmp/odd/AGENTS.md"}
    assert held.files("artifact") == {"/tmp/outside.txt", "/workspaces/demo/sub.txt"}
    log = cli.ok("log", fork)
    assert "OPENER" in log and "FORKED" in log and "AFTERWARDS" not in log
    assert b"AFTERWARDS" not in b"".join(Stored(cli, fork).contents().values())
    assert "from-below" in cli.ok("log", parent)

    codex.on("READ", shell("echo got-$(cat sub.txt /tmp/outside.txt)"), "Done.")
    assert turn("READ", "resume", parent, labels={"agentstated.restore": parent}, env=env) == parent
    assert all(word in codex.last_conversation() for word in ("AFTERWARDS", "got-from-below far", "be brief"))
    closed(cli, until, 2)
    cli.ok("rm", parent, "--yes")
    assert turn("again", "resume", fork, labels={"agentstated.restore": fork}, env=env) == fork
    said = codex.last_conversation()
    assert "OPENER" in said and "FORKED" in said and "AFTERWARDS" not in said
    assert [(row["id"], row["branches"]) for row in closed(cli, until, 1)] == [(fork, 1)]


def test_a_session_killed_in_a_tool_call_resumes_and_so_does_a_fork_of_it(
    cli, daemon, containers, codex, turn, until
):
    daemon()
    codex.on("SLOW", shell("echo one > a"), shell("echo half > b; sleep 600", yield_time_ms=30_000), "Never.")
    box = containers.run(*codex.docker_args, command=codex.command("SLOW"))
    until(lambda: box.exists("b"))
    box.remove()
    session = closed(cli, until, 1)[0]["id"]
    codex.on("GO-ON", shell("echo has-$(cat a b)."), "Done.")
    assert turn("GO-ON", "resume", session, labels={"agentstated.restore": session}) == session
    assert all(words in codex.last_conversation() for words in ("SLOW", "sleep 600", "has-one half."))

    closed(cli, until, 1)
    fork = cli.ok("fork", session, "--before", "2").strip()
    assert turn("GO-ON", "resume", fork, labels={"agentstated.restore": fork}) == fork
    said = codex.last_conversation()
    assert "echo one" in said and "has-one" in said and "sleep 600" not in said


def test_in_a_config_directory_shared_with_the_host_only_its_own_sessions_are_taken(
    cli, daemon, containers, codex, until
):
    volume = containers.run("-v", "/home/agent", *codex.docker_args, labels={"agentstated.enable": "false"})
    theirs = codex.ask(volume, "theirs")
    daemon()
    box = containers.run("--volumes-from", volume.id, codex.docker_args[0], codex.docker_args[2])
    ours = codex.ask(box, "ours")
    box.remove()
    assert [row["id"] for row in closed(cli, until, 1)] == [ours] != [theirs]


def test_run_through_the_docker_api_and_a_rewind_in_place(cli, containers, codex):
    cli.env["AGENTSTATED_ACCESS"] = "exec"
    codex.on("BUILD", shell("echo one > a; sleep 2"), "Built.")
    cli.ok("run", "--", *containers.arguments(*codex.docker_args, command=codex.command("BUILD")))
    (row,) = cli.json("ls")
    assert row["complete"] and API_KEY.encode() not in unpacked(cli.store)

    box = containers.run(*codex.docker_args)
    report = cli.json("restore", row["id"], box.name)
    assert report["resume"].endswith(f"codex resume --cd . {row['id']}")
    codex.on("BREAK", shell("echo two > a"), "Broken.")
    codex.ask(box, "BREAK", "resume", row["id"])
    cli.ok("sync", box.name)
    cli.ok("rewind", row["id"], box.name, "--at", report["checkpoint"])
    codex.on("SHOW", shell("echo has-$(cat a)"), "Shown.")
    codex.ask(box, "SHOW", "resume", row["id"])
    assert "has-one" in codex.last_conversation() and "BREAK" not in codex.last_conversation()
