"""What the `sync`, `run` and `sidecar` commands share: their options, and how their job speaks."""

import os
from argparse import ArgumentParser, Namespace

from agentstated.capture.options import CaptureOptions
from agentstated.capture.scan.globs import Globs
from agentstated.cli import terminal
from agentstated.cli.summary import markdown
from agentstated.errors import UsageError
from agentstated.jobs.deadline import Deadline
from agentstated.jobs.job import Account, Job
from agentstated.jobs.requests import Answer, StoreRequest
from agentstated.redact.env import SHORTEST_NAMED
from agentstated.runtimes.labels import LONGEST_TAGS, RESTORE, RESTORE_CHOICES, WORKSPACE
from agentstated.settings import Settings
from agentstated.units import parse_duration


def add_options(parser: ArgumentParser, *, needs_session: bool = True) -> None:
    parser.add_argument(
        "--tag", action="append", default=[], metavar="KEY=VALUE", help="tag the sessions; repeatable"
    )
    parser.add_argument(
        "--retain", metavar="AGE", help="keep them this long after their last write, such as 14d"
    )
    parser.add_argument(
        "--include", action="append", default=[], metavar="GLOB", help="also keep these files; repeatable"
    )
    parser.add_argument(
        "--mask-env",
        action="append",
        default=[],
        metavar="NAME",
        help="also mask this variable's value; repeatable",
    )
    parser.add_argument(
        "--deadline", metavar="TIME", help="stop storing after this long, such as 30s; transcripts go first"
    )
    parser.set_defaults(allow_empty=not needs_session)
    if needs_session:
        parser.add_argument("--allow-empty", action="store_true", help="finding nothing to keep is no error")
    parser.add_argument("--leftovers", metavar="FILE", help="write what the store did not take to this tar")
    parser.add_argument("--summary", metavar="FILE", help="append an account of what was kept, in Markdown")


def add_restore_options(parser: ArgumentParser, *, needs_workspace: bool = False) -> None:
    parser.add_argument(
        "--workspace", metavar="NAME", required=needs_workspace, help="as the label agentstated.workspace"
    )
    parser.add_argument("--restore", metavar="SESSION", help="an id, or `latest` in the workspace")
    parser.add_argument("--branch", metavar="B", help="restore this branch of it")
    parser.add_argument("--at", metavar="WHEN", help="restore it as of a checkpoint or a time")
    parser.add_argument("--before", metavar="CALL", help="restore it as it was just before a tool call")


def restore_labels(args: Namespace) -> dict[str, str]:
    """The labels that those options stand for."""
    choices = dict(zip(("branch", "at", "before"), RESTORE_CHOICES, strict=True))
    flags = {"workspace": WORKSPACE, "restore": RESTORE, **choices}
    for flag in flags:
        if getattr(args, flag) == "":
            raise UsageError(f"--{flag} is empty: give it a value, or omit it")
        if flag in choices and getattr(args, flag) and not args.restore:
            raise UsageError(f"--{flag} chooses what to restore, so it needs --restore")
    return {label: value for flag, label in flags.items() if (value := getattr(args, flag))}


def options(args: Namespace, settings: Settings) -> CaptureOptions:
    tags = {}
    for tag in args.tag:
        key, equals, value = os.fsencode(tag).decode(errors="replace").partition("=")
        if not (key and equals):
            raise UsageError(f"--tag takes KEY=VALUE, not {tag!r}")
        tags[key] = value
    if sum(map(len, args.tag)) > LONGEST_TAGS:
        raise UsageError(f"the tags are over {LONGEST_TAGS} characters together")
    Globs((*args.include, *settings.capture.include, *settings.capture.exclude)).check()
    names = (
        *(name.strip() for given in args.mask_env for name in given.split(",")),
        *settings.capture.mask_env,
    )
    secrets = {name: os.environ[name] for name in names if os.environ.get(name)}
    if short := [name for name, value in secrets.items() if len(value.strip()) < SHORTEST_NAMED]:
        terminal.warn(
            f"not masking {', '.join(short)}: under {SHORTEST_NAMED} characters would match ordinary text"
        )
    retain = None if args.retain is None else parse_duration(args.retain)
    return CaptureOptions(tags, retain, tuple(args.include), names, secrets, everything=True)


def seconds(text: str | None, flag: str) -> float | None:
    """A bare number is seconds."""
    if text is None:
        return None
    if not (found := parse_duration(f"{text}s" if text[-1:].isdigit() else text)):
        raise UsageError(f"{flag} 0 leaves no time to store anything: omit it for no limit")
    return found


def deadline(args: Namespace) -> Deadline:
    return Deadline(seconds(args.deadline, "--deadline"), leftovers=bool(args.leftovers))


def open_job(args: Namespace, settings: Settings, options: CaptureOptions, deadline: Deadline) -> Job:
    reporter = _Terminal(args.summary, options.tags)
    return Job(
        settings,
        options,
        deadline,
        reporter,
        _ask_daemon,
        leftovers=args.leftovers,
        allow_empty=args.allow_empty,
    )


def _ask_daemon(state_dir: str, request: StoreRequest, timeout: float) -> Answer:
    from agentstated.daemon import control

    return control.ask_for(Answer, state_dir, request, timeout)


class _Terminal:
    def __init__(self, summary: str | None, tags: dict[str, str]) -> None:
        self._summary, self._tags = summary, tags
        self._bar: terminal.Progress | None = None

    def say(self, text: str) -> None:
        self._close_bar()
        terminal.warn(text)

    def progress(self, sent: int, total: int | None) -> None:
        self._bar = self._bar or terminal.Progress("storing")
        self._bar.update(sent, total)

    def account(self, account: Account) -> None:
        self._close_bar()
        if not self._summary:
            return
        try:
            with open(self._summary, "a", encoding="utf-8") as file:
                file.write(markdown(account, account.store, self._tags))
        except OSError as error:
            # This must not hide a failure of the job itself.
            terminal.warn(f"cannot write {self._summary}: {error.strerror}")

    def _close_bar(self) -> None:
        if self._bar:
            self._bar.__exit__()
        self._bar = None
