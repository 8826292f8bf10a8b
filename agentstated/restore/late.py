"""What a restore that came after the container's command, or never, means for the sessions in it."""

from collections.abc import Collection, Sequence
from pathlib import Path

from agentstated.restore.on_start import Request
from agentstated.restore.options import RestoreReport
from agentstated.restore.receipts import Receipt
from agentstated.runtimes.container import Container
from agentstated.runtimes.freezer import Lateness
from agentstated.state.late_start import LateStart, is_noted

# A command that had already looked for its state, and found none, begins a session within this many seconds.
_BEGINS_WITHIN = 30.0


def judge(
    container: Container,
    lateness: Lateness,
    report: RestoreReport,
    *,
    known: Collection[str],
    present: Sequence[str],
    now: float,
) -> tuple[LateStart, list[str]]:
    """The record for capture, and what the user should hear.

    `known` are the sessions that this host had captured from the container, or restored into it, before.
    `present` are the names of the files in the folder of transcripts.
    """
    clashes = _written_first(container, report)
    intact = {*known, report.session} - ({report.session} if clashes else set())
    # Where every freeze is late, commands wait for the marker, and only what is found counts against them.
    record = LateStart(
        until=0 if lateness.usual else now + _BEGINS_WITHIN,
        intact=frozenset(intact),
        blank=frozenset({report.session} - intact),
        present=frozenset(name for name in present if not any(session in name for session in intact)),
    )
    notes = []
    if clashes or record.present or not lateness.usual:
        notes.append(
            f"the restore came late: {lateness.reason}. "
            "A session that the command began without it is stored, but does not become the latest"
        )
    if clashes:
        notes.append(
            f"the container already had its own {clashes[0]}, so what it adds to session {report.session} "
            "is stored as a branch that is not the default"
        )
    return record, notes


def unrestored(
    ledgers: Path, container: Container, request: Request, known: Collection[str]
) -> LateStart | None:
    """The record for a command that never got its state. None if it has that from an earlier start."""
    if not (request.asked or request.every_session):
        return None
    had_a_start = bool(known) or is_noted(ledgers, container.id)
    if had_a_start and not Receipt(ledgers, container).was_wiped():
        return None
    return LateStart(until=None, spares_mounts=not request.asked)


def _written_first(container: Container, report: RestoreReport) -> list[str]:
    """Where the container's own version stayed. A lasting mount may differ however early the restore."""
    conflicts = (
        path for path in report.conflicts if not ((mount := container.mount_of(path)) and mount.shared)
    )
    left = (
        path for path in report.left if (mount := container.mount_of(path)) is None or mount.type == "tmpfs"
    )
    return [*conflicts, *left]
