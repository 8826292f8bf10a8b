"""Captures one container: once, or for as long as it runs. The daemon, `sync` and `run` all come here."""

import contextlib
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from queue import SimpleQueue
from typing import Any

from msgspec.structs import replace

from agentstated.archive.records import digest
from agentstated.capture import abandoned
from agentstated.capture.context import ContainerContext
from agentstated.capture.options import CaptureOptions
from agentstated.capture.result import CaptureResult, SessionResult
from agentstated.capture.scheduler import GATHER
from agentstated.capture.session import SessionCapture
from agentstated.capture.sessions import SessionTable
from agentstated.errors import EngineError, Error, SpoolError, StoreUnavailableError
from agentstated.logs import log
from agentstated.runtimes.access import Access, Activity
from agentstated.settings import MINUTE
from agentstated.spool.destination import Destination

# Bulk reading stops this often, to see whether a transcript has grown.
_SLICE = 0.2
_TICK = 0.05
# A dying container waits for us, so the store gets only this long to answer, and large logs stay as tailed.
_LAST_WAIT = 0.7
_LAST_READ = 45.0
_LAST_RECHECK = 128 << 20
_SNAPSHOT_WAIT = 20.0
# A session that no longer runs is closed after this long, though its container may run on for months.
_RETIRE_AFTER = 10 * MINUTE


