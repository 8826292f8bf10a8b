"""What comes back is what was there, and a target's file gives way only on evidence."""

import contextlib
import json
import os
import random
import shutil
import sqlite3
import stat
import time
from itertools import pairwise

import pytest

from agentstated.archive import interning
from agentstated.archive.codec import Codec
from agentstated.archive.records import Base, Changes, Summary
from agentstated.archive.session import Session
from agentstated.errors import Exit
from agentstated.fs.base import Write
from agentstated.fs.local import LocalFilesystem
from agentstated.restore.restorer import RestoreOptions, restore
from agentstated.runtimes.folder import folder_container
from agentstated.spool.overlay import open_archive
from agentstated.stores.factory import open_store
from tests.rig.agents import Agent
from tests.rig.tools import require_root

DIR = (b"", {"type": "dir", "mode": 0o755})
LISTING = {"work": Base("listing")}
HOLEY = b"start" + bytes(300_000) + b"end" + bytes(50_000)
LINKED = {f"work/{name}": (b"one inode", {"hard_link": "1"}) for name in ("a", "sub/b", "sub/c")}


def test_hard_links_are_made_and_mended(stored, root):
    stored.commit(LINKED)
    stored.plant(root, "work/a", b"one inode")
    assert stored.restore(root).inexact == {}
    assert {stored.under(root, path).stat().st_nlink for path in LINKED} == {3}
    assert stored.restore(root).written == []


@pytest.mark.parametrize("seed", range(5))
def test_holes_leave_the_bytes_alone_however_the_pieces_fall(tmp_path, seed):
    chance = random.Random(seed)
    runs = [
        chance.choice([bytes, chance.randbytes])(chance.choice([1, 4095, 4097, 20_000])) for _ in range(12)
    ]
    data = b"".join([*runs, bytes(40_000)])
    cuts = [0, *sorted(chance.sample(range(1, len(data)), 9)), len(data)]
    pieces = [data[start:end] for start, end in pairwise(cuts)]
    with LocalFilesystem.of_folder(tmp_path) as fs:
        assert fs.write([Write("/f", "file", os.getuid(), os.getgid(), content=pieces, sparse=True)]) == []
        assert fs.stat("/f").sparse
    assert (tmp_path / "f").read_bytes() == data


@pytest.mark.parametrize("way", ["direct", "exec", "created"])
def test_every_way_keeps_links_and_owners_and_says_if_it_fills_holes(cli, containers, stored, way):
    if way == "direct":
        require_root()
    link = (b"", {"type": "link", "target": "a"})
    stored.commit({**LINKED, "work/disk": (HOLEY, {"sparse": True}), "work/link": link})
    flags = ("--tmpfs", "/workspaces/demo:uid=1000,gid=1000") if way == "exec" else ()
    box = containers.create() if way == "created" else containers.run(*flags)
    report = cli.json("restore", stored.id, box, "--access", "auto" if way == "created" else way)
    box.start()
    assert box.sh("cd /workspaces/demo; stat -c %h:%u a sub/c link").split() == ["3:1000", "3:1000", "1:1000"]
    assert box.read("/workspaces/demo/disk") == HOLEY
    has_holes = int(box.sh("stat -c %b /workspaces/demo/disk")) < 100
    assert list(report["inexact"]) == ([] if has_holes else ["/workspaces/demo/disk"])
    assert has_holes or way != "direct"


def test_a_folder_that_is_there_already_gets_its_mode(stored, root):
    stored.commit(
        {
            "work/private": (b"", {"type": "dir", "mode": 0o700}),
            "root/srv/drop": (b"", {"type": "dir", "mode": 0o1777}),
        }
    )
    for path in ("work/private/mine", "root/srv/drop/mine"):
        stored.plant(root, path, b"mine")
    stored.restore(root)
    modes = [
        stat.S_IMODE(stored.under(root, path).stat().st_mode) for path in ("work/private", "root/srv/drop")
    ]
    assert modes == [0o700, 0o1777]


@pytest.mark.parametrize("bases", [LISTING, {}])
def test_a_deleted_folder_that_holds_other_things_stays_quietly(stored, root, bases):
    originals = {path: stored.entry(path, b"base") for path in ("work/kept/old", "work/gone/old")}
    stored.commit({}, deleted=["work/kept", "work/gone", *originals], originals=originals, bases=bases)
    for path in originals:
        stored.plant(root, path, b"base")
    stored.plant(root, "work/kept/deep/mine", b"mine")
    assert not stored.restore(root).partial
    work = stored.under(root, "work")
    assert sorted(str(path.relative_to(work)) for path in work.rglob("*")) == [
        "kept",
        "kept/deep",
        "kept/deep/mine",
    ]


