"""What a scan means for a session. No I/O."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from enum import Enum

from agentstated.archive.records import Entry, Skip
from agentstated.archive.state import State
from agentstated.capture.scan.findings import Found, Gone, Scan
from agentstated.fs.fingerprint import fingerprint


class Departure(Enum):
    # It leaves the session, and a restore deletes it from the target.
    DELETED = "deleted"
    # It leaves the session, and no target can have it.
    REMOVED = "removed"
    # The agent's clean-up or a restart took it. It stays in the session.
    SWEPT = "swept"


@dataclass(frozen=True)
class Circumstances:
    now: float
    # The container has been restarted since the last scan, which may have cleared its temporary files.
    restarted: bool
    # The session's transcript is still there. If not, someone has wiped the config directory.
    transcript_exists: bool
    # The stored paths that were created since the last closing checkpoint.
    created: Collection[str]
    on_tmpfs: Callable[[str], bool]
    is_temporary: Callable[[str], bool]


@dataclass(frozen=True)
class Difference:
    """Keyed by stored path."""

    read: dict[str, Found]
    departed: dict[str, Departure]
    skipped: dict[str, Skip]


def difference(
    scan: Scan, state: State, seen: Mapping[str, object], circumstances: Circumstances, *, final: bool
) -> Difference:
    read = {
        stored: found
        for stored, found in scan.found.items()
        if stored not in seen
        or seen[stored] != fingerprint(found.stat)
        or (final and not found.times_are_exact)
    }
    departed = dict.fromkeys(scan.unwanted, Departure.REMOVED)
    for stored, gone in scan.gone.items():
        if stored in seen or stored not in state.deleted:
            departed[stored] = departure(gone, stored, state.files.get(stored), circumstances)
    skipped = {
        stored: skip
        for stored, skip in scan.skipped.items()
        if stored not in seen or state.skipped.get(stored) != skip
    }
    return Difference(read, departed, skipped)


def departure(gone: Gone, stored: str, entry: Entry | None, circumstances: Circumstances) -> Departure:
    if entry and _is_swept(gone, entry, circumstances):
        return Departure.SWEPT
    if gone.in_base:
        return Departure.DELETED
    # An earlier restore may have put it in a place that outlives its container.
    elsewhere = entry and entry.kind in ("artifact", "memory") and stored not in circumstances.created
    return Departure.DELETED if elsewhere else Departure.REMOVED


def _is_swept(gone: Gone, entry: Entry, circumstances: Circumstances) -> bool:
    if circumstances.restarted and (entry.kind == "scratchpad" or circumstances.on_tmpfs(gone.path)):
        return True
    if entry.kind == "artifact" or circumstances.is_temporary(gone.path):
        return False
    if entry.kind == "memory":
        return not circumstances.transcript_exists
    # A clean-up takes a session's folders whole, or the files in them that are old.
    return gone.root is None or max(circumstances.now - entry.mtime_ns / 1e9, 0) >= gone.root.swept_after


def is_older_copy(stored: Entry, found: Entry) -> bool:
    """Whether a transcript is one that the stored version has since continued.

    An agent may resume from a temporary copy and delete that afterwards, which leaves the old original.
    """
    shared = len(found.pieces) - 1
    return (
        found.size < stored.size
        and found.mtime_ns < stored.mtime_ns
        and found.pieces[:shared] == stored.pieces[:shared]
    )
