"""What else must change in a target that has gone on from the moment being restored."""

from collections.abc import Iterable
from typing import NamedTuple

from agentstated import regex
from agentstated.archive.state import State
from agentstated.paths import parents

GIT_OBJECTS = regex.lazy(r"/\.git/(?:modules/.+/)?(?:lfs/)?objects(?:/|\Z)")
_GIT_REF = regex.lazy(
    r"/\.git/(?:(?:modules|worktrees)/.+/)?(?:HEAD|packed-refs|refs/(?!remotes/).+|reftable/.+)\Z"
)
_NO_ORIGINAL = "it changed later, and its version from before the session was not stored"


class Undone(NamedTuple):
    # The moment's state, in which each path that only changed later has the base's version, or is deleted.
    state: State
    # By stored path, why a later change cannot be undone.
    unknown: dict[str, str]


def is_git_ref(path: str) -> bool:
    """Whether it is one of the files that say where a repository's own branches, tags and HEAD are."""
    return bool(_GIT_REF.search(path)) and "/logs/" not in path.rpartition("/.git")[2]


def undo(moment: State, others: Iterable[State]) -> Undone:
    """`others` are states of the same session that the target may be at."""
    state, unknown = moment.copy(), dict[str, str]()
    for other in others:
        for path in (other.files.keys() | other.deleted) - state.files.keys() - state.deleted:
            entry = other.files.get(path)
            holder = moment if path in moment.originals else other
            if skip := _skip_over(moment, path):
                unknown[path] = f"it was not stored at that moment: {skip}"
            elif original := holder.originals.get(path):
                state.files[path] = original
                state.places.update(holder.places_of([original]))
            elif entry and (entry.created or entry.kind != "artifact" or _has_no_base(moment, other, path)):
                # Every kind but a working file is stored whether or not it has changed.
                state.deleted.add(path)
            elif not (entry and entry.type == "dir"):
                unknown[path] = _NO_ORIGINAL
    # A deleted folder needs no version of its own, since it comes back with its files.
    folders = {folder for path in (*state.files, *unknown) for folder in parents(path)} if unknown else set()
    known = state.files.keys() | state.deleted | folders
    return Undone(state, {path: why for path, why in unknown.items() if path not in known})


def _skip_over(state: State, path: str) -> str | None:
    skips = (state.skipped.get(place) for place in parents(f"{path}/")) if state.skipped else ()
    return next((skip.reason for skip in skips if skip), None)


def _has_no_base(moment: State, other: State, path: str) -> bool:
    """Whether its tree was stored whole, so that the moment would hold the path if it had existed."""
    top = next((folder for folder in parents(f"{path}/") if folder in other.bases), None)
    return bool(top and top in moment.bases and moment.bases[top].kind == "nothing")
