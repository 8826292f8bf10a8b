import itertools
import random

import pytest

from agentstated.archive import hints, names
from agentstated.archive.archive import Archive
from agentstated.archive.codec import Codec, is_encrypted
from agentstated.archive.maintenance import inventory, pins, thinning
from agentstated.errors import NotFoundError, StoreError, StoreUnavailableError
from agentstated.settings import DAY
from tests.archive.scenes import (
    KEY,
    OTHER_KEY,
    TRANSCRIPT,
    FileWriter,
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


@pytest.fixture
def archive():
    return memory()


def done(report):
    assert not report.failed
    return sorted((action.action, action.session) for action in report.actions)


def test_by_default_only_old_intermediate_versions_go(archive):
    author = worked(archive)
    before = history(archive)
    archive.store.wait(29)
    assert done(prune(archive)) == []
    archive.store.wait(2)
    assert done(prune(archive)) == [("thin", "s")]
    before[0] |= {"work/a": None, "work/gone": None}
    before[1]["work/a"] = before[2]["work/a"] = None
    assert history(archive) == before
    assert read(archive) == author.files
    verdict = verify(archive)
    assert (verdict.problems, verdict.thinned, verdict.checkpoints) == ({}, 3, 4)


def test_what_a_restore_replaced_is_not_thinned_and_does_not_set_the_retain(archive):
    worked(archive)
    aside = FileWriter(archive, lane=names.REPLACED, workspace="elsewhere", retain=1).write(
        {"work/x": b"mine"}
    )
    first = aside.point
    aside.write({"work/x": b"also mine"}, close=True)
    archive.store.wait(31)
    assert done(prune(archive)) == [("thin", "s")]
    assert read(archive, first) == {"work/x": b"mine"}


def test_files_max_age_leaves_transcripts_and_memory(archive):
    author = worked(archive)
    archive.store.wait(31)
    prune(archive)
    assert done(prune(archive, files_max_age=30 * DAY)) == [("drop-files", "s")]
    assert read(archive) == author.files | {"work/a": None, "scratch/n": None}
    assert history(archive)[0]["memory/m"] == b"old memory"
    assert not any(b"final" in data for data in archive.store.data.values())
    assert not verify(archive).problems
    assert not archive.session("s").continues(author.writer.state)


def test_thinning_does_not_make_a_session_younger_or_the_latest(archive):
    worked(archive)
    archive.store.wait(31)
    worked(archive, "new")
    archive.store.wait(1)
    prune(archive)
    assert [hint.session for hint in hints.recent(archive.store) if hint.pruned] == ["s"]
    assert archive.find("latest").id == archive.find("latest", "w").id == "new"
    assert done(prune(archive, max_age=31 * DAY)) == [("remove", "s")]


def test_a_writer_that_kept_its_state_does_not_reuse_a_thinned_piece(archive):
    author = FileWriter(archive).write({"work/a": b"draft"}).write({"work/a": b"final"}, close=True)
    archive.store.wait(31)
    prune(archive)
    assert archive.session("s").continues(author.writer.state)
    author.write({"work/a": b"draft"})
    assert read(archive) == {"work/a": b"draft"}


def test_age_count_and_size_take_the_oldest(archive):
    for name, workspace in zip("abcde", "wwwvw", strict=True):
        FileWriter(archive, name, workspace=workspace).write(
            {"work/f": random.Random(1).randbytes(9999)}, close=True
        )
        archive.store.wait(1)

    def gone(**policy):
        return "".join(session for _, session in done(prune(archive, dry_run=True, **policy)))

    assert gone() == ""
    assert gone(max_age=3.5 * DAY) == "ab"
    assert gone(max_per_workspace=1) == "abc"
    assert gone(max_size=35_000) == "ab"
    assert gone(max_size=35_000, max_age=4.5 * DAY) == "ab"


def test_a_dry_run_changes_nothing_and_gives_the_real_plan(archive):
    worked(archive)
    worked(archive, "short", retain=DAY)
    archive.store.wait(31)
    before = dict(archive.store.data)
    planned = prune(archive, dry_run=True)
    assert archive.store.data == before
    real = prune(archive)
    assert (planned.actions, planned.hints_expired) == (real.actions, real.hints_expired)
    assert done(real) == [("remove", "short"), ("thin", "s")]


def test_live_and_pinned_sessions_stay(archive):
    FileWriter(archive, "live", retain=0).say(b"x")
    worked(archive, "pinned", retain=0)
    pins.pin(inventory.list_session(archive, "pinned"))
    archive.store.wait(6)
    report = prune(archive, max_age=0, max_size=0, thin_after=0, files_max_age=0)
    assert done(report) == []
    assert "over max_size" in report.notes[0]
    pins.unpin(inventory.list_session(archive, "pinned"))
    archive.store.wait(2)
    assert done(prune(archive)) == [("remove", "live"), ("remove", "pinned")]


def test_a_running_writer_is_live_though_another_has_gone_on_from_it(archive):
    FileWriter(archive, base=FileWriter(archive).say(b"x")).say(b"y", close=True)
    assert done(prune(archive, max_age=0)) == []


def test_retain_is_honoured_by_any_host_and_a_policy_only_by_its_own(archive):
    worked(archive, "short", host="other", retain=DAY)
    worked(archive, "long", retain=100 * DAY)
    worked(archive, "theirs", host="other")
    archive.store.wait(2)
    policy = {"max_age": 0, "max_size": 0, "files_max_age": 0}
    assert done(prune(archive, **policy)) == [("remove", "short")]
    assert done(prune(archive, all_hosts=True, **policy)) == [("remove", "theirs")]
    assert ids(archive) == ["long"]


def test_a_foreign_branch_does_not_decide_the_owners_fate(archive):
    owner = worked(archive)
    FileWriter(archive, workspace="intruder", retain=1).say(b"forged", close=True)
    archive.store.wait(1)
    assert done(prune(archive)) == [("remove-branch", "s")]
    assert read(archive) == owner.files
    assert len(archive.find("s").branches) == 1
    squatter = FileWriter(archive, workspace="intruder", retain=999 * DAY).say(b"forged")
    assert done(prune(archive, max_age=DAY)) == [("remove", "s")]
    assert [branch.head for branch in archive.find("s").branches] == [squatter.point]


def test_ages_are_by_the_stores_clock(archive):
    # This host's clock is years ahead of the store's.
    worked(archive, retain=DAY)
    assert done(prune(archive, max_age=DAY)) == []
    assert not archive.store.keys("clock/")


def test_data_awaiting_its_checkpoint_outlasts_a_long_outage(archive):
    worked(archive, retain=DAY)
    authors = [FileWriter(archive, session) for session in ("s", "new", "abandoned")]
    for author in authors:
        author.writer.packer.add(b"waiting")
        author.writer.packer.flush()
    archive.store.wait(100)
    assert done(prune(archive, max_age=0)) == [("remove", "s")]
    for author in authors[:2]:
        author.write({"work/a": b"waiting"})
        assert read(archive, session=author.writer.session) == {"work/a": b"waiting"}
    archive.store.wait(81)
    prune(archive)
    assert not archive.store.keys("sessions/abandoned/packs")


def test_a_silent_open_writer_keeps_what_its_spooled_checkpoints_may_reuse(archive):
    author = FileWriter(archive).write({"work/a": b"draft"}).write({"work/a": b"other"})
    archive.store.wait(100)
    assert done(prune(archive)) == []
    author.write({"work/a": b"draft"})
    assert read(archive) == {"work/a": b"draft"}


def test_a_late_writer_cannot_bring_back_half_a_session(archive):
    late = FileWriter(archive, base=worked(archive))
    prune(archive, max_age=0)
    late.say(b"late\n").say(b"later\n", close=True)
    with pytest.raises(NotFoundError):
        archive.find("s")
    assert not archive.session("s").continues(late.writer.state)
    FileWriter(archive).write(late.files, close=True)
    assert read(archive) == late.files
    assert done(prune(archive)) == [("clean", "s")]
    archive.store.wait(181)
    prune(archive)
    assert not archive.store.keys("sessions/s/marks/tombstone")
    assert read(archive) == late.files
    assert not verify(archive).problems


def test_a_removed_workspace_disappears_and_in_time_so_does_every_trace(archive):
    worked(archive)
    prune(archive, max_age=0)
    assert [key.rpartition(".")[0] for key in archive.store.keys("sessions/")] == [
        "sessions/s/marks/tombstone"
    ]
    assert not archive.store.keys("workspaces/")
    archive.store.wait(181)
    prune(archive)
    assert archive.store.keys() == []


def test_superseded_hints_expire_and_the_newest_stays(archive):
    author = FileWriter(archive)
    for _ in range(5):
        author.say(b"x")
        archive.store.wait(0.01)
    newest = next(hints.recent(archive.store))
    assert prune(archive).hints_expired == 8
    assert list(hints.recent(archive.store)) == [newest]


@pytest.mark.parametrize("change", ["resume", "pin"])
@pytest.mark.parametrize("policy", [{"max_age": 0}, {"files_max_age": 0}])
def test_a_session_resumed_or_pinned_during_the_run_is_left(archive, change, policy):
    author = worked(archive)

    def interfere(method, subject):
        if (method, subject) == ("list", "sessions/s/"):
            archive.store.before = None
            author.say(b"more") if change == "resume" else pins.pin(inventory.list_session(archive, "s"))

    archive.store.before = interfere
    assert done(prune(archive, **policy)) == []
    assert read(archive) == author.files


@pytest.fixture
def mixed(archive):
    """A session to thin and one to remove, with what the first should read as afterwards."""
    worked(archive)
    worked(archive, "short", retain=DAY)
    archive.store.wait(31)
    finished = Archive(archive.store.copy(), archive.codec)
    prune(finished)
    return history(archive), history(finished), len(finished.store.calls), finished


def at_call(archive, number, event):
    """A copy in which `event(copy)` happens before each store call from the numbered one on."""
    twin, calls = Archive(archive.store.copy(), archive.codec), itertools.count()
    twin.store.before = lambda *_: event(twin) if next(calls) >= number else None
    return twin


def shape(archive):
    return sorted(key.split(".")[0] for key in archive.store.keys("sessions/") if "settled" not in key)


def test_killed_at_any_step_it_harms_nothing_and_the_next_run_finishes(archive, mixed):
    before, after, _, finished = mixed

    def die(_):
        raise StoreUnavailableError("killed")

    for number in itertools.count():
        twin = at_call(archive, number, die)
        try:
            prune(twin)
            break
        except StoreUnavailableError:
            twin.store.before = None
        assert history(twin) in (before, after)
        assert "short" not in ids(twin) or history(twin, "short") == before
        assert not verify(twin).problems
        twin.store.wait(8)
        assert not prune(twin).failed
        assert history(twin) == after
        assert shape(twin) == shape(finished)
        assert {hint.session for hint in hints.recent(twin.store) if hint.pruned} == {"s", "short"}
    assert number > 30


@pytest.mark.parametrize("rival", [{}, {"files_max_age": 0}, {"max_age": 0}])
def test_another_pruner_may_run_at_any_step(archive, mixed, rival):
    alone = Archive(archive.store.copy(), archive.codec)
    prune(alone, **rival)

    def overtake(twin):
        twin.store.before = None
        prune(twin, **rival)

    for number in range(70):
        twin = at_call(archive, number, overtake)
        assert not prune(twin).failed
        if twin.store.before:
            break
        prune(twin, **rival)
        assert ids(twin) == ids(alone)
        if ids(twin):
            assert history(twin) == history(alone)
            assert not verify(twin).problems
    assert 30 < number < 69


def test_a_reader_that_a_pruner_overtakes_at_any_step_follows_the_pieces(archive, mixed):
    def overtake(twin):
        twin.store.before = None
        prune(twin)

    for number in range(8):
        twin = at_call(archive, number, overtake)
        session = twin.session("s")
        assert [session.header(point).sequence for point in session.history(session.branch().head)] == [
            1,
            2,
            3,
            4,
        ]
        assert read(at_call(archive, number, overtake)) == mixed[0][-1]


@pytest.mark.parametrize("policy", [{"max_age": 0}, {"thin_after": 0}])
def test_a_store_that_denies_deletes_is_left_as_it_was(archive, policy):
    worked(archive)
    before = archive.store.keys("sessions/")

    def deny(method, _):
        if method == "delete":
            raise StoreError("AccessDenied")

    archive.store.before = deny
    with pytest.raises(StoreError, match="nothing was removed, since the store denies deletes"):
        prune(archive, **policy)
    assert archive.store.keys("sessions/") == before


def test_a_damaged_session_is_left_and_the_others_are_pruned(archive):
    worked(archive)
    worked(archive, "sound")
    del archive.store.data[archive.store.keys("sessions/s/log/")[0]]
    before = archive.store.keys("sessions/s/")
    report = prune(archive, thin_after=0)
    assert list(report.failed) == ["s"]
    assert [action.session for action in report.actions] == ["sound"]
    assert archive.store.keys("sessions/s/") == before


def test_a_flipped_retain_deletes_nothing(archive):
    key = "sessions/s/" + worked(archive, retain=100 * DAY).point.name
    archive.store.data[key] = archive.store.data[key].replace(b":8640000,", b":0,")
    assert list(prune(archive).failed) == ["s"]
    assert ids(archive) == ["s"]


def test_with_no_policy_young_sessions_cost_a_read_each_and_old_ones_nothing(archive):
    for number in range(20):
        worked(archive, f"s{number}")

    def cost():
        prune(archive)
        prune(archive)
        archive.store.calls.clear()
        prune(archive)
        return archive.store.counts()

    assert cost() == {"list": 4, "put": 1, "delete": 1, "get": 20}
    archive.store.wait(31)
    assert cost() == {"list": 4, "put": 1, "delete": 1}
    assert len(done(prune(archive, max_age=DAY))) == 20


def test_thinning_fetches_each_checkpoint_once(archive):
    worked(archive)
    archive.store.calls.clear()
    assert done(prune(archive, thin_after=0)) == [("thin", "s")]
    # Five objects, and the envelope that the survey reads.
    assert archive.store.counts()["get"] == 6


def test_long_records_are_split_among_rollups(archive, monkeypatch):
    monkeypatch.setattr(thinning, "_ROLLUP", 1)
    author = worked(archive)
    prune(archive, thin_after=0)
    assert len(archive.store.keys("sessions/s/marks/rollup")) > 1
    assert read(archive) == author.files
    assert history(archive)[1]["work/gone"] == b"last words"
    assert not verify(archive).problems


def test_a_host_with_public_keys_removes_sessions_and_says_that_it_cannot_thin():
    archive = memory(public(KEY))
    worked(archive)
    worked(archive, "short", retain=40 * DAY)
    archive.store.wait(31)
    assert "only public keys" in prune(archive).unthinned["s"]
    assert len(prune(Archive(archive.store, keyed(KEY))).actions) == 2
    archive.store.wait(10)
    assert done(prune(archive)) == [("remove", "short")]


@pytest.mark.parametrize(
    "codec", [Codec(), keyed(KEY), Codec([], [KEY]), keyed(OTHER_KEY)], ids=["none", "one", "plain", "other"]
)
def test_thinning_never_locks_out_a_recipient_or_writes_in_clear(codec):
    archive = memory(keyed(KEY, OTHER_KEY))
    worked(archive)
    before = archive.store.keys("sessions/")
    assert "s" in prune(Archive(archive.store, codec), thin_after=0).unthinned
    assert archive.store.keys("sessions/") == before
    assert done(prune(archive, thin_after=0)) == [("thin", "s")]
    assert all(is_encrypted(data) for data in archive.store.data.values() if data)
    assert read(Archive(archive.store, keyed(OTHER_KEY)))[TRANSCRIPT].endswith(b"four\n")


def test_a_plain_session_stays_plain(archive):
    author = worked(archive)
    assert done(prune(Archive(archive.store, keyed(KEY)), thin_after=0)) == [("thin", "s")]
    assert history(archive)[-1] == author.files
    assert not verify(archive).problems
