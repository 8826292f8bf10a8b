"""A whole turn over a large tree that edits one file: from the container's creation to its end being stored.

Run as root, with minio and restic on PATH: scripts/with-engine python -m benchmarks.turn
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from agentstated.restore.marker import MARKER
from benchmarks import inputs
from benchmarks.measuring import Targets
from benchmarks.tools import Restic
from tests.rig.agents import Agent
from tests.rig.containers import Containers
from tests.rig.engine import docker
from tests.rig.product import Cli, Daemon
from tests.rig.servers import Minio
from tests.rig.wire import Wire

WORKSPACE = "w"
# Under the home, so that restic has one tree to restore.
WORK = "/home/agent/work"
EDIT = "# edited in a turn"
MESSAGE = '{"type":"user","message":{"role":"user","content":"Go on."}}'


class Turns:
    """Each way of taking a turn goes on from the last turn that it stored."""

    def __init__(self, stack, folder, bucket, files):
        self._containers, self._agent = Containers(), Agent(folder / "root", cwd=WORK).say()
        stack.callback(self._containers.remove_all)
        self._folder, self._bucket = folder, bucket
        paths = inputs.copy_sources(self._agent.path("."), files)
        self._edited = "/" + str(paths[0].relative_to(self._agent.root))
        self._work = f"echo '{EDIT}' >> {self._edited}; echo '{MESSAGE}' >> {self._agent.transcript}"
        self._cli = Cli(folder, self._containers.label)
        self._cli.env |= bucket.env
        self._cli.ok("sync", "--root", self._agent.root, "--workspace", WORKSPACE)
        self._taken = 0

    def by_run(self, runs):
        arguments = self._containers.arguments("--workdir", WORK, command=self._work)
        command = ["run", "--workspace", WORKSPACE, "--restore", "latest", "--", *arguments]
        return self._ours(lambda: self._cli.ok(*command, timeout=600), runs)

    def by_label(self, runs):
        labels = {"agentstated.workspace": WORKSPACE, "agentstated.restore": "latest"}
        script = f"until test -e {MARKER}; do sleep 0.01; done; {self._work}"
        arguments = self._containers.arguments("--rm", "--workdir", WORK, command=script, labels=labels)
        daemon = Daemon(self._cli, self._folder / "daemon.log")

        def turn():
            docker("run", *arguments)
            while (status := daemon.ask())["containers"] or status["spool"]["objects"]:
                time.sleep(0.02)

        try:
            return self._ours(turn, runs)
        finally:
            daemon.stop()

    def _ours(self, turn, runs):
        seconds = median_seconds(turn, runs)
        self._taken += runs
        if self._cli.reader().ok("cat", self._agent.id, self._edited).count(EDIT) != self._taken:
            sys.exit("the store lacks a turn's edit")
        return seconds

    def by_restic(self, runs):
        """It runs on the host and reaches in through /proc, so it pays for no copy through the engine."""
        env = Restic(self._bucket, self._folder / "restic", self._agent.root).variables()

        def restic(root, *arguments):
            subprocess.run(["restic", "--quiet", *arguments], cwd=root, env=env | {"PWD": root}, check=True)

        def back_up(root):
            # In a new container every inode is new, which would have it read every file again.
            restic(root, "backup", "--group-by=", "--ignore-inode", "--ignore-ctime", "home")

        def turn():
            box = self._containers.run()
            root = f"/proc/{box.pid}/root"
            restic(root, "restore", "latest:home", "--target", "home")
            box.sh(self._work, user="0")
            back_up(root)
            box.remove()

        back_up(str(self._agent.root))
        return median_seconds(turn, runs)


def median_seconds(turn, runs):
    taken = []
    for _ in range(runs):
        began = time.perf_counter()
        turn()
        taken.append(time.perf_counter() - began)
    return statistics.median(taken)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, default=10_000)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--delay", type=float, default=0, metavar="SECONDS")
    args, targets = parser.parse_args(), Targets()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        bucket = stack.enter_context(Minio(folder / "minio")).bucket()
        if args.delay:
            bucket = stack.enter_context(Wire(bucket, args.delay)).bucket
        turns = Turns(stack, folder, bucket, args.files)
        targets.add("a turn with restic", peer := turns.by_restic(args.runs), "s")
        for name, way in (("by label", turns.by_label), ("by `run --restore`", turns.by_run)):
            targets.add(f"a turn {name}", seconds := way(args.runs), "s")
            targets.add("  against restic", peer / seconds, "x", least=2)
    return targets.report()


if __name__ == "__main__":
    sys.exit(main())
