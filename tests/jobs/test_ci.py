"""The scripts of the GitHub Action and the GitLab template."""

import os
import shlex
import shutil
import signal
import subprocess
import sys
import time

import pytest

from agentstated.errors import Exit
from agentstated.redact.keyring import write_key
from tests.jobs.ci import ACTION, GITHUB, GITLAB_ENV, ROOT, TAGS, TEMPLATE, GitHub, GitLab
from tests.jobs.scripts import AGENT, SESSION, TRANSCRIPT
from tests.rig.agents import Agent, Stored
from tests.rig.product import EXECUTABLE

AWKWARD = 'note=it\'s "$(touch ran)" `touch ran` *'
SECRET = {"WORDS": "plain-looking"}
WORK = AGENT + "say 'working with plain-looking'; echo found > /tmp/report.txt; echo ready; "
WAIT = "until [ -e /tmp/go ]; do sleep 0.05; done"


@pytest.fixture(params=["github", "gitlab"])
def play(request, spawn, tmp_path, containers, cli):
    """Runs a job whose agent is in a container that the job starts."""

    def play(script, meanwhile=None, store=None, deadline="1m", more=()):
        store = cli.env["AGENTSTATED_STORE"] if store is None else store
        words = containers.arguments("--env=SCRIPT", "--tmpfs=/run", command='eval "$SCRIPT"')
        env = {"SCRIPT": script, **SECRET}
        options = {"tags": f"{AWKWARD}\nb=c\n", "include": "/tmp/*.txt", "retain": "14d"}
        options |= {"mask-env": "SPARE WORDS", "deadline": deadline, **dict(more)}
        if request.param == "github":
            inputs = {"command": "run", "store": store, "docker-args": "\n".join(words), **options}
            return GitHub(spawn, tmp_path).use(inputs, env, meanwhile)
        env |= {f"AGENT_STATE_{name.upper().replace('-', '_')}": value for name, value in options.items()}
        env |= {"AGENTSTATED_STORE": store}
        return GitLab(spawn, tmp_path).play(
            ".agentstated-run", f"agentstated_run {shlex.join(words)}", env, meanwhile
        )

    return play


def assert_kept(cli, job, tags=TAGS):
    stored = Stored(cli, SESSION)
    assert b"working with" in stored[TRANSCRIPT]
    assert b"plain-looking" not in stored[TRANSCRIPT]
    assert stored["/tmp/report.txt"] == b"found\n"
    assert stored.summary.tags == {**tags, "note": AWKWARD.partition("=")[2], "b": "c"}
    assert stored.summary.retain == 14 * 86400
    assert not stored.summary.gaps
    assert job.summary.count("agentstated restore") == 1
    assert SESSION in job.summary
    assert not list(job.folder.rglob("ran"))


@pytest.mark.parametrize("code", [0, 3])
def test_a_job_keeps_its_state_and_its_result(code, play, cli, remaining):
    job = play(WORK + f"exit {code}")
    assert (job.code, job.leftovers, remaining()) == (code, None, []), job.log
    assert_kept(cli, job)


def test_a_job_that_is_cancelled_and_then_killed_keeps_its_state(play, cli, remaining):
    def cancel(process):
        os.killpg(process.pid, signal.SIGINT)
        os.killpg(process.pid, signal.SIGKILL)
        return True

    job = play("trap '' INT; trap 'say goodbye; exit' TERM" + WORK + WAIT, cancel)
    assert (job.codes[-1], job.leftovers, remaining()) == (0, None, []), job.log
    assert_kept(cli, job)
    assert b"goodbye" in Stored(cli, SESSION)[TRANSCRIPT]


@pytest.mark.parametrize(("play", "refusing"), [("github", False), ("gitlab", True)], indirect=["play"])
def test_an_outage_fails_the_job_and_leaves_an_artifact(play, refusing, cli, wire, remaining, tmp_path):
    def outage(_):
        wire.fail(403, times=None) if refusing else wire.down()
        subprocess.run(["docker", "exec", "--detach", *remaining(), "touch", "/tmp/go"], check=True)

    cli.env |= wire.env
    job = play(WORK + WAIT + "; say late", outage, deadline="1m" if refusing else "4s")
    assert job.code == Exit.NOT_STORED, job.log
    assert "Not everything is stored" in job.summary
    wire.heal()
    cli.env["AGENTSTATED_STATE_DIR"] = tmp_path / "laptop"
    cli.ok("sync", "--leftovers-from", job.leftovers)
    assert_kept(cli, job)
    assert b"late" in Stored(cli, SESSION)[TRANSCRIPT]


def test_the_sealing_key_is_taken_as_a_secret_and_left_nowhere(play, cli, tmp_path):
    key = tmp_path / "shared.key"
    write_key(key)
    secret = next(line for line in key.read_text().splitlines() if line.startswith("AGE-"))
    job = play(WORK + "echo plain-looking > /tmp/token.txt", more={"secrets-key": secret})
    assert job.code == 0, job.log
    assert not [
        path for path in job.folder.rglob("*") if path.is_file() and secret.encode() in path.read_bytes()
    ]
    cli.ok(
        "restore", SESSION, "--to", tmp_path / "out", "--unseal", env={"AGENTSTATED_SECRETS_KEY_FILE": key}
    )
    assert (tmp_path / "out/tmp/token.txt").read_text() == "plain-looking\n"


def test_the_prune_job_has_a_stage_that_every_pipeline_has():
    assert {job["stage"] for name, job in TEMPLATE.items() if not name.startswith(".")} == {".post"}


