"""The capability to hold a container's command still while its state is restored."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from agentstated.runtimes.container import Container


class Lateness(NamedTuple):
    """Why a container's command ran before it was frozen."""

    reason: str
    # This kind of access is always late, so the command has to wait for the marker file.
    usual: bool = False


class Freezer(Protocol):
    """Whatever it freezes is thawed at the deadline, or at once if the caller dies. Any thread may use it."""

    def expect(self, container: str) -> None:
        """Freeze the container before its command's first instruction, when it next starts.

        It returns at once, and holds until `thaw`. `freeze` tells whether it worked.
        """

    def freeze(self, container: Container) -> Lateness | None:
        """Have a started container frozen. None if it ran nothing first. Raises if it cannot be frozen."""

    def tell(self, container: Container, lines: Sequence[str]) -> None:
        """Write to its standard error, if that can be done. It need not be frozen."""

    def thaw(self, container: str) -> float | None:
        """Let it go on, or no longer expect it.

        If it was frozen in time, returns the margin: how many seconds later would still have done.
        """

    def thaw_abandoned(self) -> list[str]:
        """Thaw what a dead daemon left frozen. Returns what went wrong."""

    def close(self) -> None: ...
