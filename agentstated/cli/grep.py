"""Search the latest files and conversation of every session for some text. Exit 1 if none has it.

examples:
  agentstated grep 'connection refused'
  agentstated grep -il migration --workspace api --since 7d
  agentstated grep TODO --kind artifact --session 3f2a
"""

import heapq
from argparse import ArgumentParser, Namespace

from agentstated.archive.records import KINDS
from agentstated.cli import filters, selection, terminal
from agentstated.cli.tenants import EachStore
from agentstated.errors import Exit
from agentstated.review.search import Match, Results, has_index, search
from agentstated.settings import Settings
from agentstated.spool.overlay import open_archive

_PROBLEMS_SHOWN = 10
_NEWEST = 100


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("pattern", metavar="PATTERN", help="literal text, unless -E")
    parser.add_argument("-E", "--regex", action="store_true", help="PATTERN is a regular expression")
    parser.add_argument("-i", "--ignore-case", action="store_true", help="match either case")
    parser.add_argument("-l", "--files-with-matches", action="store_true", help="name each file once")
    parser.add_argument("--kind", choices=KINDS, action="append", default=[], help="only this kind of file")
    parser.add_argument("--session", action="append", default=[], help="only this session")
    filters.add_filters(parser)
    parser.add_argument("--limit", metavar="N", type=filters.count, help="print at most N matches")
    parser.add_argument("--everything", action="store_true", help="fetch and scan large and binary files too")
    parser.add_argument("--json", action="store_true", help="an array with an object for each match")


def _search(args: Namespace, settings: Settings, newest: int | None = None) -> Results:
    archive = open_archive(settings)
    return search(
        archive,
        settings,
        args.pattern,
        ignore_case=args.ignore_case,
        regex=args.regex,
        workspace=args.workspace,
        tags=dict(args.tag),
        since=args.since,
        until=args.until,
        kinds=args.kind,
        sessions=[selection.find(settings, reference, args.workspace).id for reference in args.session],
        per_file=1 if args.files_with_matches else None,
        limit=args.limit,
        everything=args.everything,
        refresh=args.refresh,
        newest=newest,
        on_progress=filters.Counter("reading"),
    )


def run(args: Namespace, settings: Settings) -> int:
    early = _print_newest(args, settings)
    found = list(stores := EachStore(settings, lambda own: _search(args, own)))
    dated = ([(results.rows[match.session].time, match) for match in results.matches] for results in found)
    matches = [match for _, match in heapq.merge(*dated, key=lambda pair: -pair[0])][: args.limit]
    if args.json:
        terminal.print_json(matches)
    else:
        for match in matches:
            if match not in early:
                print(_line(match, args.files_with_matches))
    for results in found:
        _report(results)
    partial = any(results.problems for results in found)
    return stores.exit_code or (Exit.PARTIAL if partial else Exit.OK if matches else Exit.FAILED)


def _print_newest(args: Namespace, settings: Settings) -> set[Match]:
    """A first search has every session to fetch, so the hits in the newest few are printed ahead."""
    narrowed = args.session or args.workspace or args.tag or args.until is not None
    if args.json or narrowed or len(settings.stores()) > 1 or has_index(open_archive(settings), settings):
        return set()
    matches = _search(args, settings, _NEWEST).matches
    for match in matches:
        print(_line(match, args.files_with_matches), flush=True)
    return set(matches)


def _line(match: Match, name_only: bool) -> str:
    session = f"{match.session}@{match.branch}" if match.branch else match.session
    name = terminal.paint(terminal.safe(session), "yellow")
    name += ":" + terminal.paint(terminal.safe(match.path), "magenta")
    return name if name_only else f"{name}:{match.line}:{terminal.safe(match.text, lines=True)}"


def _report(results: Results) -> None:
    if results.unindexed:
        terminal.warn(f"searched without the index, which is slower ({results.unindexed})")
    if omitted := results.omitted:
        counts = ", ".join(f"{count} {reason}" for reason, count in sorted(omitted.items()))
        advice = "; --everything scans large and binary ones" if omitted.keys() - {"thinned"} else ""
        terminal.warn(f"files not searched: {counts}{advice}")
    for session, problem in list(results.problems.items())[:_PROBLEMS_SHOWN]:
        terminal.warn(f"{session} was not searched in full: {problem}")
    if (more := len(results.problems) - _PROBLEMS_SHOWN) > 0:
        terminal.warn(f"nor were {more} more sessions")
