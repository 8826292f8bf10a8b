"""Walks a session's scope, or the parts of it that events point at, and reports what is there."""

import posixpath
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from stat import S_ISDIR, S_ISLNK, S_ISREG
from typing import NamedTuple

from agentstated.archive.layout import escape
from agentstated.archive.records import Kind, Skip
from agentstated.capture import exclusions
from agentstated.capture.scope import Rule, Scope
from agentstated.fs.base import Stat
from agentstated.git.checkout import is_lock
from agentstated.redact.credential_files import credential
from agentstated.runtimes.access import Access

_LONGEST_PATH = 4000
# For each file that may be stored, this many that are not may be looked at.
_LOOKS_PER_FILE = 4


class Found(NamedTuple):
    path: str
    kind: Kind
    stat: Stat


@dataclass
class Findings:
    """The maps are keyed by stored path."""

    found: dict[str, Found] = field(default_factory=dict)
    skipped: dict[str, Skip] = field(default_factory=dict)
    # Absolute paths that were looked at. Whatever the maps lack at or under these may be gone.
    tops: list[str] = field(default_factory=list)
    # Whether any of them is, or was, a folder.
    walked: bool = False
    # Whether any folder of the working directory has changed since the container was made.
    touched: bool = False
    # Absolute paths of the image or checkout that are no longer there.
    gone: list[str] = field(default_factory=list)


