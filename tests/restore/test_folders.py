import json
import os
import stat
import time

import pytest

from agentstated.archive.records import Changes, Skip, Summary
from agentstated.errors import Exit

DIR = (b"", {"type": "dir", "mode": 0o755})
SECRET = b"x9Qz7Lm2Vb8Kp4Rt6Wn1"


def link(target):
    return b"", {"type": "link", "target": target}


@pytest.fixture
def restore(cli, stored, root):
    def restore(*flags, code=0, **options):
        done = cli("restore", stored.id, "--to", root, "--json", *flags, **options)
        assert done.returncode == code, done.stdout + done.stderr
        return json.loads(done.stdout)

    return restore


def test_every_type_of_file_comes_back_and_a_second_restore_changes_nothing(stored, restore, root):
    big = os.urandom(50_000)
    stored.commit(
        {
            stored.transcript: b'{"a":1}\n{"torn',
            "work/caf%E9": big,
            "work/run": (b"#!/bin/sh\n", {"mode": 0o6755}),
            "work/empty": b"",
            "work/hollow": DIR,
            "work/link": link("run"),
            "scratch/scratchpad/note": b"note",
        }
    )
    assert len(restore()["written"]) == 6
    work = stored.under(root, "work")
    assert (work / os.fsdecode(b"caf\xe9")).read_bytes() == big
    assert stat.S_IMODE((work / "run").stat().st_mode) == 0o755
    assert (work / "run").stat().st_mtime_ns == 10**18
    assert (work / "empty").read_bytes() == b"" and (work / "hollow").is_dir()
    assert os.readlink(work / "link") == "run"
    assert stat.S_IMODE(stored.under(root, "temp").stat().st_mode) == 0o700
    again = restore()
    assert (again["written"], again["unchanged"], again["resumable"]) == ([], 6, True)


def test_claudes_files_get_fresh_times_in_their_old_order(stored, restore, root):
    paths = ["config/plans/b.md", stored.transcript, "config/plans/a.md"]
    stored.commit({path: (b"x", {"mtime_ns": age + 1}) for age, path in enumerate(paths)})
    restore()
    times = [stored.under(root, path).stat().st_mtime for path in paths]
    assert time.time() - 600 < times[0] < times[1] < times[2] <= time.time()


def test_a_conflict_stays_until_forced_and_can_then_be_got_back(cli, stored, restore, root):
    stored.commit({stored.transcript: b"{}\n", "work/a": b"stored", "work/b": b"other"})
    path = stored.plant(root, "work/a", b"mine " + SECRET)
    assert list(restore(code=Exit.PARTIAL)["conflicts"]) == ["/workspaces/demo/a"]
    assert path.read_bytes() == b"mine " + SECRET
    assert stored.under(root, "work/b").exists()

    branch = restore("--force", env={"MY_TOKEN": SECRET.decode()})["saved_branch"]
    assert path.read_bytes() == b"stored"
    assert restore()["written"] == []
    restore("--branch", branch)
    assert path.read_bytes() == b"mine " + b"*" * len(SECRET)


@pytest.mark.parametrize(("name", "data"), [(".env", b"A=1"), ("key", b"-----BEGIN PRIVATE KEY-----\n")])
def test_force_spares_a_credential_file(stored, restore, root, name, data):
    stored.commit({f"work/{name}": b"stored"})
    path = stored.plant(root, f"work/{name}", data)
    assert restore("--force", code=Exit.PARTIAL)["saved_branch"] == ""
    assert path.read_bytes() == data


def test_a_version_from_history_or_another_branch_is_replaced(stored, restore, root):
    stored.commit({"work/a": b"first", "work/b": b"first"})
    fork = stored.writer.state.copy()
    stored.commit({"work/b": b"aside"})
    aside = stored.writer.id
    stored.begin(fork)
    stored.commit({"work/a": b"last"})
    stored.commit({"work/b": b"last", stored.transcript: b"{}\n"}, Summary(spoken=time.time()))
    paths = [stored.plant(root, "work/a", b"first"), stored.plant(root, "work/b", b"aside")]
    assert restore()["other_branches"] == [aside]
    assert [path.read_bytes() for path in paths] == [b"last", b"last"]
    restore("--at", "1")
    assert [path.read_bytes() for path in paths] == [b"first", b"first"]


