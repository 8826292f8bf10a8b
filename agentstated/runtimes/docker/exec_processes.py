"""A container's processes, through shells inside it.

Root in a container may not read the environment of another user's process, and that is where an agent's
places and credentials are named. So each such user gets a shell of its own.
"""

import os
import re
from collections.abc import Callable, Sequence
from functools import partial

from agentstated.errors import NotFoundError
from agentstated.fs.base import Process
from agentstated.fs.mappings import mapped_files
from agentstated.runtimes.container import environment
from agentstated.runtimes.docker.client import OWN_EXEC, Api
from agentstated.runtimes.docker.exec_shell import Answer, Shell, ShellLostError

MAX_USERS = 4
MAX_OUTPUT = 64 << 20
MAX_PIDS = 1024
# With two marks, and the pids to describe or a pattern for them.
DESCRIBE = """
cd /proc; for p in $3; do
  printf %s "$1"; stat -c '%u %g %n' $p; readlink $p/cwd; printf %s "$2"
  head -c 65536 $p/cmdline; printf %s "$2"; head -c 262144 $p/environ
done 2>/dev/null
"""
# With the pids or a pattern for them. A process that this user may not read is named, with its owner.
MAPPINGS = """
cd /proc; for p in $1; do
  grep -e ' rw.s ' $p/maps || [ $? = 1 ] || stat -c 'closed %u:%g %n' $p
done 2>/dev/null
"""
CLOSED = re.compile(r"^closed (\d{1,10}:\d{1,10}) (\d{1,10})$", re.MULTILINE)

Run = Callable[[Sequence[str], int], Answer | None]


def _describe(run: Run, pids: str) -> list[tuple[str, Process]] | None:
    """Each process with its user and group."""
    start, gap = os.urandom(8).hex(), os.urandom(8).hex()
    if (answer := run(["sh", "-c", DESCRIBE, OWN_EXEC, start, gap, pids], MAX_OUTPUT)) is None:
        return None
    found = []
    for record in os.fsdecode(answer.output).split(start):
        head, *rest = record.split(gap)
        parsed = re.fullmatch(r"(\d{1,10}) (\d{1,10}) (\d{1,10})\n(?:(.*)\n)?", head, re.DOTALL)
        if parsed and len(rest) == 2 and rest[0] and OWN_EXEC not in rest[0]:
            uid, gid, pid, cwd = parsed.groups()
            argv, env = tuple(rest[0].rstrip("\0").split("\0")), environment(rest[1].split("\0"))
            found.append((f"{uid}:{gid}", Process(int(pid), int(uid), argv, env, cwd)))
    return found


class ExecProcesses:
    def __init__(self, api: Api, container: str) -> None:
        self._api, self._container = api, container
        self._shells: dict[str, Shell] = {}
        # By pid, what its own user's shell has said of it.
        self._known: dict[int, Process] = {}

    def read(self, run: Run) -> list[Process] | None:
        """None if `run` has no shell."""
        if (listed := _describe(run, "[0-9]*")) is None:
            return None
        known, closed = {}, dict[str, list[Process]]()
        for user, process in listed:
            if (before := self._known.get(process.pid)) and before.argv == process.argv:
                known[process.pid] = before
            elif process.cwd is None:
                closed.setdefault(user, []).append(process)
        for user in list(closed)[:MAX_USERS]:
            pids = " ".join(str(process.pid) for process in closed[user][:MAX_PIDS])
            if (described := _describe(partial(self._run_as, user), pids)) is not None:
                known |= {process.pid: process for _, process in described}
        self._known = known
        return [known.get(process.pid, process) for _, process in listed]

    def mapped(self, run: Run) -> set[tuple[int, str]] | None:
        """The files that are mapped for writing. None unless every process could be read."""
        if (answer := run(["sh", "-c", MAPPINGS, OWN_EXEC, "[0-9]*"], MAX_OUTPUT)) is None:
            return None
        mapped, closed = mapped_files(answer.output), dict[str, list[str]]()
        for user, pid in CLOSED.findall(os.fsdecode(answer.output)):
            closed.setdefault(user, []).append(pid)
        if len(closed) > MAX_USERS:
            return None
        for user, pids in closed.items():
            answer = self._run_as(user, ["sh", "-c", MAPPINGS, OWN_EXEC, " ".join(pids)], MAX_OUTPUT)
            if answer is None or len(pids) > MAX_PIDS or CLOSED.search(os.fsdecode(answer.output)):
                return None
            mapped |= mapped_files(answer.output)
        return mapped

    def interrupt(self) -> None:
        for shell in list(self._shells.values()):
            shell.interrupt()

    def close(self) -> None:
        while self._shells:
            self._shells.popitem()[1].close()

    def _run_as(self, user: str, command: Sequence[str], limit: int) -> Answer | None:
        try:
            if user not in self._shells:
                if len(self._shells) >= MAX_USERS:
                    self.close()
                self._shells[user] = Shell(self._api, self._container, user)
            return self._shells[user].run(command, limit)
        except (ShellLostError, NotFoundError):
            self._shells.pop(user, None)
            return None
