"""Capture a container or a folder once. Exits 0 only when the store has acknowledged all of it.

examples:
  agentstated sync my-container
  agentstated sync --root / --tag run=42 --retain 14d --include 'reports/**'
  agentstated sync --claude-dir ~/.claude --match '*my-project*'
  agentstated sync --leftovers-from leftovers.tar
"""

import os
import signal
import time
from argparse import ArgumentParser, Namespace
from contextlib import ExitStack, suppress

import msgspec
from msgspec.structs import replace

from agentstated import logs
from agentstated.capture.options import CaptureOptions
from agentstated.capture.result import CaptureResult
from agentstated.capture.scope import Globs
from agentstated.cli import capturing, terminal
from agentstated.errors import Exit, NoDaemonError, NotFoundError, RefusedError, UsageError
from agentstated.jobs.deadline import Deadline, limit
from agentstated.paths import within
from agentstated.runtimes.access import Access
from agentstated.runtimes.folder import FolderAccess, folder_container
from agentstated.settings import Settings
from agentstated.spool.destination import Destination
from agentstated.state.ledger import Ledgers
from agentstated.units import format_size

_CLAIM_WAIT = 60.0
# With --leftovers, what a signal leaves of the deadline.
_CANCELLED = 2.0


def configure(parser: ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("container", nargs="?", metavar="CONTAINER", help="running or stopped")
    source.add_argument("--root", metavar="DIR", help="a folder to treat as a container's /")
    source.add_argument("--claude-dir", metavar="DIR", help="import the sessions of a config directory")
    source.add_argument("--leftovers-from", metavar="FILE", help="store what --leftovers wrote")
    parser.add_argument(
        "--match", metavar="GLOB", help="with --claude-dir: only these ids or project folders"
    )
    parser.add_argument("--workspace", metavar="NAME", help="the workspace of a folder's sessions")
    capturing.add_options(parser)
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(args: Namespace, settings: Settings) -> int:
    if args.match and not args.claude_dir:
        raise UsageError("--match goes with --claude-dir")
    if args.workspace and args.container:
        raise UsageError("--workspace is for a folder: a container has the label agentstated.workspace")
    if args.leftovers_from is not None:
        return _store_leftovers(args, settings)
    options, budget = capturing.options(args, settings), capturing.budget(args)
    budget.start()
    # The uploader would log the outage that the error's one line reports.
    logs.default_level = "error"
    if args.leftovers:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: budget.cut(_CANCELLED))
    with ExitStack() as stack, terminal.Progress("storing") as progress:
        pipeline = stack.enter_context(capturing.open_pipeline(settings, budget))
        account = stack.enter_context(capturing.accounting(args, pipeline, options))
        access, options = _open(args, pipeline, options)
        stack.enter_context(access)
        capturing.warn_of_unset(options, access.container)
        if delegated := _claim_or_delegate(stack, pipeline, access, options, budget):
            account.outcome = delegated
            capturing.flush_daemon(pipeline, delegated, budget)
        else:
            follower = capturing.follower(pipeline, access, options, budget, progress)
            try:
                follower.once(limit(budget.read_by))
            finally:
                account.outcome = follower.outcome()
            follower.compact(limit(budget.read_by))
            capturing.flush(pipeline, budget, progress)
            follower.confirm()
    outcome = account.outcome
    if args.json:
        terminal.print_json(outcome)
    else:
        for session in outcome.sessions:
            print(terminal.safe(f"stored {session.id}: {session.files} files, {format_size(session.size)}"))
    capturing.warn_of_losses(replace(outcome, left_alone=0) if args.claude_dir else outcome)
    if not outcome.sessions and not args.allow_empty:
        source = args.container or args.root or args.claude_dir
        source = f"{source} that fits --match" if args.match else source
        raise NotFoundError(f"found no session of Claude Code in {source}; --allow-empty accepts that")
    return Exit.OK if outcome.complete else Exit.PARTIAL


def _store_leftovers(args: Namespace, settings: Settings) -> int:
    from agentstated.spool import export as spool_export
    from agentstated.stores.factory import open_store

    if args.tag or args.retain or args.include or args.mask_env or args.workspace:
        raise UsageError("leftovers are stored as they were captured: --leftovers-from takes no more options")
    gained = spool_export.store_from(args.leftovers_from, open_store(settings))
    if args.json:
        terminal.print_json({"sessions": [{"id": s, "objects": count} for s, count in gained.items()]})
    else:
        for session, count in gained.items():
            print(terminal.safe(f"stored {session}: {count} new objects"))
    return Exit.OK


def _open(args: Namespace, pipeline: Destination, options: CaptureOptions) -> tuple[Access, CaptureOptions]:
    if args.container:
        from agentstated.agents.registry import is_agent_process
        from agentstated.runtimes.factory import open_runtime

        return capturing.attach(
            open_runtime(pipeline.host, is_agent_process), args.container, pipeline.settings
        ), options
    folder = os.path.realpath(os.path.expanduser(args.root or args.claude_dir or ""))
    if not (args.root or args.claude_dir) or not os.path.isdir(folder):
        raise NotFoundError(f"there is no folder {args.root or args.claude_dir!r}: check the path")
    container = folder_container(folder, args.workspace, pipeline.host)
    if args.claude_dir:
        options = replace(options, root="/", claude_dir=folder, match=args.match or "*", everything=False)
        return FolderAccess("/", container), options
    include = (*options.include, *_from_here(options.include, folder))
    return FolderAccess(folder, container), replace(options, root=folder, include=include)


def _from_here(globs: tuple[str, ...], root: str) -> list[str]:
    """A job means its own directory by a relative glob, wherever its agent worked."""
    here = os.getcwd()
    if here == root or not within(here, root):
        return []
    return Globs(globs, "/" + os.path.relpath(here, root)).absolute


def _claim_or_delegate(
    stack: ExitStack, pipeline: Destination, access: Access, options: CaptureOptions, budget: Deadline
) -> CaptureResult | None:
    """Take the container's claim, or else have the daemon that holds it do the reading."""
    ledgers, began = Ledgers(pipeline.ledgers, access.container.id), time.monotonic()
    while (claim := ledgers.claim()) is None:
        with suppress(NoDaemonError):
            answer = capturing.ask_daemon(
                pipeline,
                limit(budget.read_by),
                ask="sync",
                container=access.container.id,
                options=msgspec.to_builtins(options),
                recipients=pipeline.codec.recipients,
            )
            if answer.get("outcome"):
                return msgspec.convert(answer["outcome"], CaptureResult)
        if time.monotonic() >= (limit(budget.read_by) or began + _CLAIM_WAIT):
            raise RefusedError(
                f"another agentstated is capturing {access.container.name}: try again when it ends"
            )
        time.sleep(0.05)
    stack.callback(os.close, claim)
    return None
