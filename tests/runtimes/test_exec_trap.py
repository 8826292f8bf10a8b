"""The freezer on a stand-in for the runtime: a fork that waits on its FIFO, and then runs `touch`."""

import os
import signal
import subprocess
import sys
import threading
import time

import pytest

from agentstated.runtimes.procfs import exec_trap
from tests.rig.waiting import until

CONTAINER = "c" * 64
RUNTIME = """
import os, sys
fifo, witness, role = sys.argv[1:]
def fork():
    if pid := os.fork():
        print(pid, flush=True)
        sys.exit(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
if role == "command":
    fork()
handle = os.open(fifo, os.O_RDWR)
if role == "hook":
    fork()
os.read(handle, 1)
os.execvp("touch", ["touch", witness])
"""


class Runtime:
    def __init__(self, folder, role):
        self.fifo, self.witness = folder / CONTAINER / "exec.fifo", folder / "ran"
        self.fifo.parent.mkdir()
        os.mkfifo(self.fifo)
        command = [sys.executable, "-I", "-S", "-c", RUNTIME, self.fifo, self.witness, role]
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True)
        self.pid = int(self.process.stdout.readline())
        until(lambda: exec_trap.holds_start_fifo(self.pid, CONTAINER))

    def trap(self):
        """Trace it. The thread that is returned ends once it has let go."""

        def run():
            assert exec_trap.trace(self.pid)
            exec_trap.stop_at_exec(self.pid, CONTAINER, lambda: os.kill(self.pid, signal.SIGSTOP))

        thread = threading.Thread(target=run, daemon=True)
        thread.start()
        until(lambda: exec_trap.is_traced(self.pid))
        return thread

    def start(self):
        self.fifo.write_bytes(b"0")

    def has_run(self):
        return self.process.wait(30) == 0 and self.witness.exists()


@pytest.fixture
def runtime(request, tmp_path):
    runtime = Runtime(tmp_path, getattr(request, "param", "command"))
    with runtime.process:
        yield runtime
        if runtime.process.poll() is None:
            os.killpg(runtime.process.pid, signal.SIGKILL)


def test_the_scanner_finds_a_fork_until_its_exec(runtime):
    scanner = exec_trap.ForkScanner()
    found = scanner.scan(time.monotonic(), 60)
    assert runtime.pid in found and runtime.process.pid not in found
    runtime.start()
    assert runtime.has_run() and runtime.pid not in scanner.scan(time.monotonic(), 60)


@pytest.mark.parametrize("signals", [[], [signal.SIGURG], [signal.SIGSTOP, signal.SIGCONT]])
def test_the_command_runs_nothing_until_it_is_thawed(runtime, signals):
    tracer = runtime.trap()
    for number in signals:
        os.kill(runtime.pid, number)
    runtime.start()
    tracer.join(30)
    until(lambda: exec_trap.is_stopped(runtime.pid))
    assert not (runtime.witness.exists() or exec_trap.is_before_exec(runtime.pid))
    assert not exec_trap.is_traced(runtime.pid)
    os.kill(runtime.pid, signal.SIGCONT)
    assert runtime.has_run()


@pytest.mark.parametrize("runtime", ["hook"], indirect=True)
def test_a_hook_is_not_stopped(runtime):
    runtime.trap()
    runtime.start()
    assert runtime.has_run()


def test_a_tracer_that_dies_holds_nothing(runtime):
    script = f"import time, {exec_trap.__name__} as trap; trap.trace({runtime.pid}); time.sleep(600)"
    with subprocess.Popen([sys.executable, "-c", script]) as tracer:
        until(lambda: exec_trap.is_traced(runtime.pid))
        runtime.start()
        until(lambda: exec_trap.is_stopped(runtime.pid))
        tracer.kill()
    assert runtime.has_run()
