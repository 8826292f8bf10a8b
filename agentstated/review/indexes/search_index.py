"""The full-text index. A text is held once and compressed, however many files it is a part of."""

import fcntl
import os
import sqlite3
from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple, TypeVar

import msgspec
import zstandard
from blake3 import blake3

from agentstated.archive import names
from agentstated.archive.records import Kind, Piece
from agentstated.review.indexes import caches
from agentstated.review.indexes.search_files import Omission, Source
from agentstated.review.indexes.search_text import Part, Pattern
from agentstated.state.directory import make_private

T = TypeVar("T")

# The index knows only which texts hold which three characters. `Pattern` has the last word.
SCHEMA = """
PRAGMA cache_size = -32000;
CREATE TABLE IF NOT EXISTS sessions (id TEXT PRIMARY KEY, version TEXT) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS files (
    id INTEGER PRIMARY KEY, session TEXT, branch TEXT, stored TEXT, path BLOB, kind TEXT, omitted TEXT,
    pieces BLOB, UNIQUE (session, branch, stored));
CREATE INDEX IF NOT EXISTS omissions ON files (session, kind, omitted) WHERE omitted IS NOT NULL;
CREATE TABLE IF NOT EXISTS parts (
    file INTEGER, end INTEGER, line INTEGER, next_line INTEGER, whole INTEGER, text INTEGER,
    PRIMARY KEY (file, end)) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS uses ON parts (text);
CREATE TABLE IF NOT EXISTS digests (id INTEGER PRIMARY KEY, digest BLOB UNIQUE, packed BLOB);
CREATE VIRTUAL TABLE IF NOT EXISTS texts USING fts5 (
    text, content = '', tokenize = trigram, detail = none, columnsize = 0);
"""
_MAX_TRIGRAMS = 32
_PIECES = msgspec.msgpack.Decoder(tuple[Piece, ...])


class Held(NamedTuple):
    """What the index has of a file."""

    id: int
    omitted: Omission | None
    pieces: tuple[Piece, ...]


class Candidate(NamedTuple):
    session: str
    branch: str
    stored: str
    path: bytes
    kind: Kind
    line: int
    text: int


