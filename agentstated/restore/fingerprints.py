"""What a large restore has just written, so that capture need not queue and read it all again."""

from agentstated.fs.base import Filesystem
from agentstated.fs.fingerprint import fingerprint
from agentstated.fs.local import LocalFilesystem
from agentstated.restore.plan import Plan

# With fewer files, reading them costs capture little, and the container starts sooner without this.
_MANY = 25_000


def of_written(plan: Plan, fs: Filesystem) -> dict[str, object]:
    """By stored path. Each file has its stored mtime, which any later write would move."""
    marks: dict[str, object] = {}
    if len(plan.writes) < _MANY or not isinstance(fs, LocalFilesystem):
        return marks
    for item in plan.writes:
        entry = item.entry
        if not entry or entry.kind != "artifact" or entry.type != "file" or item.path in plan.failed:
            continue
        if item.data is not None or entry.masked or entry.seals or entry.hard_link:
            continue
        try:
            found = fs.stat(item.path)
        except OSError:
            # Capture then looks for itself, and reports the error.
            continue
        if found and (found.size, found.mtime_ns, found.mode & 0o7777) == (
            entry.size,
            entry.mtime_ns,
            entry.mode,
        ):
            marks[item.stored] = fingerprint(found)
    return marks
