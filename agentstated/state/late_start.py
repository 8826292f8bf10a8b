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

    def covers(self, session: str, now: float) -> bool:
        if session in self.blank:
            return True
        early = self.until is None or now < self.until or any(session in name for name in self.present)
        return early and session not in self.intact


def note(ledgers: Path, container: str, late: LateStart | None) -> None:
    """Record how the container's present start went. None is in time. What began blank earlier stays so."""
    if earlier := _load(ledgers, container):
        late = late or LateStart(until=0)
        late = replace(late, blank=late.blank | earlier.blank)
    if late:
        path = _path(ledgers, container)
        make_private(path.parent)
        draft = path.with_name(f".{path.name}")
        draft.write_bytes(msgspec.json.encode(late))
        draft.rename(path)


def is_noted(ledgers: Path, container: str) -> bool:
    return _path(ledgers, container).exists()


def began_blank(ledgers: Path, container: str, session: str) -> bool:
    """Once true of a session, it stays true for as long as the container exists."""
    late = _load(ledgers, container)
    if late is None or not late.covers(session, time.time()):
        return False
    if session not in late.blank:
        try:
            note(ledgers, container, replace(late, blank=late.blank | {session}))
        except OSError:
            # A full disk must not stop capture. The writer's lane keeps the answer until the daemon restarts.
            return True
    return True


def _load(ledgers: Path, container: str) -> LateStart | None:
    try:
        return msgspec.json.decode(_path(ledgers, container).read_bytes(), type=LateStart)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except msgspec.DecodeError:
        # It is damaged, but still says that the start was late.
        return LateStart(until=None)


def _path(ledgers: Path, container: str) -> Path:
    return ledgers / container / "late"
