"""How long the daemon delays an exit, how short a life it still catches, and its lag through exec.

Run as root, with minio on PATH: scripts/with-engine python -m benchmarks.exit_delay
"""

import argparse
import random
import statistics
import sys
import tempfile
import time
from collections import Counter
from contextlib import closing, contextmanager
from itertools import product
from pathlib import Path
from unittest.mock import patch

import docker as docker_api

from agentstated.cli.terminal import print_table
from tests.rig.agents import Stored
from tests.rig.containers import Containers
from tests.rig.engine import docker
from tests.rig.exits import Script
from tests.rig.images import IDLE
from tests.rig.product import Cli, Daemon
from tests.rig.servers import Minio
from tests.rig.waiting import until
from tests.rig.wire import Wire

# Milliseconds. With no agent state the aim is none, and this is what the measurement cannot tell from none.
TARGETS = {"agent": 100, "no agent state": 10}
LAG_TARGET = 2.0
LIVES = (0, 0.01, 0.05)
# A session checks its base at the end only if it last did so more than 2 s before, as a real one has.
AGE = 3.0


class Bench:
    def __init__(self, cli, reader, containers, runs):
        """`reader` sees the store without the wire, and without the daemon's spool."""
        self.cli, self.reader, self.containers, self.runs = cli, reader, containers, runs
        # The daemon takes only containers with its own label.
        self.unseen = Containers()
        self.client = docker_api.from_env().api

    @contextmanager
    def daemon(self, access):
        daemon = Daemon(self.cli, self.cli.folder / "daemon.log", env={"AGENTSTATED_ACCESS": access})
        try:
            yield
        finally:
            daemon.stop()

    def exits(self):
        """By kind, and whether the daemon sees it: the median milliseconds from a signal to the removal.

        The two take turns, so that a change in the machine's load falls on both.
        """
        boxes = []
        for _, kind, seen in product(range(self.runs), TARGETS, (False, True)):
            command = Script().until_told() if kind == "agent" else IDLE
            containers = self.containers if seen else self.unseen
            boxes.append(((kind, seen), containers.run("--rm", command=command)))
        time.sleep(AGE)
        times = {kind: [] for kind, _ in boxes}
        for kind, box in boxes:
            wanted = {"container": box.id, "event": "destroy"}
            now = int(time.time())
            with closing(self.client.events(now, now + 60, wanted, decode=True)) as events:
                began = time.time_ns()
                self.client.kill(box.id, "TERM")
                times[kind].append((next(events)["timeNano"] - began) / 1e6)
            time.sleep(0.2)
        return {kind: statistics.median(found) for kind, found in times.items()}

    def lives(self, seconds):
        scripts = [Script() for _ in range(self.runs)]
        for script in scripts:
            pause = f"sleep {seconds}; " if seconds else ""
            docker("run", *self.containers.arguments("--rm", command=f"{script.first}; {pause}{script.last}"))
        until(
            lambda: not (status := self.cli.json("status"))["containers"] and not status["spool"]["objects"]
        )
        return Counter(script.verdict(self.reader) for script in scripts)

    def lags(self, image):
        """Seconds from an appended line until the store has it."""
        script, lags = Script(), []
        box = self.containers.run(image=image, command=script.until_told())
        until(lambda: self.size(script))
        for number in range(self.runs):
            time.sleep(1 + random.random())
            before = self.size(script)
            # Through /proc, so that no exec event tells the daemon when to look.
            with Path(f"/proc/{box.pid}/root{script.transcript}").open("a") as file:
                file.write(script.line(f"line {number}") + "\n")
            began = time.monotonic()
            while self.size(script) == before:
                time.sleep(0.02)
            lags.append(time.monotonic() - began)
        box.remove()
        return lags

    def size(self, script):
        return (stored := Stored.find(self.reader, script.id)) and stored.summary.size


def measure(bench):
    """Rows of a case, its result, its target, and whether that was met."""
    for access in ("direct", "exec"):
        with bench.daemon(access):
            times = bench.exits()
            for kind, target in TARGETS.items():
                delay = times[kind, True] - times[kind, False]
                result = f"{delay:+.0f} ms on {times[kind, False]:.0f} ms"
                yield f"{access}: exit, {kind}", result, f"{target} ms", delay <= target
            for seconds in LIVES if access == "direct" else ():
                tally = bench.lives(seconds)
                result = ", ".join(f"{count} {verdict}" for verdict, count in tally.most_common())
                yield f"direct: --rm, a pause of {seconds * 1000:.0f} ms", result, "0 lost", not tally["lost"]
            for image in ("busybox", "gnu", "bare") if access == "exec" else ():
                lags = bench.lags(image)
                result = f"median {statistics.median(lags):.2f} s, most {max(lags):.2f} s"
                yield f"exec: lag, {image}", result, f"{LAG_TARGET:.0f} s", max(lags) <= LAG_TARGET


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=15)
    parser.add_argument("--delay", type=float, default=0.03, metavar="SECONDS", help="to the store and back")
    args = parser.parse_args()
    containers = Containers()
    with tempfile.TemporaryDirectory() as name, Minio(Path(name, "minio")) as minio:
        bucket, cli = minio.bucket(), Cli(name, containers.label)
        with patch.dict("os.environ", bucket.aws_env), Wire(bucket, args.delay) as wire:
            cli.env |= wire.env
            reader = Cli(Path(name, "reader"), containers.label)
            reader.env |= bucket.env
            bench = Bench(cli, reader, containers, args.runs)
            try:
                rows = list(measure(bench))
            finally:
                containers.remove_all()
                bench.unseen.remove_all()
    print(f"{args.runs} runs of each, {args.delay * 1000:.0f} ms added to each request to the store")
    cells = [(*row, "met" if met else "MISSED") for *row, met in rows]
    print_table(("CASE", "RESULT", "TARGET", ""), cells)
    return 0 if all(met for *_, met in rows) else 1


if __name__ == "__main__":
    sys.exit(main())
