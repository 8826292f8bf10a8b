"""`redact` leaves the text nowhere, keeps all else, and is safe to kill."""

import json
import zlib
from itertools import count

import pyrage
import pytest

from agentstated import config
from agentstated.agents.claude.thinking import signed_spans
from agentstated.archive.archive import Archive
from agentstated.archive.records import Changes, Entry, Provenance
from agentstated.archive.sink import StoreSink
from agentstated.archive.state import State
from agentstated.archive.writer import Writer
from agentstated.redact import detection
from agentstated.redact.keyring import Keyring
from agentstated.redact.unsealer import Unsealer
from agentstated.stores.folder import FolderStore
from tests.rig.agents import Stored, unpacked

WORD, TOKEN = "correct-horse-91c0", "q7Hw2LmZx9Rt4VbN8sKd3PfY"
STARS = "*" * len(WORD)


@pytest.fixture
def redact(command, agent, tmp_path):
    def run(*args, text=WORD):
        (tmp_path / "text").write_text(text + "\n")
        return command("redact", agent.id, "--text-from", tmp_path / "text", *(args or ["--yes"]))

    return run


@pytest.fixture
def history(cli, agent):
    """For each branch and checkpoint, its time and its files, unsealed."""

    def read():
        settings = config.load(env=cli.environment())
        session, found = Archive.from_settings(settings).session(agent.id), []
        for point in (point for branch in session.branches for point in session.history(branch.head)):
            state = session.state(point)
            unsealer = Unsealer(Keyring.from_settings(settings), state, everything=True)
            files = {
                unsealer.path(path): b"".join(
                    unsealer.content(entry, session.file(state, entry).chunks())
                ).decode()
                for path, entry in state.files.items()
                if not state.thinned(entry)
            }
            found.append((point.sequence, state.header.time, files))
        return found

    return read


def without(history, text=WORD):
    return [
        (sequence, time, {path: data.replace(text, "*" * len(text)) for path, data in files.items()})
        for sequence, time, files in history
    ]


def keys(cli):
    return sorted(path for path in cli.store.rglob("*") if path.is_file())


def test_the_text_goes_and_the_history_stays(agent, sync, cli, command, redact, history, capsys):
    agent.path(agent.transcript).unlink()
    agent.say(f"I typed {WORD} by mistake").write("notes.txt", f"{WORD}\n")
    sync(agent, "--tag", f"note={WORD}")
    for number in range(5):
        agent.say(f"turn {number}").write("big", "x" * (5 << 20) + WORD if number == 3 else "small")
        old = sync(agent)
    before = history()
    command("grep", "mistake")
    capsys.readouterr()
    untouched = keys(cli)
    assert redact("--dry-run") == 0 and keys(cli) == untouched
    printed = "".join(capsys.readouterr())
    assert "work/notes.txt" in printed and "line 1" in printed and WORD not in printed

    assert redact() == 0
    assert history() == without(before)
    assert WORD.encode() not in unpacked(cli.store, cli.state_dir)
    assert old.state.digest.encode() not in unpacked(cli.store)
    capsys.readouterr()
    assert command("verify", agent.id, "--json") == 0
    [replaced] = json.loads(capsys.readouterr().out)[0]["redactions"]
    assert (replaced["checkpoint"], replaced["digest"]) == (old.state.point.id, old.state.digest)
    assert command("verify", agent.id, "--head", old.state.digest) == 7
    assert "a redaction replaced" in capsys.readouterr().out
    assert command("cat", "latest", "notes.txt") == 0 and capsys.readouterr().out == f"{STARS}\n"
    untouched = keys(cli)
    assert redact() == 0 and keys(cli) == untouched


def test_names_are_redacted_and_stay_apart(agent, sync, cli, redact):
    agent.write(f"{WORD}/a", "1")
    agent.write(f"{STARS}/a", "2")
    agent.path("link").symlink_to(WORD)
    sync(agent)
    assert redact() == 0
    contents = Stored(cli, agent.id).contents()
    assert sorted(data for path, data in contents.items() if path.endswith("/a")) == [b"1", b"2"]
    assert WORD.encode() not in unpacked(cli.store)


def test_a_seal_loses_the_text_and_keeps_its_other_secrets(agent, sync, cli, redact, history, monkeypatch):
    monkeypatch.setenv("ONE_TOKEN", WORD)
    monkeypatch.setenv("TWO_TOKEN", TOKEN)
    agent.write("a", f"{WORD} {TOKEN}\n")
    sync(agent)
    before = history()
    assert before[-1][2]["work/a"] == f"{WORD} {TOKEN}\n"
    with monkeypatch.context() as patch:
        patch.setenv("AGENTSTATED_SECRETS_KEY_FILE", str(cli.folder / "other.key"))
        assert redact() == 3
    assert redact() == 0 and history() == without(before)
    keyring, entry = (
        Keyring.from_settings(config.load(env=cli.environment())),
        Stored(cli, agent.id).state.files["work/a"],
    )
    assert [keyring.open(seal.box) for seal in entry.seals] == [f"{STARS}{TOKEN}".encode()]


