"""List sessions, newest first.

examples:
  agentstated ls
  agentstated ls --workspace api --since 2d
  agentstated ls --tag run=4711 --json
"""

import heapq
import os
from argparse import ArgumentParser, Namespace

from agentstated import config
from agentstated.agents.names import NAMES
from agentstated.cli import filters, terminal
from agentstated.cli.tenants import EachStore
from agentstated.daemon.systemd import SERVICE_DIR
from agentstated.errors import Error, StoreError
from agentstated.review.catalog import Catalog, Row
from agentstated.review.naming import short_workspaces
from agentstated.settings import Settings
from agentstated.spool.overlay import open_archive
from agentstated.units import format_size

SHOWN = 50


def configure(parser: ArgumentParser) -> None:
    filters.add_filters(parser)
    parser.add_argument("--agent", choices=NAMES, help="only this agent's sessions")
    amount = parser.add_mutually_exclusive_group()
    amount.add_argument("--limit", metavar="N", type=filters.count, help=f"the newest N (default: {SHOWN})")
    amount.add_argument("--all", action="store_true", help="every session")
    parser.add_argument("--json", action="store_true", help="an array of every session, unless --limit")


def run(args: Namespace, settings: Settings) -> int:
    if settings.store.startswith(SERVICE_DIR + "/") and _is_closed(SERVICE_DIR):
        raise StoreError(f"the store {settings.store} is the system service's: run `sudo agentstated ls`")
    limit = args.limit or (None if args.all or args.json else SHOWN)

    def list_store(own: Settings) -> tuple[Catalog, list[Row]]:
        catalog = Catalog(open_archive(own), own, filters.Counter("reading"))
        tags = dict(args.tag)
        return catalog, catalog.rows(
            args.workspace, tags, args.since, args.until, limit, refresh=args.refresh, agent=args.agent
        )

    listed = list(stores := EachStore(settings, list_store))
    catalogs = [catalog for catalog, _ in listed]
    found = list(heapq.merge(*(rows for _, rows in listed), key=lambda row: (row.time, row.id), reverse=True))
    rows, known = found[:limit], sum(len(catalog.ids) for catalog in catalogs)
    narrowed = (
        any(value is not None for value in (args.workspace, args.since, args.until, args.agent)) or args.tag
    )
    if args.json:
        terminal.print_json(rows)
    elif rows:
        heading = ("SESSION", "LAST ACTIVITY", "STATE", "SIZE", "BRANCHES", "AGENT", "WORKSPACE", "TITLE")
        names = short_workspaces(row.workspace for row in rows)
        terminal.print_table(heading, (_cells(row, names[row.workspace]) for row in rows))
        if (rows != found or any(catalog.truncated for catalog in catalogs)) and not args.limit:
            counted = all(catalog.whole for catalog in catalogs) and not narrowed
            more = f"{known - len(rows)} more" if counted else "the rest"
            terminal.warn(f"these are the newest {len(rows)}; --all lists {more}")
    elif not stores.exit_code:
        where = "any store" if settings.tenants else settings.store
        terminal.warn("no session matches" if known else f"there is no session in {where} yet")
    if undecided := sum(len(catalog.undecided) for catalog in catalogs):
        terminal.warn(f"the tags of {undecided} sessions cannot be read: `agentstated ls` says why")
    if not known and (advice := service_advice(settings)):
        terminal.warn(advice)
    return stores.exit_code


def _cells(row: Row, workspace: str) -> tuple[object, ...]:
    states: list[str] = [row.state]
    if row.state == "live" and (row.gaps or row.lost):
        states.append("incomplete")
    if row.pending:
        states.append("pending")
    if row.pinned:
        states.append("pinned")
    return (
        row.id,
        filters.local_time(row.last_activity),
        ",".join(states),
        "" if row.problem else format_size(row.size),
        row.branches,
        row.agent,
        workspace,
        row.problem or row.title,
    )


def service_advice(settings: Settings) -> str | None:
    """How to reach a system service's sessions, for one who has looked in their own default store."""
    # The service's folder is private, so only the folder itself can be seen.
    if settings.store != config.load(os.devnull, env=_places()).store or not os.path.lexists(SERVICE_DIR):
        return None
    flags = f"--state-dir {SERVICE_DIR}/state"
    if os.path.lexists(config.SYSTEM_FILE):
        flags += f" --config {config.SYSTEM_FILE}"
    if not _system_names_store():
        flags += f" --store {SERVICE_DIR}/store"
    return f"a system service keeps its own store: try `sudo agentstated ls {flags}`"


def _is_closed(folder: str) -> bool:
    return os.path.isdir(folder) and not os.access(folder, os.X_OK)


def _system_names_store() -> bool:
    try:
        return config.load(config.SYSTEM_FILE, env={}).store != config.load(os.devnull, env={}).store
    except Error:
        return False


def _places() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if not name.startswith(config.PREFIX)}
