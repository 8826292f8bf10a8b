"""Keys in the store. One listing of a session's marks tells who wrote it and who continued whom."""

import os
import re
from collections.abc import Collection
from typing import NamedTuple

from agentstated import regex
from agentstated.archive.records import digest
from agentstated.errors import UsageError

SESSIONS = "sessions/"
MARKS = "marks/"
LOG = "log/"
PACKS = "packs/"
ROLLUPS = MARKS + "rollup."
TOMBSTONES = MARKS + "tombstone."
# A temporary tombstone, which hides the writers that `redact` has yet to finish.
DRAFTS = TOMBSTONES + "draft-"
REDACTIONS = MARKS + "redaction."
PINS = MARKS + "pin."
UNPINS = MARKS + "unpin."
THINNED = MARKS + "thinned."
SETTLED = MARKS + "settled."
# The end of the name of a pack that `prune` made.
KEPT = ".kept"

# The lane of what `restore --force` replaced. It is kept, but is never the session's latest state.
REPLACED = "replaced"
# The lane of a container that began blank, because its restore came too late. It ranks after all others.
LATE = "late"

MAX_ID = 80
_LAST = 9_999_999_999
_MARK = regex.lazy(
    r"marks/(?P<writer>[0-9a-f]{16})\.(?P<sequence>[0-9]{10})(?=\.)(?:(?P<snapshot>\.snapshot)|"
    r"(?:\.start-(?P<workspace>[0-9a-f]{16})(?:\.(?P<link>from|after)-(?P<parent>[0-9a-f]{16}))?"
    r"(?:\.lane-(?P<lane>[0-9a-z]{1,12}))?)?(?P<close>\.close)?)"
)
_LOGGED = regex.lazy(r"log/([0-9a-f]{16})\.([0-9]{10})")
_PACK = regex.lazy(r"packs/[0-9a-f]{16}\.[0-9a-f]{16}(?:\.kept)?")
_OWNED = regex.lazy(r"(?:log/|packs/|marks/(?:rollup\.|thinned\.)?)([0-9a-f]{16})\.")
_ID = regex.lazy(r"(?:[A-Za-z0-9-]|_[0-9a-f]{2})+")


class Start(NamedTuple):
    """What the name of a writer's first checkpoint says."""

    workspace: str
    parent: str | None = None
    # The parent writer is known to have stopped at this one's parent checkpoint.
    succeeds: bool = False
    # Labels a branch that is not plain capture: `REPLACED`, `LATE`, or one of the SDK store's.
    lane: str = ""


class Point(NamedTuple):
    """A checkpoint or snapshot, by name."""

    writer: str
    sequence: int
    start: Start | None = None
    closed: bool = False
    snapshot: bool = False

    @property
    def id(self) -> str:
        return f"{self.writer}.{self.sequence}"

    @property
    def name(self) -> str:
        if not (self.start or self.closed or self.snapshot):
            # Counting down puts a writer's newest checkpoint first in a listing.
            return f"{LOG}{self.writer}.{_LAST - self.sequence:010}"
        name = f"{MARKS}{self.writer}.{self.sequence:010}" + (".snapshot" if self.snapshot else "")
        if start := self.start:
            name += f".start-{start.workspace}"
            if start.parent:
                name += f".{'after' if start.succeeds else 'from'}-{start.parent}"
            if start.lane:
                name += f".lane-{start.lane}"
        return f"{name}.close" if self.closed else name


def point(name: str) -> Point | None:
    """The point that an object's name, relative to its session, stands for."""
    if match := _LOGGED.fullmatch(name):
        return Point(match[1], _LAST - int(match[2]))
    if match := _MARK.fullmatch(name):
        start = None
        if match["workspace"]:
            start = Start(match["workspace"], match["parent"], match["link"] == "after", match["lane"] or "")
        return Point(
            match["writer"], int(match["sequence"]), start, bool(match["close"]), bool(match["snapshot"])
        )
    return None


def holds_data(name: str) -> bool:
    """Whether a place may refer to this name. Nothing outside the session's own objects qualifies."""
    return bool(_PACK.fullmatch(name) or point(name))


def writer_of(name: str) -> str | None:
    """The writer with which an object lives and dies. Pins and tombstones have none."""
    match = _OWNED.match(name)
    return match[1] if match else None


def pins(listed: Collection[str]) -> list[str]:
    """Among a session's names, the ids of the pins that no unpin mark cancels."""
    ids = (name.removeprefix(PINS) for name in listed if name.startswith(PINS))
    return [pin for pin in ids if UNPINS + pin not in listed]


def unique(prefix: str) -> str:
    return prefix + os.urandom(8).hex()


def host_key(host: str) -> str:
    """The start of every writer id from this host."""
    return digest(b"host " + os.fsencode(host))[:6]


def new_writer(host: str) -> str:
    return host_key(host) + os.urandom(5).hex()


def new_pack(writer: str) -> str:
    return unique(f"{PACKS}{writer}.")


def workspace_key(workspace: str) -> str:
    return digest(b"workspace " + os.fsencode(workspace))[:16]


def escape_id(session: str) -> str:
    escaped = re.sub(rb"[^A-Za-z0-9-]", lambda match: b"_%02x" % match[0][0], os.fsencode(session))
    if not 0 < len(escaped) <= MAX_ID:
        raise UsageError(f"a session id takes 1 to {MAX_ID} characters once escaped: {session[:100]!r}")
    return escaped.decode()


def unescape_id(escaped: str) -> str:
    return os.fsdecode(re.sub(rb"_([0-9a-f]{2})", lambda match: bytes([int(match[1], 16)]), escaped.encode()))


def is_id(escaped: str) -> bool:
    """Whether `escape_id` could have given this. Anything else in a store is not ours."""
    return (
        len(escaped) <= MAX_ID and bool(_ID.fullmatch(escaped)) and escape_id(unescape_id(escaped)) == escaped
    )


def session_prefix(session: str) -> str:
    return f"{SESSIONS}{escape_id(session)}/"
