"""What a session holds, and what stays behind."""

import os
import shutil
import subprocess
import time

import pytest

from tests.rig.agents import WORK, Agent, Stored, unpacked
from tests.rig.engine import docker
from tests.rig.model import tool
from tests.rig.tools import require_root

C = "/home/agent/.claude"


def test_each_kind_is_found_and_the_rest_of_the_config_directory_is_not(agent, sync):
    agent.record(type="assistant", slug="brave-plan")
    own = f"{agent.project}/{agent.id}"
    kinds = {
        "transcript": [
            *(f"{own}/subagents/agent-1.jsonl", f"{own}/tool-results/1.txt", f"{own}.orphaned-1.jsonl"),
            *(
                f"{C}/file-history/{agent.id}/ab@v1",
                f"{C}/tasks/{agent.id}/1.json",
                f"{C}/plans/brave-plan.md",
            ),
        ],
        "memory": [
            *(
                f"{C}/CLAUDE.md",
                f"{C}/rules/a.md",
                f"{C}/skills/s/SKILL.md",
                f"{agent.project}/memory/MEMORY.md",
            ),
            *(
                f"{WORK}/CLAUDE.md",
                f"{WORK}/sub/CLAUDE.md",
                f"{WORK}/.claude/agents/a.md",
                "/workspaces/CLAUDE.md",
            ),
        ],
        "scratchpad": [f"{agent.scratchpad}/n.txt", f"{os.path.dirname(agent.scratchpad)}/tasks/b.output"],
        "artifact": [f"{WORK}/out/report.md", f"{WORK}/.env.example"],
    }
    others = [
        *(
            f"{C}/settings.json",
            f"{C}/history.jsonl",
            f"{C}/session-env/{agent.id}/a.sh",
            f"{C}/plans/other.md",
        ),
        *(
            f"{C}/tasks/other/1.json",
            "/home/agent/.claude.json",
            "/tmp/claude-1000/bash-edit-diff/x",
            "/etc/x",
        ),
    ]
    for path in (*others, *(path for paths in kinds.values() for path in paths)):
        agent.write(path)
    stored = sync(agent)
    kinds["transcript"].append(agent.transcript)
    assert {kind: stored.files(kind) for kind in kinds} == {kind: set(paths) for kind, paths in kinds.items()}
    assert stored.summary.title == "hello"


def test_the_scratchpad_whose_path_names_no_session(agent, sync):
    agent.use_write("/tmp/claude-1000/s/123456789012/scratchpad/a.txt", "mine")
    assert sync(agent)["/tmp/claude-1000/s/123456789012/scratchpad/a.txt"] == b"mine"


def test_imports_and_linked_memory_are_followed_but_never_to_credentials(agent, sync):
    agent.write(f"{C}/CLAUDE.md", "@~/notes/style.md @~/.aws/credentials @~/.claude/settings.json")
    agent.write("/home/agent/notes/style.md", "@more.md")
    for path in ("notes/more.md", ".aws/credentials", ".claude/settings.json", "dotfiles/skills/s.md"):
        agent.write(f"/home/agent/{path}")
    agent.path(f"{C}/skills").symlink_to("/home/agent/dotfiles/skills")
    names = (".claude/CLAUDE.md", "notes/style.md", "notes/more.md", ".claude/skills", "dotfiles/skills/s.md")
    assert sync(agent).files("memory") == {f"/home/agent/{name}" for name in names}


def test_credentials_and_caches_are_left_out_and_listed(agent, sync, cli):
    files = [".env", ".npmrc", ".mcp.json", ".claude/settings.local.json", "deep/id_rsa", "gha-creds-1.json"]
    folders = {".aws": "config", "node_modules": "a/b.js", "env": "pyvenv.cfg", "target": "CACHEDIR.TAG"}
    for path in (*files, *(f"{folder}/{name}" for folder, name in folders.items())):
        agent.write(path, "stays-behind")
    agent.write("server.pem", "-----BEGIN PRIVATE KEY-----\nstays-behind\n")
    agent.write(".git/HEAD", "ref: refs/heads/main\n")
    agent.write(".git/config", '[remote "o"]\nurl = https://me:stays-behind@example.com/r\n')
    stored = sync(agent)
    assert stored.skipped.keys() == {f"{WORK}/{path}" for path in (*files, *folders, "server.pem")}
    assert b"https://example.com/r" in stored[".git/config"]
    assert b"stays-behind" not in unpacked(cli.store, cli.state_dir)
    assert stored.summary.complete


