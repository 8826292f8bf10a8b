"""Remove text from every checkpoint, branch and seal of sessions. It cannot be undone.

The text comes from a file, one text a line, so that it is in no shell history and no process list.
It exits with 3 if something that may hold the text had to stay.

examples:
  agentstated redact --all --detected --dry-run
  agentstated redact 3f2a --text-from leaked.txt
"""

import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

from agentstated.archive.maintenance import inventory
from agentstated.archive.session import UNREADABLE
from agentstated.cli import terminal
from agentstated.errors import Exit, RefusedError, UsageError
from agentstated.jobs.redact import Redactor, Report
from agentstated.settings import MIB, Settings
from agentstated.spool import overlay

_SHORTEST = 4
_LONGEST = 16 << 10


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("sessions", metavar="SESSION", nargs="*", help="an id, a unique start, or `latest`")
    parser.add_argument("--all", action="store_true", help="every session in the store")
    parser.add_argument("--workspace", metavar="NAME", help="whose `latest`; other workspaces are refused")
    what = parser.add_mutually_exclusive_group(required=True)
    what.add_argument(
        "--text-from", metavar="FILE", help="remove each line of this file; - is standard input"
    )
    what.add_argument("--detected", action="store_true", help="remove whatever masking's rules find today")
    parser.add_argument("--dry-run", action="store_true", help="show where it is, and change nothing")
    parser.add_argument("--yes", action="store_true", help="do not ask")
    parser.add_argument("--json", action="store_true", help="print an array, with an object for each session")


def run(args: Namespace, settings: Settings) -> int:
    if bool(args.sessions) == args.all or (args.all and args.workspace):
        raise UsageError("name one or more SESSIONs, or give --all; see `agentstated redact --help`")
    if not (args.dry_run or args.yes or sys.stdin.isatty()):
        raise UsageError("this cannot be undone: add --yes to go ahead, or --dry-run to see what would go")
    redactor = Redactor(settings, None if args.detected else _read_texts(args.text_from))
    seen = overlay.with_spool(redactor.archive, settings)
    named = [inventory.find(seen, name, args.workspace).id for name in args.sessions]
    sessions = list(seen.ids()) if args.all else list(dict.fromkeys(named))
    reports, status = _each(redactor, sessions, args, change=args.yes and not args.dry_run)
    if not (args.yes or args.dry_run) and (sessions := [report.id for report in reports if report.found]):
        print("Remove all of this for good? [y/N] ", end="", file=sys.stderr, flush=True)
        if sys.stdin.readline().strip().lower() not in ("y", "yes"):
            raise RefusedError("nothing was removed")
        reports, later = _each(redactor, sessions, args, change=True)
        status = status or later
    if args.json:
        terminal.print_json([report for report in reports if report.found or report.unopened_seals])
    if not any(report.found for report in reports):
        terminal.warn("nothing was found")
    elif not args.dry_run:
        versions = "a versioned bucket's old versions, " if settings.store.startswith("s3://") else ""
        terminal.warn(
            f"not erased: {versions}backups, exports, forks, other hosts' state directories, and the copies "
            "in containers and folders. Revoke any credential that was found"
        )
    return status


def _each(
    redactor: Redactor, sessions: list[str], args: Namespace, *, change: bool
) -> tuple[list[Report], Exit]:
    reports, status = [], Exit.OK
    for session in sessions:
        try:
            reports.append(report := redactor.redact(session) if change else redactor.scan(session))
        except (*UNREADABLE, RefusedError) as error:
            if len(sessions) == 1:
                raise
            terminal.warn(f"session {session} was not redacted: {error}")
            status = Exit.PARTIAL
            continue
        if report.found and not args.json:
            print(f"{terminal.safe(session)}  {'redacted' if change else 'found'}:")
            rows = [
                (o.path, o.part, ", ".join(o.what), o.checkpoints, o.first_checkpoint) for o in report.found
            ]
            terminal.print_table(("PATH", "IN", "WHAT", "CHECKPOINTS", "FIRST"), rows, "  ")
        if report.live:
            terminal.warn(f"session {session} is open: a running container stores its own copy again")
        if report.unopened_seals:
            terminal.warn(
                f"session {session} has {report.unopened_seals} seals that this host cannot open: "
                "run this on a host with their key too"
            )
            status = Exit.PARTIAL
    return reports, status


def _read_texts(file: str) -> dict[bytes, str]:
    try:
        with sys.stdin.buffer if file == "-" else Path(file).open("rb") as source:
            data = source.read(16 * MIB + 1)
    except OSError as error:
        # The name is not echoed: the likeliest mistake is to give the text in its place.
        raise UsageError(f"cannot read the file after --text-from: {error.strerror}") from None
    if len(data) > 16 * MIB:
        raise UsageError("the file after --text-from is over 16 MiB; check that it is the right file")
    texts = {}
    for number, line in enumerate(data.removeprefix(b"\xef\xbb\xbf").splitlines(), 1):
        if text := line.strip():
            if not _SHORTEST <= len(text) <= _LONGEST or not text.strip(b"*"):
                raise UsageError(
                    f"line {number} of the texts must have {_SHORTEST} to {_LONGEST} bytes, not all *"
                )
            texts[text] = f"line {number}"
    if not texts:
        raise UsageError("the file after --text-from holds no text")
    return texts
