"""Git's objects, read through a container's filesystem.

Dulwich's own object store opens host paths and inflates without a bound, so only its parsers are used.
"""

import heapq
import os
import struct
import zlib
from bisect import bisect_left
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from io import BytesIO
from itertools import accumulate
from stat import S_ISDIR

from agentstated.errors import Error
from agentstated.fs.base import File, Filesystem

# By path, a file's mode and object id.
Tracked = dict[str, tuple[int, str]]

SUBMODULE = 0o160000
_MAX_INDEX = 64 << 20
_MAX_OBJECT = 16 << 20
_MAX_READS = 50_000
_MAX_INFLATED = 512 << 20
_MAX_FILES = 500_000
_CHECKED_COMMITS = 200
_TYPES = {1: b"commit", 2: b"tree", 3: b"blob", 4: b"tag"}
_OFFSET_DELTA, _REF_DELTA = 6, 7
_PACK_INDEX = b"\xfftOc\0\0\0\2"
_FAN_OUT = struct.Struct(">256I")


class UnreadableError(Exception):
    """An object is missing or malformed, or the answer would cost too much."""


@contextmanager
def _parsing() -> Iterator[None]:
    """The bytes are untrusted, and the parsers raise exceptions of many types."""
    try:
        yield
    except (Error, UnreadableError):
        raise
    except Exception as error:
        raise UnreadableError(str(error)) from None


def read_index(fs: Filesystem, path: str) -> Tracked | None:
    data = fs.read(path, _MAX_INDEX)
    return parse_index(data) if data else {}


def parse_index(data: bytes) -> Tracked | None:
    """What git's index holds; None if it is damaged or cut short."""
    from dulwich import index

    try:
        with _parsing():
            entries = index.read_index(BytesIO(data))
            return {os.fsdecode(entry.name): (entry.mode, entry.sha.decode()) for entry in entries}
    except UnreadableError:
        return None


