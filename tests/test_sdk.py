"""The SDK's store, on its own and beside captures."""

import asyncio
import json
import subprocess
import sys
import uuid

import pytest
from claude_agent_sdk import list_sessions_from_store
from claude_agent_sdk.testing import run_session_store_conformance
from pyrage import x25519

from agentstated import config
from agentstated.archive.archive import Archive
from agentstated.errors import DecryptionError, RefusedError, StoreError, UsageError
from agentstated.sdk import SessionStore, executor, session

ID = "3f2a0000-0000-4000-8000-000000000001"
KEY = {"project_key": "-work", "session_id": ID}
SUB = KEY | {"subpath": "subagents/agent-a1"}
run = asyncio.run


@pytest.fixture(autouse=True)
def _no_session_outlives_its_store():
    yield
    for thread in executor._threads:
        thread.sessions.clear()


def said(n, text=None):
    message = {"role": "user", "content": text or f"line {n}"}
    parent = f"u{n - 1}" if n else None
    return {"type": "user", "uuid": f"u{n}", "parentUuid": parent, "cwd": "/work", "message": message}


def talk(*span):
    return [said(n) for n in range(*span)]


def stored(url, session=ID):
    return Archive.from_settings(config.load(overrides={"store": str(url)})).session(session)


class Home:
    """A folder that stands for a container."""

    def __init__(self, cli, root):
        self.cli, self.root = cli, root
        self.transcript = root / f"home/agent/.claude/projects/-work/{ID}.jsonl"
        self.transcript.parent.mkdir(parents=True)
        (root / "work").mkdir()

    def capture(self, entries, notes, torn=""):
        with self.transcript.open("a") as file:
            file.write("".join(json.dumps(entry) + "\n" for entry in entries) + torn)
        (self.root / "work/notes.txt").write_text(notes)
        self.cli.ok("sync", "--root", self.root, "--workspace", "w")

    def restored(self):
        target = self.root.with_name("restored")
        self.cli.ok("restore", ID, "--to", target)
        (transcript,) = target.rglob(f"{ID}.jsonl")
        notes = target / "work/notes.txt"
        uuids = [json.loads(line)["uuid"] for line in transcript.read_text().splitlines() if line[-1] == "}"]
        return uuids, notes.read_text() if notes.exists() else None


@pytest.fixture
def home(cli, tmp_path):
    return Home(cli, tmp_path / "root")


def test_conformance_on_a_folder(tmp_path):
    run(run_session_store_conformance(lambda: SessionStore(tmp_path / uuid.uuid4().hex)))


def test_conformance_on_s3(s3):
    run(run_session_store_conformance(lambda: SessionStore(f"{s3.url}/{uuid.uuid4().hex}", "w")))


def test_concurrent_appends_keep_their_order_and_get_snapshots(tmp_path):
    async def scenario():
        async with SessionStore(tmp_path) as store:
            await asyncio.gather(*(store.append(KEY, [entry]) for entry in talk(100)))

    run(scenario())
    assert run(SessionStore(tmp_path).load(KEY)) == talk(100)
    session = stored(tmp_path)
    (branch,) = session.branches
    assert branch.head.closed and session.state(branch.head).depth == 1


def test_odd_and_large_entries_round_trip(tmp_path):
    entries = [
        said(0, "half \ud83d pair \u2028 é\r\n"),
        said(1, "x" * (5 << 20)),
        {"type": "t"},
        {"type": "t"},
    ]
    metadata = {"type": "agent_metadata", "agentType": "general"}
    store = SessionStore(tmp_path)
    run(store.append(KEY, entries))
    run(store.append(SUB, [said(0), metadata]))
    assert (run(store.load(KEY)), run(store.load(SUB))) == (entries, [said(0), metadata])
    session = stored(tmp_path)
    assert f"project/{ID}/subagents/agent-a1.meta.json" in session.state(session.branch().head).files


