"""The daemon as a service: notifications, signals, outages and chores."""

import json
import os
import select
import shutil
import signal
import socket
import sys
import time
import uuid

import pytest

from tests.rig.agents import WORK, Agent
from tests.rig.processes import free_port
from tests.rig.waiting import until


class Manager:
    """Stands for systemd's end of NOTIFY_SOCKET."""

    def __init__(self, channel):
        self._channel = channel
        self.env = {"NOTIFY_SOCKET": os.fsdecode(channel.getsockname()).replace("\0", "@")}

    def next(self):
        return self._channel.recv(1000).decode()

    def is_silent_for(self, seconds):
        """Takes what has arrived so far, then listens."""
        while select.select([self._channel], [], [], 0)[0]:
            self.next()
        return not select.select([self._channel], [], [], seconds)[0]

    def next_state(self):
        while (message := self.next()) == "WATCHDOG=1":
            pass
        return message.split()[0]


@pytest.fixture
def manager():
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel:
        channel.bind("")
        channel.settimeout(60)
        yield Manager(channel)


@pytest.fixture
def no_engine(cli):
    return {"DOCKER_HOST": f"unix://{cli.folder}/absent.sock"}


def events(process):
    return [json.loads(line) for line in process.log().splitlines()]


def logged(process, event):
    return until(lambda: [entry for entry in events(process) if entry["event"].startswith(event)])


def write_session(box):
    session = str(uuid.uuid4())
    line = json.dumps({"type": "user", "sessionId": session, "cwd": WORK})
    box.write(f"/home/agent/.claude/projects/-workspaces-demo/{session}.jsonl", line + "\n")
    return session


def from_store_alone(cli, *args):
    return cli.ok(*args, env={"AGENTSTATED_STATE_DIR": cli.folder / "elsewhere"})


def assert_one_line(done, code, words):
    assert (done.returncode, len(done.stderr.splitlines())) == (code, 1), done.stderr
    assert words in done.stderr


def test_systemd_hears_of_each_stage_and_reloads_never_end_the_daemon(cli, daemon, containers, manager, s3):
    file = cli.folder / "config.toml"
    file.touch()
    cli.env |= {"AGENTSTATED_CONFIG": file, "AGENTSTATED_STORE": None}
    running = daemon(env=manager.env, wait=False)
    assert manager.next() == "READY=1"
    assert cli("status").returncode == 0
    assert manager.next() == "WATCHDOG=1"

    def reload(text):
        file.write_text(text)
        running.signal(signal.SIGHUP)
        assert [manager.next_state(), manager.next_state()] == ["RELOADING=1", "READY=1"]

    with socket.create_server(("127.0.0.1", 0)) as taken:
        for text, cause in (
            ("nonsense", "not valid TOML"),
            ('store = "s3://absent-bucket"', "does not exist"),
            (f"[metrics]\nport = {taken.getsockname()[1]}", "in use"),
        ):
            reload(text)
            file.write_text("")
            assert cause in events(running)[-1]["cause"]
            assert cause in cli.json("status")["notices"][0]
    reload("shutdown_deadline = 10")
    assert events(running)[-1]["event"] == "reloaded the settings"
    assert cli.json("status")["notices"] == []
    reload(f'store = "{s3.url}"\n[metrics]\nport = {free_port()}')
    report = cli.json("status")
    assert (report["store"], report["pid"]) == (s3.url, running.pid)
    assert running.stop() == 0
    assert manager.next_state() == "STOPPING=1"


def test_readiness_does_not_wait_for_an_engine_that_waits_for_us(cli, daemon, manager, no_engine):
    with socket.socket(socket.AF_UNIX) as activating:
        activating.bind(no_engine["DOCKER_HOST"].removeprefix("unix://"))
        activating.listen()
        running = daemon("--wait-for-engine", env=manager.env | no_engine, wait=False)
        assert [manager.next(), manager.next()] == ["READY=1", "WATCHDOG=1"]
        assert cli("status").returncode == 1
        assert_one_line(cli("daemon", "--wait-for-engine", env=no_engine), 1, "already running")
        assert running.stop() == 0


def test_the_watchdog_goes_unfed_while_uploads_are_stuck(cli, daemon, containers, wire, manager):
    cli.env |= wire.env
    impatient = (
        "import runpy, sys; from agentstated.daemon import health; health._STUCK = 1; "
        "del sys.argv[0]; runpy.run_path(sys.argv[0], run_name='__main__')"
    )
    running = daemon(env=manager.env, prefix=(sys.executable, "-c", impatient))
    wire.fail("hang", times=None, method="PUT")
    write_session(containers.run())
    until(lambda: "uploads are stuck" in running.status()["problems"])
    until(lambda: manager.is_silent_for(1.5), 10)
    wire.heal()
    wire.down()
    wire.up()
    assert manager.next() == "WATCHDOG=1"


