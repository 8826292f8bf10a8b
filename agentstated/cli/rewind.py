"""Put a session's conversation and files back to just before a tool call, in a container or this checkout.

The present is saved first, and the command that brings it back is printed. What was changed while no session
ran is left alone. If the rewind cannot be exact, it says why, changes nothing and exits 3.

examples:
  agentstated rewind latest my-container --before 41
  agentstated rewind 3f2a --here --at 2027-01-31T14:30
"""

import gc
from argparse import ArgumentParser, Namespace

from agentstated.cli import restoring, selection, terminal
from agentstated.errors import Exit, UsageError
from agentstated.restore.options import RestoreOptions
from agentstated.restore.rewind import rewind
from agentstated.runtimes.procfs.host_processes import host_processes
from agentstated.settings import Settings


def configure(parser: ArgumentParser) -> None:
    selection.add_session(parser)
    parser.add_argument("container", metavar="CONTAINER", nargs="?", help="running or stopped")
    parser.add_argument("--here", action="store_true", help="in the current folder and your own home")
    parser.add_argument("--force", action="store_true", help="go ahead even if it cannot be exact")
    parser.add_argument("--unseal", action="store_true", help="put masked credentials back, in any workspace")
    parser.add_argument("--dry-run", action="store_true", help="show what would change, and change nothing")
    parser.add_argument("--json", action="store_true", help="print the whole report as JSON")


def run(args: Namespace, settings: Settings) -> int:
    if bool(args.container) == args.here:
        raise UsageError("name a container, or give --here; see `agentstated rewind --help`")
    if args.at is None and args.before is None:
        raise UsageError("say how far back to go, with --before CALL or --at WHEN")
    # A plan is many small records that all live until the end, so looking for cycles among them is wasted.
    gc.set_threshold(200_000)
    target = restoring.target(args, settings)
    session = selection.find(settings, args.session, target.workspace)
    moment = selection.moment(session, args, target.workspace)
    options = RestoreOptions(force=args.force, dry_run=args.dry_run, unseal=args.unseal)
    with target.open(options) as to, terminal.Progress("rewinding") as progress:
        running = host_processes if args.here else None
        report = rewind(
            settings, session, moment, to.container, to.fs, to.options, progress.update, to.image, running
        )
    code = restoring.print_report(report, args, to.container, "Would rewind" if report.dry_run else "Rewound")
    if report.dry_run and not args.dry_run:
        terminal.warn("the rewind cannot be exact, so nothing was changed; --force goes ahead")
        return Exit.PARTIAL
    return code
