"""All that `show` says of a session at one checkpoint."""

import posixpath
import time
from collections.abc import Iterable, Iterator
from datetime import datetime

from msgspec import Struct

from agentstated.agents.registry import agent_of, is_transcript
from agentstated.archive import names
from agentstated.archive.branches import Branch
from agentstated.archive.layout import Layout, unescape
from agentstated.archive.names import Point
from agentstated.archive.parallel import ahead
from agentstated.archive.records import KINDS, Base, Kind, Provenance
from agentstated.archive.session import Session
from agentstated.archive.state import State
from agentstated.review.conversation import Conversation, ModelUse
from agentstated.review.files import File, listing
from agentstated.review.indexes.catalog_rows import UNREADABLE, moment, pending_ids
from agentstated.settings import MIB

# About a second of reading.
SCAN_LIMIT = 32 * MIB


class BranchDetails(Struct, frozen=True):
    name: str
    head: str
    last_activity: datetime
    live: bool
    closed: bool
    foreign: bool
    replaced: bool
    # The checkpoint described lies on it.
    chosen: bool
    # None, with a problem, if its head cannot be read.
    provenance: Provenance | None
    problem: str | None = None


class Total(Struct, frozen=True):
    files: int
    size: int


class Absence(Struct, frozen=True):
    path: str
    reason: str
    # It should have been stored, unlike a credential file or a cache.
    lost: bool = False


class Reading(Struct, frozen=True):
    """What only the transcripts can tell."""

    models: list[ModelUse] = []
    passed_over: dict[str, int] = {}
    missing: list[Absence] = []
    unscanned: int = 0
    problem: str | None = None


class Details(Struct, frozen=True, kw_only=True):
    id: str
    title: str
    workspace: str
    checkpoint: str
    digest: str
    agent: str
    pinned: bool
    # By the writer's clock, as --at reads it.
    time: datetime
    provenance: Provenance
    working_directory: str
    live: bool
    complete: bool
    pending: bool
    gaps: dict[str, str]
    tags: dict[str, str]
    retain: float | None
    size: int
    branches: list[BranchDetails]
    kinds: dict[Kind, Total]
    files: list[File]
    # By the top folder of each tree, what its stored files are a difference from.
    bases: dict[str, Base]
    # These had changed, and the checkpoint holds an older version.
    lagging: list[str]
    deleted: list[str]
    skipped: list[Absence]
    # By path: the variables and token shapes. "thinking:NAME" is one left in a signed block.
    masked: dict[str, tuple[str, ...]]
    thinned: list[str]
    models: list[ModelUse]
    passed_over: dict[str, int]
    # Files that the transcripts say were written, and that this state lacks.
    missing: list[Absence]
    # Bytes of transcripts that the last three do not cover, and the damage, if that is why.
    unscanned: int
    problem: str | None


class Step(Struct, frozen=True):
    """A checkpoint in a history. Its paths are absolute."""

    id: str
    time: datetime
    digest: str
    provenance: Provenance
    closed: bool
    size: int
    written: list[str]
    appended: list[str]
    removed: list[str]
    skipped: list[str]


def describe(session: Session, point: Point, *, scan_limit: int | None = SCAN_LIMIT) -> Details:
    """Transcripts that together pass `scan_limit` are not read."""
    state, now = session.state(point), time.time()
    assert state.header and state.digest
    header, summary, absolute = state.header, state.header.summary, state.layout.absolute
    files, branch = listing(state), session.branch(point.writer)
    reading = _read(session, state, scan_limit)
    return Details(
        id=session.id,
        title=summary.title,
        workspace=header.provenance.workspace,
        checkpoint=point.id,
        digest=state.digest,
        agent=agent_of(state).name,
        pinned=bool(names.pins(session.objects.marks)),
        time=moment(header.time),
        provenance=header.provenance,
        working_directory=unescape(state.layout.work),
        live=branch.live(now),
        complete=summary.complete and branch.head.closed,
        pending=session.id in pending_ids(session.objects.store),
        gaps=summary.gaps,
        tags=summary.tags,
        retain=summary.retain,
        size=state.size,
        branches=list(ahead(lambda other: _branch(session, other, other == branch, now), session.branches)),
        kinds={kind: _total([file for file in files if file.kind == kind]) for kind in KINDS},
        files=files,
        bases={_named(state.layout, [top])[0]: base for top, base in sorted(state.bases.items())},
        lagging=_named(state.layout, state.lagging),
        deleted=sorted(map(absolute, state.deleted)),
        skipped=[Absence(absolute(p), skip.reason, skip.lost) for p, skip in sorted(state.skipped.items())],
        masked={file.path: file.masked for file in files if file.masked},
        thinned=[file.path for file in files if file.thinned],
        models=reading.models,
        passed_over=reading.passed_over,
        missing=reading.missing,
        unscanned=reading.unscanned,
        problem=reading.problem,
    )