def test_sigterm_stores_the_last_write_and_every_log_line_is_json(cli, daemon, containers):
    running = daemon(env={"AGENTSTATED_LOG_LEVEL": "debug"})
    box = containers.run()
    session = write_session(box)
    logged(running, "following")
    box.write(f"{WORK}/last.txt", "last")
    assert running.stop() == 0
    assert from_store_alone(cli, "cat", session, f"{WORK}/last.txt") == "last"
    assert all({"event", "level", "timestamp"} <= entry.keys() for entry in events(running))


def test_an_idle_daemon_makes_no_requests(cli, daemon, containers, wire, manager):
    cli.env |= wire.env
    daemon(env=manager.env)
    session = write_session(containers.run())
    until(
        lambda: session in from_store_alone(cli, "ls", "--json") and not cli.json("status")["spool"]["size"]
    )
    wire.clear()
    time.sleep(3)
    assert wire.requests == []


def test_status_explains_an_outage_and_a_hung_store_leaves_the_backlog(cli, daemon, containers, wire):
    cli.env |= wire.env
    running = daemon(env={"AGENTSTATED_SHUTDOWN_DEADLINE": "1"})
    box = containers.run()
    session = write_session(box)
    until(lambda: session in from_store_alone(cli, "ls", "--json"))
    wire.fail(503, times=None)
    box.write(f"{WORK}/late.txt", "late")
    report = until(lambda: (found := running.status())["spool"]["cause"] and found)
    [waiting] = report["containers"][0]["sessions"]
    assert min(waiting["lag"], waiting["backlog"], report["spool"]["lag"]) > 0
    shown = cli("status")
    assert shown.returncode == 1
    assert all(words in shown.stdout for words in ("unhealthy", "HTTP 503", session, " objects, for "))

    wire.heal()
    wire.fail("hang", times=None)
    # Well short of the 20 s after which a request gives up by itself.
    assert running.stop(timeout=15) == 3
    assert logged(running, "stopping with a backlog")[0]["size"] > 0
    wire.heal()
    daemon()
    until(lambda: not cli.json("status")["spool"]["objects"])
    assert from_store_alone(cli, "cat", session, f"{WORK}/late.txt") == "late"


def test_a_local_store_stops_at_its_floor_and_says_so(cli, daemon, containers):
    running = daemon(env={"AGENTSTATED_FOLDER_MIN_FREE": 4 * shutil.disk_usage(cli.folder).total})
    write_session(containers.run())
    until(lambda: "folder.min_free" in cli("status").stdout)
    assert running.status()["spool"]["objects"]
    assert not (cli.store / "sessions").exists()


def stored_session(cli, *flags):
    agent = Agent(cli.folder / "root").say()
    cli.ok("sync", "--root", agent.root, *flags)
    return agent.id


def test_the_scheduled_prune_logs_what_it_removed(cli, daemon, no_engine):
    session = stored_session(cli, "--retain", "1s")
    often = {"AGENTSTATED_RETENTION_PRUNE_EVERY": "1s"}
    [entry, *_] = logged(daemon("--wait-for-engine", env=no_engine | often, wait=False), "pruned")
    assert (entry["session"], entry["action"]) == (session, "remove")
    assert cli.json("ls") == []


def test_a_store_that_denies_deletes_still_captures(cli, daemon, containers, wire):
    cli.env |= wire.env
    old = stored_session(cli, "--retain", "1s")
    wire.fail(403, times=None, method="POST", code="AccessDenied")
    logged(daemon(env={"AGENTSTATED_RETENTION_PRUNE_EVERY": "1s"}), "cannot prune")
    new = write_session(containers.run())
    until(lambda: {row["id"] for row in json.loads(from_store_alone(cli, "ls", "--json"))} == {old, new})
    assert "denies deletes" in cli.json("status")["notices"][0]


@pytest.mark.parametrize("command", ["daemon", "sync", "restore", "ls"])
def test_a_missing_bucket_or_wrong_credentials_take_one_line(cli, containers, minio_server, command):
    cli.env |= minio_server.bucket().env
    root = Agent(cli.folder / "root").say().root
    args = [command, *{"sync": ["--root", root], "restore": ["latest", "--to", root]}.get(command, [])]
    assert_one_line(cli(*args, env={"AGENTSTATED_STORE": "s3://absent-bucket"}), 5, "does not exist")
    assert_one_line(cli(*args, env={"AWS_SECRET_ACCESS_KEY": "wrong"}), 5, "rejected the credentials")


def test_no_engine_or_an_unknown_session_takes_one_line(cli, no_engine):
    session = stored_session(cli)
    for args in (["daemon"], ["sync", "box"], ["restore", session, "box"]):
        assert_one_line(cli(*args, env=no_engine), 6, "cannot reach Docker")
    assert session in cli.ok("ls", env=no_engine)
    assert_one_line(cli("restore", "nothing", "--to", cli.folder / "to"), 4, "nothing")
