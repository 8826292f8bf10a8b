"""Restoring into a repository that the target already has.

Its objects are only added to. Its refs, index and HEAD take the session's values wherever what they held
exists elsewhere too: on a remote, or in the session.
"""

from collections.abc import Iterable, Iterator, Mapping
from functools import cache, cached_property

from agentstated import regex
from agentstated.archive.names import escape_id
from agentstated.fs.base import Filesystem
from agentstated.git.checkout import Checkout
from agentstated.git.history import History
from agentstated.git.parsing import object_id
from agentstated.git.refs import is_shared
from agentstated.git.reftable import SYMBOLIC, LogEntry
from agentstated.paths import parents
from agentstated.restore.git.edits import Edits
from agentstated.restore.git.refs import merged_log, write_refs
from agentstated.restore.git.work_tree import WorkTree
from agentstated.restore.options import RestoreOptions, RestoreReport
from agentstated.restore.plan import Verdict
from agentstated.settings import MIB

_OBJECT = regex.lazy(r"objects/(?:[0-9a-f]{2}(?:/[0-9a-f]+)?|pack(?:/pack-[0-9a-f]+\.\w+)?)|lfs/objects/.*")
# The files in which either form keeps refs and their logs.
_REF_FILE = regex.lazy(
    r"(?:worktrees/[^/]+/)?(?:(?:refs|logs|reftable)(?:/.*)?|packed-refs|(?!FETCH_|MERGE_)[A-Z_]*HEAD)"
)
# The files that all work trees share. The rest of the common folder is the main work tree's.
_SHARED_FILE = regex.lazy(r"(?:config|description|(?:hooks|info|modules|rr-cache|worktrees)(?:/.*)?)")
_IN_PROGRESS = ("MERGE_HEAD", "rebase-merge", "rebase-apply", "sequencer", "BISECT_LOG")
_KEPT_ASIDE = "refs/agentstated/"
_REMOTE, _STASH = "refs/remotes/", "refs/stash"
_FETCH = "run `git fetch` in it (with --unshallow if it is shallow), and restore again"


