"""Make new sessions from any moment of one, and print each new id on a line. It needs no container.

examples:
  agentstated fork 3f2a --before 41 --count 5
  agentstated run --workspace trial --restore "$(agentstated fork 3f2a --workspace trial)" -- ...
"""

from argparse import ArgumentParser, Namespace

from agentstated.cli import selection, terminal
from agentstated.errors import Exit
from agentstated.jobs.fork import make_forks, source_workspace
from agentstated.settings import Settings


def configure(parser: ArgumentParser) -> None:
    parser.add_argument(
        "session", metavar="SESSION", help="an id or its start, a title, a container, or `latest`"
    )
    selection.add_moment(parser)
    parser.add_argument("--workspace", metavar="NAME", help="where the forks go (default: the session's own)")
    parser.add_argument("--from-workspace", metavar="NAME", help="whose `latest`, if not that of --workspace")
    parser.add_argument("--count", metavar="N", type=int, default=1, help="how many to make")


def run(args: Namespace, settings: Settings) -> int:
    source = source_workspace(settings, args.session, args.from_workspace, args.workspace)
    session = selection.find(settings, args.session, source)
    moment = selection.moment(session, args, source)
    for doubt in moment.doubts:
        terminal.warn(doubt)
    for new in make_forks(settings, session, moment, args.workspace, args.count):
        print(new, flush=True)
    return Exit.OK
