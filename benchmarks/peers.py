"""agentstated beside restic, rclone and tar with zstd, on one MinIO, near and far.

Run as root, with minio, restic, rclone and zstd on PATH: scripts/with-engine python -m benchmarks.peers
"""

import argparse
import os
import random
import shutil
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import contextmanager
from pathlib import Path

from agentstated.cli.terminal import print_table
from agentstated.settings import KIB, MIB
from benchmarks import inputs
from benchmarks.measuring import Targets
from benchmarks.tools import TOOLS, Agentstated
from benchmarks.watching import Watched, paced
from tests.rig.agents import Agent
from tests.rig.servers import Minio
from tests.rig.wire import Wire

OURS = Agentstated.name
MASK = ord("*")


def same(source, restored):
    """Byte for byte, but for masks in a transcript: the source code that it quotes has example tokens."""
    names = [sorted(path.relative_to(top) for path in top.rglob("*")) for top in (source, restored)]
    for name in filter(lambda name: (source / name).is_file(), names[0]) if names[0] == names[1] else ():
        with (source / name).open("rb") as before, (restored / name).open("rb") as after:
            while any(pair := (before.read(64 * KIB), after.read(64 * KIB))):
                masked = name.suffix == ".jsonl" and len(pair[0]) == len(pair[1])
                if pair[0] != pair[1] and not (
                    masked and all(b in (a, MASK) for a, b in zip(*pair, strict=True))
                ):
                    return False
    return names[0] == names[1]


