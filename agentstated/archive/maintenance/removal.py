"""Deleting objects: the tombstone first, so that whoever comes next can finish the job."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

from agentstated.archive import hints, names
from agentstated.archive.branches import LIVE_FOR
from agentstated.archive.hints import Hint
from agentstated.archive.maintenance.inventory import SessionListing
from agentstated.archive.maintenance.retention import LONGEST_OUTAGE
from agentstated.errors import StoreError, StoreUnavailableError
from agentstated.stores.store import Store


@dataclass(frozen=True)
class Deletion:
    session: str
    # The writers that need a tombstone first.
    writers: frozenset[str]
    names: tuple[str, ...]
    size: int


def _deletion(listing: SessionListing, writers: Iterable[str], obsolete: Collection[str]) -> Deletion:
    size = sum(listing.sizes[name] for name in obsolete)
    return Deletion(listing.id, frozenset(writers), tuple(obsolete), size)


def of_writers(listing: SessionListing, writers: set[str]) -> Deletion:
    last = listing.points.keys() <= writers
    obsolete = [
        name for name in listing.times if names.writer_of(name) in writers or (last and _is_note(name))
    ]
    return _deletion(listing, writers, obsolete)


def of_everything(listing: SessionListing, writers: Iterable[str] = ()) -> Deletion:
    """It reads nothing, so it serves for a damaged session too. Only a rollup tells of some `writers`."""
    obsolete = [name for name in listing.times if not name.startswith(names.TOMBSTONES)]
    return _deletion(listing, {*writers, *filter(None, map(names.writer_of, obsolete))}, obsolete)


def of_leftovers(listing: SessionListing, now: float) -> Deletion:
    """What an interrupted pruner or a late writer left, or else the tombstones that have had their time."""
    times, obsolete, without_tombstone = listing.times, [], set[str]()
    # What looks like a removed writer's objects may be a copy that `redact` is about to put in place.
    redacting = any(now - times[name] < LIVE_FOR for name in listing.named(names.DRAFTS))
    if not (listing.emptied or redacting):
        session, pruned = listing.session, listing.session.objects.pruned
        abandoned = not session.exists and now - max(times.values()) >= LONGEST_OUTAGE
        for name, modified in times.items():
            writer = names.writer_of(name)
            if writer and (writer in session.dead or abandoned):
                obsolete.append(name)
                without_tombstone |= {writer} - session.objects.tombstoned
            elif (
                (name in pruned.replaces and names.holds_data(name))
                or (name.endswith(names.KEPT) and name not in pruned.packs and now - modified >= LIVE_FOR)
                or (_is_note(name) and session.dead and not session.exists)
            ):
                obsolete.append(name)
    expired = [name for name in listing.named(names.TOMBSTONES) if now - times[name] >= LONGEST_OUTAGE]
    return _deletion(listing, without_tombstone, obsolete or expired)


def _is_note(name: str) -> bool:
    return name.startswith((names.PINS, names.UNPINS, names.SETTLED, names.REDACTIONS))


class Remover:
    def __init__(self, store: Store, now: float) -> None:
        self._store, self._now = store, now
        self._may_delete = False

    def check(self, session: str) -> None:
        """Find out that deletes are denied before a tombstone hides what could then never be deleted."""
        if self._may_delete:
            return
        try:
            self._store.delete([names.unique(names.session_prefix(session) + names.MARKS + "probe.")])
        except StoreUnavailableError:
            raise
        except StoreError as error:
            raise StoreError(f"nothing was removed, since the store denies deletes: {error}") from None
        self._may_delete = True

    def delete(self, deletion: Deletion) -> None:
        prefix = names.session_prefix(deletion.session)
        self.check(deletion.session)
        if deletion.writers:
            body = "".join(f"{writer}\n" for writer in sorted(deletion.writers))
            self._store.put(names.unique(prefix + names.TOMBSTONES), body.encode())
        # Before the objects go: while they last, the next run comes back here.
        if not all(name.startswith(names.TOMBSTONES) for name in deletion.names):
            self._store.put(hints.pruned_key(deletion.session, self._now), b"")
        self._store.delete([prefix + name for name in deletion.names])


def all_hints(store: Store) -> list[Hint]:
    return [hint for prefix in (hints.HINTS, hints.WORKSPACES) for hint in hints.listed(store, prefix)]


def stale_hints(listed: Iterable[Hint], present: Mapping[str, Collection[str]], now: float) -> list[str]:
    """The keys of superseded and dangling hints. `present` gives each session's dead writers."""
    stale: list[str] = []
    rivals: dict[tuple[str, str, str], list[Hint]] = {}
    for hint in listed:
        if hint.pruned:
            dangling = now - hint.modified >= LONGEST_OUTAGE
        else:
            dangling = hint.session not in present or hint.writer in present[hint.session]
        if dangling:
            stale.append(hint.key)
        else:
            group = (hint.key.rpartition("/")[0], hint.session, "" if hint.pruned else hint.writer)
            rivals.setdefault(group, []).append(hint)
    for found in rivals.values():
        # Readers go by the order of the keys, or by the store's times. The two need not agree.
        newest = (min(found), max(found, key=lambda hint: (hint.modified, hint.closed, hint.time)))
        stale += (hint.key for hint in found if hint not in newest)
    return stale
