"""The life of `run`'s container, from its creation to its removal.

The restore ends before the start is asked for, and the removal comes after the store has the end. So neither
depends on winning a race.
"""

import subprocess
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress

from msgspec.structs import replace

from agentstated.background import aside
from agentstated.capture.container import ContainerCapture
from agentstated.capture.result import losses
from agentstated.errors import Error, Exit, NoDaemonError, NotFoundError, RefusedError, UsageError
from agentstated.jobs import tmpfs
from agentstated.jobs.cancellation import Cancellation
from agentstated.jobs.job import NO_SESSION, Job
from agentstated.jobs.requests import Settle
from agentstated.restore import on_start
from agentstated.runtimes import runner_label
from agentstated.runtimes.access import Access
from agentstated.runtimes.base import Runtime
from agentstated.runtimes.container import Container, short_id
from agentstated.runtimes.events import EventKind
from agentstated.runtimes.labels import RESTORE, RETAIN, RUNNER
from agentstated.runtimes.launcher import ENGINE_FAILED, NOT_RUNNABLE, Launcher
from agentstated.state.endings import Endings
from agentstated.state.ledger import Ledgers
from agentstated.units import format_size, parse_duration

_POLL = 0.005


class Run:
    def __init__(
        self,
        job: Job,
        runtime: Runtime,
        launcher: Launcher,
        signals: Cancellation,
        retry: Callable[[str], str],
    ) -> None:
        """`retry` gives the command that stores and removes a container that had to be kept."""
        self._job, self._runtime, self._launcher = job, runtime, launcher
        self._signals, self._retry, self._say = signals, retry, job.reporter.say
        # With tenants, the store is known only once the container has been created.
        self._store_checked = None if job.settings.tenants else job.destination.check()
        self._ledgers: Ledgers | None = None
        self._access: Access | None = None
        # The container's exit code, once it has ended.
        self.code: int | None = None
        self.container: Container | None = None
        # Its end has been read, and the store has acknowledged it.
        self.is_stored = False
        # The container may hold the only copy of something.
        self._keep = False
        # By session, the paths that an earlier container had lost. They are no fault of this one.
        self._lost_before: dict[str, set[str]] = {}

    def run(self, labels: Mapping[str, str]) -> int:
        """Returns the code to exit with. Raises `CancelledError` for a signal that comes before the start."""
        self._signals.defer()
        labels = {**labels, RUNNER: runner_label.label(self._job.settings)}
        if not (created := self._launcher.create(labels, tmpfs.may_hold_state, self._signals.cancelled)):
            self._signals.resume()
            return ENGINE_FAILED
        self._id = created
        with ExitStack() as held:
            held.callback(self._remove_unless_kept)
            self.container = self._runtime.inspect(created)
            self._job.open_store(self.container.workspace.name)
            self._ledgers = Ledgers(self._job.destination.ledgers, created)
            if not held.enter_context(self._ledgers.claim()):
                raise RefusedError(f"another agentstated is capturing {short_id(created)}")
            self._signals.resume()
            held.enter_context(self._launcher.keeping_tmpfs(created))
            held.callback(self._signals.defer)
            # Only now does it describe a tmpfs that is being kept.
            container = self._runtime.inspect(created)
            self._check(container, labels)
            self._restore(container)
            self._signals.defer()
            client = self._launcher.start(created)
            # If the engine cannot be asked, the agent may be running.
            self._keep = True
            if self._await_start(client):
                return self._attend(client)
            code = self._runtime.wait(created)
            self._keep = False
            return code if code in NOT_RUNNABLE else ENGINE_FAILED

    def _check(self, container: Container, given: Mapping[str, str]) -> None:
        if place := tmpfs.stranded(container):
            raise UsageError(
                f"state in {place} would vanish with its tmpfs: move it, or mount a volume there"
            )
        if retain := container.labels.get(RETAIN):
            parse_duration(retain)
        if RESTORE in given and RESTORE not in container.labels:
            raise UsageError(f"--restore has no effect, as the image has the same {RESTORE} label")
        self._job.warn_of_unset(container)
        (self._store_checked or self._job.destination.check()).result()

    def _restore(self, container: Container) -> None:
        job, settings = self._job, self._job.settings
        if (request := on_start.wanted(container, settings)) is None:
            return
        if request.reference == "latest" and container.workspace.origin == "name":
            self._say("without --workspace, `latest` is that of earlier containers with the same --name")
        with suppress(NoDaemonError):
            job.ask_daemon(Settle(job.destination.store.url, settings.restore.deadline, request.workspace))
        fetched = on_start.fetch(job.destination.archive, container, request, settings)
        with self._runtime.attach(container, settings.access) as access:
            for line in on_start.apply(settings, fetched, container, access.filesystem, image=access.image):
                self._say(line)
        for session, point in fetched.heads:
            self._lost_before[session.id] = set(losses(session.state(point)))

    def _await_start(self, client: subprocess.Popen[bytes]) -> bool:
        """Whether it started. A way in that is had this early spares a brief container the archive calls."""
        over, endings = threading.Event(), Endings(self._job.settings.state_dir)

        def started() -> bool:
            try:
                while True:
                    gone = client.poll() is not None
                    if (container := self._runtime.inspect(self._id)).state != "created":
                        endings.begin(container.id, container.name, container.started_ns)
                        return True
                    if gone:
                        return False
                    time.sleep(_POLL)
            finally:
                over.set()

        answer = aside(started)
        if early_attach := self._runtime.early_attach:
            self._access = early_attach(self._id, self._job.settings.access, over)
        if answer.result():
            return True
        if self._access:
            self._access.close()
        return False

    def _attend(self, client: subprocess.Popen[bytes]) -> int:
        job = self._job
        self._signals.forward_to(lambda number: self._runtime.kill(self._id, number))
        threading.Thread(target=self._notice_end, name="container-end", daemon=True).start()
        try:
            with job.accounting():
                try:
                    self._store()
                finally:
                    self._await_client(client)
                    self._forget_earlier_losses()
                    job.warn_of_losses()
                if not job.account.outcome.complete:
                    raise Error("some files could not be read or stored")
        except (Error, OSError) as error:
            ended = "" if self.code is None else f" (the container exited with {self.code})"
            self._say(f"the state is not all stored{ended}: {error}")
            if not isinstance(error, NotFoundError):
                self._say(f"the container is kept; to try again: {self._retry(short_id(self._id))}")
            return Exit.NOT_STORED
        self._keep = False
        for session in job.account.outcome.sessions:
            self._say(f"stored {session.id}: {session.files} files, {format_size(session.size)}")
        if job.account.outcome.sessions or job.allow_empty:
            return self.code or Exit.OK
        self._say(f"{NO_SESSION} in the container; --allow-empty accepts that")
        return self.code or Exit.NOT_FOUND

    def _notice_end(self) -> None:
        # `_store` waits too, and reports a failure.
        with suppress(Error):
            self._runtime.wait(self._id)
            self._job.deadline.start()
            if access := self._access:
                access.notify(EventKind.EXITED)

    def _store(self) -> None:
        job, capture = self._job, None
        try:
            capture = self._follow()
        except Error as error:
            self._say(f"cannot capture the container while it runs, so only its end is read: {error}")
        self.code = self._runtime.wait(self._id)
        job.deadline.start()
        # Someone may have restarted it. A first reading that broke off gets another try too.
        read_to_end = bool(capture and capture.finished == self._runtime.inspect(self._id).started_ns)
        if capture is None or (not read_to_end and time.monotonic() < job.deadline.read_by):
            capture = self._follow()
            read_to_end = capture.finished is not None
        job.store(capture)
        if self._lost_before:
            # What we continued may still be in the daemon's spool.
            with suppress(NoDaemonError):
                job.flush_daemon()
        if not read_to_end:
            raise Error("the container could not be read to its end")
        self.is_stored = True

    def _follow(self) -> ContainerCapture:
        try:
            with self._access or self._job.attach(self._runtime, self._id) as self._access:
                return self._job.capture(self._access, follow=True)
        finally:
            self._access = None

    def _forget_earlier_losses(self) -> None:
        account = self._job.account
        sessions = [
            replace(s, lost={p: why for p, why in s.lost.items() if p not in self._lost_before.get(s.id, ())})
            for s in account.outcome.sessions
        ]
        account.outcome = replace(account.outcome, sessions=sessions)

    def _await_client(self, client: subprocess.Popen[bytes]) -> None:
        """Let it pass on the last output, and give the terminal back."""
        while client.poll() is None:
            if time.monotonic() >= max(self._signals.kill_at(), self._job.deadline.upload_by):
                client.kill()
            time.sleep(_POLL)

    def _remove_unless_kept(self) -> None:
        if self._keep:
            return
        self._signals.defer()
        try:
            with suppress(NotFoundError):
                self._runtime.remove(self._id)
        except Error as error:
            self._say(f"container {short_id(self._id)} is left behind: {error}")
        else:
            if self._ledgers:
                self._ledgers.remove()
