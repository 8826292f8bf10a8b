"""The freeze before a command's first instruction, on every engine.

The soak makes SOAK_STARTS starts (200) beside SOAK_BUSY busy processes (6). It is meant for two cores: on a
larger machine, run it under `taskset -c 0,1`. Give pytest `-s` to see the margins.
"""

import re
import signal
import statistics
import subprocess
from collections import Counter

import pytest

from tests.rig.engine import docker
from tests.rig.exits import Script
from tests.rig.scene import soak_size
from tests.rig.waiting import until

HYBRID = {"agentstated.workspace": "w", "agentstated.restore": "latest"}
# Each changes how the runtime makes the first process.
VARIANTS = [[], ["--tty"], ["--init"], ["--security-opt=no-new-privileges"]]


def test_exec_works_while_the_command_is_held_and_a_dead_daemon_lets_it_go(cli, daemon, containers):
    running = daemon()
    box = containers.create(labels=HYBRID, command="echo > /tmp/ran")
    until((cli.state_dir / "frozen" / box.id).exists)
    # Its answer gives the daemon the time to pass the container on to its helper.
    running.ask()
    running.signal(signal.SIGSTOP)
    try:
        box.start()
        assert box.sh("ls /tmp; grep State /proc/1/status").split()[:2] == ["State:", "T"]
    finally:
        running.kill()
    assert box.wait() == 0 and "did not finish the restore" in box.logs()


@pytest.mark.parametrize("setup", [("podman", False)], ids=["podman"], scope="module")
def test_a_daemon_that_hangs_keeps_no_other_container_from_starting(daemon, containers):
    running = daemon()
    running.signal(signal.SIGSTOP)
    try:
        box = containers.run(command=["true"])
        assert box.wait() == 0 and box.logs() == ""
    finally:
        running.signal(signal.SIGCONT)


@pytest.fixture
def busy():
    loops = [subprocess.Popen(["sh", "-c", "while :; do :; done"]) for _ in range(soak_size("BUSY", 6))]
    yield
    for loop in loops:
        loop.kill()
        loop.wait()


@pytest.mark.soak
@pytest.mark.timeout(3600)
def test_no_start_is_late_on_a_busy_host(cli, daemon, containers, busy, request):
    cli.env["AGENTSTATED_LOG_LEVEL"] = "debug"
    running, starts, late = daemon(), soak_size("STARTS", 200), []
    assert containers.run(labels=HYBRID, command=f"{Script().first}; echo work > app.txt").wait() == 0
    for number in range(starts):
        flags = VARIANTS[number % len(VARIANTS)]
        arguments = containers.arguments("--rm", *flags, labels=HYBRID, command=["test", "-e", "app.txt"])
        done = docker("run", *arguments, host=containers.host, check=False)
        if done.returncode or b"came late" in done.stdout + done.stderr:
            late.append((number, flags, done.returncode, done.stdout + done.stderr))
    margins = sorted(1000 * float(found) for found in re.findall(r"margin\W+([\d.]+)", running.log()))
    print(f"\n{request.node.name}: {len(late)} late of {starts}", end="; ")
    print(
        f"margins {margins[0]:.0f}/{statistics.median(margins):.0f}/{margins[-1]:.0f} ms (least/median/most)"
    )
    assert late == []


@pytest.mark.soak
@pytest.mark.timeout(1800)
def test_a_container_that_writes_and_exits_at_once_is_stored(cli, daemon, containers, request):
    running, tally = daemon(), Counter()
    for _ in range(soak_size("RUNS", 50)):
        script = Script()
        arguments = containers.arguments("--rm", command=f"{script.first}; {script.last}")
        docker("run", *arguments, host=containers.host)
        until(lambda: not (status := running.ask())["containers"] and not status["spool"]["objects"])
        tally[script.verdict(cli.reader())] += 1
    print(f"\n{request.node.name}: {dict(tally)}")
    assert list(tally) == ["whole"]
