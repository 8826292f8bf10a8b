"""The records that say that `redact` replaced some of a session's writers, and when."""

from collections.abc import Callable, Collection

from msgspec import Struct

from agentstated.archive import names
from agentstated.archive.objects import Objects
from agentstated.archive.records import Moment, parse


class Redaction(Struct, frozen=True):
    """It is cleartext, as the keys that it names are."""

    time: Moment
    # By old writer: the one that replaces it, and the number of its last checkpoint. Numbers are kept.
    writers: dict[str, str]
    last: dict[str, int]
    # The ids of the checkpoints that were the heads of branches.
    heads: list[str]
    # Their digests, a line each, sealed: with the rest of the session they would confirm a guess at the text.
    digests: bytes = b""

    def counterpart(self, checkpoint: str) -> str:
        writer, _, sequence = checkpoint.partition(".")
        return f"{self.writers.get(writer, '')}.{sequence}"


def records(objects: Objects, listing: Collection[str]) -> dict[str, Redaction]:
    """By name."""
    found = {}
    for name in listing:
        if name.startswith(names.REDACTIONS):
            with objects.blame(name):
                found[name] = parse(objects.get(name), Redaction)
    return found


class Replaced(Struct, frozen=True):
    """A branch's head that a redaction replaced."""

    time: float
    checkpoint: str
    # None without the key.
    digest: str | None
    replaced_by: str


def replaced_heads(
    objects: Objects, listing: Collection[str], unseal: Callable[[bytes], bytes | None]
) -> list[Replaced]:
    """Those of the redactions that were finished, oldest first."""
    found = []
    for record in sorted(records(objects, listing).values(), key=lambda record: record.time):
        # The copy's writers are hidden until it is whole, and the old ones go last.
        if not any(names.writer_of(name) in record.writers for name in listing):
            digests = (unseal(record.digests) or b"").decode(errors="replace").split()
            for index, head in enumerate(record.heads):
                digest = digests[index] if index < len(digests) else None
                found.append(Replaced(record.time, head, digest, record.counterpart(head)))
    return found
