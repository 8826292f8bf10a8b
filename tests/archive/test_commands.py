import io
import json
import tomllib

import pytest

from agentstated import config
from agentstated.archive.archive import Archive
from agentstated.archive.codec import Codec
from agentstated.cli.main import main
from agentstated.errors import Exit
from agentstated.settings import EncryptionSettings
from agentstated.spool import files as spool_files
from agentstated.state import directory
from agentstated.stores.folder import FolderStore
from tests.archive.scenes import KEY, FileWriter, ids, public, read, worked


@pytest.fixture
def archive(tmp_path, monkeypatch):
    monkeypatch.setenv("AGENTSTATED_STORE", str(tmp_path / "store"))
    monkeypatch.setenv("AGENTSTATED_STATE_DIR", str(tmp_path / "state"))
    monkeypatch.setenv("AGENTSTATED_HOST_ID", "h")
    return Archive(FolderStore(tmp_path / "store"), Codec())


@pytest.fixture
def run(capsys):
    def run(*args, code=Exit.OK):
        exit_code = main(list(map(str, args)))
        out, err = capsys.readouterr()
        assert exit_code == code, out + err
        return json.loads(out) if "--json" in args else out + err

    return run


def test_an_empty_store_is_no_error_and_is_not_created(archive, run, tmp_path):
    assert run("prune") == "nothing to prune\n"
    assert run("du", "--json") == {"size": 0, "workspaces": []}
    assert run("verify", "--json") == []
    for command in ("rm", "pin", "verify"):
        assert "no session" in run(command, "nope", code=Exit.NOT_FOUND)
    run("rm", "--workspace", "nope", "--yes", code=Exit.NOT_FOUND)
    run("rm", code=Exit.USAGE)
    assert not (tmp_path / "store").exists()


def test_du_accounts_for_every_byte_and_keeps_names_off_the_terminal(archive, run):
    worked(archive, "a", workspace="\x1b[2Jw")
    worked(archive, "b", workspace="\x1b[2Jw")
    worked(archive, "c", workspace="v")
    usage = run("du", "--json")
    assert usage["size"] == sum(item.size for item in archive.store.objects("sessions/"))
    assert [(w["workspace"], len(w["sessions"])) for w in usage["workspaces"]] == [("\x1b[2Jw", 2), ("v", 1)]
    assert "\x1b" not in run("du")
    assert [w["workspace"] for w in run("du", "--workspace", "v", "--json")["workspaces"]] == ["v"]


def test_prune_takes_its_policy_from_flags(archive, run):
    worked(archive, "a")
    worked(archive, "b")
    worked(archive, "theirs", host="other")
    assert "max_per_workspace of 1" in run("prune", "--max-per-workspace", 1, "--dry-run")
    assert "not a duration" in run("prune", "--max-age", 14, code=Exit.USAGE)
    run("pin", "b")
    assert [action["session"] for action in run("prune", "--max-age", "0s", "--json")["actions"]] == ["a"]
    run("pin", "b", "--remove")
    run("prune", "--max-size", 0, "--all-hosts")
    assert ids(archive) == []


def test_rm_refuses_live_and_pinned_sessions_and_then_removes_none(archive, run):
    FileWriter(archive, "live").say(b"x")
    worked(archive, "pinned")
    worked(archive, "plain")
    run("pin", "pin")
    assert "is live" in run("rm", "plain", "live", code=Exit.FAILED)
    assert "is pinned" in run("rm", "pinned", code=Exit.FAILED)
    assert "another workspace" in run("rm", "plain", "--workspace", "v", code=Exit.FAILED)
    assert "would remove plain" in run("rm", "pl", "--dry-run")
    assert len(ids(archive)) == 3
    run("rm", "live", "pinned", "plain", "--force")
    assert all("tombstone" in item.key or item.key.endswith(".pruned") for item in archive.store.objects(""))
    assert run("ls", "--json") == []


def test_rm_takes_local_copies(archive, run, tmp_path):
    worked(archive)
    assert len(run("ls", "--json")) == 1
    folder = directory.for_store(config.load().state_dir, "spool", archive.store.url) / "process"
    folder.mkdir(parents=True)
    (folder / spool_files.Spooled(1, "0" * 12, f"sessions/s/packs/{'0' * 16}.{'0' * 16}").name).touch()
    run("rm", "s")
    assert not spool_files.contents(folder)
    files = (path for path in (tmp_path / "state").rglob("*") if path.is_file())
    assert not any(b"a private title" in path.read_bytes() for path in files)


def spool(archive, tmp_path, write):
    """Move what `write` stores into the spool, as if the store had not taken it yet."""
    before = {item.key for item in archive.store.objects("")}
    write()
    folder = directory.for_store(str(tmp_path / "state"), "spool", archive.store.url) / "process"
    folder.mkdir(parents=True, exist_ok=True)
    keys = [item.key for item in archive.store.objects("") if item.key not in before]
    for key in keys:
        (folder / spool_files.Spooled(1, "0" * 12, key).name).write_bytes(archive.store.get(key))
    archive.store.delete(keys)
    return folder


