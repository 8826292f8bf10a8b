"""Pins keep a session from being pruned. Taking one out adds a mark too, so it needs no right to delete."""

from agentstated.archive import hints, names
from agentstated.archive.maintenance.inventory import SessionListing


def pin(listing: SessionListing) -> None:
    objects = listing.session.objects
    if not listing.pins:
        objects.store.put(names.unique(objects.prefix + names.PINS), b"")
        _tell_caches(listing)


def unpin(listing: SessionListing) -> None:
    objects = listing.session.objects
    for pin_id in listing.pins:
        objects.store.put(objects.prefix + names.UNPINS + pin_id, b"")
    if listing.pins:
        _tell_caches(listing)


def _tell_caches(listing: SessionListing) -> None:
    store = listing.session.objects.store
    store.put(hints.pruned_key(listing.id, store.clock.now()), b"")
