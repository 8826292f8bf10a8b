"""Capture a container or a folder once. Exits 0 only when the store has acknowledged all of it.

examples:
  agentstated sync my-container
  agentstated sync --root / --tag run=42 --retain 14d --include 'reports/**'
  agentstated sync --claude-dir ~/.claude --match '*my-project*'
  agentstated sync --leftovers-from leftovers.tar
"""

import os
import signal
from argparse import ArgumentParser, Namespace

from msgspec.structs import replace

from agentstated import logs
from agentstated.cli import capturing, terminal
from agentstated.errors import Exit, NotFoundError, UsageError
from agentstated.jobs import sync
from agentstated.jobs.job import NO_SESSION
from agentstated.settings import Settings
from agentstated.units import format_size

# With --leftovers, what a signal leaves of the deadline.
_CANCELLED = 2.0


def configure(parser: ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("container", nargs="?", metavar="CONTAINER", help="running or stopped")
    source.add_argument("--root", metavar="DIR", help="a folder to treat as a container's /")
    source.add_argument(
        "--claude-dir", "--codex-dir", metavar="DIR", help="import the sessions of a config directory"
    )
    source.add_argument("--leftovers-from", metavar="FILE", help="store what --leftovers wrote")
    parser.add_argument(
        "--match", metavar="GLOB", help="with --claude-dir: only these ids or project folders"
    )
    parser.add_argument("--workspace", metavar="NAME", help="the workspace of a folder's sessions")
    parser.add_argument(
        "--newer-than", metavar="FILE", help="with --root: only sessions written to since this file was"
    )
    parser.add_argument(
        "--within", metavar="DIR", help="with --root: only sessions that worked in this folder"
    )
    capturing.add_options(parser)
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(args: Namespace, settings: Settings) -> int:
    if args.match and not args.claude_dir:
        raise UsageError("--match goes with --claude-dir")
    if not args.root and (args.newer_than, args.within) != (None, None):
        raise UsageError("--newer-than and --within go with --root")
    if args.workspace and args.container:
        raise UsageError("--workspace is for a folder: a container has the label agentstated.workspace")
    if args.leftovers_from is not None:
        return _store_leftovers(args, settings)
    options, deadline = capturing.options(args, settings), capturing.deadline(args)
    if args.newer_than is not None:
        options = replace(options, written_since_ns=os.stat(args.newer_than).st_mtime_ns)
    deadline.start()
    # The uploader would log the outage that the error's one line reports.
    logs.default_level = "error"
    if args.leftovers:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: deadline.cut(_CANCELLED))
    with capturing.open_job(args, settings, options, deadline) as job:
        if args.container:
            outcome = sync.sync_container(job, args.container)
        elif args.claude_dir:
            outcome = sync.import_sessions(job, args.claude_dir, args.workspace, args.match or "*")
        else:
            outcome = sync.sync_root(job, args.root or "", args.workspace, args.within)
    if args.json:
        terminal.print_json(outcome)
    else:
        for session in outcome.sessions:
            print(terminal.safe(f"stored {session.id}: {session.files} files, {format_size(session.size)}"))
    job.warn_of_losses()
    if not (outcome.sessions or outcome.errors or args.allow_empty):
        source = args.container or args.root or args.claude_dir
        source = f"{source} that fits --match" if args.match else source
        raise NotFoundError(f"{NO_SESSION} in {source}; --allow-empty accepts that")
    return Exit.OK if outcome.complete else Exit.PARTIAL


def _store_leftovers(args: Namespace, settings: Settings) -> int:
    from agentstated.spool import export as spool_export
    from agentstated.spool.lookup import one_store
    from agentstated.stores.factory import open_store

    if args.tag or args.retain or args.include or args.mask_env or args.workspace:
        raise UsageError("leftovers are stored as they were captured: --leftovers-from takes no more options")
    gained = spool_export.store_from(args.leftovers_from, open_store(one_store(settings)))
    if args.json:
        terminal.print_json({"sessions": [{"id": s, "objects": count} for s, count in gained.items()]})
    else:
        for session, count in gained.items():
            print(terminal.safe(f"stored {session}: {count} new objects"))
    return Exit.OK
