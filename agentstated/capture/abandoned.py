"""Closes the sessions whose container's end nobody could read, so that they never pass for complete."""

from collections.abc import Iterable

from msgspec.structs import replace

from agentstated.archive.state import State
from agentstated.capture import parent
from agentstated.capture.checkpointer import Checkpointer
from agentstated.capture.context import lifetime
from agentstated.runtimes.container import short_id
from agentstated.spool.destination import Destination
from agentstated.state.ledger import Ledger, Ledgers


def close_unread(
    destination: Destination, ledgers: Ledgers, sessions: Iterable[str], reason: str, *, restored: bool
) -> list[str]:
    """Returns the sessions that it marked. The caller holds the container's claim.

    With `restored`, a session that was put into the container may have gone on there unseen.
    """
    closed = []
    for session in sessions:
        if not ((ledger := _left_open(destination, ledgers, session)) and (header := ledger.state.header)):
            continue
        provenance, own = header.provenance, ledger.restored is None
        if not own:
            if not restored:
                continue
            provenance = replace(
                provenance, host=destination.host, container=short_id(ledgers.container), name=""
            )
            ledger.restored = None
        gaps = header.summary.gaps | {lifetime(ledgers.container, ledger.started_ns): reason}
        checkpointer = Checkpointer(destination, ledgers, session, ledger, provenance, succeeds=own)
        checkpointer.commit(ledger.state.layout, replace(header.summary, gaps=gaps), close=True)
        closed.append(session)
    return closed


def _left_open(destination: Destination, ledgers: Ledgers, session: str) -> Ledger | None:
    """The checkpoint for a closing one to follow: the container's last, or the one restored into it.

    The store has to be asked. The closing checkpoint must not follow one that was lost, and is not
    needed if another container has already continued the session.
    """
    losses = destination.spool.losses_of(session)
    ledger, stored = ledgers.load(session), destination.archive.session(session)
    point = ledger.state.point if ledger else None
    if ledger and point and (header := ledger.state.header):
        if ledger.restored:
            return ledger
        if point.closed or header.provenance.container != short_id(ledgers.container):
            return None
    if not (ledger and point and parent.exists(stored, point, ledger.state.holders(), last=True)):
        state, disowned = parent.last_of(stored, ledgers.container), ledgers.disowned(session)
        ledger = Ledger(state or State(), started_ns=ledger.started_ns if ledger else 0, updates=None)
        point = state.point if state and state.point and (disowned or not state.point.closed) else None
    is_head = point and any(branch.head.id == point.id for branch in stored.branches)
    if destination.spool.losses_of(session) != losses:
        return _left_open(destination, ledgers, session)
    if is_head:
        return ledger
    if ledgers.disowned(session):
        ledgers.drop(session)
    return None
