"""A plan as the steps that a filesystem takes: their order, owners, modes, times and bytes."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from stat import S_IMODE, S_ISDIR, S_ISGID, S_ISUID, S_ISVTX

from msgspec.structs import replace

from agentstated.agents.base import Agent
from agentstated.archive.content import packing_order
from agentstated.archive.layout import Layout, unescape
from agentstated.archive.parallel import begun
from agentstated.archive.records import Entry, Piece
from agentstated.archive.session import Session
from agentstated.archive.state import State
from agentstated.fs.base import Filesystem, Stat, Write
from agentstated.fs.write_steps import safe_mode
from agentstated.paths import parents, within
from agentstated.redact.unsealer import Unsealer
from agentstated.restore.options import RestoreOptions
from agentstated.restore.plan import Plan, obstacle
from agentstated.restore.target import TargetItem, TargetScan, on_host
from agentstated.runtimes.container import Container

# Called with the bytes written so far, and their total.
Progress = Callable[[int, int], None]

_REPORT_EVERY = 1 << 20
# Docker's archive calls keep whole seconds.
_TICK_NS = 10**9


def folder_steps(
    plan: Plan, scan: TargetScan, container: Container, layout: Layout, options: RestoreOptions
) -> list[Write]:
    """For folders that no entry creates: the stored modes, and the owners that the agent needs."""
    uid, gid = layout.uid, layout.gid
    own = {name: scan.real(folder) for name, folder in layout.anchors.items() if folder}
    written = {item.path.rpartition("/")[0] for item in plan.writes}
    used = {folder for parent in written for folder in parents(f"{parent}/")}
    modes = {i.path: i.entry.mode for i in plan.unchanged if i.entry and i.entry.type == "dir"}
    roots = [folder for name, folder in own.items() if name != "home" and folder != "/"]
    # The host's own folders keep their modes.
    lent = {mount.path for mount in container.mounts if mount.type == "bind"}
    if options.here:
        lent.add(scan.real(options.workdir))
    steps = []
    for folder in sorted(used | modes.keys()):
        found = scan.look(folder)[1]
        if (found and not S_ISDIR(found.mode)) or obstacle(container, folder):
            continue
        if folder == own.get("temp"):
            # Others may share its parent, so the agent refuses it unless it is private.
            if not found or not scan.is_owned_by(found, uid) or S_IMODE(found.mode) != 0o700:
                steps.append(Write(folder, "dir", uid, gid, 0o700))
        elif not found:
            if folder == "/tmp":
                steps.append(Write(folder, "dir", 0, 0, 0o1777))
        elif folder not in lent:
            is_own = folder == own.get("home") or any(within(folder, root) for root in roots)
            is_shared = found.mode & S_ISVTX or on_host(container, folder)
            mode = safe_mode(modes.get(folder, found.mode), True)
            if is_own and uid and not is_shared and not scan.is_owned_by(found, uid):
                steps.append(Write(folder, "dir", uid, gid, mode))
            elif mode != safe_mode(found.mode, True):
                steps.append(Write(folder, "dir", *_owner(folder, found, scan, container, layout), mode))
    return steps


def _owner(
    folder: str, found: Stat, scan: TargetScan, container: Container, layout: Layout
) -> tuple[int, int]:
    """Docker's archive calls give an owner only in a listing. A stat says root, with no inode."""
    if found.inode or found.uid:
        return found.uid, found.gid
    parent, _, name = folder.rpartition("/")
    if on_host(container, parent) and (listed := scan.listing(parent).get(name)):
        return listed.uid, listed.gid
    # The agent changed its mode, so it was the agent's.
    return layout.uid, layout.gid


def hard_links(plan: Plan, container: Container) -> dict[str, str]:
    """For each file that is to be written as a hard link, the file that it links to."""
    firsts: dict[tuple[object, ...], str] = {}
    links = {}
    for item in plan.writes:
        if item.entry and item.entry.hard_link:
            # Names of one inode that were read at different moments may hold different bytes.
            inode = (item.entry.hard_link, item.entry.pieces, container.mount_of(item.path))
            if (first := firsts.setdefault(inode, item.path)) != item.path:
                links[item.path] = first
    return links


def file_steps(
    plan: Plan,
    links: Mapping[str, str],
    session: Session,
    state: State,
    layout: Layout,
    agent: Agent,
    unsealer: Unsealer,
    touched_ns: int,
    progress: Progress | None,
) -> Iterator[Write]:
    """Fetching begins at once."""
    uid, gid, places = layout.uid, layout.gid, state.places
    main, temp = state.main, layout.anchors.get("temp")
    folders = sorted(item for item, entry in _with_entries(plan.writes) if entry.type == "dir")
    files = [i for i, entry in _with_entries(plan.writes) if entry.type != "dir" and i.path not in links]
    files.sort(key=lambda item: packing_order(item.entry, places) if item.entry else ())
    # The daemon notices a session by its transcript, so that comes last.
    files.sort(key=lambda item: 2 if item.stored == main else item.last)
    other_names: dict[str, list[str]] = {}
    for path, first in links.items():
        other_names.setdefault(first, []).append(path)
    swept = {
        item.path: entry.mtime_ns for item, entry in _with_entries(plan.writes) if agent.is_swept(item.stored)
    }
    now = touched_ns or time.time_ns()
    fresh = {
        mtime: now - rank * _TICK_NS for rank, mtime in enumerate(sorted({*swept.values()}, reverse=True))
    }
    stream = _Stream(
        session, state, [piece for _, entry in _with_entries(files) for piece in entry.pieces], progress
    )

    def steps() -> Iterator[Write]:
        start = 0
        for item, entry in _with_entries(chain(folders, files)):
            path = item.path
            mtime = fresh[entry.mtime_ns] if path in swept else max(0, min(entry.mtime_ns, 2**62))
            mode = 0o700 if path == temp else entry.mode
            count = 0 if entry.type == "dir" else len(entry.pieces)
            content: Iterable[bytes] = stream.take(start, count)
            if item.data is not None:
                content = (item.data,)
            elif entry.masked:
                content = unsealer.content(entry, content)
            target = entry.target and unescape(entry.target)
            step = Write(path, entry.type, uid, gid, mode, mtime, entry.size, content, target, entry.sparse)
            yield step
            for other in other_names.get(path, ()):
                yield replace(step, path=other, content=(), same_as=path)
            start += count

    return steps()


def _with_entries(items: Iterable[TargetItem]) -> Iterator[tuple[TargetItem, Entry]]:
    return ((item, item.entry) for item in items if item.entry)


def inexact(plan: Plan, container: Container, fs: Filesystem) -> dict[str, str]:
    """After the writes: the files that arrived without their holes, hard links or special mode bits."""
    found = {}
    firsts: dict[str, tuple[str, object]] = {}
    for item in plan.writes:
        entry, path = item.entry, item.path
        if not entry or entry.type != "file" or path in plan.failed:
            continue
        if entry.mode & (S_ISUID | S_ISGID):
            found[path] = "its setuid and setgid bits are dropped"
        if (entry.sparse or entry.hard_link) and (stat := fs.stat(path)):
            if entry.sparse and not stat.sparse:
                found[path] = (
                    "its holes are filled with zeros; root keeps them in a mount, or in a running container"
                )
            if entry.hard_link:
                inode = (container.mount_of(path), stat.inode)
                first, its_inode = firsts.setdefault(entry.hard_link, (path, inode))
                if inode != its_inode:
                    found[path] = f"it is a copy of {first}, not a hard link to it"
    return dict(sorted(found.items()))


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
