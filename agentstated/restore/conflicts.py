"""Judging each of the target's own files: it is replaced only on evidence that it exists elsewhere too."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from stat import S_IFMT, S_IMODE, S_ISLNK, S_ISREG

from agentstated.agents.base import Agent
from agentstated.archive.layout import Layout
from agentstated.archive.state import State
from agentstated.errors import EngineError
from agentstated.fs.base import Filesystem
from agentstated.fs.write_steps import safe_mode
from agentstated.redact.credential_files import credential, is_private_key
from agentstated.restore.git.reconcile import Repositories
from agentstated.restore.options import RestoreOptions
from agentstated.restore.plan import Verdict, is_folder
from agentstated.restore.target import TargetItem, on_host
from agentstated.restore.versions import Versions
from agentstated.runtimes.container import Container
from agentstated.settings import DAY, MIB

# A swept file that is older than this is written again, so that it gets a fresh time.
_STALE_NS = 7 * DAY * 10**9
_KEY_HEAD = 16 << 10


@dataclass(frozen=True)
class Classifier:
    versions: Versions
    # The state to be restored, then any that the target is thought to be at.
    states: Sequence[State]
    repositories: Repositories
    agent: Agent
    container: Container
    fs: Filesystem
    image: Callable[[], Filesystem | None]
    layout: Layout
    options: RestoreOptions
    # An earlier moment was asked for, so a transcript may get shorter.
    goes_back: bool

    def classify(self, items: Mapping[str, TargetItem]) -> dict[str, Verdict]:
        """A verdict on each item that found something other than a folder."""
        verdicts: dict[str, Verdict] = {}
        undecided = []
        for path, item in items.items():
            if item.found and not is_folder(item):
                if verdict := self._without_history(item):
                    verdicts[path] = verdict
                else:
                    undecided.append(item)
        held = self.versions.in_history(undecided)
        for item in undecided:
            if item.path in held:
                verdicts[item.path] = Verdict.EXPENDABLE
            elif self.repositories.is_incidental(item):
                verdicts[item.path] = Verdict.EQUIVALENT
            else:
                verdicts[item.path] = Verdict.PRECIOUS
        for path, verdict in verdicts.items():
            if verdict is Verdict.PRECIOUS and self.options.force and not self._may_be_saved(items[path]):
                verdicts[path] = Verdict.UNSAVABLE
        if not self.options.additive:
            verdicts |= dict.fromkeys(self._unlinked(items, verdicts), Verdict.EXPENDABLE)
        return verdicts

    def _without_history(self, item: TargetItem) -> Verdict | None:
        """The cheap tests come first."""
        if item.entry and (ruling := self.repositories.ruling(item)):
            return ruling
        likeness = self.versions.likeness(item)
        untouchable = self.options.additive or self.repositories.guards(item)
        if likeness != "different":
            flawed = likeness == "masked" or (likeness == "same" and self._has_wrong_attributes(item))
            return Verdict.EXPENDABLE if flawed and not untouchable else Verdict.SAME
        if item.entry and item.entry.inherited and self.versions.is_ahead(item):
            return Verdict.EQUIVALENT
        # An additive restore deletes nothing but memory.
        is_memory = item.entry is None or item.entry.kind == "memory"
        if self.options.additive and is_memory:
            return Verdict.EXPENDABLE if self._is_the_images(item) else Verdict.PRECIOUS
        if untouchable or (not self.goes_back and self.versions.is_ahead(item)):
            return Verdict.PRECIOUS
        if _is_unfinished(item) or any(self.versions.in_state(item, state) for state in self.states):
            return Verdict.EXPENDABLE
        # The shared-memory file is only an index of the log.
        logs = (side for side in item.side_files if side.found and side.found.size)
        parts = (item, *(side for side in logs if not side.path.endswith("-shm")))
        if all(self.repositories.is_clean(part) or self._is_the_images(part) for part in parts):
            return Verdict.EXPENDABLE
        return None

    def _is_the_images(self, item: TargetItem) -> bool:
        try:
            image, found = self.image(), item.found
            theirs = image and image.stat(item.path)
            if not (image and theirs and found and S_IFMT(theirs.mode) == S_IFMT(found.mode)):
                return False
            if S_ISLNK(found.mode):
                return image.readlink(item.path) == self.fs.readlink(item.path)
            if not S_ISREG(found.mode) or theirs.size != found.size:
                return False
            with image.open(item.path) as first, self.fs.open(item.path) as second:
                return all(first.read(at, MIB) == second.read(at, MIB) for at in range(0, found.size, MIB))
        except (OSError, EngineError):
            # No evidence, so the file stays and is reported as a conflict.
            return False

    def _has_wrong_attributes(self, item: TargetItem) -> bool:
        """The bytes are right, but the mode, the owner or the age is not."""
        entry, found, uid = item.entry, item.found, self.layout.uid
        if not (entry and found and entry.type == "file"):
            return False
        if self.agent.is_swept(item.stored) and time.time_ns() - found.mtime_ns > _STALE_NS:
            return True
        if uid and (found.uid != uid or not self.fs.knows_owners) and not on_host(self.container, item.path):
            return True
        return safe_mode(found.mode, False) != safe_mode(entry.mode, False)

    def _unlinked(self, items: Mapping[str, TargetItem], verdicts: Mapping[str, Verdict]) -> list[str]:
        """The files with the right bytes that must be written again all the same, to become one inode."""
        groups: dict[str, list[TargetItem]] = {}
        for item in items.values():
            if item.entry and item.entry.hard_link:
                groups.setdefault(item.entry.hard_link, []).append(item)
        paths = []
        for group in groups.values():
            same = [item for item in group if verdicts.get(item.path) is Verdict.SAME]
            inodes = {item.found.inode for item in same if item.found}
            if len(group) > 1 and (len(same) < len(group) or len(inodes) > 1 or 0 in inodes):
                free = (item for item in same if not self.repositories.guards(item))
                paths += [item.path for item in free if self.versions.likeness(item) == "same"]
        return paths

    def _may_be_saved(self, item: TargetItem) -> bool:
        if not item.found or S_ISLNK(item.found.mode):
            return True
        if not S_ISREG(item.found.mode) or credential(item.path):
            return False
        head = self.fs.read(item.path, _KEY_HEAD)
        return not (head is None or is_private_key(head))


def _is_unfinished(item: TargetItem) -> bool:
    """What a restore leaves if it is killed between creating a file and filling it."""
    return bool(item.found and S_ISREG(item.found.mode) and not (item.found.size or S_IMODE(item.found.mode)))
