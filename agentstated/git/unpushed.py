"""Which of a repository's objects a fresh clone could lack."""

import zlib
from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import cached_property

from agentstated.git.attributes import lfs_pointer
from agentstated.git.history import MAX_WORK, History
from agentstated.git.objects import GitObjects
from agentstated.git.parsing import Budget, UnreadableError

_MAX_LFS_POINTER = 1024
# The most that is copied out of packs, in objects and in bytes.
_MAX_COPIES, _MAX_COPIED = 5000, 16 << 20
# Git does not record which tags a remote has, so each is followed back to a remote's branch.
_MAX_TRACED_TAGS = 200
_MAX_TAG_WORK = MAX_WORK // 8


class TaggedObjects:
    """The objects that only tags reach. An old tag takes a long walk, so the last answer is kept."""

    def __init__(self) -> None:
        self._tags: Collection[str] = frozenset()
        self._pushed: Collection[str] = frozenset()
        self._found: dict[str, bytes] = {}

    def find(self, objects: GitObjects, tags: set[str], pushed: set[str], since: int) -> dict[str, bytes]:
        """If there are too many to trace, the tags from before the time `since` are taken to be pushed."""
        with suppress(UnreadableError):
            # The answer holds until a remote drops a commit.
            if tags == self._tags and not History(objects).beyond(self._pushed, pushed):
                return self._found
        found = None
        if len(tags) <= _MAX_TRACED_TAGS:
            with suppress(UnreadableError):
                found = History(objects, _MAX_TAG_WORK).objects_beyond(tags, pushed)
        if found is None:
            history = History(objects)
            found = history.objects_beyond({tag for tag in tags if history.time_of(tag) >= since}, pushed)
        self._tags, self._pushed, self._found = tags, pushed, found
        return found


class Unpushed:
    def __init__(self, objects: GitObjects, common: str, kinds: Mapping[str, bytes]) -> None:
        """`kinds` has the type of each object. Raises `UnreadableError`."""
        self._objects, self._common, self._kinds = objects, common, kinds
        # By pack, without its extension, the unpushed objects of which there is no loose copy.
        self.packs: dict[str, list[str]] = {}
        for key in kinds:
            if pack := objects.pack_of(key):
                self.packs.setdefault(pack, []).append(key)

    @cached_property
    def copies(self) -> dict[str, dict[str, bytes]]:
        """For each pack that mostly holds pushed history, loose objects that stand in for it, by path."""
        copies: dict[str, dict[str, bytes]] = {}
        count, size = Budget(_MAX_COPIES, "the copy"), Budget(_MAX_COPIED, "the copy")
        for pack, keys in self.packs.items():
            # A pack that is not copied is stored whole.
            with suppress(UnreadableError):
                if 2 * len(keys) <= self._objects.count(pack):
                    count.spend(len(keys))
                    copies[pack] = dict(self._loose_copy(key, size) for key in keys)
        return copies

    @cached_property
    def lfs_files(self) -> set[str]:
        """Their paths in the git folder."""
        paths = set()
        for key in (key for key, kind in self._kinds.items() if kind == b"blob"):
            # Most blobs are too large to be pointers.
            with suppress(UnreadableError):
                if pointer := lfs_pointer(self._objects.read(key, _MAX_LFS_POINTER).data):
                    paths.add(pointer.path)
        return paths

    def _loose_copy(self, key: str, budget: Budget) -> tuple[str, bytes]:
        kind, data = self._objects.read(key)
        budget.spend(len(data))
        return f"{self._common}/objects/{key[:2]}/{key[2:]}", zlib.compress(
            b"%s %d\0%s" % (kind, len(data), data)
        )
