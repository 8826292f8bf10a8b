"""The process that keeps a hold's files. A pipe stands in for the stream that an engine waits on."""

import os
import subprocess

import pytest

from agentstated.runtimes.procfs import exit_delay
from agentstated.runtimes.procfs.exit_delay import Hold, readable


@pytest.mark.parametrize("ending", ["dropped", "expired", "orphaned"])
def test_a_hold_outlasts_the_exit_but_not_its_limit_or_its_owner(monkeypatch, until, ending):
    holder = exit_delay.ScriptProcess(exit_delay.holder.__file__, "0.05" if ending == "expired" else "600")
    monkeypatch.setattr(exit_delay, "_holder", holder)
    engine, stream = os.pipe()
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as container:
        hold = Hold(pidfd := os.pidfd_open(container.pid), [stream])
        assert not readable([engine], 0.15) and hold.active
    process, connection = holder._running
    if ending == "dropped":
        assert not readable([engine], 0.05)
        hold.drop()
    elif ending == "orphaned":
        connection.close()
    assert readable([engine], 30)
    until(lambda: not hold.active)
    hold.drop()
    connection.close()
    assert process.wait(30) == 0
    os.close(engine)
    os.close(pidfd)
