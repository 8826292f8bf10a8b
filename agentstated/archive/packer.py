"""Pieces into blocks, and blocks into packs or into the checkpoint itself."""

import os
from collections import deque
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

from agentstated.archive import framing, names
from agentstated.archive.codec import Codec
from agentstated.archive.names import Point
from agentstated.archive.records import (
    MAX_PIECE,
    Changes,
    Checkpoint,
    Header,
    Piece,
    Place,
    Provenance,
    Summary,
    digest,
)
from agentstated.archive.sharing import Twins
from agentstated.archive.sink import Draft, Sink

BLOCK = 1 << 20
PACK = 8 << 20
# Whoever reads a checkpoint's list of files fetches its inline data too.
INLINE = 1 << 20
_BLOCKS_AHEAD = 4

# The digest of each piece in a block, and its offset there.
Members = list[tuple[str, int]]

_encoders = ThreadPoolExecutor(min(os.cpu_count() or 1, _BLOCKS_AHEAD), "encode")


class Packer:
    """Adds to `places` as objects are finished, and packs nothing that is already there."""

    def __init__(
        self, sink: Sink, codec: Codec, session: str, writer: str, places: dict[str, Place], suffix: str = ""
    ) -> None:
        self._suffix = suffix
        self.places, self.twins = places, Twins()
        self._sink, self._codec, self._session, self._writer = sink, codec, session, writer
        self._prefix = names.session_prefix(session)
        self._draft: Draft | None = None
        self.discard()

    def discard(self) -> None:
        """Forget every piece that has no place yet."""
        if self._draft:
            self._draft.discard()
        self._draft = None
        self._unplaced: set[str] = set()
        self._parts: list[bytes | memoryview] = []
        self._members: Members = []
        self._filled = 0
        self._encoding: deque[tuple[Future[bytes], Members]] = deque()
        self._written: list[tuple[int, int, Members]] = []

    def holds(self, key: str) -> bool:
        return key in self.places or key in self._unplaced

    def add(self, data: bytes | memoryview, key: str | None = None) -> Piece:
        """`key` is the data's digest, where the caller has it already."""
        if not 0 < len(data) <= MAX_PIECE:
            raise ValueError(f"no reader would accept a piece of {len(data)} bytes")
        key = key or digest(data)
        if key not in self.places and key not in self._unplaced:
            if key in self.twins.keys and self._unplaced:
                # After a file that differs, this brings the packs back in step with their twins.
                self.flush()
            elif len(data) >= BLOCK // 4:
                # A large piece gets a block to itself, so that reading it costs nothing else.
                self._encode_ahead()
            self._unplaced.add(key)
            self._members.append((key, self._filled))
            self._parts.append(data)
            self._filled += len(data)
            if self._filled >= BLOCK or len(data) >= BLOCK // 4:
                self._encode_ahead()
        return key, len(data)

    def add_block(self, block: bytes, members: Members) -> None:
        """Copy a block as it is, which needs no key."""
        self._draft = self._draft or self._sink.draft()
        self._written.append((self._draft.size, len(block), members))
        self._draft.write(block)
        if self._draft.size >= PACK:
            self._finish_pack()

    def flush(self) -> None:
        """Give every piece a place, in a pack."""
        self._drain()
        self._finish_pack()

    def commit(
        self,
        point: Point,
        parent: str | None,
        changes: Changes,
        time: float,
        provenance: Provenance,
        summary: Summary,
        store_time: float = 0,
    ) -> Checkpoint:
        """Write a checkpoint or snapshot. If this raises, call `discard`."""
        self._drain()
        if self._draft and self._draft.size > INLINE:
            self._finish_pack()
        inline = self._placed(point.name)
        places = {
            key: place
            for key in framing.pieces_of(changes)
            if (place := inline.get(key) or self.places.get(key))
        }
        changes_digest, block = framing.encode_record(self._codec, changes)
        header = Header(
            self._session,
            point.writer,
            point.sequence,
            parent,
            changes_digest,
            round(time, 3),
            provenance,
            summary,
            point.closed,
            round(store_time, 3),
        )
        own_digest, tail = framing.frame(self._codec, header, block, places)
        self._draft = self._draft or self._sink.draft()
        for part in tail:
            self._draft.write(part)
        self._finish(point.name, inline, {place[0] for place in places.values()})
        return Checkpoint(own_digest, header, changes, places)

    def _take_block(self) -> tuple[bytes, Members]:
        block = b"".join(self._parts), self._members
        self._parts, self._members, self._filled = [], [], 0
        return block

    def _encode_ahead(self) -> None:
        if self._parts:
            data, members = self._take_block()
            self._encoding.append((_encoders.submit(self._codec.encode, data), members))
            self._collect(_BLOCKS_AHEAD)

    def _collect(self, leave: int) -> None:
        while len(self._encoding) > leave:
            encoded, members = self._encoding.popleft()
            self.add_block(encoded.result(), members)

    def _drain(self) -> None:
        data, members = self._take_block()
        last = self._codec.encode(data) if members else None
        self._collect(0)
        if last:
            self.add_block(last, members)

    def _placed(self, name: str) -> dict[str, Place]:
        return {
            key: (name, offset, length, start)
            for offset, length, members in self._written
            for key, start in members
        }

    def _finish_pack(self) -> None:
        name = names.new_pack(self._writer) + self._suffix
        placed = self._placed(name)
        if self._draft and placed:
            self._draft.twin = partial(self.twins.key, next(iter(placed)))
        self._finish(name, placed, ())

    def _finish(self, name: str, placed: dict[str, Place], needs: Iterable[str]) -> None:
        if self._draft:
            self._draft.finish(self._prefix + name, [self._prefix + other for other in needs])
            self._draft, self._written = None, []
            self.places.update(placed)
            self._unplaced.difference_update(placed)