def test_an_append_is_one_put_and_a_listing_reads_heads_only(wire, monkeypatch):
    monkeypatch.setattr(session, "RECHECK_AFTER", 3600)
    store = SessionStore(wire.url)
    for entry in talk(10):
        wire.clear()
        run(store.append(KEY, [entry]))
    assert [request.method for request in wire.requests] == ["PUT"]
    wire.clear()
    (summary,) = run(SessionStore(wire.url).list_session_summaries("-work"))
    assert summary["data"]["first_prompt"] == "line 0"
    assert len(wire.requests) <= 6


@pytest.mark.parametrize("failing", [0, 1])
@pytest.mark.parametrize("lands", [False, True])
def test_a_failed_batch_is_stored_once_and_forks_nothing(tmp_path, monkeypatch, failing, lands):
    store = SessionStore(tmp_path)
    inner = store._context.archive.store
    put, batches = inner.put, [[{"type": "mode", "n": n}] for n in range(3)]

    def fail(key, data):
        if lands:
            put(key, data)
        raise StoreError("no answer")

    for n, batch in enumerate(batches):
        if n == failing:
            with monkeypatch.context() as patch, pytest.raises(StoreError):
                patch.setattr(inner, "put", fail)
                run(store.append(KEY, batch))
        run(store.append(KEY, batch))
    assert run(SessionStore(tmp_path).load(KEY)) == [entry for (entry,) in batches]
    assert len(stored(tmp_path).branches) == 1


def test_a_timed_out_batch_keeps_its_place_and_never_blocks_the_loop(wire):
    async def scenario():
        store = SessionStore(wire.url)
        wire.delay = 0.05
        for entry in talk(2):
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(store.append(KEY, [entry]), 0.001)
        await store.append(KEY, talk(1, 3))
        return await store.load(KEY)

    assert run(scenario()) == talk(3)
    assert len(stored(wire.url).branches) == 1


def test_two_processes_take_turns_on_one_branch(tmp_path, monkeypatch):
    monkeypatch.setattr(session, "RECHECK_AFTER", -1)
    stores = [SessionStore(tmp_path), SessionStore(tmp_path)]
    for n in range(4):
        run(stores[n % 2].append(KEY, [said(n)]))
    for store in reversed(stores):
        run(store.close())
    assert run(stores[0].load(KEY)) == talk(4)
    assert len(stored(tmp_path).branches) == 1


SECRET, TOKEN = "q8Zr2-Lm0x7Vt4Kp9", "ghp_" + "aB3d" * 9


def stored_bytes(url):
    """Every file of every branch, as a reader of the store sees it."""
    session = stored(url)
    states = [session.state(branch.head) for branch in session.branches]
    pieces = (session.read(state, entry.pieces) for state in states for entry in state.files.values())
    return b"".join(b"".join(file) for file in pieces) + str([state.header for state in states]).encode()


def test_writes_are_masked_and_a_load_unseals_them(tmp_path, monkeypatch):
    store = SessionStore(tmp_path)
    monkeypatch.setenv("SERVICE_TOKEN", SECRET)
    sent = [said(0, f"{SECRET} {TOKEN}"), said(1), said(2, f"again {SECRET}")]
    metadata = {"type": "agent_metadata", "description": SECRET}
    run(store.append(KEY, sent[:2]))
    run(store.append(KEY, sent[1:]))
    run(store.append(SUB, [metadata]))
    assert (run(store.load(KEY)), run(store.load(SUB))) == (sent, [metadata])
    seen = stored_bytes(tmp_path).decode() + str(run(store.list_session_summaries("-work")))
    assert SECRET not in seen and TOKEN not in seen
    state = stored(tmp_path).state(stored(tmp_path).branch().head)
    assert "****" in state.header.summary.title
    assert "SERVICE_TOKEN" in state.files[state.main].masked


def test_with_no_seal_a_load_shows_masks_but_for_signed_thinking(tmp_path, monkeypatch):
    monkeypatch.setenv(config.variable("secrets.seal"), "false")
    monkeypatch.setenv("SERVICE_TOKEN", SECRET)
    block = {"type": "thinking", "thinking": SECRET, "signature": "c2ln"}
    thought = {"type": "assistant", "uuid": "t", "message": {"content": [block]}}
    run(SessionStore(tmp_path).append(KEY, [said(0, SECRET), thought]))
    assert run(SessionStore(tmp_path).load(KEY)) == [said(0, "*" * len(SECRET)), thought]


