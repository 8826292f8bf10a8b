"""Going back in a long session over a large tree, with a delay on every round trip.

Run from the checkout, with minio on PATH: python -m benchmarks.history
"""

import argparse
import json
import shutil
import statistics
import sys
import tempfile
import time
import uuid
from datetime import UTC, datetime
from pathlib import Path
from unittest.mock import patch

from agentstated.archive.codec import Codec
from agentstated.archive.compaction import compact, due
from agentstated.archive.layout import Layout
from agentstated.archive.records import MAX_PIECE, Base, Changes, Entry, Provenance, Summary
from agentstated.archive.session import Session
from agentstated.archive.sink import StoreSink
from agentstated.archive.state import State, default_main
from agentstated.archive.writer import Writer
from benchmarks import inputs
from benchmarks.measuring import Targets, measure
from tests.rig.product import EXECUTABLE, Cli
from tests.rig.servers import Minio
from tests.rig.wire import Wire

ID = str(uuid.UUID(int=1))
LAYOUT = Layout("/home/a/.claude/projects/-w", config="/home/a/.claude", work="/w", home="/home/a")


def write_session(store, tree, paths, calls, whole):
    """Each call adds a line to one of 500 files. The session holds those, or else the `whole` tree."""
    now, sink, main = time.time() - 3 * calls - 60, StoreSink(store), default_main(ID)
    writer = Writer(sink, Codec(), ID, State(), Provenance("host", "bench"), clock=lambda: now)

    def entry(kind, data, before=0):
        pieces = tuple(writer.packer.add(data[at : at + MAX_PIECE]) for at in range(0, len(data), MAX_PIECE))
        return Entry(kind, 0o644, int((now - 1) * 1e9), size=before + len(data), pieces=pieces, created=whole)

    def line(kind, content, age):
        when = datetime.fromtimestamp(now - age, UTC).isoformat()
        fields = {"type": kind, "uuid": str(uuid.uuid4()), "sessionId": ID, "timestamp": when}
        return json.dumps(fields | {"message": {"role": kind, "content": content}}).encode() + b"\n"

    names = [f"work/{path.relative_to(tree)}" for path in paths]
    held = zip(names, paths, strict=True) if whole else ()
    files = {name: entry("artifact", path.read_bytes()) for name, path in held}
    files[main] = entry("transcript", line("user", "Begin.", 0.5))
    bases = {"work": Base("nothing" if whole else "listing")}
    writer.commit(Changes(LAYOUT, files=files, bases=bases), Summary(spoken=now))
    for number in range(1, calls + 1):
        now, call, index = now + 3, f"toolu_{number}", number * 7 % min(len(paths), 500)
        is_first = names[index] not in writer.state.files
        originals = {names[index]: entry("artifact", paths[index].read_bytes())} if is_first else {}
        inputs.append(paths[index], b"# %d\n" % number)
        use = {"type": "tool_use", "id": call, "name": "Bash", "input": {"command": f"edit {number}"}}
        result = {"type": "tool_result", "tool_use_id": call, "content": f"output of {number}\n" * 60}
        said = line("assistant", [use], 2) + line("user", [result], 0.1)
        changes = Changes(
            files={names[index]: entry("artifact", paths[index].read_bytes())},
            appended={main: entry("transcript", said, writer.state.files[main].size)},
            originals=originals,
        )
        writer.commit(changes, Summary(spoken=now, call=call), close=number == calls)
        if due(writer.state, closing=number == calls):
            writer.adopt(compact(Session(store, Codec(), ID).objects, sink, writer.state.copy()))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, default=10_000)
    parser.add_argument("--checkpoints", type=int, default=2000)
    parser.add_argument("--delay", type=float, default=0.03)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--whole", action="store_true", help="the session holds the whole tree, with no base")
    args, targets = parser.parse_args(), Targets()
    with tempfile.TemporaryDirectory() as name, Minio(Path(name, "minio")) as minio:
        bucket, cli, tree, checkout = (
            minio.bucket(),
            Cli(name, None),
            Path(name, "tree"),
            Path(name, "checkout"),
        )
        with patch.dict("os.environ", bucket.aws_env), Wire(bucket, args.delay) as wire:
            paths = inputs.copy_sources(tree, args.files)
            checkout.mkdir()
            if not args.whole:
                shutil.copytree(tree, checkout, dirs_exist_ok=True)
            write_session(bucket.store(), tree, paths, args.checkpoints, args.whole)
            env = cli.environment(wire.env | {"HOME": Path(name, "home"), "CLAUDE_CONFIG_DIR": None})

            def timed(title, most, command, between=()):
                runs = []
                for _ in range(args.runs):
                    if between:
                        measure([EXECUTABLE, *between], env, cwd=checkout)
                    wire.clear()
                    runs.append(measure([EXECUTABLE, *command], env, cwd=checkout))
                targets.add(title, statistics.median(run.seconds for run in runs), "s", most=most)
                targets.add("  its CPU time", statistics.median(run.cpu for run in runs), "s")
                targets.add("  its requests", len(wire.requests))

            late, middle, path = args.checkpoints - 10, args.checkpoints // 2, paths[7].relative_to(tree)
            head = ["restore", ID, "--here"]
            timed("rewind by 10 calls", 1, ["rewind", ID, "--here", "--before", late], head)
            timed("rewind by half", 1, ["rewind", ID, "--here", "--before", middle], head)
            timed("cat --at", 1, ["cat", ID, path, "--at", middle])
            timed("blame", 1, ["blame", path, "--session", ID])
            timed("blame, with no session named", 1, ["blame", path])
            timed("fork --count 10", 3, ["fork", ID, "--before", middle, "--count", 10])
    return targets.report()


if __name__ == "__main__":
    sys.exit(main())