class Race:
    def __init__(self, args, delay, targets):
        self._args, self._delay, self._targets = args, delay, targets
        # By case and tool, each run's measurement.
        self._found = defaultdict(lambda: defaultdict(list))
        self._label = f"+{delay * 1000:.0f} ms: "

    @contextmanager
    def _fresh(self, kind, root, *, counted=False):
        """A tool with a store of its own. Only a delay or a count puts the proxy in between."""
        with tempfile.TemporaryDirectory() as name, Minio(Path(name, "minio")) as minio:
            bucket = minio.bucket()
            with Wire(bucket, self._delay) as wire:
                yield kind(wire.bucket if self._delay or counted else bucket, Path(name, "home"), root), wire

    def _entrants(self, root, runs=None):
        for _ in range(runs or self._args.runs):
            for kind in self._args.tools:
                with self._fresh(kind, root) as (tool, _):
                    yield tool

    def _time(self, case, tool, action, *args):
        os.sync()
        self._found[case][tool.name].append(action(*args))

    def _restore(self, case, tool):
        self._time(case, tool, tool.restore, target := tool.home / "restored")
        if not same(tool.root, target):
            sys.exit(f"{case}: what {tool.name} restored differs from the source")

    def _median(self, case, tool, field="seconds"):
        return statistics.median(getattr(run, field) for run in self._found[case][tool])

    def _expect(self, case, **times):
        for peer, least in times.items():
            if peer in self._found[case]:
                ratio = self._median(case, peer) / self._median(case, OURS)
                self._targets.add(f"{self._label}{case}, against {peer}", ratio, "x", least=least)
        peak = max(run.mebibytes for run in self._found[case][OURS])
        self._targets.add(f"{self._label}{case}, peak memory", peak, "MiB", most=300)

    def files(self, agent):
        paths = inputs.copy_sources(agent.say().path("."), self._args.files)
        name = f"{len(paths):,} files ({sum(path.stat().st_size for path in paths) / MIB:.0f} MiB)"
        for tool in self._entrants(agent.root):
            self._time(f"sync {name}", tool, tool.upload)
            # rclone compares times to the second.
            time.sleep(1.1)
            inputs.append(random.choice(paths), b"# changed\n")
            self._time("sync after one file changed", tool, tool.upload)
            self._restore(f"restore {name}", tool)
        self._expect(f"sync {name}", restic=2, rclone=5)
        self._expect("sync after one file changed", restic=2)
        self._expect(f"restore {name}", restic=2, rclone=5)
        with self._fresh(Agentstated, agent.root, counted=True) as (tool, wire):
            tool.upload()
            self._targets.add(f"{self._label}sync {name}, requests", len(wire.requests), most=20)
            first = wire.sent
            for case, edited in (("a further session", ()), ("the next, with a file changed", paths[:1])):
                for path in edited:
                    inputs.append(path, b"# changed\n")
                agent.path(agent.transcript).unlink()
                agent = Agent(agent.root).say()
                wire.clear()
                tool.upload()
                self._targets.add(f"{self._label}{case}, share sent", wire.sent / first * 100, "%", most=10)

    def large(self, agent):
        size = self._args.large
        inputs.write_large(path := agent.say().path("large.bin"), size)
        for tool in self._entrants(agent.root):
            self._time(f"sync a {size} MiB file", tool, tool.upload)
            self._restore(f"restore a {size} MiB file", tool)
        self._expect(f"sync a {size} MiB file", restic=2)
        self._expect(f"restore a {size} MiB file", restic=1, rclone=1)
        with self._fresh(Agentstated, agent.root, counted=True) as (tool, wire):
            tool.upload()
            sent = []
            for _ in range(5):
                with path.open("r+b") as file:
                    file.seek(random.randrange(size * MIB - 4 * KIB))
                    file.write(os.urandom(4 * KIB))
                wire.clear()
                tool.upload()
                sent.append(wire.sent / MIB)
            self._targets.add(f"{self._label}a 4 KiB edit in it, most sent of 5", max(sent), "MiB", most=4)

    def appends(self, agent):
        agent.write("notes.md")
        for size in self._args.transcripts:
            case = f"2 KiB appended to {size:,} MiB"
            inputs.write_transcript(agent, size)
            for tool in self._entrants(agent.root, runs=1 if size > 1000 else None):
                self._time(f"sync a {size:,} MiB transcript", tool, tool.upload)
                time.sleep(1.1)
                inputs.append(agent.path(agent.transcript), inputs.turn(agent, 2 * KIB))
                self._time(f"sync {case}", tool, tool.upload)
                self._restore(f"restore a {size:,} MiB transcript", tool)
            self._expect(f"sync a {size:,} MiB transcript")
            self._expect(f"restore a {size:,} MiB transcript")
            self._append_in_daemon(agent, case)

    def _append_in_daemon(self, source, case, count=20):
        with (
            tempfile.TemporaryDirectory() as name,
            Minio(Path(name, "minio")) as minio,
            Watched(minio.bucket(), name, self._delay) as watched,
        ):
            agent = watched.agent("--volume", "/home/agent")
            shutil.copyfile(source.path(source.transcript), agent.path(agent.transcript))
            watched.settle([agent])
            before = watched.cpu
            for _ in paced(1.2, count):
                watched.append(agent, agent.transcript, inputs.turn(agent, 2 * KIB))
            time.sleep(1)
            cpu, name = (watched.cpu - before) / count, f"{self._label}daemon, {case}"
            # Once a minute a writer also leaves two empty hints.
            requests = [
                r for r in watched.wire.seen() if "/hints/" not in r.key and "/workspaces/" not in r.key
            ]
            add = self._targets.add
            add(f"{name}, requests for each", len(requests) / count, most=1)
            add(f"{name}, most sent", max(request.sent for request in requests) / KIB, "KiB", most=4)
            add(f"{name}, median until stored", statistics.median(watched.lags()), "s", most=0.25)
            add(f"{name}, CPU for each", cpu * 1000, "ms")
            add(f"{name}, peak memory", watched.memory("VmHWM"), "MiB", most=300)
            if peers := self._found[f"sync {case}"].keys() - {OURS}:
                best = min(self._median(f"sync {case}", peer, "cpu") for peer in peers)
                add(f"{name}, less CPU than the best peer", best / cpu, "x", least=20)

    def report(self):
        names = [kind.name for kind in self._args.tools]
        rows = [(case, *(f"{self._median(case, name):.2f}" for name in names)) for case in self._found]
        print_table((f"SECONDS, {self._label.rstrip(': ')}", *names), rows)
        print(flush=True)


def main():
    cases, tools = ("files", "large", "appends"), {kind.name: kind for kind in TOOLS}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=cases, default=cases)
    parser.add_argument("--peers", nargs="*", choices=list(tools)[1:], default=list(tools)[1:])
    parser.add_argument("--delays", nargs="+", type=float, default=[0, 0.03], metavar="SECONDS")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--files", type=int, default=10_000)
    parser.add_argument("--large", type=int, default=512, metavar="MIB")
    parser.add_argument("--transcripts", nargs="+", type=int, default=[50, 4096], metavar="MIB")
    args, targets = parser.parse_args(), Targets()
    args.tools = [tools[name] for name in (OURS, *args.peers)]
    for delay in args.delays:
        race = Race(args, delay, targets)
        for case in args.cases:
            with tempfile.TemporaryDirectory() as root:
                getattr(race, case)(Agent(root))
        race.report()
    return targets.report()


if __name__ == "__main__":
    sys.exit(main())
