"""The names by which people know sessions and workspaces."""

import posixpath
from collections import Counter
from collections.abc import Iterable, Sequence
from urllib.parse import unquote

from agentstated.errors import UsageError
from agentstated.review.indexes.catalog_rows import Row

# By the origin of a derived name, how many parts follow it at least.
_PARTS = {"devcontainer": 3, "compose": 4, "gitlab": 3, "devpod": 2, "name": 2, "folder": 2}
_SHORT_ID = 12
_EXAMPLES = 4


def short_workspace(name: str) -> str:
    """A derived name without its host and its long paths: `devcontainer:shop`, `compose:shop/web`."""
    origin, *parts = map(unquote, name.split(":"))
    if origin not in _PARTS or len(parts) < _PARTS[origin]:
        return name
    if origin in ("devcontainer", "folder"):
        words = [posixpath.basename(parts[1].replace("\\", "/").rstrip("/")).removesuffix(".git") or "/"]
    else:
        words = parts[1:3] if origin == "compose" and parts[3] == "1" else parts[1:]
    return f"{origin}:{'/'.join(words)}"


def short_workspaces(names: Iterable[str]) -> dict[str, str]:
    """By name, the short form, or the name itself where two would look alike."""
    shorts = {name: short_workspace(name) for name in names}
    uses = Counter(shorts.values())
    return {name: short if uses[short] == 1 else name for name, short in shorts.items()}


def may_be_short(name: str) -> bool:
    origin, *parts = name.split(":")
    return origin in _PARTS and 0 < len(parts) < _PARTS[origin]


def full_workspace(name: str, rows: Sequence[Row]) -> str:
    known = {row.workspace for row in rows}
    found = [name] if name in known else sorted(full for full in known if short_workspace(full) == name)
    if len(found) > 1:
        raise UsageError(
            f"{name} stands for several workspaces ({', '.join(found[:_EXAMPLES])}): give one in full"
        )
    return found[0] if found else name


def named(reference: str, rows: Sequence[Row]) -> Row | None:
    """The session with this title, or else the newest that a container of this name or id wrote."""
    titled = [row for row in rows if row.title == reference]
    if len(titled) > 1:
        examples = ", ".join(row.id for row in titled[:_EXAMPLES])
        raise UsageError(f"{reference!r} is the title of several sessions ({examples}): give an id")
    by_id = len(reference) >= _SHORT_ID
    hosted = (r for r in rows if r.container == reference or (by_id and r.container_id.startswith(reference)))
    return titled[0] if titled else next(hosted, None)
