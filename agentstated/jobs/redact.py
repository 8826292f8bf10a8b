"""Removes text from every checkpoint, branch and seal of a session, and from this host's copies."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field

from msgspec.structs import replace

from agentstated.archive import names
from agentstated.archive.archive import Archive
from agentstated.archive.maintenance import inventory, rewriting
from agentstated.archive.maintenance.inventory import SessionListing
from agentstated.archive.maintenance.removal import Remover
from agentstated.archive.maintenance.rewriting import History
from agentstated.errors import DamagedError, RefusedError
from agentstated.jobs.redact_edits import Edits, Occurrence
from agentstated.jobs.redact_search import Search
from agentstated.redact.keyring import Keyring
from agentstated.review import catalog
from agentstated.settings import Settings
from agentstated.spool import files as spool_files
from agentstated.spool.overlay import SpooledStore
from agentstated.state import ledger
from agentstated.state.endings import Endings

_ATTEMPTS = 3
_WAIT_FOR_SPOOL = 5.0


@dataclass
class Report:
    id: str
    found: list[Occurrence] = field(default_factory=list)
    # Seals that this host has no key for. They may hold the text.
    unopened_seals: int = 0
    # A writer has yet to close, so its container may hold the text and store it again.
    live: bool = False


class Redactor:
    def __init__(self, settings: Settings, texts: Mapping[bytes, str] | None) -> None:
        """`texts` maps each to the name under which it is reported. None stands for whatever is detected."""
        self.archive, self._settings, self._texts = Archive.from_settings(settings), settings, texts
        # What a seal holds beside the text is sealed again, whatever this host does with new secrets.
        self._keyring = Keyring(replace(settings.secrets, seal=True), settings.encryption)

    def scan(self, session: str) -> Report:
        """It changes nothing."""
        return self._plan(inventory.list_session(self.archive, session))[0]

    def redact(self, session: str) -> Report:
        archive = self.archive
        now = inventory.store_time(archive.store)
        Remover(archive.store, now).check(session)
        capturing = [
            ledgers
            for ledgers in ledger.every(self._settings)
            if ledgers.following is not None and session in ledgers.sessions()
        ]
        rewriting.settle(archive, session, now)
        for _ in range(_ATTEMPTS):
            self._await_spool(session)
            report, plans = self._plan(inventory.list_session(archive, session))
            for history, edits in plans:
                digests = "".join(f"{history.checkpoints[head].digest}\n" for head in history.heads)
                rewriting.rewrite(archive, history, edits, self._keyring.seal(digests.encode()), now)
            if plans:
                # Before the store, or a second run would find nothing and leave these.
                self._forget(session)
            if rewriting.settle(archive, session, now):
                catalog.forget(self._settings, [session])
                # What a running capture added to the replaced checkpoints would be ignored.
                for ledgers in capturing if report.live else ():
                    ledgers.disown(session)
                return report
        raise RefusedError(
            f"session {session} is still being written, so it was left as it is: stop its container first"
        )

    def _plan(self, listing: SessionListing) -> tuple[Report, list[tuple[History, Edits]]]:
        report, plans = Report(listing.id), []
        if rootless := listing.session.lineage.rootless:
            raise DamagedError(
                f"session {listing.id} is damaged: the first checkpoint of writer {min(rootless)} is missing"
            )
        histories = [History(listing, group) for group in listing.groups]
        search = Search(self._keyring, self._texts)
        if self._texts is None:
            # What a rule finds in one place is removed from the others too.
            for history in histories:
                search.run(history)
            search = Search(self._keyring, search.detected, detect=True)
        for history in histories:
            edits = search.run(history)
            found = edits.occurrences(history)
            report.unopened_seals += len(edits.unopened)
            if found:
                history.codec()
                report.found += found
                report.live = report.live or bool(history.group.unsettled)
                plans.append((history, edits))
        return report, plans

    def _await_spool(self, session: str) -> None:
        spooled = SpooledStore(self.archive.store, self._settings.state_dir)
        deadline = time.monotonic() + _WAIT_FOR_SPOOL
        while spooled.waiting(names.session_prefix(session)):
            if time.monotonic() > deadline:
                raise RefusedError(
                    f"part of session {session} is still in this host's spool, so it was left as it is: "
                    "let the daemon or `agentstated sync` upload that first"
                )
            time.sleep(0.1)

    def _forget(self, session: str) -> None:
        settings = self._settings
        ledger.forget(settings, [session])
        Endings(settings.state_dir).forget([session])
        spool_files.forget(spool_files.root(settings.state_dir, settings.store), [session])
        catalog.forget(settings, [session])
