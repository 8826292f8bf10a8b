"""What a container gets as it starts. The daemon and `run` share it."""

import heapq
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from stat import S_ISREG
from typing import NamedTuple

from agentstated import config, heap
from agentstated.agents.registry import agent_of
from agentstated.agents.timeline import Moment, find_moment
from agentstated.archive.archive import Archive
from agentstated.archive.branches import Branch
from agentstated.archive.names import LATE, Point
from agentstated.archive.parallel import ahead
from agentstated.archive.records import Piece, setup_files
from agentstated.archive.session import UNREADABLE, Session
from agentstated.archive.state import State
from agentstated.errors import Error, NotFoundError, RefusedError
from agentstated.fs.base import Filesystem
from agentstated.restore import marker
from agentstated.restore.options import RestoreOptions, RestoreReport
from agentstated.restore.report import report_lines, todo_line
from agentstated.restore.restorer import restore
from agentstated.restore.writes import Progress
from agentstated.runtimes import labels
from agentstated.runtimes.container import Container
from agentstated.settings import MIB, Settings

_OPEN_POLL = 0.2
_PRELOAD, _PRELOAD_PIECES = 32 * MIB, 25_000
_UNASKED = RestoreOptions(additive=True, only=frozenset({"transcript", "memory", "scratchpad"}))
# How far apart the times of an unasked restore's sessions are, which orders them for `--continue`.
_APART_NS = 2 * 10**9
# A transcript that nobody is about to resume is dated this far back, or capture would take it for active.
_DORMANT_NS = 600 * 10**9
_UNREADABLE = (*UNREADABLE, NotFoundError, RefusedError)


class TranscriptLostError(Error):
    """A restore ended without the conversation in place."""


@dataclass(frozen=True)
class Request:
    """What a container's labels ask for."""

    # An id, a prefix or `latest`.
    reference: str | None = None
    # Whose sessions it may have. None is anyone's.
    workspace: str | None = None
    # The names that the workspace had before.
    former: tuple[str, ...] = ()
    branch: str | None = None
    at: str | None = None
    before: str | None = None
    # A devcontainer gets all of its workspace's sessions, without asking.
    every_session: bool = False
    # What is wrong with its labels.
    notes: tuple[str, ...] = ()

    @property
    def asked(self) -> bool:
        return self.reference is not None

    @property
    def freezes(self) -> bool:
        """A container with a bad label is held too, or it might be gone before it could be told."""
        return self.asked or bool(self.notes and not self.every_session)

    @property
    def workspaces(self) -> tuple[str | None, ...]:
        return (self.workspace, *self.former)


@dataclass(frozen=True)
class Fetched:
    request: Request
    # Last spoken in first. Empty if the workspace has no sessions yet.
    heads: tuple[tuple[Session, Point], ...] = ()
    notes: tuple[str, ...] = ()
    # For a session that was asked for, where its conversation is to end.
    moment: Moment | None = None

    def noting(self, *notes: str) -> "Fetched":
        return replace(self, notes=(*self.notes, *notes))


class Restored(NamedTuple):
    reports: list[RestoreReport]
    # What the user should hear.
    notes: list[str]


def label_problems(given: Mapping[str, str], settings: Settings) -> list[str]:
    problems = labels.misspelt(given.keys() - {(settings.only_label or "").partition("=")[0]})
    problems += labels.tag_problems(given)
    if labels.RESTORE not in given:
        idle = (name for name in labels.RESTORE_CHOICES if name in given)
        problems += [f"the label {name} has no effect without {labels.RESTORE}" for name in idle]
    return problems


def wanted(container: Container, settings: Settings) -> Request | None:
    """None if there is nothing to restore and nothing to say."""
    own, workspace = container.labels, container.workspace
    request = Request(None, workspace.name, workspace.former, notes=tuple(label_problems(own, settings)))
    if reference := labels.restore_reference(own):
        if not (reference == "latest" or workspace.is_exclusive):
            request = replace(request, workspace=None, former=())
        branch, at, before = (own.get(name, "").strip() or None for name in labels.RESTORE_CHOICES)
        return replace(request, reference=reference, branch=branch, at=at, before=before)
    if labels.RESTORE not in own and workspace.is_devcontainer and settings.restore.devcontainers:
        return replace(request, every_session=True)
    return request if request.notes else None


