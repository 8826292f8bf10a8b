"""Wait until a container has ended and the store has its end, and print each session's id on a line.

The container may be gone already. The daemon or `run` must capture it, on this state directory.
It exits with 3 if what was stored is incomplete, 4 if there was no session, and 124 at the timeout.

examples:
  agentstated wait my-container
  agentstated wait "$id" --timeout 10m --json
"""

from argparse import ArgumentParser, Namespace

from agentstated.cli import terminal
from agentstated.errors import Exit, NotFoundError
from agentstated.jobs.wait import wait
from agentstated.settings import Settings
from agentstated.units import parse_duration


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("container", metavar="CONTAINER", help="a name or an id; of a name, its last holder")
    parser.add_argument("--timeout", metavar="TIME", help="give up after this long, such as 30s")
    parser.add_argument("--allow-empty", action="store_true", help="a container with no session is no error")
    parser.add_argument("--json", action="store_true", help="print an object, with each session's digest")


def run(args: Namespace, settings: Settings) -> int:
    text = args.timeout
    timeout = None if text is None else parse_duration(f"{text}s" if text[-1:].isdigit() else text)
    ending = wait(settings, args.container, timeout)
    if args.json:
        terminal.print_json(ending)
    else:
        for session in ending.sessions:
            print(terminal.safe(session.id))
    if not ending.complete:
        terminal.warn(f"what is stored of {ending.name} is incomplete: see `agentstated show` and the log")
    elif not (ending.sessions or args.allow_empty):
        raise NotFoundError(f"{ending.name} had no session; --allow-empty accepts that")
    return Exit.OK if ending.complete else Exit.PARTIAL
