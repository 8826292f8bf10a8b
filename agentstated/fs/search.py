"""A bounded hunt for new folders of given names, for state that no setting points to."""

from collections import deque
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

from agentstated.fs.symlinks import join

MAX_DEPTH = 7
BIND_DEPTH = 2
MAX_FOLDERS = 3000
MAX_ENTRIES = 50_000
MAX_ENTRIES_EACH = 5000
# An image's folder keeps its ctime when something is made further down, as in /home/agent/new.
OLD_DEPTH = 2
SKIPPED_NAMES = frozenset({"node_modules", ".git"})
SKIPPED_PATHS = frozenset({"/proc", "/sys", "/dev"})
# File times come from a coarser clock than the engine's.
CLOCK_SLACK_NS = 20_000_000

# Given a folder and how many entries to look at: its folders' ctimes by name, and how many it looked at.
Subfolders = Callable[[str, int], tuple[dict[str, int], int]]


class SearchScope(NamedTuple):
    # Folders made since this time are new.
    since_ns: int = 0
    # By mount point, whether it is a folder of the host.
    mounts: Mapping[str, bool] = {}


def worth_searching(path: str) -> bool:
    parts = path.split("/")[1:]
    return len(parts) <= MAX_DEPTH and f"/{parts[0]}" not in SKIPPED_PATHS and SKIPPED_NAMES.isdisjoint(parts)


def search_folders(names: Collection[str], subfolders: Subfolders, scope: SearchScope) -> list[str]:
    """Breadth first, so that the bounds cut off the deepest places."""
    since, mounts = scope.since_ns - CLOCK_SLACK_NS, scope.mounts
    queue: deque[tuple[str, int, str | None]] = deque([("/", 0, None), *((path, 0, path) for path in mounts)])
    found, entries = [], 0
    for _ in range(MAX_FOLDERS):
        if not queue or entries > MAX_ENTRIES:
            break
        folder, depth, mount = queue.popleft()
        children, seen = subfolders(folder, MAX_ENTRIES_EACH)
        entries += seen
        for child, ctime_ns in children.items():
            path, new = join(folder, child), ctime_ns >= since
            if child in names and new:
                found.append(path)
            if path in mounts or path in SKIPPED_PATHS or child in SKIPPED_NAMES:
                continue
            if mount and mounts[mount]:
                descend = depth + 1 < BIND_DEPTH
            else:
                descend = depth + 1 < MAX_DEPTH and (new or mount is not None or depth < OLD_DEPTH)
            if descend:
                queue.append((path, depth + 1, mount))
    return sorted(found)