def test_no_agent_starts_without_a_store_that_works(play, tmp_path):
    (tmp_path / "file").touch()
    for store, code in (("", Exit.USAGE), (tmp_path / "file/store", Exit.STORE)):
        job = play("echo started", store=store)
        assert (job.code, "started" in job.log, "store" in job.log) == (code, False, True), job.log


def test_github_syncs_after_another_step_even_when_cancelled(spawn, cli, tmp_path):
    earlier = Agent(tmp_path / "root").say("of an earlier job")
    os.utime(earlier.path(earlier.transcript), (time.time() - 60,) * 2)
    agent, job = Agent(tmp_path / "root"), GitHub(spawn, tmp_path)
    inputs = {"command": "sync", "store": cli.store, "root": agent.root, "mask-env": "WORDS"}
    job.use({"command": "check", "store": cli.store}).use(inputs | {"allow-empty": "true"})
    assert job.code == 0, job.log
    assert job.use(inputs).code == Exit.NOT_FOUND
    agent.say("plain-looking")
    job.cancelled = True
    assert job.use(inputs, SECRET).codes[-1] == 0, job.log
    assert Stored(cli, agent.id).summary.tags == TAGS
    assert b"plain-looking" not in Stored(cli, agent.id)[agent.transcript]
    assert agent.id in job.summary
    assert [row["id"] for row in cli.json("ls")] == [agent.id]


def test_gitlab_syncs_the_root_of_the_container_that_a_failed_job_is_in(spawn, cli, containers, tmp_path):
    job = GitLab(spawn, tmp_path)
    cli.store.mkdir()
    python = {sys.prefix, sys.base_prefix, "/usr/lib", str(ROOT / "agentstated")}
    python |= {os.path.dirname(os.path.dirname(pytest.__file__))}
    flags = [*(f"--volume={path}:{path}:ro" for path in python), f"--volume={cli.store}:/store"]
    env = {**GITLAB_ENV, **SECRET, "CI_PROJECT_DIR": "/workspaces/demo", "AGENTSTATED_STORE": "/store"}
    env |= {"AGENT_STATE_TAGS": f"{AWKWARD}\nb=c", "AGENT_STATE_INCLUDE": "/tmp/*.txt"}
    env |= {"AGENT_STATE_RETAIN": "14d", "AGENT_STATE_MASK_ENV": "WORDS", "PATH": f"/bin:{EXECUTABLE.parent}"}
    box = containers.run(*flags, env=env, user=0)
    shell = ["docker", "exec", box.id, "sh", "-ec"]
    job.play(".agentstated-sync", WORK + "echo made > made.txt; exit 3", {}, shell=shell)
    assert job.codes == [3, 0], job.log
    box.sh(f"chown -R {os.getuid()} /store")
    subprocess.run(["docker", "cp", f"{box.id}:/workspaces/demo/agentstated-job", job.checkout], check=True)
    assert_kept(cli, job)
    assert Stored(cli, SESSION).files() == {TRANSCRIPT, "/tmp/report.txt", "/workspaces/demo/made.txt"}

    # On a shared runner: that session is an earlier job's, and a job in another checkout is at work too.
    ours, theirs = SESSION.replace("1", "8"), SESSION.replace("1", "9")
    script = AGENT.replace(SESSION, ours) + "say ours"
    script += AGENT.replace(SESSION, theirs).replace("demo", "other") + "say theirs"
    shell[2:2] = ["--env=CI_SHARED_ENVIRONMENT=true", "--env=CI_JOB_ID=3", "--env=AGENT_STATE_INCLUDE="]
    assert GitLab(spawn, tmp_path).play(".agentstated-sync", script, {}, shell=shell).codes == [0, 0]
    box.sh(f"chown -R {os.getuid()} /store")
    assert {row["id"] for row in cli.json("ls")} == {SESSION, ours}
    assert [row["id"] for row in cli.json("ls", "--tag", "attempt=3")] == [ours]


@pytest.mark.parametrize("system", ["github", "gitlab"])
def test_the_scheduled_job_prunes_what_other_runners_stored(system, spawn, cli, tmp_path, until):
    cli.ok("sync", "--root", Agent(tmp_path / "root").say().root, env={"AGENTSTATED_HOST_ID": "gone"})

    def pruned():
        if system == "github":
            job = GitHub(spawn, tmp_path).use({"command": "prune", "store": cli.store, "max-age": "0.1s"})
        else:
            env = {"AGENTSTATED_STORE": cli.store, "AGENT_STATE_MAX_AGE": "0.1s"}
            job = GitLab(spawn, tmp_path).play("agentstated-prune", None, env)
        assert job.code == 0, job.log
        return not cli.json("ls")

    until(pruned)


def test_actionlint_accepts_the_example_and_no_script_is_interpolated(require, tmp_path):
    shutil.copytree(GITHUB, tmp_path / ".github/agentstated/deploy/ci/github")
    (tmp_path / ".git").mkdir()
    (workflow := tmp_path / ".github/workflows/agent.yml").parent.mkdir()

    def lint(text):
        workflow.write_text(text)
        return subprocess.run(
            [require("actionlint")], cwd=tmp_path, capture_output=True, text=True, check=False
        )

    example = (GITHUB / "example.yml").read_text()
    assert (done := lint(example)).returncode == 0, done.stdout + done.stderr
    assert "is not defined in action" in lint(example.replace("retain:", "retian:")).stdout
    assert not any("${{" in step.get("run", "") for step in ACTION["runs"]["steps"])
