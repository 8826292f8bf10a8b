"""A git folder as the session stored it."""

import os
import re
from collections.abc import Iterable
from functools import cached_property
from itertools import islice

from agentstated.archive.content import packing_order
from agentstated.archive.session import Session
from agentstated.archive.state import State
from agentstated.fs.base import Filesystem
from agentstated.git.checkout import Checkout
from agentstated.git.history import History
from agentstated.git.parsing import UnreadableError, object_id
from agentstated.restore.target import TargetItem

_MAX_READ = 64 << 20
_LOGGED = re.compile(r"(?m)^([0-9a-f]{40,64}) ([0-9a-f]{40,64}) ")


def logged(reflog: str) -> list[str]:
    """The commits in a reflog, oldest first."""
    return [key for pair in _LOGGED.findall(reflog) for key in pair if key.strip("0")]


class Contents:
    """The bytes of small stored files."""

    def __init__(self, session: Session, state: State) -> None:
        self._session, self._state = session, state

    def read(self, items: Iterable[TargetItem]) -> dict[str, bytes]:
        """By path. What is no file, is thinned or would not fit in memory is left out."""
        state, room = self._state, _MAX_READ
        files = []
        for item in items:
            if item.entry and item.entry.type == "file" and not state.thinned(item.entry):
                size = sum(size for _, size in item.entry.pieces)
                if size <= room:
                    room -= size
                    files.append((item.path, item.entry))
        files.sort(key=lambda file: packing_order(file[1], state.places))
        pieces = self._session.read(state, (piece for _, entry in files for piece in entry.pieces))
        return {path: b"".join(islice(pieces, len(entry.pieces))) for path, entry in files}

    def texts(self, items: Iterable[TargetItem]) -> dict[str, str]:
        return {path: os.fsdecode(data) for path, data in self.read(items).items()}


class SavedRepository:
    def __init__(self, folder: str, items: dict[str, TargetItem], contents: Contents) -> None:
        self.folder, self.items, self._contents = folder, items, contents

    def name(self, path: str) -> str:
        return path[len(self.folder) + 1 :]

    @cached_property
    def _files(self) -> dict[str, bytes]:
        """All but the objects, by name, in one read."""
        wanted = (
            item for path, item in self.items.items() if not re.search("(?:^|/)objects/", self.name(path))
        )
        return {self.name(path): data for path, data in self._contents.read(wanted).items()}

    def data(self, name: str) -> bytes | None:
        return self._files.get(name)

    def text(self, name: str) -> str:
        return os.fsdecode(self._files.get(name, b""))

    @cached_property
    def refs(self) -> dict[str, str]:
        loose = {name: object_id(self.text(name).strip()) for name in self._files if name.startswith("refs/")}
        refs = {
            n: k for k, n in re.findall(r"(?m)^([0-9a-f]{40,64}) (refs/\S+)$", self.text("packed-refs"))
        } | loose
        # A packed name becomes a path.
        return {name: key for name, key in refs.items() if key and not re.search(r"/\.|//|\0|/$", name)}

    def head(self, name: str) -> str:
        """The commit of the HEAD file with this name, where the session holds it."""
        value = self.text(name).strip()
        return self.refs.get(value.removeprefix("ref: "), object_id(value))

    @cached_property
    def worktree_branches(self) -> set[str]:
        heads = (name for name in self._files if re.fullmatch("worktrees/[^/]+/HEAD", name))
        return {self.text(name).strip().removeprefix("ref: ") for name in heads}

    @cached_property
    def commits(self) -> set[str]:
        """Those that a ref names, or once did."""
        logs = (self.text(name) for name in self._files if "logs/" in name)
        return {*self.refs.values(), *(key for log in logs for key in logged(log))}

    def fault(self, fs: Filesystem) -> str | None:
        """What the repository lacks, now that it is restored."""
        advice = "restore into a clone of the same repository, or run `git fetch --refetch` here"
        if fs.read(f"{self.folder}/HEAD", 1) is None:
            return "the session holds only what changed in this repository: restore it into a clone"
        if fs.read(f"{self.folder}/objects/info/alternates", 1):
            return None
        # Through Docker, each loose object would cost calls of its own.
        fs.expect_tree(f"{self.folder}/objects", ())
        checkout = Checkout(fs, self.folder, self.folder)
        tips = {
            key for name, key in self.refs.items() if not name.startswith(("refs/tags/", "refs/remotes/"))
        }
        try:
            missing = History(checkout.objects).first_missing({*tips, self.head("HEAD")} - {""})
        except UnreadableError:
            # Too large or too odd to judge, which is no sign of a fault.
            return None
        return f"git object {missing[:12]} is missing: {advice}" if missing else None
