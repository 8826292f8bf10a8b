"""The arguments that choose a session and a moment in it."""

from argparse import ArgumentParser, Namespace

from agentstated.agents.timeline import Moment, find_moment
from agentstated.archive.names import Point
from agentstated.archive.session import Session
from agentstated.cli import terminal
from agentstated.settings import Settings
from agentstated.spool.overlay import open_archive


def add_session(parser: ArgumentParser, *, moment: bool = True) -> None:
    parser.add_argument("session", metavar="SESSION", help="an id, a unique start of one, or `latest`")
    parser.add_argument("--workspace", metavar="NAME", help="whose `latest`; other workspaces are refused")
    if moment:
        add_moment(parser)


def add_moment(parser: ArgumentParser) -> None:
    parser.add_argument("--branch", metavar="B", help="a branch that `show` lists (default: the newest)")
    parser.add_argument("--at", metavar="WHEN", help="a checkpoint, or a time such as 2027-01-31T14:30")
    parser.add_argument("--before", metavar="CALL", help="just before a tool call, by its id or number")


def chosen(args: Namespace, settings: Settings) -> tuple[Session, Point]:
    session = open_archive(settings).find(args.session, args.workspace)
    return session, checkpoint(session, args)


def moment(session: Session, args: Namespace, workspace: str | None) -> Moment:
    return find_moment(session, args.at, args.before, args.branch, workspace)


def checkpoint(session: Session, args: Namespace) -> Point:
    """For a command that reads: the moment's checkpoint, with a warning if that is only close to it."""
    found = moment(session, args, args.workspace)
    for doubt in found.doubts:
        terminal.warn(doubt)
    return found.point
