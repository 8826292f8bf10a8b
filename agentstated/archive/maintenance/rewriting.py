"""Replaces a group of writers by an edited copy. No object changes, so the copy has writers of its own.

1. A temporary tombstone names the new writers, so that no reader sees the copy while it is written.
2. The copy is written, and then a record of the redaction.
3. The temporary tombstone is deleted, and the copy verified.
4. The old writers get their tombstone, and their objects are deleted.

At each step the session is whole. `settle` finishes or undoes what a killed process left.
"""

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Protocol

import msgspec
from msgspec.structs import replace

from agentstated.archive import compaction, hints, names, rollups
from agentstated.archive.archive import Archive
from agentstated.archive.codec import Codec
from agentstated.archive.content import read_pieces
from agentstated.archive.maintenance import inventory, redactions, removal, verification
from agentstated.archive.maintenance.inventory import SessionListing, WriterGroup
from agentstated.archive.maintenance.redactions import Redaction
from agentstated.archive.maintenance.removal import Remover
from agentstated.archive.names import Point
from agentstated.archive.objects import Objects
from agentstated.archive.packer import Packer
from agentstated.archive.parallel import ahead
from agentstated.archive.records import Changes, Checkpoint, Entry, Header, Piece, Place
from agentstated.archive.sink import StoreSink
from agentstated.archive.state import State
from agentstated.errors import RefusedError


class Editor(Protocol):
    def piece(self, key: str, data: bytes) -> bytes:
        """A piece's new bytes, as many as before."""

    def changes(self, changes: Changes) -> Changes:
        """The new record, still naming the old pieces."""

    def header(self, header: Header) -> Header:
        """Only its provenance and summary are used."""


class History:
    """Every checkpoint of one group, parents first."""

    def __init__(self, listing: SessionListing, group: WriterGroup) -> None:
        self.group, self.objects = group, listing.session.objects
        points = [p for run in group.runs for p in listing.points[run.first.writer] if not p.snapshot]
        self.checkpoints: dict[Point, Checkpoint] = {}
        self.places: dict[str, Place] = {}
        self.recipients: set[str] = set()
        for point, (sections, checkpoint) in zip(points, ahead(self.objects.opened, points, 32), strict=True):
            self.checkpoints[point] = checkpoint
            self.places.update(checkpoint.places)
            self.recipients.update(sections.packing.recipients)
        self.heads = [b.head for b in listing.session.lineage.branches() if b.head in self.checkpoints]

    def walk(self) -> Iterator[tuple[Point, Checkpoint, State]]:
        """Each checkpoint with the state before it, to which the caller applies it or its counterpart."""
        forks = {(run.start.parent, run.first.sequence - 1) for run in self.group.runs}
        bases: dict[tuple[str | None, int], State] = {}
        state = State()
        for point, checkpoint in self.checkpoints.items():
            if point.start:
                parent = point.start.parent
                state = bases[parent, point.sequence - 1].copy() if parent else State()
            yield point, checkpoint, state
            if (point.writer, point.sequence) in forks:
                bases[point.writer, point.sequence] = state.copy()

    def codec(self) -> Codec:
        """For the copy. What was plain stays plain, and nobody who could read it is locked out."""
        if not self.recipients:
            return Codec()
        if not self.recipients <= set(self.objects.codec.fingerprints):
            raise RefusedError(
                f"session {self.objects.session} is encrypted to keys that encryption.recipients lacks, "
                "and rewriting it would lock them out: add them"
            )
        return self.objects.codec


def rewrite(archive: Archive, history: History, editor: Editor, digests: bytes, now: float) -> None:
    """Steps 1 and 2. `digests` is kept in the record as it is."""
    session, store, codec = history.objects.session, archive.store, history.codec()
    prefix, token = names.session_prefix(session), os.urandom(8).hex()
    # The start of a writer's id names its host.
    writers = {run.first.writer: run.first.writer[:6] + os.urandom(5).hex() for run in history.group.runs}
    store.put(prefix + names.DRAFTS + token, "".join(f"{new}\n" for new in writers.values()).encode())
    _Copy(history, editor, writers, codec).write()
    last = {run.first.writer: run.last.sequence for run in history.group.runs}
    record = Redaction(now, writers, last, [head.id for head in history.heads], digests)
    store.put(prefix + names.REDACTIONS + token, msgspec.json.encode(record) + b"\n")
    store.delete([prefix + names.DRAFTS + token])


