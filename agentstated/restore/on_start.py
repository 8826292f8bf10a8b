"""What a container gets as it starts. The daemon and `run` share it."""

import json
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from stat import S_ISREG

from agentstated import config
from agentstated.archive import hints
from agentstated.archive.archive import Archive
from agentstated.archive.names import Point
from agentstated.archive.parallel import ahead
from agentstated.archive.records import Piece
from agentstated.archive.session import Session, transcript_path
from agentstated.archive.state import State
from agentstated.errors import (
    DamagedError,
    DecryptionError,
    Error,
    NewerFormatError,
    NotFoundError,
    RefusedError,
)
from agentstated.fs.base import Filesystem, Write
from agentstated.restore.restorer import RestoreOptions, RestoreReport, restore
from agentstated.restore.writes import Progress
from agentstated.runtimes.container import Container
from agentstated.settings import MIB, Settings

LABEL = "agentstated.restore"
MARKER = "/tmp/.agentstated-restored"

_OFF = ("", "off", "false", "no")
_OPEN_POLL = 0.2
_PRELOAD = 32 * MIB
_UNASKED = RestoreOptions(additive=True, only=frozenset({"transcript", "memory", "scratchpad"}))
# How far apart the times of an unasked restore's sessions are, which orders them for `--continue`.
_APART_NS = 2 * 10**9
# A transcript that nobody is about to resume is dated this far back, or capture would take it for active.
_DORMANT_NS = 600 * 10**9
_UNREADABLE = (DamagedError, DecryptionError, NewerFormatError, NotFoundError, RefusedError)


class TranscriptLostError(Error):
    """A restore ended without the conversation in place."""


@dataclass(frozen=True)
class Request:
    # An id, a prefix or `latest`. None is the unasked case: every session of the workspace.
    reference: str | None
    # Whose sessions it may have. None is anyone's.
    workspace: str | None

    @property
    def asked(self) -> bool:
        return self.reference is not None


@dataclass(frozen=True)
class Fetched:
    request: Request
    # Newest first. Empty if the workspace has no sessions yet.
    heads: tuple[tuple[Session, Point], ...] = ()
    notes: tuple[str, ...] = ()

    def noting(self, *notes: str) -> "Fetched":
        return replace(self, notes=(*self.notes, *notes))


def wanted(container: Container, settings: Settings) -> Request | None:
    workspace = container.workspace
    if (label := container.labels.get(LABEL)) is None:
        unasked = settings.restore.devcontainers and workspace.origin in ("devcontainer", "devpod")
        return Request(None, workspace.name) if unasked else None
    if (reference := label.strip()).lower() in _OFF:
        return None
    bound = reference == "latest" or workspace.origin in ("label", "gitlab")
    return Request(reference, workspace.name if bound else None)


def fetch(
    archive: Archive,
    container: Container,
    request: Request,
    settings: Settings,
    *,
    patient: bool = True,
    earlier: Future[Fetched | None] | None = None,
) -> Fetched:
    """It needs no way into the container. A small session is read whole, so `apply` makes no request.

    What an `earlier` fetch has read is used if it is still the head.
    """
    if request.reference is None:
        return _every_session(archive, request)
    host, patience = config.host_id(settings), time.monotonic() + settings.restore.wait_for_open * patient
    before = None
    while True:
        if request.reference != "latest":
            session = archive.find(request.reference, request.workspace)
        elif latest := archive.latest(request.workspace):
            session = latest
        else:
            return Fetched(request)
        branch = session.branch(None, request.workspace)
        if earlier and not earlier.exception() and (prefetched := earlier.result()):
            before = next((s for s, at in prefetched.heads if (s.id, at) == (session.id, branch.head)), None)
        state = (before or session).state(branch.head)
        assert state.header
        source = state.header.provenance
        elsewhere = branch.live(time.time()) and source.host != host
        if not elsewhere or time.monotonic() >= patience:
            break
        time.sleep(_OPEN_POLL)
    notes = [f"session {session.id} is still open on host {source.host}, and is restored as it stands"]
    head = before or _Loaded(session, branch.head, state), branch.head
    return Fetched(request, (head,), tuple(notes if elsewhere else ()))


def apply(
    settings: Settings,
    fetched: Fetched,
    container: Container,
    fs: Filesystem,
    *,
    additive: bool = False,
    progress: Progress | None = None,
) -> list[str]:
    """Restore, then write the marker. Returns what the user should hear.

    Raises, and leaves no marker, if a conversation that was asked for is not in place afterwards.
    """
    unmark(container, fs)
    asked, notes, reports = fetched.request.asked, list(fetched.notes), []
    options = RestoreOptions(additive=additive) if asked else _UNASKED
    now = time.time_ns() - _DORMANT_NS * options.additive
    for place, (session, point) in enumerate(fetched.heads):
        try:
            options = replace(options, touched_ns=now - place * _APART_NS)
            report = restore(settings, session, point, container, fs, options, progress)
        except _UNREADABLE as error:
            if asked:
                raise
            notes.append(f"session {session.id} was not restored: {error}")
            continue
        if asked and not report.resumable and transcript_path(session.id) in session.state(point).files:
            _require_transcript(report, fs)
        options = replace(options, filled_volumes=report.filled_volumes)
        reports.append(report)
        notes += _remarks(report, asked=asked)
    sessions = [
        {"id": r.session, "checkpoint": r.checkpoint, "resumable": r.resumable, "partial": r.partial}
        for r in reports
    ]
    return notes + mark(container, fs, sessions, notes)


