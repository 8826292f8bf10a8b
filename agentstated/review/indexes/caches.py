"""The SQLite files under the state directory: private, one set for each store, and safe to throw away."""

import os
import sqlite3
from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from pathlib import Path
from typing import TypeVar

import msgspec

from agentstated.state.directory import for_store, make_private

T = TypeVar("T")

# The number changes with the tables or their meaning.
CATALOG = "catalog-2.sqlite"
SEARCH = "search-2.sqlite"
_OUTDATED = ("catalog-1.sqlite", "search-1.sqlite")
_BUSY_SECONDS = 5
_CANNOT_WRITE = {
    sqlite3.SQLITE_BUSY,
    sqlite3.SQLITE_LOCKED,
    sqlite3.SQLITE_READONLY,
    sqlite3.SQLITE_CANTOPEN,
    sqlite3.SQLITE_FULL,
    sqlite3.SQLITE_IOERR,
    sqlite3.SQLITE_PERM,
}


class UnusableError(Exception):
    """The cache cannot be used now. The caller does without it."""


def location(state_dir: str, store_url: str, name: str) -> Path:
    """It deletes the caches of earlier releases, from which nothing would erase a removed session."""
    folder = for_store(state_dir, "cache", store_url)
    for outdated in _OUTDATED:
        with suppress(OSError):
            discard(folder / outdated)
    return folder / name


def connect(path: Path | None, schema: str) -> sqlite3.Connection:
    """With no path, the database is in memory."""
    database = sqlite3.connect(path or ":memory:", timeout=_BUSY_SECONDS)
    try:
        # The default journal goes with each commit, whereas a WAL would keep deleted text.
        database.executescript(f"PRAGMA secure_delete = ON; PRAGMA temp_store = MEMORY; {schema}")
    except sqlite3.Error:
        database.close()
        raise
    return database


def use(path: Path, schema: str, work: Callable[[sqlite3.Connection], T]) -> T:
    """Run `work` on the cache. If that proves corrupt, run it again on an empty one."""
    reason = ""
    for _ in range(2):
        try:
            make_private(path.parent)
            # Closing a descriptor drops the locks that other threads hold, so only a new file is opened.
            with suppress(FileExistsError):
                os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0o600))
        except OSError as error:
            raise UnusableError(f"{error.filename}: {error.strerror}") from None
        try:
            with closing(connect(path, schema)) as database:
                return work(database)
        except sqlite3.DatabaseError as error:
            reason = f"{path}: {error}"
            if getattr(error, "sqlite_errorcode", 0) & 0xFF in _CANNOT_WRITE:
                break
            with suppress(OSError):
                discard(path)
    raise UnusableError(reason)


def checked(rows: Iterable[object], record: type[T]) -> list[T]:
    """SQLite has no checksums, so corruption can surface as a value of another type."""
    try:
        return [msgspec.convert(row, record) for row in rows]
    except msgspec.ValidationError as error:
        raise sqlite3.DatabaseError(str(error)) from None


def discard(path: Path) -> None:
    for file in (path, Path(f"{path}-journal")):
        file.unlink(missing_ok=True)
