"""What to write, delete and leave. Nothing here touches the target or the store."""

from collections.abc import Mapping, Set
from dataclasses import dataclass, field
from enum import Enum, auto
from stat import S_ISDIR

from agentstated.paths import parents
from agentstated.restore.options import RestoreOptions
from agentstated.restore.target import TargetItem
from agentstated.runtimes.container import Container


class Verdict(Enum):
    """What the target's own version of a path is worth."""

    # It is the version to be restored.
    SAME = auto()
    # It exists elsewhere too, so replacing it loses nothing.
    EXPENDABLE = auto()
    # It exists nowhere else.
    PRECIOUS = auto()
    # As precious, and it may not be copied to the store.
    UNSAVABLE = auto()
    # It differs, and serves as well as ours.
    EQUIVALENT = auto()


_CONFLICTS = {
    Verdict.PRECIOUS: "the target's version is not one that the session holds",
    Verdict.UNSAVABLE: "the target has a credential or special file here, which --force cannot save",
}


@dataclass
class Plan:
    writes: list[TargetItem] = field(default_factory=list)
    # Children come before their folders.
    removals: list[TargetItem] = field(default_factory=list)
    # What must be saved before any of the above.
    forced: list[TargetItem] = field(default_factory=list)
    unchanged: list[TargetItem] = field(default_factory=list)
    conflicts: dict[str, str] = field(default_factory=dict)
    left: dict[str, str] = field(default_factory=dict)
    failed: dict[str, str] = field(default_factory=dict)


def is_folder(item: TargetItem) -> bool:
    return bool(item.found and S_ISDIR(item.found.mode))


def obstacle(container: Container, path: str) -> str | None:
    """Why the container cannot take a file at this path."""
    mount = container.mount_of(path)
    if mount is None:
        return "the container's root is read-only: mount a volume here" if container.read_only else None
    if not mount.writable:
        return f"{mount.path} is mounted read-only"
    if mount.type == "tmpfs" and container.state not in ("running", "paused"):
        return f"{mount.path} is a tmpfs, which exists only while the container runs: start it first"
    return None


def decide(
    items: Mapping[str, TargetItem],
    verdicts: Mapping[str, Verdict],
    links: Set[str],
    kept_folders: Set[str],
    container: Container,
    options: RestoreOptions,
) -> Plan:
    """`verdicts` covers every item that found something other than a folder.

    `links` are those that the target has in place of a folder of ours. `kept_folders` hold things that
    are no items.
    """
    plan = Plan()
    # Folders that will hold something, and paths that will not be folders.
    occupied = set(kept_folders)
    barriers = {path for path, item in items.items() if item.entry and item.entry.type != "dir"}
    may_refuse = container.read_only or bool(container.mounts)
    # Children first, so that a folder's turn comes when it is known whether it will be empty.
    for path in sorted(items, reverse=True):
        item = items[path]
        outcome: dict[str, str] | None = None
        verdict = verdicts.get(path)
        if verdict in (Verdict.SAME, Verdict.EQUIVALENT) or (
            is_folder(item) and item.entry and item.entry.type == "dir"
        ):
            plan.unchanged.append(item)
        elif item.found and options.additive and verdict is not Verdict.EXPENDABLE:
            outcome, reason = plan.left, "the target has its own"
        elif item.optional and verdict in (Verdict.PRECIOUS, Verdict.UNSAVABLE):
            pass
        elif is_folder(item) and path in occupied:
            if item.entry:
                outcome, reason = plan.conflicts, "the target has a folder here, with files of its own"
        elif verdict is Verdict.UNSAVABLE or (verdict is Verdict.PRECIOUS and not options.force):
            outcome, reason = plan.conflicts, _CONFLICTS[verdict]
        elif may_refuse and (reason := obstacle(container, path) or ""):
            outcome = plan.failed
        else:
            if verdict is Verdict.PRECIOUS:
                plan.forced.append(item)
            plan.removals += item.side_files
            if not item.entry or (item.found and is_folder(item) != (item.entry.type == "dir")):
                plan.removals.append(item)
            if not item.entry:
                continue
            plan.writes.append(item)
        if outcome is not None:
            outcome[path] = reason
            if item.found and not is_folder(item):
                barriers.add(path)
        occupied.add(path.rpartition("/")[0])
    if links:
        barriers |= links - {item.path for item in (*plan.writes, *plan.removals)}
    _stop_at(barriers, occupied, plan)
    return plan


def _stop_at(barriers: set[str], folders: set[str], plan: Plan) -> None:
    """Write nothing below a file or a link, whether ours or the target's: a link could lead anywhere."""
    blocked = {
        folder: barrier
        for folder in folders
        if (barrier := next((p for p in parents(f"{folder}/") if p in barriers), None))
    }
    if not blocked:
        return
    for item in plan.writes:
        if barrier := blocked.get(item.path.rpartition("/")[0]):
            outcome = next((o for o in (plan.conflicts, plan.left) if barrier in o), plan.failed)
            outcome[item.path] = f"{barrier} is not a folder"
    plan.writes = [item for item in plan.writes if item.path.rpartition("/")[0] not in blocked]
