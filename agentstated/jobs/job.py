"""What `sync`, `run` and `sidecar` share: capturing, the wait for the store, and the account."""

import os
import shlex
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Protocol, Self

from msgspec.structs import replace

from agentstated import config
from agentstated.agents.registry import AGENTS
from agentstated.capture.container import ContainerCapture
from agentstated.capture.options import CaptureOptions
from agentstated.capture.result import CaptureResult
from agentstated.errors import Error, RefusedError, StoreError, StoreUnavailableError
from agentstated.jobs import ending, tmpfs
from agentstated.jobs.deadline import Deadline, seconds_until
from agentstated.jobs.requests import Answer, Flush, StoreRequest
from agentstated.runtimes import labels
from agentstated.runtimes.access import Access
from agentstated.runtimes.base import Runtime
from agentstated.runtimes.container import Container
from agentstated.settings import Settings, same_store
from agentstated.spool.interactive import InteractiveDestination
from agentstated.units import format_size

# With no deadline, a store that fails for this many seconds is given up on.
PATIENCE = 10.0
NO_SESSION = "found no session of " + " or ".join(agent.title for agent in AGENTS)
# How long reading waits for a store that says nothing, and the most of a deadline that this may take.
_SILENCE, _SILENT_SHARE = 3.0, 0.1
_LISTED = 10

# Sends a request to the daemon on a state directory, with a timeout. Raises `NoDaemonError`.
AskDaemon = Callable[[str, StoreRequest, float], Answer]


@dataclass
class Account:
    """What a job kept."""

    outcome: CaptureResult = field(default_factory=CaptureResult)
    store: str = ""
    # Why the store lacks some of it.
    failure: str = ""
    # The name of the archive that holds the rest.
    leftovers: str = ""


class Reporter(Protocol):
    """How a job speaks to whoever started it. The text may come from a container."""

    def say(self, text: str) -> None: ...

    def progress(self, sent: int, total: int | None) -> None:
        """Bytes that the store has acknowledged."""

    def account(self, account: Account) -> None:
        """Called once, however a capture ends."""


