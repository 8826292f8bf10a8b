"""The git repositories that a restore touches. Wherever their files need more than copying, this decides."""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from posixpath import basename, dirname, join, normpath, relpath

from agentstated.archive.layout import Layout
from agentstated.archive.records import Base
from agentstated.archive.session import Session
from agentstated.archive.state import State
from agentstated.fs.base import Filesystem
from agentstated.git.checkout import Checkout, is_lock
from agentstated.git.config import MAX_CONFIG, Config, config_text
from agentstated.git.history import History
from agentstated.git.parsing import UnreadableError, first_line, object_id, pointed, read_whole
from agentstated.paths import parents, within
from agentstated.redact.detection import GIT_ID
from agentstated.redact.unsealer import Unsealer
from agentstated.restore.git.config import additions, adds_nothing, harmless, runs_code
from agentstated.restore.git.edits import Edits
from agentstated.restore.git.existing import Repository
from agentstated.restore.git.saved import SavedFilesystem
from agentstated.restore.git.work_tree import BaseWriter, WorkTree, uncommitted
from agentstated.restore.options import RestoreOptions, RestoreReport
from agentstated.restore.plan import Verdict
from agentstated.restore.relocation import moved_path
from agentstated.restore.target import TargetItem, TargetScan, is_agent_file, on_host
from agentstated.runtimes.container import Container

_MARKERS = ("objects", "refs")
_POINTER = "gitdir: "
_MOST_NAMED = 1000
_INTO_A_CLONE = "restore into a clone of the same repository"


