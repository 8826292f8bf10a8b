"""The arguments that choose a session and a moment in it."""

from argparse import ArgumentParser, Namespace

from agentstated.archive.names import Point
from agentstated.archive.session import Session
from agentstated.settings import Settings
from agentstated.spool.overlay import open_archive


def add_session(parser: ArgumentParser, *, moment: bool = True) -> None:
    parser.add_argument("session", metavar="SESSION", help="an id, a unique start of one, or `latest`")
    parser.add_argument("--workspace", metavar="NAME", help="whose `latest`; other workspaces are refused")
    if moment:
        parser.add_argument("--branch", metavar="B", help="a branch that `show` lists (default: the newest)")
        parser.add_argument("--at", metavar="WHEN", help="a checkpoint, or a time such as 2027-01-31T14:30")


def chosen(args: Namespace, settings: Settings) -> tuple[Session, Point]:
    session = open_archive(settings).find(args.session, args.workspace)
    return session, session.at(args.at, args.branch, args.workspace)
