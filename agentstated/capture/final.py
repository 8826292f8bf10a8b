"""A pass that puts nothing off: for a container's end, for `sync`, and for the daemon's own stop."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import wait
from dataclasses import replace

from agentstated.capture import abandoned
from agentstated.capture.context import ContainerContext, Pass
from agentstated.capture.session import Phase, SessionCapture
from agentstated.capture.sessions import SessionTable
from agentstated.errors import EngineError
from agentstated.runtimes.access import Activity

# A dying container waits for us, so the store gets only this long to answer. `sync` can give it longer.
STORE_WAIT, _PATIENT_STORE_WAIT = 0.7, 200.0
# Bulk reading stops this often, to see whether a transcript has grown or the time is up.
_SLICE = 0.2
# The end of a container that is being removed is read for at most this long.
_LAST_READ = 45.0
# With more than this waiting behind it, the conversation gets a checkpoint of its own.
_MUCH, _MUCH_FOR_A_JOB = 8 << 20, 256 << 10
# A checkpoint's list of files is held in memory several times over, so none is longer than this.
_MOST_STAGED = 20_000
# How often to go back to files that changed while they were read.
_SECOND_LOOKS = 3


def advance(
    context: ContainerContext, sessions: Sequence[SessionCapture], this: Pass, *, originals: bool
) -> None:
    """Read for one slice of time: every session's conversation first, then the working files."""
    until = context.clock.monotonic() + _SLICE
    for session in sessions:
        if (files := session.files) and files.conversation.batch:
            with session.boundary():
                files.advance(files.conversation, until)
                much = _MUCH_FOR_A_JOB if this.options.everything else _MUCH
                if not files.conversation.batch and files.work.batch and files.work.size() > much:
                    session.commit(this)
    for session in sessions:
        if files := session.files:
            with session.boundary():
                files.advance(files.work, until)
                if originals and not files.work.batch:
                    files.begin_originals()
                    files.advance(files.originals, until)
                if len(files.checkpointer.staged) >= _MOST_STAGED:
                    session.commit(this)
    context.beat()


