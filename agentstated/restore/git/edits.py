"""The changes that git's rules make to the list of paths to be restored."""

import time
from dataclasses import dataclass, field

from agentstated.archive.layout import Layout
from agentstated.archive.records import Entry
from agentstated.restore.plan import Verdict
from agentstated.restore.target import TargetItem, TargetScan


@dataclass
class Edits:
    items: dict[str, TargetItem]
    scan: TargetScan
    layout: Layout
    # On the target's files, where git's meaning settles it.
    verdicts: dict[str, Verdict] = field(default_factory=dict)

    def item(self, path: str) -> TargetItem:
        """The path's item, or one that would delete it."""
        real, found = self.scan.look(path)
        return self.items.get(real) or TargetItem(real, self.layout.stored(path), None, found)

    def write(self, path: str, data: bytes) -> None:
        """Replace one of git's own files, with content that includes all that the target's is worth."""
        item = self.item(path)
        if not item.entry:
            item = item._replace(entry=Entry("artifact", 0o644, time.time_ns()))
        self.items[item.path] = item.holding(data)
        self.verdicts[item.path] = Verdict.EXPENDABLE

    def delete(self, path: str) -> None:
        item = self.item(path)
        self.keep(item.path)
        if item.found:
            self.items[item.path] = item._replace(entry=None)
            self.verdicts[item.path] = Verdict.EXPENDABLE

    def keep(self, path: str) -> None:
        """Leave the path as the target has it."""
        self.items.pop(path, None)

    def replace_with_folder(self, path: str) -> None:
        item = self.item(path)
        self.items[item.path] = item._replace(entry=Entry("artifact", 0o755, time.time_ns(), "dir"))
