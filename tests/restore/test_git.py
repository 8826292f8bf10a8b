"""The work is done by real git in a container, and judged by real git in the next one."""

import json
import os
import subprocess

import pytest

from agentstated.errors import Exit
from tests.rig.engine import docker

ID = "11111111-2222-4333-8444-555555555555"
DEMO = "/workspaces/demo"
GIT = {
    **{f"GIT_{who}_NAME": "A" for who in ("AUTHOR", "COMMITTER")},
    **{f"GIT_{who}_EMAIL": "a@example.com" for who in ("AUTHOR", "COMMITTER")},
    "GIT_CONFIG_COUNT": "1",
    "GIT_CONFIG_KEY_0": "safe.directory",
    "GIT_CONFIG_VALUE_0": "*",
}
HISTORY = """git init -qb main .
for name in kept edited staged removed deleted; do echo $name > $name; done; git add .; git commit -qm base"""
WORK = """git checkout -qb feature; echo more >> edited; echo new > added; git rm -q removed; git add .
git commit -qm unpushed; echo s >> staged; git add staged; echo u >> edited; echo u > untracked; rm deleted"""
VIEW = "git log --format='%H %s'; git status -sb; git diff; git diff --cached; git fsck --no-dangling 2>&1"
# The image has no upload-pack, so its clones are copies of one made here.
CLONE = "cp -R /origin/clone/. ."


