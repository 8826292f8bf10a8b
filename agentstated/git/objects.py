"""Git's objects, loose and packed, read through a container's filesystem.

The libraries that do this open host paths, and inflate without a bound.
"""

import hashlib
import os
import posixpath
import struct
import zlib
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import NamedTuple

from agentstated import regex
from agentstated.fs.base import File, Filesystem
from agentstated.git.parsing import Budget, UnreadableError, object_id, parsing, pointed, read_whole, varint

MAX_OBJECT = 16 << 20
SUBMODULE = 0o160000
# For one object with the chain of deltas that it is made from.
_MAX_CHAIN = 128 << 20
_STEP_COST = 16 << 10
_MAX_CACHE = 8 << 20
_MAX_PACKS = 1000
_MAX_ALTERNATES = 16
_MAX_TREE_ENTRIES = 250_000
_TYPES = {1: b"commit", 2: b"tree", 3: b"blob", 4: b"tag"}
_OFFSET_DELTA, _REF_DELTA = 6, 7
_PACK_INDEX = b"\xfftOc\0\0\0\2"
_FAN_OUT = struct.Struct(">256I")
_IDS_START = len(_PACK_INDEX) + _FAN_OUT.size
_TREE_ENTRY = regex.lazy(rb"([0-7]{5,6}) ([^\0/]{1,255})\0")
_COMMIT = regex.lazy(rb"tree (\w{40,64})\n((?:parent \w{40,64}\n){0,1000})")
_COMMITTED = regex.lazy(rb"\ncommitter [^\n>]*+> (\d{1,18})")


class GitObject(NamedTuple):
    kind: bytes
    data: bytes


class TreeEntry(NamedTuple):
    mode: int
    id: str


class Commit(NamedTuple):
    time: int
    tree: str
    parents: tuple[str, ...]


def blob_id(chunks: Iterable[bytes], size: int, id_size: int) -> str:
    digest = hashlib.new("sha1" if id_size == 20 else "sha256", b"blob %d\0" % size, usedforsecurity=False)
    for chunk in chunks:
        digest.update(chunk)
    return digest.hexdigest()


