"""Walks a session's scope, or the parts of it that events point at, beside the base of each tree."""

import posixpath
from collections.abc import Collection, Iterable, Mapping
from stat import S_IFREG, S_ISDIR, S_ISLNK, S_ISREG

from agentstated.archive.layout import escape, unescape
from agentstated.archive.records import Skip
from agentstated.capture.context import ContainerContext
from agentstated.capture.scan import exclusions
from agentstated.capture.scan.bases import NOTHING, Base
from agentstated.capture.scan.findings import Folder, Found, Gone, Scan, times_are_exact, unreadable
from agentstated.capture.scan.known import KnownPaths
from agentstated.capture.scan.scope import EXCLUDED, IGNORED, LeftOut, Rule, Scope
from agentstated.errors import DamagedError
from agentstated.fs.base import Stat
from agentstated.fs.fingerprint import UNVERIFIED, fingerprint, is_racy
from agentstated.git.checkout import Checkout, is_lock
from agentstated.paths import parents, under, within
from agentstated.redact.credential_files import credential
from agentstated.redact.learning import holds_credentials
from agentstated.saver import sqlite

_LONGEST_PATH = 4000
# For each file that may be stored, this many that are not may be looked at.
_LOOKS_PER_FILE = 4
_MOST_LEFT_OUT = 10_000


class Scanner:
    """It remembers the folders that it has walked. An event elsewhere is none of this session's business."""

    def __init__(self, context: ContainerContext, known: KnownPaths) -> None:
        self.context, self.known = context, known
        self.folders: dict[str, Folder] = {}
        # Git can bring these into the scope with no event on them.
        self.left_out: set[str] = set()
        # The fingerprint of each database's journal when it was last seen.
        self.journals: dict[str, int] = {}
        # By inode, the names of each file that has several. A write through one gives no event on the others.
        self.hard_links: dict[int, set[str]] = {}
        # The git folders that have been walked.
        self.repositories: set[str] = set()
        # The paths of the files that the session holds in place of part of another.
        self.stand_ins: set[str] = set()
        # The folders of roots that are watched, as is each folder above them.
        self.watched_towards: set[str] = set()

    def concerns(self, scope: Scope, paths: Iterable[str]) -> set[str]:
        return {path for path in paths if path in scope.below or posixpath.dirname(path) in self.folders}

    def nearest(self, path: str) -> str:
        """The path, or the outermost folder above it that has not been walked though its parent has."""
        return next((p for p in (path, *parents(path)) if posixpath.dirname(p) in self.folders), path)

    def other_names(self, scan: Scan, hinted: Collection[str]) -> set[str]:
        """Where else to look, for the hard links of the files that a scan has found changed."""
        linked = [found for found in scan.found.values() if found.stat.links > 1 and found.kind == "artifact"]
        if "/" in hinted or not linked:
            return set()
        names = set[str]().union(*(self.hard_links[found.stat.inode] for found in linked))
        # A name that is new says nothing of where the others are.
        is_new = any(
            self.known.seen.get(s) is None and f.stat.links > len(self.hard_links[f.stat.inode])
            for s, f in scan.found.items()
            if f.stat.links > 1
        )
        return {"/"} if is_new else names.difference(found.path for found in linked)

    def leave(self, scope: Scope) -> None:
        """Forget the folders that are no longer under any root."""
        self.folders = {path: folder for path, folder in self.folders.items() if under(path, scope.roots)}
        self.watched_towards = set()

    def scan(self, scope: Scope, hinted: Collection[str], *, final: bool) -> Scan:
        """Look at the hinted paths and the roots under them. A `final` scan believes only exact times."""
        paths = set()
        for path in hinted:
            # These change what their folder is.
            folder = posixpath.dirname(path.removesuffix("/HEAD") if path.endswith("/.git/HEAD") else path)
            is_marker = posixpath.basename(path) in exclusions.MARKERS or path.endswith(
                ("/.git", "/.git/HEAD")
            )
            paths.add(folder if is_marker and folder in self.folders and self._alters(folder, path) else path)
        tops: dict[str, Folder | None] = {}
        for path in paths:
            tops.update(dict.fromkeys(scope.below.get(path, ())))
            folder = posixpath.dirname(path)
            if path not in tops and folder in self.folders and not under(folder, paths):
                tops[path] = self.folders[folder]
        # An event on a folder may mean that another has taken its place.
        self.watched_towards = {folder for folder in self.watched_towards if not under(folder, paths)}
        if "/" in paths:
            self.hard_links, self.left_out = {}, set()
        return _Walk(self, scope, final).run(tops)

    def _alters(self, folder: str, marker: str) -> bool:
        """Git rewrites HEAD all the time, which matters only until the folder is known to be a checkout."""
        checkout = self.folders[folder].checkout
        return not (marker.endswith("/HEAD") and checkout and checkout.top == folder)


