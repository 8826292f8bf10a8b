"""Walks over commits and trees, each with a bound on its work."""

import heapq
import re
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from stat import S_ISDIR

from agentstated.git.objects import SUBMODULE, Commit, GitObjects, TreeEntry
from agentstated.git.parsing import MAX_PATH, Budget, UnreadableError

# In bytes read or inflated. A step costs at least `_STEP`, so a walk has at most 250,000 of them.
MAX_WORK = 1 << 30
_STEP = 4096
_ENTRY = 256
_CHECKED_COMMITS = 200
_MADE = re.compile(rb"\n(?:committer|tagger) [^\n>]*+> (\d{1,18})")


class History:
    """Make one for each question. Each method may raise `UnreadableError`."""

    def __init__(self, objects: GitObjects, limit: int = MAX_WORK) -> None:
        self._objects, self._work = objects, objects.work
        self._budget = Budget(limit, "the history")
        self._commits: dict[str, Commit] = {}

    def commit(self, key: str) -> Commit:
        if key not in self._commits:
            self._commits[key] = self._objects.commit(key)
            self._spend(_STEP + _ENTRY * len(self._commits[key].parents))
        return self._commits[key]

    def tree(self, key: str) -> dict[str, TreeEntry]:
        entries = self._objects.tree(key)
        self._spend(_STEP + _ENTRY * len(entries))
        return entries

    def peel(self, key: str) -> Iterator[tuple[bytes, str]]:
        """The type and id of an object, and then of what it names for as long as it is a tag."""
        kind = b"tag"
        while kind == b"tag":
            kind, data = self._objects.read(key)
            self._spend(_STEP)
            yield kind, key
            key = _tagged(data, key)

    def time_of(self, key: str) -> int:
        """When a commit or a tag was made, or 0."""
        found = _MADE.search(self._objects.read(key).data)
        self._spend(_STEP)
        return int(found[1]) if found else 0

    def commits_among(self, keys: Iterable[str]) -> set[str]:
        """The commits that the objects are or name, less those that the repository lacks."""
        present = filter(self._objects.has, set(keys))
        return {target for key in present for kind, target in self.peel(key) if kind == b"commit"}

    def beyond(self, tips: Collection[str], known: Collection[str]) -> set[str]:
        """The commits that `tips` reach and `known` do not. Wrong clocks can add a few, but drop none."""
        is_known = dict.fromkeys(tips, False) | dict.fromkeys(known, True)
        open_tips = {key for key in tips if not is_known[key]}
        if not open_tips:
            return set()
        # Newest first, as git walks, and known commits first within one second.
        queue = sorted((-self.commit(key).time, not reached, key) for key, reached in is_known.items())
        while open_tips:
            key = heapq.heappop(queue)[2]
            open_tips.discard(key)
            for parent in self.commit(key).parents:
                if is_known[key] and parent not in is_known and not self._objects.has(parent):
                    # A restore knows of commits whose history is not at hand.
                    continue
                if parent not in is_known or (is_known[key] and not is_known[parent]):
                    is_known[parent] = is_known[key]
                    heapq.heappush(queue, (-self.commit(parent).time, not is_known[key], parent))
                    if not is_known[parent]:
                        open_tips.add(parent)
        return {key for key, reached in is_known.items() if not reached}

    def newest_known(self, tip: str, known: Collection[str]) -> str:
        """The newest commit that both `tip` and `known` reach, or nothing."""
        local = self.beyond([tip], known)
        if tip not in local:
            return tip
        boundary = {parent for key in local for parent in self.commit(key).parents} - local
        # Within one second, only ancestry tells which is newer.
        newest = self.beyond(boundary, {parent for key in boundary for parent in self.commit(key).parents})
        return max(newest, key=lambda key: (self.commit(key).time, key), default="")

    def newest_before(self, tip: str, time_ns: int) -> str:
        """The newest first-parent ancestor committed before that time, or nothing."""
        while (commit := self.commit(tip)).time * 1_000_000_000 >= time_ns:
            self._spend(_STEP)
            if not commit.parents:
                return ""
            tip = commit.parents[0]
        return tip

    def objects_beyond(self, tips: Collection[str], known: Collection[str]) -> dict[str, bytes]:
        """The type of each object that `tips` reach and the commits `known` do not, and of a few more."""
        found = {target: kind for key in tips for kind, target in self.peel(key)}
        commits = {key for key, kind in found.items() if kind == b"commit"}
        pending: list[tuple[str, list[str]]] = [(key, []) for key, kind in found.items() if kind == b"tree"]
        found = {key: kind for key, kind in found.items() if kind in (b"tag", b"blob")}
        for key in self.beyond(commits, known):
            found[key], commit = b"commit", self.commit(key)
            pending.append((commit.tree, [self.commit(parent).tree for parent in commit.parents]))
        # A tree that comes back after a revert is compared with each of its predecessors.
        compared = set()
        while pending:
            tree, before = pending.pop()
            if tree in before or (tree, *before) in compared:
                continue
            compared.add((tree, *before))
            found[tree] = b"tree"
            earlier = [self.tree(key) for key in before]
            for name, entry in self.tree(tree).items():
                versions = [entries[name] for entries in earlier if name in entries]
                self._budget.spend(8 * len(earlier))
                if entry in versions or entry.mode == SUBMODULE:
                    continue
                self._budget.spend(_STEP // 2)
                if S_ISDIR(entry.mode):
                    pending.append((entry.id, [old.id for old in versions if S_ISDIR(old.mode)]))
                else:
                    found[entry.id] = b"blob"
        return found

    def changes(self, old: str, new: str) -> Iterator[tuple[str, TreeEntry | None, TreeEntry | None]]:
        """Each path that differs between two commits, folders included. An empty id stands for no files."""
        pending = [("", old and self.commit(old).tree, new and self.commit(new).tree)]
        while pending:
            folder, *trees = pending.pop()
            if len(folder) > MAX_PATH:
                raise UnreadableError(f"a tree has a path of over {MAX_PATH:,} bytes")
            before, after = (self.tree(key) if key else {} for key in trees)
            for name in before | after:
                pair = before.get(name), after.get(name)
                if pair[0] != pair[1]:
                    self._budget.spend(_STEP // 4 + 8 * len(folder))
                    yield folder + name, *pair
                    first, second = (entry.id if entry and S_ISDIR(entry.mode) else "" for entry in pair)
                    if first or second:
                        pending.append((f"{folder}{name}/", first, second))

    def first_missing(
        self, tips: Collection[str], is_whole: Callable[[str], bool] | None = None
    ) -> str | None:
        """A commit near the tips, or its tree, that the repository lacks. It stops at whole commits."""
        pending, seen = deque(tips), set(tips)
        for _ in range(len(tips) + _CHECKED_COMMITS):
            if not pending:
                break
            key = pending.popleft()
            if is_whole and is_whole(key):
                continue
            if not self._objects.has(key):
                return key
            kind, data = self._objects.read(key)
            named: tuple[str, ...] = (_tagged(data, key),) if kind == b"tag" else ()
            if kind == b"commit":
                _, tree, named = self.commit(key)
                if not self._objects.has(tree):
                    return tree
            pending += (other for other in named if other not in seen)
            seen.update(named)
        return None

    def _spend(self, least: int) -> None:
        self._budget.spend(max(least, self._objects.work - self._work))
        self._work = self._objects.work


def _tagged(tag: bytes, key: str) -> str:
    return tag.removeprefix(b"object ")[: len(key)].decode("latin-1")