def test_a_signed_block_that_holds_the_text_becomes_plain_text(agent, sync, cli, redact):
    blocks = [
        {"type": "thinking", "thinking": text, "signature": "c2ln"} for text in (f"it is {WORD}", "fine")
    ]
    agent.record(type="assistant", message={"role": "assistant", "content": blocks})
    sync(agent)
    assert redact() == 0
    line = Stored(cli, agent.id)[agent.transcript].splitlines()[-1]
    assert json.loads(line)["message"]["content"] == [{"type": "text", "text": "[redacted]"}, blocks[1]]
    assert len(signed_spans(line)) == 1


def test_what_todays_rules_detect_goes_from_working_files_too(agent, sync, command, history, monkeypatch):
    agent.say(f"password: {TOKEN}").write("a", f"use {TOKEN}\n")
    with monkeypatch.context() as patch:
        patch.setattr(detection, "find", lambda data: iter(()))
        sync(agent)
    before = history()
    assert command("redact", "--all", "--detected", "--yes") == 0
    assert history() == without(before, TOKEN) != before


def test_a_thinned_and_encrypted_session_is_redacted(agent, sync, cli, command, redact, history):
    identity = pyrage.x25519.Identity.generate()
    (cli.folder / "key").write_text(f"{identity}\n")
    cli.env["AGENTSTATED_ENCRYPTION_IDENTITY_FILE"] = str(cli.folder / "key")
    for number in range(3):
        agent.say(WORD).write("a", f"version {number}")
        sync(agent)
    cli.env["AGENTSTATED_RETENTION_FILES_MAX_AGE"] = "0s"
    assert command("prune") == 0
    before = history()
    assert "work/a" not in before[0][2]
    assert redact() == 0 and history() == without(before)
    assert command("verify") == 0 and b"version" not in unpacked(cli.store)


class KilledError(BaseException):
    pass


def test_it_can_be_killed_at_any_write(tmp_path, agent, sync, cli, command, redact, history, monkeypatch):
    for number in range(2):
        agent.say(f"{number} {WORD}")
        sync(agent)
    before, original = history(), {path: path.read_bytes() for path in keys(cli)}
    for allowed in count():
        for path in set(keys(cli)) - original.keys():
            path.unlink()
        for path, data in original.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data)
        writes = count()

        def dying(method, allowed=allowed, writes=writes):
            def call(*args):
                if next(writes) >= allowed:
                    raise KilledError
                return method(*args)

            return call

        with monkeypatch.context() as patch:
            patch.setattr(FolderStore, "put", dying(FolderStore.put))
            patch.setattr(FolderStore, "delete", dying(FolderStore.delete))
            try:
                redact()
                break
            except KilledError:
                pass
        now = history()
        assert now and all(item in before or item in without(before) for item in now) and len(now) in (2, 4)
        assert command("prune") == 0 and command("verify") == 0
        assert redact() == 0 and history() == without(before)
        assert WORD.encode() not in unpacked(cli.store)
    assert allowed > 8


def test_bad_input_is_refused_without_echoing_it(agent, sync, command, redact, capsys):
    sync(agent)
    assert redact(text="abc") == redact(text="") == redact("--json") == 2
    assert command("redact", agent.id, "--text-from", WORD, "--yes") == 2
    assert command("redact", "--detected", "--yes") == 2
    assert WORD not in "".join(capsys.readouterr())


def test_a_container_that_runs_on_is_still_captured(daemon, containers, cli, redact, agent, stored):
    daemon()
    box = containers.run()

    def say(text):
        line = json.dumps(
            {"type": "user", "cwd": agent.cwd, "sessionId": agent.id, "message": {"content": text}}
        )
        box.exec("sh", "-c", f"mkdir -p {agent.project}; echo '{line}' >> {agent.transcript}")

    say(WORD)
    cli.ok("sync", box.name)
    assert redact() == 0
    say("LATER")
    stored(agent, lambda found: b"LATER" in found[agent.transcript])


def test_branches_stay_in_their_order_and_other_writers_are_left_alone(
    agent, sync, cli, command, redact, history
):
    agent.say(WORD)
    fork = sync(agent)
    agent.say("main line")
    sync(agent)
    archive = Archive.from_settings(config.load(env=cli.environment()))
    for state, workspace, text in (
        (fork.state, fork.state.header.provenance.workspace, WORD),
        (State(), "else", "clean"),
    ):
        writer = Writer(
            StoreSink(archive.store), archive.codec, agent.id, state, Provenance("other", workspace)
        )
        entry = Entry("artifact", 0o600, 0, size=len(text), pieces=(writer.packer.add(text.encode()),))
        clean = writer.id
        writer.commit(Changes(files={"work/side": entry}), close=True)
    before = history()
    assert redact() == 0 and history() == without(before) and command("verify") == 0
    branches = fork.session.fresh().branches
    assert len(branches) == 3 and [branch.name for branch in branches if branch.foreign] == [clean]


def test_a_git_object_that_holds_the_text_is_destroyed(agent, sync, cli, redact):
    path = f"{agent.scratchpad}/objects/ab/{'0' * 38}"
    agent.write(path, zlib.compress(f"blob 200\0{WORD * 9}".encode()))
    sync(agent)
    assert redact() == 0
    assert not Stored(cli, agent.id)[path].strip(b"*")
