"""A restore's report in words. `restore`, the restore label and `run` all print these lines."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import islice

from agentstated.restore.options import RestoreReport

LISTED = 20


def report_lines(report: RestoreReport, *, limit: int | None = LISTED, unasked: bool = False) -> list[str]:
    """All that is missing, masked, lagging or in conflict, and the branch taken if there is a fork.

    Each line makes sense alone, and is untrusted text. An exact restore of a whole session gives none.
    `limit` is the most paths to name for each cause. A restore that nobody asked for is expected to leave
    things alone, so `unasked` keeps only what went wrong.
    """
    session = f"session {report.session}"
    causes: dict[str, Mapping[str, str]] = {"failed": report.failed, "broken git repository": report.broken}
    if unasked:
        return [f"{session}: {line}" for line in _listed(causes, limit)]
    causes |= {
        "conflict": report.conflicts,
        "not undone": report.not_undone,
        "thinned out by prune": dict.fromkeys(report.thinned, ""),
        "masked with *": {path: ", ".join(names) for path, names in report.masked.items()},
        "older than the conversation": dict.fromkeys(report.lagging, ""),
        "not exact": report.inexact,
        "left as it is": report.left,
        "never stored": report.skipped,
    }
    lines = [f"{session} is INCOMPLETE: {gap}" for gap in report.gaps]
    lines += [f"{session} may not be exact: {doubt}" for doubt in report.doubts]
    if report.other_branches:
        others = ", ".join(report.other_branches)
        lines.append(f"{session} has forked: this is branch {report.branch}, and --branch gives {others}")
    lines += [*_listed(causes, limit), *report.notes]
    if report.partial:
        lines.append(f"{session} {'would be' if report.dry_run else 'was'} restored only in part")
    return lines


def todo_line(reports: Iterable[RestoreReport]) -> list[str]:
    """One line, or none if nothing is left to do."""
    tasks = dict.fromkeys(task for report in reports for task in report.todo)
    return [f"still to do: {'; '.join(tasks)}"] if tasks else []


def _listed(causes: Mapping[str, Mapping[str, str]], limit: int | None) -> Iterator[str]:
    for cause, paths in causes.items():
        for path, detail in islice(paths.items(), limit):
            yield f"{cause}: {path}: {detail}" if detail else f"{cause}: {path}"
        if limit is not None and len(paths) > limit:
            yield f"{cause}: {len(paths) - limit:,} more"
