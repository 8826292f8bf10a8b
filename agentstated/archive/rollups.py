"""A rollup stands in for the objects that `prune` removes from a session, and is their tombstone."""

import msgspec
from msgspec import Struct, field

from agentstated.archive import names
from agentstated.archive.codec import Codec
from agentstated.archive.framing import MAX_RECORD, last_line
from agentstated.archive.records import FORMAT, Envelope, Header, Place, digest, parse
from agentstated.errors import DamagedError


class Rolled(Struct, frozen=True):
    """A checkpoint's records, byte for byte, so that its digest still holds."""

    header: str
    changes: str


class Rollup(Struct, frozen=True):
    # By object name.
    checkpoints: dict[str, Rolled]
    # Where each piece that was kept lies now.
    places: dict[str, Place]
    recipients: tuple[str, ...] = ()


class RollupEnvelope(Struct, frozen=True):
    format: int
    # Every object that the rollup replaces, with the time the store gave it.
    replaces: dict[str, float]
    # By object name, the envelopes of the writers' last checkpoints and last snapshots.
    envelopes: dict[str, Envelope]
    # The packs that were made for it.
    packs: list[str]
    # The digest of the encoded block before this line.
    block: str = ""


class Pruned(Struct, frozen=True):
    """The envelopes of a session's rollups, all in one."""

    replaces: dict[str, float] = field(default_factory=dict)
    envelopes: dict[str, Envelope] = field(default_factory=dict)
    packs: set[str] = field(default_factory=set)
    # For each replaced object, the first writer of its group.
    roots: dict[str, str] = field(default_factory=dict)


def encode(
    codec: Codec, root: str, rollup: Rollup, replaces: dict[str, float], envelopes: dict[str, Envelope]
) -> tuple[str, bytes]:
    """The name and the bytes of a rollup for the group of writers that starts with `root`."""
    block = codec.encode(msgspec.json.encode(rollup))
    packs = sorted({place[0] for place in rollup.places.values() if place[0].endswith(names.KEPT)})
    headers = (parse(rolled.header.encode(), Header) for rolled in rollup.checkpoints.values())
    version = max((header.format for header in headers), default=FORMAT)
    line = msgspec.json.encode(RollupEnvelope(version, replaces, envelopes, packs, digest(block))) + b"\n"
    return _name(root, line), b"".join([block, b"\n", line])


def envelope(name: str, tail: bytes) -> tuple[RollupEnvelope, int]:
    """Objects are deleted on this line's word, by hosts with no key too, so the name carries its digest."""
    found, end = last_line(tail, RollupEnvelope)
    if name != _name(names.writer_of(name) or "", tail[end + 1 :]):
        raise DamagedError("it does not match the digest in its name")
    return found, end


def decode(codec: Codec, name: str, data: bytes) -> Rollup:
    found, end = envelope(name, data)
    if digest(data[:end]) != found.block:
        raise DamagedError("it does not match the digest in its envelope")
    return parse(codec.open(data[:end], MAX_RECORD), Rollup)


def _name(root: str, line: bytes) -> str:
    return f"{names.ROLLUPS}{root}.{digest(line)[:32]}"