class Repositories:
    def __init__(
        self,
        session: Session,
        state: State,
        layout: Layout,
        container: Container,
        fs: Filesystem,
        scan: TargetScan,
        options: RestoreOptions,
        report: RestoreReport,
        unsealer: Unsealer,
    ) -> None:
        self._session, self._state, self._layout, self._container = session, state, layout, container
        self._fs, self._scan, self._options, self._report = fs, scan, options, report
        self._unsealer = unsealer
        self._edits = Edits({}, scan, layout)
        # By the top of each tree.
        self._bases = {scan.real(layout.absolute(top)): base for top, base in state.bases.items()}
        self._trees: dict[str, WorkTree] = {}
        # The common folders that the target had, and those that the restore creates.
        self._existing: set[str] = set()
        self._created: list[str] = []

    def adjust(self, items: dict[str, TargetItem], is_own_copy: Callable[[str], bool]) -> None:
        """Change what is to be restored. A git folder that the session was taken from is plain files."""
        self._edits.items = items
        folders = _git_folders(items)
        for path in [path for path in items if is_lock(path) and folders.intersection(parents(path))]:
            del items[path]
        whole = {folder for folder in folders if self._is_whole(folder)}
        view = partial(
            SavedFilesystem,
            items,
            folders,
            whole,
            self._session,
            self._state,
            self._unsealer,
            self._fs,
            self._scan,
        )
        saved = view()
        if self._repoint(saved):
            saved = view()
        trees = list(self._work_trees(saved, folders, whole)) if "artifact" in self._options.only else []
        self._trees = {tree.saved.top: tree for tree in trees}
        # Outermost first, because a submodule is part of the checkout around it.
        for folder in sorted(folders | {tree.saved.common for tree in trees}, key=len):
            own = [tree for tree in trees if tree.saved.common == folder]
            if is_own_copy(folder):
                continue
            try:
                self._restore_repository(saved, folder, own, folder in whole)
            except UnreadableError as error:
                self._as_plain_files(folder, own, str(error))
        writer = BaseWriter(self._edits, self._report)
        for tree in trees:
            self._bring_to_base(tree, writer)
        # A commit can hold a bare repository, hooks and all.
        self._restore_configs(saved, folders | _git_folders(items) if writer.has_written else folders)
        if self._container.is_folder and not self._options.here:
            self._point_within_folder(saved)
        for path, item in items.items():
            if item.entry and item.entry.type == "file" and _names_objects(path, folders):
                items[path] = item._replace(last=True)

    def ruling(self, item: TargetItem) -> Verdict | None:
        """The verdict on one of git's own files, where git's meaning settles it."""
        verdict = self._edits.verdicts.get(item.path)
        if verdict is Verdict.EXPENDABLE and item.data is not None:
            return Verdict.SAME if self._fs.read(item.path, len(item.data) + 1) == item.data else verdict
        return verdict

    def is_incidental(self, item: TargetItem) -> bool:
        """Whether the target's version can stay without being worth a conflict, as FETCH_HEAD can."""
        folder = next((folder for folder in parents(item.path) if folder in self._existing), None)
        return bool(folder) and not item.path.startswith(f"{folder}/hooks/")

    def guards(self, item: TargetItem) -> bool:
        """Whether it belongs to a checkout in which nothing may be overwritten."""
        # Of a git folder, only what may be written is left among the items.
        tree = self._tree_of(item)
        return bool(tree and tree.guard) and not self._existing.intersection(parents(item.path))

    def is_clean(self, item: TargetItem) -> bool:
        """Whether git can bring the target's version back."""
        if self._edits.verdicts.get(item.path) is Verdict.EXPENDABLE:
            return True
        return bool((tree := self._tree_of(item)) and tree.is_clean(item))

    def check(self) -> None:
        """After the writes: report each new repository that lacks what its refs name."""
        for folder in self._created:
            reported = any(
                self._trees[top].saved.common == folder for top in self._report.broken.keys() & self._trees
            )
            if (
                not reported
                and f"{folder}/HEAD" not in self._report.left
                and (fault := _fault(self._fs, folder))
            ):
                self._report.broken[folder] = fault

    def _tree_of(self, item: TargetItem) -> WorkTree | None:
        if is_agent_file(item):
            return None
        return next((self._trees[top] for top in (*parents(item.path), "/") if top in self._trees), None)

    def _holds(self, path: str) -> bool:
        return bool((item := self._edits.items.get(path)) and item.entry)

    def _is_whole(self, folder: str) -> bool:
        """Whether the session holds the git folder itself, rather than how it differs from the image's."""
        head = self._edits.items.get(f"{folder}/HEAD")
        if not (head and head.entry and self._holds(f"{folder}/config")):
            return False
        # Git writes the description once, when it makes a repository.
        is_new = head.entry.created or self._holds(f"{folder}/description")
        # A backup of what `--force` replaced has a git base without a commit, and only some of the files.
        base = self._base_around(folder)
        return is_new or base.kind == "nothing" or (base.kind == "git" and bool(base.id))

    def _base_around(self, path: str) -> Base:
        """0.1.0 recorded none, which says as little about git's files as a listing does."""
        return next(
            (self._bases[p] for p in (path, *parents(path), "/") if p in self._bases), Base("listing")
        )

    def _work_trees(self, saved: Filesystem, folders: set[str], whole: set[str]) -> Iterator[WorkTree]:
        items, work = self._edits.items, self._layout.anchors.get("work")
        # Where the session has only its conversation to write, the target's checkout has no say.
        matters = bool(folders) or any(item.found and not is_agent_file(item) for item in items.values())
        own = Checkout.find(saved, self._scan.real(work)) if work and matters else None
        tops = {top for top, base in self._bases.items() if base.kind == "git"}
        tops |= {dirname(path) for path in (*items, *folders) if path.endswith("/.git")}
        tops |= {own.top} if own else set()
        tops |= set(
            filter(None, (_submodule_top(saved, folder) for folder in folders if "/modules/" in folder))
        )
        checkouts = [checkout for top in sorted(tops) if (checkout := Checkout.at(saved, top))]
        for top in tops - {checkout.top for checkout in checkouts}:
            if (base := self._bases.get(top)) and base.kind == "git" and base.id:
                self._report.broken[top] = _only_a_difference(base.id)
        with_files = self._tops_with_files({checkout.top for checkout in checkouts}, folders)
        for checkout in checkouts:
            is_own = bool(own and own.top == checkout.top)
            target = (
                Checkout.at(self._fs, checkout.top)
                if self._scan.look(join(checkout.top, ".git"))[1]
                else None
            )
            is_linked = checkout.git_dir != checkout.common or bool(
                saved.stat(f"{checkout.common}/worktrees")
            )
            captured = is_own or checkout.top in self._bases or checkout.top in with_files or not is_linked
            tree = WorkTree(checkout, target, None, captured)
            tree.base = self._base_of(tree, is_own, checkout.common in whole)
            tree.index_decides = not self._state.bases and self._holds(f"{checkout.git_dir}/index")
            if target:
                tree.committed = target.snapshot(target.head())
                if target.git_dir != checkout.git_dir:
                    tree.guard = "belongs to another repository"
            yield tree

    def _tops_with_files(self, tops: set[str], folders: set[str]) -> set[str]:
        """Those of the work trees in which the session holds a file."""
        holders = {
            p.rpartition("/")[0]
            for p, item in (self._edits.items.items() if tops else ())
            if item.entry and item.entry.type != "dir" and not p.endswith("/.git")
        }
        places = tops | folders
        return {next((p for p in parents(f"{folder}/") if p in places), "") for folder in holders} & tops

    def _base_of(self, tree: WorkTree, is_own: bool, is_whole: bool) -> str | None:
        top, common = tree.saved.top, tree.saved.common
        if (base := self._bases.get(top)) and base.kind == "git":
            return object_id(base.id) or None
        if not is_whole:
            return None
        if not tree.captured:
            return tree.saved.head()
        if self._state.bases:
            return None if self._base_around(top).kind == "listing" else ""
        # 0.1.0 took git's sample hooks only from a repository that was made in the container.
        if any(
            path.startswith(f"{common}/hooks/") and path.endswith(".sample") for path in self._edits.items
        ):
            return ""
        return (is_own and object_id(self._layout.git_base)) or tree.saved.head()

    def _restore_repository(
        self, saved: Filesystem, folder: str, trees: list[WorkTree], is_whole: bool
    ) -> None:
        edits = self._edits
        inside = [item for path, item in edits.items.items() if path.startswith(f"{folder}/")]
        if not self._scan.look(f"{folder}/HEAD")[1]:
            self._created.append(folder)
            # Git wants both, even if they are empty.
            for path in (f"{folder}/{name}" for name in _MARKERS if is_whole):
                if not saved.stat(path):
                    edits.replace_with_folder(path)
            return
        if not is_whole and not self._options.additive and all(self._is_older(i) for i in inside if i.found):
            # The session's files are a difference from this very repository, the image's.
            return
        if any(item.entry and GIT_ID in self._unsealer.remaining(item.entry) for item in inside):
            self._leave_sealed(folder, inside, trees)
            return
        ours, theirs = Checkout(saved, folder, folder), Checkout(self._fs, folder, folder)
        readers = (ours, theirs, *(tree.saved for tree in trees), *(tree.target for tree in trees))
        if why := next((each.unsupported for each in readers if each and each.unsupported), None):
            raise UnreadableError(why)
        self._existing.add(folder)
        if ours.config.id_size != theirs.config.id_size:
            self._report.broken[folder] = (
                f"it names its objects by another hash than the session's: {_INTO_A_CLONE}"
            )
            for item in inside:
                edits.keep(item.path)
            for tree in trees:
                tree.guard = "is another repository"
            return
        for tree in trees:
            outer = (o for o in self._trees.values() if o.guard and o.captured and o is not tree)
            if any(folder.startswith(f"{o.saved.git_dir}/modules/") for o in outer):
                tree.guard = "is part of a checkout that stays as it is"
        if not trees:
            # A bare repository, or a submodule that is not checked out.
            trees = [WorkTree(ours, theirs, None)]
        deleted = frozenset(map(self._layout.absolute, self._state.deleted))
        Repository(
            ours, theirs, trees, deleted, saved, self._fs, edits, self._options, self._report
        ).restore()

    def _leave_sealed(self, folder: str, inside: list[TargetItem], trees: list[WorkTree]) -> None:
        """Masked refs say nothing. The loose objects are still written, so that later turns keep them."""
        self._existing.add(folder)
        self._report.broken[folder] = (
            "its unpushed commits or staged files rest on a sealed secret, so its refs and index stay as "
            "they are: restore with the key and --unseal"
        )
        for item in inside:
            if not item.path.startswith(f"{folder}/objects/") or "/objects/pack/" in item.path or item.found:
                self._edits.keep(item.path)

    def _as_plain_files(self, folder: str, trees: list[WorkTree], why: str) -> None:
        self._existing.discard(folder)
        self._report.notes.append(f"{folder} is restored as plain files, because {why}")
        for tree in trees:
            if tree.base:
                self._report.broken[tree.saved.top] = (
                    f"its unchanged files may differ from commit {tree.base[:12]}"
                )
            tree.base = None

    def _is_older(self, item: TargetItem) -> bool:
        """Whether the target's file came with its image, as far as its time and place can tell."""
        mount = self._container.mount_of(item.path)
        is_old = item.found is not None and item.found.mtime_ns < self._container.created_ns
        return is_old and (mount is None or mount.seeded)

    def _bring_to_base(self, tree: WorkTree, writer: BaseWriter) -> None:
        top = tree.saved.top
        if tree.guard or tree.base is None or (tree.target and self._options.additive):
            return
        if tree.target and tree.saved.common not in self._existing:
            return
        base = tree.saved.snapshot(tree.base)
        if tree.base and not base:
            self._report.broken[top] = _only_a_difference(tree.base)
            return
        try:
            writer.bring(tree, base, partial(self._is_settled, tree), self._is_gone)
        except UnreadableError as error:
            self._report.broken[top] = (
                f"its unchanged files cannot be brought to commit {tree.base[:12]}: {error}"
            )
        if base and tree.target and self._state.bases:
            self._name_own_changes(tree)
        if not tree.captured and base:
            self._report.notes.append(
                f"the session has no files of {top}, so it gets those of its last commit"
            )

    def _name_own_changes(self, tree: WorkTree) -> None:
        """The restore has no need to touch them, but the session never saw them."""
        skipped, stored = self._state.skipped, self._layout.stored

        def is_known(path: str) -> bool:
            is_mounted = any(within(mount.path, path) for mount in self._container.mounts)
            is_left = is_mounted or stored(path) in skipped
            return is_left or self._is_settled(tree, path) or self._is_gone(path)

        try:
            own = sorted(islice(uncommitted(self._fs, tree, is_known), _MOST_NAMED))
        except (OSError, UnreadableError) as error:
            self._report.notes.append(f"{tree.saved.top} may have uncommitted changes of its own: {error}")
        else:
            self._report.left |= dict.fromkeys(own, "an uncommitted change of the target's own")

    def _is_settled(self, tree: WorkTree, path: str) -> bool:
        """Whether the session holds the path, deleted it, or leaves it to the target."""
        state, stored = self._state, self._layout.stored(path)
        if path in self._edits.items or stored in state.files or stored in state.deleted:
            return True
        if stored in self._options.omit:
            return True
        if not (tree.base or state.bases or within(path, self._layout.anchors.get("work") or "/")):
            # 0.1.0 stored nothing of a checkout outside the working directory.
            return True
        if not tree.base and any(place in state.skipped for place in parents(f"{stored}/")):
            return True
        # A repository that was made over the image's files tracks them, and the session does not hold them.
        return not tree.base and tree.saved.tracks(path) and self._is_older(self._edits.item(path))

    def _is_gone(self, path: str) -> bool:
        """Whether the session deleted a folder above the path, or put something else in its place."""
        files, deleted = self._state.files, self._state.deleted
        return any(
            place in deleted or ((entry := files.get(place)) is not None and entry.type != "dir")
            for place in parents(self._layout.stored(path))
        )

    def _repoint(self, saved: Filesystem) -> bool:
        """A work tree and its git folder name each other, and either may have moved."""
        old, new, changed = self._state.layout, self._layout, False
        for item in [item for item in self._edits.items.values() if _is_pointer(item)]:
            text = first_line(saved, item.path)
            before = text.removeprefix(_POINTER)
            named = normpath(join(dirname(old.absolute(item.stored)), before))
            after = moved_path(named, old, new)
            if before and normpath(join(dirname(item.path), before)) != after:
                after = after if before.startswith("/") else relpath(after, dirname(item.path))
                self._edits.items[item.path] = item.holding(os.fsencode(text.replace(before, after) + "\n"))
                changed = True
        return changed

    def _point_within_folder(self, saved: Filesystem) -> None:
        """Git on the host sees the folder's paths below the folder, and not below `/`."""
        root = self._container.name.rstrip("/")
        for item in [item for item in self._edits.items.values() if root and _is_pointer(item)]:
            text = first_line(saved, item.path)
            if not (named := text.removeprefix(_POINTER)).startswith("/"):
                continue
            # Before version 2.48, git follows a relative path only from the work tree.
            text = _POINTER + relpath(named, dirname(item.path)) if named != text else root + named
            self._edits.items[item.path] = item.holding(os.fsencode(f"{text}\n"))

    def _restore_configs(self, saved: Filesystem, folders: set[str]) -> None:
        items = self._edits.items
        for path, item in [(path, item) for path, item in items.items() if runs_code(path, folders)]:
            is_hosts = on_host(self._container, path)
            is_config = basename(path) in ("config", "config.worktree") and bool(
                folders.intersection(parents(path))
            )
            is_merged = bool(item.found and self._existing.intersection(parents(path)))
            if is_config and item.entry and item.entry.type == "file" and (is_hosts or is_merged):
                with suppress(UnreadableError):
                    self._restore_config(item, item.data or read_whole(saved, path, MAX_CONFIG), is_hosts)
                    continue
            if is_hosts and not (item.entry and item.entry.type == "dir" and not item.found):
                del items[path]
                ours = saved.read(path, MAX_CONFIG)
                is_folder = item.entry and item.entry.type == "dir"
                if not is_folder and (ours is None or ours != self._fs.read(path, MAX_CONFIG)):
                    self._report.left[path] = "the host's git would run it"

    def _restore_config(self, item: TargetItem, data: bytes, is_hosts: bool) -> None:
        ours, present = Config(data), read_whole(self._fs, item.path, MAX_CONFIG)
        theirs = Config(present)
        if not is_hosts and adds_nothing(theirs, ours):
            self._edits.write(item.path, data)
            return
        added = additions(ours, theirs, is_hosts) if item.found else harmless(ours)
        if added or not item.found:
            separator = b"\n" if present and not present.endswith(b"\n") else b""
            self._edits.write(item.path, present + separator + config_text(added))
        else:
            self._edits.verdicts[item.path] = Verdict.SAME
        withheld = ours.values.keys() - harmless(ours).keys() - {"core.worktree"} if is_hosts else set()
        if withheld := {key for key in withheld if ours.values[key] != theirs.values.get(key)}:
            listed = ", ".join(sorted(withheld)[:10])
            self._report.notes.append(f"{item.path} lacks settings that the host's git could run: {listed}")


