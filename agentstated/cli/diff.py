"""Compare two checkpoints of a session, or two sessions. With neither, the last checkpoint's changes.

examples:
  agentstated diff latest --base | git apply
  agentstated diff latest --from 2027-01-31T14:30
  agentstated diff 3f2a --from 12 --at 40 --path src
  agentstated diff 3f2a 9c41 --stat
"""

import posixpath
import re
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable

from agentstated.archive.session import Session
from agentstated.archive.state import State
from agentstated.cli import selection, terminal
from agentstated.errors import Exit, UsageError
from agentstated.paths import within
from agentstated.review import diffs
from agentstated.review.diffs import Change, Patch
from agentstated.settings import Settings

_COLOURS: dict[str, terminal.Style] = {"+": "green", "-": "red", "@": "cyan"}
_MARKED = re.compile(r"^[-+@].*", re.MULTILINE)


def configure(parser: ArgumentParser) -> None:
    selection.add_session(parser)
    parser.add_argument("other", metavar="OTHER", nargs="?", help="a second session, to which --at applies")
    parser.add_argument(
        "--base", action="store_true", help="against what the session started from, as a git patch"
    )
    parser.add_argument("--from", dest="start", metavar="WHEN", help="the first side's checkpoint or time")
    parser.add_argument(
        "--path", action="append", default=[], help="only this file or folder; may be repeated"
    )
    parser.add_argument("--stat", action="store_true", help="one line for each file")
    parser.add_argument("--json", action="store_true", help="an array with an object for each file")


def run(args: Namespace, settings: Settings) -> int:
    if args.base:
        return _against_base(args, settings)
    comparison = diffs.compare(*_sides(args, settings))
    _report(comparison.patches(comparison.changes(args.path)), args)
    return Exit.OK


def _against_base(args: Namespace, settings: Settings) -> int:
    from agentstated.review.base_diff import against_base
    from agentstated.review.git_patch import git_patch

    if args.other is not None or args.start is not None:
        raise UsageError("--base is the first side, so it cannot go with --from or a second session")
    session, point = selection.chosen(args, settings)
    state = session.state(point)
    found = against_base(session, state, args.path)
    comparison, changes = found.comparison, found.comparison.changes()
    flaws = {"left out, since the version before is not stored": found.unknown}
    if args.json or args.stat:
        _report(comparison.patches(changes), args)
    else:
        flaws["left out, since prune has thinned them"] = [
            c.path for c in changes if comparison.is_thinned(c)
        ]
        outside = [change.path for change in changes if not within(change.path, found.top)]
        terminal.warn_of(f"left out, since they lie outside {found.top} (--stat lists them)", outside)
        changes = [c for c in changes if within(c.path, found.top) and not comparison.is_thinned(c)]
        for change, (old, new) in zip(changes, comparison.contents(changes), strict=True):
            data = git_patch(posixpath.relpath(change.path, found.top), change.before, change.after, old, new)
            if sys.stdout.isatty():
                print(_coloured(data.decode(errors="backslashreplace")), end="")
            else:
                sys.stdout.buffer.write(data)
        masked = [c.path for c in changes if any(entry and entry.masked for entry in (c.before, c.after))]
        terminal.warn_of("these hold masks in place of credentials", masked)
    sys.stdout.flush()
    terminal.warn_of(
        "changed since the version stored here", [state.layout.absolute(stored) for stored in state.lagging]
    )
    for note in found.notes:
        terminal.warn(note)
    for what, paths in flaws.items():
        terminal.warn_of(what, paths)
    return Exit.PARTIAL if any(flaws.values()) else Exit.OK


def _report(patches: Iterable[tuple[Change, Patch]], args: Namespace) -> None:
    if args.json:
        terminal.print_json([_record(change, patch, args.stat) for change, patch in patches])
    elif args.stat:
        if rows := [
            (c.status, f"+{p.added} -{p.removed}" if p.text else "", c.path, p.note) for c, p in patches
        ]:
            terminal.print_table(("CHANGE", "LINES", "PATH", ""), rows)
    else:
        _print(patches)


def _sides(args: Namespace, settings: Settings) -> tuple[Session, State, Session, State]:
    first = second = selection.find(settings, args.session, args.workspace)
    if args.other is not None:
        if args.branch:
            raise UsageError("--branch is ambiguous with two sessions: give checkpoints to --from and --at")
        second = selection.find(settings, args.other, args.workspace)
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
        note = terminal.safe(f": {patch.note}") if patch.note else ""
        print(terminal.paint(f"{change.status} {path}{note}", "bold"))
        if patch.text:
            print(f"--- a{path}" if change.before else "--- /dev/null")
            print(f"+++ b{path}" if change.after else "+++ /dev/null")
        print(_coloured(patch.text), end="")


def _coloured(patch: str) -> str:
    text = terminal.safe(patch, lines=True)
    return (
        _MARKED.sub(lambda line: terminal.paint(line[0], _COLOURS[line[0][0]]), text)
        if sys.stdout.isatty()
        else text
    )
