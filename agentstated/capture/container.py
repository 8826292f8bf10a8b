"""Captures one container: once, or for as long as it runs. The daemon, `sync` and `run` all come here."""

import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from queue import SimpleQueue

from msgspec.structs import replace

from agentstated import heap
from agentstated.agents.base import Agent
from agentstated.agents.registry import AGENTS
from agentstated.capture.context import ContainerContext, Pass
from agentstated.capture.final import STORE_WAIT, FinalPass, advance
from agentstated.capture.options import CaptureOptions
from agentstated.capture.result import CaptureResult, CaptureStatus, SessionResult
from agentstated.capture.scheduler import GATHER
from agentstated.capture.session import Phase, SessionCapture
from agentstated.capture.sessions import SessionTable
from agentstated.clock import SYSTEM_CLOCK, Clock
from agentstated.errors import EngineError, SpoolError, StoreUnavailableError
from agentstated.logs import log
from agentstated.runtimes.access import Access, Activity
from agentstated.settings import MINUTE
from agentstated.spool.destination import Destination

_TICK = 0.05
_SNAPSHOT_WAIT = 20.0
# A session that no longer runs is closed after this long, though its container may run on for months.
_RETIRE_AFTER = 10 * MINUTE
# A pass that shows no progress for this long makes the daemon unhealthy.
_STALLED_AFTER = 15.0
# Looking at everything may take at most one part in this many of our time: as a formality, and as a poll.
_RESCAN_SHARE, _POLL_SHARE = 100, 30


