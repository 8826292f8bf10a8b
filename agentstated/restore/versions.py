"""Whether a file in the target is a version that the session holds."""

import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from stat import S_ISLNK, S_ISREG
from typing import Literal

from agentstated.agents.base import Agent
from agentstated.archive.content import StoredFile
from agentstated.archive.layout import unescape
from agentstated.archive.names import Point
from agentstated.archive.records import Entry, Place, digest
from agentstated.archive.session import Session
from agentstated.archive.state import State
from agentstated.errors import DamagedError, DecryptionError, ThinnedError
from agentstated.fs.base import File, Filesystem
from agentstated.redact.credential_files import is_git_config, scrub_git_config
from agentstated.redact.unsealer import Unsealer
from agentstated.restore.target import TargetItem
from agentstated.saver.sqlite import snapshot

_MAX_SCRUBBED = 16 << 20
# A shorter run is ordinary text, unless the end of a piece cut it.
_MASK = re.compile(rb"\*{4,}|\A\*+|\*+\Z")
# The search of history is bounded, so that a long session is restored as quickly as a short one.
_RECENT_CHECKPOINTS = 128
_WRITERS = 8

# "unmasked": the same version, with credentials that the restore cannot supply.
# "masked": the same version, without credentials that the restore can supply.
Likeness = Literal["same", "unmasked", "masked", "different"]


def equal_but_for_masks(stored: bytes, found: bytes) -> bool:
    masked = bytearray(found)
    for mask in _MASK.finditer(stored):
        masked[mask.start() : mask.end()] = mask[0]
    return len(found) == len(stored) and masked == stored


def leads_to(session: Session, point: Point, head: Point) -> bool:
    """Whether a checkpoint is the head, or one of its ancestors."""
    lineage = session.lineage
    last = head.sequence
    for run in lineage.line(lineage.runs[head.writer]):
        if run.first.writer == point.writer:
            return point.sequence <= last
        last = run.first.sequence - 1
    return False


