"""The records of the stored format, as docs/format.md specifies them."""

from collections.abc import Mapping
from typing import Annotated, Literal, TypeVar

import msgspec
from blake3 import blake3
from msgspec import Meta, Struct, field

from agentstated.archive.layout import Layout
from agentstated.errors import DamagedError

FORMAT = 1
# That of a session whose agent is not the default one. A reader that knew no others would restore it wrongly.
AGENT_FORMAT = 2
MAX_PIECE = 4 << 20

Kind = Literal["transcript", "memory", "scratchpad", "artifact"]
KINDS: tuple[Kind, ...] = ("transcript", "memory", "scratchpad", "artifact")
# The kinds that are small and irreplaceable: first into a full spool, and last to be pruned.
CONVERSATION: frozenset[Kind] = frozenset({"transcript", "memory"})

Size = Annotated[int, Meta(ge=0)]
# Seconds since the epoch.
Moment = Annotated[float, Meta(ge=0, lt=1e11)]
# A run of a file's bytes: its digest and its length.
Piece = tuple[str, Annotated[int, Meta(gt=0, le=MAX_PIECE)]]
# Where a piece is packed: the object, the offset and length of a block there, the offset in that block.
Place = tuple[str, Size, Size, Size]
# A run of `*`: its offset and length, where its bytes start in the seal's box, the name of its variable or
# rule, and a checksum of the masked bytes before it.
Mask = tuple[Size, Size, Size, str, Size]


class Seal(Struct, frozen=True, omit_defaults=True, gc=False):
    """Some of the masks in a file or a link's target, with the bytes that they hide."""

    masks: tuple[Mask, ...]
    # The key of the workspace in which it was made.
    workspace: str = ""
    # An age file. Empty if no copy was kept.
    box: bytes = b""
    # Names the box's recipients.
    key: str = ""
    # A keyed digest of what the box holds.
    check: str = ""
    # Set if the box holds the true form of this part of the entry's path instead.
    name: str = ""


class Entry(Struct, frozen=True, omit_defaults=True, gc=False):
    """One version of a file, folder or symlink."""

    kind: Kind
    mode: Annotated[int, Meta(ge=0, le=0o7777)]
    mtime_ns: int
    type: Literal["file", "dir", "link"] = "file"
    size: Size = 0
    pieces: tuple[Piece, ...] = ()
    # Escaped like a path.
    target: str = ""
    # The variables and token shapes masked in it. "thinking:NAME" is one left in a signed block.
    masked: tuple[str, ...] = ()
    # The start of the id of the container that wrote this version.
    origin: str = ""
    # The base of its tree lacks this path: it was created in the session.
    created: bool = False
    # It has holes. Its pieces hold their zeros.
    sparse: bool = False
    # The files that share this value are hard links to one inode. Each lists all of its pieces.
    hard_link: str = ""
    seals: tuple[Seal, ...] = ()
    # It is the start of another session's transcript, which this session continues.
    inherited: bool = False


class Base(Struct, frozen=True, omit_defaults=True):
    """What a tree's stored files are a difference from."""

    kind: Literal["image", "git", "listing", "nothing"]
    # The image's id, or the commit.
    id: str = ""
    # Why the tree has no better base, if the user should know.
    note: str = ""


class Skip(Struct, frozen=True, omit_defaults=True):
    reason: str
    # It should have been stored, unlike a credential file or a cache.
    lost: bool = False


class SetupPart(Struct, frozen=True, omit_defaults=True):
    """One file or folder of the agent's set-up. With no field set, it says that the part was deleted."""

    # An age file of a compressed tar archive. None for the login, of which only the existence is recorded.
    file: Entry | None = None
    # The key of the workspace in which it was made, and a keyed digest of the archive.
    workspace: str = ""
    check: str = ""
    # The start of the id of the container that had it.
    origin: str = ""
    # Why its newest version is not stored.
    problem: str = ""


def setup_files(parts: Mapping[str, SetupPart]) -> list[Entry]:
    return [part.file for part in parts.values() if part.file]