@pytest.mark.parametrize("now", ["file", "dir", "link"])
@pytest.mark.parametrize("was", ["file", "dir", "link"])
def test_each_type_replaces_each_other_type_of_the_base(stored, root, was, now):
    def files(kind, text):
        return {
            "file": {"work/x": (text, {})},
            "dir": {"work/x": DIR, f"work/x/{text.decode()}": (text, {})},
            "link": {"work/x": (b"", {"type": "link", "target": text.decode()})},
        }[kind]

    stored.commit(files(was, b"old"))
    stored.restore(root)
    # Only the originals may vouch for what is there.
    shutil.rmtree(stored.settings.store)
    stored.begin()
    originals = {
        path: stored.entry(path, data, **fields) for path, (data, fields) in files(was, b"old").items()
    }
    deleted = [path for path in originals if path != "work/x"]
    stored.commit(files(now, b"new"), originals=originals, deleted=deleted, bases=LISTING)
    assert not stored.restore(root).partial
    path = stored.under(root, "work/x")
    found = (
        os.readlink(path) if path.is_symlink() else os.listdir(path)[0] if path.is_dir() else path.read_text()
    )
    assert (found, path.is_symlink(), path.is_dir()) == ("new", now == "link", now == "dir")


def test_the_image_is_evidence_by_its_bytes_and_not_by_times(stored, root, tmp_path):
    stored.commit({"work/seeded": b"ours", "work/edited": b"ours"})
    for name in ("work/seeded", "work/edited"):
        stored.plant(tmp_path / "image", name, b"image")
    stored.plant(root, "work/seeded", b"image")
    os.utime(stored.plant(root, "work/edited", b"IMAGE"), (0, 0))
    with LocalFilesystem.of_folder(tmp_path / "image") as image:
        report = stored.restore(root, image=lambda: image)
    assert (report.written, list(report.conflicts)) == (
        ["/workspaces/demo/seeded"],
        ["/workspaces/demo/edited"],
    )


