"""The spool on a disk that fails, and in a state directory that others can reach."""

import errno
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from agentstated import config
from agentstated.errors import StoreError, StoreUnavailableError, UsageError
from agentstated.settings import MIB
from agentstated.spool import files
from agentstated.spool.destination import Destination
from agentstated.spool.sink import SpoolSink
from agentstated.spool.spool import RESERVE
from tests.jobs.scripts import AGENT, SESSION, TRANSCRIPT
from tests.rig import tools
from tests.rig.agents import Stored

FIXTURE = Path(__file__).parents[1] / "fixtures/spool-0.1.0"


def key(number, session="s"):
    return f"sessions/{session}/log/0123456789abcdef.{9999999999 - number}"


def write(destination, name, *parts):
    draft = SpoolSink(destination.spool, "container", files.session_of(name)).draft()
    for part in parts:
        draft.write(part)
    draft.finish(name)


def on_disk(destination):
    return [file.key for file in files.contents(destination.spool.folder)]


@pytest.fixture
def open_destination(cli):
    return lambda **env: Destination(config.load(env={k: str(v) for k, v in cli.environment(env).items()}))


@pytest.fixture
def disk(cli):
    """A small disk for the state directory."""
    tools.require_root()
    cli.state_dir.mkdir(parents=True, exist_ok=True)
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=2m,nr_inodes=40", "none", cli.state_dir], check=True)
    yield cli.state_dir
    subprocess.run(["umount", "--lazy", cli.state_dir], check=True)


def fill(disk, lacking):
    (filler := disk / "filler").mkdir()

    def write_all():
        for number in range(100):
            (filler / str(number)).write_bytes(bytes(MIB if lacking == "blocks" else 0))

    with pytest.raises(OSError, match="No space"):
        write_all()
    return filler


def outage(*_):
    raise StoreUnavailableError("down")


@pytest.mark.parametrize("lacking", ["blocks", "inodes"])
def test_what_is_urgent_reaches_the_store_though_the_disk_is_full(lacking, disk, open_destination):
    fill(disk, lacking)
    with open_destination() as destination:
        assert destination.spool.has_room("container", urgent=True)
        write(destination, key(1), b"last ", b"words")
        destination.uploader.flush()
        assert destination.store.get(key(1)) == b"last words"
        assert "No space left" in destination.spool.trouble


def test_with_the_disk_full_working_files_go_on_for_as_long_as_the_store_takes_them(
    disk, open_destination, monkeypatch
):
    fill(disk, "blocks")
    with open_destination() as destination:
        assert destination.spool.has_room("container", urgent=False)
        with monkeypatch.context() as patch:
            patch.setattr(destination.store, "put", outage)
            write(destination, key(1), b"a working file")
            assert not destination.spool.has_room("container", urgent=False)
            assert destination.spool.has_room("container", urgent=True)