def settle(archive: Archive, session: str, now: float) -> bool:
    """Steps 3 and 4, for any copy that awaits them. False if one had to be discarded instead."""
    listing, remover = inventory.list_session(archive, session), Remover(archive.store, now)
    objects, dead = listing.session.objects, listing.session.dead
    doomed: set[str] = set()
    spent = listing.named(names.DRAFTS)
    for draft in spent:
        doomed.update(objects.get(draft).decode("ascii", "replace").split())
    for name, record in redactions.records(objects, listing.times).items():
        old, new = set(record.writers), set(record.writers.values())
        if old <= dead:
            continue
        if not new & dead and _is_unchanged(listing, record.last) and _is_sound(listing, record):
            _hint(listing, new, now)
            doomed |= old
            continue
        spent.append(name)
        # Should both have been continued meanwhile, both stay.
        if not any(r.start.parent in new and w not in new for w, r in listing.session.lineage.runs.items()):
            doomed |= new
    deletion = removal.of_writers(listing, doomed | dead)
    if doomed or any(names.writer_of(name) for name in deletion.names):
        remover.delete(deletion)
        gone = {(session, writer) for writer in deletion.writers}
        archive.store.delete(
            [h.key for h in removal.all_hints(archive.store) if (h.session, h.writer) in gone]
        )
    if spent:
        archive.store.delete([objects.prefix + name for name in spent])
    return not spent


def _is_unchanged(listing: SessionListing, last: Mapping[str, int]) -> bool:
    runs = listing.session.lineage.runs
    children = {writer for writer, run in runs.items() if run.start.parent in last}
    return children <= last.keys() and all(w in runs and runs[w].last.sequence == last[w] for w in last)


def _is_sound(listing: SessionListing, record: Redaction) -> bool:
    runs = listing.session.lineage.runs
    for old, new in record.writers.items():
        if new not in runs or runs[new].last.sequence < record.last[old]:
            return False
    result = verification.verify(listing)
    problems = (f"{name} {problem}" for name, problem in result.problems.items())
    # Damage to what is about to be deleted, or to another group, does not stand in the way.
    ours = any(new in problem for problem in problems for new in record.writers.values())
    return not (ours or result.locked or "session" in result.problems)


def _hint(listing: SessionListing, writers: set[str], now: float) -> None:
    session = listing.session
    for run in map(session.lineage.runs.__getitem__, sorted(writers)):
        writer, closed = run.first.writer, run.last.closed
        if run.start.lane != names.REPLACED:
            spoken = session.spoken(writer)
            for key in (
                hints.written_key(session.id, writer, now, closed=closed),
                hints.spoken_key(run.start.workspace, session.id, writer, spoken, closed=closed),
            ):
                session.objects.store.put(key, b"")


class _Copy:
    def __init__(self, history: History, editor: Editor, writers: Mapping[str, str], codec: Codec) -> None:
        self._history, self._editor, self._writers, self._codec = history, editor, writers, codec
        self._objects = history.objects
        self._sink = StoreSink(self._objects.store)
        # By old digest, the new one.
        self._keys: dict[str, str] = {}

    def write(self) -> None:
        history, session = self._history, self._objects.session
        for old, checkpoint, state in history.walk():
            start = old.start and old.start._replace(parent=self._writers.get(old.start.parent or ""))
            point = old._replace(writer=self._writers[old.writer], start=start)
            packer = Packer(self._sink, self._codec, session, point.writer, state.places)
            changes, header = self._editor.changes(checkpoint.changes), self._editor.header(checkpoint.header)
            self._pack(packer, state, changes.entries())
            changes.files, changes.appended, changes.originals = (
                {path: self._renamed(entry) for path, entry in entries.items()}
                for entries in (changes.files, changes.appended, changes.originals)
            )
            written = packer.commit(
                point,
                state.digest,
                changes,
                header.time,
                header.provenance,
                header.summary,
                header.store_time,
            )
            state.apply(point, written)
            if old in history.heads and compaction.due(state, closing=True):
                self._snapshot(state)
        if self._keys.keys() - history.places.keys():
            self._account_for_thinned()

    def _pack(self, packer: Packer, state: State, entries: Sequence[Entry]) -> None:
        places, wanted = self._history.places, dict[str, Piece]()
        for key, size in (piece for entry in entries for piece in entry.pieces):
            if key not in places:
                # The bytes are gone, but their digest would still confirm a guess at them.
                self._keys.setdefault(key, os.urandom(32).hex())
            elif self._keys.get(key) not in state.places:
                wanted[key] = (key, size)
        for key, data in zip(wanted, read_pieces(self._objects, wanted.values(), places), strict=True):
            self._keys[key] = packer.add(self._editor.piece(key, data))[0]

    def _renamed(self, entry: Entry) -> Entry:
        return replace(entry, pieces=tuple((self._keys[key], size) for key, size in entry.pieces))

    def _snapshot(self, state: State) -> None:
        objects = Objects(self._objects.store, self._codec, self._objects.session, {})
        compaction.compact(objects, self._sink, state.copy())

    def _account_for_thinned(self) -> None:
        """Readers accept a piece with no place only in a group that a rollup says was thinned."""
        root = self._writers[self._history.group.root]
        rollup = rollups.Rollup({}, {}, self._codec.fingerprints)
        name, data = rollups.encode(self._codec, root, rollup, {names.new_pack(root): 0}, {})
        self._objects.store.put(self._objects.prefix + name, data)