def test_what_a_load_unsealed_stays_masked_in_a_process_that_does_not_know_it(tmp_path, monkeypatch):
    first = SessionStore(tmp_path, "w")
    with monkeypatch.context() as patch:
        patch.setenv("SERVICE_TOKEN", SECRET)
        run(first.append(KEY, [said(0, SECRET)]))
    run(first.close())
    second = SessionStore(tmp_path, "w")
    run(second.append(KEY, [said(1, f"you said {SECRET}")]))
    assert run(second.load(KEY)) == [said(0, SECRET), said(1, f"you said {SECRET}")]
    assert SECRET.encode() not in stored_bytes(tmp_path)


def test_entries_that_are_merged_into_a_capture_keep_their_seals(home, cli):
    store = SessionStore(cli.store, "w")
    run(store.append(KEY, [said(0), said(1, TOKEN)]))
    home.capture(talk(1), "one", torn='{"type":"us')
    run(store.close())
    assert run(SessionStore(cli.store, "w").load(KEY)) == [said(0), said(1, TOKEN)]
    assert TOKEN.encode() not in stored_bytes(cli.store)


def test_sessions_are_listed_by_when_they_were_last_appended_to(tmp_path):
    store = SessionStore(tmp_path)
    for number, name in enumerate("abca"):
        run(store.append(KEY | {"session_id": name}, [said(number)]))
    run(store.close())
    listed = sorted(run(store.list_sessions("-work")), key=lambda found: -found["mtime"])
    assert [found["session_id"] for found in listed] == ["a", "c", "b"]


def test_a_workspace_sees_and_deletes_only_its_own(tmp_path):
    ours, theirs = SessionStore(tmp_path, "ours"), SessionStore(tmp_path, "theirs")
    run(ours.append(KEY, talk(2)))
    run(ours.append(SUB, talk(1)))
    assert run(theirs.load(KEY)) is None
    assert run(theirs.list_sessions("-work")) == run(theirs.list_subkeys(KEY)) == []
    run(theirs.append(KEY, [said(9)]))
    assert run(theirs.load(KEY)) == [said(9)]
    run(theirs.delete(KEY))
    assert (run(ours.load(KEY)), run(theirs.load(KEY))) == (talk(2), None)


@pytest.mark.parametrize(
    "change",
    [{"session_id": text} for text in ("", "..", "a/b", "a\0", "\ud800", "x" * 81, None)]
    + [{"subpath": text} for text in ("", "/etc/x", "a/../../b", "a//b", "x" * 300, 7)],
    ids=ascii,
)
def test_a_key_that_names_no_file_is_refused(tmp_path, change):
    with pytest.raises(UsageError):
        run(SessionStore(tmp_path).append(KEY | change, talk(1)))
    assert not list(tmp_path.iterdir())


def test_the_least_recently_used_sessions_are_closed(tmp_path, monkeypatch):
    monkeypatch.setattr(executor, "_threads", [executor.SessionThread()])
    store = SessionStore(tmp_path)
    for n in range(executor.OPEN_PER_THREAD + 1):
        run(store.append(KEY | {"session_id": f"s{n}"}, talk(1)))
    assert [stored(tmp_path, name).branch().head.closed for name in ("s0", "s1")] == [True, False]
    run(store.append(KEY | {"session_id": "s0"}, talk(2)))
    assert run(store.load(KEY | {"session_id": "s0"})) == talk(2)


