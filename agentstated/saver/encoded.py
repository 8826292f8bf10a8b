"""Known secrets that a search of a file's bytes misses: compressed by git, or split by SQLite's pages."""

import zlib
from collections.abc import Generator, Iterator
from itertools import count

from agentstated import regex
from agentstated.fs.base import File
from agentstated.redact.contexts import URL_PASSWORD
from agentstated.redact.credential_files import url_credentials
from agentstated.redact.detection import GIT_OBJECT
from agentstated.redact.jsonl import Span
from agentstated.redact.literals import Literals
from agentstated.redact.masker import Masker

# It pauses now and then, so that the caller can do other work.
Search = Generator[None, None, list[Span]]

_STEP = 1 << 20
_GIT_FILE = regex.lazy(
    r"/objects/(?:[^/]*incoming-\w+/)?(?:[0-9a-f]{2}/(?:[0-9a-f]{38,62}|tmp_obj_\w+)"
    r"|\*{4}\w+\.d/\*{4}\w+|pack/(?:[^/]+\.pack|tmp_pack_\w+))\Z"
)
_REFTABLE = regex.lazy(r"/reftable/[^/]+\.(?:ref|log)\Z")
# The starts of the index, and of the files that list ids in their order: a pack's indexes and so on.
_GIT_INDEX, _ID_LISTS = b"DIRC\0\0\0", (b"\xfftOc\0", b"RIDX\0", b"MTME\0", b"MIDX\1", b"BITM\0", b"CGPH\1")
_LARGEST_LIST = 8 << 20
_LONGEST_URL = 4096
_PACK_HEADER = 12
# From the end of the file.
_REFTABLE_LOG_POSITION = 20
_OFFSET_DELTA, _ID_DELTA = 6, 7
_BTREE_PAGES = b"\x02\x05\x0a\x0d"
_POINTER = 4


def is_git_object(path: str) -> bool:
    return ("/objects/" in path and bool(_GIT_FILE.search(path))) or is_reftable(path)


def is_reftable(path: str) -> bool:
    return "/reftable/" in path and bool(_REFTABLE.search(path))


def in_urls(file: File) -> Search:
    """The credentials in the URLs of a reflog or a config that is too large to be rewritten without them."""
    spans: list[Span] = []
    for base in range(0, file.stat.size, _STEP):
        found = url_credentials(file.read(base, _STEP + _LONGEST_URL))
        spans += ((base + start, base + end, URL_PASSWORD) for start, end in found)
        yield
    return spans


def lists_git_ids(head: bytes) -> bool:
    return head.startswith((_GIT_INDEX, *_ID_LISTS))


def beside_git_ids(file: File, head: bytes, masker: Masker, id_size: int) -> Search:
    """What a file that holds a masked id derives from it: its checksum, and in a sorted list, the order."""
    size = file.stat.size
    for base in range(0, size, _STEP):
        if masker.holds_git_id(file.read(base, _STEP + id_size)):
            whole = size <= _LARGEST_LIST and not head.startswith(_GIT_INDEX)
            return [(0 if whole else max(0, size - id_size), size, GIT_OBJECT)]
        yield
    return []


def in_git_objects(file: File, masker: Masker) -> Search:
    """The compressed bytes of each object, loose or in a pack, that holds a secret."""
    reader = _Reader(file)
    header = reader.read(0, _PACK_HEADER)
    spans: list[Span] = []
    try:
        if header.startswith(b"REFT"):
            return (yield from _in_reftable(reader, file.stat.size, header[4], masker))
        if not header.startswith(b"PACK"):
            holds, end = yield from _inflate(reader, 0, masker)
            return [(0, end, GIT_OBJECT)] if holds else []
        end = _PACK_HEADER
        for _ in range(int.from_bytes(header[8:])):
            start = _after_object_header(reader, end)
            holds, end = yield from _inflate(reader, start, masker)
            if holds:
                spans.append((start, end, GIT_OBJECT))
    except (zlib.error, IndexError):
        # It is damaged or unfinished from here on, and git cannot read that part either.
        pass
    return spans


class _Reader:
    """Many small objects share one read."""

    def __init__(self, file: File) -> None:
        self._file, self._start, self._data = file, 0, b""
        # Bytes inflated since the last pause.
        self.work = 0

    def read(self, offset: int, size: int) -> bytes:
        if not self._start <= offset <= offset + size <= self._start + len(self._data):
            self._start, self._data = offset, self._file.read(offset, max(size, _STEP))
        return self._data[offset - self._start : offset - self._start + size]


