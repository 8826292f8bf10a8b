"""The restore at start on a fake runtime: each test is one order of events. A folder is the container."""

import errno
import gc
import json
import time
import weakref
from dataclasses import replace
from types import SimpleNamespace

import pytest
from msgspec import structs

from agentstated.archive import names
from agentstated.archive.codec import Codec
from agentstated.archive.records import Changes, Provenance, Summary
from agentstated.archive.sink import StoreSink
from agentstated.archive.state import State
from agentstated.archive.writer import Writer
from agentstated.daemon.start_restore import StartRestorer
from agentstated.errors import RefusedError
from agentstated.fs.fingerprint import UNVERIFIED, fingerprint
from agentstated.fs.local import LocalFilesystem
from agentstated.restore import fingerprints, on_start
from agentstated.restore.marker import MARKER
from agentstated.runtimes.access import Activity
from agentstated.runtimes.container import Container
from agentstated.runtimes.events import Event, EventKind
from agentstated.runtimes.folder import FolderAccess
from agentstated.runtimes.freezer import Lateness
from agentstated.runtimes.workspace import derived, workspace_of
from agentstated.spool.destination import Destinations
from agentstated.state import late_start
from agentstated.state.late_start import began_blank
from agentstated.state.ledger import Ledgers
from agentstated.stores.factory import open_store
from tests.restore.conftest import ID, LAYOUT, Stored
from tests.rig.waiting import until

BOX = "b" * 64
LATEST = {"agentstated.workspace": "w", "agentstated.restore": "latest"}
DEVCONTAINER = {"devcontainer.local_folder": "/src/app"}
TRANSCRIPT = f"{LAYOUT.project}/{ID}.jsonl"
LATE = Lateness("it was not found in time")
USUALLY_LATE = Lateness("the access setting is exec", usual=True)


class FakeFreezer:
    def __init__(self):
        self.state, self.lateness, self.told = "free", None, []

    def expect(self, container):
        self.state = "expected"

    def freeze(self, container):
        if isinstance(self.lateness, Exception):
            raise self.lateness
        self.state = "frozen"
        return self.lateness

    def tell(self, container, lines):
        self.told += lines

    def thaw(self, container):
        self.state = "free"

    def thaw_abandoned(self):
        return []

    def close(self):
        pass


class QuietAccess(FolderAccess):
    def wait(self, timeout):
        time.sleep(0.001)
        return Activity()


class Scene:
    """One container, the engine that reports it, and the restorer that hears of it."""

    def __init__(self, destinations, root):
        self.destination, self.root = next(iter(destinations)), root
        self.freezer, self.killed, self.container = FakeFreezer(), [], None
        runtime = SimpleNamespace(
            freezer=lambda *_: self.freezer,
            inspect=lambda _: self.container,
            preview=lambda _: self.container,
            is_removed=lambda _: self.container is None,
            kill=self.killed.append,
        )
        self.restorer = StartRestorer(destinations, runtime, lambda *_: None)

    def define(self, labels, **fields):
        described = {"user": "1000:1000", "workdir": LAYOUT.work, "env": {"HOME": LAYOUT.home}} | fields
        workspace = workspace_of("box", labels, {}, "h")
        self.container = Container(BOX, "box", workspace, labels=labels, created_ns=1, **described)
        self.change(state=fields.get("state", "running"), started_ns=time.time_ns())

    def change(self, **fields):
        self.container = replace(self.container, **fields)

    def send(self, *kinds, signal=0):
        for kind in kinds:
            self.restorer.notice(Event(BOX, EventKind[kind], self.container.labels, signal))

    def attach(self):
        with QuietAccess(str(self.root), self.container) as access:
            self.restorer.prepare(access)

    def start(self, labels, **fields):
        self.define(labels, **fields)
        self.send("CREATED", "STARTED")
        self.attach()

    def becomes(self, state):
        until(lambda: self.freezer.state == state)

    def path(self, absolute):
        return self.root / absolute.lstrip("/")

    def plant(self, absolute, text):
        self.path(absolute).parent.mkdir(parents=True, exist_ok=True)
        self.path(absolute).write_text(text)

    def is_blank(self, session):
        return began_blank(self.destination.ledgers, BOX, session)

    @property
    def marker(self):
        return json.loads(self.path(MARKER).read_text())

    @property
    def said(self):
        return "\n".join(self.freezer.told)


@pytest.fixture
def store(cli):
    return Stored(cli)


