"""Snapshots of databases that real SQLite connections are writing, or were killed writing."""

import errno
import os
import random
import shutil
import sqlite3
import subprocess
import sys
import time
from contextlib import closing, contextmanager, suppress

import pytest

from agentstated.fs.local import LocalFile, LocalFilesystem
from agentstated.saver import sqlite
from agentstated.saver.sqlite import DatabaseBusyError

ON_DISK = ["wal", "delete", "truncate", "persist"]
SCHEMA = """
create table t(key, value); create index by_key on t(key);
create table totals(rows, bytes); insert into totals values (0, 0);
"""
# A transaction is whole if the totals match the rows.
WRITER = """
import os, sqlite3, sys, time
db = sqlite3.connect(sys.argv[1])
db.executescript(f"pragma journal_mode={sys.argv[2]}; pragma synchronous=off; pragma wal_autocheckpoint=100")
print(flush=True)
while True:
    db.executemany("insert into t values (?, ?)", [(os.urandom(8), "v" * 200) for _ in range(20)])
    db.execute("update totals set rows = rows + 20, bytes = bytes + 4000")
    db.commit()
    time.sleep(0.02)
"""


@pytest.fixture
def live(tmp_path):
    (tmp_path / "live").mkdir()
    return tmp_path / "live/db"


def connect(path, mode, *pragmas):
    """With so small a cache, a transaction reaches the files before it commits."""
    fresh = not path.exists()
    db = sqlite3.connect(path, isolation_level=None)
    for pragma in ("synchronous=off", "cache_size=2", *pragmas, f"journal_mode={mode}"):
        db.execute(f"pragma {pragma}").fetchall()
    if fresh:
        db.executescript(SCHEMA)
    return db


def change(db, pick, rows=60):
    """Begin a transaction, and leave it open."""
    db.execute("begin")
    db.execute("delete from t where rowid % 7 = ?", [pick.randrange(12)])
    db.execute("update t set value = ? where rowid % 5 = 0", ["u" * pick.randrange(400)])
    db.executemany(
        "insert into t values (?, ?)", [(pick.random(), "v" * pick.randrange(900)) for _ in range(rows)]
    )
    db.execute("update totals set (rows, bytes) = (select count(*), total(length(value)) from t)")


def commit(db, pick, rows=60):
    change(db, pick, rows)
    db.execute("commit")
    return db.execute("select * from totals").fetchone()


def taken(path):
    with LocalFilesystem.of_folder("/") as fs, sqlite.snapshot(fs, str(path)) as file:
        assert file.read(file.stat.size, 1) == b""
        return file.read(0, file.stat.size)


def totals(data, folder):
    """What a sound copy holds."""
    (folder / "copy").write_bytes(data)
    with closing(sqlite3.connect(f"file:{folder}/copy?immutable=1", uri=True)) as db:
        assert db.execute("pragma integrity_check").fetchall() == [("ok",)]
        found = db.execute("select * from totals").fetchone()
        assert found == db.execute("select count(*), total(length(value)) from t").fetchone()
    return found


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@contextmanager
def writing(path, mode):
    with subprocess.Popen(
        [sys.executable, "-I", "-S", "-c", WRITER, path, mode], stdout=subprocess.PIPE
    ) as writer:
        try:
            writer.stdout.readline()
            yield
        finally:
            writer.kill()


@pytest.mark.parametrize("mode", [*ON_DISK, "memory", "off"])
def test_a_database_at_rest_comes_out_byte_for_byte(live, mode):
    with closing(connect(live, mode)) as db:
        commit(db, random.Random(0))
    before = files(live.parent)
    assert taken(live) == before["db"]
    assert files(live.parent) == before


@pytest.mark.parametrize(
    "pragma", ["page_size=512", "page_size=65536", "synchronous=full", "auto_vacuum=full"]
)
@pytest.mark.parametrize("mode", ON_DISK)
def test_an_open_transaction_is_left_out_and_the_last_commit_is_in(live, tmp_path, mode, pragma):
    pick = random.Random(1)
    with closing(connect(live, mode, pragma)) as db:
        for ending in ("commit", "rollback", "commit"):
            last = commit(db, pick)
            change(db, pick, 400)
            before = files(live.parent)
            assert totals(taken(live), tmp_path) == last
            assert files(live.parent) == before
            db.execute(ending)


@pytest.mark.parametrize("mode", ["memory", "off"])
def test_with_no_journal_on_disk_a_half_written_transaction_is_busy(live, mode, monkeypatch):
    monkeypatch.setattr(sqlite, "_LOCK_WAIT", 0)
    with closing(connect(live, mode)) as db:
        change(db, random.Random(0), 400)
        # Closing any descriptor of a file drops its process's locks, so the snapshot must not close one.
        with monkeypatch.context() as patch, pytest.raises(DatabaseBusyError):
            kept = []
            patch.setattr(LocalFile, "close", lambda file: kept.append(file))
            taken(live)
        for file in kept:
            file.close()