@pytest.mark.parametrize("choice", [["new"], ["latest"], ["--workspace", "v", "--yes"]])
def test_upkeep_finds_a_session_that_is_only_in_the_spool(archive, run, tmp_path, choice):
    worked(archive, "old", workspace="w" if "v" in choice else "v")
    folder = spool(archive, tmp_path, lambda: worked(archive, "new", workspace="v"))
    in_flight = {file.key: (folder / file.name).read_bytes() for file in spool_files.contents(folder)}
    assert "spool" in run("verify", "new", code=Exit.NOT_FOUND)
    run("pin", "new")
    assert "pinned" in run("rm", *choice, code=Exit.FAILED)
    run("pin", "new", "--remove")
    assert [row["id"] for row in run("rm", *choice, "--json")] == ["new"]
    assert not spool_files.contents(folder)
    for key, data in in_flight.items():
        archive.store.put(key, data)
    assert ids(archive) == ["old"]


def test_prune_spares_a_session_that_goes_on_in_the_spool(archive, run, tmp_path):
    worked(archive, "done", retain=1e-6)
    first = worked(archive, retain=1e-6)
    spool(archive, tmp_path, lambda: FileWriter(archive, base=first).say(b"five\n", close=True))
    run("prune")
    assert ids(archive) == ["s"]


def test_rm_of_a_workspace_asks_and_spares_other_workspaces(archive, run, monkeypatch):
    worked(archive, "a")
    theirs = worked(archive, workspace="v")
    FileWriter(archive).say(b"foreign", close=True)
    run("prune", "--thin-after", "0")
    monkeypatch.setattr("sys.stdin", io.StringIO("y\n"))
    assert "--yes" in run("rm", "--workspace", "w", code=Exit.USAGE)
    keyboard = io.StringIO("n\ny\n")
    keyboard.isatty = lambda: True
    monkeypatch.setattr("sys.stdin", keyboard)
    assert "nothing was deleted" in run("rm", "--workspace", "w", code=Exit.FAILED)
    run("rm", "--workspace", "w")
    assert ids(archive) == ["s"]
    assert read(archive) == theirs.files
    assert len(list(archive.store.folders("workspaces/"))) == 1


def test_verify_reports_damage_and_rm_can_still_remove_the_session(archive, run, tmp_path):
    head = worked(archive).writer.state.digest
    assert head in run("verify")
    assert "nothing follows it" in run("verify", "s", "--head", head)
    run("verify", "s", "--head", "0" * 64, code=Exit.DAMAGED)
    run("verify", "s", "--head", "", code=Exit.USAGE)
    run("prune", "--thin-after", "0")
    assert run("verify", "--json")[0]["ok"]
    (rollup,) = (tmp_path / "store/sessions/s/marks").glob("rollup.*")
    rollup.write_bytes(b"junk")
    assert rollup.name in run("verify", code=Exit.DAMAGED)
    assert "left s alone" in run("prune", "--max-age", "0", code=Exit.PARTIAL)
    assert "unreadable" in run("rm", "s", code=Exit.FAILED)
    run("rm", "s", "--force")
    assert run("verify", "--json") == []


def test_without_the_private_key_a_host_manages_space_but_cannot_verify(archive, run, monkeypatch):
    worked(Archive(archive.store, public(KEY)))
    monkeypatch.setenv("AGENTSTATED_ENCRYPTION_RECIPIENTS", str(KEY.to_public()))
    assert "identity_file" in run("verify", code=Exit.KEY)
    assert "cannot thin 1 session" in run("prune", "--thin-after", "0")
    assert run("du", "--json")["workspaces"][0]["sessions"][0]["id"] == "s"
    run("rm", "--workspace", "w", "--yes")
    assert ids(archive) == []


def test_keygen_prints_settings_that_work_and_never_overwrites(archive, run, tmp_path):
    path = tmp_path / 'new "folder"' / "key.txt"
    printed = run("keygen", "-o", path)
    key = path.read_text()
    assert path.stat().st_mode & 0o777 == 0o600
    assert "SECRET" not in printed
    codec = Codec.from_settings(EncryptionSettings(**tomllib.loads(printed)["encryption"]))
    assert codec.recipients and codec.open(codec.encode(b"x"), 1) == b"x"
    assert "exists" in run("keygen", "-o", path, code=Exit.FAILED)
    assert path.read_text() == key


def test_on_s3_denied_deletes_harm_nothing_and_allowed_ones_prune(archive, run, wire, monkeypatch):
    monkeypatch.setenv("AGENTSTATED_STORE", wire.url)
    remote = Archive(wire.store(), Codec())
    author = worked(remote)
    worked(remote, "short", retain=0)
    wire.fail(403, code="AccessDenied", method="POST", times=None)
    assert "denies deletes" in run("prune", code=Exit.STORE)
    assert "denies deletes" in run("rm", "s", code=Exit.STORE)
    assert ids(remote) == ["s", "short"]
    wire.heal()
    assert len(run("prune", "--thin-after", "0", "--json")["actions"]) == 2
    assert ids(remote) == ["s"]
    assert read(remote) == author.files
    run("verify")
