"""Whatever a container holds, capture stays inside it, ends, and says what it left."""

import os
import socket
import subprocess
import sys

import pytest

from tests.rig.agents import WORK, Agent, Stored, unpacked
from tests.rig.tools import require_root


def test_symlinks_never_lead_outside(agent, sync, cli, tmp_path):
    outside = tmp_path / "outside"
    outside.mkdir()
    (outside / "x.md").write_text("of-the-host")
    agent.write("CLAUDE.md", f"@{outside}/x.md @../../../outside/x.md")
    agent.path(agent.scratchpad).parent.mkdir(parents=True)
    for link in (
        "file",
        agent.scratchpad,
        f"{agent.config}/rules",
        f"{agent.config}/tasks",
        f"{agent.project}/memory",
    ):
        agent.path(link).symlink_to(outside)
    agent.path("up").symlink_to("../../../outside")
    assert sync(agent).entries[f"{WORK}/up"].type == "link"
    assert b"of-the-host" not in unpacked(cli.store)


def test_special_files_and_deep_trees_are_listed_and_stall_nothing(agent, sync, monkeypatch):
    os.mkfifo(agent.path("pipe"))
    os.mkfifo(agent.path(f"{agent.project}/other.jsonl"))
    os.mkfifo(agent.path(f"{agent.config}/.credentials.json"))
    os.truncate(agent.write("sparse"), 278 << 30)
    agent.write("fine.txt")
    monkeypatch.chdir(agent.path("."))
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind("socket")
    for _ in range(450):
        os.mkdir("deeper-still")
        os.chdir("deeper-still")
    stored = sync(agent, expect=3)
    assert "fine.txt" in stored
    lost = {path.removeprefix(WORK)[:7]: skip.lost for path, skip in stored.skipped.items()}
    assert lost == {"/pipe": False, "/socket": False, "/sparse": True, "/deeper": True}


def test_what_is_over_a_limit_is_listed_and_the_rest_carries_on(agent, sync, cli):
    limits = {"MAX_FILE_SIZE": "100KiB", "MAX_SESSION_SIZE": "200KiB", "MAX_FILES": "30"}
    cli.env |= {f"AGENTSTATED_CAPTURE_{name}": value for name, value in limits.items()}
    agent.write("grows", "small")
    sync(agent)
    agent.write("grows", "x" * 200_000)
    for number in range(4):
        agent.write(f"large/{number}", os.urandom(90_000))
    sync(agent, expect=3)
    for number in range(40):
        agent.write(f"many/{number}")
    sync(agent, expect=3)
    shown = cli.ok("show", agent.id)
    assert "capture.max_file_size" in shown and "capture.max_files" in shown
    agent.say("still kept " * 3000).write(f"{agent.project}/memory/new.md")
    stored = sync(agent, expect=3)
    assert stored["grows"] == b"small"
    assert b"still kept" in stored[agent.transcript] and f"{agent.project}/memory/new.md" in stored
    assert "capture.max_session_size" in cli.ok("show", agent.id)
    assert f"lacks {agent.cwd}/" in cli("sync", "--root", agent.root).stderr
    assert not cli.json("ls")[0]["complete"]
    cli.env = {name: value for name, value in cli.env.items() if "_CAPTURE_" not in name}
    assert sync(agent).summary.complete


def test_a_session_id_too_long_to_store_is_reported(agent, sync, capsys):
    Agent(agent.root, session="é" * 100).say()
    assert agent.transcript in sync(agent, expect=3)
    assert "too long an id" in capsys.readouterr().err


def test_a_transcript_under_another_workspaces_id_is_a_foreign_branch(daemon, containers, cli, stored, until):
    require_root()
    daemon()
    owner, intruder = (
        containers.run(labels={"agentstated.workspace": name}) for name in ("owner", "intruder")
    )
    agent = Agent(f"/proc/{owner.pid}/root").say("the real one")
    agent.write("private.txt")
    stored(agent, lambda found: "private.txt" in found)
    Agent(f"/proc/{intruder.pid}/root", session=agent.id).say("forged")
    branches = stored(agent, lambda found: len(found.session.branches) == 2).session.branches
    assert [branch.foreign for branch in branches] == [True, False]
    for choice in ({}, {"workspace": "owner"}):
        assert b"forged" not in Stored(cli, agent.id, **choice)[agent.transcript]
    assert "private.txt" not in Stored(cli, agent.id, workspace="intruder")


@pytest.mark.parametrize(
    "closed", ["{config}", "{config}/projects", "{project}", "{transcript}", "{config}/.credentials.json"]
)
def test_agent_state_that_cannot_be_read_is_an_error_and_never_no_sessions(closed, agent, cli):
    agent.write(f"{agent.config}/.credentials.json", "{}")
    closed = closed.format(**vars(agent))
    agent.path(closed).chmod(0)
    # Root reads past any mode, unless it gives up these two capabilities.
    weak = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] if os.geteuid() == 0 else []
    command = [*weak, sys.executable, "-m", "agentstated", "sync", "--root", agent.root]
    done = subprocess.run(command, env=cli.environment(), capture_output=True, text=True, check=False)
    assert done.returncode == 3 and closed in done.stderr and "Permission denied" in done.stderr


def imports_of_imports(agent):
    agent.write("CLAUDE.md", " ".join(f"@m/{n}.md" for n in range(1000)))
    for n in range(1000):
        agent.write(f"m/{n}.md", " ".join(f"@{n}/{k}.md" for k in range(1000)))


HOSTILE = {
    "imports of imports": imports_of_imports,
    "blank lines": lambda agent: agent.append(agent.transcript, b"\n" * 50_000_000),
    "one endless line": lambda agent: agent.append(agent.transcript, b'{"a":"' + b"x" * 100_000_000 + b"\n"),
    "deep import": lambda agent: agent.write("CLAUDE.md", f"@/{'a/' * 1100}x.md"),
}


@pytest.mark.parametrize("kind", HOSTILE)
def test_what_a_container_supplies_is_read_under_a_cap_on_time_and_memory(kind, agent, cli):
    HOSTILE[kind](agent)
    agent.use_write("/tmp/last.txt")
    command = ["prlimit", "--cpu=10", f"--data={600 << 20}", sys.executable, "-m", "agentstated"]
    done = subprocess.run([*command, "sync", "--root", agent.root], env=cli.environment(), check=False)
    assert done.returncode == (3 if kind == "imports of imports" else 0)
    assert "/tmp/last.txt" in Stored(cli, agent.id)
