import os
import shutil
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from agentstated.archive import hints
from agentstated.archive.branches import LIVE_FOR
from agentstated.archive.records import Skip
from agentstated.cli import ls
from agentstated.review import catalog, listings
from agentstated.spool.files import Spooled
from agentstated.spool.overlay import open_archive
from agentstated.state.directory import for_store
from agentstated.stores.folder import FolderStore
from tests.review.shelf import Author, said


@pytest.fixture
def large(shelf, monkeypatch):
    """A store that counts as large: more sessions than a page, more hints than the overlap."""
    monkeypatch.setattr(catalog, "PAGE", 12)
    monkeypatch.setattr(catalog, "OVERLAP", 6)
    start = time.time() - 600
    for n in range(30):
        shelf.author(f"s{n:02}", clock=lambda n=n: start + n).commit(
            close=True, summary={"tags": {"n": str(n)}}
        )
        for path in (*shelf.objects(f"s{n:02}"), *shelf.root.glob(f"hints/*.s{n:02}.*")):
            os.utime(path, (start + n, start + n))
    return shelf


def age(shelf, id, seconds):
    for path in shelf.objects(id):
        os.utime(path, (time.time() - seconds,) * 2)


def test_each_state_is_told_apart(shelf):
    shelf.closed("closed", "Fix the build", tags={"run": "7"})
    shelf.closed("gap", gaps={"abc": "killed"})
    shelf.author("lost").commit(skipped={"work/big": Skip("too large", lost=True)}, close=True)
    shelf.author("live").commit()
    shelf.author("silent").commit()
    age(shelf, "silent", LIVE_FOR + 60)
    rows = {row["id"]: row for row in shelf.json("ls")}
    assert {id: (row["state"], row["live"], row["complete"]) for id, row in rows.items()} == {
        "closed": ("closed", False, True),
        "gap": ("incomplete", False, False),
        "lost": ("incomplete", False, False),
        "live": ("live", True, False),
        "silent": ("incomplete", False, False),
    }
    wanted = {"title": "Fix the build", "workspace": "w", "files": 1, "tags": {"run": "7"}, "branches": 1}
    assert wanted.items() <= rows["closed"].items()
    assert rows["closed"]["size"] == len(said("Fix the build"))


def test_a_session_is_pending_until_the_store_has_it(shelf):
    elsewhere = FolderStore(str(shelf.folder / "elsewhere"))
    Author(elsewhere, "s").commit(close=True)
    spool = for_store(shelf.state_dir, "spool", shelf.store.url) / "process"
    spool.mkdir(parents=True)
    keys = [item.key for item in elsewhere.objects("sessions/")]
    for key in keys:
        (spool / Spooled(1, "0" * 12, key).name).write_bytes(elsewhere.get(key))
    assert "closed,pending" in shelf("ls").out
    for key in keys:
        shelf.store.put(key, elsewhere.get(key))
    shutil.rmtree(spool)
    assert shelf.json("ls")[0]["pending"] is False


def test_filters_narrow_the_list(shelf):
    shelf.closed("old", workspace="api", tags={"run": "1", "job": "a=b"})
    shelf.closed("new", workspace="web", tags={"run": "1"})
    age(shelf, "old", 3 * 86400)
    assert shelf.ids() == shelf.ids("--tag", "run=1") == ["new", "old"]
    assert shelf.ids("--workspace", "api") == shelf.ids("--until", "2d") == ["old"]
    assert shelf.ids("--tag", "run=1", "--tag", "job=a=b") == ["old"]
    assert shelf.ids("--since", "2d") == shelf.ids("--limit", 1) == ["new"]
    assert shelf.ids("--until", "2001-01-01") == []


@pytest.mark.parametrize("flags", [("--tag", "run"), ("--since", "soon"), ("--limit", "0"), ("--limit", "²")])
def test_a_bad_filter_gets_one_line(shelf, flags):
    output = shelf("ls", *flags)
    assert (output.code, output.err.count("\n")) == (2, 1)


