"""The objects of one session, with rollups standing in for those that were pruned."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from typing import TypeVar

from agentstated.archive import framing, names, rollups
from agentstated.archive.cache import ByteCache
from agentstated.archive.codec import Codec
from agentstated.archive.names import Point
from agentstated.archive.parallel import ahead, once
from agentstated.archive.records import Checkpoint, Envelope, Header, Place
from agentstated.errors import DamagedError, DecryptionError, MissingObjectError
from agentstated.stores.store import Store

# Nearly every header and envelope fits in this much of an object's end.
_TAIL = 4096
_ROLLUP_TAIL = 256 << 10
_CACHE_BYTES = 16 << 20

T = TypeVar("T")


class GoneError(DamagedError):
    """An object is missing. If `prune` has just removed it, a fresh listing shows its rollup."""


class Objects:
    """A view from the moment of its first listing. Safe to share among threads."""

    def __init__(
        self, store: Store, codec: Codec, session: str, listing: dict[str, float] | None = None
    ) -> None:
        self.store, self.codec, self.session = store, codec, session
        self.prefix = names.session_prefix(session)
        # This view was made because a pruner overtook an earlier one, whose places may be stale.
        self.renewed = False
        self._listing = listing
        self._newer: Objects | None = None
        # Checkpoints hold small data inline, so what was fetched for a state serves its content too.
        self._cache, self._tails = ByteCache(_CACHE_BYTES), ByteCache(64 * _TAIL)
        self._rolled: dict[str, rollups.Rollup] = {}
        self._rolling = threading.Lock()

    def keyless(self) -> "Objects":
        """The same view, with what it has fetched so far, for reading and writing in plaintext only."""
        twin = Objects(self.store, Codec(), self.session, self._listing)
        twin._cache = self._cache
        return twin

    def listed(self, prefix: str, limit: int | None = None) -> dict[str, float]:
        """What the store holds under a prefix, by name, with the store's time."""
        if self._listing is not None:
            return dict(islice((item for item in self._listing.items() if item[0].startswith(prefix)), limit))
        found = self.store.objects(self.prefix + prefix, limit=limit)
        return {item.key[len(self.prefix) :]: item.modified for item in found}

    @once
    def marks(self) -> dict[str, float]:
        """At least the marks."""
        return self.listed(names.MARKS) if self._listing is None else self._listing

    @once
    def tombstoned(self) -> set[str]:
        """The writers that tombstones name."""
        writers: set[str] = set()
        for name in self.marks:
            if name.startswith(names.TOMBSTONES):
                # One that has expired since the listing had nothing left to hide.
                with suppress(GoneError):
                    writers.update(self.get(name).decode("ascii", "replace").split())
        return writers

    @once
    def rollup_envelopes(self) -> dict[str, rollups.RollupEnvelope]:
        """The rollups' envelopes, by name."""

        def read(name: str) -> tuple[str, rollups.RollupEnvelope]:
            tail = self.get(name, -_ROLLUP_TAIL)
            if len(tail) < _ROLLUP_TAIL:
                self._cache.add(name, tail)
            elif b"\n" not in tail[:-1]:
                self._cache.add(name, tail := self.get(name))
            with self.blame(name):
                return name, rollups.envelope(name, tail)[0]

        found = (name for name in self.marks if name.startswith(names.ROLLUPS))
        return dict(ahead(read, [name for name in found if names.writer_of(name) not in self.tombstoned]))

    @once
    def pruned(self) -> rollups.Pruned:
        """What the rollups replace, all in one."""
        merged = rollups.Pruned()
        for name, envelope in self.rollup_envelopes.items():
            merged.replaces.update(envelope.replaces)
            merged.envelopes.update(envelope.envelopes)
            merged.packs.update(envelope.packs)
            merged.roots.update(dict.fromkeys(envelope.replaces, names.writer_of(name) or ""))
        return merged

    def rolled(self, root: str) -> rollups.Rollup:
        """What the rollups of one group hold. Groups are removed apart, so none borrows from another."""
        with self._rolling:
            if root not in self._rolled:
                checkpoints, places, recipients = {}, {}, set[str]()
                for name in self.rollup_envelopes:
                    if names.writer_of(name) == root:
                        with self.blame(name):
                            one = rollups.decode(self.codec, name, self.get(name))
                        checkpoints.update(one.checkpoints)
                        places.update({k: p for k, p in one.places.items() if p[0] not in self.pruned.roots})
                        recipients.update(one.recipients)
                self._rolled[root] = rollups.Rollup(checkpoints, places, tuple(recipients))
            return self._rolled[root]

    def relocate(self, places: dict[str, Place]) -> dict[str, Place]:
        """The places as they are after pruning. Thinned pieces drop out."""
        roots = self.pruned.roots
        if not roots:
            return places
        moved = {k: self.rolled(roots[p[0]]).places.get(k) if p[0] in roots else p for k, p in places.items()}
        return {key: place for key, place in moved.items() if place}

    def surviving(self, read: Callable[["Objects"], T]) -> T:
        """Read, and if a pruner took an object away meanwhile, read again through its rollup."""
        view = self
        while True:
            while view._newer:
                view = view._newer
            try:
                return read(view)
            except GoneError:
                if not view._newer:
                    newer = Objects(self.store, self.codec, self.session)
                    newer.renewed = True
                    if view.renewed and newer.rollup_envelopes.keys() <= view.rollup_envelopes.keys():
                        raise
                    view._newer = newer

    def get(self, name: str, start: int = 0, length: int | None = None) -> bytes:
        if (data := self._cache.get(name)) is not None:
            return data[start:] if length is None else data[start : start + length]
        try:
            return self.store.get(self.prefix + name, start, length)
        except MissingObjectError:
            raise GoneError(f"session {self.session} is damaged: {name} is missing") from None

    def _tail(self, name: str) -> bytes:
        if (tail := self._tails.get(name)) is None:
            self._tails.add(name, tail := self.get(name, -_TAIL))
        return tail

    def sections(self, point: Point) -> framing.Sections:
        """A checkpoint's records. One from a rollup has no places of its own."""
        name = point.name
        if name in self.pruned.roots:
            rollup = self.rolled(self.pruned.roots[name])
            if not (rolled := rollup.checkpoints.get(name)):
                raise DamagedError(f"session {self.session} is damaged: its rollup lacks {name}")
            packing = framing.Packing({}, rollup.recipients)
            return framing.Sections(rolled.header.encode(), rolled.changes.encode(), packing)
        self._cache.add(name, data := self.get(name))
        with self.blame(name):
            return framing.read_sections(self.codec, data)

    def opened(self, point: Point) -> tuple[framing.Sections, Checkpoint]:
        """A checkpoint as it was written, and as checked, with its places as they are now."""
        return self.surviving(lambda view: view._opened(point))

    def _opened(self, point: Point) -> tuple[framing.Sections, Checkpoint]:
        sections = self.sections(point)
        with self.blame(point.name):
            found = framing.checked(sections, self.session, point)
            wanted = framing.pieces_of(found.changes).keys()
            if not self.pruned.roots and not wanted <= found.places.keys():
                raise DamagedError("it does not say where all of its pieces lie")
        if point.name in self.pruned.roots:
            kept = self.rolled(self.pruned.roots[point.name]).places
            places = {key: kept[key] for key in wanted if key in kept}
        else:
            places = self.relocate(found.places)
        return sections, Checkpoint(found.digest, found.header, found.changes, places)

    def checkpoint(self, point: Point) -> Checkpoint:
        return self.opened(point)[1]

    def envelope(self, point: Point) -> Envelope:
        """Needs no key. After pruning, only a writer's last checkpoint still has one."""
        return self.surviving(lambda view: view._envelope(point))

    def _envelope(self, point: Point) -> Envelope:
        if envelope := self.pruned.envelopes.get(point.name):
            return envelope
        tail = self._tail(point.name)
        with self.blame(point.name):
            envelope, end = framing.last_line(tail, Envelope)
            if (envelope.writer, envelope.sequence) != point[:2]:
                raise DamagedError("it was stored under another name")
            # Sessions are deleted on an envelope's word, so whoever can check it against the header does.
            if envelope.sections[2] <= end:
                with suppress(DecryptionError):
                    framing.read_header(self.codec, tail)
        return envelope

    def header(self, point: Point) -> Header:
        """A checkpoint's header, without fetching its list of files."""
        return self.surviving(lambda view: view._header(point))

    def _header(self, point: Point) -> Header:
        if point.name in self.pruned.roots:
            encoded = self.sections(point).header
        else:
            tail = self._tail(point.name)
            with self.blame(point.name):
                envelope, end = framing.last_line(tail, Envelope)
                if envelope.sections[2] > end:
                    tail = self.get(point.name, end - len(tail) - envelope.sections[2])
                encoded = framing.read_header(self.codec, tail)[0]
        with self.blame(point.name):
            return framing.checked_header(encoded, self.session, point)

    @contextmanager
    def blame(self, name: str) -> Iterator[None]:
        """Name the object in any damage found inside."""
        try:
            yield
        except GoneError:
            raise
        except DamagedError as error:
            raise DamagedError(f"session {self.session} is damaged: {name}: {error}") from None
