"""What `sync` and `run` share: their options, the wait for the store, and the account of what was kept."""

import os
import shlex
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from agentstated.capture.container import ContainerCapture
from agentstated.capture.options import CaptureOptions
from agentstated.capture.result import CaptureResult
from agentstated.capture.scope import Globs
from agentstated.cli import terminal
from agentstated.cli.summary import Account, markdown
from agentstated.errors import EngineError, Error, StoreError, StoreUnavailableError, UsageError
from agentstated.jobs import tmpfs
from agentstated.jobs.deadline import Deadline, limit
from agentstated.redact.env import SHORTEST_NAMED
from agentstated.runtimes import runner_label
from agentstated.runtimes.access import Access
from agentstated.runtimes.container import Container
from agentstated.settings import DAY, Settings
from agentstated.spool.destination import Destination
from agentstated.spool.interactive import InteractiveDestination
from agentstated.spool.overlay import SpooledStore
from agentstated.units import format_size, parse_duration

if TYPE_CHECKING:
    from agentstated.runtimes.base import Runtime

# With no --deadline, a store that fails for this many seconds is given up on.
PATIENCE = 10.0
# How long reading waits for a store that says nothing, and the most of a deadline that this may take.
_SILENCE, _SILENT_SHARE = 3.0, 0.1
# Reading stops by itself at its limit, and lists what it left, unless the limit was set after it began.
_OVERRUN = 0.3
_LONGEST_TAGS = 2000
_LISTED = 10


def add_options(parser: ArgumentParser) -> None:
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
    parser.add_argument("--allow-empty", action="store_true", help="finding nothing to keep is no error")
    parser.add_argument("--leftovers", metavar="FILE", help="write what the store did not take to this tar")
    parser.add_argument("--summary", metavar="FILE", help="append an account of what was kept, in Markdown")


def options(args: Namespace, settings: Settings) -> CaptureOptions:
    tags = {}
    for tag in args.tag:
        key, equals, value = os.fsencode(tag).decode(errors="replace").partition("=")
        if not (key and equals):
            raise UsageError(f"--tag takes KEY=VALUE, not {tag!r}")
        tags[key] = value
    if sum(map(len, args.tag)) > _LONGEST_TAGS:
        raise UsageError(f"the tags are over {_LONGEST_TAGS} characters together")
    Globs([*args.include, *settings.capture.include, *settings.capture.exclude]).match("")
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


def warn_of_unset(options: CaptureOptions, container: Container) -> None:
    """CI systems give a secret only to the steps that ask for it, which is easily forgotten."""
    if unset := [n for n in options.mask_env if n and n not in os.environ and n not in container.env]:
        terminal.warn(f"no value to mask is set here for {', '.join(unset)}: pass it to this command too")


def budget(args: Namespace) -> Deadline:
    """A bare number is seconds."""
    text = args.deadline
    seconds = None if text is None else parse_duration(text + "s" * text[-1:].isdigit())
    if seconds == 0:
        raise UsageError("--deadline 0 leaves no time to store anything: omit it for no limit")
    return Deadline(seconds, leftovers=bool(args.leftovers))


def open_pipeline(settings: Settings, budget: Deadline) -> InteractiveDestination:
    share = _SILENCE if budget.seconds is None else budget.seconds * _SILENT_SHARE
    return InteractiveDestination(settings, min(_SILENCE, share))


def attach(engine: "Runtime", reference: str, settings: Settings) -> Access:
    access = engine.attach(engine.inspect(reference), settings.access)
    container = tmpfs.without_stateless(access.container)
    # Only `run` has seen to it that no state lies on a tmpfs.
    if access.way == "direct" or runner_label.LABEL not in container.labels or container == access.container:
        return access
    access.close()
    return engine.attach(container, "exec")


def follower(
    pipeline: Destination,
    access: Access,
    options: CaptureOptions,
    budget: Deadline,
    progress: terminal.Progress | None,
) -> ContainerCapture:
    def between_reads() -> None:
        if progress and pipeline.uploader.bytes_sent:
            progress.update(pipeline.uploader.bytes_sent)
        if time.monotonic() >= budget.read_by + _OVERRUN and not all(t.idle for t in made.trackers.values()):
            # The follower keeps what it has read, and records this as a gap.
            raise EngineError("there was no time left to read all of its files")

    made = ContainerCapture(pipeline, access, options, between_reads)
    return made


