"""Newest means last spoken in, whatever was closed, uploaded or copied since, on hosts with any clock."""

import random
from math import floor

import pytest
from msgspec.structs import replace

from agentstated.archive import names
from agentstated.archive.archive import Archive
from agentstated.archive.codec import Codec
from agentstated.archive.records import Changes, Entry, Provenance
from agentstated.archive.sink import DeferredSink
from agentstated.archive.state import State, default_main
from agentstated.archive.writer import Writer
from agentstated.settings import DAY, HOUR
from agentstated.stores.clock import StoreClock
from agentstated.stores.store import Store
from tests.archive.scenes import KEY, FileWriter, MemoryStore, ids, keyed, prune, public

YEAR = 365 * DAY


class Host(Store):
    """One host's connection to a store that, like S3, tells the time in whole seconds."""

    url = "memory"

    def __init__(self, store, skew=0.0, codec=None):
        self.store, self.clock = store, StoreClock(lambda: store.now + skew)
        self.archive = Archive(self, codec or Codec())

    def _answer(self, result):
        self.clock.observe(floor(self.store.now), self.clock.host())
        return result

    def put(self, key, data):
        self._answer(self.store.put(key, data))

    def get(self, key, start=0, length=None):
        return self.store.get(key, start, length)

    def objects(self, prefix, **options):
        listed = self._answer(self.store.objects(prefix, **options))
        return (item._replace(modified=floor(item.modified)) for item in listed)

    def folders(self, prefix, **options):
        return self.store.folders(prefix, **options)

    def delete(self, keys):
        self.store.delete(keys)

    def open(self, name, workspace="w", *, offline=False, fresh=False, **options):
        """As a container does, it goes on from the default branch."""
        session = self.archive.session(name)
        state = (
            session.state(session.branch().head) if not offline and session.exists and not fresh else State()
        )
        return Turn(self, name, state, workspace, **options)

    def latest(self, workspace="w"):
        return self.archive.latest(workspace).id

    def transcript(self, name):
        session = self.archive.session(name)
        state = session.state(session.branch().head)
        return b"".join(session.read(state, state.files[state.main].pieces))


class Turn:
    def __init__(self, host, name, state, workspace, **options):
        self.host, self.spool = host, DeferredSink(host)
        provenance, codec = Provenance("h", workspace), host.archive.codec
        self.writer = Writer(self.spool, codec, name, state, provenance, clock=host.clock.host, **options)

    def say(self, text=b"hi\n", *, ago=0, upload=True):
        path = default_main(self.writer.session)
        before = self.writer.state.files.get(path)
        size = len(text) + (before.size if before else 0)
        entry = {path: Entry("transcript", 0o600, 0, size=size, pieces=(self.writer.packer.add(text),))}
        summary = replace(self.writer.summary, spoken=self.host.clock.host() - ago)
        self.writer.commit(Changes(appended=entry) if before else Changes(files=entry), summary)
        self.host.store.now += 0.005
        return self.upload() if upload else self

    def close(self, *, upload=True):
        self.writer.commit(Changes(), close=True)
        return self.upload() if upload else self

    def upload(self):
        self.spool.flush()
        return self


def copied(store, seed=0):
    twin = MemoryStore()
    twin.now = store.now + DAY
    for key in random.Random(seed).sample(store.keys(), len(store.data)):
        twin.put(key, store.data[key])
        twin.now += 0.7
    return twin


@pytest.fixture
def store():
    return MemoryStore()


@pytest.fixture
def host(store):
    return Host(store)


def test_an_idle_container_that_ends_last_is_not_the_default_branch(host):
    idle = host.open("a").say(b"1")
    host.open("a").say(b"2").close()
    host.store.now += HOUR
    idle.close()
    assert host.transcript("a") == Host(copied(host.store)).transcript("a") == b"12"


def test_a_restore_a_close_and_a_late_upload_change_nothing(host):
    host.open("restored").say().close()
    idle, late = host.open("idle").say(), host.open("late").say(upload=False).close(upload=False)
    host.open("last").say().close()
    host.store.now += HOUR
    idle.close(), late.upload(), host.open("restored").close()
    assert [session.id for session in host.archive.newest_first("w")] == ["last", "late", "idle", "restored"]


def test_an_open_writer_counts_between_its_hints(host):
    long = host.open("long").say()
    for pause in (10, 45, 59, 61, 3600):
        host.store.now += pause
        host.open(f"short{pause}").say().close()
        assert host.latest() == f"short{pause}"
        long.say()
        assert host.latest() == "long"


def test_the_latest_of_many_costs_two_listings(host):
    turns = [host.open(f"s{n}").say() for n in range(300)]
    turns[7].say()
    assert host.latest() == "s7"
    for turn in turns:
        turn.close()
    assert host.latest() == "s7"
    host.store.now += HOUR
    host.open("next").say().close()
    host.store.calls.clear()
    assert host.archive.latest("w").branch().head.closed
    assert host.store.counts() == {"list": 2}


