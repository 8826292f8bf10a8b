"""Compare two checkpoints of a session, or two sessions. With neither, the last checkpoint's changes.

examples:
  agentstated diff latest --from 2027-01-31T14:30
  agentstated diff 3f2a --from 12 --at 40 --path src
  agentstated diff 3f2a 9c41 --stat
"""

import re
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable

from agentstated.archive.session import Session
from agentstated.archive.state import State
from agentstated.cli import selection, terminal
from agentstated.errors import Exit, UsageError
from agentstated.review import diffs
from agentstated.review.diffs import Change, Patch
from agentstated.settings import Settings
from agentstated.spool.overlay import open_archive

_COLOURS: dict[str, terminal.Style] = {"+": "green", "-": "red", "@": "cyan"}
_MARKED = re.compile(r"^[-+@].*", re.MULTILINE)


def configure(parser: ArgumentParser) -> None:
    selection.add_session(parser)
    parser.add_argument("other", metavar="OTHER", nargs="?", help="a second session, to which --at applies")
    parser.add_argument("--from", dest="start", metavar="WHEN", help="the first side's checkpoint or time")
    parser.add_argument(
        "--path", action="append", default=[], help="only this file or folder; may be repeated"
    )
    parser.add_argument("--stat", action="store_true", help="one line for each file")
    parser.add_argument("--json", action="store_true", help="an array with an object for each file")


def run(args: Namespace, settings: Settings) -> int:
    comparison = diffs.compare(*_sides(args, settings))
    patches = comparison.patches(comparison.changes(args.path))
    if args.json:
        terminal.print_json([_record(change, patch, args.stat) for change, patch in patches])
    elif args.stat:
        if rows := [
            (c.status, f"+{p.added} -{p.removed}" * bool(p.text), c.path, p.note) for c, p in patches
        ]:
            terminal.print_table(("CHANGE", "LINES", "PATH", ""), rows)
    else:
        _print(patches)
    return Exit.OK


def _sides(args: Namespace, settings: Settings) -> tuple[Session, State, Session, State]:
    archive = open_archive(settings)
    first = second = archive.find(args.session, args.workspace)
    if args.other is not None:
        if args.branch:
            raise UsageError("--branch is ambiguous with two sessions: give checkpoints to --from and --at")
        second = archive.find(args.other, args.workspace)
    end = selection.checkpoint(second, args)
    if args.other is None and args.start is None:
        earlier = first.history(end)[:-1]
        return first, first.state(earlier[-1]) if earlier else State(), second, second.state(end)
    # A bare number or a time is looked up on the branch of --at, and a full id on its own.
    named = args.other is not None or any(args.start.startswith(f"{run}.") for run in first.lineage.runs)
    start = first.at(args.start, None if named else args.branch or end.writer, args.workspace)
    return first, first.state(start), second, second.state(end)


def _record(change: Change, patch: Patch, stat: bool) -> dict[str, object]:
    return {
        "path": change.path,
        "stored": change.stored,
        "kind": change.kind,
        "status": change.status,
        "size_before": change.before.size if change.before else None,
        "size_after": change.after.size if change.after else None,
        "added": patch.added,
        "removed": patch.removed,
        "note": patch.note,
    } | ({} if stat else {"patch": patch.text})


def _print(patches: Iterable[tuple[Change, Patch]]) -> None:
    for change, patch in patches:
        path = terminal.safe(change.path)
        print(
            terminal.paint(
                f"{change.status} {path}" + terminal.safe(f": {patch.note}") * bool(patch.note), "bold"
            )
        )
        if patch.text:
            print(f"--- a{path}" if change.before else "--- /dev/null")
            print(f"+++ b{path}" if change.after else "+++ /dev/null")
        text = terminal.safe(patch.text, lines=True)
        if sys.stdout.isatty():
            text = _MARKED.sub(lambda line: terminal.paint(line[0], _COLOURS[line[0][0]]), text)
        print(text, end="")
