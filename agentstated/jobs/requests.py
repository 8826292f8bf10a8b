"""What a command can ask of the daemon on its state directory, through `daemon.control`."""

from msgspec import Struct

from agentstated.capture.options import CaptureOptions
from agentstated.capture.result import CaptureResult


class StoreRequest(Struct, frozen=True, tag_field="ask"):
    """A daemon that uses another store does nothing."""

    store: str
    # How long the daemon may take.
    seconds: float


class Sync(StoreRequest, frozen=True, tag="sync"):
    """Spool all that a container holds now."""

    container: str
    options: CaptureOptions
    recipients: list[str]


class Settle(StoreRequest, frozen=True, tag="settle"):
    """Spool all that a workspace's containers, or all containers, have written."""

    workspace: str | None


class Flush(StoreRequest, frozen=True, tag="flush"):
    """Answer once the store has all that is spooled of these sessions."""

    sessions: list[str]
    # How long a store may fail before its error is the answer.
    patience: float


class Answer(Struct, frozen=True):
    # For `Sync`, unless the daemon is not capturing that container.
    outcome: CaptureResult | None = None
