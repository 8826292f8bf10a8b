"""What a running daemon costs, and how soon it stores a write: alone, among many, and beside a flood.

Run as root, with minio on PATH: scripts/with-engine python -m benchmarks.daemon
"""

import argparse
import random
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from agentstated.settings import KIB
from benchmarks import inputs
from benchmarks.measuring import Targets, measure, percentile
from benchmarks.watching import Watched, paced
from tests.rig.product import EXECUTABLE
from tests.rig.servers import Minio

FLOOD = "i=0; while :; do i=$((i + 1)); echo $i >> flood.log; echo $i > file$((i % 2000)); done"


def alone(watched, args, add):
    add("memory with no container", watched.memory(), "MiB", most=100)
    agent = watched.agent()
    paths = inputs.copy_sources(agent.path("."), args.files)
    watched.settle([agent])
    for command in ("--help", "status"):
        times = [measure([EXECUTABLE, command], watched.cli.environment()).seconds for _ in range(15)]
        add(f"`{command}`", statistics.median(times), "s", most=0.15)
    for _ in paced(1.1, args.seconds):
        watched.append(agent, agent.transcript, inputs.turn(agent, 2 * KIB))
    lags = watched.lags()
    add("a write after a quiet second, median", statistics.median(lags), "s", most=0.1)
    add("a write after a quiet second, p99", percentile(lags, 0.99), "s", most=0.5)
    watched.settle([agent])
    for _ in paced(1.1, 15):
        watched.append(agent, random.choice(paths).relative_to(agent.path(".")), b"# changed\n")
    add(f"one of {len(paths):,} files changed, median", statistics.median(watched.lags()), "s", most=0.1)
    add(f"memory at rest with {len(paths):,} files", watched.memory(), "MiB", most=100)
    add(f"peak memory with {len(paths):,} files", watched.memory("VmHWM"), "MiB", most=300)


def many(watched, args, add):
    with ThreadPoolExecutor(4) as pool:
        agents = list(pool.map(lambda _: watched.agent(), range(args.containers)))
    for package in range(args.files // 10):
        for file in range(100):
            agents[0].write(f"node_modules/package{package}/lib/{file}.js")
    name = f"{len(agents)} containers"
    watched.settle(agents)
    before = watched.cpu
    time.sleep(idle := 2 * args.seconds)
    add(f"{name}, idle: share of a core", (watched.cpu - before) / idle * 100, "%", most=1)
    add(f"{name}, idle: requests", len(watched.wire.requests), most=0)
    add(f"{name}, idle: memory", watched.memory(), "MiB", most=100)

    def appending():
        before = watched.cpu
        for number in paced(1 / len(agents), args.seconds * len(agents)):
            agent = agents[number % len(agents)]
            watched.append(agent, agent.transcript, inputs.turn(agent, 2 * KIB))
        return (watched.cpu - before) / args.seconds * 100, watched.lags()

    cpu, calm = appending()
    add(f"{name}, an append a second: median lag", statistics.median(calm), "s")
    add(f"{name}, an append a second: p99 lag", percentile(calm, 0.99), "s", most=1)
    add(f"{name}, an append a second: share of a core", cpu, "%", most=25)
    add(f"{name}, an append a second: peak memory", watched.memory("VmHWM"), "MiB", most=250)
    watched.settle(agents)
    watched.agent().box.sh(FLOOD, user="0", detach=True)
    _, flooded = appending()
    for label, share in (("median", 0.5), ("p99", 0.99)):
        add(f"{name}, beside a flood: {label} lag", percentile(flooded, share), "s")
        growth = percentile(flooded, share) / percentile(calm, share)
        add(f"{name}, beside a flood: growth of the {label} lag", growth, "x", most=2)


def hot(watched, args, add):
    talker, logger = agents = watched.agent(), watched.agent()
    watched.settle(agents)
    for number in paced(0.01, args.hot * 100):
        talker.append(talker.transcript, inputs.turn(talker, 300))
        logger.append("build.log", f"step {number} is done\n")
    name = f"100 appends a second for {args.hot} s"
    for agent, kind, most in ((talker, "a transcript", 1), (logger, "a log", 0.2)):
        add(f"{name}, {kind}: PUTs a second", len(watched.wire.seen("PUT", agent.id)) / args.hot, most=most)


def main():
    cases = {case.__name__: case for case in (alone, many, hot)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=cases, default=list(cases))
    parser.add_argument("--access", default="auto")
    parser.add_argument("--delay", type=float, default=0, metavar="SECONDS")
    parser.add_argument("--containers", type=int, default=100)
    parser.add_argument("--files", type=int, default=10_000)
    parser.add_argument("--seconds", type=int, default=60, help="the length of each steady load")
    parser.add_argument("--hot", type=int, default=600, metavar="SECONDS")
    args, targets = parser.parse_args(), Targets()
    for case in args.cases:
        with (
            tempfile.TemporaryDirectory() as name,
            Minio(Path(name, "minio")) as minio,
            Watched(minio.bucket(), name, args.delay, args.access) as watched,
        ):
            cases[case](watched, args, targets.add)
    return targets.report()


if __name__ == "__main__":
    sys.exit(main())
