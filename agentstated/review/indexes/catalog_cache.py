"""The catalog's tables. A session is known from its hints long before anyone needs to read it."""

import sqlite3
from collections.abc import Collection, Iterable, Mapping
from math import inf
from typing import NamedTuple

from agentstated.archive import names
from agentstated.archive.hints import time_of
from agentstated.review.indexes import caches

SCHEMA = """
CREATE TABLE IF NOT EXISTS sessions (id TEXT PRIMARY KEY, bound REAL, token INTEGER, row BLOB);
CREATE TABLE IF NOT EXISTS hints (key TEXT PRIMARY KEY) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS progress (one PRIMARY KEY, whole, swept, cursor, horizon);
"""


class Known(NamedTuple):
    id: str
    # Its last activity is no later than this. Infinity makes every listing read it.
    bound: float
    # It changes with each new hint, so that a slow command cannot save a row that is out of date.
    token: int
    row: bytes | None


class Progress(NamedTuple):
    # Every id has been listed at least once.
    whole: bool = False
    # When the hints were last read in depth, by this host's clock.
    swept: float = 0.0
    # The store's time for the newest hint seen, and the time before which hints are no longer read.
    cursor: float = 0.0
    horizon: float = -inf


class CatalogCache:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database

    def progress(self) -> Progress:
        found = self._database.execute("SELECT whole, swept, cursor, horizon FROM progress")
        rows = ((bool(whole), *rest) for whole, *rest in found)
        return next(iter(caches.checked(rows, Progress)), Progress())

    def count(self) -> int:
        return int(self._database.execute("SELECT count(*) FROM sessions").fetchone()[0])

    def known(self) -> list[Known]:
        found = self._database.execute("SELECT id, bound, token, row FROM sessions")
        return [
            k._replace(id=names.unescape_id(k.id)) if "_" in k.id else k for k in caches.checked(found, Known)
        ]

    def has_seen(self, hint: str) -> bool:
        return bool(self._database.execute("SELECT 1 FROM hints WHERE key = ?", [hint]).fetchone())

    def oldest_hint(self) -> float:
        """No session that the hints seen so far do not name was written after this time."""
        key = self._database.execute("SELECT max(key) FROM hints").fetchone()[0]
        return time_of(key) if key else inf

    def advance(
        self, progress: Progress, changed: Mapping[str, float], hints: Iterable[str], *, only: bool
    ) -> None:
        """`changed` gives new bounds. With `only`, all hints but these are dropped."""
        with self._database as database:
            database.execute("REPLACE INTO progress VALUES (1, ?, ?, ?, ?)", progress)
            database.executemany(
                "INSERT INTO sessions VALUES (?, ?, random(), NULL) ON CONFLICT (id) DO UPDATE"
                " SET bound = max(bound, excluded.bound), token = random(), row = NULL",
                [(names.escape_id(id), bound) for id, bound in changed.items()],
            )
            if only:
                database.execute("DELETE FROM hints")
            database.executemany("REPLACE INTO hints VALUES (?)", [(key,) for key in hints])

    def save(self, read: Iterable[Known], gone: Iterable[Known]) -> None:
        with self._database as database:
            database.executemany(
                "UPDATE sessions SET bound = ?, row = ? WHERE id = ? AND token = ?",
                [(known.bound, known.row, names.escape_id(known.id), known.token) for known in read],
            )
            database.executemany(
                "DELETE FROM sessions WHERE id = ? AND token = ?",
                [(names.escape_id(known.id), known.token) for known in gone],
            )

    def forget(self, ids: Collection[str]) -> None:
        with self._database as database:
            database.executemany("DELETE FROM sessions WHERE id = ?", [(names.escape_id(id),) for id in ids])
            # A hint's key names its session.
            gone = set(map(names.escape_id, ids))
            keys = [row for row in database.execute("SELECT key FROM hints") if row[0].split(".")[1] in gone]
            database.executemany("DELETE FROM hints WHERE key = ?", keys)