def database(path, rows):
    """A database whose rows are only in its log, as a killed writer leaves it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as db:
        db.executescript(
            "pragma journal_mode=wal; create table if not exists t(x); pragma wal_checkpoint(truncate)"
        )
        db.executemany("insert into t values(?)", [(row,) for row in rows])
        live = {side: side.read_bytes() for side in path.parent.glob(f"{path.name}*")}
    whole = path.read_bytes()
    for side, data in live.items():
        side.write_bytes(data)
    return whole


def rows(path):
    with contextlib.closing(sqlite3.connect(path)) as db:
        return [row for (row,) in db.execute("select x from t")]


def test_a_databases_log_goes_with_it_and_its_rows_are_never_lost(stored, root, tmp_path):
    path = stored.under(root, "work/app.db")
    database(path, ["only in the log"])
    originals = {"work/app.db": stored.entry("work/app.db", path.read_bytes())}
    stored.commit({"work/app.db": database(tmp_path / "ours.db", ["ours"])}, originals=originals)
    assert list(stored.restore(root).conflicts) == ["/workspaces/demo/app.db"]
    saved = stored.restore(root, force=True).saved_branch
    assert os.listdir(path.parent) == ["app.db"] and rows(path) == ["ours"]
    stored.restore(root, branch=saved)
    assert rows(path) == ["only in the log"]


def test_a_log_without_its_database_goes_and_a_namesake_stays(stored, root, tmp_path):
    path = stored.under(root, "work/app.db")
    database(path, ["stale"] * 3)
    path.unlink()
    diary = stored.plant(root, "work/travel-journal", b"day one")
    stored.commit({"work/app.db": database(tmp_path / "ours.db", ["ours"]), "work/travel": b"x" * 512})
    stored.restore(root)
    assert rows(path) == ["ours"] and diary.exists()


def test_a_transcript_does_not_go_back_to_an_older_copy_that_is_the_default(stored, root):
    stored.commit({stored.transcript: b"1\n"})
    first = stored.writer.state.copy()
    stored.commit({stored.transcript: b"1\n2\n"})
    stored.begin(first)
    stored.commit({"work/a": b"a"}, Summary(spoken=time.time() + 1))
    path = stored.plant(root, stored.transcript, b"1\n2\n")
    assert list(stored.restore(root, branch=stored.writer.id).conflicts) == [
        stored.layout.absolute(stored.transcript)
    ]
    assert path.read_bytes() == b"1\n2\n"


def test_a_file_that_a_killed_restore_began_is_no_conflict(stored, root):
    stored.commit({"work/a": b"whole"})
    path = stored.plant(root, "work/a", b"")
    path.chmod(0)
    assert not stored.restore(root).partial and path.read_bytes() == b"whole"


def test_the_search_of_history_does_not_grow_with_it(stored, root, monkeypatch):
    store, requests = open_store(stored.settings), []
    get = store.get
    monkeypatch.setattr(store, "get", lambda key, *span: requests.append(key) or get(key, *span))
    stored.commit({"work/old": b"first turn", "work/mine": b"stored"})
    stored.writer.commit(Changes(), close=True)
    path = stored.plant(root, "work/old", b"first turn")
    stored.plant(root, "work/mine", b"nowhere else")
    for number in range(400):
        stored.commit({"work/old": b"%d" % number})
    stored.snapshot()
    session = Session(store, Codec(), stored.id)
    with LocalFilesystem.of_folder(root) as fs:
        target = folder_container(root, None, "host")
        report = restore(stored.settings, session, session.at(None), target, fs, RestoreOptions())
    assert path.read_bytes() == b"399" and list(report.conflicts) == ["/workspaces/demo/mine"]
    assert len(requests) < 150


@pytest.mark.parametrize("workdir", ["/app", "/app/packages/web"])
def test_a_working_directory_moves_together_with_its_work_tree(stored, root, workdir):
    stored.layout = stored.moved(
        work="/repo/packages/web", memory="/home/agent/.claude/projects/-repo/memory"
    )
    stored.commit(
        {"work/a": b"a", "root/repo/b": b"b", "root/repo/.git/description": b"d", "memory/M.md": b"m"}
    )
    report = stored.restore(root, workdir=workdir)
    assert sorted(report.written) == [
        "/app/.git/description",
        "/app/b",
        "/app/packages/web/a",
        "/home/agent/.claude/projects/-app/memory/M.md",
    ]


def test_seals_open_in_their_own_workspace_on_request_or_from_a_variable(cli, containers, tmp_path):
    secret = "q7made-up-9f3b2c1d8e"
    agent = Agent(tmp_path / "source").say("hello")
    agent.use_write("compose.yaml", f"db: {secret}\n")
    cli.ok("sync", "--root", agent.root, "--workspace", "own", env={"DB_PASSWORD": secret})
    shown = tmp_path / "shown/workspaces/demo/compose.yaml"
    cli.ok("restore", agent.id, "--to", tmp_path / "shown", "--workspace", "own", env={"DB_PASSWORD": secret})
    assert secret not in shown.read_text()
    cli.ok("restore", agent.id, "--to", tmp_path / "shown", "--unseal")
    assert secret in shown.read_text()

    def restored(box, *flags):
        done = cli("restore", agent.id, box, "--json", *flags)
        assert bool(json.loads(done.stdout)["masked_work"]) == bool(done.returncode)
        return done.returncode, secret.encode() in box.read("/workspaces/demo/compose.yaml")

    assert restored(containers.create(labels={"agentstated.workspace": "own"}).start()) == (Exit.OK, True)
    assert restored(containers.run(env={"DB_PASSWORD": secret})) == (Exit.OK, True)
    stranger = containers.run()
    assert restored(stranger) == restored(stranger) == (Exit.PARTIAL, False)
    assert restored(stranger, "--unseal") == (Exit.OK, True)


def test_a_folder_in_a_bind_mount_gets_its_mode_and_keeps_its_owner(cli, containers, stored, tmp_path):
    require_root()
    (folder := tmp_path / "mount/deep").mkdir(parents=True)
    os.chown(folder, 1234, 1234)
    stored.commit({"work/deep": (b"", {"type": "dir", "mode": 0o750})})
    cli.ok("restore", stored.id, containers.create("-v", f"{folder.parent}:/workspaces/demo"))
    assert (folder.stat().st_uid, stat.S_IMODE(folder.stat().st_mode)) == (1234, 0o750)


def test_an_additive_restore_replaces_and_deletes_only_the_images_own_memory(stored, root, tmp_path):
    changed = ("config/CLAUDE.md", "config/rules/edited.md", "work/code.py")
    deleted = ("config/rules/gone.md", "config/rules/kept.md", "work/.claude/rules/a.md", "work/old.py")
    kinds = {path: "artifact" if path.endswith(".py") else "memory" for path in changed}
    stored.commit({path: (b"ours", {"kind": kind}) for path, kind in kinds.items()}, deleted=list(deleted))
    for path in (*changed, *deleted):
        stored.plant(tmp_path / "image", path, b"image")
        stored.plant(root, path, b"theirs" if path.endswith(("edited.md", "kept.md")) else b"image")
    with LocalFilesystem.of_folder(tmp_path / "image") as image:
        stored.restore(root, image=lambda: image, additive=True)
    assert {path.name: path.read_text() for path in root.rglob("*") if path.is_file()} == {
        "CLAUDE.md": "ours",
        "edited.md": "theirs",
        "kept.md": "theirs",
        "code.py": "image",
        "old.py": "image",
    }


def test_a_large_checkpoint_shares_its_equal_values_and_restores_the_same(stored, root, monkeypatch):
    monkeypatch.setattr(interning, "_MANY", 3)
    files = {f"work/{n}": (b"%d" % (n % 4), {"origin": "abcdefgh", "mode": 0o600 + n % 2}) for n in range(6)}
    stored.commit(files)
    session = open_archive(stored.settings).session(stored.id)
    state = session.state(session.at(None))
    assert state.files == stored.writer.state.files
    assert len({id(entry.origin) for entry in state.files.values()}) == 1
    assert {id(key) for key in state.places} <= {id(entry.pieces[0][0]) for entry in state.files.values()}
    stored.restore(root)
    assert [stored.under(root, path).read_bytes() for path in files] == [data for data, _ in files.values()]