@pytest.mark.parametrize("mode", ON_DISK)
@pytest.mark.parametrize("locking", ["normal", "exclusive"])
def test_whatever_a_writer_does_between_two_reads_a_snapshot_is_a_commit(
    live, tmp_path, mode, locking, monkeypatch
):
    pick, read, succeeded = random.Random(mode + locking), LocalFile.read, 0
    db = connect(live, mode, f"locking_mode={locking}", "wal_autocheckpoint=40", "auto_vacuum=full")
    commits = [commit(db, pick)]

    def step():
        if not db.in_transaction:
            if statement := pick.choice(["", "", "", "pragma wal_checkpoint(truncate)", "vacuum"]):
                db.execute(statement).fetchall()
            else:
                change(db, pick, pick.choice([1, 30]))
        else:
            db.execute(pick.choice(["commit", "commit", "rollback"]))
            commits.append(db.execute("select * from totals").fetchone())

    def interrupted(file, offset, size):
        while pick.random() < 0.04:
            step()
        return read(file, offset, size)

    monkeypatch.setattr(sqlite, "_CHUNK", 12_000)
    monkeypatch.setattr(LocalFile, "read", interrupted)
    with closing(db):
        for _ in range(30):
            step()
            del commits[:-1]
            with suppress(DatabaseBusyError):
                assert totals(taken(live), tmp_path) in commits
                succeeded += 1
    assert succeeded > 20


def keep_up(live, folder, mode, wanted):
    """Take snapshots beside a writer in another process until so many differ. Returns the share refused."""
    seen, tries, busy = set(), 0, 0
    with writing(live, mode):
        while len(seen) < wanted:
            tries += 1
            assert tries < 100 * wanted
            try:
                seen.add(totals(taken(live), folder))
            except DatabaseBusyError:
                busy += 1
            time.sleep(0.011)
    return busy / tries


@pytest.mark.parametrize("mode", ["wal", "delete", "memory"])
def test_a_writer_in_another_process(live, tmp_path, mode):
    connect(live, mode).close()
    keep_up(live, tmp_path, mode, 8)


@pytest.mark.soak
@pytest.mark.parametrize(
    ("mode", "mib", "wanted"), [*((m, 2, 200) for m in (*ON_DISK, "off")), ("wal", 300, 10)]
)
def test_snapshots_keep_up_with_a_commit_every_20_ms(live, tmp_path, mode, mib, wanted):
    with closing(connect(live, mode)) as db:
        db.execute("create table ballast(data)")
        db.executemany("insert into ballast values (randomblob(?))", [(1 << 20,)] * mib)
    assert keep_up(live, tmp_path, mode, wanted) < 0.5


@pytest.mark.parametrize("mode", ["wal", "delete"])
def test_damaged_side_files_are_recovered_as_sqlite_recovers_them(live, tmp_path, mode):
    pick = random.Random(2)
    with closing(connect(live, mode, "page_size=512", "synchronous=normal")) as db:
        for _ in range(4):
            commit(db, pick, 5)
        change(db, pick, 10)
        crashed = files(live.parent)
    side = "db-wal" if mode == "wal" else "db-journal"
    compared = 0
    for _ in range(150):
        data = bytearray(crashed[side])
        if pick.random() < 0.3:
            del data[pick.randrange(len(data)) :]
        else:
            data[pick.randrange(pick.choice([32, len(data)]))] ^= 1 << pick.randrange(8)
        if data[24:28] == bytes(4):
            # SQLite takes a journal with no page size for one from before 2008.
            continue
        shutil.rmtree(live.parent)
        live.parent.mkdir()
        live.write_bytes(crashed["db"])
        live.with_name(side).write_bytes(data)
        try:
            ours = taken(live)
        except OSError as error:
            assert error.errno == errno.EBADMSG
            continue
        with closing(sqlite3.connect(live)) as db, suppress(sqlite3.DatabaseError):
            db.execute("pragma wal_checkpoint").fetchall()
            assert ours == live.read_bytes()
            compared += 1
    assert compared > 75


def test_a_journal_whose_super_journal_is_gone_has_committed(live, tmp_path):
    with closing(connect(live, "delete")) as db:
        last = commit(db, random.Random(0))
        change(db, random.Random(1), 400)
        crashed = files(live.parent)
    name = os.fsencode(super_journal := tmp_path / "db-mj01")
    trailer = name + len(name).to_bytes(4) + sum(name).to_bytes(4) + crashed["db-journal"][:8]
    live.write_bytes(crashed["db"])
    live.with_name("db-journal").write_bytes(crashed["db-journal"] + bytes(4) + trailer)
    assert taken(live) == crashed["db"]
    super_journal.touch()
    assert totals(taken(live), tmp_path) == last
    assert super_journal.exists()


def test_a_side_file_past_the_limit_is_refused_unread(live):
    with closing(connect(live, "wal")):
        os.truncate(f"{live}-wal", sqlite.MAX_SIDE_FILE + 1)
        with pytest.raises(OSError, match="over 4 GiB"):
            taken(live)
        os.truncate(f"{live}-wal", 0)


def test_only_a_database_has_side_files(live):
    connect(live, "wal").close()
    live.with_name("travel").write_text("a diary")
    with LocalFilesystem.of_folder(live.parent) as fs:
        names = ["/db-wal", "/db-shm", "/db-journal", "/db", "/travel-journal", "/other-wal", "/-wal"]
        assert [name for name in names if sqlite.is_side_file(fs, name)] == names[:3]