def fetch(
    archive: Archive,
    container: Container,
    request: Request,
    settings: Settings,
    *,
    patient: bool = True,
    earlier: Callable[[], Fetched | None] = lambda: None,
) -> Fetched:
    """It needs no way into the container. A small session is read whole, so `apply` makes no request.

    What an `earlier` fetch has read is used if it is still the head.
    """
    if request.every_session:
        return _every_session(archive, request)
    archive = _PreloadingArchive(archive.store, archive.codec)
    patience = time.monotonic() + (settings.restore.wait_for_open if patient else 0)
    while found := _chosen(archive, request):
        session, workspace, branch = found
        moment = find_moment(session, request.at, request.before, request.branch, workspace)
        point = moment.point
        prefetched = (earlier() or Fetched(request)).heads
        session = next((s for s, at in prefetched if (s.id, at) == (session.id, point)), session)
        assert isinstance(session, _PreloadingSession)
        host = session.header(point).provenance.host
        is_open = point == branch.head and branch.live(time.time()) and host != config.host_id(settings)
        if not is_open or time.monotonic() >= patience:
            session.preload(point)
            note = f"session {session.id} is still open on host {host}, and is restored as it stands"
            return Fetched(request, ((session, point),), (note,) if is_open else (), moment)
        time.sleep(_OPEN_POLL)
    return Fetched(request)


def apply(
    settings: Settings,
    fetched: Fetched,
    container: Container,
    fs: Filesystem,
    *,
    image: Callable[[], Filesystem | None] = lambda: None,
) -> list[str]:
    """Restore before the container's start, and write the marker. Returns what the user should hear."""
    reports, notes = write_sessions(settings, fetched, container, fs, image=image)
    return notes + marker.mark(container, fs, reports, notes)


def write_sessions(
    settings: Settings,
    fetched: Fetched,
    container: Container,
    fs: Filesystem,
    *,
    additive: bool = False,
    progress: Progress | None = None,
    image: Callable[[], Filesystem | None] = lambda: None,
) -> Restored:
    """Leaves no marker. Raises if a conversation that was asked for is not in place afterwards."""
    marker.remove(container, fs)
    asked = fetched.request.asked
    restored = Restored([], [*fetched.request.notes, *fetched.notes])
    options = RestoreOptions(additive=additive, before_capture=True) if asked else _UNASKED
    newest_ns = time.time_ns() - (_DORMANT_NS if options.additive else 0)
    # By agent, the anchors under which a newer session has put its memory.
    settled: dict[str, dict[tuple[str, str], float]] = {}
    # The agents whose set-up a newer session has given. One that began blank never had it.
    set_up: set[str] = set()
    for place, (session, point) in enumerate(fetched.heads):
        try:
            state = session.state(point)
            agent = agent_of(state).name
            anchors = settled.setdefault(agent, {})
            is_late = session.lineage.runs[point.writer].start.lane == LATE
            omit = _outdated_memory(state, anchors, is_late=is_late)
            options = replace(options, touched_ns=newest_ns - place * _APART_NS, omit=omit)
            options = replace(options, setup=agent not in set_up)
            report = restore(
                settings, session, fetched.moment or point, container, fs, options, progress, image
            )
        except _UNREADABLE as error:
            if asked:
                raise
            restored.notes.append(f"session {session.id} was not restored: {error}")
            continue
        if asked and not report.resumable and state.main in state.files:
            _require_transcript(report.layout.absolute(state.main), report, fs)
        for anchor in state.layout.anchors.items():
            anchors.setdefault(anchor, _spoken(state))
        inherited = options.inherited.difference(report.written) | report.inherited
        options = replace(options, filled_volumes=report.filled_volumes, inherited=inherited)
        if not is_late:
            set_up.add(agent)
        restored.reports.append(report)
        restored.notes.extend(report_lines(report, unasked=not asked))
    restored.notes.extend(todo_line(restored.reports))
    return restored


