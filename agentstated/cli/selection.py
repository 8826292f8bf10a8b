"""The arguments that choose a session and a moment in it."""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Sequence

from agentstated.agents.timeline import Moment, find_moment
from agentstated.archive.layout import unescape
from agentstated.archive.names import Point, escape_id
from agentstated.archive.session import UNREADABLE, Session
from agentstated.archive.state import State
from agentstated.cli import filters, terminal
from agentstated.errors import NotFoundError, UsageError
from agentstated.settings import Settings
from agentstated.spool.overlay import open_archive


def add_session(parser: ArgumentParser, *, moment: bool = True, tags: bool = False) -> None:
    """With `tags`, --tag may stand in for SESSION."""
    what = "an id or the start of one, a title, a container, or `latest`"
    parser.add_argument("session", metavar="SESSION", nargs="?" if tags else None, help=what)
    parser.set_defaults(tag=[])
    if tags:
        parser.add_argument(
            "--tag",
            metavar="KEY=VALUE",
            type=filters.tag,
            action="append",
            help="the newest session with this tag",
        )
    parser.add_argument("--workspace", metavar="NAME", help="whose `latest`; other workspaces are refused")
    if moment:
        add_moment(parser)


def add_moment(parser: ArgumentParser) -> None:
    parser.add_argument("--branch", metavar="B", help="a branch that `show` lists (default: the newest)")
    parser.add_argument(
        "--at", metavar="WHEN", help="a checkpoint, a time such as 2027-01-31T14:30, or an age"
    )
    parser.add_argument("--before", metavar="CALL", help="just before a tool call, by its id or number")


def find(
    settings: Settings,
    reference: str | None,
    workspace: str | None,
    tags: Sequence[tuple[str, str]] = (),
    warn: Callable[[str], None] = terminal.warn,
) -> Session:
    """By id, or else by title or container, which takes a listing of the store."""
    archive = open_archive(settings)
    if reference is None and not tags:
        raise UsageError("name a SESSION, or give --tag")
    if reference is not None and not tags:
        try:
            return archive.find(reference, workspace)
        except (NotFoundError, UsageError) as error:
            if reference == "latest" or (isinstance(error, UsageError) and _fits_an_id(reference)):
                raise

    from agentstated.review import naming
    from agentstated.review.catalog import Catalog

    rows = Catalog(archive, settings, filters.Counter("reading")).rows(workspace, dict(tags))
    if reference not in (None, "latest"):
        starting = [row for row in rows if tags and row.id.startswith(reference or "")]
        rows = starting or list(filter(None, [naming.named(reference or "", rows)]))
    if not rows:
        what = " ".join(filter(None, (reference, *(f"with the tag {key}={value}" for key, value in tags))))
        raise NotFoundError(
            f"there is no session {what[:200]} in {archive.store.url}: `agentstated ls` lists them"
        )
    if len(rows) > 1 and reference != "latest":
        warn(f"{len(rows)} sessions match; this is the newest, {rows[0].id}")
    return archive.session(rows[0].id)


def id_or_reference(settings: Settings, reference: str, workspace: str | None) -> str:
    """For a command that also takes a session that is too damaged to be found."""
    try:
        return find(settings, reference, workspace).id
    except (NotFoundError, *UNREADABLE):
        return reference


def _fits_an_id(reference: str) -> bool:
    try:
        return bool(escape_id(reference))
    except UsageError:
        return not reference


def full_workspace(settings: Settings, name: str) -> str:
    """The workspace that `ls` shows under this name."""
    from agentstated.cli.tenants import EachStore
    from agentstated.review import naming
    from agentstated.review.catalog import Catalog

    if not naming.may_be_short(name):
        return name
    listed = EachStore(settings, lambda own: Catalog(open_archive(own), own).rows())
    return naming.full_workspace(name, [row for rows in listed for row in rows])


def chosen(args: Namespace, settings: Settings) -> tuple[Session, Point]:
    session = find(settings, args.session, args.workspace, args.tag)
    return session, checkpoint(session, args)


def moment(session: Session, args: Namespace, workspace: str | None) -> Moment:
    return find_moment(session, args.at, args.before, args.branch, workspace)


def checkpoint(session: Session, args: Namespace) -> Point:
    """For a command that reads: the moment's checkpoint, with a warning if that is only close to it."""
    found = moment(session, args, args.workspace)
    for doubt in found.doubts:
        terminal.warn(doubt)
    return found.point


def unmatched(state: State, globs: Sequence[str]) -> frozenset[str]:
    """The stored paths that none of these `--path` patterns covers. Some file must match."""
    if not globs:
        return frozenset()
    from agentstated.capture.scan.globs import Globs

    layout = state.layout
    wanted = Globs(tuple(globs), unescape(layout.work) or "/")
    wanted.check()
    kept = {p for p, entry in state.files.items() if wanted.match(layout.absolute(p), entry.type == "dir")}
    if not kept:
        raise NotFoundError(
            f"no stored file matches {' or '.join(globs)}: `agentstated show --files` lists them"
        )
    others = (p for p in (*state.deleted, *state.skipped) if not wanted.match(layout.absolute(p)))
    return frozenset(state.files.keys() - kept).union(others)