def flush(pipeline: InteractiveDestination, budget: Deadline, progress: terminal.Progress) -> None:
    """Wait for the store. If it fails, say where the rest is."""
    uploader, began = pipeline.uploader, time.monotonic()

    def waiting(sent: int, left: int) -> None:
        now = time.monotonic()
        if now >= budget.upload_by:
            raise uploader.error or StoreUnavailableError(
                f"{pipeline.store.url} did not take everything in time"
            )
        stalled = now - max(began, uploader.progressed)
        error = uploader.error or (stalled >= PATIENCE / 2 and pipeline.silence(_SILENCE))
        if error and stalled >= PATIENCE and budget.seconds is None:
            raise error
        if sent and not error:
            progress.update(sent, sent + left)

    try:
        uploader.flush(progress=waiting)
    except StoreError as error:
        where = f"{format_size(pipeline.spool.size)} wait in {pipeline.settings.state_dir}"
        raise type(error)(f"{error} ({where} for the next sync or daemon)") from None


def ask_daemon(pipeline: Destination, deadline: float | None, **request: object) -> dict[str, object]:
    """The answer of the daemon on our state directory. Raises `NoDaemonError`."""
    from agentstated.daemon import control

    seconds = DAY if deadline is None else max(deadline - time.monotonic(), 0)
    message = {**request, "store": pipeline.store.url, "seconds": seconds}
    return control.ask(pipeline.settings.state_dir, message, seconds + 1)


def flush_daemon(pipeline: Destination, outcome: CaptureResult, budget: Deadline) -> None:
    """Wait until the store has what the daemon has spooled of these sessions."""
    patience = PATIENCE if budget.seconds is None else budget.seconds
    sessions = [session.id for session in outcome.sessions]
    ask_daemon(pipeline, limit(budget.upload_by), ask="flush", patience=patience, sessions=sessions)


@contextmanager
def accounting(args: Namespace, pipeline: Destination, options: CaptureOptions) -> Iterator[Account]:
    """Write the leftovers and the summary, however the capture ends."""
    account = Account()
    try:
        yield account
    except (Error, OSError) as error:
        account.failure = str(error)
        if args.leftovers:
            with _reported(args.leftovers):
                account.leftovers = _leave(args.leftovers, pipeline, account.outcome)
        raise
    finally:
        if args.summary:
            with _reported(args.summary), open(args.summary, "a", encoding="utf-8") as file:
                file.write(markdown(account, pipeline.store.url, options.tags))


def _leave(path: str, pipeline: Destination, outcome: CaptureResult) -> str:
    from agentstated.spool import export as spool_export

    spooled = SpooledStore(pipeline.store, pipeline.settings.state_dir)
    if not spool_export.write(path, spooled, {session.id for session in outcome.sessions}):
        return ""
    terminal.warn(
        f"wrote leftovers; to store them later: agentstated sync --leftovers-from {shlex.quote(path)}"
    )
    return os.path.basename(path)


@contextmanager
def _reported(path: str) -> Iterator[None]:
    """A failure to write the account must not hide what it is about."""
    try:
        yield
    except OSError as error:
        terminal.warn(f"cannot write {path}: {error.strerror}")


def warn_of_losses(outcome: CaptureResult) -> None:
    for session in outcome.sessions:
        for gap in session.gaps:
            terminal.warn(f"session {session.id} may be incomplete: {gap}")
        for path, reason in list(session.lost.items())[:_LISTED]:
            terminal.warn(f"session {session.id} lacks {path}: {reason}")
        if len(session.lost) > _LISTED:
            terminal.warn(
                f"session {session.id} lacks {len(session.lost) - _LISTED} more, which `show` lists"
            )
    if outcome.refused:
        terminal.warn(
            "not stored, for too long an id or over capture.max_sessions: "
            + ", ".join(outcome.refused[:_LISTED])
        )
    if outcome.left_alone:
        terminal.warn(
            f"left alone {outcome.left_alone} sessions that did not run in this container; "
            "`sync --claude-dir` imports them"
        )
