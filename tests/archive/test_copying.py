"""`copy`, between two stores in memory and as a command."""

import json
import os
import secrets

import pytest

from agentstated.archive import names
from agentstated.archive.archive import Archive
from agentstated.archive.maintenance import inventory, pins, removal
from agentstated.archive.maintenance.copying import Copier
from agentstated.errors import DamagedError, Exit, RefusedError, StoreUnavailableError
from tests.archive.scenes import (
    KEY,
    OTHER_KEY,
    FileWriter,
    edited,
    history,
    ids,
    keyed,
    memory,
    prune,
    public,
    read,
    verify,
    worked,
)
from tests.rig.agents import Agent


def later(source, codec=None):
    target = memory(codec)
    target.store.now = source.store.now + 1000
    return target


def copy(source, target, **options):
    copier = Copier(source, target, **options)
    return [copier.copy(session) for session in ids(source)]


def remove(archive, session, writers=None):
    listing = inventory.list_session(archive, session)
    deletion = removal.of_writers(listing, writers) if writers else removal.of_everything(listing)
    removal.Remover(archive.store, archive.store.now).delete(deletion)


def seen(archive):
    """All that a reader can tell of a store."""
    return {
        "order": [session.id for session in archive.newest_first("w")],
        **{
            session: (
                [
                    (b.head, b.foreign, read(archive, b.head, session))
                    for b in archive.session(session).branches
                ],
                history(archive, session),
                bool(inventory.list_session(archive, session).pins),
                {(head.checkpoint, head.digest) for head in verify(archive, session).heads},
            )
            for session in ids(archive)
        },
    }


@pytest.fixture
def source():
    """Thinned, pinned, unpinned, branched, foreign and partly removed sessions."""
    archive = memory()
    edited(archive)
    archive.store.wait(40)
    assert [action.action for action in prune(archive).actions] == ["thin"]
    base = worked(archive, "b")
    FileWriter(archive, "b", base=base).say(b"left\n", close=True)
    FileWriter(archive, "b", base=base).say(b"right\n")
    FileWriter(archive, "b", workspace="other").say(b"foreign\n", close=True)
    removed = FileWriter(archive, "b", workspace="third").say(b"removed\n")
    remove(archive, "b", {removed.point.writer})
    worked(archive, "a")
    for session in "ab":
        pins.pin(inventory.list_session(archive, session))
    pins.unpin(inventory.list_session(archive, "a"))
    return archive


def test_a_copy_reads_as_the_original_and_a_second_sends_nothing(source):
    target = later(source)
    assert all(copied.objects and copied.decrypted for copied in copy(source, target))
    assert seen(target) == seen(source)
    assert seen(target)["order"] == ["a", "b", "s"]
    assert target.store.keys("sessions/") == [
        k for k in source.store.keys("sessions/") if ".settled" not in k
    ]
    target.store.calls.clear()
    assert not any(copied.objects for copied in copy(source, target))
    assert target.store.counts().keys() == {"list", "get"}


def test_a_copy_cut_off_at_any_object_is_sound_and_the_next_finishes_it(source):
    whole = later(source)
    copy(source, whole)
    expected = seen(source)
    for limit in range(whole.store.counts()["put"]):
        target = later(source)

        def fail(method, _, target=target, limit=limit):
            if method == "put" and len(target.store.data) >= limit:
                raise StoreUnavailableError("down")

        target.store.before = fail
        with pytest.raises(StoreUnavailableError):
            copy(source, target)
        target.store.before = None
        assert not any(verify(target, session).problems for session in ids(target)), limit
        copy(source, target)
        assert seen(target) == expected, limit


def test_what_is_new_follows_and_work_in_the_other_store_stays():
    source = memory()
    first = worked(source)
    copy(source, target := later(source))
    there = FileWriter(target, base=first).say(b"there\n", close=True)
    here = FileWriter(source, base=first).say(b"here\n", close=True)
    copy(source, target)
    assert {branch.head for branch in target.session("s").branches} == {there.point, here.point}


