"""Transcript entries, as the SDK passes them and as lines."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

from agentstated.errors import UsageError

Item = dict[str, Any]

# The type under which the SDK passes a subagent's `.meta.json`.
METADATA = "agent_metadata"


def encode(items: Iterable[Item]) -> bytes:
    # The standard library's JSON carries half a surrogate pair, which the CLI does write.
    try:
        text = "".join(json.dumps(item, ensure_ascii=False, separators=(",", ":")) + "\n" for item in items)
    except (TypeError, ValueError, RecursionError) as error:
        raise UsageError(f"an entry cannot be written as JSON: {error}") from None
    return text.encode(errors="backslashreplace")


def decode(lines: Iterable[bytes]) -> Iterator[Item]:
    """Torn lines are passed over, as the CLI does."""
    for line in lines:
        try:
            item = json.loads(line.decode("utf-8-sig", "replace"))
        except (ValueError, RecursionError):
            continue
        if isinstance(item, dict):
            yield item


def has_uuid(item: Item) -> bool:
    return isinstance(item.get("uuid"), str) and bool(item["uuid"])


def identity(item: Item) -> int:
    return hash(item["uuid"] if has_uuid(item) else (encode([item]),))


def unseen(items: list[Item], known: set[int]) -> list[int]:
    """The indexes of the entries to store.

    A uuid is stored once. An entry without one may recur, except in a batch that is plainly a repeat.
    """
    repeat = any(has_uuid(item) and identity(item) in known for item in items)
    found, taken = [], set()
    for index, item in enumerate(items):
        key = identity(item)
        if not (key in known or key in taken if has_uuid(item) else repeat and key in known):
            found.append(index)
            taken.add(key)
    return found
