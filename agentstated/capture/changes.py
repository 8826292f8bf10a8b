"""What it means that a path is no longer there."""

import posixpath
import time
from collections.abc import Callable, Iterator
from typing import Literal

from agentstated.agents.claude import locations
from agentstated.archive.records import Entry
from agentstated.capture.checkpointer import Checkpointer
from agentstated.capture.scanner import Findings, under
from agentstated.capture.scope import PASSED_BY, Scope
from agentstated.errors import DamagedError
from agentstated.fs.base import Filesystem
from agentstated.paths import within
from agentstated.settings import DAY

# "deleted" leaves the latest state. "lost" stays in it. "excluded" is there, but no longer wanted.
Departure = Literal["deleted", "lost", "excluded"]


def departures(
    fs: Filesystem,
    scope: Scope,
    recorder: Checkpointer,
    findings: Findings,
    known: set[str],
    *,
    restarted: bool,
) -> Iterator[tuple[str, Departure]]:
    """The stored paths among `known` that a survey should have come across, and did not."""
    layout, tops = scope.layout, set(findings.tops)
    exists: dict[str, bool] = {}

    def is_there(path: str) -> bool:
        if path not in exists:
            folder = posixpath.dirname(path)
            exists[path] = fs.stat(path) is not None and (path in scope.roots or fs.resolve(folder) == folder)
        return exists[path]

    excluded = {
        f"/{path}"
        for path, skip in findings.skipped.items()
        if not skip.lost and skip.reason not in PASSED_BY
    }
    unread = {f"/{path}" for path, skip in findings.skipped.items() if skip.lost}
    for stored in known:
        if stored in findings.found or stored in findings.skipped or under(f"/{stored}", unread):
            continue
        try:
            path = layout.absolute(stored)
            if not under(path, tops):
                continue
            entry = recorder.state.files.get(stored)
            if is_there(path):
                if entry is None or under(f"/{stored}", excluded):
                    yield stored, "excluded"
            elif entry is None or _on_purpose(scope, path, entry, is_there, restarted):
                yield stored, "deleted"
            else:
                yield stored, "lost"
        except (OSError, DamagedError):
            continue


def _on_purpose(
    scope: Scope, path: str, entry: Entry, is_there: Callable[[str], bool], restarted: bool
) -> bool:
    """Whether the agent deleted a file, rather than the CLI's clean-up or a restart."""
    mount = scope.container.mount_of(path)
    if restarted and (entry.kind == "scratchpad" or (mount and mount.type == "tmpfs")):
        return False
    if entry.kind == "artifact" or locations.is_staging(path):
        return True
    if entry.kind == "memory":
        return is_there(scope.layout.absolute("project"))
    # The clean-up takes a session's folders whole, or the files in them that are old.
    root = max((root for root in scope.roots if within(path, root)), key=len, default=path)
    if entry.kind == "scratchpad":
        return is_there(root)
    recent = time.time() - entry.mtime_ns / 1e9 < DAY
    return f"/{locations.TASKS}/" in root and recent and is_there(root)