def test_a_workspace_takes_only_its_own_branches(source):
    Copier(source, target := later(source), workspace="other").copy("b")
    assert [branch.workspaces for branch in target.session("b").branches] == [(names.workspace_key("other"),)]
    assert target.latest("w") is None
    assert read(target, session=target.latest("other").id) == {"project/s.jsonl": b"foreign\n"}


def test_pruning_or_removing_the_original_takes_nothing_from_the_copy():
    source = memory()
    author = edited(source)
    foreign = FileWriter(source, workspace="other").say(b"foreign\n", close=True)
    copy(source, target := later(source))
    before = dict(target.store.data)
    remove(source, "s", {foreign.point.writer})
    assert not copy(source, target)[0].objects
    source.store.wait(40)
    prune(source)
    assert not copy(source, target)[0].objects
    FileWriter(source, base=author).say(b"more\n", close=True)
    with pytest.raises(RefusedError, match="takes nothing away"):
        copy(source, target)
    assert target.store.data == before


def test_a_session_removed_from_the_other_store_is_not_brought_back():
    worked(source := memory())
    copy(source, target := later(source))
    remove(target, "s")
    with pytest.raises(RefusedError, match="has been removed"):
        copy(source, target)


@pytest.mark.parametrize("codec", [keyed(KEY), public(KEY)], ids=["with the key", "without"])
def test_a_store_that_alters_an_object_is_found_out(codec):
    worked(written := memory(keyed(KEY)))
    source = Archive(written.store, codec)
    assert copy(source, later(source, codec))[0].decrypted == codec.reads_own_blocks
    target = later(source, codec)
    put = target.store.put
    target.store.put = lambda key, data: put(key, data[:200] + data[200:210][::-1] + data[210:])
    with pytest.raises(DamagedError, match="the original"):
        copy(source, target)


@pytest.mark.parametrize(
    ("ours", "theirs"), [(None, keyed(KEY)), (keyed(KEY), keyed(OTHER_KEY)), (keyed(KEY), None)]
)
def test_a_session_that_is_not_encrypted_as_the_other_store_wants_needs_asking_for(ours, theirs):
    worked(source := memory(ours))
    target = later(source, theirs)
    with pytest.raises(RefusedError, match="--as-is"):
        copy(source, target)
    assert not target.store.data
    assert copy(source, target, as_is=True)[0].decrypted


def test_the_command_moves_a_folder_to_s3_with_its_seals(cli, command, agent, sync, s3, tmp_path, capsys):
    older = Agent(tmp_path / "older").say()
    os.utime(older.path(older.transcript), (1.7e9, 1.7e9))
    sync(older, "--workspace", "w")
    agent.say(f"use ghp_{secrets.token_hex(18)}")
    assert sync(agent, "--workspace", "w").entries[agent.transcript].seals
    url = s3.env["AGENTSTATED_STORE"]
    assert command("ls", "--store", url) == 0
    capsys.readouterr()
    assert command("copy", cli.store, url, "--json") == 0
    assert [row["ok"] for row in json.loads(capsys.readouterr().out)] == [True, True]
    listings = []
    for store in (cli.store, url):
        assert command("ls", "--json", "--store", store) == 0
        listings.append([(row["id"], row["last_activity"]) for row in json.loads(capsys.readouterr().out)])
    assert listings[0] == listings[1]
    back = tmp_path / "back"
    assert command("restore", "latest", "--workspace", "w", "--unseal", "--to", back, "--store", url) == 0
    assert (back / agent.transcript[1:]).read_bytes() == agent.path(agent.transcript).read_bytes()
    assert command("copy", cli.store, f"{cli.store}/") == Exit.USAGE
    assert command("copy", tmp_path / "mistyped", url) == Exit.NOT_FOUND
    assert command("copy", cli.store, url, "no-such-session") == Exit.NOT_FOUND