class Scanner:
    def __init__(self, access: Access, max_files: int) -> None:
        self._access, self._fs = access, access.filesystem
        self._max_files = max_files
        # The folders walked so far. An event elsewhere is none of this session's business.
        self.folders: dict[str, Rule] = {}
        # By folder and name, the inode of each file that came with the image or the checkout.
        self._baseline: dict[str, dict[str, int]] = {}
        # The roots whose baseline is complete. Anything else that turns up there is new, whatever its ctime.
        self._settled: set[str] = set()

    def look(self, scope: Scope, hinted: Collection[str] | None, held: Collection[str]) -> Findings:
        """Look at the hinted paths, or with None at everything. `held` are stored paths already taken."""
        self._scope, self._held, self._findings = scope, held, Findings()
        self._budget = self._max_files * _LOOKS_PER_FILE
        self._parents: dict[str, bool] = {}
        tops = dict.fromkeys(scope.roots) if hinted is None else self._tops(hinted)
        self._findings.tops = list(tops)
        self._forget_folders(tops)
        # Conversation first, so that a huge working directory cannot use up the budget.
        for path in sorted(tops, key=lambda path: scope.roots.get(path, Rule("artifact")).kind == "artifact"):
            self._visit_top(path, tops[path])
        for folder in self._unvisited & self._baseline.keys():
            self._findings.gone += (f"{folder}/{name}" for name in self._baseline.pop(folder))
            if self._left_image(folder):
                self._findings.gone.append(folder)
        self._settled.update(
            root for root in tops if root in scope.roots and scope.roots[root].take == "changed"
        )
        return self._findings

    def leave(self, dropped: Collection[str], roots: Collection[str]) -> None:
        """Forget what lies under roots that have left the scope, and under none that remains."""
        if dropped:
            self.folders = {folder: rule for folder, rule in self.folders.items() if under(folder, roots)}
            self._baseline = {folder: old for folder, old in self._baseline.items() if under(folder, roots)}
            self._settled.difference_update(dropped)

    def came_with_container(self, path: str) -> bool:
        folder, name = posixpath.split(path)
        return name in self._baseline.get(folder, ())

    def _left_image(self, folder: str) -> bool:
        """A checkout's folder does not count: in another clone it may hold ignored files."""
        container = self._scope.container
        if not container.created_ns or container.mount_of(folder) or folder in self._scope.roots:
            return False
        try:
            return self._fs.stat(folder) is None
        except OSError:
            return False

    def _tops(self, hinted: Collection[str]) -> dict[str, Rule | None]:
        """The outermost hinted paths in the scope with their folder's rule, and the roots under hints."""
        # A file such as pyvenv.cfg changes what its folder is.
        paths = {
            posixpath.dirname(p) if exclusions.folder_exclusion("", [posixpath.basename(p)]) else p
            for p in hinted
        }
        tops: dict[str, Rule | None] = {}
        for path in paths:
            tops.update(dict.fromkeys(self._scope.below.get(path, ())))
            folder = posixpath.dirname(path)
            if path not in tops and folder in self.folders and not under(folder, paths):
                tops[path] = self.folders[folder]
        return tops

    def _forget_folders(self, tops: Iterable[str]) -> None:
        walked = {top for top in tops if top in self.folders}
        self._findings.walked = bool(walked)
        self._unvisited = {folder for folder in self.folders if under(folder, walked)} if walked else set()
        for folder in self._unvisited:
            del self.folders[folder]

    def _visit_top(self, path: str, outer: Rule | None) -> None:
        scope, (folder, name) = self._scope, posixpath.split(path)
        stored = scope.layout.stored(path)
        self._new = under(path, self._settled)
        try:
            stat = self._fs.stat(path) if outer or self._watch_towards(folder) else None
        except OSError as error:
            self._unreadable(path, stored, error)
            return
        if (stat is None or S_ISDIR(stat.mode)) and self._baseline.get(folder, {}).pop(
            name, None
        ) is not None:
            self._findings.gone.append(path)
        if stat is None or (outer and path in scope.barriers):
            return
        rule: Rule | str
        if outer:
            rule = scope.rule_for(folder, name, path, outer, S_ISDIR(stat.mode))
        else:
            rule = scope.roots[path]
            if rule.kind != "transcript" and not (S_ISDIR(stat.mode) and rule.kind != "memory"):
                rule = credential(path) or rule
        if isinstance(rule, str):
            self._findings.skipped[stored] = Skip(rule)
        elif S_ISDIR(stat.mode):
            self._walk(path, rule, stat)
        else:
            self._consider(folder, name, path, stored, rule, stat)

    def _watch_towards(self, folder: str) -> bool:
        """Whether a folder exists. As much of it as does is watched, to learn when the rest comes."""
        if folder not in self._parents:
            exists = folder == "/" or (
                self._watch_towards(posixpath.dirname(folder)) and self._fs.stat(folder) is not None
            )
            if exists:
                self._access.watch(folder)
            self._parents[folder] = exists
        return self._parents[folder]

    def _walk(self, top: str, rule: Rule, stat: Stat) -> None:
        scope, findings = self._scope, self._findings
        findings.walked = True
        self._fs.expect_tree(top, exclusions.SKIPPED_FOLDERS)
        stack = [(top, rule, stat)]
        while stack:
            folder, rule, stat = stack.pop()
            stored = scope.layout.stored(folder)
            if (entries := self._scan(folder, stored)) is None:
                continue
            is_root = folder in scope.roots
            if not (is_root or rule.git) and (reason := exclusions.folder_exclusion(folder, entries)):
                outcome = scope.despite(folder, reason)
                if isinstance(outcome, str):
                    findings.skipped[stored] = Skip(reason)
                    self._spare(folder)
                    continue
                rule = outcome
            self.folders[folder] = rule
            self._unvisited.discard(folder)
            if rule.take == "changed" and not self._new:
                self._baseline.setdefault(folder, {})
            touched = rule.take == "changed" and self._is_new(stat)
            findings.touched |= touched
            if "/" in stored and (rule.take == "all" or touched):
                findings.found[stored] = Found(folder, rule.kind, stat)
            prefix = folder.rstrip("/") + "/"
            if old := self._baseline.get(folder):
                for name in [name for name in old if name not in entries or S_ISDIR(entries[name].mode)]:
                    del old[name]
                    findings.gone.append(prefix + name)
            for name, child in entries.items():
                path, is_dir = prefix + name, S_ISDIR(child.mode)
                if path in scope.roots or path in scope.barriers:
                    continue
                inner = scope.rule_for(folder, name, path, rule, is_dir)
                if isinstance(inner, str):
                    findings.skipped[f"{stored}/{escape(name)}"] = Skip(inner)
                elif is_dir:
                    stack.append((path, inner, child))
                else:
                    self._consider(folder, name, path, f"{stored}/{escape(name)}", inner, child)

    def _scan(self, folder: str, stored: str) -> dict[str, Stat] | None:
        if len(folder) > _LONGEST_PATH:
            self._findings.skipped[stored] = Skip(f"its path is over {_LONGEST_PATH} characters", lost=True)
        elif self._budget <= 0:
            self._findings.skipped[stored] = Skip(
                "the session has more files than capture.max_files", lost=True
            )
        else:
            self._access.watch(folder)
            try:
                entries = self._fs.scan(folder)
            except OSError as error:
                self._unreadable(folder, stored, error)
                return None
            self._budget -= 1 + len(entries or ())
            return entries
        self._spare(folder)
        return None

    def _consider(self, folder: str, name: str, path: str, stored: str, rule: Rule, stat: Stat) -> None:
        if rule.take == "changed":
            old = self._baseline.get(folder)
            inode = old.get(name) if old else None
            # A renamed folder's files keep their ctime.
            moved = self._new if inode is None else bool(inode and stat.inode and inode != stat.inode)
            if not (self._is_new(stat) or moved or stored in self._held or self._scope.wants_old(path, rule)):
                self._baseline.setdefault(folder, {})[name] = stat.inode
                return
            if rule.git and is_lock(path):
                return
        elif rule.take == "included" and not self._scope.include.match(path):
            return
        if S_ISREG(stat.mode) or S_ISLNK(stat.mode):
            self._findings.found[stored] = Found(path, rule.kind, stat)
        else:
            self._findings.skipped[stored] = Skip("a pipe, socket or device")

    def _is_new(self, stat: Stat) -> bool:
        return stat.ctime_ns >= self._scope.container.created_ns

    def _unreadable(self, path: str, stored: str, error: OSError) -> None:
        self._findings.skipped[stored] = unreadable(error)
        self._spare(path)

    def _spare(self, folder: str) -> None:
        """What lies in a folder that was not read is not thereby gone."""
        if folder in self._unvisited:
            self._unvisited = {other for other in self._unvisited if not under(other, {folder})}


def unreadable(error: OSError) -> Skip:
    return Skip(f"it could not be read: {error.strerror or 'unknown cause'}", lost=True)


def under(path: str, folders: Collection[str]) -> bool:
    """Whether the path, or an ancestor of it, is one of the folders."""
    while path not in folders:
        if path == "/":
            return False
        path = path[: path.rfind("/")] or "/"
    return True
