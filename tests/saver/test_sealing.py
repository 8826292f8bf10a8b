"""Masking hides and never destroys: files go through the saver, and come back through the unsealer."""

import base64
import json
import os
import random
import sqlite3
import subprocess
import zlib
from contextlib import closing
from pathlib import Path

import msgspec
import pytest

from agentstated import config
from agentstated.agents.claude.agent import ClaudeCode
from agentstated.archive.archive import Archive
from agentstated.archive.layout import Layout
from agentstated.archive.records import Changes, Provenance, Skip, extension
from agentstated.archive.sink import StoreSink
from agentstated.archive.state import State
from agentstated.archive.writer import Writer
from agentstated.errors import UsageError
from agentstated.fs.local import LocalFilesystem
from agentstated.redact import known_secrets
from agentstated.redact.key_check import check_seals
from agentstated.redact.keyring import Keyring
from agentstated.redact.known_secrets import KnownSecrets
from agentstated.redact.unsealer import Unsealer
from agentstated.saver import hidden
from agentstated.saver.file_saver import FileSaver, Source, same_version
from agentstated.saver.sealer import Sealer
from tests.rig.agents import unpacked
from tests.rig.mutations import damaged

SECRET, OTHER = "q7Hw2LmZx9Rt4VbN8sKd3PfY", "Zb5Tn1XcV8mQw4RjK7pLd2Gs"
MASK = "*" * len(SECRET)
LAYOUT = Layout("/project", work="/work")


class Turn:
    """One container, on a host that `key` names, that goes on from the session's newest state."""

    def __init__(self, folder, key="a", workspace="ours", env=None, **settings):
        overrides = {
            "store": str(folder / "store"),
            "secrets.key_file": str(folder / f"{key}.key"),
            **settings,
        }
        self.settings = settings = config.load(overrides=overrides)
        self.root = Path(folder, os.urandom(4).hex())
        (self.root / "work").mkdir(parents=True)
        self.fs, self.keyring = LocalFilesystem.of_folder(str(self.root)), Keyring.from_settings(settings)
        self.archive = Archive.from_settings(settings)
        session = self.archive.session("s")
        self.state = session.state(session.branch().head) if session.exists else State()
        self.workspace, self.env = workspace, env or {}
        self.secrets = KnownSecrets()
        self.secrets.learn_environment(self.env)
        self.sealer = Sealer(self.keyring, self.secrets, workspace)
        sink, source = StoreSink(self.archive.store), Provenance(key, workspace)
        self.writer = Writer(sink, self.archive.codec, "s", self.state, source, succeeds=True)

    def path(self, name):
        return self.root / "work" / name

    def stored(self, name):
        entry = self.state.files[f"work/{name}"]
        return b"".join(self.archive.session("s").file(self.state, entry).chunks())

    def restore(self, **options):
        """Returns the names that stay masked."""
        unsealer = Unsealer(self.keyring, self.state, workspace=self.workspace, env=self.env, **options)
        for stored, entry in self.state.files.items():
            path = self.root / unsealer.path(stored)
            path.parent.mkdir(parents=True, exist_ok=True)
            if entry.type == "link":
                path.symlink_to(unsealer.target(entry))
            else:
                data = self.stored(stored.removeprefix("work/"))
                path.write_bytes(b"".join(unsealer.content(entry, (data[:9], data[9:]))))
        self.sealer.recall(self.fs, LAYOUT, self.state)
        return {name for entry in self.state.files.values() for name in unsealer.remaining(entry)}

    def save(self, files=None, kind="artifact", grown=False, **options):
        """Write `files`, and store all that differs. Returns the changes."""
        for name, data in (files or {}).items():
            self.path(name).parent.mkdir(parents=True, exist_ok=True)
            self.path(name).write_bytes(data if isinstance(data, bytes) else data.encode())
        self.fs.forget()
        saver, changes, seen = (
            FileSaver(self.writer.packer, self.sealer, ClaudeCode(), "c"),
            Changes(LAYOUT),
            set(),
        )
        for found in sorted(self.root.rglob("*")):
            path = f"/{found.relative_to(self.root)}"
            if found.is_dir():
                continue
            seen.add(stored := self.sealer.stored_name(LAYOUT.stored(path)))
            before = self.state.files.get(stored)
            saving = saver.save(
                self.fs, Source(path, stored, kind, self.fs.stat(path), **options), before, grown=grown
            )
            with pytest.raises(StopIteration) as end:
                while True:
                    next(saving)
            if isinstance(saved := end.value.value, Skip):
                changes.skipped[stored] = saved
            elif not (before and same_version(before, saved.entry)):
                added = before and extension(before, saved.entry)
                (changes.appended if added else changes.files)[stored] = added or saved.entry
        changes.removed = sorted(self.state.files.keys() - seen)
        self.writer.commit(changes)
        return changes


