"""Which sessions of a container began without the state that it had asked for.

A command that runs before its restore finds nothing, and may set itself up afresh. What it then writes is
stored, but in a lane that `latest` passes by. The restore writes this record, and capture reads it.
"""

import time
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from agentstated.state.directory import make_private


class LateStart(Struct, frozen=True):
    # A session that capture first meets before this time began blank. None is any time.
    until: float | None
    # The sessions that are known to go on from their stored state.
    intact: frozenset[str] = frozenset()
    # The sessions that are known to have begun blank.
    blank: frozenset[str] = frozenset()
    # What the container already had in the folder of transcripts. Each name holds its session's id.
    present: frozenset[str] = frozenset()
    # A devcontainer's restore fills no mount that holds state, so a session in a mount has missed nothing.
    spares_mounts: bool = False

    def covers(self, session: str, now: float, *, mounted: bool = False) -> bool:
        if session in self.blank:
            return True
        if mounted and self.spares_mounts:
            return False
        early = self.until is None or now < self.until or any(session in name for name in self.present)
        return early and session not in self.intact


UNRESTORED = "it ran without its restore, so what it began is stored, but does not become the latest"


# The records that a full disk did not take. They hold for as long as this process does.
_unwritten: dict[Path, LateStart] = {}


def note(ledgers: Path, container: str, late: LateStart | None) -> None:
    """Record how the container's present start went. None is in time. What began blank earlier stays so."""
    if earlier := _load(ledgers, container):
        late = late or LateStart(until=0)
        late = replace(late, blank=late.blank | earlier.blank)
    if late:
        path = _path(ledgers, container)
        _unwritten[path] = late
        make_private(path.parent)
        draft = path.with_name(f".{path.name}")
        draft.write_bytes(msgspec.json.encode(late))
        draft.rename(path)
        _unwritten.pop(path, None)


def is_noted(ledgers: Path, container: str) -> bool:
    return _load(ledgers, container) is not None


def began_blank(ledgers: Path, container: str, session: str, *, mounted: bool = False) -> bool:
    """Once true of a session, it stays true for as long as the container exists.

    `mounted` says that its transcript lies in a volume or a bind mount.
    """
    late = _load(ledgers, container)
    if late is None or not late.covers(session, time.time(), mounted=mounted):
        return False
    if session not in late.blank:
        try:
            note(ledgers, container, replace(late, blank=late.blank | {session}))
        except OSError:
            # A full disk must not stop capture. The answer stays in memory.
            return True
    return True


def _load(ledgers: Path, container: str) -> LateStart | None:
    if kept := _unwritten.get(_path(ledgers, container)):
        return kept
    try:
        return msgspec.json.decode(_path(ledgers, container).read_bytes(), type=LateStart)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except msgspec.DecodeError:
        # It is damaged, but still says that the start was late.
        return LateStart(until=None)


def _path(ledgers: Path, container: str) -> Path:
    return ledgers / container / "late"
