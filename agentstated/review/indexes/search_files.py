"""Which of a session's files a search covers, and their text in few requests."""

from collections import deque
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import Literal, NamedTuple

from agentstated.agents.registry import agent_of, is_transcript
from agentstated.archive.content import packing_order
from agentstated.archive.names import REPLACED
from agentstated.archive.records import Entry
from agentstated.archive.session import Session
from agentstated.archive.state import State
from agentstated.review import files
from agentstated.review.indexes.search_text import Part, parts
from agentstated.settings import MIB

MAX_FILE = 8 * MIB
MAX_TRANSCRIPT = 128 * MIB

Omission = Literal["large", "binary", "thinned"]


class Source(NamedTuple):
    """A file at the head of a branch, and where to start reading it."""

    branch: str
    stored: str
    path: str
    entry: Entry
    offset: int = 0
    line: int = 1


def heads(session: Session) -> Iterator[tuple[State, list[Source]]]:
    """The usual branch, named "", and then what each other branch holds that is different."""
    usual = session.branch()
    seen = set()
    # What a restore replaced has no history, so a hit should lead there only if it is nowhere else.
    for branch in sorted(session.branches, key=lambda each: (each != usual, each.lane == REPLACED)):
        state = session.state(branch.head)
        name = "" if branch == usual else branch.name
        found = [
            Source(name, stored, state.layout.absolute(stored), entry)
            for stored, entry in state.files.items()
            if entry.pieces and (stored, entry.pieces) not in seen
        ]
        seen |= {(source.stored, source.entry.pieces) for source in found}
        yield state, sorted(found, key=lambda source: packing_order(source.entry, state.places))


def _too_large(state: State, source: Source) -> bool:
    return source.entry.size > (MAX_TRANSCRIPT if is_transcript(state, source.stored) else MAX_FILE)


def texts(
    session: Session, state: State, sources: Sequence[Source], *, everything: bool = False
) -> Iterator[tuple[Source, Iterator[Part] | Omission]]:
    """Each file's parts, which hold only until the next is asked for, or why it has none."""
    wanted: list[tuple[Source, int, int]] = []
    for source in sources:
        if state.thinned(source.entry):
            yield source, "thinned"
        elif _too_large(state, source) and not everything:
            yield source, "large"
        else:
            wanted.append((source, *_piece_at(source)))
    stream = session.read(state, (p for source, first, _ in wanted for p in source.entry.pieces[first:]))
    for source, first, skip in wanted:
        chunks = islice(stream, len(source.entry.pieces) - first)
        start, transcript = next(chunks, b"")[skip:], is_transcript(state, source.stored)
        if not (everything or transcript or source.offset) and files.is_binary(start):
            yield source, "binary"
        else:
            rest = chain([start], chunks)
            yield (
                source,
                parts(
                    rest,
                    agent_of(state).read_line if transcript else None,
                    offset=source.offset,
                    line=source.line,
                ),
            )
        deque(chunks, 0)


def _piece_at(source: Source) -> tuple[int, int]:
    """The piece that holds the source's offset, and how far into it that lies."""
    skip = source.offset
    for index, (_, size) in enumerate(source.entry.pieces):
        if skip < size:
            return index, skip
        skip -= size
    return len(source.entry.pieces), 0