def test_objects_move_from_memory_to_the_disk_in_their_order(disk, open_destination, monkeypatch):
    parts = [os.urandom(MIB // 3) for _ in range(3)]
    (disk / "other").write_bytes(bytes(3 * MIB // 2))
    with open_destination() as destination:
        monkeypatch.setattr(destination.store, "put", outage)
        write(destination, key(1), *parts)
        # There is room for this one, but a crash must not leave it without its parent.
        write(destination, key(2), b"small")
        assert on_disk(destination) == []
        assert [item.key for item in destination.spooled.objects("sessions/")] == [key(2), key(1)]
        assert destination.spooled.get(key(1), -5) == parts[-1][-5:]
        (disk / "other").unlink()
    with open_destination() as destination:
        destination.uploader.flush()
        assert [destination.store.get(key(number)) for number in (1, 2)] == [b"".join(parts), b"small"]


def test_memory_is_bounded_while_the_store_is_down_too(disk, open_destination, monkeypatch):
    fill(disk, "blocks")
    with open_destination() as destination:
        monkeypatch.setattr(destination.store, "put", outage)
        for number in range(1, 100):
            if destination.spool.has_room("container", urgent=True):
                write(destination, key(number), bytes(MIB))
        assert RESERVE / 2 < destination.spool.size <= RESERVE
        assert destination.spool.has_room("another", urgent=True)


def test_a_file_whose_fsync_failed_is_written_anew(open_destination, monkeypatch):
    def fail(_):
        raise OSError(errno.EIO, "Input/output error")

    with open_destination() as destination:
        spool = destination.spool
        monkeypatch.setattr(destination.store, "put", outage)
        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", fail)
            write(destination, key(1), b"data")
            (path,) = spool.folder.glob("[!.]*")
            first = path.open("rb")
            spool.sync(0)
            assert "Input/output error" in spool.trouble
        with first:
            spool.sync(0)
            assert os.fstat(first.fileno()).st_ino != path.stat().st_ino
        assert (path.read_bytes(), spool.trouble) == (b"data", None)


def test_an_upload_error_is_that_of_one_session(open_destination, monkeypatch, until):
    with open_destination() as destination:
        put = destination.store.put

        def refuse_one(name, data):
            if name == key(1, "refused"):
                raise StoreError("denied")
            put(name, data)

        monkeypatch.setattr(destination.store, "put", refuse_one)
        write(destination, key(1, "refused"), b"data")
        until(lambda: destination.uploader.error_of("refused"))
        write(destination, key(1), b"data")
        destination.uploader.flush(sessions=["s"])
        assert destination.uploader.error_of("s") is None
        assert list(destination.spool.waiting()) == ["refused"]


def test_a_state_directory_keeps_its_mode_and_what_we_put_in_it_is_private(cli, open_destination):
    cli.state_dir.mkdir(parents=True, exist_ok=True)
    cli.state_dir.chmod(0o1777)
    with open_destination():
        assert cli.state_dir.stat().st_mode & 0o7777 == 0o1777
        assert {path.stat().st_mode & 0o77 for path in cli.state_dir.rglob("*")} == {0}


def test_another_users_folder_is_not_taken_for_the_spool(cli, open_destination):
    tools.require_root()
    (cli.state_dir / "spool").mkdir(parents=True)
    os.chown(cli.state_dir / "spool", 4242, 4242)
    with pytest.raises(UsageError, match="another user"):
        open_destination()


def test_what_two_processes_of_the_first_release_left_is_adopted_whole(cli, open_destination):
    root = files.root(str(cli.state_dir), str(cli.store))
    shutil.copytree(FIXTURE / "spool", root)
    left = {file.key for folder in files.folders(root) for file in files.contents(folder)}
    with open_destination() as destination:
        destination.uploader.flush()
        stored = {item.key for item in destination.store.objects("sessions/")}
        assert (stored, destination.spool.damaged()) == ({k for k in left if k.startswith("sessions/")}, 0)
    assert not list(root.iterdir())
    cli.ok("verify")
    (row,) = cli.json("ls")
    assert [event["text"] for event in cli.json("log", row["id"])] == ["Turn 1.", "Turn 2."]
    assert cli.ok("cat", row["id"], "notes.md") == "version 2\n"
    assert cli.ok("cat", row["id"], "lines.txt") == "".join(f"line {n % 100}\n" for n in range(300_000))


def test_a_removed_containers_conversation_is_stored_though_the_disk_is_full(
    disk, cli, daemon, containers, until
):
    running = daemon()
    fill(disk, "blocks"), fill(disk / "filler", "inodes")
    box = containers.run(
        "--rm", command=AGENT + "trap 'say goodbye; exit' TERM; say hello; while :; do sleep 0.05; done"
    )
    until(lambda: Stored.find(cli.reader(), SESSION))
    assert any("No space left" in problem for problem in running.ask()["problems"])
    box.stop()
    until(lambda: b"goodbye" in Stored(cli.reader(), SESSION)[TRANSCRIPT])
