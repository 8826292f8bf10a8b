"""Waiting until a container has ended and the store has its end. It only looks, and captures nothing."""

import math
import os
import time
from concurrent.futures import wait as wait_for
from contextlib import closing, suppress

from agentstated import config
from agentstated.archive.archive import Archive
from agentstated.archive.codec import Codec
from agentstated.background import aside
from agentstated.errors import (
    EngineError,
    NoDaemonError,
    NotFoundError,
    StoreUnavailableError,
    TimedOutError,
    UsageError,
)
from agentstated.runtimes import labels
from agentstated.runtimes.container import Container, short_id
from agentstated.runtimes.factory import open_runtime
from agentstated.settings import Settings, same_store
from agentstated.spool.overlay import SpooledStore
from agentstated.state import directory
from agentstated.state.endings import Ending, Endings, Record, SessionEnd
from agentstated.stores.factory import open_store

_POLL, _SLOWEST_POLL = 0.02, 0.25
# How long a daemon may take to notice a container, to restart, or to send what only its memory holds.
_GRACE = 10.0
# The daemon's record of a container that is gone already is at most this late.
_GONE_GRACE = 1.0


def wait(settings: Settings, reference: str, timeout: float | None = None) -> Ending:
    """`reference` is a name, an id or the start of one. Raises `TimedOutError` after `timeout` seconds."""
    waiter = _Waiter(settings, reference, math.inf if timeout is None else time.monotonic() + timeout)
    return waiter.wait()


