"""`agentstated run` on the real engine."""

import fcntl
import json
import os
import pty
import shlex
import signal
import struct
import termios

import pytest

from agentstated.cli.main import main
from agentstated.errors import Exit
from agentstated.runtimes.docker.run import run_args, run_cli
from tests.jobs.scripts import AGENT, SCRATCHPAD, SESSION, TRANSCRIPT
from tests.rig import tools
from tests.rig.agents import Stored
from tests.rig.engine import docker
from tests.rig.model import tool

RESUME = ("--workspace", "shop", "--restore", "latest")
# It reads with its first instruction, and writes with its last.
TURN = f"""read turn < count || turn=0; turn=$((turn + 1)); {AGENT}
say turn-$turn; wc -l < {TRANSCRIPT}; echo $turn > {SCRATCHPAD}/last; echo $turn > count"""


@pytest.fixture
def run(cli, containers):
    def run(*options, flags=(), script, **process):
        return cli("run", *options, "--", *containers.arguments(*flags, command=script), **process)

    return run


@pytest.mark.parametrize("turns", [2, pytest.param(25, marks=pytest.mark.soak)])
@pytest.mark.parametrize("beside", ["alone", "daemon"])
@pytest.mark.parametrize("access", ["direct", "exec"])
def test_each_run_starts_from_the_last_write_of_the_one_before(
    access, beside, turns, run, cli, daemon, remaining
):
    if access == "direct":
        tools.require_root()
    cli.env["AGENTSTATED_ACCESS"] = access
    if beside == "daemon":
        daemon()
    for turn in range(1, turns + 1):
        # The pause has the end come while the container is attached, and its absence before that.
        done = run(
            *RESUME, flags=["--rm"], script=TURN.replace("wc -l", "sleep 0.3; " * (turn % 2) + "wc -l")
        )
        assert (done.returncode, done.stdout) == (0, f"{turn}\n"), done.stderr
        stored = Stored(cli, SESSION)
        assert stored["count"] == stored[f"{SCRATCHPAD}/last"] == f"{turn}\n".encode()
    assert len(stored.session.branches) == 1
    assert not stored.summary.gaps
    assert not remaining()


def test_the_real_cli_resumes_on_another_host(cli, containers, model, s3, tmp_path):
    cli.env |= s3.env
    model.on("FIRST", tool("Bash", command="echo kept > note.txt"), "Noted.")
    model.on("SECOND", tool("Bash", command="cat note.txt"), "Read.")

    def ask(*words):
        arguments = containers.arguments(*model.docker_args, command=model.command(*words))
        return json.loads(cli.ok("run", *RESUME, "--", *arguments))["session_id"]

    session = ask("FIRST")
    cli.env |= {"AGENTSTATED_STATE_DIR": tmp_path / "other", "AGENTSTATED_HOST_ID": "other"}
    assert ask("SECOND", "--continue") == session
    assert "FIRST" in model.last_conversation()
    assert '"content": "kept"' in model.last_conversation()
    assert "Read." in cli.ok("log", session)


def test_streams_and_the_exit_code_pass_through(run, cli, remaining):
    data = bytes(range(256)) * 2000
    script = AGENT + "say hi; cat; echo complaint >&2; exit 42"
    done = run("--tag", "run=7", "--retain", "2d", flags=["-i"], script=script, input=data, text=False)
    assert (done.returncode, done.stdout) == (42, data)
    assert done.stderr.startswith(b"complaint\n")
    assert [row["id"] for row in cli.json("ls", "--tag", "run=7")] == [SESSION]
    assert not remaining()


def test_a_terminal_keeps_its_size_its_keys_and_its_settings(start_run, cli):
    ours, theirs = pty.openpty()
    before, seen = termios.tcgetattr(theirs), b""

    def resize(rows, columns):
        fcntl.ioctl(ours, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))

    def expect(text):
        nonlocal seen
        while text not in seen:
            seen += os.read(ours, 4096)

    def take_terminal():
        os.setsid()
        fcntl.ioctl(0, termios.TIOCSCTTY, 0)

    resize(31, 97)
    script = f"""{AGENT}
    sized() {{ until [ "$(stty size 2>&1)" = "$1" ]; do sleep 0.05; done; echo "is $1"; }}
    trap 'say interrupted; exit 7' INT
    sized '31 97'; sized '40 120'; read line; say "$line"; echo heard; while :; do sleep 0.05 || :; done"""
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    process = start_run(flags=["-it"], script=script, preexec_fn=take_terminal, **streams)
    expect(b"is 31 97")
    resize(40, 120)
    expect(b"is 40 120")
    os.write(ours, b"typed\r")
    expect(b"heard")
    os.write(ours, b"\x03")
    assert process.wait(60) == 7
    assert termios.tcgetattr(theirs) == before
    assert all(word in Stored(cli, SESSION)[TRANSCRIPT] for word in (b"typed", b"interrupted"))
    os.close(ours), os.close(theirs)


