"""What an engine reports about its containers, in words that belong to no engine."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Protocol


class EventKind(Enum):
    # From an engine whose events lag: a container is being made, and nothing else is known of it yet.
    CREATING = auto()
    # The container of a `CREATING` came to nothing, or lacks the label that was subscribed to.
    DISMISSED = auto()
    CREATED = auto()
    STARTED = auto()
    # Someone else started another process in it.
    EXEC = auto()
    # It was sent `Event.signal`, or ran out of memory, and may be about to exit.
    STOPPING = auto()
    PAUSED = auto()
    UNPAUSED = auto()
    EXITED = auto()
    REMOVED = auto()


@dataclass(frozen=True)
class Event:
    id: str
    kind: EventKind
    # All of the container's labels, its image's too.
    labels: Mapping[str, str] = field(default_factory=dict)
    # Zero unless the engine names the signal that it sent.
    signal: int = 0
    # Empty unless the engine gives it.
    name: str = ""


class Events(Protocol):
    """Events from the moment of subscribing. They are hints: an engine may drop some."""

    def __iter__(self) -> Iterator[Event]:
        """Ends once closed. Raises `EngineError` if the stream breaks."""

    def close(self) -> None:
        """From any thread."""