def mark(
    container: Container,
    fs: Filesystem,
    sessions: Sequence[Mapping[str, object]] = (),
    notes: Sequence[str] = (),
    error: str | None = None,
) -> list[str]:
    """Write the marker. Returns a note if that failed."""
    if not _may_mark(container):
        return []
    content = {"container": container.id, "sessions": sessions, "notes": notes, "error": error}
    return write_marker(fs, json.dumps(content) + "\n")


def write_marker(fs: Filesystem, text: str) -> list[str]:
    folder, data = MARKER.rpartition("/")[0], text.encode()
    try:
        steps = [] if fs.stat(folder) else [Write(folder, "dir", 0, 0, 0o1777)]
        failures = fs.write([*steps, Write(MARKER, "file", 0, 0, 0o644, time.time_ns(), len(data), (data,))])
    except OSError as error:
        failures = [(MARKER, error.strerror or str(error))]
    return [f"cannot write the marker {MARKER}: {cause}" for _, cause in failures[-1:]]


def read_marker(container: Container, fs: Filesystem) -> str | None:
    """The marker's text if it tells of this container's success. One may come with an image or a volume."""
    text = (fs.read(MARKER, MIB) or b"").decode(errors="replace")
    return text if f'"container": "{container.id}"' in text and text.endswith('"error": null}\n') else None


def unmark(container: Container, fs: Filesystem) -> None:
    if _may_mark(container) and fs.read(MARKER, 1) is not None:
        fs.write([Write(MARKER, "absent", 0, 0)])


def _may_mark(container: Container) -> bool:
    """Unasked, nothing is written to the host."""
    mount = container.mount_of(MARKER)
    return LABEL in container.labels or not (mount and mount.type == "bind")


def _every_session(archive: Archive, request: Request) -> Fetched:
    def head(name: str) -> tuple[float, Session, Point] | str | None:
        session = archive.session(name)
        try:
            branch = session.branch(None, request.workspace) if session.exists else None
        except _UNREADABLE as error:
            return f"session {name} was not restored: {error}"
        return (branch.modified, session, branch.head) if branch else None

    found = list(ahead(head, {hint.session for hint in hints.recent(archive.store, request.workspace)}))
    heads = sorted((each for each in found if isinstance(each, tuple)), key=lambda each: -each[0])
    notes = sorted(each for each in found if isinstance(each, str))
    return Fetched(request, tuple(each[1:] for each in heads), tuple(notes))


def _require_transcript(report: RestoreReport, fs: Filesystem) -> None:
    """A version of the container's own, which a conflict left in place, will do."""
    path = report.layout.absolute(transcript_path(report.session))
    try:
        found = fs.stat(path)
    except OSError:
        found = None
    if not (found and S_ISREG(found.mode) and found.size):
        reasons = report.failed | report.conflicts | report.left
        reason = reasons.get(path) or next(iter(reasons.values()), "prune has thinned it out")
        raise TranscriptLostError(f"the transcript {path} could not be restored: {reason}")


def _remarks(report: RestoreReport, *, asked: bool) -> list[str]:
    """An unasked restore expects to leave things alone, and says only what went wrong."""
    missing = report.failed | report.broken
    if asked:
        missing |= report.conflicts | dict.fromkeys(report.thinned, "thinned out by prune")
    remarks = [f"is incomplete: {gap}" for gap in report.gaps if asked]
    if missing:
        path, reason = next(iter(missing.items()))
        remarks.append(f"came back without {len(missing):,} path(s), such as {path}: {reason}")
    return [f"session {report.session} {remark}" for remark in remarks]


class _Loaded(Session):
    """A session with one state at hand, and its bytes too if they are few."""

    def __init__(self, session: Session, point: Point, state: State) -> None:
        vars(self).update(vars(session))
        self._point, self._state = point, state
        pieces = {
            piece for entry in state.files.values() for piece in entry.pieces if piece[0] in state.places
        }
        small = sorted(pieces, key=lambda piece: state.places[piece[0]])
        if sum(size for _, size in small) > _PRELOAD:
            small = []
        self._pieces = dict(zip(small, session.read(state, small), strict=True))

    def state(self, point: Point) -> State:
        return self._state if point == self._point else super().state(point)

    def read(self, state: State, pieces: Iterable[Piece]) -> Iterator[bytes]:
        listed = list(pieces)
        if all(piece in self._pieces for piece in listed):
            return (self._pieces[piece] for piece in listed)
        return super().read(state, listed)