@pytest.fixture
def turn(tmp_path):
    return lambda *args, **options: Turn(tmp_path, *args, **options)


@pytest.fixture
def first(turn):
    return turn(env={"API_TOKEN": SECRET, "OTHER_TOKEN": OTHER})


def restored(turn, name, **options):
    later = turn(**options)
    later.restore()
    return later.path(name).read_bytes().decode(errors="surrogateescape")


def is_empty(changes):
    return not (changes.files or changes.appended or changes.removed)


def test_files_links_and_names_come_back_exactly_and_the_store_tells_nothing(first, turn, tmp_path):
    basic = base64.b64encode(f"user:{SECRET}!".encode()).decode()
    files = {"a": f"x {SECRET} {basic}\n", f"{SECRET}/n": "1", f"{OTHER}/n": "2"}
    files["big"] = "\0" * ((8 << 20) - 9) + SECRET + "\0" * 99
    first.path("link").symlink_to(f"/x/{SECRET}")
    first.save(files)
    everything = unpacked(tmp_path / "store")
    assert not any(part.encode() in everything for part in (SECRET[:9], SECRET[9:], OTHER, basic[8:20]))
    later = turn()
    assert later.restore() == set()
    assert {name: later.path(name).read_text() for name in files} == files
    assert os.readlink(later.path("link")) == f"/x/{SECRET}"
    # It has none of the variables.
    assert is_empty(later.save())
    later.save({"copy": f"{SECRET}\n"})
    assert later.stored("copy") == f"{MASK}\n".encode()


def test_a_secret_that_changes_under_its_mask_is_a_change(first, turn):
    first.secrets.learn_environment({"API_TOKEN": SECRET[::-1]})
    first.save({"a": f"<{SECRET}>"})
    assert is_empty(first.save())
    assert first.save({"a": f"<{SECRET[::-1]}>"}).files
    assert restored(turn, "a") == f"<{SECRET[::-1]}>"


def test_an_append_carries_only_its_own_seal_even_where_it_completes_a_secret(first, turn):
    text = "".join(json.dumps({"text": f"{n} {SECRET} " + "x" * 40_000}) + "\n" for n in range(6))
    cut = text.rindex(SECRET) + 14
    first.save({"t.jsonl": text[:100_000]}, "transcript")
    for end in (200_000, cut, len(text)):
        [added] = first.save({"t.jsonl": text[:end]}, "transcript", grown=True).appended.values()
        assert len(added.seals) == 1 and len(msgspec.json.encode(added)) < 1000
    assert is_empty(first.save(kind="transcript"))
    assert restored(turn, "t.jsonl") == text


def test_a_host_without_the_key_fills_from_its_variable_and_keeps_the_seal(first, turn, tmp_path):
    first.secrets.learn_tokens({"PLAIN": "simple"})
    first.save({"a": f"{SECRET} simple {OTHER}\n"})
    keyless = turn("b", env={"API_TOKEN": SECRET, "PLAIN": "simple", "OTHER_TOKEN": "of-another-length-1"})
    assert keyless.restore() == {"OTHER_TOKEN"}
    assert keyless.path("a").read_text() == f"{SECRET} simple {MASK}\n"
    keyless.save({"a": "new\n" + keyless.path("a").read_text()})
    assert b"simple" not in unpacked(tmp_path / "store")
    assert is_empty(keyless.save())
    assert restored(turn, "a") == f"new\n{SECRET} simple {OTHER}\n"


COMPOSE = "db:\n  password: {0}\ncache:\n  password: {1}\n"
EDITS = {
    "append": lambda text: text + "more: 1\n",
    "insert": lambda text: "# a comment\n" + text,
    "rename a key": lambda text: text.replace("password", "pass_word"),
    "delete one": lambda text: "\n".join(text.split("\n")[:2]) + "\n",
    "emphasise": lambda text: text.replace("\ncache", "**\ncache"),
    "add stars": lambda text: text + f"# {MASK}\n",
}


