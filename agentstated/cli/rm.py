"""Delete sessions, or a whole workspace, from the store and from this host. It cannot be undone.

examples:
  agentstated rm 3f2a 91c0
  agentstated rm --workspace my-project --dry-run
"""

import sys
import time
from argparse import ArgumentParser, Namespace

from agentstated.archive.archive import Archive
from agentstated.archive.maintenance import inventory
from agentstated.cli import terminal
from agentstated.errors import Exit, NotFoundError, RefusedError, UsageError
from agentstated.jobs import remove
from agentstated.jobs.remove import Target
from agentstated.settings import Settings
from agentstated.spool import overlay
from agentstated.units import format_size


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("sessions", metavar="SESSION", nargs="*", help="an id, a unique start, or `latest`")
    parser.add_argument("--workspace", metavar="NAME", help="with no SESSION, all of its sessions")
    parser.add_argument("--force", action="store_true", help="live, pinned and damaged sessions too")
    parser.add_argument("--yes", action="store_true", help="do not ask before deleting a workspace")
    parser.add_argument("--dry-run", action="store_true", help="print what would go and change nothing")
    parser.add_argument("--json", action="store_true", help="print an array, with an object for each session")


def run(args: Namespace, settings: Settings) -> int:
    if not args.sessions and not args.workspace:
        raise UsageError("name a SESSION, or a workspace with --workspace; see `agentstated rm --help`")
    archive = Archive.from_settings(settings)
    # What is still in the spool gets its tombstone too, since it may be on its way.
    seen = overlay.with_spool(archive, settings)
    if args.sessions:
        found = {h.id: h for h in (inventory.find(seen, name, args.workspace) for name in args.sessions)}
    else:
        found = {h.id: h for h in remove.in_workspace(seen, args.workspace, terminal.warn)}
    now = time.time() if args.dry_run or not found else inventory.store_time(archive.store)
    workspace = None if args.sessions else args.workspace
    targets = [target for listing in found.values() if (target := remove.plan(listing, workspace, now))]
    if not targets:
        raise NotFoundError(f"there is no session in workspace {args.workspace}: `agentstated du` lists them")
    for target in targets:
        if target.objection and not args.force:
            raise RefusedError(
                f"session {target.deletion.session} is {target.objection}, so nothing was deleted: "
                "add --force to delete it anyway"
            )
    if not args.dry_run:
        if workspace and not args.yes:
            _confirm(args.workspace, targets)
        remove.remove_sessions(archive, settings, targets, now)
        remove.remove_hints(archive, targets)
    if args.json:
        terminal.print_json(
            [{"id": t.deletion.session, "size": t.deletion.size, "whole": t.whole} for t in targets]
        )
        return Exit.OK
    for target in targets:
        what = ("" if target.whole else "this workspace's part of ") + terminal.safe(target.deletion.session)
        print(f"{'would remove' if args.dry_run else 'removed'} {what} ({format_size(target.deletion.size)})")
    return Exit.OK


def _confirm(workspace: str, targets: list[Target]) -> None:
    size = format_size(sum(target.deletion.size for target in targets))
    what = f"every session of workspace {terminal.safe(workspace)} ({len(targets)}, {size})"
    if not sys.stdin.isatty():
        raise UsageError(f"this deletes {what}: add --yes to go ahead")
    print(f"Delete {what}? [y/N] ", end="", file=sys.stderr, flush=True)
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise RefusedError("nothing was deleted")
