"""JSON gives each of a checkpoint's equal values an object of its own. In a large one, they can share."""

from typing import Any

from msgspec.structs import replace

from agentstated.archive.records import Entry, Place

# With fewer entries than this, the memory is not worth the time.
_MANY = 25_000


def share_places(places: dict[str, Place]) -> None:
    """In place. Many small pieces lie in each block."""
    blocks: dict[tuple[str, int, int], tuple[str, int, int]] = {}
    for key, place in places.items() if len(places) >= _MANY else ():
        block = place[:3]
        places[key] = (*blocks.setdefault(block, block), place[3])


def share_entries(files: dict[str, Entry], places: dict[str, Place]) -> None:
    """In place. The places come to be keyed by the entries' own digests."""
    values: dict[object, Any] = {}
    for path, entry in files.items() if len(files) >= _MANY else ():
        mode, origin = entry.mode, entry.origin
        files[path] = replace(
            entry, mode=values.setdefault(mode, mode), origin=values.setdefault(origin, origin)
        )
        for key, _ in entry.pieces:
            if place := places.pop(key, None):
                places[key] = place
