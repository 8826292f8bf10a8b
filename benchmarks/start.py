"""How long the restore of a typical session delays a container's start, from a store that is far away.

Run as root, with minio on PATH: scripts/with-engine python -m benchmarks.start
"""

import argparse
import hashlib
import random
import statistics
import subprocess
import sys
import tempfile
import time
import uuid
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

from agentstated.archive import compaction
from agentstated.archive.layout import Layout
from agentstated.cli.terminal import print_table
from agentstated.restore.marker import MARKER
from agentstated.settings import MIB
from benchmarks.review import prose
from tests.review.shelf import Author, said
from tests.rig.containers import Containers
from tests.rig.product import Cli, Daemon
from tests.rig.servers import Minio
from tests.rig.wire import Wire

MOST_SECONDS, MOST_REQUESTS = 0.3, 10
FILES, TRANSCRIPT = 200, 5 * MIB
HOME, WORK = "/home/agent", "/workspaces/demo"
PROJECT = f"{HOME}/.claude/projects/-workspaces-demo"
LAYOUT = Layout(PROJECT, config=f"{HOME}/.claude", work=WORK, home=HOME, uid=1000, gid=1000)
RESTORED = f"until test -e {MARKER}; do :; done; echo up; cat {PROJECT}/*.jsonl src/*/* | md5sum"


def write_session(store, workspace, checkpoints):
    """With the snapshots that capture would make. Returns the digest that `RESTORED` should print."""
    rng, author = random.Random(workspace), Author(store, str(uuid.uuid4()), workspace)
    lines, files = [said("Begin.")], {}
    author.commit({author.transcript: lines[0]}, layout=LAYOUT)
    for number in range(1, checkpoints):
        size = TRANSCRIPT // (checkpoints - 1)
        lines.append(said(prose(rng, size // 5)[:size], "assistant"))
        # Each file is written twice.
        due = range(2 * FILES * (number - 1) // (checkpoints - 1), 2 * FILES * number // (checkpoints - 1))
        changed = {f"work/src/{n % 10}/{n % FILES:03}.py": prose(rng, 1200).encode() for n in due}
        files |= changed
        last = number == checkpoints - 1
        author.commit(changed, {author.transcript: lines[-1]}, close=last)
        if compaction.due(author.writer.state, closing=last):
            author.compact()
    return hashlib.md5(b"".join([*lines, *(files[path] for path in sorted(files))])).hexdigest()


def start(containers, wire, command, labels=None):
    """Seconds and requests until the command's first line, and the rest of what it printed."""
    wire.clear()
    began = time.perf_counter()
    arguments = containers.arguments("--rm", command=command, labels=labels)
    with subprocess.Popen(["docker", "run", *arguments], stdout=subprocess.PIPE, text=True) as docker:
        docker.stdout.readline()
        taken, requests = time.perf_counter() - began, list(wire.requests)
        return taken, requests, docker.stdout.read()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checkpoints", type=int, default=2000)
    parser.add_argument("--delay", type=float, default=0.03, metavar="SECONDS")
    parser.add_argument("--runs", type=int, default=9)
    parser.add_argument("--access", default="auto")
    parser.add_argument("--requests", action="store_true", help="list the last run's requests")
    args = parser.parse_args()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        bucket = stack.enter_context(Minio(folder / "minio")).bucket()
        stack.enter_context(patch.dict("os.environ", bucket.aws_env))
        digest = write_session(bucket.store(), "w", args.checkpoints)
        wire, containers = stack.enter_context(Wire(bucket, args.delay)), Containers()
        stack.callback(containers.remove_all)
        cli = Cli(folder, containers.label)
        cli.env |= wire.env | {"AGENTSTATED_ACCESS": args.access}
        stack.callback(Daemon(cli, folder / "log").stop)
        plain, restored, counts = [], [], []
        for _ in range(args.runs):
            plain.append(start(containers, wire, "echo up")[0])
            labels = {"agentstated.workspace": "w", "agentstated.restore": "latest"}
            taken, requests, printed = start(containers, wire, RESTORED, labels)
            if not printed.startswith(digest):
                sys.exit(f"the restore gave the wrong files:\n{(folder / 'log').read_text()}")
            restored.append(taken)
            counts.append(len(requests))
            time.sleep(0.5)
    delay = statistics.median(restored) - statistics.median(plain)
    rows = [
        ("start without a restore, ms", f"{statistics.median(plain) * 1000:.0f}", "", None),
        ("start with one, ms", f"{statistics.median(restored) * 1000:.0f}", "", None),
        ("delay, ms", f"{delay * 1000:.0f}", f"{MOST_SECONDS * 1000:.0f}", delay <= MOST_SECONDS),
        ("requests", max(counts), MOST_REQUESTS, max(counts) <= MOST_REQUESTS),
    ]
    print(
        f"5 MiB transcript, {FILES} files, {args.checkpoints:,} checkpoints, {args.delay * 1000:.0f} ms added"
    )
    verdicts = {None: "", True: "met", False: "MISSED"}
    print_table(("", "MEASURED", "TARGET", ""), [(*row[:3], verdicts[row[3]]) for row in rows])
    for request in requests if args.requests else ():
        print(request.method, request.key, request.received)
    return int(any(row[3] is False for row in rows))


if __name__ == "__main__":
    sys.exit(main())
