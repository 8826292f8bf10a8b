"""The git repositories that a restore touches, each handled by its own rules."""

import os
import re
from posixpath import basename, dirname, join, normpath

from agentstated.archive.layout import Layout
from agentstated.archive.session import Session
from agentstated.archive.state import State
from agentstated.fs.base import Filesystem
from agentstated.git.checkout import Checkout, is_lock
from agentstated.git.config import harmless_config, runs_code
from agentstated.paths import within
from agentstated.restore.git.existing import Repository
from agentstated.restore.git.saved import Contents, SavedRepository
from agentstated.restore.options import RestoreOptions, RestoreReport
from agentstated.restore.plan import Standing
from agentstated.restore.relocation import moved_path
from agentstated.restore.target import TargetItem, TargetScan
from agentstated.restore.writes import is_claudes, on_host
from agentstated.runtimes.container import Container
from agentstated.settings import MIB

_MARKERS = ("objects", "refs")
_WORK_TREE = re.compile(r'(?m)^\s*worktree = "?(.+?)"?$')


class Repositories:
    def __init__(
        self,
        session: Session,
        state: State,
        layout: Layout,
        container: Container,
        fs: Filesystem,
        survey: TargetScan,
        options: RestoreOptions,
        report: RestoreReport,
    ) -> None:
        self._session, self._state, self._layout, self._container = session, state, layout, container
        self._fs, self._survey, self._options, self._report = fs, survey, options, report
        self._contents = Contents(session, state)
        # Innermost first.
        self._existing: list[Repository] = []
        self._restored: list[SavedRepository] = []

    def adjust(self, items: dict[str, TargetItem]) -> None:
        """Change what is to be restored wherever git's files need more than copying."""
        work = self._layout.anchors.get("work")
        # Where the target holds nothing yet, its checkout has no say.
        matters = any(
            (item.found or "/.git/" in path) and not is_claudes(item) for path, item in items.items()
        )
        own = Checkout.find(self._fs, self._survey.real(work)) if work and matters else None
        folders = _git_folders(items) | ({own.common} if own else set())
        self._repoint(items)
        for folder in sorted(folders, key=len):
            modules = tuple(f"{inner}/" for inner in folders if inner.startswith(f"{folder}/modules/"))
            inside = [p for p in items if p.startswith(f"{folder}/") and not p.startswith(modules)]
            for path in filter(is_lock, inside):
                del items[path]
            saved = SavedRepository(folder, {p: items[p] for p in inside if p in items}, self._contents)
            checkout = own if own and own.common == folder else self._checkout(folder)
            if saved.items:
                self._restored.append(saved)
            if checkout:
                base = self._layout.git_base if checkout is own else ""
                repository = Repository(
                    checkout, saved, self._state, self._layout, base, self._fs, self._survey, self._options
                )
                # A submodule is part of the checkout around it.
                repository.moved_on |= any(
                    outer.moved_on and within(folder, outer.checkout.common) for outer in self._existing
                )
                repository.adjust(items, self._report)
                self._existing.append(repository)
        self._existing.sort(key=lambda repository: -len(repository.checkout.top))
        if any(mount.type == "bind" for mount in self._container.mounts):
            self._protect_host(items, folders)

    def ruling(self, item: TargetItem) -> Standing | None:
        """The standing of one of git's own files, where git's meaning settles it."""
        return repository.ruling(item) if (repository := self._holder(item)) else None

    def is_incidental(self, item: TargetItem) -> bool:
        """Whether the target's version of it can stay without being worth a conflict."""
        return bool((repository := self._holder(item)) and repository.is_incidental(item))

    def guards(self, item: TargetItem) -> bool:
        """Whether it belongs to a checkout that has moved on."""
        return bool((repository := self._holder(item)) and repository.moved_on)

    def is_clean(self, item: TargetItem) -> bool:
        return bool((repository := self._holder(item)) and repository.is_clean(item))

    def check(self) -> None:
        """After the writes: report each repository that lacks what its refs name."""
        for saved in self._restored:
            if not saved.items.keys() <= self._report.left.keys() and (fault := saved.fault(self._fs)):
                self._report.broken[saved.folder] = fault

    def _holder(self, item: TargetItem) -> Repository | None:
        if is_claudes(item):
            return None
        owners = (r for r in self._existing if within(item.path, r.checkout.common))
        holders = (r for r in self._existing if within(item.path, r.checkout.top))
        return next(owners, None) or next(holders, None)

    def _checkout(self, folder: str) -> Checkout | None:
        if not self._survey.look(f"{folder}/HEAD")[1]:
            return None
        if basename(folder) == ".git":
            return Checkout(self._fs, dirname(folder), folder)
        # A submodule's git folder and its work tree name each other.
        named = _WORK_TREE.search(os.fsdecode(self._fs.read(f"{folder}/config", MIB) or b""))
        found = Checkout.find(self._fs, normpath(join(folder, named[1]))) if named else None
        return found if found and found.git_dir == folder else Checkout(self._fs, folder, folder)

    def _repoint(self, items: dict[str, TargetItem]) -> None:
        """A linked worktree and its repository name each other by absolute path."""
        old, new = self._state.layout, self._layout
        if old.anchors == new.anchors:
            return
        pointers = [
            i
            for p, i in items.items()
            if p.endswith("/.git") or (p.endswith("/gitdir") and "/worktrees/" in p)
        ]
        for path, text in self._contents.texts(pointers).items():
            prefix = "gitdir: " if text.startswith("gitdir: ") else ""
            before = text.removeprefix(prefix).rstrip("\n")
            if (after := moved_path(before, old, new)) != before:
                items[path] = items[path].holding(f"{prefix}{after}\n".encode(errors="surrogateescape"))

    def _protect_host(self, items: dict[str, TargetItem], folders: set[str]) -> None:
        for path, item in list(items.items()):
            if not (runs_code(path, folders) and on_host(self._container, path)):
                continue
            del items[path]
            data = self._contents.read([item]).get(path)
            if (
                basename(path) == "config"
                and dirname(path) in folders
                and not item.found
                and data is not None
            ):
                items[path] = item.holding(harmless_config(data))
                self._report.notes.append(
                    f"{path} lies in a bind mount, so it has only settings that run nothing"
                )
            elif not (item.entry and item.entry.type == "dir") and (
                data is None or data != self._fs.read(path, len(data) + 1)
            ):
                self._report.left[path] = "the host's git would run it, and it lies in a bind mount"


def _git_folders(items: dict[str, TargetItem]) -> set[str]:
    """Folders named `.git`, and those that git would take for one, such as a submodule's."""
    found = set()
    marked: dict[str, set[str]] = {marker: set() for marker in _MARKERS}
    for folder in {path.rpartition("/")[0] for path in items} | {p for p in items if p.endswith(_MARKERS)}:
        holder, named, _ = f"{folder}/".rpartition("/.git/")
        if named:
            found.add(f"{holder}/.git")
        for marker, holders in marked.items():
            parts = f"{folder}/".split(f"/{marker}/")
            holders.update(f"/{marker}/".join(parts[:end]) for end in range(1, len(parts)))
    alike = set.intersection(*marked.values())
    return found | {f for f in alike if any(f"{f}/{name}" in items for name in ("HEAD", "config", "hooks"))}
