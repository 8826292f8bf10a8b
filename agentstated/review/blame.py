"""The tool calls that changed a file, and the one that last changed each of its lines."""

import io
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from agentstated.archive.records import Entry
from agentstated.archive.session import Session
from agentstated.archive.state import State
from agentstated.background import aside
from agentstated.errors import ThinnedError, UsageError
from agentstated.review import diffs, files
from agentstated.review.attribution import Attribution, Author, doubted
from agentstated.review.conversation import Conversation
from agentstated.review.versions import Version, versions
from agentstated.settings import MIB
from agentstated.units import format_size

MAX_FILE = 16 * MIB


class Blame(NamedTuple):
    lines: list[bytes]
    # For each line. None where it is as the session found it.
    authors: list[Author | None]


def authors(conversation: Conversation, stored: str) -> list[Author]:
    """Whoever changed a file's content, mode or existence, oldest first."""
    found = _authored(conversation, stored, exhaustive=True)
    previous, changed = conversation.state.originals.get(stored), []
    for version, author in found:
        if author and _content(previous) != _content(version.entry):
            changed.append(author)
        previous = version.entry
    return changed


def blame(conversation: Conversation, stored: str) -> Blame:
    session, state = conversation.session, conversation.state
    path, entry = state.layout.absolute(stored), state.files[stored]
    if entry.type != "file":
        raise UsageError(f"{path} is a folder or a symlink: `agentstated log --path` tells who changed it")
    if entry.size > MAX_FILE:
        raise UsageError(
            f"{path} is over {format_size(MAX_FILE)}: `agentstated log --path` tells who changed it"
        )
    if state.thinned(entry):
        raise ThinnedError(f"prune has thinned out this version of {path}: try a later --at")
    found = _authored(conversation, stored, exhaustive=False)
    original = state.originals.get(stored)
    held = State(places=state.places_of([original] if original else []))
    for version, _ in found:
        held.places.update(version.places)
    entries = [original, *(version.entry for version, _ in found)]
    contents = _contents(session, held, entries)
    lines = next(contents)
    result = Blame(lines or [], [None] * len(lines or []))
    first = next(filter(None, entries), None)
    lacks_before = lines is None or bool(first and not (original or first.created))
    for (_, author), lines in zip(found, contents, strict=True):
        if lines is not None:
            result = carried(result, lines, _unsure(author) if author and lacks_before else author)
        lacks_before = lines is None
    if files.is_binary(b"".join(result.lines[:200])):
        raise UsageError(f"{path} is a binary file: `agentstated log --path` tells who changed it")
    return result


def _unsure(author: Author) -> Author:
    return doubted(author, "the version before is not stored, so the line may be older")


def carried(before: Blame, lines: list[bytes], author: Author | None) -> Blame:
    """The lines that `before` has keep their authors, and the others get this one."""
    found = [author] * len(lines)
    for old, new, size in diffs.matching_lines(before.lines, lines):
        found[new : new + size] = before.authors[old : old + size]
    return Blame(lines, found)


def _authored(
    conversation: Conversation, stored: str, *, exhaustive: bool
) -> list[tuple[Version, Author | None]]:
    reading = aside(lambda: Attribution(conversation))
    found = versions(conversation.session, conversation.state, stored, exhaustive=exhaustive)
    attribution, befores = reading.result(), [None, *(version.entry for version in found)]
    return [(v, attribution.author(stored, before, v)) for before, v in zip(befores, found, strict=False)]


def _content(entry: Entry | None) -> object:
    return entry and (entry.type, entry.mode, entry.target, entry.pieces)


def _contents(session: Session, held: State, entries: Sequence[Entry | None]) -> Iterator[list[bytes] | None]:
    """Each version's lines, from one stream. None if it cannot be had."""
    readable = [not entry or (entry.size <= MAX_FILE and not held.thinned(entry)) for entry in entries]
    pieces = [entry.pieces if entry and ok else () for entry, ok in zip(entries, readable, strict=True)]
    data = session.read(held, (piece for some in pieces for piece in some))
    for some, ok in zip(pieces, readable, strict=True):
        yield io.BytesIO(b"".join(islice(data, len(some)))).readlines() if ok else None
