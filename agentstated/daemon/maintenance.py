"""The daemon's own requests to the store: the check at start, and pruning on a schedule."""

import contextlib
import time
from collections import Counter
from concurrent.futures import Future, wait

from agentstated.archive import hints
from agentstated.archive.archive import Archive
from agentstated.background import aside
from agentstated.errors import StoreUnavailableError
from agentstated.logs import log
from agentstated.spool import overlay
from agentstated.spool.destination import Destination
from agentstated.state import directory
from agentstated.stores.store import Store

_FIRST_ANSWER = 5.0
_PROBE_EVERY = 2.0


def probe(store: Store) -> Future[object]:
    return aside(lambda: list(hints.recent(store, limit=1)))


def first_answer(asked: Future[object]) -> None:
    """Raise a permanent error from the store. A timeout or a transient error is only an outage."""
    wait([asked], _FIRST_ANSWER)
    error = asked.exception() if asked.done() else None
    if error and not isinstance(error, StoreUnavailableError):
        raise error


class Maintenance:
    def __init__(self, destination: Destination) -> None:
        self._destination = destination
        # This file exists once the store has answered, and is touched at each prune.
        self._stamp = directory.for_store(destination.settings.state_dir, "stores", destination.store.url)
        self._probe: Future[object] | None = probe(destination.store)
        self._probed = time.monotonic()
        self._pruning: Future[None] | None = None
        self.store_error: str | None = None
        self.prune_error: str | None = None

    def check_store(self) -> None:
        """Raise the store's error if it has never worked. One that has worked before is retried."""
        assert self._probe
        if not self._stamp.exists():
            first_answer(self._probe)
        self.tend()

    def tend(self) -> None:
        if self._probe:
            if not self._probe.done():
                return
            error = self._probe.exception()
            self.store_error = str(error) if error else None
            if not error:
                self._probe = None
            elif time.monotonic() - self._probed >= _PROBE_EVERY:
                self._probe, self._probed = (
                    probe(self._destination.store),
                    time.monotonic(),
                )
        if self._probe or (self._pruning and not self._pruning.done()):
            return
        every = self._destination.settings.retention.prune_every
        with contextlib.suppress(OSError):
            if not self._stamp.exists():
                directory.make_private(self._stamp.parent)
                self._stamp.touch(0o600)
            elif every and abs(time.time() - self._stamp.stat().st_mtime) >= every:
                self._stamp.touch()
                self._pruning = self._destination.background(self._prune)

    def _prune(self) -> None:
        from agentstated.archive.maintenance.pruning import prune

        destination = self._destination
        archive, settings = Archive(destination.store, destination.codec), destination.settings
        spooled = overlay.SpooledStore(destination.store, settings.state_dir).holds
        try:
            done = prune(archive, settings.retention, destination.host, spooled=spooled)
        except Exception as error:
            # A store that denies deletes still captures.
            self.prune_error = f"the last prune failed: {error}"
            log().warning("cannot prune", store=destination.store.url, cause=str(error))
            return
        for step in done.actions:
            log().info("pruned", session=step.session, action=step.action, reason=step.reason, size=step.size)
        for session, reason in done.failed.items():
            log().warning("cannot prune", session=session, cause=reason)
        actions = dict(Counter(step.action for step in done.actions))
        log().info(
            "finished pruning",
            store=destination.store.url,
            actions=actions,
            unthinned=len(done.unthinned),
            notes=done.notes,
        )
        left = f"the last prune left {len(done.failed)} sessions alone: see `agentstated verify`"
        self.prune_error = left if done.failed else None
