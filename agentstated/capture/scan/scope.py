"""What belongs to a session in one container: where to look, and what to take there. No I/O."""

import math
import posixpath
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple, Protocol

from agentstated.agents.sessions import SessionPaths
from agentstated.archive.records import Kind
from agentstated.capture.attribution import Role
from agentstated.capture.scan import exclusions
from agentstated.capture.scan.globs import Globs
from agentstated.paths import parents, under, within
from agentstated.redact.credential_files import (
    CREDENTIAL_FILE,
    CREDENTIAL_FOLDER,
    credential,
    is_credential_file,
    is_credential_folder,
)

SYSTEM = "outside the agent's work"
EXCLUDED = "matches capture.exclude"
IGNORED = "git-ignored, in a bind mount"

_SHARED_FOLDERS = ("/", "/tmp", "/var/tmp", "/home")
_KERNEL_FOLDERS = frozenset({"/proc", "/sys"})


class Rule(NamedTuple):
    kind: Kind
    # "changed" is what differs from the base. "wanted" is what `Scope.wants`, in a folder that is left out.
    take: Literal["all", "changed", "wanted"] = "all"
    # Inside a git folder, where no name means a cache or a credential.
    git: bool = False
    # Why git-ignored paths are left out here, if they are.
    ignored: str = ""


class Root(NamedTuple):
    rule: Rule
    # The path under which it is stored.
    known_as: str
    swept_after: float = math.inf


class LeftOut(NamedTuple):
    reason: str
    # For a folder that is entered all the same, for the few files that are wanted there.
    rule: Rule | None = None


class Tracking(Protocol):
    """What git says of a path."""

    def tracks(self, path: str) -> bool: ...

    def ignored(self, path: str, is_dir: bool) -> bool: ...


class Surroundings(NamedTuple):
    """What a scope depends on, beside the session's own paths."""

    role: Role
    # Entered only by way of a root inside them: agents' config and temp directories.
    private: frozenset[str]
    # Our own state and store, where the container sees them. Capturing them would never end.
    ours: frozenset[str]
    homes: frozenset[str]
    include: tuple[str, ...]
    exclude: tuple[str, ...]
    # Store the trees whole, whatever their base holds.
    whole: bool
    # People work in a bind-mounted checkout too, and what they keep out of git is their own.
    spares_ignored: bool