class _Waiter:
    def __init__(self, settings: Settings, reference: str, deadline: float) -> None:
        self._settings, self._reference, self._deadline = settings, reference, deadline
        self._endings = Endings(settings.state_dir)
        self._began = self._attended = time.monotonic()
        self._lacking_since = math.inf

    def wait(self) -> Ending:
        if os.path.isdir(folder := self._settings.state_dir) and not os.access(folder, os.R_OK | os.X_OK):
            raise NoDaemonError(f"the state directory {folder} belongs to another user: try sudo")
        container, started_ns = self._identify()
        self._attended = time.monotonic()
        while True:
            record = self._endings.read(container)
            if not record or record.started_ns < started_ns:
                self._require_notice()
                self._pause("it is not being captured yet")
            elif not record.ending:
                self._pause_if_attended(record, "its end has yet to be read")
            elif _holds(self._spooled_store(record.ending), record.ending):
                self._pause_if_attended(record, f"its end is still in the spool for {record.ending.store}")
            elif self._is_stored(record, record.ending):
                return record.ending

    def _is_stored(self, record: Record, ending: Ending) -> bool:
        """Once the spool has none of it. It pauses before it says no."""
        try:
            if not (lacking := self._lacking(ending)):
                return True
        except StoreUnavailableError as error:
            self._pause(str(error))
            return False
        why = f"{ending.store} lacks checkpoint {lacking.checkpoint} of session {lacking.id}"
        self._lacking_since = min(self._lacking_since, time.monotonic())
        if time.monotonic() - self._lacking_since > _GRACE or not self._is_attended(record):
            raise NotFoundError(f"{why}: it has been removed since, or was lost on its way")
        self._pause(why)
        return False

    def _identify(self) -> tuple[str, int]:
        """The container's id, and the earliest start whose end counts."""
        unreachable = None
        try:
            if container := self._inspect():
                return container.id, container.started_ns
        except EngineError as error:
            unreachable = error
        until = time.monotonic() + _GONE_GRACE
        while not (found := self._endings.resolve(self._reference)):
            if time.monotonic() >= min(until, self._deadline):
                raise unreachable or NotFoundError(
                    f"there is no container {self._reference}, and {self._settings.state_dir} has no record "
                    "of one from the last 7 days"
                )
            time.sleep(_POLL)
        if len(found) > 1:
            examples = ", ".join(map(short_id, found[:4]))
            raise UsageError(f"{self._reference!r} is the start of several containers' ids ({examples})")
        return found[0], 0

    def _inspect(self) -> Container | None:
        """Once it has started. None if it is gone."""
        settings, reference = self._settings, self._reference
        runtime = open_runtime(config.host_id(settings), state_dir=settings.state_dir)
        with closing(runtime), suppress(NotFoundError):
            while (container := runtime.inspect(reference)).state == "created":
                reference = container.id
                self._pause("it has not been started")
            if labels.RUNNER in container.labels or labels.is_enabled(
                container.labels, opt_in=settings.opt_in
            ):
                return container
            raise UsageError(f"{container.name} is left alone, by its {labels.ENABLE} label or by opt_in")
        # Its name may since have passed to another container, or have been an earlier one's.
        self._reference = reference
        return None

    def _spooled_store(self, ending: Ending) -> SpooledStore:
        return SpooledStore(open_store(self._settings_of(ending)), self._settings.state_dir)

    def _settings_of(self, ending: Ending) -> Settings:
        for each in self._settings.every_store():
            if same_store(each.store, ending.store):
                return each
        raise UsageError(f"{ending.name} was captured to another store: add --store {ending.store}")

    def _lacking(self, ending: Ending) -> SessionEnd | None:
        """A session whose last checkpoint the store itself does not show. It needs no key."""
        archive = Archive(open_store(self._settings_of(ending)), Codec())
        answer = aside(lambda: next((end for end in ending.sessions if not _has(archive, end)), None))
        # A last look is given some time, so that a timeout of zero can still say yes.
        left = max(self._deadline - time.monotonic(), _GONE_GRACE)
        if not wait_for([answer], None if math.isinf(left) else left).done:
            raise StoreUnavailableError(f"{ending.store} does not answer")
        return answer.result()

    def _daemon_runs(self) -> bool:
        return directory.has_daemon(self._settings.state_dir)

    def _is_attended(self, record: Record) -> bool:
        return self._daemon_runs() or os.path.exists(f"/proc/{record.pid}")

    def _require_notice(self) -> None:
        if time.monotonic() - self._attended <= _GRACE:
            return
        if not self._daemon_runs():
            raise self._no_daemon("it is not being captured")
        raise NotFoundError(
            f"the daemon on {self._settings.state_dir} has no record of capturing {self._reference}: "
            "see `agentstated status`, and check only_label"
        )

    def _pause_if_attended(self, record: Record, why: str) -> None:
        if self._is_attended(record):
            self._attended = time.monotonic()
        elif time.monotonic() - self._attended > _GRACE:
            raise self._no_daemon(why)
        self._pause(why)

    def _no_daemon(self, why: str) -> NoDaemonError:
        return NoDaemonError(
            f"{self._reference}: {why}, and no daemon is running on {self._settings.state_dir}: "
            "start `agentstated daemon`"
        )

    def _pause(self, why: str) -> None:
        now = time.monotonic()
        if now >= self._deadline:
            raise TimedOutError(f"gave up waiting for {self._reference}: {why}")
        time.sleep(min(max(_POLL, (now - self._began) / 20), _SLOWEST_POLL, self._deadline - now))


def _holds(spooled: SpooledStore, ending: Ending) -> bool:
    """Hints count, since `latest` needs them. What a later container has spooled does not."""
    writers = [end.checkpoint.partition(".")[0] for end in ending.sessions]
    return any(writer in key for key in spooled.waiting() for writer in writers)


def _has(archive: Archive, end: SessionEnd) -> bool:
    session, (writer, _, sequence) = archive.session(end.id), end.checkpoint.partition(".")
    if writer in session.dead:
        raise NotFoundError(f"session {end.id} was stored, but has since been removed or redacted")
    run = session.lineage.runs.get(writer)
    # The log of a writer that another has succeeded is not listed.
    return bool(run and (run.last.sequence >= int(sequence) or writer not in session.lineage.unsettled()))