@pytest.fixture
def session(store):
    store.commit({store.transcript: b"{}\n", "work/a": b"stored\n"})
    store.writer.commit(Changes(), close=True)
    return store


@pytest.fixture
def scene(store, tmp_path):
    (tmp_path / "root" / LAYOUT.work.lstrip("/")).mkdir(parents=True)
    with Destinations(store.settings) as destinations:
        scene = Scene(destinations, tmp_path / "root")
        yield scene
        scene.restorer.close()


@pytest.mark.parametrize("before_attaching", [["CREATED"], ["CREATED", "STARTED"], ["CREATING", "CREATED"]])
def test_one_start_is_restored_once_whenever_its_event_comes(scene, session, before_attaching):
    scene.define(LATEST)
    scene.send(*before_attaching)
    assert scene.freezer.state != "free"
    scene.attach()
    assert (scene.path(TRANSCRIPT).read_text(), scene.freezer.state) == ("{}\n", "free")
    scene.path(TRANSCRIPT).unlink()
    scene.send("STARTED")
    scene.attach()
    assert not scene.path(TRANSCRIPT).exists() and scene.freezer.state == "free"
    assert (scene.marker["late"], scene.said, scene.is_blank("new")) == (False, "", False)


def test_a_restore_label_of_the_images_is_let_go(scene):
    scene.define({})
    scene.restorer.notice(Event(BOX, EventKind.CREATED, LATEST))
    scene.becomes("free")


def test_a_container_that_is_not_ours_is_let_go(scene):
    scene.define({})
    scene.send("CREATING")
    assert scene.freezer.state == "expected"
    scene.send("DISMISSED")
    scene.becomes("free")


def test_one_that_was_stopped_before_its_labels_were_known_is_held_until_its_worker_attaches(scene):
    scene.define({})
    scene.send("CREATING", "CREATED", "STARTED")
    scene.restorer._post(BOX, lambda _: None).result()
    assert scene.freezer.state == "expected"
    scene.attach()
    scene.becomes("free")


def test_one_that_was_created_unheard_is_expected_until_it_is_gone(scene):
    scene.define(LATEST, state="created")
    scene.restorer.compare({BOX: "created"})
    scene.becomes("expected")
    scene.container = None
    scene.restorer.compare({})
    scene.becomes("free")


def test_a_failed_restore_stops_it_and_its_restart_is_expected(scene):
    scene.start({"agentstated.restore": "nothing"})
    until(lambda: scene.killed == [BOX] and scene.freezer.state == "free")
    assert "there is no session nothing" in scene.said and not scene.path(MARKER).exists()
    scene.send("EXITED")
    scene.becomes("expected")


def test_an_interrupt_stops_a_frozen_container(scene, session):
    scene.define(LATEST)
    scene.send("CREATED", "STARTED")
    scene.send("STOPPING", signal=15)
    until(lambda: scene.killed == [BOX])


def test_a_late_freeze_is_reported_and_only_the_restored_session_counts(scene, session):
    scene.freezer.lateness = LATE
    scene.start(LATEST)
    assert scene.marker["late"] and scene.marker["notes"] == scene.freezer.told
    assert LATE.reason in scene.said and LATE.reason in scene.restorer.notices[0]
    assert (scene.is_blank(ID), scene.is_blank("new")) == (False, True)


@pytest.mark.parametrize("lateness", [LATE, USUALLY_LATE, RefusedError("it has a restart policy")])
def test_a_command_that_reset_its_files_first_does_not_continue_the_session(scene, session, lateness):
    scene.freezer.lateness = lateness
    scene.plant(f"{LAYOUT.work}/a", "reset\n")
    scene.start(LATEST)
    assert scene.is_blank(ID) and "came late" in scene.said and "conflict" in scene.said


def test_where_every_freeze_is_late_only_a_session_that_was_there_first_is_blank(scene, session):
    scene.freezer.lateness = USUALLY_LATE
    scene.plant(f"{LAYOUT.project}/early.jsonl", "{}\n")
    scene.start(LATEST)
    assert [scene.is_blank(each) for each in (ID, "early", "afterwards")] == [False, True, False]
    assert "came late" in scene.said


def test_a_late_first_turn_is_not_blank(scene):
    scene.freezer.lateness = LATE
    scene.start(LATEST)
    assert (scene.is_blank("new"), scene.said) == (False, "")


