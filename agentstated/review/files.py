"""A state's files, by the paths that they had in the container."""

import posixpath
from datetime import datetime

from msgspec import Struct

from agentstated.archive.layout import escape, unescape
from agentstated.archive.records import KINDS, Entry, Kind
from agentstated.archive.state import State
from agentstated.errors import NotFoundError
from agentstated.review.indexes.catalog_rows import moment

# As git decides it.
_SNIFFED = 8000
_LATEST = 10**11


class File(Struct, frozen=True, gc=False):
    path: str
    stored: str
    kind: Kind
    type: str
    size: int
    mode: int
    modified: datetime
    target: str
    masked: tuple[str, ...]
    thinned: bool


def listing(state: State) -> list[File]:
    """By kind, then by path."""
    found = [
        File(
            path=state.layout.absolute(stored),
            stored=stored,
            kind=entry.kind,
            type=entry.type,
            size=entry.size,
            mode=entry.mode,
            modified=moment(min(max(entry.mtime_ns, 0), _LATEST * 10**9) / 1e9),
            target=unescape(entry.target),
            masked=entry.masked,
            thinned=state.thinned(entry),
        )
        for stored, entry in state.files.items()
    ]
    return sorted(found, key=lambda file: (KINDS.index(file.kind), file.path))


def spellings(state: State, path: str) -> list[str]:
    """The stored paths meant by an absolute path, one from the working directory or a stored one."""
    layout = state.layout
    absolute = "/" + posixpath.normpath(posixpath.join(unescape(layout.work) or "/", path)).lstrip("/")
    if path.startswith("/"):
        return [layout.stored(absolute)]
    return [layout.stored(absolute), path.rstrip("/"), escape(path.rstrip("/"))]


def locate(state: State, path: str) -> tuple[str, Entry]:
    candidates = spellings(state, path)
    # A stored path that is given exactly must not be shadowed by a working file named like it.
    for stored in (path, *candidates):
        if entry := state.files.get(stored):
            return stored, entry
    for stored in candidates:
        if skip := state.skipped.get(stored):
            raise NotFoundError(f"{path} was not stored: {skip.reason}")
        if stored in state.deleted:
            raise NotFoundError(f"{path} had been deleted by then: try an earlier --at")
    raise NotFoundError(
        f"there is no file {path} at this checkpoint: `agentstated show --files` lists them, "
        "and an earlier --at finds one that has been deleted"
    )


def ever_stored(state: State, path: str) -> str:
    """The stored form of a path that may have been deleted since."""
    candidates = spellings(state, path)
    known = (p for p in candidates if p in state.files or p in state.originals or p in state.deleted)
    return next(known, candidates[0])


def is_binary(start: bytes) -> bool:
    return b"\0" in start[:_SNIFFED]
