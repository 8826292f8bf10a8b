"""The listings of many sessions in few requests. Most sessions have only a handful of objects."""

from collections.abc import Collection

from agentstated.archive import names
from agentstated.archive.parallel import ahead
from agentstated.stores.store import Store

_PAGE = 1000
# A page is asked for each run of this many sessions.
_RUN = 128
# After a page that covered fewer than this, a request for each session's marks costs less.
_WORTHWHILE = 16

Listing = dict[str, float]


def listings(store: Store, ids: Collection[str]) -> dict[str, Listing]:
    """By id, all of a session's names with their times. Whatever is left out must be listed by itself."""
    prefixes = sorted(map(names.session_prefix, ids)) if len(ids) >= _RUN else []
    runs = [prefixes[at : at + _RUN] for at in range(0, len(prefixes), _RUN)]
    return {
        names.unescape_id(prefix.split("/")[1]): listing
        for found in ahead(lambda run: _run(store, run), runs)
        for prefix, listing in found.items()
    }


def _run(store: Store, prefixes: list[str]) -> dict[str, Listing]:
    found: dict[str, Listing] = {}
    while len(prefixes) >= _WORTHWHILE:
        page = list(store.objects(names.SESSIONS, after=prefixes[0], limit=_PAGE))
        # The page may end in the middle of its last session.
        last = _prefix(page[-1].key) if len(page) >= _PAGE else None
        covered: dict[str, Listing] = {prefix: {} for prefix in prefixes if last is None or prefix < last}
        for item in page:
            if (prefix := _prefix(item.key)) in covered:
                covered[prefix][item.key[len(prefix) :]] = item.modified
        found |= covered
        prefixes = prefixes[len(covered) :] if len(covered) >= _WORTHWHILE else []
    return found


def _prefix(key: str) -> str:
    return key[: key.find("/", len(names.SESSIONS)) + 1] or key
