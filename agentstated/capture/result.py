"""What a capture has put in the spool, and how it is getting on."""

from typing import NamedTuple, Self

from msgspec import Struct, field

from agentstated.archive.layout import escape
from agentstated.archive.state import State


def losses(state: State) -> dict[str, str]:
    skipped = list(state.skipped.items())
    return {escape(state.layout.absolute(path)): skip.reason for path, skip in skipped if skip.lost}


class SessionResult(Struct, frozen=True):
    id: str
    workspace: str
    title: str
    checkpoint: str
    digest: str
    files: int
    size: int
    # By its escaped path in the container, why it should have been stored and was not.
    lost: dict[str, str]
    # Why the end of a container that it ran in may be missing.
    gaps: list[str]

    @classmethod
    def of(cls, session: str, state: State) -> Self:
        assert state.header and state.point and state.digest
        summary = state.header.summary
        return cls(
            session,
            state.header.provenance.workspace,
            summary.title,
            state.point.id,
            state.digest,
            summary.files,
            summary.size,
            losses(state),
            [
                reason
                for run, reason in summary.gaps.items()
                if run.startswith(state.header.provenance.container)
            ],
        )


class CaptureResult(Struct, frozen=True):
    sessions: list[SessionResult] = field(default_factory=list)
    # Sessions in a shared config directory that ran elsewhere.
    left_alone: int = 0
    # Sessions that were not captured: their id is too long, or there are more than capture.max_sessions.
    refused: list[str] = field(default_factory=list)
    # Agent state that could not be read, and sessions whose capture failed.
    errors: list[str] = field(default_factory=list)
    # What the user should know, though nothing is missing.
    notes: list[str] = field(default_factory=list)

    @property
    def complete(self) -> bool:
        return not (self.refused or self.errors or any(s.lost or s.gaps for s in self.sessions))


class SessionProgress(NamedTuple):
    id: str
    # On the monotonic clock: since when a change has waited to be read.
    waiting_since: float | None
    lost: int


class CaptureStatus(NamedTuple):
    """As of the last pass, so that other threads need no lock."""

    sessions: tuple[SessionProgress, ...] = ()
    problems: tuple[str, ...] = ()
    left_alone: int = 0
    # Seconds since the present pass last made progress. Zero between passes.
    busy_for: float = 0