@pytest.mark.parametrize("name", ["a", "renamed"])
@pytest.mark.parametrize("edit", EDITS)
def test_seals_follow_their_masks_through_a_turn_without_the_key(first, turn, edit, name):
    first.save({"a": COMPOSE.format(SECRET, OTHER)})
    keyless = turn("b")
    keyless.restore()
    text = keyless.path("a").read_text()
    keyless.path("a").unlink()
    keyless.save({name: EDITS[edit](text), "README": f"Set it so:\n  key: {MASK}\n"})
    followed = (edit, name) != ("rename a key", "renamed")
    assert restored(turn, name) == EDITS[edit](
        COMPOSE.format(*((SECRET, OTHER) if followed else (MASK, MASK)))
    )
    assert SECRET not in restored(turn, "README")


def test_stars_that_the_agent_wrote_over_a_secret_stay_stars(first, turn):
    first.save({"a": f"<{SECRET}>"})
    later = turn()
    later.restore()
    later.save({"a": f"<{MASK}>"})
    assert restored(turn, "a") == f"<{MASK}>"


def test_a_turn_in_another_workspace_does_not_make_the_secrets_its_own(first, turn):
    first.save({"a": f"<{SECRET}>"})
    other = turn(workspace="theirs")
    assert other.restore() == {"API_TOKEN"}
    other.save({"a": f"<{MASK}> more"})
    assert restored(turn, "a", workspace="theirs") == f"<{MASK}> more"
    allowed = turn(workspace="theirs")
    assert allowed.restore(everything=True) == set()
    allowed.save()
    assert restored(turn, "a", workspace="theirs") == f"<{SECRET}> more"


def test_what_another_process_unsealed_is_read_again_from_the_file(first, turn):
    first.save({"a": f"{OTHER} {SECRET}\n"})
    keyless = turn("b")
    keyless.path("a").write_text(f"{OTHER} {SECRET}\n")
    keyless.sealer.recall(keyless.fs, LAYOUT, keyless.state)
    keyless.save({"copy": f"{SECRET} {OTHER}\n"})
    assert keyless.stored("copy") == f"{MASK} {MASK}\n".encode()


def test_login_tokens_are_never_sealed_and_nothing_is_with_sealing_off(turn, tmp_path):
    off = turn(env={"API_TOKEN": SECRET}, **{"secrets.seal": False})
    off.save({"a": f"<{SECRET}>"})
    assert is_empty(off.save()) and not (tmp_path / "a.key").exists()
    on = turn()
    assert on.restore() == {"API_TOKEN"}
    on.secrets.learn_login({"accessToken": OTHER})
    on.save({"b": f"<{OTHER}>"})
    assert not any(seal.box for entry in on.state.files.values() for seal in entry.seals)
    assert turn().restore() == {"API_TOKEN", "login:accessToken"}


def test_the_check_of_a_secret_differs_by_key_and_by_workspace(turn):
    checks = {turn(key).keyring.check(workspace, b"1234") for key in "ab" for workspace in "xy"}
    assert len(checks) == 4 and turn("a").keyring.check("x", b"1234") in checks


def test_doctor_says_how_to_share_a_key_that_this_host_lacks(first, turn, tmp_path):
    first.save({"a": SECRET})
    assert check_seals(turn("a").settings)[0] == "ok"
    result, advice = check_seals(turn("b").settings)
    assert result == "warning" and str(tmp_path / "b.key") in advice
    (tmp_path / "b.key").write_text((tmp_path / "a.key").read_text())
    assert restored(turn, "a", key="b") == SECRET


def test_a_key_file_that_cannot_be_made_costs_only_the_masked_bytes(turn, tmp_path):
    (tmp_path / "file").touch()
    stuck = turn("file/key", env={"API_TOKEN": SECRET})
    stuck.save({"a": f"<{SECRET}>"})
    assert stuck.stored("a") == f"<{MASK}>".encode() and "secrets.key_file" in stuck.keyring.problem
    with pytest.raises(UsageError, match="lies in store"):
        turn("store/key")


def test_secrets_past_the_limit_are_still_masked(first, turn, monkeypatch):
    monkeypatch.setattr(hidden, "MOST_MASKS", 2)
    first.save({"a": f"{SECRET} " * 3})
    assert first.stored("a") == f"{MASK} ".encode() * 3
    assert turn().restore() == {hidden.TOO_MANY}


def test_nothing_is_stored_once_a_secret_could_not_be_learned(first, monkeypatch):
    monkeypatch.setattr(known_secrets, "MOST_SECRETS", 2)
    first.secrets.learn({b"one-too-many-77": "THIRD"})
    changes = first.save({"a": "one-too-many-77"})
    assert changes.skipped["work/a"].lost and not changes.files