def test_a_transcript_is_continued_but_never_cut_back(stored, restore, root):
    lines = b"".join(b'{"n":%d}\n' % n for n in range(2000))
    stored.commit({stored.transcript: lines})
    path = stored.plant(root, stored.transcript, lines[:9000])
    restore()
    assert path.read_bytes() == lines
    path.write_bytes(lines + b"{}\n")
    assert not restore(code=Exit.PARTIAL)["resumable"]
    assert path.read_bytes() == lines + b"{}\n"


def test_no_file_is_replaced_by_its_masked_or_scrubbed_copy(stored, restore, root):
    masked = (b"key=" + b"*" * len(SECRET) + b";", {"masked": ("KEY",), "mode": 0o600})
    stored.commit({"work/a": masked, "work/b": masked, "home/.gitconfig": b"url = https://example.com/r\n"})
    kept = {"work/a": b"key=" + SECRET + b";", "home/.gitconfig": b"url = https://me:pw@example.com/r\n"}
    for name, data in kept.items():
        stored.plant(root, name, data)
    assert restore("--force")["masked"] == {"/workspaces/demo/b": ["KEY"]}
    assert {name: stored.under(root, name).read_bytes() for name in kept} == kept


def test_a_dry_run_reports_the_real_plan_and_writes_nothing(cli, stored, restore, root):
    stored.commit({stored.transcript: b"{}\n", "work/a": b"a"})
    planned = restore("--dry-run")
    assert not root.exists() and not cli.state_dir.exists()
    assert restore() == planned | {"dry_run": False}


def test_only_some_kinds(stored, restore):
    stored.commit({stored.transcript: b"{}\n", "memory/MEMORY.md": b"m", "work/a": b"a"})
    assert restore("--only", "memory")["written"] == [stored.layout.absolute("memory/MEMORY.md")]


def test_files_and_folders_change_places_only_when_nothing_is_lost(stored, restore, root):
    stored.commit({"work/x": b"file", "work/y": DIR, "work/y/in": b"in"})
    restore()
    stored.commit({"work/x": DIR, "work/x/in": b"in", "work/y": b"file"}, removed=["work/y/in"])
    mine = stored.plant(root, "work/y/mine", b"mine")
    assert "/workspaces/demo/y" in restore(code=Exit.PARTIAL)["conflicts"]
    assert stored.under(root, "work/x/in").read_bytes() == b"in"
    mine.unlink()
    restore()
    assert stored.under(root, "work/y").read_bytes() == b"file"


def test_nothing_is_written_through_a_link(cli, stored, restore, root, tmp_path):
    (root / "etc").mkdir(parents=True)
    stored.commit({"work/out": link("/etc"), "work/out/a/b": b"x", "work/ok": b"ok"})
    assert list(restore(code=Exit.PARTIAL)["failed"]) == ["/workspaces/demo/out/a/b"]
    stored.under(root, "work/out").unlink()
    stored.under(root, "work/out").symlink_to("../../etc")
    stored.commit({"work/out": DIR})
    assert "/workspaces/demo/out/a/b" in restore(code=Exit.PARTIAL)["conflicts"]
    stored.commit({"work/../../../escaped": b"x"})
    assert cli("restore", stored.id, "--to", root).returncode == Exit.DAMAGED
    assert not list((root / "etc").iterdir()) and not (tmp_path / "escaped").exists()


def test_a_failed_write_does_not_shift_the_other_files_bytes(stored, restore, root):
    files = {f"work/{name}": os.urandom(9000) for name in ("a", "blocked/b", "c", "n" * 300, "z")}
    stored.commit(files)
    stored.plant(root, "work/blocked", b"a file")
    assert len(restore(code=Exit.PARTIAL)["failed"]) == 2
    for name in ("work/a", "work/c", "work/z"):
        assert stored.under(root, name).read_bytes() == files[name]


