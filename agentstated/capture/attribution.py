"""Which sessions the changes in a working directory belong to."""

import time
from collections.abc import Mapping
from typing import NamedTuple, Self

from agentstated.agents.claude.running import Presence
from agentstated.fs.base import Stat
from agentstated.runtimes.container import Container
from agentstated.settings import MINUTE

# Where no CLI registers itself, a session counts as running for this long after its transcript grew.
_ACTIVE_FOR = 2 * MINUTE


class SessionActivity(NamedTuple):
    work: str
    # When the transcript was last written, in seconds. Zero if that was before the container was made.
    written: float
    bind_mounted: bool

    @classmethod
    def of(cls, container: Container, work: str, transcript: Stat, *, imported: bool) -> Self:
        mount = container.mount_of(work) if work else None
        here = transcript.ctime_ns >= container.created_ns and not imported
        return cls(
            work, max(transcript.mtime_ns / 1e9, 1) if here else 0, bool(mount and mount.type == "bind")
        )

    @property
    def fading(self) -> bool:
        """Whether it counts as running now, and will not for long."""
        return time.time() - self.written < _ACTIVE_FOR


def followers(sessions: Mapping[str, SessionActivity], presence: Presence, *, everything: bool) -> set[str]:
    """The sessions that run, and for each directory where none does, the one last active there.

    People work in a bind-mounted checkout too, so nobody inherits it unless `everything` is asked for.
    """
    running = (
        presence.running if presence.seen_any else {s for s, activity in sessions.items() if activity.fading}
    )
    running &= sessions.keys()
    taken = {sessions[session].work for session in running}
    heirs = {
        activity.work: session
        for session, activity in sorted(sessions.items(), key=lambda item: item[1].written)
        if activity.written and activity.work not in taken and (everything or not activity.bind_mounted)
    }
    return running.union(heirs.values())
