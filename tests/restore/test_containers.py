import json
import os
import secrets
from contextlib import contextmanager

import pytest

from agentstated.errors import Exit
from agentstated.restore.restorer import RestoreOptions, restore
from agentstated.runtimes.docker.runtime import DockerRuntime
from agentstated.spool.overlay import open_archive
from tests.rig.engine import docker
from tests.rig.model import TOOLS, tool
from tests.rig.tools import require_root

FILES = {"work/src/a": b"work", "scratch/scratchpad/n": b"note", "memory/MEMORY.md": b"memory"}


@pytest.fixture
def session(stored):
    stored.commit({stored.transcript: b"{}\n", **FILES})
    return stored


def owners(box, *paths):
    return set(box.sh('find "$@" | xargs stat -c %u', *paths, user="0").split())


@pytest.mark.parametrize("way", ["direct", "exec", "created", "stopped"])
def test_a_container_in_any_state_gets_the_files_as_its_user(cli, containers, session, way):
    if way == "direct":
        require_root()
    box = containers.create() if way == "created" else containers.run()
    if way == "stopped":
        box.kill()
        box.wait()
    printed = cli.ok("restore", "latest", box, "--access", way if way in ("direct", "exec") else "auto")
    assert printed.endswith(f"{box} claude --resume {session.id}\n")
    box.start()
    assert {path: box.read(session.layout.absolute(path)) for path in FILES} == FILES
    assert owners(box, "/home/agent/.claude", "/tmp/claude-1000", "/workspaces/demo") == {"1000"}
    assert box.sh("stat -c %a /tmp/claude-1000") == "700\n"


def test_another_user_and_working_directory_move_the_paths(cli, containers, session):
    box = containers.run("-w", "/app", user="other", env={"TMPDIR": "/tmp/t"})
    cli.ok("restore", session.id, box)
    assert box.read(f"/home/other/.claude/projects/-app/{session.id}.jsonl") == b"{}\n"
    assert box.read("/home/other/.claude/projects/-app/memory/MEMORY.md") == b"memory"
    assert box.read(f"/tmp/t/claude-1001/-app/{session.id}/scratchpad/n") == b"note"
    assert owners(box, "/app", "/home/other/.claude", "/tmp/t") == {"1001"}


@pytest.mark.parametrize("access", ["auto", "exec"])
def test_a_read_only_root_takes_what_its_tmpfs_can(cli, containers, session, access):
    box = containers.run("--read-only", "--tmpfs", "/home/agent", "--tmpfs", "/tmp")
    done = cli("restore", session.id, box, "--json", "--access", access)
    assert done.returncode == Exit.PARTIAL
    assert list(json.loads(done.stdout)["failed"]) == ["/workspaces/demo/src/a"]
    assert box.read(session.layout.absolute(session.transcript)) == b"{}\n"


def test_a_tmpfs_that_is_not_mounted_yet_is_a_failure(cli, containers, session):
    done = cli("restore", session.id, containers.create("--tmpfs", "/tmp"))
    assert done.returncode == Exit.PARTIAL and "tmpfs" in done.stdout


def test_the_images_files_give_way_and_the_containers_own_do_not(cli, containers, stored):
    stored.commit({"root/etc/group": b"ours", "work/a": b"ours"}, deleted=["root/usr/bin/git"])
    box = containers.run()
    box.write("/workspaces/demo/a", "theirs")
    assert cli("restore", stored.id, box).returncode == Exit.PARTIAL
    assert (box.read("/etc/group"), box.read("/workspaces/demo/a")) == (b"ours", b"theirs")
    assert not box.exists("/usr/bin/git")


def test_what_was_deleted_from_the_image_is_gone_before_the_start(cli, containers, stored):
    stored.commit({"work/a": b"ours"}, deleted=["root/usr/bin"])
    box = containers.create()
    cli.ok("restore", stored.id, box)
    assert box.start().sh("ls /usr") == "local\n"