@dataclass(frozen=True)
class Scope:
    paths: SessionPaths
    roots: Mapping[str, Root]
    trees: frozenset[str]
    barriers: frozenset[str]
    homes: frozenset[str]
    include: Globs
    exclude: Globs
    spares_ignored: bool
    is_memory: Callable[[str, str, bool], bool]

    @cached_property
    def below(self) -> dict[str, list[str]]:
        """For each root and each of their ancestors, the roots at or under it."""
        found: dict[str, list[str]] = {}
        for root in self.roots:
            for path in {root, *parents(root), "/"}:
                found.setdefault(path, []).append(root)
        return found

    @cached_property
    def _written_folders(self) -> frozenset[str]:
        return frozenset(folder for path in self.paths.written for folder in parents(path))

    def judge(
        self, folder: str, name: str, path: str, rule: Rule, is_dir: bool, git: Tracking | None, held: bool
    ) -> Rule | LeftOut | None:
        """The rule for an entry of a folder that `rule` governs. None passes it by, unlisted.

        `held` says that the session has the path, or something under it. Such a path is followed for ever
        after, or an old version of it would come back.
        """
        if rule.git:
            return rule
        if path in self.paths.withheld:
            return LeftOut(CREDENTIAL_FILE)
        if rule.kind != "transcript" and self.exclude.match(path, is_dir):
            return LeftOut(EXCLUDED)
        if rule.take == "wanted":
            if not self.wants(path, is_dir, git, held):
                return None
            reason = None if is_dir else credential(path)
            return LeftOut(reason) if reason and not (git and git.tracks(path)) else rule
        if not is_dir and is_credential_file(path) and not (git and git.tracks(path)):
            return LeftOut(CREDENTIAL_FILE)
        if rule.kind == "transcript":
            return rule
        if is_dir and is_credential_folder(path):
            return LeftOut(
                CREDENTIAL_FOLDER, rule._replace(take="wanted") if git and git.tracks(path) else None
            )
        if is_dir and name in exclusions.DEPENDENCY_FOLDERS:
            return self.leave_out(path, exclusions.DEPENDENCIES, rule, git, held)
        if rule.kind != "artifact":
            return rule
        if self.is_memory(folder, name, is_dir):
            return Rule("memory")
        if name == ".git":
            return rule._replace(git=is_dir)
        if (folder == "/" and name in exclusions.SYSTEM_FOLDERS) or (
            name[0] == "." and folder in self.homes and not name.startswith(".git")
        ):
            return LeftOut(SYSTEM)
        if rule.ignored and git and git.ignored(path, is_dir) and not self.include.match(path, is_dir):
            if is_dir and (self.include.patterns or self.wants(path, is_dir, None, held)):
                return LeftOut(rule.ignored, rule._replace(take="wanted"))
            return rule if self.wants(path, is_dir, None, held) else LeftOut(rule.ignored)
        return rule

    def leave_out(
        self, folder: str, reason: str, rule: Rule, git: Tracking | None, held: bool
    ) -> Rule | LeftOut:
        """For a folder that looks rebuildable. If git tracks files there, git decides instead."""
        if git and git.tracks(folder):
            return rule._replace(ignored=rule.ignored or reason)
        wanted = self.wants(folder, True, None, held)
        return LeftOut(reason, rule._replace(take="wanted") if wanted else None)

    def wants(self, path: str, is_dir: bool, git: Tracking | None, held: bool) -> bool:
        """Whether to take a path that lies in a folder that is left out."""
        if held or path in (self._written_folders if is_dir else self.paths.written):
            return True
        if git and git.tracks(path):
            return True
        if is_dir:
            # A glob enters a dependency tree only if it spells out that tree's path.
            spelt = any(within(start, path) for start in self.include.starts)
            name = posixpath.basename(path)
            return spelt or (name not in exclusions.DEPENDENCY_FOLDERS and self._may_include(path))
        return self.include.match(path)

    def _may_include(self, folder: str) -> bool:
        return any(within(folder, start) for start in self.include.starts)


def is_shared(folder: str, homes: Iterable[str]) -> bool:
    """Whether a folder merely holds other things, so that working under it does not make it the agent's."""
    return folder in _SHARED_FOLDERS or folder in homes


def build(
    paths: SessionPaths,
    around: Surroundings,
    trees: Iterable[str],
    git_folders: Iterable[str],
    held: Iterable[str],
    is_memory: Callable[[str, str, bool], bool],
) -> Scope:
    """`trees` are the tops of the folders that the agent works in. `held` are the session's working files."""
    work = paths.layout.anchors.get("work") or "/"
    include, exclude = Globs(around.include, work), Globs(around.exclude, work)
    barriers = around.private | around.ours | _KERNEL_FOLDERS
    homes = around.homes | {paths.layout.anchors.get("home") or "/root"}
    changed = Rule("artifact", "all" if around.whole else "changed")
    tops = frozenset(tree for tree in trees if around.role.follows_trees and not under(tree, barriers))
    # The walk of `/` or a home passes most things by, so what is wanted there is a root of its own.
    walked = {tree for tree in tops if tree != "/" and tree not in homes}
    state = {**paths.own, **paths.memory}

    def is_loose(path: str) -> bool:
        inner = next((f for f in (path, *parents(path)) if f in walked or f in barriers or f in state), None)
        return inner is None or (inner in around.private and not under(path, around.ours))

    rules: dict[str, Rule] = {}
    if around.role.follows_trees:
        starts = (start for start in include.starts if is_loose(start) and start not in tops)
        rules |= {start: changed._replace(take="wanted") for start in starts if not under(start, barriers)}
        rules |= {folder: changed._replace(git=True) for folder in git_folders if not under(folder, tops)}
    if around.role.follows_written:
        loose = (*paths.written, *(held if around.role.follows_trees else ()))
        rules |= {path: changed._replace(take="wanted") for path in loose if is_loose(path)}
    rules |= dict.fromkeys(tops, changed)
    roots = {path: Root(rule, path) for path, rule in rules.items() if not exclude.match(path)}
    for path, root in (state if around.role.follows_memory else paths.own).items():
        roots[path] = Root(Rule(root.kind), root.known_as, root.swept_after)
    return Scope(paths, roots, tops, barriers, homes, include, exclude, around.spares_ignored, is_memory)