def test_unreadable_sessions_show_as_such(shelf):
    for id in ("good", "damaged", "newer"):
        shelf.closed(id)
    shelf.closed("secret", codec=shelf.key())
    shelf.lose_key()
    shelf.objects("damaged")[0].write_bytes(b"junk")
    newer = shelf.objects("newer")[0]
    newer.write_bytes(newer.read_bytes().replace(b'"format":1', b'"format":9'))
    states = {row["id"]: row["state"] for row in shelf.json("ls")}
    assert states == {"good": "closed", "damaged": "damaged", "newer": "newer-format", "secret": "no-key"}
    assert "tags of 3 sessions cannot be read" in shelf("ls", "--tag", "a=b").err


def test_a_warm_listing_reads_only_open_and_changed_sessions(shelf):
    resumed, live = shelf.closed("resumed"), shelf.author("live").commit()
    shelf.closed("still")
    shelf.ids()
    resumed.commit(close=True, summary={"title": "again"})
    live.commit(summary={"title": "no hint yet"})
    titles = {row["id"]: row["title"] for row in shelf.json("ls")}
    assert titles == {"resumed": "again", "live": "no hint yet", "still": "hello"}
    assert shelf.read_sessions() == {"resumed", "live"}


def test_a_small_store_notices_copied_and_vanished_sessions_at_once(shelf):
    shelf.closed("gone")
    assert shelf.ids() == ["gone"]
    shutil.rmtree(shelf.root / "sessions/gone")
    shelf.closed("copied")
    shutil.rmtree(shelf.root / "hints")
    assert shelf.ids() == ["copied"]


def test_a_cold_listing_of_a_large_store_reads_little_more_than_it_shows(large):
    assert large.ids("--limit", 4) == ["s29", "s28", "s27", "s26"]
    assert len(large.read_sessions()) == 5
    assert large.ids("--limit", 4, "--tag", "n=0") == ["s00"]
    assert large.ids() == [f"s{n:02}" for n in reversed(range(30))]
    assert not large.reads


def test_the_table_says_how_many_more_there_are(large, monkeypatch):
    monkeypatch.setattr(ls, "SHOWN", 5)
    assert "--all lists the rest" in large("ls").err
    assert large("ls", "--all").out.count("\n") == 31
    assert "--all lists 25 more" in large("ls").err


def test_a_large_store_finds_what_hints_miss_at_the_next_sweep(large, monkeypatch):
    large.ids()
    large.author("slow", clock=lambda: time.time() - 573).commit(close=True)
    large.author("slower", clock=lambda: time.time() - 900).commit(close=True)
    shutil.rmtree(large.root / "sessions/s00")
    assert {"slow", "slower", "s00"} & {*large.ids()} == {"slow", "s00"}
    monkeypatch.setattr(catalog, "SWEEP_EVERY", 0)
    assert {"slow", "slower", "s00"} & {*large.ids()} == {"slow", "slower"}


def test_a_fast_clock_does_not_hide_the_hints_of_others(large):
    for n in range(10):
        large.author(f"fast{n}", clock=lambda: time.time() + 800).commit(close=True)
    large.ids()
    large.closed("new")
    assert "new" in large.ids()


def test_a_hint_tells_of_a_removal(large):
    large.ids()
    shutil.rmtree(large.root / "sessions/s03")
    large.store.put(hints.written_key("s03", "0" * 16, time.time(), closed=True), b"")
    assert "s03" not in large.ids()


def test_strays_in_the_store_are_passed_over(shelf):
    shelf.author("odd_id.1").commit({"work/f%FF": b"needle"}, close=True)
    for key in ("sessions/notes/x", f"sessions/{'+' * 60}/x", f"hints/1.{'+' * 60}.x", "hints/readme"):
        shelf.store.put(key, b"")
    assert shelf.ids() == shelf.ids() == ["odd_id.1"]
    assert [(m["session"], m["path"]) for m in shelf.json("grep", "needle")] == [("odd_id.1", "/app/f\udcff")]