class Job:
    def __init__(
        self,
        settings: Settings,
        options: CaptureOptions,
        deadline: Deadline,
        reporter: Reporter,
        ask_daemon: AskDaemon,
        *,
        leftovers: str | None = None,
        allow_empty: bool = False,
    ) -> None:
        """`leftovers` is the archive to write if the store fails."""
        self.settings, self.options, self.deadline, self.reporter = settings, options, deadline, reporter
        self._ask_daemon, self._leftovers, self.allow_empty = ask_daemon, leftovers, allow_empty
        self.host, self.account = config.host_id(settings), Account()
        self._destination: InteractiveDestination | None = None
        if not settings.tenants:
            self.open_store("")

    def open_store(self, workspace: str) -> None:
        """Narrow `settings` to a workspace's store. With tenants, there is no `destination` before this."""
        if self._destination:
            return
        named, own = self.settings.only_store, self.settings.for_workspace(workspace)
        if named and not same_store(named, own.store):
            raise RefusedError(f"workspace {workspace} is kept in {own.store}, not in {named}: drop --store")
        share = _SILENCE if self.deadline.seconds is None else self.deadline.seconds * _SILENT_SHARE
        self._destination = InteractiveDestination(own, min(_SILENCE, share))
        self.settings, self.account.store = own, own.store

    @property
    def destination(self) -> InteractiveDestination:
        assert self._destination
        return self._destination

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._destination:
            self._destination.close()

    def attach(self, runtime: Runtime, reference: str) -> Access:
        access = runtime.attach(runtime.inspect(reference), self.settings.access)
        container = tmpfs.without_stateless(access.container)
        # Only `run` has seen to it that those hold no state.
        if (
            access.sees_tmpfs_after_exit
            or labels.RUNNER not in container.labels
            or container == access.container
        ):
            return access
        access.close()
        return runtime.attach(container, "exec")

    def capture(self, access: Access, *, follow: bool) -> ContainerCapture:
        """Spool what is there now, or with `follow` all until the end. The caller has the claim."""

        def between_reads() -> None:
            if not follow and (sent := self.destination.uploader.bytes_sent):
                self.reporter.progress(sent, None)

        capture = ContainerCapture(
            self.destination,
            access,
            self.options,
            deadline=lambda: self.deadline.read_by,
            progress=between_reads,
        )
        try:
            if follow:
                capture.follow()
            else:
                capture.once()
        finally:
            # A second attempt that found nothing does not undo the first.
            if (outcome := capture.result()).sessions or not self.account.outcome.sessions:
                self.account.outcome = outcome
        return capture

    def store(self, capture: ContainerCapture) -> None:
        """Return only once the store has all that was captured."""
        ending.finish(self.destination, capture)
        self._flush()
        capture.confirm()

    def ask_daemon(self, request: StoreRequest) -> Answer:
        """The answer of the daemon on our state directory. Raises `NoDaemonError`."""
        return self._ask_daemon(self.settings.state_dir, request, request.seconds + 1)

    def flush_daemon(self) -> None:
        """Wait until the store has what the daemon has spooled of our sessions."""
        patience = PATIENCE if self.deadline.seconds is None else self.deadline.seconds
        sessions = [session.id for session in self.account.outcome.sessions]
        self.ask_daemon(
            Flush(self.destination.store.url, seconds_until(self.deadline.upload_by), sessions, patience)
        )

    @contextmanager
    def accounting(self) -> Iterator[None]:
        """Write the leftovers and give the account, however the capture ends."""
        try:
            yield
        except (Error, OSError) as error:
            self.account.failure = str(error)
            if self._leftovers and self._destination:
                self._write_leftovers(self._leftovers)
            raise
        finally:
            self.reporter.account(self.account)

    def warn_of_unset(self, container: Container) -> None:
        """CI systems give a secret only to the steps that ask for it, which is easily forgotten."""
        names = self.options.mask_env
        if unset := [name for name in names if name and name not in os.environ and name not in container.env]:
            self.reporter.say(
                f"no value to mask is set here for {', '.join(unset)}: pass it to this command too"
            )

    def warn_of_losses(self) -> None:
        outcome = self.account.outcome
        # An import leaves alone only what it was told to.
        for line in loss_lines(replace(outcome, left_alone=0) if self.options.config_dir else outcome):
            self.reporter.say(line)

    def _flush(self) -> None:
        """Wait for the store. If it fails, say where the rest is."""
        destination, began = self.destination, time.monotonic()
        uploader = destination.uploader

        def waiting(sent: int, left: int) -> None:
            now = time.monotonic()
            if now >= self.deadline.upload_by:
                url = destination.store.url
                raise uploader.error or StoreUnavailableError(f"{url} did not take everything in time")
            stalled = now - max(began, uploader.progressed)
            error = uploader.error or (stalled >= PATIENCE / 2 and destination.silence(_SILENCE))
            if error and stalled >= PATIENCE and self.deadline.seconds is None:
                raise error
            if sent and not error:
                self.reporter.progress(sent, sent + left)

        try:
            uploader.flush(progress=waiting)
        except StoreError as error:
            spool = destination.spool
            where = f"{format_size(spool.size)} wait in {self.settings.state_dir} for the next sync or daemon"
            raise type(error)(f"{error} ({spool.trouble or where})") from None

    def _write_leftovers(self, path: str) -> None:
        from agentstated.spool import export

        try:
            sessions = {session.id for session in self.account.outcome.sessions}
            if export.write(path, self.destination.spooled, sessions):
                self.account.leftovers = os.path.basename(path)
                later = f"agentstated sync --leftovers-from {shlex.quote(path)}"
                if self.settings.other_paths:
                    later += f" --store {shlex.quote(self.settings.store)}"
                self.reporter.say(f"wrote leftovers; to store them later: {later}")
        except OSError as error:
            # This must not hide the failure that it is about.
            self.reporter.say(f"cannot write {path}: {error.strerror}")


def loss_lines(outcome: CaptureResult) -> Iterator[str]:
    yield from outcome.errors
    yield from outcome.notes
    for session in outcome.sessions:
        for gap in session.gaps:
            yield f"session {session.id} may be incomplete: {gap}"
        for path, reason in list(session.lost.items())[:_LISTED]:
            yield f"session {session.id} lacks {path}: {reason}"
        if len(session.lost) > _LISTED:
            yield f"session {session.id} lacks {len(session.lost) - _LISTED} more, which `show` lists"
    if outcome.refused:
        yield "not stored, for too long an id or over capture.max_sessions: " + ", ".join(
            outcome.refused[:_LISTED]
        )
    if outcome.left_alone:
        yield f"left alone {outcome.left_alone} sessions that ran elsewhere; `sync --claude-dir` imports them"
