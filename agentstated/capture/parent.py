"""Which stored checkpoint a capture continues."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field

from agentstated.archive import names
from agentstated.archive.content import matching
from agentstated.archive.layout import escape
from agentstated.archive.names import Point
from agentstated.archive.parallel import ahead
from agentstated.archive.records import Provenance
from agentstated.archive.session import Session
from agentstated.archive.state import State
from agentstated.capture.checkpointer import ORIGIN
from agentstated.capture.context import ContainerContext
from agentstated.errors import DamagedError, DecryptionError, Error
from agentstated.fs.fingerprint import UNVERIFIED
from agentstated.runtimes.container import Container, short_id
from agentstated.state.ledger import Ledger

# Capture goes ahead without the store after this long. A reader then works out how the two writers relate.
PATIENCE = 3.0
# How many of the newest writers a transcript is compared with.
_COMPARED = 4


@dataclass(frozen=True)
class Candidates:
    """What the store says."""

    # The ledger's checkpoint is there, and nothing of the same writer follows it.
    confirmed: bool = False
    heads: list[State] = field(default_factory=list)
    # The ends of other recent writers. The container may have been restored from one of them.
    earlier: list[State] = field(default_factory=list)


def provenance(container: Container, host: str, agent: str) -> Provenance:
    texts = (container.name, container.image, container.user, container.workdir)
    # A header goes with every append, so nothing in it may be long.
    name, image, user, workdir = (escape(text[:200]) for text in texts)
    return Provenance(host, container.workspace.name, container.short_id, name, image, user, workdir, agent)


def exists(session: Session, point: Point, holding: set[str], *, last: bool = False) -> bool:
    """Whether a checkpoint, its ancestors and the objects `holding` its data are still as they were written.

    With `last`, its writer must also have written nothing after it.
    """
    lineage = session.lineage
    try:
        ancestry = list(lineage.ancestry(point))
    except DamagedError:
        return False
    if last and ancestry[0][0].last.sequence != point.sequence:
        return False
    # The log of a writer that another has succeeded is not listed, so it has no known end.
    known = {*lineage.unsettled(), *(writer for writer, run in lineage.runs.items() if run.last.closed)}
    whole = all(run.last.sequence >= end for run, end in ancestry if run.first.writer in known)
    return whole and session.objects.pruned.replaces.keys().isdisjoint({point.name, *holding})


def _readable(session: Session, point: Point) -> State | None:
    """What is damaged, or needs a key that this host lacks, cannot be continued."""
    try:
        return session.state(point)
    except (DamagedError, DecryptionError):
        return None


def last_of(session: Session, container: str) -> State | None:
    """The last state that a container stored, for when no ledger tells."""

    def if_its_own(point: Point) -> Point | None:
        try:
            return point if session.header(point).provenance.container == short_id(container) else None
        except (DamagedError, DecryptionError):
            return None

    runs = sorted(session.lineage.runs.values(), key=lambda run: (-run.modified, -run.last.sequence))
    captured = [run.last for run in runs if run.start.lane in ("", names.LATE)]
    return next(filter(None, (_readable(session, p) for p in ahead(if_its_own, captured) if p)), None)


def look_up(session: Session, ledger: Ledger | None, ours: Provenance, *, exclusive: bool) -> Candidates:
    """With `exclusive`, only a restore can make it continue what another workspace wrote."""
    point = ledger.state.point if ledger else None
    if ledger and point and exists(session, point, ledger.state.holders(), last=not ledger.restored):
        return Candidates(confirmed=True)
    workspace = names.workspace_key(ours.workspace)
    branches = [branch for branch in session.branches if branch.captured]
    branches = [branch for branch in branches if not exclusive or workspace in branch.workspaces]
    branches.sort(key=lambda branch: (branch.workspaces[0] != workspace, branch.foreign))
    points = [branch.head for branch in branches[:_COMPARED]]
    runs = sorted(session.lineage.runs.values(), key=lambda run: -run.modified)
    runs = [run for run in runs if not exclusive or run.start.workspace == workspace]
    # A branch that an SDK store wrote counts once the transcript proves to extend it.
    others = [run.last for run in runs if run.last not in points and run.start.lane != names.REPLACED]
    states = list(ahead(lambda point: _readable(session, point), points + others[: _COMPARED - 1]))
    heads, earlier = list(filter(None, states[: len(points)])), list(filter(None, states[len(points) :]))
    writers = [state.header.provenance.container for state in (*heads, *earlier) if state.header]
    # If the session has long since moved on, this container's old files must not pass for the newest.
    if (
        ours.container not in writers
        and len(runs) > len(writers)
        and (own := last_of(session, ours.container))
    ):
        earlier.append(own)
    return Candidates(False, heads, earlier)


def choose(candidates: Candidates, ours: Provenance, read: Callable[[int, int], bytes]) -> State:
    """This container's own head, else the longest transcript that it extends, else its workspace's head."""

    def extended(state: State) -> bool:
        entry = state.files.get(state.main)
        return bool(entry and entry.size and matching(entry.pieces, read))

    for state in candidates.heads:
        if state.header and state.header.provenance.container == ours.container and extended(state):
            return state
    held = [state for state in (*candidates.heads, *candidates.earlier) if state.main in state.files]
    if found := next(filter(extended, sorted(held, key=lambda state: -state.files[state.main].size)), None):
        return found
    related = (s for s in candidates.heads if s.header and s.header.provenance.workspace == ours.workspace)
    return next(related, State())


def rebased(state: State, old: Ledger | None, ours: Provenance) -> Ledger:
    """Every file is compared afresh. One that this container wrote or had, and now lacks, was deleted."""
    seen, origin = old.stats if old else {}, ours.container[:ORIGIN]
    had = [path for path, entry in state.files.items() if entry.origin == origin or path in seen]
    if state.header and state.header.provenance.container == ours.container:
        had += state.skipped
    return Ledger(state, dict.fromkeys(had, UNVERIFIED), old.started_ns if old else 0)


class ParentSearch:
    """Asks the store in the background, since capture never waits long for the network."""

    def __init__(self, context: ContainerContext, session: str, agent: str, *, trust: bool) -> None:
        """Without `trust`, the ledger's checkpoint is known to be lost."""
        self._context, self._session = context, session
        destination, ledgers = context.destination, context.ledgers
        self.provenance = provenance(context.container, destination.host, agent)
        # The parent may be among what the spool loses from now on.
        self.losses = destination.spool.losses_of(session)
        if not trust:
            ledgers.disown(session)
        self.restored_ns = ledgers.restored_ns(session)
        self.ledger = ledgers.load(session)
        self._trusted = self.ledger if trust and self.ledger and self.ledger.state.point else None
        self.began = context.clock.monotonic()
        stored, trusted = destination.archive.session(session), self._trusted
        self.answer: Future[Candidates] = destination.background(
            lambda: look_up(
                stored, trusted, self.provenance, exclusive=context.container.workspace.is_exclusive
            )
        )
        self.answer.add_done_callback(lambda _: context.access.wake())

    @property
    def ready(self) -> bool:
        if self.answer.done() or self._context.clock.monotonic() - self.began >= PATIENCE:
            return True
        return self._context.destination.uploader.error_of(self._session) is not None

    @property
    def checked(self) -> bool:
        return self.answer.done() and self.answer.exception() is None

    def candidates(self) -> Candidates:
        """Whatever the store has said by now. If nothing, the ledger has to do."""
        try:
            return self.answer.result(0)
        except (Error, TimeoutError):
            return Candidates(confirmed=True)

    def conclude(self, candidates: Candidates, read: Callable[[int, int], bytes]) -> tuple[Ledger, bool]:
        """The ledger to go on from, and whether it is this container's own as it is on disk."""
        if (ledger := self._trusted) and candidates.confirmed:
            own, ledger.restored = not ledger.restored, None
            return ledger, own
        return rebased(choose(candidates, self.provenance, read), self.ledger, self.provenance), False
