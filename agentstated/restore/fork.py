"""New sessions that begin as a moment of another, and refer to nothing of it in the store."""

import os
import re
import tempfile
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from typing import IO, NamedTuple
from uuid import UUID, uuid4, uuid5

from msgspec.structs import replace

from agentstated.agents.base import Agent
from agentstated.agents.registry import agent_named
from agentstated.agents.timeline import Moment, lines, transcripts_of
from agentstated.archive import names
from agentstated.archive.content import packing_order
from agentstated.archive.layout import escape
from agentstated.archive.packer import BLOCK, Packer
from agentstated.archive.parallel import ahead
from agentstated.archive.records import Entry, Place, Provenance, SetupPart, Summary
from agentstated.archive.session import Session
from agentstated.archive.sink import BufferedDraft, Draft, Sink
from agentstated.archive.state import State
from agentstated.archive.writer import Writer
from agentstated.background import aside
from agentstated.errors import ThinnedError
from agentstated.restore.setup import OTHER_WORKSPACE, THINNED

FORKED_FROM = "forked-from"
# Each fork in the making holds its list of files, and perhaps a pack of its transcript, in memory.
_AT_ONCE = 12
_PACKS_AT_ONCE = 3
# Forking is not speaking, so a fork ranks this many seconds behind the moment that it copies.
_BEHIND = 0.01
# Only an id of this length is replaced inside a transcript. Another would move the masks.
_ID_LENGTH = 36


class _Transcript(NamedTuple):
    copy: IO[bytes]
    # Where it names its session, or a subagent.
    offsets: list[int]


def fork(
    session: Session, moment: Moment, sink: Sink, host: str, workspace: str | None, count: int
) -> Iterator[str]:
    """The id of each new session, once the store has all of it."""
    state = moment.cut(session, moment.checkpoint(session)).copy()
    assert state.header
    if any(map(state.thinned, state.files.values())):
        raise ThinnedError(f"prune has thinned checkpoint {moment.point.id}: fork from a later one")
    state.originals = {path: entry for path, entry in state.originals.items() if not state.thinned(entry)}
    source = state.header.provenance
    is_moved = (workspace or source.workspace) != source.workspace
    state.setup = {name: _forked(part, state, is_moved=is_moved) for name, part in state.setup.items()}
    agent = agent_named(source.agent)
    provenance = replace(source, host=host, workspace=workspace or source.workspace, container="", name="")
    # Two forks in one config directory must not share a subagent's transcript.
    threads = (session.id, *transcripts_of(session, state).subagents)
    old_ids = [id for id in threads if len(os.fsencode(id)) == _ID_LENGTH]
    with ExitStack() as copies:
        transcripts = {
            path: _copy(session, state, entry, agent, old_ids, copies.enter_context(tempfile.TemporaryFile()))
            for path, entry in state.files.items()
            if entry.kind == "transcript"
            and entry.size
            and not entry.inherited
            and agent.style(path, entry.kind) == "transcript"
        }
        entries = [e for path, e in state.files.items() if path not in transcripts] + [*state.other_entries()]
        entries.sort(key=lambda entry: packing_order(entry, state.places))
        pieces = list(dict.fromkeys(piece for entry in entries for piece in entry.pieces))
        for first in range(0, count, _AT_ONCE):
            ids = (str(uuid4()) for _ in range(min(_AT_ONCE, count - first)))
            writers = [Writer(sink, session.objects.codec, new, State(), provenance) for new in ids]
            forks = _EveryFork(sink, writers)
            packer = Packer(forks, session.objects.codec, writers[0].session, writers[0].id, {})
            if provenance.workspace == source.workspace:
                packer.twins.add(session.id, state.places)
            for (key, _), data in zip(pieces, session.read(state, pieces), strict=True):
                packer.add(data, key)
            packer.flush()
            forks.share(packer.places)
            yield from ahead(
                lambda w: _commit(w, session, state, transcripts, old_ids, provenance, sink), writers
            )


class _EveryFork(Sink):
    """Gives each pack to every fork, under a name of its own. The others copy that of the first."""

    def __init__(self, sink: Sink, writers: Sequence[Writer]) -> None:
        self._sink, self.clock, self._writers = sink, sink.clock, writers
        # By a pack's name in the first fork, its name in each.
        self._names: dict[str, list[str]] = {}
        self._sending: deque[Future[None]] = deque()

    def draft(self) -> Draft:
        return BufferedDraft(self._put)

    def share(self, places: Mapping[str, Place]) -> None:
        """Wait until every pack is stored, and give each fork the first one's places under its own names."""
        self._wait(0)
        for index, writer in enumerate(self._writers):
            for key, (name, offset, length, start) in places.items():
                writer.packer.places[key] = self._names[name][index], offset, length, start

    def _put(self, key: str, data: bytes, twin: str | None) -> None:
        first, *others = self._writers
        packs = {names.session_prefix(writer.session): names.new_pack(writer.id) for writer in others}
        name = key.removeprefix(names.session_prefix(first.session))
        self._names[name] = [name, *packs.values()]

        def store(to: str, source: str | None) -> None:
            draft = self._sink.draft()
            draft.twin = lambda: source
            draft.write(data)
            draft.finish(to)

        def send() -> None:
            store(key, twin)
            list(ahead(lambda prefix: store(prefix + packs[prefix], key), packs))

        self._wait(_PACKS_AT_ONCE - 1)
        self._sending.append(aside(send))

    def _wait(self, leave: int) -> None:
        while len(self._sending) > leave:
            self._sending.popleft().result()