def _outdated_memory(
    state: State, settled: Mapping[tuple[str, str], float], *, is_late: bool
) -> frozenset[str]:
    """Memory under the anchors of which a newer session has the whole. `settled` gives that one's time.

    Sessions share it, so an older copy would bring back what has since been deleted. A session that began
    blank comes last however new it is, and adds the files that only it has.
    """
    anchors = settled.keys() & state.layout.anchors.items()
    outdated = {name for name, folder in anchors if not is_late or settled[name, folder] >= _spoken(state)}
    shared = (path for path, entry in state.files.items() if entry.kind == "memory")
    return frozenset(path for path in (*shared, *state.deleted) if path.partition("/")[0] in outdated)


def _spoken(state: State) -> float:
    return state.header.summary.spoken if state.header else 0


class _Found(NamedTuple):
    session: Session
    # The name, present or former, under which the workspace has it.
    workspace: str | None
    branch: Branch


def _chosen(archive: Archive, request: Request) -> _Found | None:
    """The session that was asked for. None if there is none to give, and that is no fault."""
    if request.reference is None:
        return None
    if request.reference == "latest":
        sessions = [(archive.latest(name), name) for name in request.workspaces]
    else:
        sessions = [(archive.find(request.reference, request.workspace), request.workspace)]
    found = [_Found(s, name, s.branch(request.branch, name)) for s, name in sessions if s]
    return next(_merged([[each] for each in found]), None)


def _every_session(archive: Archive, request: Request) -> Fetched:
    notes: set[str] = set()

    def look(workspace: str, session: Session) -> _Found | None:
        try:
            return _Found(session, workspace, session.branch(None, workspace))
        except _UNREADABLE as error:
            notes.add(f"session {session.id} was not restored: {error}")
            return None

    names = filter(None, request.workspaces)
    found = [list(filter(None, ahead(partial(look, name), archive.newest_first(name)))) for name in names]
    heads: dict[str, tuple[Session, Point]] = {}
    for session, _, branch in _merged(found):
        heads.setdefault(session.id, (session, branch.head))
    return Fetched(request, tuple(heads.values()), tuple(sorted(notes)))


def _merged(by_name: list[list[_Found]]) -> Iterator[_Found]:
    """One order for the sessions under all of a workspace's names, which are each in order."""
    filled = [found for found in by_name if found]
    if len(filled) == 1:
        # The time costs a request, so it is asked for only where there is something to compare.
        return iter(filled[0])
    return iter(heapq.merge(*filled, key=lambda each: -each.session.spoken(each.branch.name)))


def _require_transcript(path: str, report: RestoreReport, fs: Filesystem) -> None:
    """A version of the container's own, which a conflict left in place, will do."""
    try:
        found = fs.stat(path)
    except OSError:
        found = None
    if not (found and S_ISREG(found.mode) and found.size):
        reasons = report.failed | report.conflicts | report.left
        reason = reasons.get(path) or next(iter(reasons.values()), "prune has thinned it out")
        raise TranscriptLostError(f"the transcript {path} could not be restored: {reason}")


class _PreloadingSession(Session):
    """A session that can keep one state in memory, and its bytes too if they are few."""

    _preloaded: State | None = None
    _pieces: Mapping[Piece, bytes] = {}

    def preload(self, point: Point) -> None:
        if (state := self.state(point)) is self._preloaded:
            return
        self._preloaded, self._pieces = state, {}
        if len(state.places) > _PRELOAD_PIECES:
            heap.trim()
            return
        entries = (*state.files.values(), *setup_files(state.setup))
        pieces = {piece for entry in entries for piece in entry.pieces}
        stored = sorted((p for p in pieces if p[0] in state.places), key=lambda p: state.places[p[0]])
        if sum(size for _, size in stored) <= _PRELOAD:
            self._pieces = dict(zip(stored, super().read(state, stored), strict=True))

    def state(self, point: Point) -> State:
        return self._preloaded if self._preloaded and self._preloaded.point == point else super().state(point)

    def read(self, state: State, pieces: Iterable[Piece]) -> Iterator[bytes]:
        listed = list(pieces)
        if all(piece in self._pieces for piece in listed):
            return (self._pieces[piece] for piece in listed)
        return super().read(state, listed)


class _PreloadingArchive(Archive):
    def session(self, session: str) -> Session:
        return _PreloadingSession(self.store, self.codec, session)
