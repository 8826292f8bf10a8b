"""The end of a checkpoint object: three blocks (changes, packing, header), then the envelope on a line."""

from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple, TypeVar

import msgspec
from blake3 import blake3
from msgspec.structs import asdict, replace

from agentstated.archive import interning
from agentstated.archive.codec import Codec
from agentstated.archive.names import Point, workspace_key
from agentstated.archive.records import (
    AGENT_FORMAT,
    FORMAT,
    Changes,
    Checkpoint,
    Envelope,
    Header,
    Place,
    digest,
    parse,
    setup_files,
)
from agentstated.errors import DamagedError, NewerFormatError

MAX_RECORD = 512 << 20
# A map with more entries than the first is encoded in slices of the second.
_LARGE_MAP, _SLICE = 25_000, 2_000

T = TypeVar("T")


class _Versioned(msgspec.Struct):
    format: int


class Packing(msgspec.Struct, frozen=True, omit_defaults=True):
    """How a checkpoint's pieces are stored, which no digest covers."""

    places: dict[str, Place]
    recipients: tuple[str, ...] = ()


class Sections(NamedTuple):
    """A checkpoint's records. The first two are the bytes that its digests cover."""

    header: bytes
    changes: bytes
    packing: Packing


def encode_record(codec: Codec, record: msgspec.Struct) -> tuple[str, bytes]:
    """The digest of a record's JSON, and its block. The JSON of a large record is never in memory whole."""
    maps = {
        name: value
        for name, value in asdict(record).items()
        if isinstance(value, dict) and len(value) > _LARGE_MAP
    }
    if not maps:
        encoded = msgspec.json.encode(record)
        return digest(encoded), codec.encode(encoded)
    others = msgspec.to_builtins(replace(record, **{name: {} for name in maps}))

    def chunks() -> Iterator[bytes]:
        opening = b"{"
        for name, value in maps.items():
            yield b'%s"%s":' % (opening, name.encode())
            items, separator, opening = iter(value.items()), b"{", b"},"
            while part := dict(islice(items, _SLICE)):
                yield separator + msgspec.json.encode(part)[1:-1]
                separator = b","
        rest = {name: value for name, value in others.items() if name not in maps}
        yield b"}," + msgspec.json.encode(rest)[1:] if rest else b"}}"

    # A block states its size in advance, so the JSON is made twice.
    hasher, size = blake3(), 0
    for chunk in chunks():
        hasher.update(chunk)
        size += len(chunk)
    return hasher.hexdigest(), codec.encode_stream(chunks(), size)


def frame(codec: Codec, header: Header, changes: bytes, places: dict[str, Place]) -> tuple[str, list[bytes]]:
    """The checkpoint's digest, and the bytes that follow its inline data. `changes` is their block."""
    encoded = msgspec.json.encode(header)
    blocks = [changes, encode_record(codec, Packing(places, codec.fingerprints))[1], codec.encode(encoded)]
    envelope = envelope_of(header, digest(encoded), (len(blocks[0]), len(blocks[1]), len(blocks[2])))
    return envelope.digest, [*blocks, b"\n%s\n" % msgspec.json.encode(envelope)]


def envelope_of(header: Header, own_digest: str, sections: tuple[int, int, int]) -> Envelope:
    return Envelope(
        format=header.format,
        writer=header.writer,
        sequence=header.sequence,
        parent=header.parent,
        digest=own_digest,
        workspace=workspace_key(header.provenance.workspace),
        sections=sections,
        closed=header.closed,
        retain=header.summary.retain,
        store_time=header.store_time,
        spoken=header.summary.spoken,
    )


def last_line(data: bytes, record: type[T]) -> tuple[T, int]:
    """An object's cleartext last line, and where the blocks before it end."""
    end = data.rfind(b"\n", 0, -1)
    if end < 0 or not data.endswith(b"\n"):
        raise DamagedError("its envelope is missing")
    version = parse(data[end + 1 :], _Versioned).format
    if version > AGENT_FORMAT:
        raise NewerFormatError(
            f"the session is stored in format {version}, and this release reads up to format {AGENT_FORMAT}: "
            "upgrade agentstated"
        )
    if version < FORMAT:
        raise DamagedError(f"there is no format {version}")
    return parse(data[end + 1 :], record), end


def read_header(codec: Codec, data: bytes) -> tuple[bytes, Envelope, int]:
    """From the end of an object: the header's bytes, the envelope, and where the header block starts."""
    envelope, end = last_line(data, Envelope)
    start = end - envelope.sections[2]
    if start < 0:
        raise DamagedError("it is shorter than its envelope says")
    encoded = codec.open(data[start:end], MAX_RECORD)
    if envelope != envelope_of(parse(encoded, Header), digest(encoded), envelope.sections):
        raise DamagedError("its header does not match its envelope")
    return encoded, envelope, start


def read_sections(codec: Codec, data: bytes) -> Sections:
    header, envelope, end = read_header(codec, data)
    middle = end - envelope.sections[1]
    start = middle - envelope.sections[0]
    if start < 0:
        raise DamagedError("it is shorter than its envelope says")
    packing = parse(codec.open(data[middle:end], MAX_RECORD), Packing)
    interning.share_places(packing.places)
    return Sections(header, codec.open(data[start:middle], MAX_RECORD), packing)


def checked_header(encoded: bytes, session: str, point: Point) -> Header:
    header = parse(encoded, Header)
    named = (session, point.writer, point.sequence, point.closed)
    if (header.session, header.writer, header.sequence, header.closed) != named or (
        point.start and point.start.workspace != workspace_key(header.provenance.workspace)
    ):
        raise DamagedError("it was stored under another name")
    return header


def checked(sections: Sections, session: str, point: Point) -> Checkpoint:
    header = checked_header(sections.header, session, point)
    if digest(sections.changes) != header.changes:
        raise DamagedError("its changes do not match their digest")
    changes = interning.parse_changes(sections.changes, sections.packing.places)
    # A restore's tar announces each size in advance, so a false one would spill into the next file.
    whole = (*changes.files.values(), *changes.originals.values(), *setup_files(changes.setup))
    if any(entry.size != sum(size for _, size in entry.pieces) for entry in whole):
        raise DamagedError("a file's size does not match its pieces")
    return Checkpoint(digest(sections.header), header, changes, sections.packing.places)


def pieces_of(changes: Changes) -> dict[str, int]:
    """The size of each piece that the changes name, by digest."""
    return {key: size for entry in changes.entries() for key, size in entry.pieces}
