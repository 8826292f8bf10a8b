"""Deleting sessions, from the store and from this host. `rm` and the SDK store share it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from agentstated.archive import names
from agentstated.archive.archive import Archive
from agentstated.archive.maintenance import inventory, removal
from agentstated.archive.maintenance.inventory import SessionListing
from agentstated.archive.maintenance.removal import Deletion, Remover
from agentstated.archive.parallel import ahead
from agentstated.errors import DamagedError, NewerFormatError
from agentstated.review import catalog
from agentstated.settings import Settings
from agentstated.spool import files as spool_files
from agentstated.state import ledger
from agentstated.state.endings import Endings


@dataclass(frozen=True)
class Target:
    deletion: Deletion
    # False if some other branch of the session stays.
    whole: bool = False
    # Why the user should think twice: "pinned", "live" or "unreadable".
    objection: str | None = None


def in_workspace(archive: Archive, workspace: str, warn: Callable[[str], None]) -> Iterator[SessionListing]:
    """The sessions that a workspace has written to."""
    for listing in inventory.list_store(archive):
        try:
            if listing.written_by(workspace):
                yield listing
        except (DamagedError, NewerFormatError) as error:
            warn(f"cannot tell whose session {listing.id} is: {error}")


def plan(listing: SessionListing, workspace: str | None, now: float) -> Target | None:
    """The deletion of a session, or of one workspace's part of it. None if that has no part."""
    try:
        units = listing.units
    except (DamagedError, NewerFormatError):
        return Target(removal.of_everything(listing), True, "unreadable")
    chosen = [unit for unit in units if workspace is None or unit.workspace == names.workspace_key(workspace)]
    if workspace and not chosen:
        return None
    writers = {writer for unit in chosen for writer in unit.writers}
    whole = len(chosen) == len(units)
    deletion = removal.of_everything(listing, writers) if whole else removal.of_writers(listing, writers)
    live = any(unit.live(now) for unit in chosen)
    return Target(deletion, whole, "pinned" if listing.pins else "live" if live else None)


def remove_sessions(archive: Archive, settings: Settings, targets: Sequence[Target], now: float) -> None:
    """It can be run again after an interruption. The hints stay, for `remove_hints` or `prune`."""
    remover, deletions = Remover(archive.store, now), [target.deletion for target in targets]
    remover.check(deletions[0].session)
    # Local copies go first: once the store has none, running this again would not find the session.
    whole = [target.deletion.session for target in targets if target.whole]
    ledger.forget(settings, whole)
    Endings(settings.state_dir).forget(whole)
    spool_files.forget(spool_files.root(settings.state_dir, settings.store), whole)
    try:
        list(ahead(remover.delete, deletions, 8))
    finally:
        catalog.forget(settings, [deletion.session for deletion in deletions])


def remove_hints(archive: Archive, targets: Sequence[Target]) -> None:
    """It lists every hint in the store."""
    dead = {(target.deletion.session, writer) for target in targets for writer in target.deletion.writers}
    archive.store.delete([h.key for h in removal.all_hints(archive.store) if (h.session, h.writer) in dead])
