import os
import subprocess

import pytest

from agentstated.runtimes.procfs.exit_delay import shim_stream

ID = "c0ffee" * 10 + "abcd"


@pytest.mark.parametrize(
    ("name", "found"),
    [
        (f"{ID}/init-stdout", True),
        (f"{ID}/{ID}-stdout", True),
        (f"{ID}.200000.200000/{ID}-stdout", True),
        (f"{ID}/{'e' * 64}-stdout", False),
    ],
    ids=["docker-20", "docker-26", "userns-remap", "an-exec"],
)
def test_the_shims_fifo_is_found_under_each_name_that_docker_gives_it(tmp_path, name, found):
    (fifo := tmp_path / name).parent.mkdir()
    os.mkfifo(fifo)
    descriptor = os.open(fifo, os.O_RDWR)
    # This process stands in for the shim: it is the parent, and has the FIFO open.
    with subprocess.Popen(["sleep", "60"]) as child:
        link = shim_stream(ID, child.pid)
        child.kill()
    os.close(descriptor)
    assert link == (f"/proc/{os.getpid()}/fd/{descriptor}" if found else None)
