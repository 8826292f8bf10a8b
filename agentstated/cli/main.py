"""The entry point. Only the chosen command's module is imported, which keeps start-up short.

A command's module has a docstring for its help, `configure(parser)` and `run(args, settings) -> int`.
An option whose `dest` is "set:NAME" overrides the setting NAME.
"""

import argparse
import os
import signal
import sys
from collections.abc import Collection, Sequence
from importlib import import_module
from typing import NoReturn

from agentstated.cli import terminal
from agentstated.errors import Error, Exit, UsageError

COMMANDS = {
    "daemon": "capture every agent container on this host",
    "status": "show what the daemon is doing; exit 0 only when it is healthy",
    "sync": "capture a container or a folder once",
    "restore": "put a session into a container or a folder",
    "rewind": "put conversation and files back to just before a tool call",
    "fork": "make new sessions from any moment of one",
    "run": "create, restore, start, capture and remove a container",
    "sidecar": "restore and capture the volumes of a Kubernetes pod, from inside it",
    "ls": "list sessions",
    "show": "describe a session and its files",
    "log": "print a session's conversation",
    "grep": "search sessions",
    "cat": "print a stored file",
    "diff": "compare two checkpoints or two sessions",
    "export": "write a session as a tar, a zip or a web page",
    "web": "browse sessions in a read-only viewer",
    "verify": "check every digest and the chain of checkpoints",
    "du": "show what workspaces and sessions take up",
    "prune": "apply the retention policy",
    "rm": "delete a session or a workspace",
    "redact": "remove text or detected credentials from stored sessions",
    "pin": "keep a session from being pruned",
    "keygen": "make a key for encryption",
    "doctor": "check the engine, the host and the store",
    "completion": "print a completion script for a shell",
}

_EXAMPLES = """examples:
  agentstated daemon                       capture into the default local store
  agentstated ls                           see what has been kept
  agentstated restore latest my-container  then run `claude --resume` in it
  agentstated COMMAND --help               a command's options and examples"""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}; see `{self.prog} --help`")


def build_parser(loaded: Collection[str]) -> argparse.ArgumentParser:
    """Only the commands in `loaded` get their options."""
    parser = _Parser(
        prog="agentstated",
        description="Keeps the state of Claude Code agents when their containers go.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="store_true", help="print the version and exit")
    _add_settings(parser)
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", title="commands")
    for name, summary in COMMANDS.items():
        command = commands.add_parser(
            name,
            help=summary,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
            add_help=name in loaded,
        )
        if name in loaded:
            module = import_module(f"agentstated.cli.{name}")
            command.description = module.__doc__
            module.configure(command)
            _add_settings(command)
    return parser


def _add_settings(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("settings", argument_default=argparse.SUPPRESS)
    group.add_argument("--store", dest="set:store", metavar="URL", help="s3://bucket/prefix, or a folder")
    group.add_argument("--state-dir", dest="set:state_dir", metavar="DIR", help="the spool and caches")
    group.add_argument("--access", dest="set:access", metavar="WAY", help="auto, direct or exec")
    group.add_argument("--config", metavar="FILE", help="the TOML file of settings")


def _run(argv: Sequence[str]) -> int:
    parser = build_parser(())
    chosen, rest = parser.parse_known_args(argv)
    if chosen.version:
        from importlib.metadata import version

        print("agentstated", version("agentstated"))
        return Exit.OK
    if chosen.command is None:
        if rest:
            parser.error(f"unrecognized arguments: {' '.join(rest)}")
        parser.print_help()
        return Exit.USAGE
    args = build_parser({chosen.command}).parse_args(argv)

    from agentstated import config

    args.config = getattr(args, "config", None)
    args.overrides = {name[4:]: value for name, value in vars(args).items() if name.startswith("set:")}
    settings = config.load(args.config, args.overrides)
    if args.command in ("daemon", "doctor", "run") or getattr(args, "container", None):
        from agentstated.runtimes.factory import join_rootless_engine

        join_rootless_engine()
    if settings.tenants:
        from agentstated.cli.tenants import narrow

        settings = narrow(args, settings)
    code: int = import_module(f"agentstated.cli.{args.command}").run(args, settings)
    return code


def main(argv: Sequence[str] | None = None) -> int:
    try:
        try:
            return int(_run(sys.argv[1:] if argv is None else argv))
        finally:
            sys.stdout.flush()
    except Error as error:
        terminal.warn(str(error))
        return int(error.exit_code)
    except BrokenPipeError:
        # Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except OSError as error:
        terminal.warn(f"{error.filename}: {error.strerror}" if error.filename else str(error))
        return int(Exit.FAILED)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