@pytest.mark.parametrize("state", ["running", "stopped"])
def test_a_start_that_was_missed_is_reported_and_blank(scene, session, state):
    scene.define(LATEST, state=state)
    scene.attach()
    assert scene.is_blank("new") and "does not become the latest" in scene.restorer.notices[0]
    assert scene.freezer.state == "free" and not scene.killed


def test_nothing_of_a_restored_session_stays_in_memory_while_its_container_runs(scene, session, monkeypatch):
    sessions, write = [], on_start.write_sessions

    def spy(settings, fetched, *args, **options):
        sessions.append(weakref.ref(fetched.heads[0][0]))
        return write(settings, fetched, *args, **options)

    monkeypatch.setattr(on_start, "write_sessions", spy)
    gc.disable()
    try:
        scene.start(LATEST)
        until(lambda: sessions[0]() is None, timeout=5)
    finally:
        gc.enable()
    assert scene.path(TRANSCRIPT).exists()


def test_a_large_restore_vouches_for_its_working_files_until_they_change(scene, session, monkeypatch):
    monkeypatch.setattr(fingerprints, "_MANY", 1)
    scene.start(LATEST)
    marks = Ledgers(scene.destination.ledgers, BOX).load(ID).stats
    with LocalFilesystem.of_folder(scene.root) as fs:
        assert marks == {"work/a": fingerprint(fs.stat(f"{LAYOUT.work}/a")), session.transcript: UNVERIFIED}
        scene.plant(f"{LAYOUT.work}/a", "STORED\n")
        assert marks["work/a"] != fingerprint(fs.stat(f"{LAYOUT.work}/a"))


def fail_restores(monkeypatch):
    def fail(*_, **__):
        raise RefusedError("the store is down")

    monkeypatch.setattr(on_start, "write_sessions", fail)


@pytest.mark.parametrize(
    ("labels", "on_failure", "blank", "blank_in_a_mount"),
    [(LATEST, "continue", True, True), (LATEST, "stop", False, False), (DEVCONTAINER, "stop", True, False)],
)
def test_a_command_that_goes_on_after_a_failed_restore_begins_blank(
    session, tmp_path, monkeypatch, labels, on_failure, blank, blank_in_a_mount
):
    fail_restores(monkeypatch)
    restore = structs.replace(session.settings.restore, on_failure=on_failure)
    with Destinations(structs.replace(session.settings, restore=restore)) as destinations:
        scene = Scene(destinations, tmp_path)
        scene.start(labels)
        assert scene.is_blank("new") == blank
        assert began_blank(scene.destination.ledgers, BOX, "other", mounted=True) == blank_in_a_mount
        scene.restorer.close()


