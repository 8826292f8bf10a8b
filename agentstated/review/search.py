"""Search of the sessions' latest files: in the index where it may hold them, else in the store."""

import os
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import groupby, islice

from msgspec import Struct

from agentstated.archive.archive import Archive
from agentstated.archive.codec import Codec
from agentstated.archive.parallel import ahead
from agentstated.archive.records import KINDS, Kind
from agentstated.archive.session import Session
from agentstated.archive.state import State
from agentstated.errors import Error, NotFoundError, RefusedError
from agentstated.review.catalog import Catalog
from agentstated.review.indexes import caches, search_index
from agentstated.review.indexes.catalog_rows import UNREADABLE, Row, read_row
from agentstated.review.indexes.search_files import Omission, Source, heads, texts
from agentstated.review.indexes.search_index import Candidate, Index
from agentstated.review.indexes.search_text import Pattern
from agentstated.review.listings import Listing, listings
from agentstated.settings import Settings

_COMMIT_SECONDS = 5
_SESSIONS_AT_ONCE = 40
# NotFoundError: the session was removed or thinned while it was being read.
# RefusedError: its agent is unknown to this release.
_FAULTS = (*UNREADABLE, NotFoundError, RefusedError)

_Heads = list[tuple[State, list[Source]]]


class Match(Struct, frozen=True, gc=False):
    session: str
    # Empty for the branch that other commands take by default.
    branch: str
    path: str
    stored: str
    kind: Kind
    line: int
    text: str


@dataclass
class Results:
    # The newest session first, then by branch, path and line.
    matches: list[Match] = field(default_factory=list)
    # The sessions that were searched, by id.
    rows: dict[str, Row] = field(default_factory=dict)
    # How many files were not searched, by the reason.
    omitted: Counter[Omission] = field(default_factory=Counter)
    # By session, why some or all of it could not be searched.
    problems: dict[str, str] = field(default_factory=dict)
    # Why the index could not be used.
    unindexed: str | None = None
    truncated: bool = False


def has_index(archive: Archive, settings: Settings) -> bool:
    return caches.location(settings.state_dir, archive.store.url, caches.SEARCH).exists()


def search(
    archive: Archive,
    settings: Settings,
    query: str,
    *,
    ignore_case: bool = False,
    regex: bool = False,
    workspace: str | None = None,
    tags: Mapping[str, str] | None = None,
    since: float | None = None,
    until: float | None = None,
    kinds: Collection[Kind] = (),
    sessions: Sequence[str] = (),
    per_file: int | None = None,
    limit: int | None = None,
    everything: bool = False,
    refresh: bool = False,
    newest: int | None = None,
    on_progress: Callable[[int, int], None] | None = None,
) -> Results:
    """`sessions` are whole ids. With `everything`, large and binary files are fetched and scanned too."""
    pattern, catalog = Pattern(query, ignore_case, regex), Catalog(archive, settings, on_progress)
    rows = catalog.rows(workspace, tags, since, until, newest, refresh=refresh, among=sessions or None)
    job = _Search(archive, pattern, kinds or KINDS, per_file, everything, on_progress, catalog.listings)
    problems = {row.id: row.problem for row in (*rows, *catalog.undecided) if row.problem}
    readable = [row for row in rows if not row.problem]

    def indexed(index: Index) -> Results:
        results = Results(rows={row.id: row for row in readable}, problems=dict(problems))
        versions = index.versions()
        for session in versions.keys() - catalog.ids if catalog.whole else ():
            # Another command may have indexed it since the catalog was read.
            if read_row(archive, session, time.time()) is None:
                index.remove(session)
        return job.collect(results, index, job.update(index, versions, results.rows), limit)

    path = caches.location(settings.state_dir, archive.store.url, caches.SEARCH)
    try:
        return search_index.use(path, indexed)
    except caches.UnusableError as error:
        results = Results(rows={row.id: row for row in readable}, problems=problems, unindexed=str(error))
        return job.collect(results, None, set(results.rows), limit)