@pytest.mark.parametrize("cwd", ["/", "/home/agent"])
def test_a_working_directory_of_root_or_home_does_not_sweep_in_the_system(cwd, tmp_path, sync):
    agent = Agent(tmp_path / "root", cwd).say()
    for path in (
        "/usr/lib/x",
        "/etc/shadow",
        "/home/agent/.cache/x",
        "/home/agent/.bash_history",
        f"{C}/history.jsonl",
    ):
        agent.write(path)
    written = [agent.write("report.md"), agent.use_write("/home/agent/.config/tool.toml")]
    assert {agent.path(path) for path in sync(agent).files("artifact")} == set(written)


def test_a_transcript_that_moves_or_is_replaced_keeps_its_session_and_history(agent, sync, cli):
    agent.say("early " * 1000).write("a.txt")
    first = sync(agent)
    moved = Agent(agent.root, "/workspaces/other", session=agent.id)
    moved.path(moved.project).mkdir()
    agent.path(agent.transcript).rename(moved.path(moved.transcript))
    moved.record(type="relocated", relocatedCwd=moved.cwd).write("b.txt")
    stored = sync(moved)
    assert stored.files() == {moved.transcript, f"{WORK}/a.txt", "/workspaces/other/b.txt"}
    assert (
        stored.state.files[f"project/{agent.id}.jsonl"].pieces[0] == first.entries[agent.transcript].pieces[0]
    )
    moved.write(moved.transcript, "")
    moved.say("compacted")
    assert b"early" not in sync(moved)[moved.transcript]
    assert "early" in cli.ok("log", agent.id)


def test_the_clean_up_of_the_cli_is_no_deletion_but_the_agents_own_is(agent, sync):
    swept = [f"{agent.project}/{agent.id}/tool-results/1.txt", f"{C}/file-history/{agent.id}/ab@v1"]
    deleted = ["gone.txt", f"{agent.scratchpad}/gone.txt", f"{agent.project}/memory/gone.md"]
    for path in (*swept, *deleted, f"{agent.scratchpad}/kept.txt"):
        agent.write(path)
    before = sync(agent)
    for path in (*swept, *deleted):
        agent.path(path).unlink()
    sync(agent)
    shutil.rmtree(agent.path("/tmp"))
    assert sync(agent).files() == {agent.transcript, *swept, f"{agent.scratchpad}/kept.txt"}
    assert all(path in before for path in deleted)


def test_old_sessions_keep_what_they_name_and_the_last_gets_the_rest(agent, sync, cli):
    agent.use_write("named.txt")
    os.utime(agent.path(agent.transcript), (time.time() - 3600,) * 2)
    later = Agent(agent.root).say()
    later.write("other.txt")
    assert sync(later).files("artifact") == {f"{WORK}/named.txt", f"{WORK}/other.txt"}
    assert Stored(cli, agent.id).files("artifact") == {f"{WORK}/named.txt"}


def test_include_reaches_outside_and_into_caches_and_exclude_leaves_out(agent, sync, cli):
    cli.env["AGENTSTATED_CAPTURE_EXCLUDE"] = "*.iso,build/"
    wanted = ["/var/log/app/a.log", f"{WORK}/node_modules/pkg/fix.js"]
    for path in (
        *wanted,
        "/var/log/app/b.txt",
        "/var/log/app/.env",
        "node_modules/other/x.js",
        "a.iso",
        "build/x",
    ):
        agent.write(path)
    globs = ("/var/log/app/*.log", "/var/log/app/.env", "node_modules/pkg/**")
    assert sync(agent, *(f"--include={glob}" for glob in globs)).files("artifact") == set(wanted)


def test_our_own_store_is_never_captured(agent, sync, cli):
    cli.env |= {"AGENTSTATED_STORE": agent.path("store"), "AGENTSTATED_STATE_DIR": agent.path("state")}
    sync(agent)
    assert sync(agent).files() == {agent.transcript}


def test_a_sync_with_nothing_new_writes_nothing(agent, sync, cli):
    agent.write("a.txt")
    first = sync(agent).state.point
    assert sync(agent).state.point == first
    shutil.rmtree(cli.state_dir)
    assert sync(agent).state.point == first