def test_refresh_trusts_nothing(shelf):
    shelf.closed("s")
    shelf.ids()
    shelf.objects("s")[0].write_bytes(b"junk")
    assert shelf.json("ls", "--refresh")[0]["state"] == "damaged"


def test_the_cache_is_private_and_holds_no_plaintext_of_an_encrypted_session(shelf):
    shelf.closed("s", "merger with Initech", "hush-workspace", codec=shelf.key())
    for _ in range(2):
        assert shelf.json("ls")[0]["title"] == "merger with Initech"
    assert not shelf.reads
    assert [path.stat().st_mode & 0o777 for path in shelf.caches()] == [0o600]
    assert b"Initech" not in shelf.cached_bytes() and b"hush" not in shelf.cached_bytes()
    shelf.lose_key()
    assert shelf.json("ls")[0]["state"] == "no-key"


@pytest.mark.parametrize("start", [0, 4096])
def test_a_corrupt_cache_is_rebuilt(shelf, start):
    shelf.closed("s")
    shelf.ids()
    data = shelf.caches()[0].read_bytes()
    shelf.caches()[0].write_bytes(data[:start] + b"\xa5" * (len(data) - start))
    assert shelf.ids() == shelf.ids() == ["s"]
    assert not shelf.reads


def test_a_cache_with_senseless_values_is_rebuilt(shelf):
    shelf.closed("s")
    shelf.ids()
    with closing(sqlite3.connect(shelf.caches()[0])) as database, database:
        database.execute("UPDATE sessions SET bound = NULL")
    assert shelf.ids() == ["s"]


def test_a_state_directory_that_cannot_be_written_is_done_without(shelf):
    shelf.closed("s", "needle")
    shelf.state_dir.write_text("not a folder")
    assert shelf.ids() == ["s"]
    assert "without the index" in shelf("grep", "needle").err
    assert len(shelf.json("grep", "needle")) == 1


def test_listings_at_the_same_time_agree(large):
    settings = large.settings
    with ThreadPoolExecutor(4) as pool:
        found = pool.map(lambda _: catalog.Catalog(open_archive(settings), settings).rows(), range(4))
    assert [len(rows) for rows in found] == [30] * 4


def test_titles_cannot_drive_the_terminal(shelf):
    shelf.closed("s", "\x1b]0;owned\x07", "\x1b[2J")
    assert "\x1b" not in shelf("ls").out + shelf("show", "s").out + shelf("grep", "owned").out


def test_an_empty_default_store_points_to_the_service(shelf, monkeypatch):
    monkeypatch.setattr(ls, "SERVICE_DIR", str(shelf.folder))
    assert "sudo" not in shelf("ls").err
    monkeypatch.delenv("AGENTSTATED_STORE")
    assert "sudo" in shelf("ls").err


def test_an_import_does_not_push_newer_conversations_off_the_list(large):
    for n in range(12):
        large.author(f"old{n}").commit(close=True, summary={"spoken": 1e9 + n})
    assert large.ids("--limit", 2) == ["s29", "s28"]
    assert large.json("ls")[-1]["last_activity"] == "2001-09-09T01:46:40Z"


def test_sessions_listed_in_bulk_read_as_they_do_one_by_one(shelf, monkeypatch):
    for number in range(20):
        author = shelf.author(f"s{number}" + "-x" * (number % 3))
        for step in range(12 if number == 7 else number % 4 + 1):
            author.commit({"work/f": b"%d" % step}, close=step == 2 and number % 4 == 2)
    alone = shelf.json("ls")
    for name, value in (("_RUN", 8), ("_PAGE", 10), ("_WORTHWHILE", 1)):
        monkeypatch.setattr(listings, name, value)
    assert 5 < len(listings.listings(shelf.store, [row["id"] for row in alone])) < 20
    assert shelf.json("ls", "--refresh") == alone