@dataclass(frozen=True)
class _Search:
    archive: Archive
    pattern: Pattern
    kinds: Collection[Kind]
    per_file: int | None
    everything: bool
    on_progress: Callable[[int, int], None] | None
    listings: Mapping[str, Listing]

    def update(self, index: Index, versions: Mapping[str, str], rows: Mapping[str, Row]) -> set[str]:
        """Bring the index up to date, and name the sessions that must be scanned instead."""
        scanned = {id for id, row in rows.items() if row.encrypted}
        for session_id in scanned & versions.keys():
            index.remove(session_id)
        stale = [id for id, row in rows.items() if not row.encrypted and versions.get(id) != row.version]
        listed = {
            **listings(self.archive.store, [id for id in stale if id not in self.listings]),
            **self.listings,
        }
        committed = time.monotonic()
        # With no key at hand, nothing that was encrypted can reach the index.
        for session, found in self._opened(Archive(self.archive.store, Codec()), stale, listed):
            try:
                if isinstance(found, Error):
                    raise found
                _index(index, session, found)
                index.finish(session.id, rows[session.id].version)
            except _FAULTS:
                # A scan gets what it can from such a session, and says what it could not.
                index.remove(session.id, scrub=session.id in versions)
                scanned.add(session.id)
            if time.monotonic() - committed > _COMMIT_SECONDS:
                index.commit()
                committed = time.monotonic()
        index.commit()
        return scanned

    def collect(self, results: Results, index: Index | None, scanned: set[str], limit: int | None) -> Results:
        found: dict[str, list[Candidate]] = {}
        if index:
            omissions = [o for o in index.omissions() if o[0] in results.rows and o[1] in self.kinds]
            if self.everything:
                scanned = scanned | {session for session, _, reason, _ in omissions if reason != "thinned"}
            for session, _, reason, count in omissions:
                if session not in scanned:
                    results.omitted[reason] += count
            for candidate in index.candidates(self.pattern):
                if candidate.kind in self.kinds and candidate.session in results.rows:
                    found.setdefault(candidate.session, []).append(candidate)

        @cache
        def hits(text: int) -> list[tuple[int, str]]:
            return list(islice(self.pattern.hits(index.text(text) if index else ""), self.per_file))

        opened = self._opened(self.archive, [id for id in results.rows if id in scanned], self.listings)
        for session in results.rows:
            if session in scanned:
                results.matches += self._scan(*next(opened), results)
            elif session in found:
                results.matches += self._confirm(found[session], hits)
            if limit is not None and len(results.matches) > limit:
                results.matches, results.truncated = results.matches[:limit], True
                break
        return results

    def _opened(
        self, archive: Archive, ids: list[str], listed: Mapping[str, Listing]
    ) -> Iterator[tuple[Session, _Heads | Error]]:
        def read(session: Session) -> tuple[Session, _Heads | Error]:
            try:
                return session, list(heads(session))
            except _FAULTS as error:
                return session, error

        sessions = (Session(archive.store, archive.codec, id, listed.get(id)) for id in ids)
        for done, opened in enumerate(ahead(read, sessions, _SESSIONS_AT_ONCE), 1):
            yield opened
            if self.on_progress:
                self.on_progress(done, len(ids))

    def _confirm(
        self, candidates: list[Candidate], hits: Callable[[int], list[tuple[int, str]]]
    ) -> Iterator[Match]:
        candidates.sort(key=lambda part: (part.branch, part.path, part.line))
        for (branch, path), file in groupby(candidates, lambda part: (part.branch, os.fsdecode(part.path))):
            matches = (
                Match(part.session, branch, path, part.stored, part.kind, part.line + line, text)
                for part in file
                for line, text in hits(part.text)
            )
            yield from islice(matches, self.per_file)

    def _scan(self, session: Session, found: _Heads | Error, results: Results) -> Iterable[Match]:
        matches: list[Match] = []
        try:
            if isinstance(found, Error):
                raise found
            for state, sources in found:
                wanted = [source for source in sources if source.entry.kind in self.kinds]
                for source, parts in texts(session, state, wanted, everything=self.everything):
                    if isinstance(parts, str):
                        results.omitted[parts] += 1
                        continue
                    place = session.id, source.branch, source.path, source.stored, source.entry.kind
                    hits = ((p.line + line, text) for p in parts for line, text in self.pattern.hits(p.text))
                    matches += (Match(*place, *hit) for hit in islice(hits, self.per_file))
        except _FAULTS as error:
            results.problems[session.id] = str(error)
        return sorted(matches, key=lambda match: (match.branch, match.path, match.line))


def _index(index: Index, session: Session, found: _Heads) -> None:
    held = index.begin(session.id)
    for state, sources in found:
        changed = []
        for source in sources:
            before = held.pop((source.branch, source.stored), None)
            same = before and before.pieces == source.entry.pieces
            if before and same and (before.omitted == "thinned") == state.thinned(source.entry):
                index.move(before, source.path)
            else:
                changed.append(index.resume(source, before))
        for source, parts in texts(session, state, changed):
            index.put(session.id, source, parts)
    for gone in held.values():
        index.drop(gone.id)
