"""Add up the tokens of every session. A message that forks and branches share counts once.

examples:
  agentstated usage
  agentstated usage --by day --since 2w
"""

from argparse import ArgumentParser, Namespace
from typing import get_args

from msgspec.structs import astuple

from agentstated.agents.events import Tokens
from agentstated.archive.archive import Archive
from agentstated.cli import filters, terminal
from agentstated.cli.tenants import EachStore
from agentstated.errors import Exit
from agentstated.review.catalog import Catalog
from agentstated.review.naming import short_workspaces
from agentstated.review.usage import Grouping, Use, usage
from agentstated.settings import Settings
from agentstated.spool.overlay import open_archive


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("--by", choices=get_args(Grouping), default="workspace", help="default: workspace")
    when = "such as 2027-01-31T14:30, or an age such as 2w"
    parser.add_argument("--since", metavar="WHEN", type=filters.moment, help=f"from this time on, {when}")
    parser.add_argument("--json", action="store_true", help="an array with an object for each row")


def run(args: Namespace, settings: Settings) -> int:
    def list_store(own: Settings) -> list[tuple[Archive, str]]:
        archive = open_archive(own)
        return [
            (archive, row.id)
            for row in Catalog(archive, own, filters.Counter("listing")).rows(since=args.since)
        ]

    stores = EachStore(settings, list_store)
    uses, problems = usage(
        [each for found in stores for each in found], args.by, args.since, filters.Counter("reading")
    )
    if args.json:
        terminal.print_json(
            [{args.by: use.key, "messages": use.messages, "tokens": use.tokens} for use in uses]
        )
    else:
        names = short_workspaces(use.key for use in uses) if args.by == "workspace" else {}
        total = Use("total", sum(use.messages for use in uses), sum((use.tokens for use in uses), Tokens()))
        terminal.print_table(
            (args.by.upper(), "MESSAGES", "INPUT", "OUTPUT", "CACHE READ", "CACHE WRITE"),
            [
                (names.get(use.key, use.key), *(f"{n:,}" for n in (use.messages, *astuple(use.tokens))))
                for use in (*uses, total)
            ],
        )
    for session, problem in problems.items():
        terminal.warn(f"{session} was not counted in full: {problem}")
    return stores.exit_code or (Exit.PARTIAL if problems else Exit.OK)