def test_signals_reach_the_agent_once_and_its_last_words_are_stored(start_run, cli, remaining):
    script = f"""{AGENT}
    trap 'say int; echo int' INT; trap 'echo usr' USR1; trap 'say goodbye; exit 9' TERM
    echo ready; while :; do sleep 0.05; done"""
    process = start_run(script=script, start_new_session=True)
    assert process.stdout.readline() == "ready\n"
    # As a terminal would, to the whole group.
    os.killpg(process.pid, signal.SIGINT)
    assert process.stdout.readline() == "int\n"
    process.send_signal(signal.SIGUSR1)
    assert process.stdout.readline() == "usr\n"
    process.terminate()
    assert (process.communicate(timeout=60)[0], process.returncode) == ("", 9)
    assert b"goodbye" in Stored(cli, SESSION)[TRANSCRIPT]
    assert not remaining()


def test_an_agent_that_ignores_its_cancellation_is_killed_and_stored(start_run, cli):
    process = start_run("--deadline", "6s", script=AGENT + "say stubborn; echo ready; exec sleep 1000")
    assert process.stdout.readline() == "ready\n"
    process.terminate()
    assert process.wait(60) == 137, process.stderr.read()
    assert b"stubborn" in Stored(cli, SESSION)[TRANSCRIPT]


def test_a_tmpfs_over_a_read_only_root_stays_one_and_its_state_comes_back(run, cli):
    flags = [
        "--read-only",
        "--tmpfs",
        "/tmp:exec",
        "--tmpfs",
        "/run",
        "--tmpfs=/home/agent:uid=1000,mode=700",
    ]
    flags += ["--mount", "type=tmpfs,dst=/workspaces/demo,tmpfs-size=3MiB"]
    look = "; stat -c '%u %a' /home/agent; stat -fc %T /run /tmp /home/agent . | uniq"
    look += "; df -k . | grep -c ' 3072 '"
    look += "; grep -E ' (/tmp|/home/agent) ' /proc/mounts | grep noexec | cut -d' ' -f2"
    for turn, access in enumerate(("auto", "exec"), 1):
        done = run(*RESUME, "--access", access, flags=flags, script=TURN + look)
        assert (done.returncode, done.stdout) == (0, f"{turn}\n1000 700\ntmpfs\n1\n/home/agent\n"), (
            done.stderr
        )
    stored = Stored(cli, SESSION)
    assert (stored[f"{SCRATCHPAD}/last"], stored.summary.complete) == (b"2\n", True)


@pytest.mark.parametrize("end", ["exit", "run is killed"])
def test_nothing_is_left_of_a_tmpfs_and_its_loss_is_not_taken_for_deletions(
    end, start_run, cli, remaining, until
):
    def users():
        return docker("ps", "-aq", "--filter", f"volume={volume}").stdout.decode().split()

    script = AGENT + "say hi; echo kept > note; echo ready; read go"
    process = start_run(flags=["-i", "--tmpfs=/workspaces/demo"], script=script)
    assert process.stdout.readline() == "ready\n"
    (box,) = remaining()
    volume = docker("inspect", "-f", "{{(index .Mounts 0).Name}}", box).stdout.decode().strip()
    assert len(users()) == 2
    if end == "exit":
        process.communicate("go\n", timeout=60)
        assert (process.returncode, docker("volume", "inspect", volume, check=False).returncode) == (0, 1)
    else:
        until(lambda: (found := Stored.find(cli, SESSION)) and "note" in found)
        process.kill()
        docker("kill", box, check=False)
        until(lambda: users() == [box])
        assert cli("sync", box).returncode == Exit.PARTIAL
        docker("rm", box), docker("volume", "rm", volume)
    assert Stored(cli, SESSION)["note"] == b"kept\n"


def test_a_daemon_never_takes_a_container_that_run_keeps_in_another_store(
    start_run, cli, daemon, containers, remaining, tmp_path, until
):
    running = daemon()
    process = start_run(
        "--store", tmp_path / "tenant", script=AGENT + "say private; echo ready; exec sleep 1000"
    )
    assert process.stdout.readline() == "ready\n"
    process.kill()
    process.wait()
    docker("kill", *remaining())
    # By the time it has a later container's session, the daemon has heard of the first one's end.
    containers.run().sh(AGENT.replace(SESSION, other := SESSION.replace("1", "9")) + "say public")
    until(lambda: Stored.find(cli, other))
    assert running.stop() == 0
    assert [row["id"] for row in cli.json("ls")] == [other]


def test_grace_limits_the_time_from_a_signal_to_the_stored_end(start_run, cli, remaining):
    process = start_run("--grace", "5s", script=AGENT + "say stubborn; echo ready; exec sleep 1000")
    assert process.stdout.readline() == "ready\n"
    process.send_signal(signal.SIGINT)
    assert (process.wait(60), remaining()) == (137, []), process.stderr.read()
    assert b"stubborn" in Stored(cli, SESSION)[TRANSCRIPT]


