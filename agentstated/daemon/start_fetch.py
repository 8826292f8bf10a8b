"""Fetches what a starting container asks for, once this host's own earlier turns are in the spool."""

import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress

from agentstated.archive.archive import Archive
from agentstated.background import aside
from agentstated.errors import Error, StoreUnavailableError
from agentstated.restore import on_start
from agentstated.restore.on_start import Fetched, Request
from agentstated.runtimes.container import Container
from agentstated.spool.destination import Destination
from agentstated.spool.overlay import SpooledStore

# Waits, until a deadline, for the capture of a store's other containers, or of one workspace's.
Settle = Callable[[Destination, str | None, str, float], None]


class StartFetcher:
    def __init__(self, destination: Destination, settle: Settle) -> None:
        self._destination, self._settings, self._settle = destination, destination.settings, settle

    def prefetch(self, container: Container, request: Request) -> Fetched:
        if request.workspace is not None:
            self._catch_up(container, request)
        return on_start.fetch(self._destination.archive, container, request, self._settings, patient=False)

    def _catch_up(self, container: Container, request: Request) -> list[str]:
        """Wait until the spool has what earlier containers wrote. Returns a note if it may not."""
        until = time.monotonic() + self._settings.restore.deadline / 2
        settled = aside(lambda: self._settle(self._destination, request.workspace, container.id, until))
        if settled.exception() or time.monotonic() >= until:
            return ["an earlier container is still being captured, so its last changes may be missing"]
        return []

    def fetch(self, container: Container, request: Request, prefetch: Future[Fetched] | None) -> Fetched:
        def earlier() -> Fetched | None:
            return prefetch.result() if prefetch and not prefetch.exception() else None

        if not (request.asked or request.every_session):
            return Fetched(request)
        destination, settings = self._destination, self._settings
        notes = self._catch_up(container, request)
        try:
            return on_start.fetch(destination.archive, container, request, settings, earlier=earlier).noting(
                *notes
            )
        except StoreUnavailableError as error:
            spool = Archive(
                SpooledStore(destination.store, settings.state_dir, offline=True), destination.codec
            )
            # If the spool has no whole session, the store's failure is the one to report.
            with suppress(Error):
                if request.asked and (fetched := on_start.fetch(spool, container, request, settings)).heads:
                    return fetched.noting(*notes, f"restored from this host's spool alone: {error}")
            raise
