"""The life of `run`'s container, from its creation to its removal."""

import os
import shlex
import subprocess
import threading
import time
from argparse import Namespace
from contextlib import ExitStack, suppress

from msgspec.structs import replace

from agentstated.agents.registry import is_agent_process
from agentstated.capture.container import ContainerCapture
from agentstated.capture.context import RETAIN_LABEL
from agentstated.capture.options import CaptureOptions
from agentstated.capture.result import CaptureResult, losses
from agentstated.cli import capturing, terminal
from agentstated.cli.cancellation import Cancellation
from agentstated.cli.summary import Account
from agentstated.errors import Error, Exit, NoDaemonError, NotFoundError, RefusedError, UsageError
from agentstated.jobs import tmpfs
from agentstated.jobs.deadline import Deadline, limit
from agentstated.restore import on_start
from agentstated.runtimes.access import Access
from agentstated.runtimes.container import Container
from agentstated.runtimes.docker import run_cli
from agentstated.runtimes.docker.run_args import Arguments
from agentstated.runtimes.events import EventKind
from agentstated.runtimes.factory import open_runtime
from agentstated.runtimes.labels import RESTORE
from agentstated.spool.interactive import InteractiveDestination
from agentstated.state.ledger import Ledgers
from agentstated.units import format_size, parse_duration

_POLL = 0.005
_NOT_RUNNABLE = (126, 127)


