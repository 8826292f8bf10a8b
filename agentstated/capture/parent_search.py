"""Which stored checkpoint a capture continues. These need the store, so they run in the background."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from agentstated.archive import names
from agentstated.archive.content import matching
from agentstated.archive.names import Point
from agentstated.archive.parallel import ahead
from agentstated.archive.records import Provenance
from agentstated.archive.session import Session, transcript_path
from agentstated.archive.state import State
from agentstated.errors import DamagedError, DecryptionError
from agentstated.state.ledger import Entries

# How many of the newest writers a transcript is compared with.
_COMPARED = 4


@dataclass(frozen=True)
class Bases:
    """What the store says."""

    # The ledger's checkpoint is there, and nothing of the same writer follows it.
    confirmed: bool = False
    heads: list[State] = field(default_factory=list)
    # The ends of other recent writers. The container may have been restored from one of them.
    earlier: list[State] = field(default_factory=list)


def holders(state: State) -> set[str]:
    """The objects that a writer with this state would refer to, rather than store a piece again."""
    return {place[0] for place in list(state.places.values())}


def stands(session: Session, point: Point, holding: set[str], *, last: bool = False) -> bool:
    """Whether a checkpoint, its ancestors and the objects `holding` its data still exist as written."""
    lineage = session.lineage
    try:
        ancestry = list(lineage.ancestry(point))
    except DamagedError:
        return False
    run = ancestry[0][0]
    if last and run.last.sequence != point.sequence:
        return False
    # The log of a writer that another has succeeded is not listed, so it has no known end.
    known = {*lineage.unsettled(), *(writer for writer, run in lineage.runs.items() if run.last.closed)}
    whole = all(run.last.sequence >= end for run, end in ancestry if run.first.writer in known)
    return whole and session.objects.pruned.replaces.keys().isdisjoint({point.name, *holding})


def look_up(session: Session, entries: Entries | None, workspace: str) -> Bases:
    point = entries.state.point if entries else None
    if entries and point and stands(session, point, holders(entries.state), last=not entries.restored):
        return Bases(confirmed=True)
    ours = names.workspace_key(workspace)
    branches = [branch for branch in session.branches if not branch.lane]
    branches.sort(key=lambda branch: (branch.workspaces[0] != ours, branch.foreign))
    heads = [branch.head for branch in branches[:_COMPARED]]
    runs = sorted(session.lineage.runs.values(), key=lambda run: -run.modified)
    # A branch that an SDK store wrote counts once the transcript proves to extend it.
    earlier = [run.last for run in runs if run.last not in heads and run.start.lane != names.REPLACED]

    def load(point: Point) -> State | None:
        with suppress(DamagedError, DecryptionError):
            return session.state(point)
        return None

    states = list(ahead(load, heads + earlier[: _COMPARED - 1]))
    return Bases(False, list(filter(None, states[: len(heads)])), list(filter(None, states[len(heads) :])))


def choose(bases: Bases, session: str, provenance: Provenance, read: Callable[[int, int], bytes]) -> State:
    """This container's own head, else the longest transcript that it extends, else its workspace's head."""
    path = transcript_path(session)

    def extended(state: State) -> bool:
        entry = state.files.get(path)
        return bool(entry and entry.size and matching(entry.pieces, read))

    for state in bases.heads:
        if state.header and state.header.provenance.container == provenance.container and extended(state):
            return state
    held = [state for state in (*bases.heads, *bases.earlier) if path in state.files]
    if found := next(filter(extended, sorted(held, key=lambda state: -state.files[path].size)), None):
        return found
    kin = (s for s in bases.heads if s.header and s.header.provenance.workspace == provenance.workspace)
    return next(kin, State())
