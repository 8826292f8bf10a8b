"""The file that tells a container that its restore at start is over, and how it went."""

import json
import time
from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec import Struct

from agentstated.fs.base import Filesystem, Write
from agentstated.restore.options import RestoreReport
from agentstated.runtimes import labels
from agentstated.runtimes.container import Container
from agentstated.settings import MIB

MARKER = "/tmp/.agentstated-restored"
_MAX_SIZE = 4 * MIB


class _Outcome(Struct):
    container: str
    error: str | None


def mark(
    container: Container,
    fs: Filesystem,
    reports: Sequence[RestoreReport] = (),
    notes: Sequence[str] = (),
    *,
    late: bool = False,
    error: str | None = None,
) -> list[str]:
    """Write the marker. Returns a note if that failed."""
    if not _may_write(container):
        return []
    sessions = [_described(report) for report in reports]
    content = {"container": container.id, "sessions": sessions, "notes": notes, "late": late, "error": error}
    return write(fs, json.dumps(content) + "\n")


def write(fs: Filesystem, text: str) -> list[str]:
    folder, data = MARKER.rpartition("/")[0], text.encode()
    try:
        steps = [] if fs.stat(folder) else [Write(folder, "dir", 0, 0, 0o1777)]
        failures = fs.write([*steps, Write(MARKER, "file", 0, 0, 0o644, time.time_ns(), len(data), (data,))])
    except OSError as error:
        failures = [(MARKER, error.strerror or str(error))]
    return [f"cannot write the marker {MARKER}: {cause}" for _, cause in failures[-1:]]


def read(container: Container, fs: Filesystem) -> str | None:
    """The marker's text if it tells of this container's success. One may come with an image or a volume."""
    text = (fs.read(MARKER, _MAX_SIZE) or b"").decode(errors="replace")
    try:
        outcome = msgspec.json.decode(text, type=_Outcome)
    except (ValueError, RecursionError):
        return None
    return text if outcome == _Outcome(container.id, None) else None


def remove(container: Container, fs: Filesystem) -> None:
    if _may_write(container) and fs.read(MARKER, 1) is not None:
        fs.write([Write(MARKER, "absent", 0, 0)])


def _described(report: RestoreReport) -> dict[str, Any]:
    return {
        "id": report.session,
        "checkpoint": report.checkpoint,
        "branch": report.branch,
        "resumable": report.resumable,
        "partial": report.partial,
    }


def _may_write(container: Container) -> bool:
    """Unasked, nothing is written to the host."""
    mount = container.mount_of(MARKER)
    return labels.RESTORE in container.labels or not (mount and mount.type == "bind")
