"""Containers that write a session's last files in their last instant, and the ways in which they end."""

import json
import os
import re
import subprocess
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.rig.agents import WORK, Stored
from tests.rig.engine import docker
from tests.rig.tools import unavailable

FILESYSTEMS = {
    "root": [],
    "tmpfs": ["--read-only", *(f"--tmpfs={path}:uid=1000" for path in ("/home/agent", "/tmp", WORK))],
    "volumes": [f"--volume={path}" for path in ("/home/agent", "/tmp", WORK)],
}
# The shell itself grows, so it is the container's first process that the kernel kills.
OUT_OF_MEMORY = 'x=x; while [ ${#x} -lt 100000000 ]; do x="$x$x"; done; sleep 2147483647'
BURST = 2000


class Script:
    """Shell text for one session. Only `mkdir` is not built into the shell, so it takes milliseconds."""

    def __init__(self, burst=0):
        self.id, self.burst = str(uuid.uuid4()), burst
        project = "/home/agent/.claude/projects/-workspaces-demo"
        self.transcript = f"{project}/{self.id}.jsonl"
        self.scratchpad = f"/tmp/claude-1000/-workspaces-demo/{self.id}/scratchpad"
        self.first = f"mkdir -p {project}; {self.say('first')}"
        self.last = (
            f"mkdir -p {self.scratchpad} new/folder; "
            f"i=0; while [ $i -lt {burst} ]; do echo $i > new/$i; i=$((i+1)); done; "
            f"echo last > {self.scratchpad}/note; echo last > new/folder/file; {self.say('last')}"
        )

    def line(self, text):
        message = {"role": "user", "content": text}
        return json.dumps({"type": "user", "sessionId": self.id, "cwd": WORK, "message": message})

    def say(self, text):
        return f"echo '{self.line(text)}' >> {self.transcript}"

    def until_told(self, then="exit 0"):
        """Begin the session. On SIGUSR1 or SIGTERM, write the last files and go on to `then`."""
        return (
            f"last() {{ {self.last}; {then}; }}; trap last USR1 TERM; {self.first}; sleep 2147483647 & wait"
        )

    def verdict(self, cli):
        """Of a session that is no longer being captured."""
        if not (stored := Stored.find(cli, self.id)):
            return "unseen"
        if not stored.session.at(None).closed:
            return "open"
        if not stored.summary.complete:
            return "marked"
        expected = {f"new/{number}": f"{number}\n" for number in range(self.burst)} | {
            self.transcript: f"{self.line('first')}\n{self.line('last')}\n",
            f"{self.scratchpad}/note": "last\n",
            "new/folder/file": "last\n",
        }
        found = stored.contents()
        whole = all(found.get(os.path.join(WORK, path)) == text.encode() for path, text in expected.items())
        return "whole" if whole else "lost"


def each(work, items):
    """All at once."""
    items = list(items)
    with ThreadPoolExecutor(len(items)) as pool:
        return list(pool.map(work, items))


def signal(boxes, name="USR1"):
    docker("kill", "--signal", name, *(box.id for box in boxes))


@contextmanager
def memory_limit(boxes, size=16 << 20):
    """The kernel kills each container that outgrows `size` bytes. All must have ended when the block does."""
    if docker("info", "--format", "{{.MemoryLimit}}").stdout.strip() == b"true":
        docker("update", f"--memory={size}", f"--memory-swap={size}", *(box.id for box in boxes))
        yield
        return
    # Where cgroup v1 has the memory controller, an engine on v2 cannot use it. The limit is then set here.
    if not (own := re.search(r":memory:(.*)", Path("/proc/self/cgroup").read_text())):
        unavailable("the engine cannot limit a container's memory")
    with ExitStack() as cleanup:
        for box in boxes:
            group = Path(f"/sys/fs/cgroup/memory{own[1]}", box.name)
            group.mkdir()
            cleanup.callback(group.rmdir)
            (group / "memory.limit_in_bytes").write_text(str(size))
            (group / "memory.swappiness").write_text("0")
            (group / "cgroup.procs").write_text(str(box.pid))
        yield


class Compose:
    def __init__(self, program, folder, containers, image, services):
        """`services` pairs each script with its filesystem."""

        def service(script, filesystem):
            flags = [flag.partition("=") for flag in FILESYSTEMS[filesystem]]
            return {
                "image": image,
                "command": ["sh", "-ec", script.until_told().replace("$", "$$")],
                "labels": [containers.label],
                "network_mode": "none",
                "read_only": filesystem == "tmpfs",
                "tmpfs": [value for name, _, value in flags if name == "--tmpfs"],
                "volumes": [value for name, _, value in flags if name == "--volume"],
            }

        services = {f"agent{number}": service(*pair) for number, pair in enumerate(services)}
        name = f"test{uuid.uuid4().hex[:12]}"
        file = folder / f"{name}.json"
        file.write_text(json.dumps({"version": "2.4", "services": services}))
        self._command = [*program, "--project-name", name, "--file", file]

    def __call__(self, *args):
        done = subprocess.run([*self._command, *args], capture_output=True, timeout=150, check=False)
        assert done.returncode == 0, done.stderr