def _in_reftable(reader: _Reader, size: int, version: int, masker: Masker) -> Search:
    """Its reflog lies in compressed blocks, from an offset that the footer gives."""
    header = 24 if version == 1 else 28
    at = int.from_bytes(reader.read(max(0, size - _REFTABLE_LOG_POSITION), 8)) or header
    spans = []
    while at < size and reader.read(at, 1) == b"g":
        holds, end = yield from _inflate(reader, at + 4, masker, is_log=True)
        if holds:
            spans.append((at + 4, end, GIT_OBJECT))
        at = end
    return spans


def _after_object_header(reader: _Reader, offset: int) -> int:
    header = reader.read(offset, 64)
    kind = header[0] >> 4 & 7
    at = next(index for index in count() if header[index] < 0x80) + 1
    if kind == _OFFSET_DELTA:
        at = next(index for index in count(at) if header[index] < 0x80) + 1
    elif kind == _ID_DELTA:
        # A pack does not say whether its ids are SHA-1 or SHA-256, but a zlib stream must follow.
        at += 20 if header[at + 20] == 0x78 and int.from_bytes(header[at + 20 : at + 22]) % 31 == 0 else 32
    return offset + at


def _inflate(
    reader: _Reader, offset: int, masker: Masker, *, is_log: bool = False
) -> Generator[None, None, tuple[bool, int]]:
    """Whether the zlib stream at `offset` holds a secret, and where it ends."""
    stream, seen, holds, size = zlib.decompressobj(), b"", False, 1024
    while not stream.eof:
        data = stream.unconsumed_tail
        if not data:
            data = reader.read(offset, size)
            offset, size = offset + len(data), min(4 * size, _STEP // 16)
        inflated = stream.decompress(data, _STEP)
        if not (data or inflated):
            break
        seen = seen[-max(masker.reach("plain"), _LONGEST_URL) :] + inflated
        # A reflog quotes the arguments of `git pull`, URL and all.
        holds = holds or bool(masker.known(seen)) or (is_log and bool(url_credentials(seen)))
        reader.work += len(inflated) + 1024
        if reader.work >= _STEP:
            reader.work = 0
            yield
    return holds, offset - len(stream.unused_data)


def across_sqlite_pages(file: File, masker: Masker) -> Search:
    """The parts of each secret that runs on into an overflow page, where a long row continues."""
    header = file.read(0, 100)
    size = int.from_bytes(header[16:18])
    size = 1 << 16 if size == 1 else size
    if size < 512 or len(header) < 100:
        return []
    usable, reach = size - header[20], masker.reach("plain")
    # An overflow page starts with the number of the next. That of the first ends the row's cell.
    following: dict[int, int] = {}
    for base in range(0, file.stat.size, _STEP):
        data = file.read(base, _STEP)
        for at in range(0 if base else size, len(data), size):
            if data[at] not in _BTREE_PAGES:
                following[(base + at) // size + 1] = int.from_bytes(data[at : at + _POINTER])
        yield
    reader, spans = _Reader(file), list[Span]()

    def join(start: int, end: int, page: int) -> Iterator[Span]:
        parts, length = [(max(start, end - reach), end)], 0
        while page in following and length < reach:
            start = (page - 1) * size + _POINTER
            parts.append((start, start + min(usable - _POINTER, reach)))
            page, length = following[page], length + usable - _POINTER
        text = b"".join(file.read(start, end - start) for start, end in parts)
        for first, last, name in masker.known(text):
            for start, end in parts:
                if max(first, 0) < min(last, end - start):
                    yield start + max(first, 0), start + min(last, end - start), name
                first, last = first - (end - start), last - (end - start)

    for page, after in following.items():
        if after in following:
            spans += join((page - 1) * size + _POINTER, (page - 1) * size + usable, after)
            if page % 256 == 0:
                yield
    if firsts := following.keys() - following.values():
        pointers = Literals([page.to_bytes(_POINTER) for page in firsts])
        for base in range(0, file.stat.size, size):
            if base // size + 1 not in following:
                for at, pointer in pointers.find(reader.read(base, size)):
                    spans += join(base, base + at, int.from_bytes(pointer))
            if base % _STEP == 0:
                yield
    return spans
