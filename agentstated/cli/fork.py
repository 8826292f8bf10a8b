"""Make new sessions from any moment of one, and print each new id on a line. It needs no container.

examples:
  agentstated fork 3f2a --before 41 --count 5
  agentstated run --workspace trial --restore "$(agentstated fork 3f2a --workspace trial)" -- ...
"""

from argparse import ArgumentParser, Namespace

from agentstated import config
from agentstated.archive.archive import Archive
from agentstated.archive.sink import StoreSink
from agentstated.cli import selection, terminal
from agentstated.errors import Exit, UsageError
from agentstated.restore.fork import fork
from agentstated.settings import Settings
from agentstated.spool.overlay import with_spool

MOST = 1000


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("session", metavar="SESSION", help="an id, a unique start of one, or `latest`")
    selection.add_moment(parser)
    parser.add_argument("--workspace", metavar="NAME", help="where the forks go (default: the session's own)")
    parser.add_argument("--from-workspace", metavar="NAME", help="whose `latest`, if not that of --workspace")
    parser.add_argument("--count", metavar="N", type=int, default=1, help="how many to make")


def run(args: Namespace, settings: Settings) -> int:
    if not 1 <= args.count <= MOST:
        raise UsageError(f"--count takes a number from 1 to {MOST:,}, not {args.count}")
    stored = Archive.from_settings(settings)
    archive, source = with_spool(stored, settings), args.from_workspace
    if args.session == "latest" and source is None and args.workspace and archive.latest(args.workspace):
        source = args.workspace
    session = selection.find(settings, args.session, source)
    moment = selection.moment(session, args, source)
    for doubt in moment.doubts:
        terminal.warn(doubt)
    sink, host = StoreSink(stored.store), config.host_id(settings)
    for new in fork(session, moment, sink, host, args.workspace, args.count):
        print(new, flush=True)
    return Exit.OK