def on_host(folder, script):
    folder.mkdir(exist_ok=True)
    done = subprocess.run(
        ["sh", "-ec", script], cwd=folder, env=os.environ | GIT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture
def origin(tmp_path):
    folder = tmp_path / "origin"
    on_host(folder, f"mkdir upstream; (cd upstream; {HISTORY}); git clone -q --no-local upstream clone")
    return folder


@pytest.fixture
def start(containers, origin):
    return lambda *flags, **options: containers.run("-v", f"{origin}:/origin:ro", *flags, env=GIT, **options)


@pytest.fixture
def capture(cli):
    def capture(box, work=DEMO):
        line = json.dumps({"type": "user", "cwd": work, "sessionId": ID, "message": {"content": "Hi"}})
        box.write(f"/home/agent/.claude/projects/{work.replace('/', '-')}/{ID}.jsonl", line + "\n")
        view = box.sh(VIEW, workdir=work)
        cli.ok("sync", box)
        return view

    return capture


def checkout(origin, name):
    on_host(origin, f"git clone -q --no-local upstream {name}; chmod -R a+rwX {name}")
    on_host(origin / name, "chown -R 1000:1000 . || true")
    return origin / name


@pytest.mark.parametrize(("packed", "access"), [(False, "exec"), (True, "auto")])
def test_a_clone_made_at_start_comes_back_alone_or_onto_a_fresh_one(cli, start, capture, packed, access):
    source = start()
    source.sh(f"{CLONE}; {WORK}; touch .git/config.lock" + "; git pack-refs --all" * packed)
    view = capture(source)
    for prepare in ("true", CLONE):
        target = start()
        target.sh(prepare)
        cli.ok("restore", ID, target, "--access", access)
        assert target.sh(VIEW) == view
        assert not target.exists(f"{DEMO}/.git/config.lock")
    assert json.loads(cli.ok("restore", ID, target, "--json"))["written"] == []


def test_a_repository_from_the_image(cli, start, capture):
    builder = start()
    builder.sh(CLONE)
    image = docker("commit", builder.id).stdout.decode().strip()
    boxes = [start(image=image), start(image=image)]
    try:
        boxes[0].sh(WORK)
        view = capture(boxes[0])
        cli.ok("restore", ID, boxes[1])
        assert boxes[1].sh(VIEW) == view
        done = cli("restore", ID, start())
        assert done.returncode == Exit.PARTIAL and "broken git repository" in done.stdout
    finally:
        docker("rm", "--force", *(box.id for box in boxes))
        docker("rmi", image, check=False)


@pytest.mark.parametrize("moved_on", [False, True])
def test_work_in_a_submodule(cli, start, capture, origin, moved_on):
    git = "git -c protocol.file.allow=always"
    clone = f"{git} clone -q --no-local --recurse-submodules top"
    on_host(origin / "top", f"git init -q; {git} submodule -q add {origin}/upstream lib; git commit -qm top")
    on_host(origin, f"{clone} ours; {clone} theirs")
    if moved_on:
        on_host(origin / "theirs", "git commit -qm later --allow-empty")
    on_host(origin, "chmod -R a+rwX ours theirs")
    source, target = (start("-v", f"{origin / name}:{DEMO}") for name in ("ours", "theirs"))
    source.sh(f"cd lib; {WORK}; git rm -q deleted; cd ..; git commit -qam bump")
    view, inner = capture(source), source.sh(f"cd lib; {VIEW}")
    done = cli("restore", ID, target)
    if moved_on:
        assert done.returncode == Exit.PARTIAL
        assert target.sh("cd lib; git log --format=%s; cat edited") == "base\nedited\n"
        assert "unpushed" in target.sh(f"cd lib; git log refs/agentstated/{ID}/heads/feature")
    else:
        assert done.returncode == 0, done.stdout
        assert (target.sh(VIEW), target.sh(f"cd lib; {VIEW}")) == (view, inner)


def test_a_bind_mounted_checkout_comes_back_onto_a_fresh_clone_without_hooks(cli, start, capture, origin):
    ours, theirs = checkout(origin, "ours"), checkout(origin, "theirs")
    on_host(
        ours, "echo early > early; git add early; git commit -qm earlier; git repack -qd; chmod -R a+rwX ."
    )
    source = start("-v", f"{ours}:{DEMO}")
    source.sh(f"{WORK}; git rm -q deleted; echo again >> early")
    source.sh("echo x > .git/hooks/post-checkout; git config core.pager evil")
    view = capture(source)
    config = (theirs / ".git/config").read_bytes()
    target = start("-v", f"{theirs}:{DEMO}")
    assert "post-checkout" in cli.ok("restore", ID, target)
    assert target.sh(VIEW) == view
    assert (theirs / ".git/config").read_bytes() == config
    assert not (theirs / ".git/hooks/post-checkout").exists()


def test_a_tag_on_no_branch_and_a_touched_pack_do_not_store_the_pushed_history(cli, start, capture, origin):
    on_host(origin / "upstream", "for n in $(seq 9); do echo $n >> kept; git commit -qam $n; done")
    ours, theirs = checkout(origin, "ours"), checkout(origin, "theirs")
    on_host(ours, "git tag -am own v1 $(git commit-tree -m aside -p HEAD HEAD^{tree}); git gc -q")
    on_host(ours, "chown -R 1000:1000 . || true")
    source = start("-v", f"{ours}:{DEMO}")
    source.sh("touch .git/objects/pack/*.pack")
    view = capture(source)
    cli.ok("sync", source)
    written = cli.json("restore", ID, start("-v", f"{theirs}:{DEMO}"))["written"]
    assert not [path for path in written if "/objects/pack/" in path]
    assert on_host(theirs, VIEW) == view
    assert on_host(theirs, "git log -1 --format=%s v1") == "aside\n"


def test_an_empty_bind_mount_gets_a_config_that_runs_nothing(cli, start, capture, tmp_path):
    source = start()
    source.sh(f"{CLONE}; {WORK}; git config alias.x '!evil'; git config remote.b.url 'ext::evil'")
    view = capture(source)
    on_host(tmp_path / "empty", "chmod a+rwx .")
    target = start("-v", f"{tmp_path}/empty:{DEMO}")
    cli.ok("restore", ID, target)
    config = (tmp_path / "empty/.git/config").read_text()
    assert "evil" not in config and "upstream" in config
    assert target.sh(VIEW) == view


def test_a_checkout_that_has_moved_on_keeps_everything_and_gains_the_commits(cli, start, capture):
    source, target = start(), start()
    source.sh(f"{CLONE}; {WORK}")
    view = capture(source)
    target.sh(f"{CLONE}; echo later >> kept; git commit -qam later")
    tracked = "git rev-parse HEAD; git status -sb -uno; git branch; cat kept edited staged removed deleted"
    before = target.sh(tracked)
    done = cli("restore", ID, target)
    assert done.returncode == Exit.PARTIAL and f"refs/agentstated/{ID}/" in done.stdout
    assert target.sh(tracked) == before
    assert view.startswith(target.sh(f"git log --format='%H %s' refs/agentstated/{ID}/heads/feature"))
    assert target.sh("git fsck --no-dangling 2>&1") == ""


def test_a_linked_worktree_stays_linked_when_it_moves(cli, start, capture):
    source = start()
    source.sh(f"mkdir ~/main; cd ~/main; {CLONE}; git worktree add -q --detach {DEMO}; cd {DEMO}; {WORK}")
    view = capture(source)
    for flags, work in (((), DEMO), (("-w", "/app", "-u", "other"), "/app")):
        target = start(*flags)
        cli.ok("restore", ID, target)
        assert target.sh(VIEW) == view
        assert f"worktree {work}\n" in target.sh("git worktree list --porcelain")


def test_a_worktree_inside_its_repository_moves_with_it(cli, start, capture, tmp_path):
    side = ".claude/worktrees/side"
    source = start()
    source.sh(
        f"{CLONE}; echo .claude > .git/info/exclude; git worktree add -q -b side {side}; cd {side}; {WORK}"
    )
    view, main = capture(source, f"{DEMO}/{side}"), source.sh(VIEW)
    for flags, top in (((), DEMO), (("--workdir", f"/home/agent/moved/{side}"), "/home/agent/moved")):
        target = start()
        cli.ok("restore", ID, target, *flags)
        assert (target.sh(VIEW, workdir=f"{top}/{side}"), target.sh(VIEW, workdir=top)) == (view, main)
    cli.ok("restore", ID, "--to", tmp_path / "to")
    top = tmp_path / f"to{DEMO}"
    assert (on_host(top / side, VIEW), on_host(top, VIEW)) == (view, main)
    assert "prunable" not in on_host(top, "git worktree list")


def test_a_folder_gets_nothing_that_git_would_run(cli, start, capture, tmp_path):
    source = start()
    source.sh(f"{CLONE}; git config core.fsmonitor false; echo x > .git/hooks/pre-commit")
    view = capture(source)
    cli.ok("restore", ID, "--to", tmp_path / "to")
    top = tmp_path / f"to{DEMO}"
    assert (
        "fsmonitor" not in (top / ".git/config").read_text() and not (top / ".git/hooks/pre-commit").exists()
    )
    assert on_host(top, VIEW) == view