def test_a_labelled_container_is_refused_another_workspaces_session(cli, containers, session):
    box = containers.run(labels={"agentstated.workspace": "tenant"})
    for flags in ((), ("--workspace", "w")):
        done = cli("restore", session.id, box, *flags)
        assert done.returncode == Exit.FAILED and "workspace" in done.stderr
    assert not box.exists("/home/agent/.claude")


@contextmanager
def volume():
    name = f"agentstated-test-{secrets.token_hex(6)}"
    try:
        yield name
    finally:
        docker("volume", "rm", name, check=False)


def test_an_additive_restore_fills_only_what_is_empty(containers, session, tmp_path):
    with volume() as name:
        box = containers.run("-v", f"{name}:/home/agent/.claude", "-v", f"{tmp_path}:/workspaces/demo")
        note, memory = (session.layout.absolute(p) for p in ("scratch/scratchpad/n", "memory/MEMORY.md"))
        box.write(note, "theirs")

        def add(**options):
            stored, engine = open_archive(session.settings).find(session.id), DockerRuntime("host")
            with engine.attach(engine.inspect(box.id)) as access:
                access.found_state()
                target = (access.container, access.filesystem, RestoreOptions(additive=True, **options))
                return restore(session.settings, stored, stored.at(None), *target)

        first = add()
        assert first.resumable and not first.partial
        assert box.read(note) == b"theirs" and not os.listdir(tmp_path)
        box.exec("rm", memory)
        assert add().written == []
        assert add(filled_volumes=first.filled_volumes).written == [memory]
        box.remove()


def test_the_real_cli_rewinds_and_finds_its_tasks_and_plan(cli, containers, model):
    env = {"CLAUDE_CODE_ENABLE_SDK_FILE_CHECKPOINTING": "true", "CLAUDE_CODE_ENABLE_TODO_TOOLS": "1"}
    allowed = ("--allowedTools", f"{TOOLS},TaskCreate,TaskList")
    notes = "/workspaces/demo/notes.txt"
    source = containers.run(*model.docker_args, env=env)
    model.on(
        "ONE",
        tool("Write", file_path=notes, content="first"),
        tool("TaskCreate", subject="Paint the fence", description="White"),
        "Done.",
    )
    model.on("TWO", tool("Edit", file_path=notes, old_string="first", new_string="second"), "Done.")
    session = model.ask(source, "ONE", *allowed)["session_id"]
    model.ask(source, "TWO", "--resume", session, "--permission-mode", "acceptEdits")
    model.ask(source, "PLAN", "--resume", session, "--permission-mode", "plan")
    transcript = f"/home/agent/.claude/projects/-workspaces-demo/{session}.jsonl"
    entries = [json.loads(line) for line in source.read(transcript).splitlines()]
    plan = next(e["attachment"]["planFilePath"] for e in entries if "planFilePath" in e.get("attachment", {}))
    second = next(e["uuid"] for e in entries if e.get("message", {}).get("content") == "TWO")
    source.write(plan, "The plan.")
    source.sh("find /home/agent/.claude | xargs touch -d '2020-01-01 00:00:00'")
    cli.ok("sync", source)
    source.remove()

    target = containers.run(*model.docker_args, env=env)
    written = json.loads(cli.ok("restore", session, target, "--json"))["written"]
    # The sweep runs some seconds into a process, and this file tells when it has.
    bait = "/home/agent/.claude/projects/-old/00000000-2222-4333-8444-555555555555.jsonl"
    target.write(bait, "{}\n")
    target.exec("touch", "-d", "2020-01-01 00:00:00", bait)
    swept = "until test -e ~/.claude/.last-cleanup && ! test -e " + bait + "; do sleep 0.1; done"
    model.on("LIST", tool("TaskList"), tool("Bash", command=swept), "Done.")
    model.ask(target, "LIST", "--resume", session, *allowed)
    assert "Paint the fence" in model.last_conversation().rpartition("LIST")[2]
    assert not target.exists(bait)
    target.exec("ls", *written)
    assert target.read(plan) == b"The plan."
    assert target.read(notes) == b"second"
    target.exec("claude", "-p", "--resume", session, "--rewind-files", second)
    assert target.read(notes) == b"first"
