"""Run a command with a private engine in DOCKER_HOST, and then remove the engine."""

import argparse
import os
import signal
import subprocess
import sys

from tests.rig.engine import KINDS, PrivateEngine, lacking

parser = argparse.ArgumentParser(prog="scripts/with-engine", description=__doc__)
parser.add_argument("--kind", choices=KINDS, default="docker")
parser.add_argument("--inside", choices=["root", "user"], help="run it on the engine's own host, as whom")
parser.add_argument("--check", action="store_true", help="only say whether this machine can start one")
parser.add_argument("command", nargs=argparse.REMAINDER)
options = parser.parse_args()
if reason := lacking(options.kind):
    sys.exit(f"no private engine can be started: {reason}")
if options.check:
    sys.exit()
if not options.command:
    parser.error("a command is needed")

with PrivateEngine(options.kind) as engine:
    prefix = engine.prefix(as_user=options.inside == "user") if options.inside else []
    # Ctrl-C reaches the command too, which may need the engine while it stops.
    signal.signal(signal.SIGINT, lambda *_: None)
    sys.exit(subprocess.call([*prefix, *options.command], env=os.environ | engine.env))