def test_a_store_that_fails_keeps_the_container_and_says_how_to_finish(start_run, cli, wire, remaining):
    cli.env |= wire.env
    script = AGENT + "echo ready; read go; say precious; exit 3"
    process = start_run("--tag", "who=a b", flags=["-i"], script=script)
    assert process.stdout.readline() == "ready\n"
    wire.fail(403, times=None)
    said = process.communicate("go\n", timeout=60)[1]
    assert process.returncode == Exit.NOT_STORED
    assert "the container exited with 3" in said
    assert all(line.startswith("agentstated: ") for line in said.splitlines()), said
    (kept,) = remaining()
    wire.heal()
    again = shlex.split(said.partition("to try again: agentstated ")[2].partition(" && ")[0])
    assert kept in again
    cli.ok(*again)
    assert b"precious" in Stored(cli, SESSION)[TRANSCRIPT]
    assert cli.json("ls", "--tag", "who=a b")


def test_no_agent_starts_without_its_store_or_its_session(run, cli, wire, remaining):
    cli.env |= wire.env
    done = run("--restore", "0123abcd", script="echo started")
    assert (done.returncode, done.stdout) == (Exit.NOT_FOUND, "")
    wire.fail(403, times=None)
    done = run(script="echo started")
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (Exit.STORE, "", 1)
    assert not remaining()


def test_finding_nothing_is_an_error_unless_waived_and_included_files_count(run, cli, remaining):
    assert run(script="true").returncode == Exit.NOT_FOUND
    assert run("--allow-empty", script="true").returncode == 0
    assert run("--include", "*.xml", script="echo ok > report.xml; touch other").returncode == 0
    (row,) = cli.json("ls")
    assert Stored(cli, row["id"]).files() == {"/workspaces/demo/report.xml"}
    assert run("--restore", row["id"], "--allow-empty", script="cat report.xml").stdout == "ok\n"
    assert not remaining()


@pytest.mark.parametrize(
    ("flags", "command", "code", "cause"),
    [
        (["--no-such-flag=1"], ["true"], 125, "unknown flag"),
        ([], ["no-such-program"], 127, "no-such-program"),
        (["--workdir=/run/work", "--tmpfs=/run"], ["true"], Exit.USAGE, "would vanish"),
    ],
)
def test_a_container_that_cannot_run_is_not_left_behind(
    flags, command, code, cause, cli, containers, remaining
):
    done = cli("run", "--", *containers.arguments(*flags, command=command))
    assert (done.returncode, cause in done.stderr) == (code, True), done.stderr
    assert not remaining()


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("", "put -- before"),
        ("image", "put -- before"),
        ("--", "name an image"),
        ("-- -it", "name an image"),
        ("-- -e", "needs a value"),
        ("-- --no-such-switch image true", "lists no --no-such-switch"),
        ("--grace 0 -- image", "--grace"),
        ("-- docker run image", "only what would follow"),
        ("-- -itd image", "drop -d"),
        ("-- --restart always image", "drop --restart"),
        ("-- --rm=maybe image", "true or false"),
        ("-- --tmpfs /tmp:mode=9 image", "cannot read --tmpfs"),
        ("--tag plain -- image", "KEY=VALUE"),
        ("--retain soon -- image", "soon"),
        ("--deadline never -- image", "never"),
        ("--deadline 0 -- image", "--deadline"),
        ("--workspace= -- image", "--workspace"),
        ("--restore= -- image", "--restore"),
    ],
)
def test_bad_arguments_get_one_line(words, cause, capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/none")
    assert main(["run", *words.split()]) == Exit.USAGE
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line


def test_only_what_precedes_the_image_is_read_as_flags():
    words = ["--rm", "-ite", "A=1", "-w/src", "--name", "-d", "image", "-d", "--rm", "--", ""]
    assert run_args.parse(words, str).for_create() == [
        *("--interactive=true", "--tty=true", "-e", "A=1", "-w", "/src", "--name=-d"),
        *("--", "image", "-d", "--rm", "--", ""),
    ]


def test_the_installed_command_says_which_flags_take_a_value():
    help_text = """Options:
      --add-host list      Add a custom host-to-IP mapping
      --brand-new          A switch of a later release
      --maybe mode[="on"]  Its value is optional
"""
    words = ["--brand-new", "--add-host", "a:b", "--maybe", "image", "true"]
    assert run_args.parse(words, lambda: help_text).for_create() == [
        *("--brand-new=true", "--add-host=a:b", "--maybe=on", "--", "image", "true")
    ]
    real = run_args.parse(["--oom-kill-disable", "--memory", "1g", "image"], run_cli.help_text)
    assert real.for_create() == ["--oom-kill-disable=true", "--memory=1g", "--", "image"]
