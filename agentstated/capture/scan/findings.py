"""What a scan reports."""

from dataclasses import dataclass, field
from stat import S_ISDIR
from typing import NamedTuple

from msgspec import Struct

from agentstated.archive import records
from agentstated.archive.records import Kind, Skip
from agentstated.capture.scan.bases import Base
from agentstated.capture.scan.scope import Root, Rule
from agentstated.fs.base import Stat
from agentstated.git.checkout import Checkout


class Folder(NamedTuple):
    """A folder, with what holds for its entries."""

    path: str
    # The path under which it is stored, and that path's stored form.
    known_as: str
    stored: str
    rule: Rule
    base: Base
    checkout: Checkout | None
    on_tmpfs: bool


class Found(Struct, frozen=True):
    """A path that may differ from what the session has."""

    path: str
    kind: Kind
    stat: Stat
    folder: Folder
    # The base may hold it: that takes reading both.
    may_be_base: bool = False
    # The content of a file that stands in for part of another, and is not in the container.
    stand_in: bytes | None = None

    @property
    def times_are_exact(self) -> bool:
        return times_are_exact(self.stat, self.folder)


class Gone(NamedTuple):
    """A path of the session or of the base that the container lacks."""

    path: str
    base: Base
    in_base: bool
    # The root that it lay under, if that still exists.
    root: Root | None


@dataclass
class Scan:
    """The maps are keyed by stored path."""

    found: dict[str, Found] = field(default_factory=dict)
    gone: dict[str, Gone] = field(default_factory=dict)
    skipped: dict[str, Skip] = field(default_factory=dict)
    # Those of the skipped paths that gave an error.
    unreadable: set[str] = field(default_factory=set)
    # Paths that the session has, which are there but no longer wanted.
    unwanted: set[str] = field(default_factory=set)
    bases: dict[str, records.Base] = field(default_factory=dict)
    # Real paths: files to learn credentials from, and paths to look at again shortly.
    credentials: dict[str, Found] = field(default_factory=dict)
    again: set[str] = field(default_factory=set)
    # A folder has become a checkout, which may change the scope.
    new_checkout: bool = False


def times_are_exact(stat: Stat, folder: Folder) -> bool:
    """Whether every change shows in the stat. A write through a memory map on a tmpfs moves no time."""
    return S_ISDIR(stat.mode) or (stat.ctime_ns != 0 and not folder.on_tmpfs)


def unreadable(error: OSError) -> Skip:
    return Skip(f"it could not be read: {error.strerror or 'unknown cause'}", lost=True)
