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

_GROUPS = {
    "capture": {
        "daemon": "capture every agent container on this host",
        "run": "create, restore, start, capture and remove a container",
        "wait": "wait until a container has ended and its end is stored",
        "sync": "capture a container or a folder once",
        "sidecar": "restore and capture the volumes of a Kubernetes pod, from inside it",
    },
    "go back": {
        "restore": "put a session into a container or a folder",
        "rewind": "put conversation and files back to just before a tool call",
        "fork": "make new sessions from any moment of one",
    },
    "find and read": {
        "ls": "list sessions",
        "grep": "search sessions",
        "show": "describe a session and its files",
        "log": "print a session's conversation",
        "cat": "print a stored file",
        "diff": "show what a session changed, or compare two",
        "blame": "name the tool call that last changed each line of a file",
        "usage": "add up tokens by workspace, model or day",
        "export": "write a session as a tar, a zip or a web page",
        "web": "browse sessions in a read-only viewer",
    },
    "look after the store": {
        "verify": "check every digest and the chain of checkpoints",
        "du": "show what workspaces and sessions take up",
        "prune": "apply the retention policy",
        "pin": "keep a session from being pruned",
        "copy": "copy sessions to another store",
        "rm": "delete a session or a workspace",
        "redact": "remove text or detected credentials from stored sessions",
    },
    "set up and check": {
        "doctor": "check the engine, the host and the store",
        "status": "show what the daemon is doing; exit 0 only when it is healthy",
        "keygen": "make a key for encryption",
        "completion": "print a completion script for a shell",
    },
}
COMMANDS = {name: summary for group in _GROUPS.values() for name, summary in group.items()}
# For these, --workspace names a workspace that may be new, so it is taken as it is.
_MAKE_WORKSPACES = ("sync", "run", "sidecar")

_EXAMPLES = """examples:
  agentstated daemon                       capture into the default local store
  agentstated ls                           see what has been kept
  agentstated restore latest my-container  then run `claude --resume` in it
  agentstated COMMAND --help               a command's options and examples"""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}; see `{self.prog} --help`")


def _overview() -> str:
    parts = ["Keeps the state of coding agents when their containers go."]
    for title, group in _GROUPS.items():
        parts.append("\n".join([f"{title}:", *(f"  {name:<12}{summary}" for name, summary in group.items())]))
    return "\n\n".join(parts)


def build_parser(loaded: Collection[str]) -> argparse.ArgumentParser:
    """Only the commands in `loaded` get their options."""
    parser = _Parser(
        prog="agentstated",
        usage="agentstated [options] COMMAND ...",
        description=_overview(),
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="store_true", help="print the version and exit")
    _add_settings(parser)
    commands = parser.add_subparsers(
        dest="command", metavar="COMMAND", prog="agentstated", help=argparse.SUPPRESS
    )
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
    if ":" in (getattr(args, "workspace", None) or "") and args.command not in _MAKE_WORKSPACES:
        from agentstated.cli.selection import full_workspace

        args.workspace = full_workspace(settings, args.workspace)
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