@pytest.mark.parametrize("access", ["direct", "exec"])
def test_only_what_differs_from_the_image_is_an_artifact(access, containers, cli, daemon, stored, tmp_path):
    require_root()
    cli.env["AGENTSTATED_ACCESS"] = access
    base = containers.run()
    base.sh("mkdir src; for name in same edited early late src/moved CLAUDE.md; do echo old > $name; done")
    image = base.docker("commit").stdout.decode().strip()
    try:
        # Some images tell times to the second.
        time.sleep(1)
        box = containers.run(image=image)
        box.sh("rm early")
        agent = Agent(f"/proc/{box.pid}/root").say()
        daemon()
        assert stored(agent).files() == {agent.transcript, f"{WORK}/CLAUDE.md"}
        box.sh("echo new > edited; rm late; mv src lib")
        state = stored(
            agent, lambda found: len(found.deleted) >= 4 and "lib/moved" in found and "edited" in found
        )
        assert state.files("artifact") == {f"{WORK}/edited", f"{WORK}/lib/moved"}
        assert state.deleted == {f"{WORK}/{name}" for name in ("early", "late", "src", "src/moved")}
    finally:
        containers.remove_all()
        docker("rmi", image)


def test_a_deletion_from_the_image_outlasts_the_looks_before_it_is_stored(containers, daemon, stored):
    require_root()
    base = containers.run()
    base.sh("touch $(seq 20)")
    image = base.docker("commit").stdout.decode().strip()
    try:
        box = containers.run(image=image)
        agent = Agent(f"/proc/{box.pid}/root").say()
        daemon()
        stored(agent)
        # Each new folder brings on a look, and they come faster than checkpoints do.
        box.sh("for n in $(seq 20); do rm $n; sleep 0.02; mkdir new$n; sleep 0.02; done")
        box.kill()
        state = stored(agent, lambda found: found.state.point.closed)
        assert state.deleted == {f"{WORK}/{n}" for n in range(1, 21)}
    finally:
        containers.remove_all()
        docker("rmi", image)


def test_the_daemon_spares_ignored_files_of_a_bind_mount_and_sync_does_not(
    containers, cli, daemon, stored, tmp_path
):
    require_root()
    checkout = tmp_path / "checkout"
    subprocess.run(["git", "init", "-q", checkout], check=True)
    (checkout / ".gitignore").write_text("*.local\nbuild/\n")
    (checkout / "old.txt").write_text("from before")
    daemon()
    box = containers.run("-v", f"{checkout}:{WORK}", user="root")
    agent = Agent(f"/proc/{box.pid}/root").say()
    agent.write("private.local")
    agent.use_write("build/named.txt")
    agent.write("new.txt")
    state = stored(agent, lambda found: "new.txt" in found and "build/named.txt" in found)
    # A clone would lack an untracked file, however old it is.
    assert "private.local" not in state and "old.txt" in state
    cli.ok("sync", box.name)
    assert "private.local" in Stored(cli, agent.id)


@pytest.mark.parametrize("access", ["direct", "exec"])
def test_places_that_only_the_agents_process_names_are_found(
    access, containers, cli, daemon, model, stored, until
):
    cli.env["AGENTSTATED_ACCESS"] = access
    box = containers.run(*model.docker_args)
    box.sh("mkdir -m 777 /data /data/tmp", user="root")
    daemon()
    model.on(
        "GO",
        tool("Bash", command="sleep 60", run_in_background=True),
        tool("Bash", command="sleep 1"),
        "Done.",
    )
    session = "11111111-2222-4333-8444-555555555555"
    env = {"CLAUDE_CONFIG_DIR": "/data/config", "CLAUDE_CODE_TMPDIR": "/data/tmp"}
    box.exec(*model.command("GO", "--session-id", session), env=env, detach=True)
    agent = type("Agent", (), {"id": session})
    state = stored(agent, lambda found: found.files("scratchpad"))
    assert f"/data/config/projects/-workspaces-demo/{session}.jsonl" in state
    assert all(path.startswith("/data/tmp/claude-1000/") for path in state.files("scratchpad"))


def test_the_file_history_of_a_credential_file_stays_behind(containers, cli, daemon, model):
    daemon()
    box = containers.run(*model.docker_args, env={"CLAUDE_CODE_ENABLE_SDK_FILE_CHECKPOINTING": "true"})
    box.sh("printf 'A=1\\nB=2\\n' > .env; echo 'A=1' > plain.txt")
    steps = [
        step
        for path in (f"{WORK}/.env", f"{WORK}/plain.txt")
        for step in (
            tool("Read", file_path=path),
            tool("Edit", file_path=path, old_string="A=1", new_string="A=3"),
        )
    ]
    model.on("GO", *steps, "Done.")
    session = model.ask(box, "GO")["session_id"]
    assert "B=2" in box.sh(f"cat {C}/file-history/{session}/*")
    cli.ok("sync", box.name)
    state = Stored(cli, session)
    assert [state[path] for path in state.files() if "/file-history/" in path] == [b"A=1\n"]
    assert b"A=1\nB=2" not in unpacked(cli.store)