def test_a_move_takes_the_slug_and_links_along_and_leaves_no_shadow(stored, restore, root):
    text = b'{"cwd":"/workspaces/demo"}\n'
    target = stored.layout.absolute(stored.transcript)
    stored.commit({stored.transcript: text, "memory/M.md": b"m", "scratch/out": link(target)})
    restore()
    restore("--workdir", "/app")
    moved = f"/home/agent/.claude/projects/-app/{stored.id}.jsonl"
    assert (root / moved[1:]).read_bytes() == text
    assert (root / "home/agent/.claude/projects/-app/memory/M.md").exists()
    assert os.readlink(root / f"tmp/claude-1000/-app/{stored.id}/out") == moved
    assert not stored.under(root, stored.transcript).exists()


def test_what_the_session_lacks_is_said(cli, stored, root):
    skipped = {"work/.env": Skip("credential file"), "work/\x1b[2J": Skip("too large", lost=True)}
    stored.commit({stored.transcript: b"{}\n"}, Summary(gaps={"abc": "it vanished"}), skipped=skipped)
    done = cli("restore", stored.id[:4], "--to", root, check=True)
    printed = done.stdout
    for text in ("INCOMPLETE", "it vanished", "/workspaces/demo/.env: credential file", "too large"):
        assert text in printed and text in done.stderr
    assert "\x1b" not in printed + done.stderr
    assert printed.splitlines()[-1].endswith(f"claude --resume {stored.id}")


@pytest.mark.parametrize(
    "flags", [(), ("--only", "cats"), ("--workdir", "app"), ("--user", "nobody-here"), ("box",)]
)
def test_bad_arguments_get_one_line(cli, stored, root, flags):
    stored.commit({"work/a": b"a"})
    done = cli("restore", stored.id, *flags, *(("--to", root) if flags else ()))
    assert (done.returncode, done.stderr.count("\n")) == (Exit.USAGE, 1)


def test_a_link_in_a_git_folder_is_not_written_through_either(stored, restore, root):
    hooks = stored.plant(root, "work/.git/HEAD", b"ref: refs/heads/main\n").with_name("hooks")
    hooks.mkdir()
    hooks.with_name("rr-cache").symlink_to("hooks")
    stored.commit({"work/.git/rr-cache": DIR, "work/.git/rr-cache/post-checkout": b"x"})
    restore(code=Exit.PARTIAL)
    assert not list(hooks.iterdir())


def test_a_thinned_version_is_listed_and_the_rest_arrives(cli, stored, restore):
    stored.commit({"work/a": b"a"})
    stored.commit({"work/b": b"draft"})
    stored.commit({"work/b": b"final"})
    stored.writer.commit(Changes(), close=True)
    cli.ok("prune", "--thin-after", "0", "--all-hosts")
    report = restore("--at", "2", code=Exit.PARTIAL)
    assert (report["written"], report["thinned"]) == (["/workspaces/demo/a"], ["/workspaces/demo/b"])


def test_a_synced_folder_is_restored_and_carried_on_in_the_same_branch(cli, stored, restore, root, tmp_path):
    source, line = tmp_path / "source", b'{"type":"user","cwd":"/workspaces/demo"}\n'
    stored.plant(source, stored.transcript, line)
    stored.plant(source, "work/src/a", b"one")
    cli.ok("sync", "--root", source)
    restore()
    stored.plant(root, stored.transcript, line * 2)
    stored.plant(root, "work/src/a", b"two")
    cli.ok("sync", "--root", root)
    assert json.loads(cli.ok("restore", stored.id, "--to", source, "--json"))["other_branches"] == []
    assert stored.under(source, stored.transcript).read_bytes() == line * 2
    assert stored.under(source, "work/src/a").read_bytes() == b"two"
