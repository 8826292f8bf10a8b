"""The last step of a capture, for the daemon, `run`, `sync` and the sidecar alike."""

from agentstated.capture import parent
from agentstated.capture.container import ContainerCapture
from agentstated.capture.result import CaptureResult, SessionResult
from agentstated.runtimes.container import Container
from agentstated.spool.destination import Destination
from agentstated.state.endings import Ending, Endings, SessionEnd
from agentstated.state.ledger import Ledgers


def finish(destination: Destination, capture: ContainerCapture, *, compact: bool = True) -> None:
    """Compact the sessions, and if the container's end has been met, tell `wait` how that went."""
    if compact:
        capture.compact()
    if capture.ended:
        container = capture.container
        ending = describe(
            container, destination.store.url, capture.result(), read=capture.finished is not None
        )
        Endings(destination.settings.state_dir).end(ending, container.started_ns)


def describe(container: Container, store: str, result: CaptureResult, *, read: bool) -> Ending:
    """`read` says that the container's end was read in full."""
    sessions = [_session_end(session, read=read) for session in result.sessions]
    return Ending(container.id, container.name, store, sessions, read and result.complete)


def last_checkpoints(destination: Destination, ledgers: Ledgers, *, read: bool) -> list[SessionEnd]:
    """Where a container's sessions were left, for when no capture has lasted to say so."""
    found = []
    for session in sorted(ledgers.sessions()):
        ledger = ledgers.load(session)
        if ledger and ledger.restored:
            continue
        stored = destination.archive.session(session)
        state = ledger.state if ledger and ledger.state.point else parent.last_of(stored, ledgers.container)
        if state:
            found.append(_session_end(SessionResult.of(session, state), read=read))
    return found


def _session_end(session: SessionResult, *, read: bool) -> SessionEnd:
    complete = read and not (session.lost or session.gaps)
    return SessionEnd(session.id, session.workspace, session.checkpoint, session.digest, complete)