class Repository:
    """Each method may raise `UnreadableError`."""

    def __init__(
        self,
        saved: Checkout,
        target: Checkout,
        trees: list[WorkTree],
        deleted: frozenset[str],
        saved_fs: Filesystem,
        fs: Filesystem,
        edits: Edits,
        options: RestoreOptions,
        report: RestoreReport,
    ) -> None:
        """`saved` and `target` are of the common folder. `deleted` are the paths that the session deleted."""
        self._saved, self._target, self._trees, self._deleted = saved, target, trees, deleted
        self._saved_fs, self._fs, self._edits, self._options, self._report = (
            saved_fs,
            fs,
            edits,
            options,
            report,
        )
        self._common = target.common
        self._ours, self._theirs = _shared(saved.refs.values()), _shared(target.refs.values())
        self._our_logs, self._their_logs = saved.refs.logs(), target.refs.logs()
        self._safe: dict[str, bool] = {}

    def restore(self) -> None:
        for tree in self._trees:
            tree.guard = tree.guard or self._guard(tree)
        # Shared refs change only for the sake of a work tree that is restored.
        restored = [tree for tree in self._trees if not tree.guard]
        values = self._shared_values() if restored and not self._options.additive else {}
        for tree in restored:
            if (branch := _branch(tree.saved)) in self._ours.keys() - self._theirs.keys():
                values[branch] = self._ours[branch]
        aside = self._kept_aside(values)
        # All is read before the first edit, so that a repository that cannot be read is not half changed.
        logs = {name: self._log(name) for name in values if name in self._our_logs}
        own = [(tree, *self._own_refs(tree)) for tree in restored]
        self._select_files(restored)
        values |= aside
        id_size = self._target.config.id_size
        for tree, own_values, own_logs in own:
            if tree.saved.git_dir == self._common:
                values, logs = values | own_values, logs | own_logs
            else:
                refs = self._target.refs.of(tree.saved.git_dir)
                write_refs(self._edits, self._fs, refs, tree.saved.git_dir, own_values, own_logs, id_size)
        write_refs(self._edits, self._fs, self._target.refs, self._common, values, logs, id_size)
        self._tell(bool(aside))

    def _guard(self, tree: WorkTree) -> str:
        """Why a work tree cannot be restored."""
        head, branch, target = tree.saved.head(), _branch(tree.saved), tree.target
        if target and (self._options.additive or not tree.captured):
            return "was there already"
        if missing := next(filter(None, map(self._missing, filter(None, (tree.base, head)))), None):
            self._report.broken[tree.saved.top] = f"the clone lacks git object {missing[:12]}: {_FETCH}"
            return "lacks history that the session builds on"
        if self._options.force:
            return ""
        if branch and (why := self._obstacle(branch, ignoring=tree)):
            return why
        if not target:
            return ""
        if not self._is_safe(target.head()):
            return "has commits of its own"
        if self._has_staged_work(tree, target):
            return "has staged changes of its own"
        markers = (self._edits.item(f"{target.git_dir}/{name}") for name in _IN_PROGRESS)
        if any(m.found and not self._saved_fs.stat(m.path) and m.path not in self._deleted for m in markers):
            return "is in the middle of a merge, a rebase or a bisection"
        return ""

    def _obstacle(self, name: str, ignoring: WorkTree | None = None) -> str:
        """Why a shared ref cannot take the session's value."""
        if self._theirs.get(name) == self._ours.get(name):
            return ""
        for other in self._in_the_way(name):
            if not self._is_safe(self._theirs[other]):
                return f"has commits of its own on {other}"
            if other in self._busy_branches - {ignoring and ignoring.target and _branch(ignoring.target)}:
                return f"has {other} checked out in another work tree"
        return ""

    def _in_the_way(self, name: str) -> list[str]:
        """The target's refs that cannot stay beside this one: `a` and `a/b` exclude each other."""
        return [other for other in (name, *parents(name)) if other in self._theirs] + self._below.get(
            name, []
        )

    @cached_property
    def _below(self) -> dict[str, list[str]]:
        below: dict[str, list[str]] = {}
        for name in self._theirs:
            for parent in self._ours.keys() & parents(name):
                below.setdefault(parent, []).append(name)
        return below

    @property
    def _busy_branches(self) -> set[str]:
        """Those checked out in the target's work trees that stay as they are."""
        moving = {tree.saved.git_dir for tree in self._trees if tree.captured and not tree.guard}
        return {branch for git_dir, branch in self._checked_out.items() if git_dir not in moving}

    @cached_property
    def _checked_out(self) -> dict[str, str]:
        git_dirs = self._target.linked_git_dirs()
        if not self._target.config.is_true("core.bare"):
            git_dirs.append(self._common)
        return {each: self._target.refs.of(each).value("HEAD").removeprefix(SYMBOLIC) for each in git_dirs}

    def _shared_values(self) -> dict[str, str]:
        """The shared refs that take the session's value. An empty one is deleted."""
        values: dict[str, str] = {}
        for name in self._theirs.keys() - self._ours.keys():
            was_deleted = f"{self._common}/{name}" in self._deleted
            if (was_deleted and self._options.force) or (
                (was_deleted or self._is_unused(name)) and not self._obstacle(name)
            ):
                values[name] = ""
        for name, value in self._ours.items():
            theirs = self._theirs.get(name)
            if theirs == value:
                values[name] = value
            elif name.startswith(_REMOTE):
                if self._is_newer_remote(name) and not self._missing(value):
                    values[name] = value
            elif missing := self._missing(value):
                self._report.left[f"{self._common}/{name}"] = f"the clone lacks git object {missing[:12]}"
            elif name == _STASH:
                # The log is the list of stashes, and it keeps the target's too.
                values[name] = value
            elif self._options.force or not self._obstacle(name):
                values |= dict.fromkeys(self._in_the_way(name), "") | {name: value}
        return values

    def _is_unused(self, name: str) -> bool:
        """Whether it is a branch that only `git clone` has ever touched."""
        log = self._their_logs.get(name, ())
        return name.startswith("refs/heads/") and len(log) == 1 and log[0].message.startswith(b"clone: ")

    def _is_newer_remote(self, name: str) -> bool:
        """Whether the session saw this branch of a remote later than the target did."""
        if not (theirs := self._theirs.get(name)):
            return not self._in_the_way(name) and self._ours[name].removeprefix(SYMBOLIC) != name
        if any(theirs in (entry.old, entry.new) for entry in self._our_logs.get(name, ())):
            return True
        return bool(object_id(self._ours[name])) and not self._target.objects.has(self._ours[name])

    def _kept_aside(self, values: Mapping[str, str]) -> dict[str, str]:
        """New refs for the session's commits that got none, and for the target's that lose theirs."""
        prefix = f"{_KEPT_ASIDE}{escape_id(self._report.session)}/"
        tips = {
            name.removeprefix("refs/"): value
            for name, value in self._ours.items()
            if name not in values
            and self._theirs.get(name) != value
            and not name.startswith((_REMOTE, _KEPT_ASIDE))
        }
        losing = {name: self._theirs.get(name, "") for name in values if not name.startswith(_REMOTE)}
        for tree in self._trees:
            name = f"{tree.saved.git_dir}/HEAD"[len(self._common) + 1 :]
            if tree.target and not tree.guard and not _branch(tree.target):
                losing[name] = tree.target.head()
            elif (
                tree.guard and tree.captured and not (tree.target and tree.target.head() == tree.saved.head())
            ):
                tips[name] = tree.saved.head()
        aside = {
            prefix + name: key for name, key in tips.items() if object_id(key) and not self._missing(key)
        }
        losing |= {name: self._theirs.get(name, "") for name in aside}
        for name, key in losing.items():
            is_listed = name == _STASH and values.get(name)
            if key not in (values.get(name), aside.get(name)) and not is_listed and not self._is_safe(key):
                aside[f"{_KEPT_ASIDE}replaced/{key}"] = key
                self._report.notes.append(f"the target's own {name} is now {_KEPT_ASIDE}replaced/{key}")
        return aside

    def _log(self, name: str) -> list[LogEntry]:
        ours, theirs = self._our_logs[name], self._their_logs.get(name, [])
        if name == _STASH:
            # A stash that the session made, and no longer lists, was dropped there.
            theirs = [entry for entry in theirs if not self._is_stored(entry.new)]
        return merged_log(self._usable(ours), theirs)

    def _usable(self, log: list[LogEntry]) -> list[LogEntry]:
        """A log may name commits that are neither stored nor pushed any more, and `git fsck` objects."""
        has = cache(self._saved.objects.has)
        kept = (entry for entry in log if has(entry.new))
        return [entry if has(entry.old) else entry._replace(old="0" * len(entry.old)) for entry in kept]

    def _own_refs(self, tree: WorkTree) -> tuple[dict[str, str], dict[str, list[LogEntry]]]:
        """The refs and logs of one work tree, such as HEAD."""
        refs = self._target.refs.of(tree.saved.git_dir)
        ours = {name: value for name, value in tree.saved.refs.values().items() if not is_shared(name)}
        values = dict.fromkeys((name for name in refs.values() if not is_shared(name)), "")
        values |= {name: value for name, value in ours.items() if name == "HEAD" or not self._missing(value)}
        if not values.get("HEAD"):
            values.pop("HEAD", None)
        theirs, logs = refs.logs(), tree.saved.refs.logs()
        return values, {
            name: merged_log(self._usable(logs[name]), theirs.get(name, [])) for name in ours if name in logs
        }

    def _select_files(self, restored: list[WorkTree]) -> None:
        """Decide on each of the session's files in the git folder."""
        edits, start = self._edits, len(self._common) + 1
        git_dirs = {tree.saved.git_dir for tree in restored}
        shares = bool(restored) and not self._options.additive
        for path in [path for path in edits.items if path.startswith(f"{self._common}/")]:
            item, name = edits.items[path], path[start:]
            if name.startswith("modules/"):
                continue
            if name.startswith(("objects/", "lfs/")):
                # The summaries of the session's objects would hide the target's.
                wanted = bool(item.entry and _OBJECT.fullmatch(name))
                edits.verdicts[path] = Verdict.SAME
            elif _REF_FILE.fullmatch(name):
                wanted = False
            elif name.startswith("worktrees/"):
                wanted = f"{self._common}/{'/'.join(name.split('/')[:2])}" in git_dirs
            else:
                is_shared_file = _SHARED_FILE.fullmatch(name) and name != "info/sparse-checkout"
                wanted = shares if is_shared_file else self._common in git_dirs and name != "shallow"
            if not wanted:
                edits.keep(path)
        for tree in restored:
            if tree.target:
                self._judge_index(tree, tree.target)
                path = f"{tree.target.git_dir}/info/sparse-checkout"
                if path in edits.items and (patterns := self._saved_fs.read(path, 16 * MIB)):
                    edits.write(path, patterns)
        if shares:
            self._add_lines(
                "info/exclude", (self._saved_fs.read(f"{self._common}/info/exclude", MIB) or b"").splitlines()
            )
        # A commit that the target has comes with as much history as the target has.
        cut = (key for key in self._saved.objects.shallow if not self._target.objects.has(key))
        self._add_lines("shallow", [key.encode() for key in sorted(cut) if self._saved.objects.has(key)])

    def _judge_index(self, tree: WorkTree, target: Checkout) -> None:
        path = f"{target.git_dir}/index"
        if target.index and tree.saved.index and target.index.same_entries(tree.saved.index):
            self._edits.verdicts[path] = Verdict.SAME
        else:
            precious = self._options.force and self._has_staged_work(tree, target)
            self._edits.verdicts[path] = Verdict.PRECIOUS if precious else Verdict.EXPENDABLE

    def _add_lines(self, name: str, lines: Iterable[bytes]) -> None:
        path = f"{self._common}/{name}"
        if not self._edits.item(path).found and path in self._edits.items:
            return
        theirs = (self._fs.read(path, MIB) or b"").splitlines()
        known = set(theirs)
        self._edits.keep(path)
        if added := [line for line in lines if line not in known]:
            self._edits.write(path, b"".join(line + b"\n" for line in theirs + added))

    def _tell(self, has_aside: bool) -> None:
        prefix = f"{_KEPT_ASIDE}{escape_id(self._report.session)}/"
        where = f"; the saved commits are under {prefix}" if has_aside else ""
        guarded = [tree for tree in self._trees if tree.guard and tree.captured]
        for tree in guarded:
            text = f"the checkout at {tree.saved.top} {tree.guard}, so nothing in it is overwritten{where}"
            if not self._options.additive:
                self._report.conflicts[f"{tree.saved.git_dir}/HEAD"] = text
            elif has_aside:
                self._report.notes.append(text)
        if not guarded and not self._options.force:
            for name in self._ours:
                if not name.startswith((_REMOTE, _STASH)) and (why := self._obstacle(name)):
                    self._report.left[f"{self._common}/{name}"] = f"the repository {why}{where}"

    def _has_staged_work(self, tree: WorkTree, target: Checkout) -> bool:
        if not (theirs := target.index) or not (ours := tree.saved.index):
            return True
        entries = filter(None, map(theirs.get, target.staged()))
        staged = {entry.id for entry in entries if not self._is_stored(entry.id)}
        return bool(staged and staged - {entry.id for _, entry in ours})

    def _is_stored(self, key: str) -> bool:
        item = self._edits.items.get(f"{self._common}/objects/{key[:2]}/{key[2:]}")
        return bool(item and item.entry)

    def _is_safe(self, value: str) -> bool:
        """Whether what one of the target's refs holds can still be reached once the ref has changed."""
        if not object_id(value) or value in self._known:
            return True
        if value not in self._safe:
            history = History(self._saved.objects)
            is_commit = self._saved.objects.has(value) and next(history.peel(value))[0] == b"commit"
            self._safe[value] = is_commit and not history.beyond([value], self._known_commits)
        return self._safe[value]

    @cached_property
    def _known(self) -> set[str]:
        return {*self._target.remote_tips(), *filter(object_id, self._session_ids())}

    def _session_ids(self) -> Iterator[str]:
        yield from self._ours.values()
        for tree in self._trees:
            yield from (tree.base or "", tree.saved.head())
            yield from (entry.new for entry in tree.saved.refs.logs("HEAD").get("HEAD", ()))
        yield from (entry.new for log in self._our_logs.values() for entry in log)

    @cached_property
    def _known_commits(self) -> set[str]:
        return History(self._saved.objects).commits_among(self._known)

    def _missing(self, value: str) -> str | None:
        """An object that a saved ref needs, and that neither the target nor the session has."""
        if not object_id(value):
            return None
        return History(self._saved.objects).first_missing([value], self._target.objects.has)


def _shared(values: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in values.items() if is_shared(name)}


def _branch(checkout: Checkout) -> str:
    value = checkout.refs.value("HEAD")
    return value.removeprefix(SYMBOLIC) if value.startswith(SYMBOLIC) else ""
