"""Rewinding a checkout on the host, whether it is the one that was captured or another clone."""

import os
import shlex
import subprocess

import pytest

from agentstated.errors import Exit
from tests.rig.agents import Agent

GIT = {f"GIT_{who}_{what}": "a@example.com" for who in ("AUTHOR", "COMMITTER") for what in ("NAME", "EMAIL")}
VIEW = "git status -sb; git log --format='%H %s' --branches --tags; git stash list; git diff HEAD; ls -R"
HISTORY = (
    "git init -qb main .; for f in kept edited doomed; do echo $f > $f; done; git add .; git commit -qm base"
)
EARLY = "git checkout -qb feature; echo 1 >> edited; git commit -qam early; echo staged > kept; git add kept"
LATE = """git commit -qm late; git tag v1; git checkout -qb other; git rm -q doomed; git commit -qm later
echo s >> edited; git stash -q; mkdir new; echo x > new/file"""


def sh(folder, script):
    folder.mkdir(parents=True, exist_ok=True)
    done = subprocess.run(
        ["sh", "-ec", script], cwd=folder, env=os.environ | GIT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture
def worked(cli, tmp_path):
    """A session of two checkpoints, and what git showed at each."""
    sh(tmp_path / "origin", HISTORY)
    agent, views = Agent(tmp_path / "source"), []
    sh(agent.path("."), f"git clone -q --no-local {tmp_path}/origin .")
    for script in (EARLY, LATE):
        agent.say(script)
        views.append(sh(agent.path("."), f"({script}) >/dev/null; {VIEW}"))
        cli.ok("sync", "--root", agent.root)
    return agent, views


@pytest.mark.parametrize("is_clone", [True, False])
def test_git_goes_back_and_the_undo_brings_it_forward(cli, worked, tmp_path, is_clone):
    (agent, views), checkout = worked, tmp_path / "mine"
    sh(
        checkout,
        f"git clone -q --no-local {tmp_path}/origin ." if is_clone else f"cp -a {agent.path('.')}/. .",
    )
    cli.ok("restore", agent.id, "--here", cwd=checkout)
    assert sh(checkout, VIEW) == views[1]
    undo = cli.json("rewind", agent.id, "--here", "--at", "1", cwd=checkout)["undo"]
    assert sh(checkout, VIEW + "; git for-each-ref refs/agentstated") == views[0]
    cli.ok(*shlex.split(undo)[1:], cwd=checkout)
    assert sh(checkout, VIEW) == views[1]

    mine = sh(checkout, f"git commit -qm mine --allow-empty; {VIEW}")
    done = cli("rewind", agent.id, "--here", "--at", "1", cwd=checkout)
    assert done.returncode == Exit.PARTIAL and "while no session ran" in done.stdout
    assert sh(checkout, VIEW) == mine