def _forked(part: SetupPart, state: State, *, is_moved: bool) -> SetupPart:
    """A part that stays behind leaves a reason, so that a restore says what is missing."""
    if part.file and (is_moved or state.thinned(part.file)):
        return SetupPart(origin=part.origin, problem=OTHER_WORKSPACE if is_moved else THINNED)
    return part


def _copy(
    session: Session, state: State, entry: Entry, agent: Agent, ids: Sequence[str], copy: IO[bytes]
) -> _Transcript:
    def written() -> Iterator[bytes]:
        for chunk in session.file(state, entry).chunks():
            copy.write(chunk)
            yield chunk

    # With no ids, it matches nothing. An agent resumes by the file's name, whatever its lines say.
    pattern, offsets = re.compile(b"|".join(re.escape(os.fsencode(id)) for id in ids) or b"(?!)"), []
    for start, line in lines(written()):
        places = [match.start() for match in pattern.finditer(line)]
        signed = agent.signed_spans(line) if places else ()
        offsets += [start + at for at in places if not any(first <= at < end for first, end in signed)]
    copy.flush()
    return _Transcript(copy, offsets)


def _renamed(transcript: _Transcript, size: int, new_ids: Mapping[bytes, bytes]) -> Iterator[bytes]:
    """Its bytes in blocks, with other ids."""
    start = index = 0
    while start < size:
        end, first = min(start + BLOCK, size), index
        while index < len(transcript.offsets) and transcript.offsets[index] < end:
            end = max(end, transcript.offsets[index] + _ID_LENGTH)
            index += 1
        block = bytearray(os.pread(transcript.copy.fileno(), end - start, start))
        for offset in transcript.offsets[first:index]:
            place = slice(offset - start, offset - start + _ID_LENGTH)
            block[place] = new_ids[bytes(block[place])]
        yield bytes(block)
        start = end


def _commit(
    writer: Writer,
    session: Session,
    state: State,
    transcripts: dict[str, _Transcript],
    old_ids: Sequence[str],
    provenance: Provenance,
    sink: Sink,
) -> str:
    assert state.header and state.point
    header, old, new = state.header, escape(session.id), writer.session
    old_workspace, new_workspace = (names.workspace_key(p.workspace) for p in (header.provenance, provenance))

    new_ids = {id: new if id == session.id else str(uuid5(UUID(new), id)) for id in old_ids}
    encoded = {os.fsencode(before): after.encode() for before, after in new_ids.items()}

    def renamed(path: str) -> str:
        """A short id is taken for the session's only if it is a whole name, or one with an ending."""
        for before, after in new_ids.items():
            path = path.replace(escape(before), after)
        parts = (new + p[len(old) :] if p.partition(".")[0] == old else p for p in path.split("/"))
        return "/".join(parts) if old in path else path

    def resealed(entry: Entry) -> Entry:
        """What the session's own workspace could unseal, the fork's can."""
        if not entry.seals:
            return entry
        seals = (
            replace(s, workspace=new_workspace) if s.workspace == old_workspace else s for s in entry.seals
        )
        return replace(entry, seals=tuple(seals))

    changes = state.whole()
    changes.layout = replace(state.layout, scratch=renamed(state.layout.scratch))
    changes.originals = {path: resealed(entry) for path, entry in state.originals.items()}
    changes.files = {}
    for path, entry in state.files.items():
        if entry.kind == "artifact":
            changes.files[path] = resealed(entry)
            continue
        if path in transcripts:
            blocks = _renamed(transcripts[path], entry.size, encoded)
            entry = replace(entry, pieces=tuple(map(writer.packer.add, blocks)))
        changes.files[renamed(path)] = resealed(replace(entry, target=renamed(entry.target)))
    before = header.summary
    summary = Summary(
        before.title,
        gaps=before.gaps,
        tags={FORKED_FROM: session.id},
        retain=before.retain,
        spoken=max((before.spoken or header.store_time or header.time) - sink.clock.offset - _BEHIND, 0),
        call=before.call,
        main=renamed(before.main),
    )
    writer.commit(changes, summary, close=True)
    return new
