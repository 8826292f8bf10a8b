"""The paths that some kinds of restore must leave alone, each with the reason."""

from collections.abc import Collection, Mapping

from agentstated.archive.layout import Layout
from agentstated.paths import absolute, parents, within
from agentstated.restore.options import RestoreOptions
from agentstated.restore.target import TargetItem, TargetScan
from agentstated.runtimes.container import Container


def in_used_mounts(
    paths: Collection[str],
    scan: TargetScan,
    container: Container,
    layout: Layout,
    sessions_folder: str,
    options: RestoreOptions,
) -> tuple[dict[str, str], frozenset[str]]:
    """For an additive restore: what lies in a bind mount or a volume with state, and the volumes it fills."""
    folders = [f for f in (sessions_folder, layout.anchors.get("temp"), layout.anchors.get("work")) if f]
    used = {container.mount_of(scan.real(folder)) for folder in folders if scan.listing(folder.rstrip("/"))}
    # A volume may also be mounted further in, such as on one project's folder.
    inner = (m for m in container.mounts if any(f != "/" and within(m.path, f) for f in folders))
    used |= {mount for mount in inner if mount.type == "volume" and scan.listing(mount.path)}
    left, filled = {}, set(options.filled_volumes)
    for path in paths:
        mount = container.mount_of(path)
        if mount is None or mount.type == "tmpfs" or mount.path in filled:
            continue
        if mount.type == "bind":
            left[path] = "it lies in a bind mount"
        elif mount in used:
            left[path] = "its volume holds state"
        else:
            filled.add(mount.path)
    return left, frozenset(filled)


def outside(
    items: Mapping[str, TargetItem], scan: TargetScan, checkout: str, own_paths: Collection[str]
) -> dict[str, str]:
    """For a restore onto the host: what lies neither in the checkout nor among the session's own paths.

    The session came from a container, which chose its paths and links. The user's own links to these
    places are followed, so the session may never put a link there.
    """
    roots = {scan.real(path) for path in (checkout, *own_paths) if absolute(path) == path}
    own_links = {scan.look(path)[0] for path in own_paths} | {
        p for root in roots for p in parents(f"{root}/")
    }
    folders = {path.rpartition("/")[0] for path in items}
    inside = {folder for folder in folders if not roots.isdisjoint(parents(f"{folder}/"))}
    left = {}
    for path, item in items.items():
        if path.rpartition("/")[0] not in inside and path not in roots:
            left[path] = "it lies outside this folder and the session's own state"
        elif path in own_links and item.entry and item.entry.type == "link":
            left[path] = "a link here could lead a later restore anywhere"
    return left
