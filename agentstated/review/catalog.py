"""The list of sessions. Hints say what changed, and a session is read only when a listing needs it."""

import heapq
import sqlite3
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import chain, islice, takewhile
from math import inf
from pathlib import Path

import msgspec

from agentstated.archive import hints, names
from agentstated.archive.archive import Archive
from agentstated.archive.codec import is_encrypted
from agentstated.archive.framing import MAX_RECORD
from agentstated.archive.hints import Hint
from agentstated.archive.parallel import ahead
from agentstated.archive.recency import believed
from agentstated.errors import UsageError
from agentstated.review.indexes import caches
from agentstated.review.indexes.catalog_cache import SCHEMA, CatalogCache, Known, Progress
from agentstated.review.indexes.catalog_rows import UNREADABLE, Row, pending_ids, read_row
from agentstated.review.listings import Listing, listings
from agentstated.settings import HOUR, MINUTE, Settings
from agentstated.stores.factory import open_store

__all__ = ["Catalog", "Row", "forget"]

# As many keys as one request lists.
PAGE = 1000
# A slow clock files its hints behind newer ones. Each listing looks this many known hints back, and
# a sweep looks back by more time than S3 lets a clock be wrong.
OVERLAP = 500
SKEW = HOUR
SWEEP_EVERY = HOUR
# How long an open writer may go on writing after its last hint.
_HINT_LAG = 2 * MINUTE
_WIDTH = 64
_BATCH = 512
_WHOLE_BATCH = 4096
_ROW = msgspec.json.Decoder(Row)