class Index:
    """The caller commits. A session counts as indexed once `finish` has recorded its version."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database, self._run = database, database.execute
        self._released: set[int] = set()
        self._scrub = False
        self._pack = zstandard.ZstdCompressor(write_checksum=True).compress
        self._unpack = zstandard.ZstdDecompressor().decompress

    def versions(self) -> dict[str, str]:
        return {names.unescape_id(id): version for id, version in self._run("SELECT * FROM sessions")}

    def begin(self, session: str) -> dict[tuple[str, str], Held]:
        """What the index holds of a session, by branch and stored path."""
        self.finish(session, "")
        query = "SELECT branch, stored, id, omitted, pieces FROM files WHERE session = ?"
        found = self._run(query, [names.escape_id(session)])
        try:
            return {(row[0], row[1]): Held(row[2], row[3], _PIECES.decode(row[4])) for row in found}
        except (ValueError, TypeError) as error:
            raise sqlite3.DatabaseError(str(error)) from None

    def finish(self, session: str, version: str) -> None:
        self._run("REPLACE INTO sessions VALUES (?, ?)", [names.escape_id(session), version])

    def resume(self, source: Source, held: Held | None) -> Source:
        """The source from the end of the last part that the file still begins with."""
        if held is None:
            return source
        pairs = takewhile(
            lambda pair: pair[0] == pair[1], zip(held.pieces, source.entry.pieces, strict=False)
        )
        query = "SELECT end, next_line FROM parts WHERE file = ? AND end <= ? AND whole ORDER BY end DESC"
        offset, line = self._run(query, [held.id, sum(old[1] for old, _ in pairs)]).fetchone() or (0, 1)
        return source._replace(offset=offset, line=line)

    def put(self, session: str, source: Source, found: Iterable[Part] | Omission) -> None:
        omitted = found if isinstance(found, str) else None
        pieces = msgspec.msgpack.encode(source.entry.pieces)
        key = [names.escape_id(session), source.branch, source.stored]
        held = self._run("SELECT id FROM files WHERE (session, branch, stored) = (?, ?, ?)", key).fetchone()
        row = [held and held[0], *key, os.fsencode(source.path), source.entry.kind, omitted, pieces]
        file = self._run("REPLACE INTO files VALUES (?, ?, ?, ?, ?, ?, ?, ?)", row).lastrowid
        if held:
            self._cut(held[0], 0 if omitted else source.offset, scrub=omitted == "thinned")
        for part in () if isinstance(found, str) else found:
            values = [file, part.end, part.line, part.next_line, part.whole, self._text_id(part.text)]
            self._run("INSERT OR IGNORE INTO parts VALUES (?, ?, ?, ?, ?, ?)", values)

    def move(self, held: Held, path: str) -> None:
        self._run("UPDATE files SET path = ?1 WHERE id = ?2 AND path != ?1", [os.fsencode(path), held.id])

    def drop(self, file: int) -> None:
        self._cut(file, 0)
        self._run("DELETE FROM files WHERE id = ?", [file])

    def remove(self, session: str, *, scrub: bool = True) -> None:
        escaped = names.escape_id(session)
        for (file,) in self._run("SELECT id FROM files WHERE session = ?", [escaped]).fetchall():
            self.drop(file)
        self._scrub |= bool(self._run("DELETE FROM sessions WHERE id = ?", [escaped]).rowcount) and scrub

    def commit(self) -> None:
        for text in sorted(self._released):
            if not self._run("SELECT 1 FROM parts WHERE text = ?", [text]).fetchone():
                self._run(
                    "INSERT INTO texts (texts, rowid, text) VALUES ('delete', ?, ?)", [text, self.text(text)]
                )
                self._run("DELETE FROM digests WHERE id = ?", [text])
        if self._scrub:
            # A deleted text's trigrams stay until their segments are merged.
            self._run("INSERT INTO texts (texts) VALUES ('optimize')")
        self._database.commit()
        self._released, self._scrub = set(), False

    def omissions(self) -> Iterator[tuple[str, Kind, Omission, int]]:
        query = (
            "SELECT session, kind, omitted, count(*) FROM files WHERE omitted IS NOT NULL GROUP BY 1, 2, 3"
        )
        return ((names.unescape_id(row[0]), row[1], row[2], row[3]) for row in self._run(query))

    def candidates(self, pattern: Pattern) -> Iterator[Candidate]:
        """The parts that may match."""
        query = (
            "SELECT session, branch, stored, path, kind, line, parts.text FROM parts JOIN files ON file = id"
        )
        if terms := _trigrams(pattern):
            query += " WHERE parts.text IN (SELECT rowid FROM texts WHERE texts MATCH ?)"
        found = caches.checked(self._run(query, [terms] if terms else []), Candidate)
        return (p._replace(session=names.unescape_id(p.session)) if "_" in p.session else p for p in found)

    def text(self, id: int) -> str:
        found = self._run("SELECT packed FROM digests WHERE id = ?", [id]).fetchone()
        try:
            return self._unpack(found[0]).decode()
        except (TypeError, ValueError, MemoryError, zstandard.ZstdError):
            raise sqlite3.DatabaseError("a text is missing or damaged") from None

    def _cut(self, file: int, offset: int, *, scrub: bool = False) -> None:
        where = "FROM parts WHERE file = ? AND end > ?"
        texts = {text for (text,) in self._run(f"SELECT text {where}", [file, offset])}
        self._run(f"DELETE {where}", [file, offset])
        self._released |= texts
        self._scrub |= scrub and bool(texts)

    def _text_id(self, text: str) -> int:
        digest = blake3(text.encode()).digest(16)
        if found := self._run("SELECT id FROM digests WHERE digest = ?", [digest]).fetchone():
            return int(found[0])
        id = self._run(
            "INSERT INTO digests VALUES (NULL, ?, ?)", [digest, self._pack(text.encode())]
        ).lastrowid
        assert id is not None
        self._run("INSERT INTO texts (rowid, text) VALUES (?, ?)", [id, text])
        return id


def _trigrams(pattern: Pattern) -> str:
    found = list(dict.fromkeys(pattern.text[start : start + 3] for start in range(len(pattern.text) - 2)))
    if pattern.ignore_case:
        # SQLite knows the cases of fewer letters than Python.
        found = [trigram for trigram in found if all(c.isascii() or c.lower() == c.upper() for c in trigram)]
    spread = found[:: len(found) // _MAX_TRIGRAMS + 1]
    return " AND ".join('"' + trigram.replace('"', '""') + '"' for trigram in spread)


def use(path: Path, work: Callable[[Index], T]) -> T:
    """One command at a time has the index. Another would only fetch the same bytes again."""
    try:
        make_private(path.parent)
        folder = os.open(path.parent, os.O_RDONLY)
    except OSError as error:
        raise caches.UnusableError(f"{error.filename}: {error.strerror}") from None
    try:
        fcntl.flock(folder, fcntl.LOCK_EX)
        return caches.use(path, SCHEMA, lambda database: work(Index(database)))
    finally:
        os.close(folder)


def forget(path: Path, sessions: Collection[str]) -> None:
    def work(index: Index) -> None:
        for session in sessions:
            index.remove(session)
        index.commit()

    use(path, work)