class FinalPass:
    def __init__(
        self,
        context: ContainerContext,
        table: SessionTable,
        this: Pass,
        deadline: Callable[[], float],
        progress: Callable[[], None],
    ) -> None:
        self._context, self._clock, self._table, self._this = context, context.clock, table, this
        self._given_deadline, self._progress = deadline, progress
        self._read_by = math.inf
        # Why some files were listed as lost without being read.
        self._gave_up: str | None = None

    def flush(self) -> None:
        """Spool all that is there now, and leave the sessions open."""
        self._settle(Activity(everything=True), patient=False)
        self._drain(originals=True)
        for session in self._table:
            with session.boundary():
                session.commit(self._this)

    def close(self, activity: Activity, *, patient: bool) -> bool:
        """Spool all that is there now, and close the sessions. True if it read the container's whole end."""
        context, access = self._context, self._context.access
        if not patient and context.container.auto_remove:
            self._read_by = self._clock.monotonic() + _LAST_READ
        gap = failure = None
        try:
            self._settle(activity, patient=patient)
            if not self._this.ended and access.wait(0).ended:
                self._this = replace(self._this, ended=True)
                self._settle(Activity(everything=True), patient=patient)
        except EngineError as error:
            gap = failure = str(error)
        finally:
            if self._this.ended:
                gap = access.release() or gap
        gap = self._after_release(lost=failure is not None) or gap or context.trees.fault()
        already = context.ledgers.finished == context.container.started_ns
        self._commit(
            None if self._this.ended and already else gap, vouched=self._this.ended and not (gap or already)
        )
        complete = self._this.ended and not (failure or self._gave_up or any(s.error for s in self._table))
        if complete:
            context.ledgers.mark(context.container.started_ns, finished=True)
        return complete

    def _deadline(self) -> float:
        return min(self._given_deadline(), self._read_by)

    def _settle(self, activity: Activity, *, patient: bool) -> None:
        """Stage all that is there now. What cannot be staged in time is listed as lost."""
        context, table, this = self._context, self._table, self._this
        context.beat()
        table.discover(Activity(activity.paths, everything=True), this, deep=True)
        table.add_included(this)
        self._open(patient=patient)
        scanned = all(session.files for session in table)
        for session in table:
            if session.files:
                # At an end, logs are compared in full only once the engine has been let go.
                session.files.recheck(logs=this.verify, now=True)
        if this.ended:
            for session, around in table.surroundings(this):
                with session.boundary():
                    session.look_at_conversation(around, this)
        # A full scan takes time that a container on its way out may not have. So what events have named is
        # read before it, unless no scan has yet shown which credential files there are to learn from.
        if scanned and this.ended and (context.access.has_file_events or context.container.auto_remove):
            table.observe(Activity(activity.paths), this)
            self._drain(originals=False)
            for session in table if context.access.dies_with_container else ():
                with session.boundary():
                    session.commit(this)
        table.observe(Activity(everything=True), this, deep=True)
        self._drain(originals=False)
        for _ in range(_SECOND_LOOKS):
            if not any(session.files and session.files.has_misses for session in table):
                break
            context.fs.forget()
            table.observe(Activity(), this)
            self._drain(originals=False)
        for session in table:
            if session.files:
                session.files.give_up_databases()

    def _open(self, *, patient: bool) -> None:
        """Give the store a moment to say what each session continues, and then go ahead."""
        table, this, uploader = self._table, self._this, self._context.destination.uploader
        table.open_ready(this, active=True)
        for _ in range(2):
            asked = (s for s in table if s.phase is not Phase.FAILED and not uploader.error_of(s.id))
            answers = [s.check_parent(closing=this.ended and s.has_changed) for s in asked]
            left = self._deadline() - self._clock.monotonic()
            patience = min(_PATIENT_STORE_WAIT, left / 2) if patient else min(STORE_WAIT, left)
            self._context.heartbeat = None
            wait([answer for answer in answers if answer is not None], max(patience, 0))
            lost = [session for session in table if session.parent_is_lost()]
            for session in lost:
                session.reopen(trust=False)
            if not lost:
                break
        for session in table:
            if session.phase is Phase.OPENING:
                with session.boundary():
                    session.open()

    def _drain(self, *, originals: bool) -> None:
        destination = self._context.destination
        while waiting := [s for s in self._table if s.files and s.files.has_unread(originals=originals)]:
            for session in waiting:
                with session.boundary():
                    session.begin(self._this)
            advance(self._context, waiting, self._this, originals=originals)
            unread = [s.files for s in waiting if s.files and s.files.has_unread(originals=originals)]
            reason = None
            if self._clock.monotonic() >= self._deadline():
                reason = "there was no time left to read it"
            elif unread and all(files.blocked and files.busy for files in unread):
                if not destination.spool.size or any(destination.uploader.error_of(s.id) for s in waiting):
                    reason = "the spool or its disk was full"
                self._clock.sleep(0.01)
            for files in unread if reason else ():
                self._gave_up = self._gave_up if files.idle else reason
                files.give_up(reason or "")
            self._progress()

    def _after_release(self, *, lost: bool) -> str | None:
        """What needs only open files and the image. Returns why it failed, if it did."""
        for session in self._table:
            if files := session.files:
                if lost:
                    files.keep_only_open()
                files.verify_open()
        try:
            self._drain(originals=True)
        except EngineError as error:
            return str(error)
        return None

    def _commit(self, gap: str | None, *, vouched: bool) -> None:
        context, this = self._context, self._this
        for session in self._table:
            with session.boundary():
                concerned = session.role.follows_trees or session.has_changed
                if session.files and session.files.idle:
                    # Nothing is left to read, so this only notes the last tool call.
                    session.begin(this)
                session.commit(this, close=True, gap=gap if concerned else None, vouched=vouched)
        if this.ended:
            for session in self._table:
                if session.error:
                    reason = f"its capture failed: {session.error}"
                    abandoned.close_unread(
                        context.destination, context.ledgers, [session.id], reason, restored=True
                    )
            unseen = context.ledgers.sessions() - self._table.sessions.keys()
            reason = gap or next(iter(self._table.errors), "its files were gone when its end was read")
            abandoned.close_unread(
                context.destination, context.ledgers, unseen, reason, restored=bool(gap or self._table.errors)
            )