@pytest.mark.parametrize("seed", range(12))
def test_turns_on_hosts_with_wrong_clocks_follow_one_another(store, seed):
    pick = random.Random(seed)
    hosts = [Host(store, skew) for skew in (0, 0.4, -0.7, 1.6, -600, 840, YEAR, -YEAR)]
    order, unclosed = [], []
    for number in range(40):
        host = pick.choice(hosts)
        assert getattr(host.archive.latest("w"), "id", None) == (order[0] if order else None)
        name = pick.choice([f"s{number}", *order[:2], *order[-1:]])
        unclosed.append(host.open(name).say(b"%d;" % number))
        order = [name, *(other for other in order if other != name)]
        while unclosed and pick.random() < 0.5:
            unclosed.pop(pick.randrange(len(unclosed))).close()
        assert hosts[0].transcript(name).endswith(b"%d;" % number)
        store.now += pick.choice([0, 0.1, 2, 50, 500])
    for reader in (pick.choice(hosts), Host(copied(store, seed))):
        assert [session.id for session in reader.archive.newest_first("w")] == order


def test_a_fast_host_that_never_heard_the_stores_time_does_not_stay_the_latest(store, host):
    Host(store, YEAR).open("fast", offline=True).say(upload=False).close(upload=False).upload()
    assert host.latest() == "fast"
    host.open("next").say().close()
    assert host.latest() == "next"
    turn = host.open("fast").say().close()
    assert host.latest() == "fast"
    assert turn.writer.summary.spoken == pytest.approx(store.now, abs=1)


def test_a_session_from_when_the_stores_own_clock_was_ahead_does_not_stay_the_latest(store, host):
    store.now += YEAR
    host.open("ahead").say().close()
    store.now -= YEAR
    host.open("next").say().close()
    assert [session.id for session in host.archive.newest_first("w")] == ["next", "ahead"]


def test_the_time_neither_runs_backwards_nor_lies_in_the_future(store, host):
    turn = host.open("a").say(ago=-DAY)
    first = turn.writer.summary.spoken
    assert first <= store.now
    assert first < host.open("a").say(ago=DAY).writer.summary.spoken <= store.now


@pytest.mark.parametrize("policy", [{"max_per_workspace": 2}, {"max_size": 1}])
def test_an_import_is_pruned_by_when_it_was_spoken_in_even_with_no_key(store, policy):
    host = Host(store, codec=public(KEY))
    for month in (9, 2, 6, 4):
        host.open(f"m{month}").say(ago=(12 - month) * 30 * DAY).close()
    assert host.latest() == "m9"
    assert not prune(host.archive, max_age=DAY).actions
    removed = [action.session for action in prune(host.archive, **policy).actions]
    assert removed == (["m4", "m2"] if "max_per_workspace" in policy else ["m2", "m4", "m6", "m9"])


def test_what_began_blank_ranks_last(host):
    host.open("a", lane=names.LATE).say(b"blank").close()
    assert host.latest() == "a"
    host.open("b").say(b"real").close()
    host.open("b", fresh=True, lane=names.LATE).say(b"blank").close()
    host.open("c", lane=names.LATE).say(b"blank").close()
    assert (host.latest(), host.transcript("b")) == ("b", b"real")
    prune(host.archive, max_per_workspace=1)
    assert ids(host.archive) == ["b"]


def test_a_removed_session_is_passed_over(host):
    host.open("a").say().close()
    host.open("b").say()
    host.store.delete(host.store.keys("sessions/b/"))
    assert host.latest() == host.latest(None) == "a"


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("codec", [Codec(), keyed(KEY)], ids=["plain", "keyed"])
def test_the_first_workspace_owns_an_id_within_one_second_and_after_a_copy(store, seed, codec):
    host = Host(store, codec=codec)
    owner = host.open("a", "owner").say(b"base;")
    host.open("a", "intruder", fresh=True).say(b"forged;").close()
    host.open("a", "heir", fresh=True).say(b"base;more;").close()
    owner.say(b"own;").close()
    for reader in (host, Host(copied(store, seed), codec=codec)):
        foreign = [branch.workspaces[0] for branch in reader.archive.session("a").branches if branch.foreign]
        assert foreign == [names.workspace_key("intruder")]


def test_sessions_that_record_no_such_time_go_by_their_last_checkpoint(store, host):
    archive = Archive(store, Codec())
    FileWriter(archive, "s").say(b"old", close=True)
    host.open("new").say().close()
    FileWriter(archive, "later").write({"work/a": b"a"}, close=True)
    store.now += HOUR
    host.open("s").close()
    for reader in (host, Host(copied(store))):
        assert [session.id for session in reader.archive.newest_first("w")] == ["later", "new", "s"]