def _submodule_top(fs: Filesystem, git_dir: str) -> str:
    try:
        return pointed(fs, git_dir, Checkout(fs, git_dir, git_dir).config.get("core.worktree"))
    except UnreadableError:
        return ""


def _is_pointer(item: TargetItem) -> bool:
    is_named = item.path.endswith("/.git") or (item.path.endswith("/gitdir") and "/worktrees/" in item.path)
    return is_named and item.entry is not None and item.entry.type == "file"


def _names_objects(path: str, folders: set[str]) -> bool:
    """Whether git would fail on this file while others are still to be written."""
    named = path.endswith(("HEAD", "/index", "/packed-refs", "/tables.list")) or "/refs/" in path
    return named and any(within(path, folder) for folder in folders)


def _only_a_difference(commit: str) -> str:
    return (
        f"the session holds only what differs from commit {commit[:12]}, and the target lacks that commit. "
        f"The unchanged files and the pushed history are missing: {_INTO_A_CLONE}"
    )


def _fault(fs: Filesystem, folder: str) -> str | None:
    """What a repository lacks, now that it is restored."""
    if fs.read(f"{folder}/HEAD", 1) is None:
        return f"the session holds only what changed in this repository: {_INTO_A_CLONE}"
    # Through Docker, each loose object would cost calls of its own.
    fs.expect_tree(f"{folder}/objects", ())
    checkout = Checkout(fs, folder, folder)
    try:
        refs = checkout.refs.values().items()
        tips = {key for name, key in refs if name == "HEAD" or name.startswith(("refs/heads/", "refs/stash"))}
        missing = History(checkout.objects).first_missing(set(filter(object_id, tips)))
    except UnreadableError:
        # Too large or too odd to judge, which is no sign of a fault.
        return None
    advice = f"{_INTO_A_CLONE}, or run `git fetch --refetch` here"
    return f"git object {missing[:12]} is missing: {advice}" if missing else None


def _git_folders(items: dict[str, TargetItem]) -> set[str]:
    """Folders named `.git`, and those that git would take for one, such as a submodule's."""
    found = set()
    marked: dict[str, set[str]] = {marker: set() for marker in _MARKERS}
    for folder in {path.rpartition("/")[0] for path in items} | {p for p in items if p.endswith(_MARKERS)}:
        if (end := f"{folder}/".lower().rfind("/.git/")) >= 0:
            found.add(folder[: end + len("/.git")])
        for marker, holders in marked.items():
            parts = f"{folder}/".split(f"/{marker}/")
            holders.update(f"/{marker}/".join(parts[:end]) for end in range(1, len(parts)))
    # In a submodule's git folder, the session may hold no loose ref or no object.
    modules = {dirname(p) for p in items if p.endswith("/config") and "/modules/" in p.partition("/.git")[2]}
    found |= {folder for folder in modules if f"{folder}/HEAD" in items and "/refs/" not in folder}
    alike = set.intersection(*marked.values())
    return found | {f for f in alike if any(f"{f}/{name}" in items for name in ("HEAD", "config", "hooks"))}
