"""Put a session's transcript, memory and files into a container, this checkout, or a folder.

Nothing is overwritten that exists nowhere else. The exit code is 3 if something could not be restored.

examples:
  agentstated restore latest my-container
  agentstated restore 3f2a --here
  agentstated restore 3f2a --to ./recovered --at 2027-01-31T14:30
  agentstated restore --tag run=4711 --to ./ci --path 'reports/**'
  agentstated restore 3f2a my-container --only transcript,memory --dry-run
"""

import gc
from argparse import ArgumentParser, Namespace
from dataclasses import replace

from agentstated.archive.records import KINDS, Kind
from agentstated.cli import restoring, selection, terminal
from agentstated.errors import UsageError
from agentstated.paths import absolute
from agentstated.restore.restorer import RestoreOptions, restore
from agentstated.settings import Settings


def configure(parser: ArgumentParser) -> None:
    selection.add_session(parser, tags=True)
    parser.add_argument("container", metavar="CONTAINER", nargs="?", help="running, created or stopped")
    parser.add_argument("--here", action="store_true", help="into the current folder and your own home")
    parser.add_argument("--to", metavar="DIR", help="into a folder that stands for a container's /")
    parser.add_argument("--only", metavar="KINDS", help=f"some of {','.join(KINDS)}")
    parser.add_argument(
        "--path", metavar="GLOB", action="append", default=[], help="with --to, only these files"
    )
    parser.add_argument("--force", action="store_true", help="replace conflicting files, after saving them")
    parser.add_argument("--unseal", action="store_true", help="put masked credentials back, in any workspace")
    parser.add_argument("--dry-run", action="store_true", help="show what would change, and change nothing")
    parser.add_argument("--workdir", metavar="DIR", help="the agent's working directory in the target")
    parser.add_argument("--user", metavar="USER[:GROUP]", help="who will run the agent in the target")
    parser.add_argument("--json", action="store_true", help="print the whole report as JSON")


def run(args: Namespace, settings: Settings) -> int:
    if sum(map(bool, (args.container, args.to, args.here))) != 1:
        raise UsageError("name a container, or give --here or --to DIR; see `agentstated restore --help`")
    if args.path and not args.to:
        raise UsageError("--path goes with --to DIR: an agent cannot go on from a part of its session")
    if args.here and (args.workdir or args.user):
        raise UsageError("--here means this folder and this user, so it cannot go with --workdir or --user")
    if args.workdir is not None and not absolute(args.workdir):
        raise UsageError(f"--workdir takes an absolute path in the target, not {args.workdir!r}")
    # A plan is many small records that all live until the end, so looking for cycles among them is wasted.
    gc.set_threshold(200_000)
    options = RestoreOptions(
        force=args.force,
        dry_run=args.dry_run,
        only=_kinds(args.only),
        unseal=args.unseal,
        workdir=absolute(args.workdir) or "",
        user=args.user or "",
    )
    target = restoring.target(args, settings)
    session = selection.find(settings, args.session, target.workspace, args.tag)
    moment = selection.moment(session, args, target.workspace)
    if args.path:
        options = replace(options, omit=selection.unmatched(session.state(moment.point), args.path))
    with target.open(options) as to, terminal.Progress("restoring") as progress:
        report = restore(
            settings, session, moment, to.container, to.fs, to.options, progress.update, to.image
        )
    return restoring.print_report(report, args, to.container, "Would restore" if args.dry_run else "Restored")


def _kinds(text: str | None) -> frozenset[Kind]:
    named = set(KINDS) if text is None else {name.strip() for name in text.split(",")}
    if unknown := sorted(named.difference(KINDS)):
        raise UsageError(f"--only takes some of {','.join(KINDS)}, not {unknown[0]!r}")
    return frozenset(kind for kind in KINDS if kind in named)