class GitObjects:
    """Each method may raise `UnreadableError`."""

    def __init__(self, fs: Filesystem, folder: str) -> None:
        self._fs, self._folder = fs, folder
        self._reads = self._inflated = 0

    def has(self, key: str) -> bool:
        with _parsing():
            return bool(self._packed(key) or self._fs.stat(self._loose(key)))

    def first_missing(self, tips: Collection[str]) -> str | None:
        """A commit near the tips, or its tree, that the repository lacks."""
        pending, seen = deque(tips), set(tips)
        with _parsing():
            for _ in range(_CHECKED_COMMITS):
                if not pending:
                    break
                if not self.has(commit := pending.popleft()):
                    return commit
                _, tree, parents = self._links(commit)
                if tree and not self.has(tree):
                    return tree
                pending += (parent for parent in parents if parent not in seen)
                seen.update(parents)
        return None

    def packs_with(self, keys: Iterable[str]) -> set[str]:
        """The packs, without their extension, that hold those of the objects that are not loose."""
        with _parsing():
            packed = ((key, self._packed(key)) for key in keys)
            return {found[0] for key, found in packed if found and not self._fs.stat(self._loose(key))}

    def files(self, commit: str) -> Tracked:
        found: Tracked = {}
        with _parsing():
            pending = [("", self._links(commit)[1])]
            while pending:
                folder, tree = pending.pop()
                for name, (mode, key) in self._tree(tree).items():
                    if S_ISDIR(mode):
                        pending.append((f"{folder}{name}/", key))
                    else:
                        found[folder + name] = (mode, key)
                if len(found) + len(pending) > _MAX_FILES:
                    raise UnreadableError("too many files")
        return found

    def beyond(self, tips: Collection[str], known: Collection[str]) -> set[str]:
        """The objects that `tips` reach and `known` do not, and perhaps a few more."""
        found: set[str] = set()
        with _parsing():
            for commit in self._commits_beyond(tips, known):
                _, tree, parents = self._links(commit)
                if tree:
                    found.add(commit)
                    self._add_changed(tree, [self._links(parent)[1] for parent in parents], found)
        return found

    def _commits_beyond(self, tips: Collection[str], known: Collection[str]) -> list[str]:
        """Newest first, as git walks, until nothing but known history is left."""
        is_known = dict.fromkeys(tips, False) | dict.fromkeys(known, True)
        open_tips = {key for key in tips if not is_known[key]}
        if not open_tips:
            return []
        links = {key: self._links(key) for key in is_known}
        queue = sorted((-time, key) for key, (time, _, _) in links.items())
        while open_tips:
            _, key = heapq.heappop(queue)
            open_tips.discard(key)
            for parent in links[key][2]:
                if parent not in is_known or (is_known[key] and not is_known[parent]):
                    is_known[parent] = is_known[key]
                    links[parent] = links.get(parent) or self._links(parent)
                    heapq.heappush(queue, (-links[parent][0], parent))
                    if not is_known[parent]:
                        open_tips.add(parent)
        return [key for key, reached in is_known.items() if not reached]

    def _add_changed(self, tree: str, before: list[str], found: set[str]) -> None:
        if tree in before or tree in found:
            return
        found.add(tree)
        earlier = [self._tree(key) for key in before]
        for name, (mode, key) in self._tree(tree).items():
            versions = [entries[name] for entries in earlier if name in entries]
            if S_ISDIR(mode):
                self._add_changed(key, [old for old_mode, old in versions if S_ISDIR(old_mode)], found)
            elif mode != SUBMODULE and all(old != key for _, old in versions):
                found.add(key)

    def _links(self, key: str) -> tuple[int, str, list[str]]:
        """A commit's time, tree and parents. A tag has no tree, and its object for a parent."""
        from dulwich.objects import Commit, Tag

        kind, data = self._read(key)
        if kind == b"tag":
            return 1 << 62, "", [Tag.from_string(data).object[1].decode()]
        if kind != b"commit":
            return 0, "", []
        commit = Commit.from_string(data)
        parents = [] if key in self._shallow else [parent.decode() for parent in commit.parents]
        return commit.commit_time, commit.tree.decode(), parents

    def _tree(self, key: str) -> Tracked:
        from dulwich.objects import parse_tree

        entries = parse_tree(self._read(key)[1], len(key) // 2)
        return {os.fsdecode(name): (mode, target.decode()) for name, mode, target in entries}

    @cached_property
    def _shallow(self) -> set[str]:
        listed = self._fs.read(f"{os.path.dirname(self._folder)}/shallow", _MAX_OBJECT) or b""
        return set(listed.decode("latin-1").split())

    @cached_property
    def _packs(self) -> list[str]:
        names = self._fs.scan(f"{self._folder}/pack") or {}
        stems = (name.removesuffix(".idx") for name in names if name.endswith(".idx"))
        return [f"{self._folder}/pack/{stem}" for stem in stems if f"{stem}.pack" in names]

    def _loose(self, key: str) -> str:
        key = bytes.fromhex(key).hex()
        return f"{self._folder}/{key[:2]}/{key[2:]}"

    def _packed(self, key: str) -> tuple[str, int] | None:
        for pack in self._packs:
            with self._fs.open(f"{pack}.idx") as index:
                if offset := _offset(index, bytes.fromhex(key)):
                    return pack, offset
        return None

    def _read(self, key: str) -> tuple[bytes, bytes]:
        if found := self._packed(key):
            with self._fs.open(f"{found[0]}.pack") as pack:
                return self._unpack(pack, found[1], len(key) // 2)
        try:
            with self._fs.open(self._loose(key)) as file:
                header, _, data = self._inflate(file, 0).partition(b"\0")
        except FileNotFoundError:
            raise UnreadableError(f"object {key} is missing") from None
        return header.partition(b" ")[0], data

    def _unpack(self, pack: File, offset: int, id_size: int) -> tuple[bytes, bytes]:
        from dulwich.pack import apply_delta

        head = pack.read(offset, 64)
        kind, start = head[0] >> 4 & 7, len(_digits(head))
        if kind == _OFFSET_DELTA:
            digits = _digits(head[start:])
            *_, distance = accumulate(digits, lambda value, digit: (value + 1) << 7 | digit)
            base, start = self._unpack(pack, offset - distance, id_size), start + len(digits)
        elif kind == _REF_DELTA:
            base, start = self._read(head[start : start + id_size].hex()), start + id_size
        else:
            return _TYPES[kind], self._inflate(pack, offset + start)
        delta = self._inflate(pack, offset + start)
        size = _digits(delta[len(_digits(delta)) :])
        self._spend(sum(digit << 7 * place for place, digit in enumerate(size)))
        return base[0], b"".join(apply_delta(base[1], delta))

    def _inflate(self, file: File, offset: int) -> bytes:
        stream, data, step = zlib.decompressobj(), b"", 4096
        while not stream.eof and len(data) <= _MAX_OBJECT:
            if step > _MAX_OBJECT or not (chunk := file.read(offset, step)):
                raise UnreadableError("an object is cut short")
            data += stream.decompress(chunk, _MAX_OBJECT + 1)
            offset, step = offset + step, step * 2
        self._spend(len(data))
        return data

    def _spend(self, size: int) -> None:
        self._reads += 1
        self._inflated += size
        if size > _MAX_OBJECT or self._reads > _MAX_READS or self._inflated > _MAX_INFLATED:
            raise UnreadableError("too much to read")


def _digits(data: bytes) -> list[int]:
    """The base-128 digits of the number that `data` starts with."""
    length = next(place for place, byte in enumerate(data[:10], 1) if byte < 0x80)
    return [byte & 0x7F for byte in data[:length]]


def _offset(index: File, key: bytes) -> int | None:
    """Where a pack holds an object, by a search that reads little of its index."""
    head = index.read(0, len(_PACK_INDEX) + _FAN_OUT.size)
    if not head.startswith(_PACK_INDEX):
        raise UnreadableError("a pack index has an unknown version")
    counts = (0, *_FAN_OUT.unpack_from(head, len(_PACK_INDEX)))
    total, end = counts[-1], counts[key[0] + 1]

    def key_at(place: int) -> bytes:
        return index.read(len(head) + place * len(key), len(key))

    place = bisect_left(range(total), key, counts[key[0]], end, key=key_at)
    if place == end or key_at(place) != key:
        return None
    offsets = len(head) + total * (len(key) + 4)
    offset = int.from_bytes(index.read(offsets + 4 * place, 4))
    if offset >> 31:
        return int.from_bytes(index.read(offsets + 4 * total + 8 * (offset & 0x7FFFFFFF), 8))
    return offset