class ContainerCapture:
    """The caller holds the container's claim. Only `stop`, `request` and `outcome` are for other threads."""

    def __init__(
        self,
        pipeline: Destination,
        access: Access,
        options: CaptureOptions,
        progress: Callable[[], None] = lambda: None,
    ) -> None:
        self._progress = progress
        self._site = ContainerContext(pipeline, access, options)
        self._pipeline, self._access = pipeline, access
        self.roster = SessionTable(self._site)
        self.trackers = self.roster.trackers
        self._requests: SimpleQueue[tuple[CaptureOptions, Future[CaptureResult]]] = SimpleQueue()
        self._stop_by: float | None = None
        # Why the spool cannot be written, and until when it is left alone.
        self.trouble: str | None = None
        self._resume_at = 0.0
        # On the monotonic clock: since when this has been at work without a pause, for the watchdog.
        self.working_since: float | None = None

    def once(self, deadline: float | None = None) -> CaptureResult:
        """Put everything that is there now in the spool, and close the sessions."""
        self._site.ended = self._access.wait(0).ended
        return self._end(deadline, patient=True)

    def follow(self) -> CaptureResult:
        """Capture until the container's end has been read, or until `stop`."""
        every = self._pipeline.settings.capture.rescan_every
        hints, rescan_at, calm = self._access.wait(0), 0.0, 1
        try:
            while not hints.ended and self._stop_by is None:
                self.working_since = began = time.monotonic()
                if rescan := began >= rescan_at:
                    hints.everything = True
                with self._spooling():
                    self.roster.observe(hints, deep=rescan)
                    if rescan:
                        # File events make this a formality, so a container where nothing happens gets fewer.
                        calm = 1 if any(t.waiting_since for t in self.trackers.values()) else min(calm + 1, 5)
                        rescan_at = began + max(
                            every * calm, 100 * (time.monotonic() - began) * (every >= MINUTE)
                        )
                    self._store(hurry=hints.ending)
                    self._answer()
                self.working_since = None
                hints = self._wait(rescan_at, time.monotonic() - began)
            self._site.ended = hints.ended
            if hints.ended:
                return self._end(None, patient=False)
            self._settle(self._stop_by, patient=False, largest=0)
            self._commit_all()
            return self.outcome()
        except EngineError:
            with contextlib.suppress(SpoolError):
                self._commit_all()
            raise
        finally:
            while not self._requests.empty():
                self._requests.get()[1].cancel()
            for tracker in self.trackers.values():
                if tracker.recorder:
                    tracker.recorder.discard()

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

    def outcome(self) -> CaptureResult:
        trackers = list(self.trackers.values())
        sessions = [
            SessionResult.of(t.session, t.recorder.state)
            for t in trackers
            if t.recorder and t.recorder.state.point
        ]
        return CaptureResult(sessions, self.roster.left_alone, self.roster.refused)

    def confirm(self) -> None:
        """With nothing new to send, only the store's earlier answer shows that it has the sessions."""
        if not self._pipeline.uploader.objects_sent:
            for tracker in self.trackers.values():
                if not tracker.opening.answer.done():
                    raise StoreUnavailableError(f"{self._pipeline.store.url} did not answer in time")
                tracker.opening.answer.result()

    def compact(self, deadline: float | None = None) -> None:
        """After the end: leave each session so that a restore takes a handful of requests."""
        deadline = deadline or time.monotonic() + _SNAPSHOT_WAIT
        for tracker in self.trackers.values():
            if tracker.recorder:
                tracker.recorder.compact(closing=True, wait=max(deadline - time.monotonic(), 0))

    def _wait(self, until: float, worked: float) -> Activity:
        now, trackers = time.monotonic(), self.trackers.values()
        if any(t.busy and not t.blocked for t in trackers) and now >= self._resume_at:
            return self._access.wait(0)
        for tracker in trackers:
            recorder = tracker.recorder
            if recorder is None or recorder.unsure or recorder.compacting or tracker.blocked:
                until = min(
                    until,
                    now
                    + max(_TICK, self._access.filesystem.tick_ns / 1e9 * bool(recorder and recorder.unsure)),
                )
            if not tracker.blocked and (due := tracker.due()) is not None:
                until = min(until, max(due, now + GATHER))
        if self.trouble:
            until = min(until, now + 0.5)
        if self.roster.fading:
            until = min(until, now + 10)
        hints = self._access.wait(max(until, self._resume_at) - now)
        if hints.paths and not hints.ended:
            # A container that floods us with events gets about a fifth of our time.
            self._access.linger(min(max(GATHER, 4 * worked), 0.5) if self.trackers else GATHER / 3)
            more = self._access.wait(0)
            hints = Activity(
                hints.paths | more.paths,
                hints.everything or more.everything,
                hints.processes or more.processes,
                ended=more.ended,
            )
        return hints

    @contextlib.contextmanager
    def _spooling(self) -> Iterator[None]:
        try:
            yield
        except SpoolError as error:
            if self.trouble != str(error):
                log().error("cannot spool", container=self._access.container.name, cause=str(error))
            self.trouble, self._resume_at = str(error), time.monotonic() + 1
            for tracker in self.trackers.values():
                tracker.reopen(trust=not tracker.base_lost())

    def _store(self, *, hurry: bool) -> None:
        now = time.monotonic()
        if now < self._resume_at:
            return
        ready = []
        for tracker in self.trackers.values():
            check = tracker.check_base()
            if check and not check.done() and now - (tracker.waiting_since or now) < _LAST_WAIT:
                continue
            due = tracker.due()
            if tracker.busy or (due is not None and (hurry or due <= now)):
                tracker.start(hurry=hurry)
                ready.append(tracker)
            elif (recorder := tracker.recorder) and not recorder.staged:
                retired = not tracker.following and now - tracker.stored_at > _RETIRE_AFTER
                if retired and recorder.writer.started and tracker.idle:
                    tracker.commit(close=True)
                recorder.compact(closing=retired and not recorder.writer.started)
        self._advance(ready, now + _SLICE)
        for tracker in ready:
            # While bulk files are being read, what is ready goes out at the usual pace.
            if not tracker.busy or ((due := tracker.due()) is not None and due <= now):
                tracker.commit()
                self.trouble = None
            if tracker.recorder and not tracker.busy:
                tracker.recorder.compact()
        if self.trouble and all(tracker.idle for tracker in self.trackers.values()):
            self.trouble = None

    def _advance(self, trackers: list[SessionCapture], until: float) -> None:
        for lane in (0, 1):
            for tracker in trackers:
                tracker.advance(lane, until)

    def _answer(self) -> None:
        while not self._requests.empty():
            asked, future = self._requests.get()
            site, before = self._site, self._site.options
            site.vault.learn_tokens(asked.secrets)
            site.vault.always |= set(asked.mask_env)
            site.vault.learn_environment(self._access.container.env, again=True)
            retain = before.retain if asked.retain is None else asked.retain
            kept = replace(
                before,
                tags=before.tags | asked.tags,
                retain=retain,
                include=tuple({*before.include, *asked.include}),
            )
            site.options = replace(kept, everything=asked.everything or before.everything)
            try:
                self._settle(None, patient=False, largest=float("inf") if asked.everything else 0)
                self._commit_all()
                future.set_result(self.outcome())
            except Error as error:
                future.set_exception(error)
                raise
            finally:
                site.options, site.settling, site.compared_up_to = kept, False, 0
                for tracker in self.trackers.values():
                    tracker.stale = True

    def _commit_all(self) -> None:
        for tracker in self.trackers.values():
            tracker.commit()

    def _settle(self, deadline: float | None, *, patient: bool, largest: float) -> str | None:
        """Stage all that is there now. If some of it could not be, list that as lost and say why."""
        site = self._site
        site.settling, site.compared_up_to = True, largest
        for tracker in self.trackers.values():
            tracker.recheck(largest)
            if site.ended and tracker.recorder and (tracker.recorder.writer.started or tracker.waiting_since):
                tracker.check_base(closing=True)
        self.roster.observe(Activity(everything=True), deep=True)
        if (
            not self.trackers
            and site.options.everything
            and (site.options.include or self._pipeline.settings.capture.include)
        ):
            session = "files-" + digest(repr((site.run, sorted(site.options.tags.items()))).encode())[:16]
            self.roster.track(session, SessionCapture(site, session, None))
        for _ in range(2):
            trackers = list(self.trackers.values())
            answers: list[Future[Any] | None] = [
                t.check_base() if t.recorder else t.opening.answer for t in trackers
            ]
            if not self._pipeline.uploader.error:
                patience = min(
                    10 * _SNAPSHOT_WAIT if patient else _LAST_WAIT,
                    (deadline or float("inf")) - time.monotonic(),
                )
                wait(
                    [answer for answer in answers if answer is not None],
                    max(patience / (2 if deadline and patient else 1), 0),
                )
            lost = [tracker for tracker in trackers if tracker.base_lost()]
            for tracker in lost:
                tracker.reopen(trust=False)
            if not lost:
                break
        for tracker in trackers:
            if tracker.recorder is None:
                tracker.following |= tracker.sighting is None
                tracker.open()
                tracker.recheck(largest)
        return self._drain(trackers, deadline)

    def _drain(self, trackers: list[SessionCapture], deadline: float | None) -> str | None:
        uploader = self._pipeline.uploader
        while waiting := [tracker for tracker in trackers if not tracker.idle]:
            for tracker in waiting:
                tracker.start(hurry=True)
            self._advance(waiting, time.monotonic() + _SLICE)
            reason = None
            if deadline is not None and time.monotonic() >= deadline:
                reason = "there was no time left to read it"
            elif all(t.idle or (t.blocked and t.busy) for t in waiting) and any(t.blocked for t in waiting):
                if uploader.error or not self._pipeline.spool.backlog.queues:
                    reason = "the spool or its disk was full"
                time.sleep(0.01)
            if reason and not all(tracker.idle for tracker in waiting):
                for tracker in waiting:
                    tracker.give_up(reason)
                return reason
            self._progress()
            if self.working_since:
                self.working_since = time.monotonic()
        return None

    def _end(self, deadline: float | None, *, patient: bool) -> CaptureResult:
        site, container = self._site, self._access.container
        if not patient and container.auto_remove:
            deadline = time.monotonic() + _LAST_READ
        gap, again = None, False
        try:
            again = (
                self._settle(deadline, patient=patient, largest=float("inf") if patient else _LAST_RECHECK)
                is not None
            )
            if not site.ended and self._access.wait(0).ended:
                site.ended = True
                again = self._settle(deadline, patient=patient, largest=0) is not None
        except EngineError as error:
            gap, again = str(error), True
        finally:
            if site.ended:
                gap = self._access.release() or gap
        if site.ended and site.ledgers.finished == container.started_ns:
            gap = None
        for tracker in self.trackers.values():
            if tracker.recorder is None:
                continue
            concerned = tracker.following or tracker.recorder.writer.started or bool(tracker.recorder.staged)
            tracker.commit(
                close=True,
                gap=gap if concerned else None,
                vouched=site.ended and not gap and site.ledgers.finished != container.started_ns,
            )
        if site.ended:
            unseen = site.ledgers.sessions() - {s for s, tracker in self.trackers.items() if tracker.recorder}
            reason = gap or "its files were gone when its end was read"
            abandoned.close_unread(self._pipeline, site.ledgers, unseen, reason, restored=bool(gap))
            if not again:
                site.ledgers.mark(container.started_ns, finished=True)
        return self.outcome()
