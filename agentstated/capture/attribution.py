"""Which sessions the changes in a container belong to. No I/O."""

from collections.abc import Mapping
from enum import IntEnum
from typing import NamedTuple

from agentstated.agents.sessions import Conversation
from agentstated.fs.base import Stat
from agentstated.settings import MINUTE

# Where no agent records which sessions run, one counts as running for this long after it was spoken in.
ACTIVE_FOR = 2 * MINUTE


class Role(IntEnum):
    """Each role takes all that the one before it takes."""

    # Its transcripts and scratchpad.
    IDLE = 0
    # The workspace's memory too.
    KEEPS_MEMORY = 1
    # The files that it wrote too: it was spoken in, but a later session has the working tree.
    SUPERSEDED = 2
    # The working tree too: nothing runs there, and this session was the last.
    LAST = 3
    RUNNING = 4

    @property
    def follows_memory(self) -> bool:
        return self >= Role.KEEPS_MEMORY

    @property
    def follows_written(self) -> bool:
        return self >= Role.SUPERSEDED

    @property
    def follows_trees(self) -> bool:
        return self >= Role.LAST


class Presence(NamedTuple):
    """What one session has done in this container."""

    # The top of the tree that it works in.
    tree: str
    bind_mounted: bool
    # When its conversation last grew, anywhere.
    spoken: float
    spoken_here: bool
    # Its transcript was written here, if only by a restore.
    arrived: bool
    # It has been spoken in since its files were last compared in full.
    uncompared: bool
    # None if its agent does not record that.
    running: bool | None
    agent: str = ""

    def runs(self, now: float) -> bool:
        return self.spoken_here and now - self.spoken < ACTIVE_FOR if self.running is None else self.running


def roles(sessions: Mapping[str, Presence], now: float, *, everything: bool) -> dict[str, Role]:
    """People work in a bind-mounted checkout too. Unless `everything` is asked for, the last session there
    gets one comparison after it was spoken in, and no later changes.
    """
    found = {id: Role.SUPERSEDED if session.uncompared else Role.IDLE for id, session in sessions.items()}
    # A session that was only restored gives way to any that has been spoken in.
    order = sorted(sessions, key=lambda id: (sessions[id].spoken_here, sessions[id].spoken))
    arrived = [id for id in order if sessions[id].arrived]
    running = [id for id in order if sessions[id].runs(now)]
    for agent, id in {sessions[id].agent: id for id in arrived}.items():
        if all(sessions[other].agent != agent for other in running):
            found[id] = max(found[id], Role.KEEPS_MEMORY)
    taken = {sessions[id].tree for id in running}
    for tree, id in {sessions[id].tree: id for id in arrived}.items():
        last = sessions[id]
        if tree not in taken and (everything or last.uncompared or not last.bind_mounted):
            found[id] = Role.LAST
    return found | dict.fromkeys(running, Role.RUNNING)


def spoken_at(conversation: Conversation, transcript: Stat, now: float, *, imported: bool) -> float:
    """When the last message was written. A container cannot set that in the future."""
    written = min(transcript.mtime_ns / 1e9, now)
    # The file's time is that of its last line, which need not be a message, or that of a copy.
    if conversation.message_time and (imported or conversation.message_end < transcript.size):
        written = min(written, conversation.message_time)
    return max(written, 1)
