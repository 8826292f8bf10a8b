"""Whether a file in the target is a version that the session holds."""

import re
from collections.abc import Callable, Collection
from contextlib import suppress
from stat import S_ISLNK, S_ISREG
from typing import Literal, NamedTuple

from agentstated.archive.layout import unescape
from agentstated.archive.records import Entry, digest
from agentstated.archive.session import Session
from agentstated.archive.state import State
from agentstated.errors import DamagedError, DecryptionError, ThinnedError
from agentstated.fs.base import Filesystem
from agentstated.redact.credential_files import is_git_config, scrub_git_config
from agentstated.restore.target import TargetItem

MAX_SCRUBBED = 16 << 20
# A shorter run is ordinary text, unless the end of a piece cut it.
_MASK = re.compile(rb"\*{4,}|\A\*+|\*+\Z")

# "unmasked" is the same version, with the credentials that the stored one lacks.
Likeness = Literal["same", "unmasked", "different"]


class Version(NamedTuple):
    entry: Entry
    state: State
    # The sizes that the file had as appends led up to this version.
    earlier: frozenset[int] = frozenset()


def equal_but_for_masks(stored: bytes, found: bytes) -> bool:
    masked = bytearray(found)
    for mask in _MASK.finditer(stored):
        masked[mask.start() : mask.end()] = mask[0]
    return len(found) == len(stored) and masked == stored


def is_transcript(entry: Entry, path: str) -> bool:
    return entry.kind == "transcript" and path.endswith(".jsonl")


class Versions:
    def __init__(self, session: Session, state: State, fs: Filesystem) -> None:
        self._session, self._state, self._fs = session, state, fs

    def likeness(self, item: TargetItem) -> Likeness:
        """How the target's file compares with the one to be restored."""
        if item.data is not None and item.found and S_ISREG(item.found.mode):
            return "same" if self._fs.read(item.path, len(item.data) + 1) == item.data else "different"
        return self._compare(item, Version(item.entry, self._state)) if item.entry else "different"

    def is_start(self, item: TargetItem) -> bool:
        """Whether the target's file is a transcript that the restored checkpoint continues."""
        entry = self._state.files.get(item.stored)
        return bool(
            entry and is_transcript(entry, item.path) and self._holds(item, Version(entry, self._state))
        )

    def in_history(self, items: Collection[TargetItem]) -> set[str]:
        """The paths of those whose bytes some checkpoint holds, on any branch."""
        if not items:
            return set()
        history = self._history({item.stored for item in items})
        return {i.path for i in items if any(self._holds(i, version) for version in history[i.stored])}

    def _history(self, paths: set[str]) -> dict[str, list[Version]]:
        found: dict[str, list[Version]] = {path: [] for path in paths}
        for branch in self._session.branches:
            state = State()
            # What cannot be read cannot be got back either, so it does not count.
            with suppress(DamagedError, DecryptionError):
                points = self._session.history(branch.head)
                for point, checkpoint in zip(points, self._session.checkpoints(points), strict=True):
                    state.apply(point, checkpoint)
                    for path in checkpoint.changes.files.keys() & paths:
                        found[path].append(Version(state.files[path], state))
                    for path in checkpoint.changes.appended.keys() & paths:
                        before = found[path].pop()
                        found[path].append(
                            Version(state.files[path], state, before.earlier | {before.entry.size})
                        )
        return found

    def _holds(self, item: TargetItem, version: Version) -> bool:
        return not version.state.thinned(version.entry) and self._compare(item, version, True) != "different"

    def _compare(self, item: TargetItem, version: Version, or_start: bool = False) -> Likeness:
        entry, found = version.entry, item.found
        try:
            if found and S_ISLNK(found.mode) and entry.type == "link":
                return "same" if self._fs.readlink(item.path) == unescape(entry.target) else "different"
            if not (found and S_ISREG(found.mode) and entry.type == "file"):
                return "different"

            def fits(size: int) -> bool:
                shorter = size in version.earlier or (size < entry.size and is_transcript(entry, item.path))
                return size == entry.size or (or_start and shorter)

            if is_git_config(item.path) and found.size <= MAX_SCRUBBED:
                with self._fs.open(item.path) as file:
                    data = file.read(0, found.size)
                if (clean := scrub_git_config(data)) != data and fits(len(clean)):
                    likeness = self._start(version, len(clean), lambda at, size: clean[at : at + size])
                    return likeness if likeness == "different" else "unmasked"
            if not fits(found.size):
                return "different"
            with self._fs.open(item.path) as file:
                return self._start(version, found.size, file.read)
        except (OSError, ThinnedError):
            return "different"

    def _start(self, version: Version, size: int, read: Callable[[int, int], bytes]) -> Likeness:
        """Compare the first `size` bytes. Stored bytes are fetched only where a digest cannot tell."""
        stored = self._session.file(version.state, version.entry)
        likeness: Likeness = "same"
        offset = 0
        for key, whole in version.entry.pieces:
            if (length := min(whole, size - offset)) <= 0:
                break
            if digest(found := read(offset, length)) != key:
                if length == whole and not version.entry.masked:
                    return "different"
                if (ours := stored.read(offset, length)) != found:
                    if not (version.entry.masked and equal_but_for_masks(ours, found)):
                        return "different"
                    likeness = "unmasked"
            offset += length
        return likeness