class ContainerCapture:
    """The caller holds the container's claim. Only `stop`, `request` and `status` are for other threads."""

    def __init__(
        self,
        destination: Destination,
        access: Access,
        options: CaptureOptions,
        *,
        deadline: Callable[[], float] = lambda: math.inf,
        progress: Callable[[], None] = lambda: None,
        clock: Clock = SYSTEM_CLOCK,
        agents: Sequence[Agent] = AGENTS,
    ) -> None:
        """`deadline` gives the monotonic time by which to have read the end. It may move while we read."""
        self._context = ContainerContext(destination, access, options, clock)
        self.store, self.container = destination.store.url, access.container
        self._access, self._clock, self._options = access, clock, options
        self._deadline, self._progress = deadline, progress
        self._table = SessionTable(self._context, agents, options)
        self._requests: SimpleQueue[tuple[CaptureOptions, Future[CaptureResult]]] = SimpleQueue()
        self._stop_by: float | None = None
        # Why the spool cannot be written, and until when it is left alone.
        self._spool_error: str | None = None
        self._resume_at = 0.0
        # When to look at everything next, and how many such looks in a row have found nothing.
        self._rescan_at = self._poll_at = 0.0
        self._calm = 1
        self._status = CaptureStatus()
        # Once the container's end has been read in full: when it had started.
        self.finished: int | None = None
        # Its sessions have been closed for its end, whether or not all of that could be read.
        self.ended = False

    def once(self) -> CaptureResult:
        """Put everything that is there now in the spool, and close the sessions."""
        ended = self._access.wait(0).ended
        with self._cleaning_up():
            this = Pass(self._options, final=True, verify=True, ended=ended)
            self._close(this, Activity(everything=True), patient=True)
        return self.result()

    def follow(self) -> CaptureResult:
        """Capture until the container's end has been read, or until `stop`."""
        self._context.follows = True
        with self._cleaning_up():
            try:
                activity = self._access.wait(0)
                while not activity.ended and self._stop_by is None:
                    began = self._clock.monotonic()
                    with self._spooling():
                        self._pass(activity)
                    self._publish()
                    activity = self._wait(self._clock.monotonic() - began)
                this = Pass(self._options, final=True, ended=activity.ended)
                if activity.ended:
                    self._close(this, activity, patient=False)
                else:
                    self._final(this, lambda: self._stop_by or math.inf).flush()
            except EngineError:
                with self._spooling():
                    for session in self._table:
                        session.commit(Pass(self._options))
                raise
        return self.result()

    def stop(self, deadline: float) -> None:
        """Have `follow` spool what it can by this monotonic time, and return with the sessions left open."""
        self._stop_by = deadline
        self._access.wake()

    def request(self, options: CaptureOptions) -> Future[CaptureResult]:
        """Have `follow` spool everything now. The future is cancelled if it returns first."""
        future: Future[CaptureResult] = Future()
        self._requests.put((options, future))
        self._access.wake()
        return future

    def status(self) -> CaptureStatus:
        status, heartbeat = self._status, self._context.heartbeat
        busy_for = 0 if heartbeat is None else self._clock.monotonic() - heartbeat
        stalled = [f"capture has been stalled for {busy_for:.0f} s"] if busy_for > _STALLED_AFTER else []
        return CaptureStatus(status.sessions, (*status.problems, *stalled), status.left_alone, busy_for)

    def result(self) -> CaptureResult:
        table = self._table
        sessions = [SessionResult.of(s.id, state) for s in table if (state := s.state) and state.point]
        return CaptureResult(
            sessions, table.left_alone, table.refused, table.errors, self._context.trees.notes()
        )

    def confirm(self) -> None:
        """With nothing new to send, only the store's earlier answer shows that it has the sessions."""
        destination = self._context.destination
        for session in () if destination.uploader.objects_sent else self._table:
            if not session.search.answer.done():
                raise StoreUnavailableError(f"{destination.store.url} did not answer in time")
            session.search.answer.result()

    def compact(self) -> None:
        """After the end: leave each session so that a restore takes a handful of requests."""
        deadline = min(self._deadline(), self._clock.monotonic() + _SNAPSHOT_WAIT)
        heap.trim()
        for session in self._table:
            if session.checkpointer:
                session.checkpointer.compact(closing=True, wait=max(deadline - self._clock.monotonic(), 0))

    def _close(self, this: Pass, activity: Activity, *, patient: bool) -> None:
        if self._final(this, self._deadline).close(activity, patient=patient):
            self.finished = self._access.container.started_ns
        self.ended = this.ended or self.finished is not None

    def _final(self, this: Pass, deadline: Callable[[], float]) -> FinalPass:
        return FinalPass(self._context, self._table, this, deadline, self._progress)

    def _pass(self, activity: Activity) -> None:
        context, table, this = self._context, self._table, Pass(self._options)
        context.beat()
        began = self._clock.monotonic()
        deep = began >= self._rescan_at
        activity.everything |= deep or (context.partly_watched and began >= self._poll_at)
        if table.discover(activity, this, deep=deep) and self._access.has_file_events:
            # The transcript may have been read past the events in hand, so fetch those of the call's files.
            more = self._access.wait(0)
            table.discover(more, this, deep=False)
            activity = _merged(activity, more)
            activity.everything |= context.partly_watched
        table.open_ready(this, active=bool(activity.paths or activity.everything))
        table.observe(activity, this, deep=deep)
        took = self._clock.monotonic() - began
        if activity.everything:
            self._poll_at = began + max(1, _POLL_SHARE * took)
        if deep:
            # File events make this a formality, so a container where nothing happens gets fewer.
            self._calm = min(self._calm + 1, 5) if all(session.idle for session in table) else 1
            every = context.settings.capture.rescan_every
            self._rescan_at = began + max(every * self._calm, _RESCAN_SHARE * took if every >= MINUTE else 0)
        if began >= self._resume_at:
            self._store(this, hurry=activity.ending)
        self._answer_requests()

    def _store(self, this: Pass, *, hurry: bool) -> None:
        now, ready = self._clock.monotonic(), []
        for session in self._table:
            if not (files := session.files):
                continue
            with session.boundary():
                check = session.check_parent()
                if check and not check.done() and now - (files.waiting_since or now) < STORE_WAIT:
                    continue
                due = session.due()
                if files.busy or (due is not None and (hurry or due <= now)):
                    session.begin(this, hurry=hurry)
                    ready.append(session)
                elif not files.checkpointer.has_staged:
                    self._rest(session, this)
        advance(self._context, ready, this, originals=True)
        for session in ready:
            with session.boundary():
                # While bulk files are being read, what is ready goes out at the usual pace.
                if (files := session.files) and not files.busy:
                    session.commit(this)
                    files.checkpointer.compact()
                elif (due := session.due()) is not None and due <= now:
                    session.commit(this)
        if all(session.idle for session in self._table):
            self._spool_error = None

    def _rest(self, session: SessionCapture, this: Pass) -> None:
        assert session.checkpointer
        writer, quiet = session.checkpointer.writer, self._clock.monotonic() - session.stored_at
        retired = not session.role.follows_trees and quiet > _RETIRE_AFTER
        if retired and writer.started and session.idle:
            session.commit(this, close=True)
        session.checkpointer.compact(closing=retired and not writer.started)

    def _answer_requests(self) -> None:
        while not self._requests.empty():
            asked, future = self._requests.get()
            secrets, before = self._context.secrets, self._options
            secrets.learn_tokens(asked.secrets)
            secrets.always |= set(asked.mask_env)
            secrets.learn_environment(self._access.container.env, again=True)
            self._options = replace(
                before,
                tags=before.tags | asked.tags,
                retain=before.retain if asked.retain is None else asked.retain,
                include=tuple(dict.fromkeys((*before.include, *asked.include))),
            )
            options = replace(self._options, everything=asked.everything or before.everything)
            try:
                self._final(Pass(options, final=True, verify=asked.everything), lambda: math.inf).flush()
                result, fault = self.result(), self._context.trees.fault()
                future.set_result(replace(result, errors=[*result.errors, fault]) if fault else result)
            except Exception as error:
                future.set_exception(error)
                raise

    def _wait(self, worked: float) -> Activity:
        now, access = self._clock.monotonic(), self._access
        until = min(self._rescan_at, self._poll_at if self._context.partly_watched else math.inf)
        for session in self._table:
            files = session.files
            if files and files.busy and not files.blocked and now >= self._resume_at:
                return access.wait(0)
            if session.phase is Phase.OPENING or (files and (files.blocked or files.checkpointer.compacting)):
                until = min(until, now + _TICK)
            if files:
                until = min(until, max(files.next_look(), now + _TICK))
            if not (files and files.blocked) and (due := session.due()) is not None:
                until = min(until, max(due, now + GATHER))
        if self._spool_error:
            until = min(until, now + 0.5)
        if self._table.any_timed:
            until = min(until, now + 10)
        activity = access.wait(max(until, self._resume_at) - now)
        if not activity.paths or activity.ended:
            return activity
        # A container that floods us with events gets about a fifth of our time.
        access.linger(min(max(GATHER, 4 * worked), 0.5) if self._table.sessions else GATHER / 3)
        return _merged(activity, access.wait(0))

    def _publish(self) -> None:
        table, refused = self._table, self._table.refused
        problems = [*filter(None, [self._spool_error]), *table.errors]
        if any(session.files and session.files.blocked for session in table):
            problems.append("files are waiting for room in the spool, or on its disk")
        if refused:
            problems.append(f"{len(refused)} sessions have too long an id, or are over capture.max_sessions")
        self._status = CaptureStatus(tuple(s.progress() for s in table), tuple(problems), table.left_alone)
        self._context.heartbeat = None

    @contextmanager
    def _spooling(self) -> Iterator[None]:
        try:
            yield
        except SpoolError as error:
            if self._spool_error != str(error):
                log().error("cannot spool", container=self._access.container.name, cause=str(error))
            self._spool_error, self._resume_at = str(error), self._clock.monotonic() + 1
            for session in self._table:
                session.reopen(trust=not session.parent_is_lost())

    @contextmanager
    def _cleaning_up(self) -> Iterator[None]:
        try:
            yield
        finally:
            while not self._requests.empty():
                self._requests.get()[1].cancel()
            for session in self._table:
                session.close_files()
            self._publish()


def _merged(first: Activity, second: Activity) -> Activity:
    return Activity(
        first.paths | second.paths,
        first.everything or second.everything,
        first.processes or second.processes,
        first.ending or second.ending,
        second.ended,
    )
