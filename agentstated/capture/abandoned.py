"""Closes the sessions whose container's end nobody could read, so that they never pass for complete."""

from collections.abc import Iterable

from msgspec.structs import replace

from agentstated.capture.checkpointer import Checkpointer
from agentstated.capture.context import run_name
from agentstated.capture.parent import left_open
from agentstated.spool.destination import Destination
from agentstated.state.ledger import Ledgers


def close_unread(
    pipeline: Destination, ledgers: Ledgers, sessions: Iterable[str], reason: str, *, restored: bool
) -> list[str]:
    """Returns the sessions that it marked. The caller holds the container's claim.

    With `restored`, a session that was put into the container may have gone on there unseen.
    """
    closed = []
    for session in sessions:
        if not ((entries := left_open(pipeline, ledgers, session)) and (header := entries.state.header)):
            continue
        provenance, own = header.provenance, entries.restored is None
        if not own:
            if not restored:
                continue
            provenance = replace(provenance, host=pipeline.host, container=ledgers.container[:12], name="")
            entries.restored = None
        gaps = header.summary.gaps | {run_name(ledgers.container, entries.started_ns): reason}
        recorder = Checkpointer(pipeline, ledgers, session, entries, provenance, succeeds=own)
        recorder.commit(entries.state.layout, replace(header.summary, gaps=gaps), close=True)
        closed.append(session)
    return closed
