"""Every command on a small, a usual and a tenfold store, to show what grows faster than its job.

Run as root, with minio on PATH: scripts/with-engine python -m benchmarks.commands
"""

import argparse
import random
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import patch

from agentstated.cli.terminal import print_table
from benchmarks import inputs
from benchmarks.measuring import measure
from benchmarks.review import write_session
from tests.review.shelf import Author, said
from tests.rig.agents import Agent
from tests.rig.containers import Containers
from tests.rig.product import EXECUTABLE, Cli
from tests.rig.servers import Minio

# The usual store: small sessions, one with many files and MiB of transcript, and one with many checkpoints.
SESSIONS, FILES, TRANSCRIPT, CHECKPOINTS = 100, 1000, 10, 500


def write_long(store, count):
    author = Author(store, "long")
    for number in range(count):
        files = {f"work/{number % 20}.txt": f"version {number}\n".encode() * 100}
        author.commit(files, {author.transcript: said(f"Turn {number}.")} if number else None)
        if not number:
            author.commit({author.transcript: said("Begin.")})
    author.commit(close=True).compact()


def commands(folder, bucket, containers, scale):
    """Each step's name and arguments. The steps build on one another."""
    store, agent = bucket.store(), Agent(folder / "root", session="main")
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda number: write_session(store, number), range(int(SESSIONS * scale))))
    write_long(store, int(CHECKPOINTS * scale))
    inputs.write_transcript(agent, TRANSCRIPT * scale)
    paths = inputs.copy_sources(agent.path("."), int(FILES * scale))
    yield "sync --root", ["sync", "--root", agent.root]
    for path in random.Random(0).sample(paths, len(paths) // 10):
        inputs.append(path, b"# changed\n")
    yield "sync --root, a tenth changed", ["sync", "--root", agent.root]
    yield "restore --to", ["restore", "main", "--to", folder / "out"]
    yield "restore --to, all there", ["restore", "main", "--to", folder / "out"]
    for way in ("direct", "exec"):
        box, access = containers.run(), ["--access", way]
        yield f"restore, {way}", ["restore", "main", box.name, *access]
        box.sh("mkdir new; cp -r lap0 new")
        yield f"sync, {way}", ["sync", box.name, *access]
        yield f"sync, {way}, nothing changed", ["sync", box.name, *access]
        box.sh("rm -r new")
        yield f"sync, {way}, half deleted", ["sync", box.name, *access]
    yield "run --restore", ["run", "--restore", "main", "--", *containers.arguments(command=["true"])]
    yield "ls", ["ls", "--all"]
    yield "show", ["show", "main"]
    yield "show --checkpoints", ["show", "long", "--checkpoints"]
    yield "log", ["log", "main"]
    yield "log --tail", ["log", "main", "--tail", "20"]
    yield "grep, building the index", ["grep", "-l", "import"]
    yield "grep", ["grep", "-l", "import"]
    yield "cat", ["cat", "main", paths[0].relative_to(agent.path("."))]
    yield "cat --at", ["cat", "long", "0.txt", "--at", int(CHECKPOINTS * scale) - 1]
    yield "diff", ["diff", "main", "--from", "1", "--at", "3"]
    yield "export, tar.zst", ["export", "main", "-o", folder / "main.tar.zst"]
    yield "export, html", ["export", "main", "-o", folder / "main.html"]
    yield "verify", ["verify"]
    yield "du", ["du"]
    yield "pin", ["pin", "main"]
    yield "prune", ["prune", "--thin-after", "0s", "--all-hosts"]
    yield "rm", ["rm", "long"]
    yield "doctor", ["doctor", "--store-only"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scales", nargs="+", type=float, default=[0.1, 1, 10])
    args, found, containers = parser.parse_args(), defaultdict(list), Containers()
    for scale in args.scales:
        with tempfile.TemporaryDirectory() as name, Minio(Path(name, "minio")) as minio:
            bucket, cli = minio.bucket(), Cli(name, containers.label)
            try:
                with patch.dict("os.environ", bucket.aws_env):
                    for step, command in commands(Path(name), bucket, containers, scale):
                        run = measure([EXECUTABLE, *command], cli.environment(bucket.env))
                        found[step].append(f"{run.seconds:.2f} s, {run.mebibytes:.0f} MiB")
            finally:
                containers.remove_all()
    print_table(("COMMAND", *(f"{scale:g}x" for scale in args.scales)), [(k, *v) for k, v in found.items()])


if __name__ == "__main__":
    sys.exit(main())
