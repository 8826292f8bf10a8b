"""No id that git derives from a guessable secret is stored in the clear."""

import re
import subprocess
import zlib
from contextlib import suppress

import pytest

from agentstated.fs.local import LocalFilesystem
from agentstated.redact.known_secrets import KnownSecrets
from agentstated.saver.secret_objects import SecretObjects
from tests.rig.agents import unpacked

SHORT, LONG = "hunter2hunter7", "q7Hw2LmZx9Rt4VbN8sKd3PfY6cJg"


@pytest.fixture
def git(require):
    def run(folder, *args):
        command = [require("git"), "-c", "user.name=a", "-c", "user.email=a@b", *args]
        return subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True).stdout

    return run


def commit(agent, git, files, *more):
    for name, text in files.items():
        agent.write(name, text)
    git(agent.path("."), "add", ".")
    agent.say(git(agent.path("."), "commit", "-m", "work", *more))


def all_ids(git, folder):
    return set(git(folder, "cat-file", "--batch-all-objects", "--batch-check=%(objectname)").split())


def files_in(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("form", ["loose", "packed", "sha256"])
def test_ids_are_sealed_in_every_form_and_come_back(
    agent, sync, cli, command, git, monkeypatch, tmp_path, form
):
    monkeypatch.setenv("DB_PASSWORD", SHORT)
    work = agent.write("clean", "clean\n").parent
    git(work, "init", "--template=", *(["--object-format=sha256"] if form == "sha256" else []))
    commit(agent, git, {})
    clean = all_ids(git, work)
    agent.write("other", "other\n")
    clean.add(git(work, "hash-object", "other").strip())
    commit(agent, git, {"conf/db.yml": f"amended {SHORT}\n"})
    commit(agent, git, {"conf/db.yml": f"kept {SHORT}\n"}, "--amend")
    git(work, "tag", "-am", "release", "v1")
    if form == "packed":
        git(work, "gc", "-q")
    agent.write("conf/db.yml", f"unstaged {SHORT}\n")
    agent.say(git(work, "log", "--oneline", "--abbrev=9", "--raw") + git(work, "diff"))
    secret = all_ids(git, work) - clean | {git(work, "hash-object", "conf/db.yml").strip()}
    secret |= {path.stem[5:] for path in work.glob(".git/objects/pack/*.pack")}

    stored = sync(agent)
    assert command("restore", agent.id, "--to", tmp_path / "shut") in (0, 3)
    shut = files_in(tmp_path / "shut")
    seen = unpacked(cli.store, cli.state_dir) + "\n".join(map(str, shut)).encode()
    for data in shut.values():
        with suppress(zlib.error):
            seen += zlib.decompress(data)
    for id in secret:
        assert not any(form in seen for form in (id[:7].encode(), id[2:10].encode(), bytes.fromhex(id)[:8]))
    assert (work / ".git/index").read_bytes()[-20:] not in seen
    folders = re.findall(r"/objects/([0-9a-f]{2})\b", " ".join(map(str, stored.entries)))
    assert set(folders) <= {id[:2] for id in clean}

    checkpoints = cli.ok("show", agent.id, "--checkpoints", "--json")
    sync(agent)
    assert str(cli.ok("show", agent.id, "--checkpoints", "--json")) == str(checkpoints)
    assert command("restore", agent.id, "--to", tmp_path / "open", "--unseal") == 0
    back = tmp_path / f"open{agent.cwd}"
    git(back, "fsck", "--strict")
    assert all_ids(git, back) == all_ids(git, work)
    for question in (["reflog"], ["status", "-s"], ["diff"]):
        assert git(back, *question) == git(work, *question)


@pytest.mark.parametrize("why", ["too long to guess", "pushed"])
def test_ids_stay_readable_where_they_give_nothing_away(agent, sync, git, monkeypatch, why):
    password = SHORT if why == "pushed" else LONG
    monkeypatch.setenv("DB_PASSWORD", password)
    work = agent.write("conf/db.yml", f"first {password}\n").parent.parent
    git(work, "init", "--template=", "-b", "main")
    commit(agent, git, {})
    if why == "pushed":
        git(work, "update-ref", "refs/remotes/origin/main", "HEAD")
    commit(agent, git, {"conf/db.yml": f"second {password}\n"})
    assert sync(agent)[".git/refs/heads/main"].decode() == git(work, "rev-parse", "HEAD")


def test_the_version_before_a_change_is_masked_as_the_file_is(agent, sync, cli, command, git, tmp_path):
    """A replaced password that was never pushed stays hidden, and a pushed token stays readable."""
    token = f"ghp_{LONG}Zb5Tn1Xc"
    work = agent.write("fixture.py", f"one\n{token}\n").parent
    git(work, "init", "--template=")
    commit(agent, git, {})
    git(work, "update-ref", "refs/remotes/origin/main", "HEAD")
    agent.write("fixture.py", f"two\n{token}\n")
    sync(agent)
    patch = cli.ok("diff", agent.id, "--base")
    assert f" {token}\n" in patch and "****" not in patch


def test_a_replaced_password_of_an_unpushed_base_is_masked(agent, sync, cli, git):
    work = agent.write("prod.tfvars", f'db_password = "{LONG}"\n').parent
    git(work, "init", "--template=")
    commit(agent, git, {})
    agent.write("prod.tfvars", "db_password = var.password\n")
    sync(agent)
    assert LONG.encode() not in unpacked(cli.store, cli.state_dir)


@pytest.mark.parametrize("form", ["reftable", "too large to rewrite"])
def test_a_password_in_a_reflog_is_masked(agent, sync, git, monkeypatch, form):
    work = agent.write("a", "a").parent
    try:
        git(work, "init", "--template=", *(["--ref-format=reftable"] if form == "reftable" else []))
    except subprocess.CalledProcessError:
        pytest.skip("this git has no reftables")
    monkeypatch.setattr("agentstated.saver.pieces.SCRUBBED", 100)
    monkeypatch.setattr("agentstated.saver.file_saver.SCRUBBED", 100)
    commit(agent, git, {})
    git(work, "update-ref", "-m", "pull https://me:swordfish@host.invalid/a", "refs/heads/b", "HEAD")
    stored = sync(agent)
    logs = [
        stored[path] for path in stored.entries if re.search(r"/reftable/.*\.ref$|/logs/.*/b$", str(path))
    ]
    assert logs
    for data in logs:
        for start in range(len(data)):
            with suppress(zlib.error):
                assert b"swordfish" not in zlib.decompressobj().decompress(data[start:])
        assert b"swordfish" not in data


def test_a_clone_keeps_its_branch_when_the_ids_stay_sealed(agent, sync, command, git, monkeypatch, tmp_path):
    monkeypatch.setenv("DB_PASSWORD", SHORT)
    work = agent.write("a", "a").parent
    git(work, "init", "--template=", "-b", "main")
    commit(agent, git, {})
    git(work, "update-ref", "refs/remotes/origin/main", "HEAD")
    clone = tmp_path / f"out{agent.cwd}"
    git(work, "clone", "--no-local", ".", str(clone))
    pushed = git(clone, "rev-parse", "main")
    commit(agent, git, {"db.yml": f"{SHORT}\n"})
    sync(agent)
    assert command("restore", agent.id, "--to", tmp_path / "out") == 3
    git(clone, "fsck")
    assert git(clone, "rev-parse", "main") == pushed
    assert command("restore", agent.id, "--to", tmp_path / "out", "--unseal") == 0
    assert git(clone, "rev-parse", "main") == git(work, "rev-parse", "main")


def test_an_id_is_learned_between_the_scan_and_the_reading(git, tmp_path):
    secrets = KnownSecrets()
    secrets.learn({SHORT.encode(): "PASSWORD"})
    objects = SecretObjects(LocalFilesystem.of_folder(str(tmp_path)), secrets)
    git(tmp_path, "init", "--template=")
    objects.watch(["/.git"])
    objects.catch_up()
    (tmp_path / "a").write_text(SHORT)
    git(tmp_path, "add", "a")
    git(tmp_path, "commit", "-m", "one")
    objects.catch_up()
    assert {id.decode() for id in secrets.git_ids} == all_ids(git, tmp_path)


def test_redact_reaches_an_object_under_a_sealed_name(agent, sync, command, git, monkeypatch, tmp_path):
    monkeypatch.setenv("DB_PASSWORD", SHORT)
    git(agent.write("a", "a").parent, "init", "--template=")
    commit(agent, git, {"db.yml": f"{SHORT}\n"})
    sync(agent)
    (tmp_path / "text").write_text(SHORT)
    assert command("redact", agent.id, "--text-from", tmp_path / "text", "--yes") == 0
    command("restore", agent.id, "--to", tmp_path / "out", "--unseal")
    objects = files_in(tmp_path / f"out{agent.cwd}/.git/objects").values()
    whole = [zlib.decompress(data) for data in objects if data.strip(b"*")]
    assert len(whole) == len(objects) - 1 and SHORT.encode() not in b"".join(whole)