def steps(session: Session, point: Point) -> Iterator[Step]:
    """Every checkpoint up to this one, oldest first."""
    points, layout = session.history(point), Layout("")
    for step, checkpoint in zip(points, session.checkpoints(points), strict=True):
        header, changes = checkpoint.header, checkpoint.changes
        layout = changes.layout or layout
        yield Step(
            id=step.id,
            time=moment(header.time),
            digest=checkpoint.digest,
            provenance=header.provenance,
            closed=header.closed,
            size=header.summary.size,
            written=_named(layout, changes.files),
            appended=_named(layout, changes.appended),
            removed=_named(layout, [*changes.removed, *changes.deleted]),
            skipped=_named(layout, changes.skipped),
        )


def _named(layout: Layout, paths: Iterable[str]) -> list[str]:
    # A path may be removed because its anchor is.
    return sorted(layout.absolute(p) if p.partition("/")[0] in layout.anchors else p for p in paths)


def _total(files: list[File]) -> Total:
    return Total(len(files), sum(file.size for file in files))


def _branch(session: Session, branch: Branch, chosen: bool, now: float) -> BranchDetails:
    provenance = problem = None
    try:
        provenance = session.header(branch.head).provenance
    except UNREADABLE as error:
        problem = str(error)
    return BranchDetails(
        name=branch.name,
        head=branch.head.id,
        last_activity=moment(session.spoken(branch.name)),
        live=branch.live(now),
        closed=branch.head.closed,
        foreign=branch.foreign,
        replaced=branch.lane == names.REPLACED,
        chosen=chosen,
        provenance=provenance,
        problem=problem,
    )


def _read(session: Session, state: State, limit: int | None) -> Reading:
    size = sum(entry.size for path, entry in state.files.items() if is_transcript(state, path))
    if limit is not None and size > limit:
        return Reading(unscanned=size)
    conversation = Conversation(session, state)
    try:
        named = {
            path
            for event in conversation.events()
            if event.writes or event.kind == "tool_result"
            for path in event.paths
        }
        models = conversation.usage()
        return Reading(models, dict(conversation.passed_over), _missing(session, state, named))
    except UNREADABLE as error:
        return Reading(unscanned=size, problem=str(error))


def _missing(session: Session, state: State, named: set[str]) -> list[Absence]:
    lacking = sorted(path for path in named if state.layout.stored(path) not in state.files)
    layouts = [state.layout]
    if lacking and state.point:
        # A restore may have moved the files since the transcript named them.
        runs = [run for run, _ in session.lineage.ancestry(state.point)]
        if len(runs) > 1:
            firsts = session.checkpoints(run.first for run in runs)
            layouts += filter(None, (checkpoint.changes.layout for checkpoint in firsts))
    found = []
    for path in lacking:
        stored = [layout.stored(path) for layout in layouts]
        if state.files.keys().isdisjoint(stored):
            found.append(_absence(state, path, stored))
    return found


def _absence(state: State, path: str, spellings: list[str]) -> Absence:
    for stored in spellings:
        while stored:
            if skip := state.skipped.get(stored):
                return Absence(path, skip.reason, skip.lost)
            if stored in state.deleted:
                return Absence(path, "deleted")
            stored = posixpath.dirname(stored)
    if all(stored.partition("/")[0] in ("root", "home") for stored in spellings):
        return Absence(path, "outside the captured folders, or deleted since")
    return Absence(path, "deleted since, or never captured")
