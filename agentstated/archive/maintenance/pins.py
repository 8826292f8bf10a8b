"""Pins keep a session from being pruned. Taking one out adds a mark too, so it needs no right to delete."""

from agentstated.archive import names
from agentstated.archive.maintenance.inventory import Holding


def pin(holding: Holding) -> None:
    objects = holding.session.objects
    if not holding.pins:
        objects.store.put(names.unique(objects.prefix + names.PINS), b"")


def unpin(holding: Holding) -> None:
    objects = holding.session.objects
    for pin_id in holding.pins:
        objects.store.put(objects.prefix + names.UNPINS + pin_id, b"")