def test_a_tracked_private_key_is_sealed_and_what_was_pushed_is_no_secret(first, turn):
    key = f"-----BEGIN PRIVATE KEY-----\n{SECRET[::-1] * 3}\n-----END PRIVATE KEY-----\n"
    assert first.save({"k.pem": key}).skipped
    first.save({"a": f"{SECRET} {OTHER}\n"}, tracked=True, pushed=lambda: f"old {OTHER}".encode())
    assert SECRET[::-1].encode() not in first.stored("k.pem") and restored(turn, "k.pem") == key
    assert first.stored("a") == f"{MASK} {OTHER}\n".encode()


def test_a_masked_database_has_all_its_rows_even_where_a_secret_spans_two_pages(first, turn, tmp_path):
    rows = [("x" * (700 + 3 * n) + SECRET + "y" * 1500,) for n in range(340)]
    with closing(sqlite3.connect(first.path("app.db"), isolation_level=None)) as database:
        database.executescript("pragma page_size=1024; pragma synchronous=off; create table t(x)")
        database.executemany("insert into t values(?)", rows)
    first.save()
    (tmp_path / "masked.db").write_bytes(first.stored("app.db"))
    later = turn()
    later.restore()
    for path, text in ((tmp_path / "masked.db", MASK), (later.path("app.db"), SECRET)):
        with closing(sqlite3.connect(path)) as database:
            assert database.execute("select x from t").fetchall() == [
                (x.replace(SECRET, text),) for (x,) in rows
            ]


@pytest.mark.parametrize("packed", [False, True])
def test_a_git_object_that_holds_a_secret_is_sealed(first, turn, require, packed):
    def git(where, *args):
        command = [require("git"), "-c", "user.name=a", "-c", "user.email=a@b", *args]
        return subprocess.run(command, cwd=where.path(""), capture_output=True, text=True, check=False).stdout

    git(first, "init", "--template=")
    for number in range(2):
        first.path("a").write_text("filler\n" * 50 * (number + 1) + f"{SECRET}\n")
        first.path("clean").write_text(f"clean {number}\n")
        git(first, "add", ".")
        git(first, "commit", "-m", "one")
    if packed:
        git(first, "repack", "-ad")
    first.save()
    for stored in first.state.files:
        data = first.stored(stored.removeprefix("work/"))
        for start in (at for at, byte in enumerate(data) if byte == 0x78):
            try:
                assert SECRET.encode() not in zlib.decompressobj().decompress(data[start:])
            except zlib.error:
                continue
    keyless, later = turn("b"), turn()
    assert "git object" in keyless.restore() and later.restore() == set()
    assert git(keyless, "show", "HEAD~:clean") == "clean 0\n"
    assert git(later, "show", "HEAD~:a").endswith(f"{SECRET}\n")


def test_random_edits_on_either_host_never_put_a_secret_in_the_wrong_place(turn):
    rng = random.Random(1)
    values = {f"T{n}_TOKEN": "".join(rng.choices("abcdefXYZ0123456789", k=20)) for n in range(6)}
    lines = [f"{name.lower()}: {value}\n" for name, value in values.items()]
    turn(env=values).save({"a": "".join(lines)})
    for step in range(20):
        now = turn(rng.choice("ab"))
        now.restore()
        here = now.path("a").read_text().splitlines(keepends=True)
        source, target = rng.randrange(len(lines)), rng.randrange(len(lines))
        for both in (lines, here):
            both.insert(target, both.pop(source) if step % 2 else f"note {step}\n")
        now.save({"a": "".join(here)})
    assert restored(turn, "a") == "".join(lines)


@pytest.mark.parametrize("rounds", [300, pytest.param(30_000, marks=pytest.mark.soak)])
def test_a_damaged_seal_gives_the_true_bytes_or_leaves_the_mask_and_says_so(tmp_path, rounds):
    turn, rng = Turn(tmp_path, env={"API_TOKEN": SECRET}), random.Random(1)
    true = f"a={SECRET}\nb={SECRET}\n".encode()
    turn.save({"a": true})
    entry, masked, outcomes = turn.state.files["work/a"], turn.stored("a"), set()
    (seal,) = entry.seals
    for _ in range(rounds):
        box = damaged(rng, seal.box)
        odd = msgspec.structs.replace(entry, seals=(msgspec.structs.replace(seal, box=box),))
        unsealer = Unsealer(turn.keyring, turn.state, workspace=turn.workspace)
        outcome = unsealer.patch(odd, masked, 0), unsealer.remaining(odd)
        assert outcome in ((true, ()), (masked, ("API_TOKEN",)))
        outcomes.add(outcome[0])
    assert masked in outcomes
