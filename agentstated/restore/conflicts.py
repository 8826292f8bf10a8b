"""Finding out what each of the target's own files is worth."""

import time
from collections.abc import Mapping
from stat import S_IMODE, S_ISLNK, S_ISREG
from typing import TYPE_CHECKING

from agentstated.archive.layout import Layout
from agentstated.fs.base import Filesystem
from agentstated.redact.credential_files import credential, is_private_key
from agentstated.restore.options import RestoreOptions
from agentstated.restore.plan import Standing, is_folder
from agentstated.restore.target import TargetItem
from agentstated.restore.versions import Versions
from agentstated.restore.writes import is_claudes, on_host
from agentstated.runtimes.container import Container
from agentstated.settings import DAY

if TYPE_CHECKING:
    from agentstated.restore.git.reconcile import Repositories

_STALE_NS = 7 * DAY * 10**9
_KEY_HEAD = 16 << 10


def standings(
    items: Mapping[str, TargetItem],
    versions: Versions,
    repositories: "Repositories",
    container: Container,
    fs: Filesystem,
    layout: Layout,
    options: RestoreOptions,
) -> dict[str, Standing]:
    """The cheap tests come first: history is read only for what they leave open."""
    found: dict[str, Standing] = {}
    open_items = []
    for path, item in items.items():
        if not item.found or is_folder(item):
            continue
        if ruling := repositories.ruling(item):
            found[path] = ruling
        elif (likeness := versions.likeness(item)) != "different":
            redo = likeness == "same" and not options.additive and _needs_dressing(item, container, layout)
            found[path] = Standing.EXPENDABLE if redo and not repositories.guards(item) else Standing.SAME
        elif options.additive or repositories.guards(item):
            found[path] = Standing.PRECIOUS
        elif _from_image(item, container) or versions.is_start(item) or repositories.is_clean(item):
            found[path] = Standing.EXPENDABLE
        else:
            open_items.append(item)
    held = versions.in_history(open_items)
    for item in open_items:
        unheld = Standing.EQUIVALENT if repositories.is_incidental(item) else Standing.PRECIOUS
        found[item.path] = Standing.EXPENDABLE if item.path in held else unheld
    for path, standing in found.items():
        if standing is Standing.PRECIOUS and options.force and not _may_be_saved(items[path], fs):
            found[path] = Standing.UNSAVABLE
    return found


def _from_image(item: TargetItem, container: Container) -> bool:
    return bool(
        item.found and item.found.ctime_ns < container.created_ns and not container.mount_of(item.path)
    )


def _needs_dressing(item: TargetItem, container: Container, layout: Layout) -> bool:
    """The bytes are right, but the mode, the owner or the age is not."""
    entry, found = item.entry, item.found
    if not (entry and found and entry.type == "file"):
        return False
    if is_claudes(item) and time.time_ns() - found.mtime_ns > _STALE_NS:
        return True
    if container.created_ns and layout.uid and found.uid != layout.uid and not on_host(container, item.path):
        return True
    return S_IMODE(found.mode) & 0o777 != entry.mode & 0o777


def _may_be_saved(item: TargetItem, fs: Filesystem) -> bool:
    if not item.found or S_ISLNK(item.found.mode):
        return True
    if not S_ISREG(item.found.mode) or credential(item.path):
        return False
    head = fs.read(item.path, _KEY_HEAD)
    return not (head is None or is_private_key(head))