def test_a_file_that_prune_has_thinned_is_stored_again(agent, sync, command):
    agent.write("a.txt", "bytes")
    sync(agent)
    time.sleep(0.01)
    assert command("prune", "--files-max-age", "0") == 0
    assert sync(agent)["a.txt"] == b"bytes"


@pytest.mark.parametrize("link", [C, f"{C}/projects", "{project}", "{project}/{id}.jsonl"])
def test_a_symlink_on_the_way_to_a_transcript_is_followed_and_the_cli_finds_it_after_a_restore(
    link, agent, sync, command, tmp_path
):
    link = agent.path(link.format(project=agent.project, id=agent.id))
    agent.path("/data").mkdir()
    link.rename(agent.path("/data/moved"))
    link.symlink_to("/data/moved")
    sync(agent)
    assert command("restore", agent.id, "--to", tmp_path / "out") == 0
    assert b"hello" in (tmp_path / "out" / agent.transcript[1:]).read_bytes()


def test_a_symlink_in_a_sessions_own_folders_brings_its_target(agent, sync):
    links = {f"{agent.project}/{agent.id}": "own", f"{C}/tasks/{agent.id}": "tasks", agent.scratchpad: "pad"}
    for link, name in links.items():
        agent.write(f"/data/{name}/file")
        agent.path(link).parent.mkdir(parents=True, exist_ok=True)
        agent.path(link).symlink_to(f"/data/{name}")
    assert sync(agent).files() >= {*links, *(f"/data/{name}/file" for name in links.values())}


@pytest.mark.parametrize(
    "settings", [f"{C}/settings.json", ".claude/settings.json", ".claude/settings.local.json"]
)
def test_auto_memory_is_taken_wherever_a_setting_puts_it(settings, agent, sync):
    agent.write(settings, '{"autoMemoryDirectory": "~/notes"}')
    agent.write("/home/agent/notes/MEMORY.md")
    assert "/home/agent/notes/MEMORY.md" in sync(agent).files("memory")


def test_workflows_loops_and_a_teams_tasks_are_taken(agent, sync):
    paths = {
        f"{C}/{name}" for name in ("workflows/a.js", "loop.md", "tasks/blue/1.json", "teams/blue/config.json")
    }
    for path in paths:
        agent.write(path)
    assert sync(agent.record(type="user", teamName="blue")).files() >= paths


def test_an_added_folder_is_a_tree_but_one_that_only_holds_others_is_not(agent, sync):
    snapshot = {"additionalWorkingDirectories": ["/srv/lib", "/tmp", "/home/agent"]}
    agent.record(type="attachment", attachment={"type": "environment", "snapshot": snapshot})
    for path in ("/srv/lib/by-shell", "/srv/other", "/tmp/other", "/home/agent/other"):
        agent.write(path)
    assert sync(agent).files("artifact") == {"/srv/lib/by-shell"}


def test_a_written_file_that_may_hold_credentials_is_listed_with_the_reason(agent, sync):
    paths = [f"{WORK}/.env", f"{C}/session-env/x.sh", "/home/agent/.ssh/config"]
    for path in paths:
        agent.use_write(path)
    stored = sync(agent)
    assert all("credential" in stored.skipped[path].reason and path not in stored for path in paths)


def test_a_transcript_never_goes_back_to_an_older_copy_of_itself(agent, sync):
    sync(agent)
    copy = Agent(agent.root, config="/tmp/claude-resume-1", session=agent.id)
    copy.write(copy.transcript, agent.path(agent.transcript).read_bytes())
    os.utime(agent.path(agent.transcript), (time.time() - 60,) * 2)
    sync(copy.say("second turn"))
    shutil.rmtree(copy.path(copy.config))
    stored = sync(agent)
    assert b"second turn" in stored[agent.transcript] and stored.files() == {agent.transcript}


def test_a_deletion_from_the_root_folder_is_seen_through_the_docker_api(containers, cli):
    require_root()
    cli.env["AGENTSTATED_ACCESS"] = "exec"
    box = containers.run("--workdir=/", user="root")
    agent = Agent(f"/proc/{box.pid}/root", "/").say()
    box.sh("rm -r /workspaces")
    cli.ok("sync", box.name)
    assert Stored(cli, agent.id).deleted == {"/workspaces", WORK}