def test_a_missed_start_is_blank_though_the_state_disk_is_full(scene, session, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(late_start, "make_private", full)
    scene.define(LATEST, state="stopped")
    scene.attach()
    assert scene.is_blank("new")


def test_a_misspelt_label_is_reported_to_the_container(scene, session):
    scene.start({"agentstated.workspace": "w", "agentstated.restor": "latest"})
    assert "did you mean agentstated.restore?" in scene.said and scene.marker["notes"] == scene.freezer.told
    assert not scene.path(TRANSCRIPT).exists() and scene.freezer.state == "free" and not scene.killed


def test_with_opt_in_a_misspelt_enable_label_is_reported(store, tmp_path):
    with Destinations(structs.replace(store.settings, opt_in=True)) as destinations:
        scene = Scene(destinations, tmp_path)
        scene.define({"agentstated.enabled": "true"})
        scene.send("CREATED", "STARTED")
        until(lambda: "did you mean agentstated.enable?" in scene.said and scene.freezer.state == "free")


@pytest.fixture
def fork(session):
    """The names of two branches, the default one last."""
    parent, writers = session.writer.state, []
    for text in (b"left\n", b"right\n"):
        session.begin(parent.copy())
        session.commit({"work/a": text}, Summary(spoken=time.time()))
        session.writer.commit(Changes(), close=True)
        writers.append(session.writer.state.point.writer)
    return writers


def test_the_next_turn_is_told_which_branch_it_got(scene, fork):
    scene.start(LATEST)
    assert f"this is branch {fork[1]}" in scene.said and scene.marker["sessions"][0]["branch"] == fork[1]


def test_labels_choose_a_branch(scene, fork):
    scene.start(LATEST | {"agentstated.restore.branch": fork[0][:12]})
    assert scene.path(f"{LAYOUT.work}/a").read_text() == "left\n"


def test_labels_choose_a_checkpoint(scene, session):
    first = session.writer.state.point
    session.begin(session.writer.state)
    session.commit({"work/a": b"later\n"})
    scene.start(LATEST | {"agentstated.restore.at": first.id})
    assert scene.path(f"{LAYOUT.work}/a").read_text() == "stored\n"


def test_labels_choose_the_moment_before_a_call(scene, store):
    call = {"type": "tool_use", "id": "toolu_1", "name": "Bash", "input": {"command": "true"}}
    prompt, reply = (
        json.dumps({"type": role, "uuid": role, "message": {"role": role, "content": content}}) + "\n"
        for role, content in (("user", "Go."), ("assistant", [call]))
    )
    store.commit({store.transcript: prompt.encode()})
    store.commit({store.transcript: (prompt + reply).encode()})
    store.writer.commit(Changes(), close=True)
    scene.start(LATEST | {"agentstated.restore.before": "toolu_1"})
    assert scene.path(TRANSCRIPT).read_text() == prompt


def test_what_a_late_start_added_to_a_session_is_passed_by(scene, session):
    sink, codec = StoreSink(open_store(session.settings)), Codec.from_settings(session.settings.encryption)
    session.writer = Writer(sink, codec, ID, session.writer.state, Provenance("host", "w"), lane=names.LATE)
    session.commit({"work/a": b"reset\n"}, Summary(spoken=time.time()))
    session.writer.commit(Changes(), close=True)
    scene.start(LATEST)
    assert scene.path(f"{LAYOUT.work}/a").read_text() == "stored\n"


def write_session(store, id, workspace, memory, layout=LAYOUT, lane=""):
    sink, codec = StoreSink(open_store(store.settings)), Codec.from_settings(store.settings.encryption)
    provenance = Provenance("host", workspace, workdir=LAYOUT.work)
    store.writer, store.layout = Writer(sink, codec, id, State(), provenance, lane=lane), layout
    files = {path: (text.encode(), {"kind": "memory"}) for path, text in memory.items()}
    store.commit({f"project/{id}.jsonl": b"{}\n", **files}, Summary(spoken=time.time()))
    store.writer.commit(Changes(), close=True)


@pytest.mark.parametrize("more", [{}, {"agentstated.workspace": "named"}])
def test_a_devcontainer_gets_every_session_and_the_newest_memory_of_each_folder(scene, store, more):
    name = workspace_of("box", DEVCONTAINER | more, {}, "h").name
    elsewhere = structs.replace(LAYOUT, memory="/m")
    write_session(store, "other", name, {"memory/own.md": "own", "config/old.md": "old"}, elsewhere)
    write_session(store, "older", name, {"config/CLAUDE.md": "v1", "config/bad.md": "", "memory/bad.md": ""})
    write_session(store, "newer", name, {"config/CLAUDE.md": "v2"})
    scene.start(DEVCONTAINER | more)
    assert [each["id"] for each in scene.marker["sessions"]] == ["newer", "older", "other"]
    assert {path.name: path.read_text() for path in scene.root.rglob("*.md")} == {
        "CLAUDE.md": "v2",
        "own.md": "own",
    }


def test_a_devcontainer_that_began_blank_adds_its_memory_and_replaces_none(scene, store):
    name = workspace_of("box", DEVCONTAINER, {}, "h").name
    write_session(store, "stale", name, {"config/deleted.md": ""}, lane=names.LATE)
    write_session(store, "whole", name, {"config/CLAUDE.md": "years of it"})
    write_session(
        store, "blank", name, {"config/CLAUDE.md": "reset", "memory/new.md": "new"}, lane=names.LATE
    )
    scene.start(DEVCONTAINER)
    found = {path.name: path.read_text() for path in scene.root.rglob("*.md")}
    assert found == {"CLAUDE.md": "years of it", "new.md": "new"}


@pytest.mark.parametrize(
    ("asked", "expected"), [({}, ["old", "new"]), ({"agentstated.restore": "latest"}, ["old"])]
)
def test_sessions_under_a_workspaces_former_name_are_found(scene, store, asked, expected):
    write_session(store, "new", derived("devcontainer", "h", "/src/app", "").name, {})
    write_session(store, "old", derived("devcontainer", "h", "/src//app/", "").name, {})
    scene.start({"devcontainer.local_folder": "/src//app/"} | asked)
    assert [each["id"] for each in scene.marker["sessions"]] == expected