class Versions:
    def __init__(
        self,
        session: Session,
        state: State,
        fs: Filesystem,
        agent: Agent,
        unsealer: Unsealer,
        last_seen: Callable[[], Point | None],
    ) -> None:
        """`last_seen` gives the checkpoint that this host last restored into the target, or took from it."""
        self._session, self._state, self._fs, self._last_seen = session, state, fs, last_seen
        self._agent, self._unsealer = agent, unsealer

    def likeness(self, item: TargetItem) -> Likeness:
        """How the target's file compares with the one to be restored."""
        if item.data is not None and item.found and S_ISREG(item.found.mode):
            return "same" if self._fs.read(item.path, len(item.data) + 1) == item.data else "different"
        if not item.entry:
            return "different"
        return self._compare(item, item.entry, self._state.places, lambda size, whole: size == whole)

    def is_ahead(self, item: TargetItem) -> bool:
        """Whether the target's file is a transcript that goes on from the one to be restored."""
        entry = self._state.files.get(item.stored)
        if not (entry and self._is_transcript(item, entry)):
            return False
        return self._compare(item, entry, self._state.places, lambda size, whole: size > whole) != "different"

    def in_state(self, item: TargetItem, state: State) -> bool:
        """Whether a state holds the target's file, as its own version or as the base's."""
        versions = (state.files.get(item.stored), state.originals.get(item.stored))
        return any(entry and self._holds(item, entry, state.places) for entry in versions)

    def in_history(self, items: Collection[TargetItem]) -> set[str]:
        """The paths of those that a writer ended with, on any branch, or that a recent checkpoint holds."""
        unknown = {item.path: item for item in items}

        def strike(is_held: Callable[[TargetItem], bool]) -> None:
            for item in list(filter(is_held, unknown.values())):
                del unknown[item.path]

        # What cannot be read cannot be got back either, so it does not count.
        seen = self._last_seen() if items else None
        for point in dict.fromkeys(filter(None, (seen, *self._writers_ends(items)))):
            with suppress(DamagedError, DecryptionError):
                if unknown:
                    state = self._session.state(point)
                    strike(lambda item: self.in_state(item, state))  # noqa: B023
        if unknown:
            with suppress(DamagedError, DecryptionError):
                strike(self._recently_held({item.stored for item in unknown.values()}))
        return {item.path for item in items} - unknown.keys()

    def _writers_ends(self, items: Collection[TargetItem]) -> list[Point]:
        """First the writers that were at work when the target's files were last changed, then the newest."""
        runs = sorted(self._session.lineage.runs.values(), key=lambda run: run.modified) if items else []
        # A store may keep whole seconds.
        times = [run.modified + 1 for run in runs]
        votes = Counter(bisect_left(times, item.found.mtime_ns / 1e9) for item in items if item.found)
        order = sorted(range(len(runs)), key=lambda index: (-votes[index], -index))
        ours = self._state.point
        return [runs[index].last for index in order[:_WRITERS] if not ours or runs[index].last.id != ours.id]

    def _recently_held(self, paths: set[str]) -> Callable[[TargetItem], bool]:
        assert self._state.point
        versions: dict[str, list[tuple[Entry, dict[str, Place]]]] = {path: [] for path in paths}
        # The sizes that each file has had on its way to the version in our state.
        sizes: dict[str, set[int]] = {path: set() for path in paths}
        for checkpoint in self._session.checkpoints(self._recent_points(self._state.point)):
            for path in checkpoint.changes.files.keys() & paths:
                versions[path].append((checkpoint.changes.files[path], checkpoint.places))
            for path in checkpoint.changes.appended.keys() & paths:
                sizes[path].add(checkpoint.changes.appended[path].size)

        def is_held(item: TargetItem) -> bool:
            if any(self._holds(item, *version) for version in versions[item.stored]):
                return True
            ours = self._state.files.get(item.stored)
            return bool(ours and self._holds(item, ours, self._state.places, sizes[item.stored]))

        return is_held

    def _recent_points(self, point: Point) -> Iterator[Point]:
        heads = (
            branch.head for branch in self._session.branches if leads_to(self._session, point, branch.head)
        )
        room = _RECENT_CHECKPOINTS
        for run, last in self._session.lineage.ancestry(next(heads, point)):
            sequences = range(last, run.first.sequence - 1, -1)[:room]
            yield from map(run.point, sequences)
            if not (room := room - len(sequences)):
                return

    def _is_transcript(self, item: TargetItem, entry: Entry) -> bool:
        return entry.kind == "transcript" and self._agent.style(item.path, entry.kind) == "transcript"

    def _holds(
        self, item: TargetItem, entry: Entry, places: dict[str, Place], sizes: Collection[int] = ()
    ) -> bool:
        """The start of a transcript counts, and the start of another file if it has one of these sizes."""

        def fits(size: int, whole: int) -> bool:
            return size == whole or (size < whole and (size in sizes or self._is_transcript(item, entry)))

        is_whole = all(key in places for key, _ in entry.pieces)
        return is_whole and self._compare(item, entry, places, fits) != "different"

    def _compare(
        self, item: TargetItem, entry: Entry, places: dict[str, Place], fits: Callable[[int, int], bool]
    ) -> Likeness:
        """`fits` says which sizes of the target's file to accept, given the entry's."""
        found = item.found
        try:
            if found and S_ISLNK(found.mode) and entry.type == "link":
                target = self._fs.readlink(item.path)
                if target == unescape(self._unsealer.target(entry)):
                    return "same"
                return "masked" if target == unescape(entry.target) else "different"
            if not (found and S_ISREG(found.mode) and entry.type == "file"):
                return "different"
            if is_git_config(item.path) and found.size <= _MAX_SCRUBBED:
                with self._fs.open(item.path) as file:
                    data = file.read(0, found.size)
                if (clean := scrub_git_config(data)) != data and fits(len(clean), entry.size):
                    likeness = self._start(entry, places, len(clean), lambda at, size: clean[at : at + size])
                    return likeness if likeness == "different" else "unmasked"
            if not item.side_files and not fits(found.size, entry.size):
                return "different"
            with self._open(item) as file:
                size = file.stat.size
                return self._start(entry, places, size, file.read) if fits(size, entry.size) else "different"
        except (OSError, ThinnedError):
            return "different"

    def _open(self, item: TargetItem) -> File:
        """A database's log may hold rows that its own bytes do not show."""
        return snapshot(self._fs, item.path) if item.side_files else self._fs.open(item.path)

    def _start(
        self, entry: Entry, places: dict[str, Place], size: int, read: Callable[[int, int], bytes]
    ) -> Likeness:
        """Compare the first `size` bytes. Stored bytes are fetched only where a digest cannot tell."""
        stored: StoredFile | None = None
        likeness: Likeness = "same"
        offset = 0
        for key, whole in entry.pieces:
            if (length := min(whole, size - offset)) <= 0:
                break
            if digest(found := read(offset, length)) == key:
                if (
                    entry.masked
                    and likeness == "same"
                    and self._unsealer.patch(entry, found, offset) != found
                ):
                    likeness = "masked"
            elif length == whole and not entry.masked:
                return "different"
            else:
                stored = stored or StoredFile(self._session.objects, entry, places)
                masked = stored.read(offset, length)
                if (ours := self._unsealer.patch(entry, masked, offset)) == found:
                    pass
                elif entry.masked and equal_but_for_masks(ours, found):
                    likeness = "unmasked"
                elif entry.masked and equal_but_for_masks(found, ours) and equal_but_for_masks(masked, found):
                    likeness = "masked" if likeness == "same" else likeness
                else:
                    return "different"
            offset += length
        return likeness
