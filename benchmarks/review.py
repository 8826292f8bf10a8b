"""How quickly `ls`, `grep` and `log` answer on a large store that is far away.

Run from the checkout, with minio on PATH: python -m benchmarks.review
"""

import argparse
import json
import random
import statistics
import sys
import tempfile
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import patch

from agentstated.settings import MIB
from benchmarks.measuring import Targets, measure
from tests.review.shelf import Author, said
from tests.rig.product import EXECUTABLE, Cli
from tests.rig.servers import Minio
from tests.rig.wire import Wire

RULES = b"Run the tests before each commit, and keep the changes small.\n" * 40
NEEDLE = "segfault in libfrobnicate"

_letters = random.Random(0)
WORDS = ["".join(_letters.choices("etaoinshrdlcumwfgypb", k=_letters.randint(2, 9))) for _ in range(5000)]


def prose(rng, words):
    return " ".join(rng.choices(WORDS, k=words))


def write_session(store, number):
    rng = random.Random(number)
    author = Author(store, str(uuid.UUID(int=rng.getrandbits(128))), f"workspace-{number % 20}")
    turns = [said(prose(rng, 40), kind) for kind in ("user", "assistant") * 10]
    files = {author.transcript: b"".join(turns), "config/CLAUDE.md": RULES}
    author.commit(files, summary={"title": prose(rng, 6), "tags": {"run": str(number // 4)}})
    last = said(NEEDLE if number % 100 == 0 else prose(rng, 40), "assistant")
    author.commit({"work/notes.md": prose(rng, 200).encode()}, {author.transcript: last}, close=True)


def write_huge(store, mebibytes):
    rng, author = random.Random(0), Author(store, "huge")
    author.commit({author.transcript: said("Begin.")})
    texts = [prose(rng, 300) for _ in range(2000)]
    while (left := mebibytes * MIB - author.writer.state.size) > 0:
        lines = (said(f"{rng.random()} {rng.choice(texts)}") for _ in range(min(left, 32 * MIB) // 2000 + 1))
        author.commit(append={author.transcript: b"".join(lines)})
    author.commit(close=True).compact()


class Bench:
    def __init__(self, folder, wire, runs):
        self.folder, self.wire, self.runs = folder, wire, runs
        self.cli, self.targets = Cli(folder, "benchmark"), Targets()

    def measure(self, name, args, check, *, cold=False, runs=None, seconds=None, memory=None):
        found = []
        for _ in range(runs or self.runs):
            self.wire.clear()
            state_dir = tempfile.mkdtemp(dir=self.folder) if cold else self.cli.state_dir
            env = self.cli.environment(self.wire.env | {"AGENTSTATED_STATE_DIR": state_dir})
            found.append(measure([EXECUTABLE, *args], env))
            if not check(found[-1].output):
                sys.exit(f"{name} gave a wrong answer")
        self.targets.add(name, statistics.median(run.seconds for run in found), "s", most=seconds)
        self.targets.add("  peak memory", max(run.mebibytes for run in found), "MiB", most=memory)
        self.targets.add("  CPU time", statistics.median(run.cpu for run in found), "s")
        self.targets.add("  requests", len(self.wire.requests))


def lines(count):
    return lambda output: output.count("\n") == count


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sessions", type=int, default=10_000)
    parser.add_argument("--transcript", type=int, default=500, metavar="MIB")
    parser.add_argument("--delay", type=float, default=0.03, metavar="SECONDS")
    parser.add_argument("--runs", type=int, default=5)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name, Minio(Path(name, "minio")) as minio:
        bucket = minio.bucket()
        with patch.dict("os.environ", bucket.aws_env), Wire(bucket, args.delay) as wire:
            store, bench = bucket.store(), Bench(Path(name), wire, args.runs)
            with ThreadPoolExecutor(8) as pool:
                list(pool.map(lambda number: write_session(store, number), range(args.sessions)))
            page, hits = lines(min(args.sessions, 50) + 1), lines(len(range(0, args.sessions, 100)))

            def everyone(output):
                return len(json.loads(output)) == args.sessions

            bench.measure("ls, cold", ["ls"], page, cold=True, seconds=2)
            bench.measure("ls --json, cold", ["ls", "--json"], everyone, runs=1, seconds=10)
            bench.measure("ls, warm", ["ls"], page, seconds=1)
            bench.measure("ls --json, warm", ["ls", "--json"], everyone, seconds=1)
            bench.measure("grep, building the index", ["grep", NEEDLE], hits, runs=1, cold=True, seconds=30)
            bench.measure("grep, building the index with ls warm", ["grep", NEEDLE], hits, runs=1)
            bench.measure("grep, warm", ["grep", NEEDLE], hits, seconds=1)
            bench.measure(
                "grep -il, all match", ["grep", "-il", "TESTS BEFORE"], lines(args.sessions), seconds=1
            )
            write_huge(store, args.transcript)
            for label, command, words in (
                ("log, first page", ["log", "huge", "--limit", "50"], "Begin."),
                ("show", ["show", "huge"], "huge.jsonl"),
            ):
                bench.measure(label, command, lambda out, w=words: w in out, cold=True, seconds=1, memory=200)
    print(f"{args.sessions:,} sessions, a {args.transcript} MiB transcript, {args.delay * 1000:.0f} ms added")
    return bench.targets.report()


if __name__ == "__main__":
    sys.exit(main())
