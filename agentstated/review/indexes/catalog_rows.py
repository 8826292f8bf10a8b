"""What a listing says of one session. Reading it takes a listing or two and one small ranged GET."""

from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Literal

from msgspec import Struct, field
from msgspec.structs import replace

from agentstated.agents.names import NAMES
from agentstated.archive import names
from agentstated.archive.archive import Archive
from agentstated.archive.codec import Codec, is_encrypted
from agentstated.archive.records import digest
from agentstated.archive.session import UNREADABLE as UNREADABLE
from agentstated.archive.session import Session
from agentstated.errors import DecryptionError, NewerFormatError
from agentstated.spool.overlay import SpooledStore
from agentstated.stores.store import Store

Condition = Literal["live", "closed", "incomplete", "damaged", "newer-format", "no-key"]


class Row(Struct, frozen=True, kw_only=True):
    """A session, as of the head that a plain restore would take."""

    id: str
    title: str = ""
    workspace: str = ""
    agent: str = ""
    # The name and the id of the container that wrote the head.
    container: str = ""
    container_id: str = ""
    pinned: bool = False
    # When the conversation last grew. None when damage hides it.
    last_activity: datetime | None = None
    size: int = 0
    files: int = 0
    state: Condition = "damaged"
    live: bool = False
    complete: bool = False
    gaps: dict[str, str] = field(default_factory=dict)
    # How many files should have been stored, and were not.
    lost: int = 0
    # Some of it is still in this host's spool.
    pending: bool = False
    tags: dict[str, str] = field(default_factory=dict)
    branches: int = 0
    encrypted: bool = False
    # Why it cannot be read.
    problem: str | None = None
    # Of every workspace that wrote to it. They can be read without the private key.
    workspace_keys: tuple[str, ...] = ()
    # It changes whenever the session is written or pruned.
    version: str = ""

    @property
    def time(self) -> float:
        return self.last_activity.timestamp() if self.last_activity else 0.0

    def tagged(self, tags: Mapping[str, str]) -> bool:
        return tags.items() <= self.tags.items()


class _Watched(Codec):
    """Notes whether any block that passes was encrypted."""

    def __init__(self, codec: Codec) -> None:
        super().__init__()
        self._codec = codec
        self.encrypted = False

    def open(self, block: bytes, limit: int) -> bytes:
        self.encrypted |= is_encrypted(block)
        return self._codec.open(block, limit)


def moment(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)


def pending_ids(store: Store) -> set[str]:
    """The sessions of which the store has yet to acknowledge something from this host."""
    waiting = store.waiting(names.SESSIONS) if isinstance(store, SpooledStore) else {}
    return {names.unescape_id(key.split("/")[1]) for key in waiting}


def read_row(
    archive: Archive,
    session_id: str,
    now: float,
    *,
    pending: bool = False,
    listing: dict[str, float] | None = None,
) -> Row | None:
    """None if there is no such session. One that cannot be read gives what is known, and the reason."""
    codec = _Watched(archive.codec)
    session = Session(archive.store, codec, session_id, listing)
    row = Row(id=session_id, pending=pending)
    try:
        if not session.exists:
            return None
        row = replace(row, last_activity=moment(max(session.marks.values())))
        row = _with_branches(row, session, now)
        branch = session.branch()
        header = session.header(branch.head)
    except UNREADABLE as error:
        state = {DecryptionError: "no-key", NewerFormatError: "newer-format"}.get(type(error), "damaged")
        return replace(row, state=state, problem=str(error), encrypted=codec.encrypted)
    summary = header.summary
    return replace(
        row,
        title=summary.title,
        workspace=header.provenance.workspace,
        agent=header.provenance.agent or NAMES[0],
        container=header.provenance.name,
        container_id=header.provenance.container,
        size=summary.size,
        files=summary.files,
        state="live" if row.live else "closed" if header.complete else "incomplete",
        complete=header.complete,
        gaps=summary.gaps,
        lost=summary.lost,
        tags=summary.tags,
        encrypted=codec.encrypted,
    )


def _with_branches(row: Row, session: Session, now: float) -> Row:
    branches = session.branches
    active = [branch for branch in branches if branch.lane != names.REPLACED] or branches
    seen = [
        *sorted(name for name in session.objects.marks if name.startswith(names.MARKS)),
        *(branch.head.id for branch in branches),
    ]
    return replace(
        row,
        last_activity=moment(session.spoken(active[0].name)) if active else row.last_activity,
        live=any(branch.live(now) for branch in active),
        branches=len(branches),
        pinned=bool(names.pins(session.objects.marks)),
        workspace_keys=tuple(sorted({key for branch in branches for key in branch.workspaces})),
        version=digest(ascii(seen).encode())[:16],
    )