class Catalog:
    def __init__(
        self, archive: Archive, settings: Settings, on_progress: Callable[[int, int], None] | None = None
    ) -> None:
        """`on_progress` is told how many sessions a listing has been through, and of how many."""
        self._archive, self._on_progress = archive, on_progress
        self._path = caches.location(settings.state_dir, archive.store.url, caches.CATALOG)
        # These describe the last listing: the ids known, whether that is all of them, whether the limit
        # cut it short, and the unreadable sessions that may have had the tags.
        self.ids: set[str] = set()
        self.whole = self.truncated = False
        self.undecided: list[Row] = []
        # By id, the objects of the sessions that it listed in bulk.
        self.listings: dict[str, Listing] = {}

    def rows(
        self,
        workspace: str | None = None,
        tags: Mapping[str, str] | None = None,
        since: float | None = None,
        until: float | None = None,
        limit: int | None = None,
        *,
        refresh: bool = False,
        among: Collection[str] | None = None,
        agent: str | None = None,
    ) -> list[Row]:
        """Newest first. Times are in seconds since the epoch. `refresh` trusts nothing that is cached.

        With `among`, only the sessions with those ids are looked at.
        """
        self.listings = {}
        key = None if workspace is None else names.workspace_key(workspace)
        earliest, latest = -inf if since is None else since, inf if until is None else until

        def wanted(row: Row) -> bool:
            if not (earliest <= row.time <= latest and (key is None or key in row.workspace_keys)):
                return False
            if agent not in (None, row.agent):
                return False
            if tags and row.problem:
                self.undecided.append(row)
            return row.tagged(tags or {})

        if among is not None:
            self.ids, self.undecided, self.whole = set(among), [], False
            rows = filter(None, self._read(self.ids, pending_ids(self._archive.store)))
            return _newest(list(filter(wanted, rows)), len(among) if limit is None else limit)

        def work(database: sqlite3.Connection) -> list[Row]:
            cache = CatalogCache(database)
            self._update(cache, whole=limit is None, refresh=refresh)
            found = self._select(cache, wanted, earliest, limit)
            # What was written lately may have been spoken in long ago, as after an import.
            if not self.whole and (len(found) != limit or found[-1].time < cache.oldest_hint()):
                self._update(cache, whole=True, refresh=False)
                found = self._select(cache, wanted, earliest, limit)
            return found

        try:
            return caches.use(self._path, SCHEMA, work)
        except caches.UnusableError:
            with closing(caches.connect(None, SCHEMA)) as database:
                return work(database)

    def _update(self, cache: CatalogCache, *, whole: bool, refresh: bool) -> None:
        before, now = cache.progress(), time.time()
        listed: Iterator[Hint] = hints.recent(self._archive.store)
        sweep = refresh or (whole and not before.whole)
        if before.swept:
            sweep = sweep or not 0 <= now - before.swept < SWEEP_EVERY
        elif not sweep:
            # The newest page is enough for a first listing of a large store.
            page = list(islice(listed, PAGE))
            sweep, listed = len(page) < PAGE, iter(page)
        compare = sweep or (before.whole and cache.count() < PAGE)
        # Taken before the ids are listed: what another command adds meanwhile has not vanished.
        known = {known.id: known for known in cache.known()} if compare else {}
        with ThreadPoolExecutor(1) as pool:
            listing = pool.submit(lambda: set(filter(_is_id, self._archive.ids())) if compare else set())
            walked, new = _walk(listed, before, cache.has_seen, sweep=sweep)
            ids = listing.result()

        changed = dict.fromkeys(ids - known.keys(), inf) | _bounds(new, walked)
        if refresh:
            changed |= dict.fromkeys(ids, inf)
        cursor = max((hint.modified for hint in walked), default=before.cursor)
        after = Progress(
            whole=before.whole or compare,
            swept=now if sweep else before.swept or now,
            cursor=cursor,
            horizon=min(cursor, now) - SKEW if sweep else before.horizon,
        )
        if changed or after != before:
            cache.advance(after, changed, (hint.key for hint in (walked if sweep else new)), only=sweep)
        cache.save((), (known[id] for id in known.keys() - ids))
        self.whole = after.whole

    def _select(
        self, cache: CatalogCache, wanted: Callable[[Row], bool], since: float, limit: int | None
    ) -> list[Row]:
        pending, everything = pending_ids(self._archive.store), cache.known()
        self.ids, self.undecided = {known.id for known in everything}, []
        queue = [known for known in everything if known.id not in pending and known.bound >= since]
        tokens = {known.id: known.token for known in everything if known.id in pending}
        queue += (Known(id, inf, tokens.get(id, 0), None) for id in pending)
        # With no limit all are read, and those with neighbouring ids can share a listing.
        queue.sort(key=(lambda known: known.id) if limit is None else (lambda known: -known.bound))
        found: list[Row] = []
        done = 0
        while done < len(queue):
            batch = queue[done : done + (_WHOLE_BATCH if limit is None else _BATCH)]
            if limit is not None and len(found) >= limit:
                # Only a session that may be newer than the last row can still take a place.
                cutoff = min((row.time for row in _newest(found, limit)), default=inf)
                batch = list(takewhile(lambda known: known.bound > cutoff, batch))  # noqa: B023
                if not batch:
                    break
            elif limit is not None and not done:
                batch = batch[: limit + limit // 4]
            found += filter(wanted, self._load(cache, batch, pending, neighbours=limit is None))
            done += len(batch)
            if self._on_progress:
                self._on_progress(done, len(queue))
        self.truncated = limit is not None and (len(found) > limit or done < len(queue) or not self.whole)
        return _newest(found, len(found) if limit is None else limit)

    def _load(
        self, cache: CatalogCache, batch: list[Known], pending: Collection[str], *, neighbours: bool
    ) -> list[Row]:
        cached = [self._decode(known.row) for known in batch]
        stale = [known for known, row in zip(batch, cached, strict=True) if row is None]
        ids = [known.id for known in stale]
        if neighbours and 2 * len(stale) > len(batch):
            self.listings |= listings(self._archive.store, ids)
        fresh = list(zip(stale, self._read(ids, pending), strict=True))
        gone = [known for known, row in fresh if row is None]
        kept = [(known, self._remember(known, row)) for known, row in fresh if row]
        cache.save([after for before, after in kept if after != before], gone)
        self.ids.update(known.id for known, _ in kept)
        self.ids.difference_update(known.id for known in gone)
        return list(filter(None, chain(cached, (row for _, row in fresh))))

    def _read(self, ids: Iterable[str], pending: Collection[str]) -> Iterator[Row | None]:
        now = time.time()
        return ahead(
            lambda id: read_row(self._archive, id, now, pending=id in pending, listing=self.listings.get(id)),
            ids,
            _WIDTH,
        )

    def _remember(self, known: Known, row: Row) -> Known:
        if row.live or row.pending:
            return known._replace(bound=inf, row=None)
        codec = self._archive.codec
        if row.problem or (row.encrypted and not codec.recipients):
            return known._replace(bound=row.time or inf, row=None)
        encoded = msgspec.json.encode(row)
        return known._replace(bound=row.time, row=codec.encode(encoded) if row.encrypted else encoded)

    def _decode(self, data: bytes | None) -> Row | None:
        if data is None:
            return None
        try:
            return _ROW.decode(self._archive.codec.open(data, MAX_RECORD) if is_encrypted(data) else data)
        except (*UNREADABLE, ValueError):
            return None


def _is_id(text: str) -> bool:
    """Others may have put things of their own in the store."""
    try:
        return bool(names.escape_id(text))
    except UsageError:
        return False


def _newest(rows: list[Row], count: int) -> list[Row]:
    return heapq.nlargest(count, rows, key=lambda row: (row.time, row.id))


def _walk(
    listed: Iterator[Hint], progress: Progress, has_seen: Callable[[str], bool], *, sweep: bool
) -> tuple[list[Hint], list[Hint]]:
    """The hints from the newest back to where nothing new is likely, and the new ones among them."""
    walked: list[Hint] = []
    new: list[Hint] = []
    overlap = 0
    for hint in listed:
        if len(walked) >= OVERLAP and hint.time < progress.horizon:
            break
        walked.append(hint)
        if not has_seen(hint.key):
            new.append(hint)
        # A fast clock keeps its hints at the front, and new ones are filed behind them.
        elif hint.time <= progress.cursor + 1:
            overlap += 1
            if overlap == OVERLAP and not sweep:
                break
    return walked, new


def _bounds(new: Iterable[Hint], walked: Iterable[Hint]) -> dict[str, float]:
    closed = {(hint.session, hint.writer) for hint in walked if hint.closed}
    bounds: dict[str, float] = {}
    for hint in (hint for hint in new if _is_id(hint.session)):
        lag = 0 if (hint.session, hint.writer) in closed else _HINT_LAG
        bounds[hint.session] = max(bounds.get(hint.session, 0), believed(hint.time, hint.modified) + lag)
    return bounds


def forget(settings: Settings, session_ids: Iterable[str]) -> None:
    """Purge sessions from this host's catalog and search index."""
    from agentstated.review.indexes import search_index

    ids, url = list(session_ids), open_store(settings).url
    purges: dict[str, Callable[[Path], None]] = {
        caches.CATALOG: lambda path: caches.use(path, SCHEMA, lambda found: CatalogCache(found).forget(ids)),
        caches.SEARCH: lambda path: search_index.forget(path, ids),
    }
    for name, purge in purges.items():
        if ids and (path := caches.location(settings.state_dir, url, name)).exists():
            try:
                purge(path)
            except caches.UnusableError:
                caches.discard(path)
