"""Browse sessions in a read-only viewer. It listens on loopback, and prints a link that holds its token.

examples:
  agentstated web
  agentstated web --port 8377     then, from another machine: ssh -L 8377:127.0.0.1:8377 HOST
"""

import contextlib
import signal
from argparse import ArgumentParser, Namespace

from agentstated.cli import terminal
from agentstated.errors import Exit, UsageError
from agentstated.settings import Settings
from agentstated.spool.overlay import open_archive


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("--workspace", metavar="NAME", help="with tenants: browse the store that has it")
    parser.add_argument("--port", metavar="N", type=int, default=0, help="default: any free port")


def run(args: Namespace, settings: Settings) -> int:
    from agentstated.web.app import make_app
    from agentstated.web.server import Server

    if not 0 <= args.port < 1 << 16:
        raise UsageError(f"--port takes 0 to 65535, not {args.port}")
    with Server(make_app(open_archive(settings), settings), args.port) as server:
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        with contextlib.suppress(KeyboardInterrupt):
            print(server.url, flush=True)
            terminal.warn("open this link in a browser; Ctrl-C stops the viewer")
            server.serve_forever()
    return Exit.OK
