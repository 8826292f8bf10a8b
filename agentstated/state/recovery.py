"""Keeps the ledgers true to the spool. A writer that cannot ask the store has only them to go by."""

import contextlib
from collections.abc import Collection, Mapping
from pathlib import Path

from agentstated.archive import framing, names
from agentstated.archive.codec import Codec
from agentstated.archive.names import Point
from agentstated.archive.records import Checkpoint
from agentstated.archive.state import State
from agentstated.errors import Error
from agentstated.settings import Settings
from agentstated.state import ledger
from agentstated.state.ledger import Ledger, Ledgers


class LedgerRecovery:
    def __init__(self, settings: Settings, codec: Codec) -> None:
        self._settings, self._codec = settings, codec

    def lost(self, session: str, keys: Collection[str]) -> None:
        """These objects will never reach the store. Disown the ledgers that may build on them."""
        lost = {key.removeprefix(names.session_prefix(session)) for key in keys}
        for ledgers in ledger.every(self._settings):
            if session in ledgers.sessions():
                state = loaded.state if (loaded := ledgers.load(session)) else State()
                if not state.point or lost & {state.point.name, *state.holders()}:
                    ledgers.disown(session)

    def found(self, session: str, spooled: Mapping[Point, Path]) -> None:
        """A process has left these checkpoints, in this order. It may have died before it noted them."""
        ends: dict[str, Point] = {}
        for point in {point.writer: point for point in spooled}.values():
            with contextlib.suppress(OSError, Error):
                ends[self._read(session, point, spooled[point]).header.provenance.container] = point
        for ledgers in ledger.every(self._settings) if ends else ():
            if (end := ends.get(ledgers.container[:12])) and not ledgers.disowned(session):
                with contextlib.suppress(OSError, Error), ledgers.claim() as held:
                    if held:
                        self._catch_up(ledgers, session, spooled, end)

    def _catch_up(self, ledgers: Ledgers, session: str, spooled: Mapping[Point, Path], end: Point) -> None:
        old = ledgers.load(session) or Ledger(State())
        state, before = old.state, old.state.point
        for point, path in spooled.items() if before != end else ():
            if point.sequence == (state.point.sequence if state.point else 0) + 1:
                checkpoint = self._read(session, point, path)
                header = checkpoint.header
                if header.parent == state.digest and ledgers.container[:12] == header.provenance.container:
                    state.apply(point, checkpoint)
        if state.point != before:
            had = [
                path
                for path, entry in state.files.items()
                if ledgers.container.startswith(entry.origin or "/")
            ]
            stats: dict[str, object] = dict.fromkeys((*old.stats, *had), 0)
            ledgers.save(session, Ledger(state, stats, old.started_ns))

    def _read(self, session: str, point: Point, path: Path) -> Checkpoint:
        return framing.checked(framing.read_sections(self._codec, path.read_bytes()), session, point)