class _Walk:
    def __init__(self, scanner: Scanner, scope: Scope, final: bool) -> None:
        context = self._context = scanner.context
        self._scanner, self._known, self._scope, self._final = scanner, scanner.known, scope, final
        self._fs, self._container, self._trees = context.fs, context.container, context.trees
        self._layout = scope.paths.layout
        self._budget = context.settings.capture.max_files * _LOOKS_PER_FILE
        self._scan = Scan()
        self._exists: dict[str, bool] = {}
        # The session's stored paths that lie under a top and have yet to be met, each with that top.
        self._unmet: dict[str, tuple[str, str]] = {}
        # The folders under the tops, as the last scan left them.
        self._before: dict[str, Folder] = {}
        self._present_roots: set[str] = set()
        self._databases: set[str] = set()
        self._has_git_folder = False

    def run(self, tops: Mapping[str, Folder | None]) -> Scan:
        roots, folders = self._scope.roots, self._scanner.folders
        walked = {top for top in tops if top in folders}
        self._before = {p: folders.pop(p) for p in list(folders) if under(p, walked)} if walked else {}
        known_as = {
            top: roots[top].known_as if outer is None else _join(outer.known_as, posixpath.basename(top))
            for top, outer in tops.items()
        }
        by_stored: dict[str, tuple[str, str]] = {}
        anchors = self._layout.anchors.items()
        for top in sorted(tops, key=len):
            inner = (name for name, folder in anchors if within(folder or "/", known_as[top]))
            by_stored |= dict.fromkeys((self._stored(known_as[top]), *inner), (top, known_as[top]))
        self._unmet = dict(self._known.under(by_stored))
        # The conversation first, so that a huge working directory cannot use up the budget.
        for top in sorted(tops, key=lambda top: top not in roots or roots[top].rule.kind == "artifact"):
            self._visit_top(top, known_as[top], tops[top])
        self._visit_databases(tops)
        self._drop_stale_git_files()
        self._confirm_gone()
        self._context.unwatch(self._before.keys() - folders.keys())
        return self._scan

    def _stored(self, known_as: str) -> str:
        return self._context.sealer.stored_name(self._layout.stored(known_as))

    def _visit_top(self, path: str, known_as: str, outer: Folder | None) -> None:
        stored, (parent, name) = self._stored(known_as), posixpath.split(path)
        try:
            stat = self._fs.stat(path) if outer or self._watch_towards(parent) else None
            folder = outer or self._above_root(path, stored, stat)
            if folder.base is not NOTHING and not (stat and S_ISDIR(stat.mode)):
                was_folder = folder.base.is_folder(path)
                if was_folder or (was_folder is not None and stat is None):
                    self._missing(folder, name, path, known_as, was_folder, replaced=stat is not None)
            if stat is None or (outer and path in self._scope.barriers):
                return
            verdict = (
                self._judge(folder, name, path, stored, stat)
                if outer
                else self._judge_root(path, folder, stat)
            )
            if stack := self._visit(folder, path, known_as, stored, stat, verdict):
                if path != "/":
                    self._trees.expect_tree(path, stack[0][0].base, exclusions.DEPENDENCY_FOLDERS)
                while stack:
                    stack += self._walk(*stack.pop())
        except OSError as error:
            self._fail(path, stored, error)

    def _above_root(self, path: str, stored: str, stat: Stat | None) -> Folder:
        """Stands for the folder that holds a root."""
        rule, checkout, base = self._scope.roots[path].rule, None, NOTHING
        if stat:
            self._present_roots.add(path)
        # Most places for memory are empty, and through the Docker API it is dear to ask the image about each.
        asks_base = stat or stored in self._known.seen or self._context.access.cheap_listing
        if rule.kind == "artifact" or (rule.kind == "memory" and asks_base):
            checkout = self._checkout_of(path)
            base = self._trees.base_of(path, checkout)
        return self._folder(posixpath.dirname(path), path, "", rule, base, checkout)

    def _checkout_of(self, path: str) -> Checkout | None:
        """The checkout that a root lies in, or whose git folder it is. A loose file's is not looked for."""
        if path in self._scope.trees:
            return self._trees.checkout_around(path, self._layout.anchors.get("home", ""))
        return self._trees.known_checkout(path)

    def _folder(
        self, path: str, known_as: str, stored: str, rule: Rule, base: Base, checkout: Checkout | None
    ) -> Folder:
        mount = self._container.mount_of(known_as if not stored else path)
        if self._scope.spares_ignored and rule.kind == "artifact" and mount and mount.type == "bind":
            rule = rule._replace(ignored=IGNORED)
        return Folder(path, known_as, stored, rule, base, checkout, bool(mount and mount.type == "tmpfs"))

    def _judge_root(self, path: str, above: Folder, stat: Stat) -> Rule | LeftOut | None:
        rule, checkout = above.rule, above.checkout
        if path in self._scope.paths.withheld or (
            rule.kind != "transcript"
            and (rule.kind == "memory" or not S_ISDIR(stat.mode))
            and credential(path)
        ):
            return (
                rule if checkout and checkout.tracks(path) else LeftOut(credential(path) or "credential file")
            )
        if rule.take == "wanted" and not S_ISDIR(stat.mode) and path in self._scope.include.starts:
            return rule if self._scope.include.match(path) else None
        return rule

    def _judge(self, folder: Folder, name: str, path: str, stored: str, stat: Stat) -> Rule | LeftOut | None:
        is_dir = S_ISDIR(stat.mode)
        held = stored in (self._known.folders if is_dir else self._known.state.files)
        return self._scope.judge(folder.path, name, path, folder.rule, is_dir, folder.checkout, held)

    def _visit(
        self,
        folder: Folder,
        path: str,
        known_as: str,
        stored: str,
        stat: Stat,
        verdict: Rule | LeftOut | None,
    ) -> list[tuple[Folder, Stat]]:
        """Returns the folder to walk, if the path is one."""
        if path in self._trees.mount_paths and folder.base is not NOTHING:
            base = self._trees.base_of(path, None)
            folder = self._folder(path, known_as, stored, folder.rule, base, folder.checkout)
        if S_ISREG(stat.mode) and not folder.rule.git and holds_credentials(path):
            self._scan.credentials[path] = Found(path, folder.rule.kind, stat, folder)
        if isinstance(verdict, LeftOut):
            self._skip(path, stored, Skip(verdict.reason))
            verdict = verdict.rule
        if verdict is None:
            return []
        if S_ISDIR(stat.mode):
            return [(folder._replace(path=path, known_as=known_as, stored=stored, rule=verdict), stat)]
        if path.endswith(sqlite.SIDE_ENDINGS) and sqlite.is_side_file(self._fs, path):
            self._journal(path, stored, stat, folder)
        elif not (verdict.git and is_lock(path)):
            self._consider(folder, path, stored, verdict, stat)
        return []

    def _walk(self, folder: Folder, stat: Stat) -> list[tuple[Folder, Stat]]:
        """Look at one folder's entries, and return those that are folders."""
        path, scope = folder.path, self._scope
        if len(path) > _LONGEST_PATH or self._budget <= 0:
            too_long = f"its path is over {_LONGEST_PATH} characters"
            reason = too_long if self._budget > 0 else "the session has more files than capture.max_files"
            self._skip(path, folder.stored, Skip(reason, lost=True))
            return []
        self._context.beat()
        self._context.watch(path, bulk=folder.rule.kind == "artifact")
        try:
            # Through the Docker API, listing all of `/` would fetch all of the container.
            in_part = path == "/" and not self._context.access.cheap_listing
            if (entries := self._fs.scan_changed(path) if in_part else self._fs.scan(path)) is None:
                self._scan.again.add(path)
                return []
            self._budget -= 1 + len(entries)
            if (entered := self._enter(folder, entries, stat)) is None:
                return []
            folder = self._scanner.folders[path] = entered
            if in_part:
                in_base: Mapping[str, bool] = {
                    name: bool(folder.base.is_folder(f"/{name}")) for name in self._fs.deleted(path)
                }
            else:
                in_base = folder.base.children(path, entries)
        except OSError as error:
            self._fail(path, folder.stored, error)
            return []
        inner: list[tuple[Folder, Stat]] = []
        prefix, known_prefix = _join(path, ""), _join(folder.known_as, "")
        # One search of all the names is far cheaper than one of each.
        plain = self._context.is_plain(f"{folder.stored}/{escape('/'.join(entries))}")
        for name, child in entries.items():
            inside, known_as = prefix + name, known_prefix + name
            if inside in scope.roots or inside in scope.barriers:
                continue
            usual = plain and not S_ISDIR(child.mode)
            stored = f"{folder.stored}/{escape(name)}" if usual else self._stored(known_as)
            try:
                verdict = self._judge(folder, name, inside, stored, child)
                inner += self._visit(folder, inside, known_as, stored, child, verdict)
            except OSError as error:
                self._fail(inside, stored, error)
        for name, was_folder in in_base.items():
            now = entries.get(name)
            if now is None or (was_folder and not S_ISDIR(now.mode)):
                self._missing(
                    folder, name, prefix + name, known_prefix + name, was_folder, replaced=bool(now)
                )
        return inner

    def _enter(self, folder: Folder, entries: Mapping[str, Stat], stat: Stat) -> Folder | None:
        """A folder's entries can change its rule and its base. None if it is left out after all."""
        path, stored, rule, scope = folder.path, folder.stored, folder.rule, self._scope
        is_root = path in scope.roots
        if not (is_root or rule.git or rule.take == "wanted") and (reason := exclusions.rebuildable(entries)):
            verdict = scope.leave_out(path, reason, rule, folder.checkout, stored in self._known.folders)
            if isinstance(verdict, LeftOut):
                self._skip(path, stored, Skip(reason))
                if verdict.rule is None:
                    return None
                verdict = verdict.rule
            folder = folder._replace(rule=(rule := verdict))
        if "/" in stored and rule.take != "wanted":
            self._consider(folder, path, stored, rule, stat)
        self._has_git_folder |= rule.git and path.endswith("/.git")
        if rule.kind != "artifact" or rule.git:
            return folder
        home = self._layout.anchors.get("home", "")
        if ".git" in entries and (checkout := self._trees.checkout_at(path, home)):
            before = self._before.get(path)
            self._scan.new_checkout |= before is not None and before.checkout is not checkout
            folder = folder._replace(
                base=self._trees.base_of(path, checkout, nested=not is_root), checkout=checkout
            )
        elif path not in scope.trees and path not in self._trees.mount_paths:
            return folder
        self._scan.bases[stored] = folder.base.record
        return folder

    def _consider(self, folder: Folder, path: str, stored: str, rule: Rule, stat: Stat) -> None:
        self._unmet.pop(stored, None)
        if not (S_ISREG(stat.mode) or S_ISDIR(stat.mode) or S_ISLNK(stat.mode)):
            self._scan.skipped[stored] = Skip("a pipe, socket or device")
            return
        mark = fingerprint(stat)
        believed = not self._final or times_are_exact(stat, folder)
        if stat.links > 1:
            self._scanner.hard_links.setdefault(stat.inode, set()).add(path)
        if believed and self._known.seen.get(stored) == mark:
            # The agent reads its own files for the paths that they name, changed or not.
            if rule.kind != "artifact":
                self._scan.found[stored] = Found(path, rule.kind, stat, folder)
            return
        verdict: bool | None = False
        if rule.take != "all" and not self._known.holds(stored) and not self._scope.include.match(path):
            verdict = (believed and folder.base.verified.get(path) == mark) or folder.base.holds(path, stat)
        if not verdict:
            self._scan.found[stored] = Found(path, rule.kind, stat, folder, verdict is None)
        elif rule.git:
            self._add_stand_ins(folder, path)

    def _add_stand_ins(self, folder: Folder, held: str) -> None:
        for path, data in folder.base.stand_ins(held).items():
            self._scanner.stand_ins.add(path)
            known_as = posixpath.normpath(_join(folder.known_as, posixpath.relpath(path, folder.path)))
            if (stored := self._stored(known_as)) not in self._known.state.files:
                stat = Stat(S_IFREG | 0o444, len(data), 0, 0, 0, 0, 0)
                self._scan.found[stored] = Found(path, folder.rule.kind, stat, folder, stand_in=data)

    def _drop_stale_git_files(self) -> None:
        """A restore merges refs into the target's own repository, so some stored files never arrive as such.

        From then on that repository is the truth, and an old ref file must not come back beside it.
        """
        known, scanner = self._known, self._scanner
        for path, folder in scanner.folders.items() if self._has_git_folder else ():
            if folder.rule.git and path.endswith("/.git") and path not in scanner.repositories:
                scanner.repositories.add(path)
                inside = (stored for stored in known.state.files if stored.startswith(f"{folder.stored}/"))
                for stored in (s for s in inside if s not in known.seen and s not in self._scan.found):
                    if not self._is_there(path + unescape(stored[len(folder.stored) :])):
                        self._scan.unwanted.add(stored)

    def _journal(self, path: str, stored: str, stat: Stat, folder: Folder) -> None:
        """A database is stored whole and alone, so a change to its journal is a change to it."""
        if self._unmet.pop(stored, None):
            self._scan.unwanted.add(stored)
        journals, mark = self._scanner.journals, fingerprint(stat)
        if not (path.endswith("-shm") or folder.base.holds(path, stat)):
            if journals.get(path) != mark or self._final:
                self._databases.add(sqlite.database_of(path) or path)
            racy = is_racy(stat, self._context.clock.time(), self._fs.tick_ns)
            journals[path] = UNVERIFIED if racy else mark
            if racy:
                self._scan.again.add(path)

    def _visit_databases(self, tops: Collection[str]) -> None:
        journals = self._scanner.journals
        # Deleting a journal is how a transaction commits.
        for path in [path for path in journals if under(path, tops) and not self._is_there(path)]:
            del journals[path]
            self._databases.add(sqlite.database_of(path) or path)
        for path in self._databases:
            parent, name = posixpath.split(path)
            if (folder := self._scanner.folders.get(parent)) and (stat := self._fs.stat(path)):
                stored = self._stored(_join(folder.known_as, name))
                if isinstance(rule := self._judge(folder, name, path, stored, stat), Rule):
                    self._known.distrust(stored)
                    self._scan.found[stored] = Found(path, rule.kind, stat, folder)

    def _missing(
        self, folder: Folder, name: str, path: str, known_as: str, is_dir: bool, *, replaced: bool
    ) -> None:
        """Record that a path of the base is gone, with all under it. A `replaced` folder is now a file."""
        rule, checkout, base = folder.rule, folder.checkout, folder.base
        if path in self._scope.barriers or (rule.git and is_lock(path)):
            return
        if folder.stored and not replaced:
            verdict = self._scope.judge(folder.path, name, path, rule, is_dir, checkout, False)
            # Only the name of a deleted credential file is stored.
            is_credential = isinstance(verdict, LeftOut) and verdict.reason == credential(path) and not is_dir
            left_out = verdict is None or (
                isinstance(verdict, LeftOut) and not (verdict.rule or is_credential)
            )
            excluded = isinstance(verdict, LeftOut) and verdict.reason == EXCLUDED
            # Checking out another commit takes a path out of the index too. The base would bring it back.
            if left_out and (excluded or rule.kind != "artifact" or not base.tracks(path)):
                return
        stack = [(path, known_as, is_dir)]
        while stack and self._budget > 0:
            inside, known_as, is_dir = stack.pop()
            self._budget -= 1
            if rule.ignored == IGNORED and checkout and checkout.ignored(inside, is_dir):
                continue
            if not (replaced and inside == path):
                self._scan.gone[stored := self._stored(known_as)] = Gone(inside, base, True, None)
                self._unmet.pop(stored, None)
            if is_dir:
                children = base.children(inside).items()
                stack += ((_join(inside, n), _join(known_as, n), is_folder) for n, is_folder in children)
        if stack:
            self._skip(
                path, self._stored(known_as), Skip("more was deleted here than can be listed", lost=True)
            )

    def _fail(self, path: str, stored: str, error: OSError) -> None:
        self._scan.unreadable.add(stored)
        self._skip(path, stored, unreadable(error))

    def _skip(self, path: str, stored: str, skip: Skip) -> None:
        self._unmet.pop(stored, None)
        self._scan.skipped[stored] = skip
        if not skip.lost and len(self._scanner.left_out) < _MOST_LEFT_OUT:
            self._scanner.left_out.add(path)

    def _confirm_gone(self) -> None:
        """A path may be unmet because its folder was not read, so each is looked for by itself."""
        skipped, roots = self._scan.skipped, self._scope.roots
        for stored, (top, known_as) in self._unmet.items():
            outer = next(filter(None, map(skipped.get, parents(stored))), None)
            if outer and outer.lost:
                continue
            try:
                absolute = self._layout.absolute(self._context.sealer.true_name(stored))
            except DamagedError:
                continue
            path = top.rstrip("/") + absolute[len(known_as.rstrip("/")) :]
            if not within(absolute, known_as) or path in self._scanner.stand_ins:
                continue
            if not self._is_there(path):
                root = next((folder for folder in (path, *parents(path), "/") if folder in roots), "")
                stands = root in self._present_roots or (root != top and root != path)
                self._scan.gone[stored] = Gone(path, NOTHING, False, roots.get(root) if stands else None)
            elif stored not in self._known.state.files or (outer and outer.reason == EXCLUDED):
                self._scan.unwanted.add(stored)

    def _is_there(self, path: str) -> bool:
        """True unless it is known to be gone. A symlink may have taken the place of a folder above it."""
        folder = posixpath.dirname(path)
        if path in self._scanner.stand_ins:
            return True
        try:
            if folder not in self._exists:
                self._exists[folder] = (
                    self._fs.resolve(folder) == folder and self._fs.stat(folder) is not None
                )
            return self._exists[folder] and self._fs.stat(path) is not None
        except OSError:
            return True

    def _watch_towards(self, folder: str) -> bool:
        """Whether a folder exists. As much of it as does is watched, to learn when the rest comes."""
        if folder in self._scanner.watched_towards:
            return True
        for path in ("/", *reversed(list(parents(folder))), folder):
            if path not in self._exists:
                self._exists[path] = path == "/" or self._fs.stat(path) is not None
                if self._exists[path]:
                    self._context.watch(path, bulk=False)
            if not self._exists[path]:
                return False
        self._scanner.watched_towards.add(folder)
        return True


def _join(folder: str, name: str) -> str:
    return f"{folder.rstrip('/')}/{name}"