class Changes(Struct, omit_defaults=True):
    """How a checkpoint differs from its parent. Applied in the order of the fields."""

    layout: Layout | None = None
    # Paths that leave the files, the deletions and the skips.
    removed: list[str] = field(default_factory=list)
    # Paths that came with the image or the checkout, and that a restore should delete.
    deleted: list[str] = field(default_factory=list)
    files: dict[str, Entry] = field(default_factory=dict)
    # As `files`, but the pieces and the seals follow those that the file already has.
    appended: dict[str, Entry] = field(default_factory=dict)
    skipped: dict[str, Skip] = field(default_factory=dict)
    # The base's version of each path that this checkpoint is the first to change or delete.
    originals: dict[str, Entry] = field(default_factory=dict)
    # By the stored path of its top folder, the base of each tree whose base is new or has changed.
    bases: dict[str, Base] = field(default_factory=dict)
    # Paths that had changed and are not yet in this checkpoint. It replaces the parent's list.
    lagging: list[str] = field(default_factory=list)
    # By stored path, the parts of the set-up that have changed.
    setup: dict[str, SetupPart] = field(default_factory=dict)

    def entries(self) -> tuple[Entry, ...]:
        """Every entry that can name a piece."""
        return (
            *self.files.values(),
            *self.appended.values(),
            *self.originals.values(),
            *setup_files(self.setup),
        )


class Provenance(Struct, frozen=True, omit_defaults=True):
    host: str
    workspace: str
    container: str = ""
    name: str = ""
    image: str = ""
    # The container's own user, which need not be the agent's.
    user: str = ""
    # The container's own working directory, which need not be the agent's either.
    workdir: str = ""
    # Whose session it is. Empty for the format's default agent.
    agent: str = ""


class Summary(Struct, frozen=True, omit_defaults=True):
    """What a listing shows of the session, as of one checkpoint."""

    title: str = ""
    size: Size = 0
    files: Size = 0
    # How many paths are skipped and `lost`.
    lost: Size = 0
    # By container, why its end may be missing.
    gaps: dict[str, str] = field(default_factory=dict)
    tags: dict[str, str] = field(default_factory=dict)
    # The sequence numbers at which the main transcript was last replaced rather than extended.
    replaced: tuple[Size, ...] = ()
    # Seconds to keep the session after its last write.
    retain: Annotated[float, Meta(ge=0)] | None = None
    # When the conversation last grew, by the store's clock. Zero if no checkpoint has recorded it.
    spoken: Moment = 0
    # The id of the last tool call that had ended when the files were compared with the session.
    call: str = ""
    # The stored path of the main transcript, unless that is the format's default.
    main: str = ""

    @property
    def complete(self) -> bool:
        return not self.gaps and not self.lost


class Header(Struct, frozen=True, omit_defaults=True):
    """A checkpoint's digest is the digest of this record's bytes."""

    session: str
    writer: str
    sequence: Size
    # The parent's digest; in a snapshot, that of the checkpoint it sums up.
    parent: str | None
    # The digest of the changes.
    changes: str
    time: Moment
    provenance: Provenance
    summary: Summary
    closed: bool = False
    # `time` is by the host's clock. This is the same moment by the store's, as far as the host knew it.
    store_time: Moment = 0

    @property
    def format(self) -> int:
        return AGENT_FORMAT if self.provenance.agent else FORMAT

    @property
    def complete(self) -> bool:
        """Whether the session's end was compared in full, and all of it stored."""
        return self.closed and self.summary.complete


class Envelope(Struct, frozen=True, omit_defaults=True):
    """The last line of a checkpoint, never encrypted."""

    format: int
    writer: str
    sequence: Size
    parent: str | None
    digest: str
    workspace: str
    # The lengths of the three blocks before this line: changes, places and header.
    sections: tuple[Size, Size, Size]
    closed: bool = False
    retain: float | None = None
    store_time: Moment = 0
    spoken: Moment = 0


class Checkpoint(Struct, frozen=True):
    """A checkpoint or snapshot as read, with its digests checked."""

    digest: str
    header: Header
    changes: Changes
    places: dict[str, Place]


T = TypeVar("T")


def extension(before: Entry, after: Entry) -> Entry | None:
    """`after` as `Changes.appended` holds it, or None if it does not merely add to `before`."""
    pieces, seals = len(before.pieces), len(before.seals)
    if not before.type == after.type == "file":
        return None
    if after.pieces[:pieces] != before.pieces or after.seals[:seals] != before.seals:
        return None
    return msgspec.structs.replace(after, pieces=after.pieces[pieces:], seals=after.seals[seals:])


def digest(data: bytes | memoryview) -> str:
    return blake3(data).hexdigest()


def parse(data: bytes | msgspec.Raw, record: type[T]) -> T:
    try:
        return msgspec.json.decode(data, type=record)
    except (ValueError, RecursionError) as error:
        raise DamagedError(f"a record is malformed ({error})") from None
