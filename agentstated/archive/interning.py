"""JSON gives each of a checkpoint's equal values an object of its own. In a large one, they can share."""

from typing import Any

from msgspec import Raw, json
from msgspec.structs import replace

from agentstated.archive.records import Changes, Entry, Place, parse

# With fewer entries than this, the memory is not worth the time.
_MANY = 25_000
# About what one entry takes as JSON.
_ENTRY_BYTES = 200


def share_places(places: dict[str, Place]) -> None:
    """In place. Many small pieces lie in each block."""
    blocks: dict[tuple[str, int, int], tuple[str, int, int]] = {}
    for key, place in places.items() if len(places) >= _MANY else ():
        block = place[:3]
        places[key] = (*blocks.setdefault(block, block), place[3])


def parse_changes(data: bytes, places: dict[str, Place]) -> Changes:
    """Many files are parsed one at a time, and `places` comes to be keyed by their own digests."""
    if len(data) < _MANY * _ENTRY_BYTES:
        return parse(data, Changes)
    fields = parse(data, dict[str, Raw])
    files: dict[str, Any] = parse(fields.pop("files", Raw(b"{}")), dict[str, Raw])
    values: dict[object, Any] = {}
    for path, encoded in files.items():
        entry = parse(encoded, Entry)
        mode, origin = (
            values.setdefault(entry.mode, entry.mode),
            values.setdefault(entry.origin, entry.origin),
        )
        files[path] = replace(entry, mode=mode, origin=origin)
        for key, _ in entry.pieces:
            if place := places.pop(key, None):
                places[key] = place
    return replace(parse(json.encode(fields), Changes), files=files)