class Job:
    def __init__(
        self,
        args: Namespace,
        pipeline: InteractiveDestination,
        options: CaptureOptions,
        budget: Deadline,
        signals: Cancellation,
    ) -> None:
        self._args, self._pipeline, self._options = args, pipeline, options
        self._budget, self._signals = budget, signals
        self._checked = pipeline.check()
        self._engine = open_runtime(pipeline.host, is_agent_process)
        self._access: Access | None = None
        self._code: int | None = None
        # By session, the paths that an earlier container had lost. They are no fault of this one.
        self._lost_before: dict[str, set[str]] = {}

    def run(self, arguments: Arguments) -> int:
        arguments, volumes = arguments.with_volumes(tmpfs.may_hold_state)
        self._signals.defer()
        if not (created := run_cli.create(arguments, self._signals.cancelled)):
            self._signals.resume()
            return run_cli.DOCKER_FAILED
        self._id, self._ledgers = created, Ledgers(self._pipeline.ledgers, created)
        with ExitStack() as held, ExitStack() as unstarted:
            unstarted.callback(self._remove)
            if (claim := self._ledgers.claim()) is None:
                raise RefusedError(f"another agentstated is capturing {created[:12]}")
            held.callback(os.close, claim)
            self._signals.resume()
            if volumes:
                run_cli.set_up_volumes(created, volumes)
                paths = ", ".join(volume.path for volume in volumes)
                terminal.warn(f"using temporary volumes in place of tmpfs, so that no state is lost: {paths}")
            self._prepare(self._engine.inspect(created))
            self._signals.defer()
            client = run_cli.start(created, arguments)
            # If Docker cannot be asked, the agent may be running.
            undo = unstarted.pop_all()
            if not self._started(client):
                code = self._engine.wait(created)
                undo.close()
                return code if code in _NOT_RUNNABLE else run_cli.DOCKER_FAILED
            return self._attend(client)

    def _prepare(self, container: Container) -> None:
        if place := tmpfs.stranded(container):
            raise UsageError(
                f"state in {place} would vanish with its tmpfs: move it, or mount a volume there"
            )
        if retain := container.labels.get(RETAIN_LABEL):
            parse_duration(retain)
        capturing.warn_of_unset(self._options, container)
        settings = self._pipeline.settings
        if self._args.restore and container.labels.get(RESTORE) is None:
            raise UsageError(f"--restore has no effect, as the image has the same {RESTORE} label")
        request = on_start.wanted(container, settings)
        if request and request.reference == "latest" and container.workspace.origin == "name":
            terminal.warn("without --workspace, `latest` is that of earlier containers with the same --name")
        self._checked.result()
        if request is None:
            return
        with suppress(NoDaemonError):
            until = time.monotonic() + settings.restore.deadline
            capturing.ask_daemon(self._pipeline, until, ask="settle", workspace=request.workspace)
        fetched = on_start.fetch(self._pipeline.archive, container, request, settings)
        with self._engine.attach(container, settings.access) as access:
            for note in on_start.apply(settings, fetched, container, access.filesystem):
                terminal.warn(note)
        for session, point in fetched.heads:
            self._lost_before[session.id] = set(losses(session.state(point)))

    def _started(self, client: subprocess.Popen[bytes]) -> bool:
        while True:
            gone = client.poll() is not None
            if self._engine.inspect(self._id).state != "created":
                return True
            if gone:
                return False
            time.sleep(_POLL)

    def _attend(self, client: subprocess.Popen[bytes]) -> int:
        self._signals.relay.open(self._engine, self._id, self._signals.kill_at)
        threading.Thread(target=self._notice_end, name="container-end", daemon=True).start()
        try:
            with capturing.accounting(self._args, self._pipeline, self._options) as account:
                try:
                    self._store(account)
                finally:
                    self._drain(client)
                    outcome = account.outcome = self._own(account.outcome)
                    capturing.warn_of_losses(outcome)
                if not outcome.complete:
                    raise Error("some files could not be read or stored")
        except (Error, OSError) as error:
            self._explain(error)
            return Exit.NOT_STORED
        for session in outcome.sessions:
            terminal.warn(f"stored {session.id}: {session.files} files, {format_size(session.size)}")
        self._remove()
        if outcome.sessions or self._args.allow_empty:
            return self._code or Exit.OK
        terminal.warn("found no session of Claude Code in the container; --allow-empty accepts that")
        return self._code or Exit.NOT_FOUND

    def _notice_end(self) -> None:
        with suppress(Error):
            self._engine.wait(self._id)
            self._budget.start()
            if access := self._access:
                access.notify(EventKind.EXITED)

    def _store(self, account: Account) -> None:
        follower = None
        try:
            follower = self._capture(account)
        except Error as error:
            terminal.warn(f"cannot capture the container while it runs, so only its end is read: {error}")
        self._code = self._engine.wait(self._id)
        self._budget.start()
        # Someone may have restarted it. A first reading that broke off gets another try too.
        read_to_end = self._ledgers.finished == self._engine.inspect(self._id).started_ns
        if follower is None or (not read_to_end and time.monotonic() < self._budget.read_by):
            follower = self._capture(account)
            read_to_end = self._ledgers.finished is not None
        follower.compact(limit(self._budget.read_by))
        with terminal.Progress("storing") as progress:
            capturing.flush(self._pipeline, self._budget, progress)
        follower.confirm()
        if self._lost_before:
            # What we continued may still be in the daemon's spool.
            with suppress(NoDaemonError):
                capturing.flush_daemon(self._pipeline, account.outcome, self._budget)
        if not read_to_end:
            raise Error("the container could not be read to its end")

    def _capture(self, account: Account) -> ContainerCapture:
        with capturing.attach(self._engine, self._id, self._pipeline.settings) as self._access:
            follower = capturing.follower(self._pipeline, self._access, self._options, self._budget, None)
            try:
                follower.follow()
            finally:
                self._access, found = None, follower.outcome()
                if found.sessions or not account.outcome.sessions:
                    account.outcome = found
        return follower

    def _own(self, outcome: CaptureResult) -> CaptureResult:
        sessions = [
            replace(s, lost={p: why for p, why in s.lost.items() if p not in self._lost_before.get(s.id, ())})
            for s in outcome.sessions
        ]
        return replace(outcome, sessions=sessions)

    def _drain(self, client: subprocess.Popen[bytes]) -> None:
        """Let Docker pass on the last output, and give the terminal back."""
        while client.poll() is None:
            if time.monotonic() >= max(self._signals.kill_at(), self._budget.upload_by):
                client.kill()
            time.sleep(_POLL)

    def _explain(self, error: Exception) -> None:
        ended = "" if self._code is None else f" (the container exited with {self._code})"
        terminal.warn(f"the state is not all stored{ended}: {error}")
        if isinstance(error, NotFoundError):
            return
        args, settings, name = self._args, self._pipeline.settings, self._id[:12]
        again = ["agentstated", "sync", name, "--store", settings.store, "--state-dir", settings.state_dir]
        given = {"tag": args.tag, "include": args.include, "mask-env": args.mask_env}
        given |= {"retain": [args.retain], "config": [args.config]}
        again += (f"--{flag}={value}" for flag, values in given.items() for value in values if value)
        terminal.warn(f"the container is kept; to try again: {shlex.join(again)} && docker rm -v {name}")

    def _remove(self) -> None:
        self._signals.defer()
        try:
            self._engine.remove(self._id)
        except NotFoundError:
            pass
        except Error as error:
            terminal.warn(f"container {self._id[:12]} is left behind: {error}")
            return
        self._ledgers.remove()