class GitObjects:
    """Each method may raise `UnreadableError`."""

    def __init__(self, fs: Filesystem, common: str) -> None:
        self._fs, self._common = fs, common
        # By pack, without its extension: how many of its ids start with a byte below each value.
        self._packs: dict[str, tuple[int, ...]] | None = None
        # By pack and offset. Neighbouring objects are deltas of the same few.
        self._cache: dict[tuple[str, int], GitObject] = {}
        self._cached = 0
        # A measure of all the work so far, in bytes, for callers that bound a walk.
        self.work = 0

    def has(self, key: str) -> bool:
        with parsing(f"object {key}"):
            return bool(self._packed(key) or self._loose(key))

    def pack_of(self, key: str) -> str | None:
        """The pack, without its extension, that holds an object of which there is no loose copy."""
        with parsing(f"object {key}"):
            found = self._packed(key)
            return found[0] if found and not self._loose(key) else None

    def count(self, pack: str) -> int:
        """How many objects a pack that `pack_of` named holds."""
        return (self._packs or {}).get(pack, (0,))[-1]

    def read(self, key: str, limit: int = MAX_OBJECT) -> GitObject:
        with parsing(f"object {key}"):
            try:
                return self._read(key, limit)
            except FileNotFoundError:
                # Git may have repacked since the packs were listed.
                self._packs = None
                return self._read(key, limit)

    def tree(self, key: str) -> dict[str, TreeEntry]:
        kind, data = self.read(key)
        entries: dict[str, TreeEntry] = {}
        at, id_size = 0, len(key) // 2
        while kind == b"tree" and len(entries) < _MAX_TREE_ENTRIES and (found := _TREE_ENTRY.match(data, at)):
            at = found.end() + id_size
            # Git refuses to check these out, and they would lead outside the work tree.
            if found[2].lower() in (b".", b"..", b".git"):
                raise UnreadableError(f"tree {key} holds a forbidden name")
            entries[os.fsdecode(found[2])] = TreeEntry(int(found[1], 8), data[found.end() : at].hex())
        if kind != b"tree" or at != len(data):
            raise UnreadableError(f"tree {key} is damaged or too large")
        return entries

    def commit(self, key: str) -> Commit:
        kind, data = self.read(key)
        if kind != b"commit" or not (found := _COMMIT.match(data)):
            raise UnreadableError(f"{key} is not a commit")
        time = _COMMITTED.search(data)
        parents = () if key in self.shallow else tuple(found[2].decode().split()[1::2])
        return Commit(int(time[1]) if time else 0, found[1].decode(), parents)

    @cached_property
    def shallow(self) -> frozenset[str]:
        """The commits whose parents a shallow clone lacks."""
        listed = read_whole(self._fs, f"{self._common}/shallow", 1 << 20).decode("latin-1")
        return frozenset(filter(object_id, listed.split()))

    @cached_property
    def _folders(self) -> list[str]:
        """The repository's own folder of objects, and those that it borrows from."""
        folders = [f"{self._common}/objects"]
        for folder in folders:
            lines = os.fsdecode(read_whole(self._fs, f"{folder}/info/alternates", 1 << 16)).splitlines()
            for line in lines[:_MAX_ALTERNATES]:
                other = "" if line.startswith("#") else pointed(self._fs, folder, line)
                if other and other not in folders and len(folders) <= _MAX_ALTERNATES:
                    folders.append(other)
        return folders

    def _list_packs(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        budget = Budget(_MAX_PACKS, "the number of packs")
        for folder in self._folders:
            names = self._fs.scan(f"{folder}/pack") or {}
            for stem, extension in map(posixpath.splitext, names):
                if extension == ".idx" and f"{stem}.pack" in names:
                    budget.spend(1)
                    head = self._fs.read_if_there(f"{folder}/pack/{stem}.idx", _IDS_START) or b""
                    if not head.startswith(_PACK_INDEX):
                        raise UnreadableError(f"{stem}.idx has an unknown version")
                    yield f"{folder}/pack/{stem}", (0, *_FAN_OUT.unpack_from(head, len(_PACK_INDEX)))

    def _loose(self, key: str) -> str | None:
        key = bytes.fromhex(key).hex()
        paths = (f"{folder}/{key[:2]}/{key[2:]}" for folder in self._folders)
        return next((path for path in paths if self._fs.stat(path)), None)

    def _packed(self, key: str) -> tuple[str, int] | None:
        if self._packs is None:
            self._packs = dict(self._list_packs())
        raw = bytes.fromhex(key)
        for pack, counts in self._packs.items():
            if counts[raw[0]] < counts[raw[0] + 1]:
                self.work += 512
                with self._fs.open(f"{pack}.idx") as index:
                    if offset := _offset(index, counts, raw):
                        return pack, offset
        return None

    def _read(self, key: str, limit: int) -> GitObject:
        budget = Budget(max(_MAX_CHAIN, 2 * limit), f"object {key}")
        if found := self._packed(key):
            with self._fs.open(f"{found[0]}.pack") as pack:
                return self._unpack(pack, *found, len(key) // 2, limit, budget)
        if not (path := self._loose(key)):
            raise FileNotFoundError(2, "it is missing")
        with self._fs.open(path) as file:
            header, _, data = self._inflate(file, 0, limit + 32, budget).partition(b"\0")
        return GitObject(header.partition(b" ")[0], data)

    def _unpack(
        self, file: File, pack: str, offset: int, id_size: int, limit: int, budget: Budget
    ) -> GitObject:
        # Each delta's own offset and that of its data, from the wanted object down to a whole one.
        deltas = []
        while not (found := self._cache.get((pack, offset))):
            budget.spend(_STEP_COST)
            head = file.read(offset, 64)
            kind, start = head[0] >> 4 & 7, _size(head, 0)[1]
            if kind == _OFFSET_DELTA:
                distance, start = varint(head, start)
                base = offset - distance
            elif kind == _REF_DELTA:
                # A pack on disk holds the bases of all its deltas.
                with self._fs.open(f"{pack}.idx") as index:
                    base = _offset(index, (self._packs or {})[pack], head[start : start + id_size]) or 0
                start += id_size
            else:
                found = GitObject(_TYPES[kind], self._inflate(file, offset + start, limit, budget))
                self._remember(pack, offset, found)
                break
            if base <= 0:
                raise ValueError("a delta has no base")
            deltas.append((offset, offset + start))
            self.work += 256
            offset = base
        for offset, start in reversed(deltas):
            data = _patched(found.data, self._inflate(file, start, limit, budget), limit, budget)
            found = GitObject(found.kind, data)
            self._remember(pack, offset, found)
        self.work += len(found.data)
        return found

    def _remember(self, pack: str, offset: int, found: GitObject) -> None:
        self.work += len(found.data)
        if self._cached > _MAX_CACHE:
            self._cache.clear()
            self._cached = 0
        if len(found.data) <= _MAX_CACHE:
            self._cache[pack, offset] = found
            self._cached += len(found.data) + 300

    def _inflate(self, file: File, offset: int, limit: int, budget: Budget) -> bytes:
        stream, parts, size, step = zlib.decompressobj(), [], 0, 4096
        while not stream.eof:
            if not (chunk := file.read(offset, step)):
                raise ValueError("cut short")
            parts.append(stream.decompress(chunk, limit + 1 - size))
            size += len(parts[-1])
            cost = max(len(chunk), len(parts[-1]))
            self.work += cost
            budget.spend(cost)
            if size > limit:
                raise UnreadableError(f"an object is over {limit:,} bytes")
            offset, step = offset + step, min(2 * step, 1 << 20)
        return b"".join(parts)


def _size(data: bytes, at: int) -> tuple[int, int]:
    """The little-endian base-128 number at `at`, and where it ends."""
    value = 0
    for place in range(10):
        value |= (data[at + place] & 0x7F) << 7 * place
        if data[at + place] < 0x80:
            return value, at + place + 1
    raise ValueError("a number is too long")


def _patched(base: bytes, delta: bytes, limit: int, budget: Budget) -> bytes:
    size, at = _size(delta, _size(delta, 0)[1])
    if size > limit:
        raise UnreadableError(f"an object is over {limit:,} bytes")
    budget.spend(size)
    result = bytearray()
    while at < len(delta) and len(result) <= size:
        budget.spend(64)
        command, at = delta[at], at + 1
        if command < 0x80:
            result += delta[at : at + command]
            at += command
            continue
        # Its low seven bits say which bytes of the offset and the length follow.
        fields = 0
        for place in range(7):
            if command >> place & 1:
                fields, at = fields | delta[at] << 8 * place, at + 1
        start = fields & 0xFFFFFFFF
        result += base[start : start + (fields >> 32 or 0x10000)]
    if len(result) != size:
        raise ValueError("a delta has the wrong size")
    return bytes(result)


def _offset(index: File, counts: tuple[int, ...], key: bytes) -> int | None:
    """Where a pack holds an object, by a search that reads little of its index."""
    total, end = counts[-1], counts[key[0] + 1]

    def key_at(place: int) -> bytes:
        return index.read(_IDS_START + place * len(key), len(key))

    place = bisect_left(range(end), key, counts[key[0]], end, key=key_at)
    if place == end or key_at(place) != key:
        return None
    offsets = _IDS_START + total * (len(key) + 4)
    offset = int.from_bytes(index.read(offsets + 4 * place, 4))
    if offset >> 31:
        return int.from_bytes(index.read(offsets + 4 * total + 8 * (offset & 0x7FFFFFFF), 8))
    return offset