def test_it_works_without_the_sdk_and_closes_at_exit(tmp_path):
    script = f"""
import asyncio, sys
sys.modules["claude_agent_sdk"] = None
from agentstated.sdk import SessionStore
store = SessionStore({str(tmp_path)!r})
for entry in {talk(6)}:
    asyncio.run(store.append({KEY}, [entry]))
asyncio.run(store.list_session_summaries("-work"))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert done.stderr.endswith("pip install 'agentstated[sdk]'\n")
    assert stored(tmp_path).branch().head.closed


def test_a_captured_session_goes_on_with_its_files(home, cli):
    home.capture(talk(2), "one", torn='{"type":"us')
    store = SessionStore(cli.store)
    assert run(store.load(KEY | {"project_key": "-other"})) is None
    assert [info.summary for info in run(list_sessions_from_store(store, "/work"))] == ["line 0"]
    assert run(store.load(KEY)) == talk(2)
    run(store.append(KEY, talk(1, 3)))
    assert len(stored(cli.store).branches) == 1
    assert home.restored() == (["u0", "u1", "u2"], "one")
    run(store.delete(KEY))
    assert run(store.load(KEY)) == talk(2)
    cli.ok("verify")


def test_beside_a_capture_nothing_shows_twice_and_closing_keeps_the_files(home, cli):
    store = SessionStore(cli.store)
    home.capture(talk(1), "one")
    run(store.append(KEY, talk(2)))
    home.capture(talk(1, 3), "two")
    assert run(SessionStore(cli.store).load(KEY)) == talk(3)
    run(store.append(KEY, talk(2, 4)))
    assert run(SessionStore(cli.store).load(KEY)) == talk(4)
    run(store.close())
    log = cli.ok("log", ID)
    assert [log.count(f"line {n}") for n in range(4)] == [1] * 4
    assert home.restored() == (["u0", "u1", "u2", "u3"], "two")


def test_beside_a_capture_an_open_lane_is_a_branch_and_either_can_be_restored(home, cli, tmp_path):
    store = SessionStore(cli.store, "w")
    run(store.append(KEY, talk(1)))
    home.capture(talk(2), "one")
    run(store.append(KEY, talk(1, 3)))
    lane, captured = stored(cli.store).branches
    assert captured.name in cli.ok("restore", ID, "--to", tmp_path / "lane")
    assert lane.name in cli.ok("restore", ID, "--to", tmp_path / "both", "--branch", captured.name)
    assert [path.read_text() for path in (tmp_path / "both/work").iterdir()] == ["one"]


def test_a_turn_that_follows_a_load_goes_on_from_what_it_showed(home, cli):
    store = SessionStore(cli.store)
    home.capture(talk(1), "one")
    run(store.append(KEY, talk(2)))
    home.capture(talk(1, 3), "two")
    assert run(store.load(KEY)) == talk(3)
    run(store.append(KEY, talk(3, 4)))
    assert home.restored() == (["u0", "u1", "u2", "u3"], "two")
    run(store.close())
    assert [row["live"] for row in cli.json("ls")] == [False]


def test_the_configured_encryption_applies(tmp_path, monkeypatch):
    identity = x25519.Identity.generate()
    (tmp_path / "key").write_text(str(identity))
    (tmp_path / "key").chmod(0o600)
    settings = tmp_path / "config.toml"
    settings.write_text(f'[encryption]\nrecipients = ["{identity.to_public()}"]\n')
    monkeypatch.setenv("AGENTSTATED_CONFIG", str(settings))
    store = SessionStore(tmp_path / "store")
    for entry in talk(6):
        run(store.append(KEY, [entry]))
    run(store.close())
    with pytest.raises(DecryptionError):
        run(store.load(KEY))
    settings.write_text(settings.read_text() + f'identity_file = "{tmp_path / "key"}"\n')
    assert run(SessionStore(tmp_path / "store").load(KEY)) == talk(6)


def test_a_lane_that_a_container_continued_is_not_deleted(cli, tmp_path, monkeypatch):
    store = SessionStore(cli.store, "w")
    monkeypatch.setenv("CLAUDE_CONFIG_DIR", "/home/agent/.claude")
    run(store.append(KEY, talk(1)))
    run(store.close())
    monkeypatch.delenv("CLAUDE_CONFIG_DIR")
    cli.ok("restore", ID, "--to", tmp_path)
    with next(tmp_path.rglob(f"{ID}.jsonl")).open("a") as file:
        file.write(json.dumps(said(1)) + "\n")
    cli.ok("sync", "--root", tmp_path, "--workspace", "w")
    with pytest.raises(RefusedError, match="agentstated rm"):
        run(store.delete(KEY))
    assert run(store.load(KEY)) == talk(2)
