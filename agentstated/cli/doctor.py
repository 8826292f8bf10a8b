"""Check the keys, the store, the disks, inotify, the daemon, the engine, and the access to each container.

It writes, reads and deletes one small object in the store, and runs nothing in any container.
It exits with 0 if nothing failed, warnings or not, and otherwise with the first failure's code:
5 for the store or a disk, 6 for the engine, 8 for a private key, 2 for a public one, 1 for the daemon.

examples:
  agentstated doctor
  agentstated doctor --store-only --store s3://my-bucket/agents
"""

from argparse import ArgumentParser, Namespace
from itertools import chain

from agentstated.cli import terminal
from agentstated.daemon import doctor
from agentstated.errors import Exit
from agentstated.settings import Settings

_COLOURS: dict[str, terminal.Style] = {"ok": "green", "warning": "yellow", "failed": "red"}


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("--store-only", action="store_true", help="check only the store and the keys")
    parser.add_argument("--json", action="store_true", help="print an array of the checks")


def run(args: Namespace, settings: Settings) -> int:
    done = []
    for check in chain(doctor.of_store(settings), () if args.store_only else doctor.of_host(settings)):
        done.append(check)
        if not args.json:
            result = terminal.paint(f"{check.result:8}", _COLOURS[check.result])
            print(result, terminal.safe(f"{check.name}: {check.detail}"), flush=True)
    if args.json:
        terminal.print_json(done)
    if failures := [check for check in done if check.exit_code]:
        terminal.warn(f"these checks failed: {', '.join(check.name for check in failures)}")
        return failures[0].exit_code
    return Exit.OK
