"""Empty objects whose keys sort newest first.

Those under `hints/` say which sessions were written lately, for the caches of readers. Those under
`workspaces/` say which sessions of a workspace were spoken in lately.
"""

import os
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from agentstated.archive import names
from agentstated.stores.store import Listed, Store

HINTS = "hints/"
WORKSPACES = "workspaces/"
# An open writer gives a new hint once the time in its last one is this many seconds out of date.
INTERVAL = 60
_FIRST_PAGE = 200
_END_MS = 9_999_999_999_999
_NAME = re.compile(r"([0-9]{13})\.([^.]+)\.([^.]+)(\.close|\.pruned)?")


class Hint(NamedTuple):
    key: str
    session: str
    writer: str
    # The time in its key, and when the store took it.
    time: float
    modified: float
    closed: bool
    # `prune`, `rm` or `pin` changed or removed the session. That is no write: it says nothing of recency.
    pruned: bool = False


def written_key(session: str, writer: str, time: float, *, closed: bool) -> str:
    return HINTS + _name(session, writer, time, closed)


def spoken_key(workspace: str, session: str, writer: str, time: float, *, closed: bool) -> str:
    """`workspace` is a workspace's key."""
    return f"{WORKSPACES}{workspace}/{_name(session, writer, time, closed)}"


def pruned_key(session: str, time: float) -> str:
    return written_key(session, os.urandom(8).hex(), time, closed=False) + ".pruned"


def _name(session: str, writer: str, time: float, closed: bool) -> str:
    return f"{_countdown(time)}.{names.escape_id(session)}.{writer}" + (".close" if closed else "")


def _countdown(time: float) -> str:
    return f"{_END_MS - round(time * 1000):013}"


def time_of(key: str) -> float:
    return (_END_MS - int(key.rpartition("/")[2].partition(".")[0])) / 1000


def restamp(key: str, time: float) -> str:
    """A hint that waited in the spool is dated by its upload, or a reader's cache would have passed it."""
    if not key.startswith(HINTS):
        return key
    return f"{HINTS}{_countdown(max(time, time_of(key)))}.{key.partition('.')[2]}"


def recent(store: Store, workspace: str | None = None, limit: int | None = None) -> Iterator[Hint]:
    prefix = HINTS if workspace is None else f"{WORKSPACES}{names.workspace_key(workspace)}/"
    return listed(store, prefix, limit)


def listed(store: Store, prefix: str, limit: int | None = None) -> Iterator[Hint]:
    return _parsed(store.objects(prefix, limit=limit))


def paged(store: Store, prefix: str) -> Iterator[Hint]:
    """All of them, starting with a short page, for a caller that seldom wants more."""
    page = list(store.objects(prefix, limit=_FIRST_PAGE))
    yield from _parsed(page)
    if len(page) == _FIRST_PAGE:
        yield from _parsed(store.objects(prefix, after=page[-1].key))


def _parsed(items: Iterable[Listed]) -> Iterator[Hint]:
    for key, _, modified in items:
        match = _NAME.fullmatch(key.rpartition("/")[2])
        if match and names.is_id(match[2]):
            session = names.unescape_id(match[2])
            yield Hint(key, session, match[3], time_of(key), modified, bool(match[4]), match[4] == ".pruned")
