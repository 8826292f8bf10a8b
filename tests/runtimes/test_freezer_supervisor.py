import os
import subprocess
import sys

from agentstated.runtimes.procfs.freezer import Freeze


def test_the_orders_of_a_daemon_that_died_before_the_supervisor_was_ready_are_followed(tmp_path):
    container = "c" * 64
    record = Freeze(str(tmp_path), container, None)
    record.allow()
    assert record.path.exists()
    unread, output = os.pipe()
    os.close(unread)
    command = [sys.executable, "-m", "agentstated.runtimes.thaw", "--supervise", str(tmp_path), "600", ""]
    subprocess.run(command, input=f"frozen {container}\n".encode(), stdout=output, check=True, timeout=60)
    os.close(output)
    assert not record.path.exists()
