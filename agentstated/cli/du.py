"""Show the space that each workspace and each session takes in the store, largest first.

examples:
  agentstated du
  agentstated du --workspace my-project
"""

from argparse import ArgumentParser, Namespace
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain

from agentstated.archive import names
from agentstated.archive.archive import Archive
from agentstated.archive.maintenance import inventory
from agentstated.archive.maintenance.inventory import SessionListing
from agentstated.archive.names import Point
from agentstated.archive.parallel import ahead
from agentstated.archive.session import UNREADABLE
from agentstated.cli import terminal
from agentstated.cli.tenants import EachStore
from agentstated.errors import NotFoundError
from agentstated.settings import Settings
from agentstated.units import format_size

_NO_WORKSPACE = "(damaged, removed or still arriving)"


@dataclass(frozen=True)
class _Session:
    id: str
    size: int
    objects: int
    pinned: bool


@dataclass
class _Workspace:
    workspace: str
    size: int = 0
    sessions: list[_Session] = field(default_factory=list)


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("--workspace", metavar="NAME", help="only this workspace")
    parser.add_argument("--json", action="store_true", help="print the sizes in bytes")


def run(args: Namespace, settings: Settings) -> int:
    stores = EachStore(settings, lambda own: _workspaces(own, args.workspace))
    found = sorted(chain.from_iterable(stores), key=lambda workspace: -workspace.size)
    for workspace in found:
        workspace.sessions.sort(key=lambda session: -session.size)
    total = sum(workspace.size for workspace in found)
    if args.json:
        terminal.print_json({"size": total, "workspaces": found})
        return stores.exit_code
    rows: list[tuple[str, int, str]] = []
    for workspace in found:
        sessions = workspace.sessions
        rows.append((format_size(workspace.size), sum(s.objects for s in sessions), workspace.workspace))
        rows += (
            (format_size(s.size), s.objects, f"  {s.id}" + (" (pinned)" if s.pinned else ""))
            for s in sessions
        )
    rows.append((format_size(total), sum(s.objects for w in found for s in w.sessions), "total"))
    terminal.print_table(("SIZE", "OBJECTS", "WORKSPACE / SESSION"), rows)
    return stores.exit_code


def _workspaces(settings: Settings, workspace_name: str | None) -> list[_Workspace]:
    archive = Archive.from_settings(settings)
    wanted = None if workspace_name is None else names.workspace_key(workspace_name)
    workspaces: dict[str, _Workspace] = {}
    # One header for each workspace is enough to learn its name.
    samples: dict[str, tuple[str, Point]] = {}
    for key, head, row in ahead(_measure, (h for h in inventory.list_store(archive) if not h.emptied)):
        if wanted in (None, key):
            workspace = workspaces.setdefault(key, _Workspace(workspace_name or key or _NO_WORKSPACE))
            workspace.size += row.size
            workspace.sessions.append(row)
            if head and wanted is None:
                samples[key] = (row.id, head)
    if wanted and not workspaces:
        raise NotFoundError(f"there is no session in workspace {workspace_name}: `agentstated du` lists them")

    def name(key: str) -> None:
        session, head = samples[key]
        with suppress(*UNREADABLE):
            workspaces[key].workspace = archive.session(session).header(head).provenance.workspace

    list(ahead(name, samples))
    return list(workspaces.values())


def _measure(listing: SessionListing) -> tuple[str, Point | None, _Session]:
    row = _Session(listing.id, sum(listing.sizes.values()), len(listing.sizes), bool(listing.pins))
    with suppress(*UNREADABLE):
        if listing.units:
            return listing.units[0].workspace, listing.units[0].head, row
    return "", None, row
