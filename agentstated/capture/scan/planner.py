"""Gathers what `scope.build` needs to know of a container: the trees that a session works in."""

from collections.abc import Iterator
from dataclasses import replace as replace_fields

from msgspec.structs import replace

from agentstated.agents.base import Agent
from agentstated.agents.sessions import SessionPaths
from agentstated.archive.state import State
from agentstated.capture.context import ContainerContext
from agentstated.capture.scan import scope
from agentstated.capture.scan.scope import Scope, Surroundings
from agentstated.errors import DamagedError
from agentstated.fs.resolver import Resolver
from agentstated.git.checkout import Checkout
from agentstated.paths import parents
from agentstated.saver.setup import is_in_part


def plan(
    context: ContainerContext, agent: Agent, paths: SessionPaths, around: Surroundings, state: State
) -> Scope:
    layout = paths.layout
    home, work = layout.anchors.get("home", ""), layout.anchors.get("work")
    homes = around.homes | {home}
    start = work or ("/" if layout.work else None)
    trees: set[str] = set()
    checkouts: dict[str, Checkout] = {}
    earlier = _absolute(context, paths, iter(state.bases))
    for folder in (*paths.folders, *paths.added_folders, *earlier) if around.role.follows_written else ():
        # Only a session that starts in a shared folder makes that its tree. A `cd` there does not.
        if scope.is_shared(folder, homes) and folder != start:
            continue
        checkout = context.trees.checkout_around(folder, home)
        if checkout:
            checkouts[checkout.top] = checkout
        if checkout and not scope.is_shared(checkout.top, homes):
            # A linked work tree is nothing without its repository, nor that without its own work tree.
            trees |= {checkout.top, checkout.main} - set(checkout.folders)
            trees.update(checkout.worktrees() if context.container.mount_of(checkout.top) is None else ())
        elif folder == start or not any(
            p in trees and not scope.is_shared(p, homes) for p in parents(folder)
        ):
            trees.add(folder)
    trees = {tree for tree in trees if tree == start or not scope.is_shared(tree, homes)}
    if (
        not (git_base := state.layout.git_base)
        and start
        and (checkout := context.trees.checkout_around(start, home))
    ):
        git_base = checkout.head()
    paths = replace_fields(
        paths, layout=replace(layout, git_base=git_base), written=_working_files(context, agent, paths)
    )
    git_folders = [
        folder for top, checkout in checkouts.items() if top in trees for folder in checkout.folders
    ]
    tops = {layout.stored(tree) for tree in trees if not scope.is_shared(tree, homes)}
    outside = (
        s
        for s, entry in state.files.items()
        if entry.kind == "artifact" and entry.type != "dir" and not _is_under(s, tops)
    )
    held = _absolute(context, paths, outside) if around.role.follows_trees else []
    return scope.build(paths, around, trees, git_folders, held, agent.is_memory)


def _working_files(context: ContainerContext, agent: Agent, paths: SessionPaths) -> frozenset[str]:
    """What the agent wrote, but for its own set-up, which is stored only sealed."""
    if not paths.written or context.container.is_folder or not context.settings.capture.setup:
        return paths.written
    links, anchors = Resolver(context.fs), paths.layout.anchors.keys() - {"work"}
    parts = [links.real(paths.layout.absolute(n)) for n in agent.setup if n.partition("/")[0] in anchors]
    starts = tuple(part.partition("*")[0] for part in parts)
    near = (path for path in paths.written if path.startswith(starts))
    return paths.written - {path for path in near if any(is_in_part(path, part) for part in parts)}


def _is_under(stored: str, tops: set[str]) -> bool:
    return stored.partition("/")[0] in tops or any(folder in tops for folder in parents(stored))


def _absolute(context: ContainerContext, paths: SessionPaths, stored: Iterator[str]) -> list[str]:
    found = []
    for path in stored:
        try:
            found.append(paths.layout.absolute(context.sealer.true_name(path)))
        except DamagedError:
            # Its anchor has no place in this container.
            continue
    return found
