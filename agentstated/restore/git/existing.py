"""Restoring onto a repository that the target already has."""

import hashlib
import os
import re
from contextlib import suppress
from functools import cached_property
from io import BytesIO
from stat import S_ISLNK

from agentstated.archive.layout import Layout
from agentstated.archive.names import escape_id
from agentstated.archive.state import State
from agentstated.fs.base import Filesystem
from agentstated.git.checkout import Checkout
from agentstated.git.history import History
from agentstated.git.parsing import UnreadableError, object_id
from agentstated.paths import parents, within
from agentstated.redact.credential_files import scrub_git_config
from agentstated.restore.git.saved import SavedRepository, logged
from agentstated.restore.options import RestoreOptions, RestoreReport
from agentstated.restore.plan import Standing, is_folder
from agentstated.restore.target import TargetItem, TargetScan
from agentstated.settings import MIB

_OBJECT = re.compile(r"objects/(?:[0-9a-f]{2}(?:/[0-9a-f]+)?|pack(?:/pack-[0-9a-f]+\.\w+)?)|lfs/objects/.*")
Tracked = dict[str, tuple[int, str]]
_KEPT_ASIDE = "refs/agentstated/"


class Repository:
    def __init__(
        self,
        checkout: Checkout,
        saved: SavedRepository,
        state: State,
        layout: Layout,
        base: str,
        fs: Filesystem,
        survey: TargetScan,
        options: RestoreOptions,
    ) -> None:
        """`base` is the commit that the session started from in this checkout, if that is known."""
        self.checkout, self._saved, self._base = checkout, saved, base
        self._fs, self._survey, self._options = fs, survey, options
        self._state, self._layout = state, layout
        self._head, self._refs = (
            checkout.head(),
            {n: k for n, k in checkout.refs.values().items() if n != "HEAD" and object_id(k)},
        )
        # The start of the names of this work tree's own HEAD and index.
        self._own = saved.name(f"{checkout.git_dir}/")
        self._pushed = {key for name, key in self._refs.items() if name.startswith("refs/remotes/")}
        self.moved_on = not options.force and self._has_moved_on()

    def _has_moved_on(self) -> bool:
        saved = self._saved
        if any(
            self._is_only_here(name) for name in saved.refs if name.startswith(("refs/heads/", "refs/stash"))
        ):
            return True
        visited = logged(saved.text(f"{self._own}logs/HEAD"))
        stations = {self._base, saved.head(f"{self._own}HEAD")} - {""}
        if not self._head or not stations or self._head in stations:
            return False
        if self._head not in visited or self._saved_index is None:
            return True
        # The source was at this commit once. That will do if the session holds all that changed since.
        top = self.checkout.top.rstrip("/")
        changed = (name for name, file in self._saved_index.items() if self._committed.get(name) != file)
        return not all(self._accounts_for(f"{top}/{name}") for name in changed)

    def _accounts_for(self, path: str) -> bool:
        """Whether the session holds the path, or says why it does not."""
        state, stored = self._state, self._layout.stored(path)
        if stored in state.files or stored in state.deleted:
            return True
        return any(place in state.skipped for place in parents(f"{stored}/"))

    def _is_only_here(self, ref: str) -> bool:
        key = self._refs.get(ref)
        return bool(key) and key != self._base and key not in self._saved.commits and key not in self._pushed

    def adjust(self, items: dict[str, TargetItem], report: RestoreReport) -> None:
        saved, layout = self._saved, self._layout
        aside = self.moved_on or self._options.additive
        for path, item in saved.items.items():
            name = saved.name(path)
            if name.startswith("objects/") or _OBJECT.fullmatch(name):
                # Objects are only ever added, and the summaries of ours would hide the target's.
                wanted = bool(item.entry and _OBJECT.fullmatch(name))
            elif aside:
                wanted = name.startswith("worktrees/") and not item.found and not self._own
            else:
                wanted = bool(item.entry) or name not in saved.refs
            if not wanted:
                items.pop(path, None)

        def point(ref: str, key: str) -> None:
            path, found = self._survey.look(f"{saved.folder}/{ref}")
            items[path] = TargetItem(path, layout.stored(path), None, found).holding(f"{key}\n".encode())

        for ref, key in saved.refs.items():
            if aside:
                if ref in saved.worktree_branches and ref not in self._refs and not self._own:
                    point(ref, key)
            elif ref.startswith("refs/remotes/") and self._refs.get(ref, key) not in saved.commits:
                # The target has fetched since.
                items.pop(f"{saved.folder}/{ref}", None)
            elif self._refs.get(ref) != key and f"{saved.folder}/{ref}" not in items:
                # The target's packed-refs may stay, and a loose ref of its own would win anyway.
                point(ref, key)
        if not aside:
            self._add_deletions(items)
            return
        tips = {
            ref.removeprefix("refs/"): key
            for ref, key in saved.refs.items()
            if ref.startswith(("refs/heads/", "refs/tags/", "refs/stash")) and self._refs.get(ref) != key
        }
        if (head := saved.head(f"{self._own}HEAD")) and head != self._head:
            tips["HEAD"] = head
        prefix = f"{_KEPT_ASIDE}{escape_id(report.session)}/"
        for name, key in tips.items():
            point(prefix + name, key)
        if self.moved_on or tips:
            where = f"; the saved commits are under {prefix}" if tips else ""
            why = "has moved on since the session" if self.moved_on else "was there already"
            report.notes.append(
                f"the checkout at {self.checkout.top} {why}, so nothing in it is overwritten{where}"
            )

    def _add_deletions(self, items: dict[str, TargetItem]) -> None:
        """Delete the clone's files that the source no longer had, where capture could not see them go."""
        if self._saved_index is None:
            return
        # Git writes its sample hooks when it makes a repository, and capture takes them only if they are new.
        whole = (
            any(path.endswith(".sample") and i.entry for path, i in self._saved.items.items())
            and not self._own
        )
        layout = self._layout
        top = self.checkout.top.rstrip("/")
        for name in self._committed:
            path = f"{top}/{name}"
            if path in items or (name in self._saved_index and not whole):
                continue
            if self._accounts_for(path):
                continue
            real, found = self._survey.look(path)
            item = TargetItem(path, layout.stored(path), None, found)
            if real == path and within(path, layout.anchors.get("work") or top) and self.is_clean(item):
                items[path] = item

    def ruling(self, item: TargetItem) -> Standing | None:
        if not item.path.startswith(f"{self.checkout.common}/"):
            return None
        name, saved = self._saved.name(item.path), self._saved
        if _OBJECT.fullmatch(name):
            return Standing.SAME
        if name == f"{self._own}index" and self._index == self._saved_index is not None:
            return Standing.SAME
        ours, theirs = item.data or saved.data(name), self._fs.read(item.path, 16 * MIB)
        if not item.entry or theirs is None or ours == theirs:
            return None
        if name.startswith(_KEPT_ASIDE):
            return Standing.EXPENDABLE if theirs.decode("latin-1").strip() in saved.commits else None
        if name == "config" and scrub_git_config(theirs) != theirs:
            # It may be the only place where the target keeps its credentials.
            return Standing.EQUIVALENT
        return Standing.EXPENDABLE if self._adds_nothing(name, ours or b"", theirs) else None

    def _adds_nothing(self, name: str, ours: bytes, theirs: bytes) -> bool:
        """Whether the target's file holds no work of its own, as in a fresh clone."""
        known = {self._base, *self._saved.commits, *self._pushed}
        if name == f"{self._own}HEAD":
            return theirs.startswith(b"ref: ") or self._head in known
        if name == f"{self._own}index":
            return self._index == self._committed
        if name in self._refs:
            return not self._is_only_here(name)
        if name.startswith(("logs/", f"{self._own}logs/")):
            return known.issuperset(logged(os.fsdecode(theirs)))
        if name in ("config", "info/exclude", "packed-refs"):
            return {line for line in theirs.splitlines() if not line.startswith(b"#")} <= {*ours.splitlines()}
        return False

    def is_incidental(self, item: TargetItem) -> bool:
        if not item.path.startswith(f"{self.checkout.common}/"):
            return False
        name = self._saved.name(item.path)
        is_work = name.startswith(("refs/", "hooks/")) and not name.startswith("refs/remotes/")
        return not is_work and name not in (f"{self._own}HEAD", f"{self._own}index")

    def is_clean(self, item: TargetItem) -> bool:
        """Whether the target's file is as its checked-out commit has it, so that git can bring it back."""
        committed = self._committed.get(item.path[len(self.checkout.top) :].lstrip("/"))
        if not (committed and item.found) or is_folder(item):
            return False
        blob = hashlib.new("sha1" if len(committed[1]) == 40 else "sha256", usedforsecurity=False)
        with suppress(OSError):
            if S_ISLNK(item.found.mode):
                target = os.fsencode(self._fs.readlink(item.path))
                blob.update(b"blob %d\0%s" % (len(target), target))
            else:
                with self._fs.open(item.path) as file:
                    blob.update(b"blob %d\0" % file.stat.size)
                    for offset in range(0, file.stat.size, MIB):
                        blob.update(file.read(offset, MIB))
        return blob.hexdigest() == committed[1]

    @cached_property
    def _committed(self) -> Tracked:
        try:
            changes = History(self.checkout.objects).changes("", self._head)
            return {path: new for path, _, new in changes if new and new.mode != 0o40000}
        except UnreadableError:
            return {}

    @cached_property
    def _saved_index(self) -> Tracked | None:
        data = self._saved.data(f"{self._own}index")
        if not data:
            return None
        from dulwich.index import read_index

        return {os.fsdecode(e.name): (e.mode, e.sha.decode()) for e in read_index(BytesIO(data))}

    @cached_property
    def _index(self) -> Tracked:
        return {path: (entry.mode, entry.id) for path, entry in self.checkout.index or ()}
