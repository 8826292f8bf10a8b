"""How an agent tells capture which sessions a container holds, and where their files are."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from agentstated.archive.layout import Layout
from agentstated.archive.records import Kind
from agentstated.fs.base import Stat
from agentstated.runtimes.access import Activity

TITLE_LENGTH = 100
# A title is masked before it is shortened, so this much of its source is kept.
TITLE_SOURCE = 4000
# The most files that a session is followed into because a file tool wrote them, and the most folders.
MAX_NAMED = 50_000
MAX_CWDS = 256


class Import(NamedTuple):
    """Take the sessions of one config directory that fit a glob, wherever they ran."""

    folder: str
    match: str


class Conversation(NamedTuple):
    """What a session's transcripts say so far."""

    # Neither masked nor shortened.
    title: str = ""
    # The id of the last tool call that has ended.
    call: str = ""
    # The agent is between a tool call and its answer to the user.
    mid_turn: bool = False
    # Where the last message ends in the main transcript, and the time that it gives, or zero.
    message_end: int = 0
    message_time: float = 0


class SessionRef(NamedTuple):
    """A session that is this container's own."""

    # The real path of the main transcript.
    transcript: str
    stat: Stat
    # Where the agent works now. Empty if that is unknown.
    folder: str
    # The home of the agent's user, where other programs keep their credentials. Empty if unknown.
    home: str
    conversation: Conversation
    # It changes whenever `SessionFinder.paths` may have a new answer.
    revision: int


class Root(NamedTuple):
    """A file or folder of the agent's own state. All of it is stored."""

    kind: Kind
    # The path by which the agent knows it, and under which it is stored. It may lead through symlinks.
    known_as: str
    # The agent's own clean-up deletes files from this age on, in seconds. Such a file stays in the session.
    swept_after: float = math.inf


@dataclass(frozen=True)
class SessionPaths:
    """All paths are real ones, unless they say otherwise."""

    layout: Layout
    # The stored path of the main transcript.
    main: str
    # Transcripts and scratchpads.
    own: Mapping[str, Root]
    # It belongs to the workspace, and may change while the session does not run.
    memory: Mapping[str, Root]
    # Where the agent has worked, and the folders that it was given besides.
    folders: tuple[str, ...] = ()
    added_folders: tuple[str, ...] = ()
    # What it wrote with a file tool.
    written: frozenset[str] = frozenset()
    # Those of `own` that are another session's transcripts, each with the number of its bytes that count.
    inherited: Mapping[str, int] = field(default_factory=dict)
    # Files that may hold credentials, though their names do not say so.
    withheld: frozenset[str] = frozenset()
    # Files in these folders may be copies of credential files. Only those in `cleared` are known not to be.
    quarantined: frozenset[str] = frozenset()
    cleared: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Findings:
    # The sessions whose reference is new or different. None stands for one whose transcript has gone.
    changed: Mapping[str, SessionRef | None] = field(default_factory=dict)
    # Sessions in a shared config directory that another container has resumed.
    ceded: frozenset[str] = frozenset()
    # None where the agent does not record which sessions run.
    running: frozenset[str] | None = None
    # The agent's config and temp directories. Only the roots inside them are stored.
    private: frozenset[str] = frozenset()
    homes: frozenset[str] = frozenset()
    # How many sessions have a transcript here, those that ran elsewhere included.
    present: int = 0
    # Ids that are too long to store.
    refused: frozenset[str] = frozenset()
    # By path, why agent state could not be read.
    errors: Mapping[str, str] = field(default_factory=dict)


class SessionFinder(Protocol):
    """Finds one agent's sessions in one container, and learns the agent's credentials on the way."""

    def update(self, activity: Activity, *, deep: bool, trees: Collection[str]) -> Findings:
        """`deep` also searches for state that no process points at, outside of the working `trees`."""

    def paths(self, session: str, earlier: Layout | None) -> SessionPaths:
        """`earlier` is where a restore put the session in this container, or where it was last captured."""

    def read(self, session: str, path: str, kind: Kind, stat: Stat) -> SessionRef:
        """Take in a file under one of the session's roots that has changed. It may name more paths.

        Raises `OSError` if those cannot all be known.
        """


def short_title(text: str) -> str:
    """One printable line, cut between words. Mask the text first: half a secret is not recognised."""
    line = " ".join(text.split())
    if len(line) > TITLE_LENGTH:
        line = line[: TITLE_LENGTH + 1].rpartition(" ")[0] or line[:TITLE_LENGTH]
    return line if line.isprintable() else "".join(filter(str.isprintable, line))
