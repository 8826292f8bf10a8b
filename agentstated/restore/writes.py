"""A plan as the steps that a filesystem takes: their order, owners, modes, times and bytes."""

import time
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice
from stat import S_IMODE, S_ISDIR, S_ISVTX

from agentstated.archive.content import packing_order
from agentstated.archive.layout import Layout, unescape
from agentstated.archive.parallel import begun
from agentstated.archive.records import Piece
from agentstated.archive.session import Session, transcript_path
from agentstated.archive.state import State
from agentstated.fs.base import Write
from agentstated.fs.write_steps import SAFE_MODE
from agentstated.paths import parents, within
from agentstated.restore.plan import Plan, obstacle
from agentstated.restore.target import TargetItem, TargetScan
from agentstated.runtimes.container import Container

# Called with the bytes written so far, and their total.
Progress = Callable[[int, int], None]

_CLAUDES = ("project", "memory", "config", "scratch", "temp")
_REPORT_EVERY = 1 << 20
# Docker's archive calls keep whole seconds.
_TICK_NS = 10**9


def is_claudes(item: TargetItem) -> bool:
    """Whether it lies in the folders that the CLI sweeps by age."""
    return item.stored.startswith(_CLAUDES)


def on_host(container: Container, path: str) -> bool:
    mount = container.mount_of(path)
    return mount is not None and mount.type == "bind"


def folder_steps(plan: Plan, survey: TargetScan, container: Container, layout: Layout) -> list[Write]:
    """The folders that the agent must own, or that the CLI insists on."""
    uid, gid = layout.uid, layout.gid
    own = {name: survey.real(folder) for name, folder in layout.anchors.items() if folder}
    written = {item.path.rpartition("/")[0] for item in plan.writes}
    used = {folder for parent in written for folder in parents(f"{parent}/")}
    modes = {i.path: i.entry.mode for i in plan.unchanged if i.entry and i.entry.type == "dir"}
    roots = [folder for name, folder in own.items() if name != "home" and folder != "/"]
    steps = []
    for folder in sorted(used | modes.keys()):
        found = survey.look(folder)[1]
        if (found and not S_ISDIR(found.mode)) or obstacle(container, folder):
            continue
        if folder == own.get("temp"):
            if not found or (found.uid, S_IMODE(found.mode)) != (uid, 0o700):
                steps.append(Write(folder, "dir", uid, gid, 0o700))
        elif not found:
            if folder == "/tmp":
                steps.append(Write(folder, "dir", 0, 0, 0o1777))
        elif not (found.mode & S_ISVTX or on_host(container, folder)):
            mode = modes.get(folder, found.mode) & SAFE_MODE
            is_own = folder == own.get("home") or any(within(folder, root) for root in roots)
            foreign = bool(container.created_ns and uid and found.uid != uid)
            if is_own and (foreign or mode != found.mode & SAFE_MODE):
                steps.append(Write(folder, "dir", uid, gid, mode))
    return steps


def file_steps(
    plan: Plan, session: Session, state: State, layout: Layout, touched_ns: int, progress: Progress | None
) -> Iterator[Write]:
    """Fetching begins at once."""
    uid, gid, places = layout.uid, layout.gid, state.places
    transcript, temp = transcript_path(session.id), layout.anchors.get("temp")
    writes = [(item, item.entry) for item in plan.writes if item.entry]
    folders = sorted((pair for pair in writes if pair[1].type == "dir"), key=lambda pair: pair[0].path)
    # The daemon notices a session by its transcript, so that comes last.
    files = sorted(
        (pair for pair in writes if pair[1].type != "dir"),
        key=lambda pair: (pair[0].stored == transcript, packing_order(pair[1], places)),
    )
    ages = sorted({entry.mtime_ns for item, entry in writes if is_claudes(item)}, reverse=True)
    now = touched_ns or time.time_ns()
    fresh = {mtime: now - rank * _TICK_NS for rank, mtime in enumerate(ages)}
    stream = _Stream(session, state, [piece for _, entry in files for piece in entry.pieces], progress)

    def steps() -> Iterator[Write]:
        start = 0
        for item, entry in chain(folders, files):
            mtime = fresh[entry.mtime_ns] if is_claudes(item) else max(0, min(entry.mtime_ns, 2**62))
            mode = 0o700 if item.path == temp else entry.mode & SAFE_MODE
            count = 0 if entry.type == "dir" else len(entry.pieces)
            content = stream.take(start, count) if item.data is None else (item.data,)
            yield Write(
                item.path, entry.type, uid, gid, mode, mtime, entry.size, content, unescape(entry.target)
            )
            start += count

    return steps()


class _Stream:
    """Every file's pieces through one read, which lets the store answer in few requests."""

    def __init__(
        self, session: Session, state: State, pieces: Sequence[Piece], progress: Progress | None
    ) -> None:
        self._data = begun(session.read(state, pieces))
        self._progress = progress
        self._total = sum(size for _, size in pieces)
        self._next = self._done = self._reported = 0

    def take(self, start: int, count: int) -> Iterator[bytes]:
        # A write that failed has left its pieces unread.
        for data in islice(self._data, start + count - self._next):
            self._next += 1
            self._done += len(data)
            if self._progress and (self._done - self._reported >= _REPORT_EVERY or self._done == self._total):
                self._reported = self._done
                self._progress(self._done, self._total)
            if self._next > start:
                yield data
