"""Delete sessions, or a whole workspace, from the store and from this host. It cannot be undone.

examples:
  agentstated rm 3f2a 91c0
  agentstated rm --workspace my-project --dry-run
"""

import sys
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from dataclasses import dataclass

from agentstated.archive import names
from agentstated.archive.archive import Archive
from agentstated.archive.maintenance import inventory, removal
from agentstated.archive.maintenance.inventory import Holding, Part
from agentstated.archive.maintenance.removal import Deletion, Remover
from agentstated.archive.parallel import ahead
from agentstated.cli import terminal
from agentstated.errors import DamagedError, Exit, NewerFormatError, NotFoundError, RefusedError, UsageError
from agentstated.review import catalog
from agentstated.settings import Settings
from agentstated.spool import files as spool_files
from agentstated.spool import overlay
from agentstated.state import ledger
from agentstated.units import format_size


@dataclass(frozen=True)
class _Target:
    deletion: Deletion
    # False if another workspace's branch stays.
    whole: bool
    # Why it takes --force.
    objection: str | None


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
        found = {h.id: h for h in _mentioning(seen, names.workspace_key(args.workspace))}
    now = time.time() if args.dry_run or not found else inventory.store_time(archive.store)
    workspace = None if args.sessions else names.workspace_key(args.workspace)
    targets = [target for holding in found.values() if (target := _target(holding, workspace, now))]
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
        _delete(archive, settings, targets, now)
    if args.json:
        terminal.print_json(
            [{"id": t.deletion.session, "size": t.deletion.size, "whole": t.whole} for t in targets]
        )
        return Exit.OK
    for target in targets:
        what = ("" if target.whole else "this workspace's part of ") + terminal.safe(target.deletion.session)
        print(f"{'would remove' if args.dry_run else 'removed'} {what} ({format_size(target.deletion.size)})")
    return Exit.OK


def _mentioning(archive: Archive, workspace: str) -> Iterator[Holding]:
    for holding in inventory.holdings(archive):
        try:
            marks = holding.session.marks if holding.named(names.ROLLUPS) else holding.times
        except (DamagedError, NewerFormatError) as error:
            terminal.warn(f"cannot tell whose session {holding.id} is: {error}")
            continue
        if any((p := names.point(name)) and p.start and p.start.workspace == workspace for name in marks):
            yield holding


def _target(holding: Holding, workspace: str | None, now: float) -> _Target | None:
    try:
        parts = holding.parts
    except (DamagedError, NewerFormatError):
        return _Target(removal.of_everything(holding), True, "unreadable")
    chosen: list[Part] = [part for part in parts if workspace in (None, part.workspace)]
    if workspace and not chosen:
        return None
    writers = {writer for part in chosen for writer in part.writers}
    whole = len(chosen) == len(parts)
    deletion = removal.of_everything(holding, writers) if whole else removal.of_writers(holding, writers)
    live = any(part.live(now) for part in chosen)
    return _Target(deletion, whole, "pinned" if holding.pins else "live" if live else None)


def _confirm(workspace: str, targets: list[_Target]) -> None:
    size = format_size(sum(target.deletion.size for target in targets))
    what = f"every session of workspace {terminal.safe(workspace)} ({len(targets)}, {size})"
    if not sys.stdin.isatty():
        raise UsageError(f"this deletes {what}: add --yes to go ahead")
    print(f"Delete {what}? [y/N] ", end="", file=sys.stderr, flush=True)
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise RefusedError("nothing was deleted")


def _delete(archive: Archive, settings: Settings, targets: list[_Target], now: float) -> None:
    remover, deletions = Remover(archive.store, now), [target.deletion for target in targets]
    remover.check(deletions[0].session)
    # Local copies go first: once the store has none, running this again would not find the session.
    whole = [target.deletion.session for target in targets if target.whole]
    ledger.forget(settings, whole)
    spool_files.forget(spool_files.root(settings.state_dir, settings.store), whole)
    ids = [deletion.session for deletion in deletions]
    try:
        list(ahead(remover.delete, deletions, 8))
    finally:
        catalog.forget(settings, ids)
    dead = {(deletion.session, writer) for deletion in deletions for writer in deletion.writers}
    archive.store.delete([h.key for h in removal.all_hints(archive.store) if (h.session, h.writer) in dead])
