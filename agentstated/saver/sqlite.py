"""A SQLite database as one commit left it, made from plain reads, so that its writers never notice.

The database and its side files are copied again and again, until one of two things proves the copies sound:

- The write-ahead log had one header from before the database was read until after the log was. Under one
  header the log only grows, and only pages that it holds are written to the database. So the log covers
  every page that may have been read torn or too early.
- A pass found all the files as the pass before it had. The copies are then what a crash between the two
  passes would have left.

The copy is then recovered as SQLite would (https://sqlite.org/fileformat2.html). SQLite itself is not asked
to: it deletes any file that a journal names as its super-journal, and these files come from a container.
"""

import errno
import os
import struct
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import count

from agentstated.fs.base import File, Filesystem, Stat

SIDE_ENDINGS = ("-wal", "-shm", "-journal")
MAX_SIDE_FILE = 4 << 30

_DATABASE_MAGIC = b"SQLite format 3\0"
_JOURNAL_MAGIC = bytes.fromhex("d9d505f920a163d7")
# By a log's magic number, the byte order of the words that its checksums add up.
_WORD_PAIRS = {bytes.fromhex("377f0682"): "<II", bytes.fromhex("377f0683"): ">II"}
_LOG_HEADER, _FRAME_HEADER, _JOURNAL_HEADER = 32, 24, 28
_PAGE_SIZES = {1 << power for power in range(9, 17)}
_SECTOR_SIZES = {1 << power for power in range(5, 17)}
# A writer locks these bytes while it changes the database file. Their page is never used.
_LOCK_PAGE = 1 << 30
_SHARED_LOCKS = (_LOCK_PAGE + 2, 510)
_MAX_PATH = 4096

_CHUNK = 256 << 10
# Passes end at the maximum, or at the minimum once the seconds have gone by.
_MIN_PASSES, _MAX_PASSES, _SECONDS = 6, 60, 1.0
_LOCK_WAIT = 0.003
_ABSENT = Stat(0, 0, 0, 0, 0, 0, 0)


class DatabaseBusyError(OSError):
    """The database was never still for long enough. A later try may succeed."""


def is_database(head: bytes) -> bool:
    """`head` is at least the first 16 bytes of a file."""
    return head.startswith(_DATABASE_MAGIC)


def database_of(path: str) -> str | None:
    """The database that a side file of this name would belong to. `is_side_file` tells whether it does."""
    for ending in SIDE_ENDINGS:
        if path.endswith(ending) and path.rpartition("/")[2] != ending:
            return path.removesuffix(ending)
    return None


def is_side_file(fs: Filesystem, path: str) -> bool:
    """Whether a database's snapshot covers this file. `travel-journal` is often a file like any other."""
    if (database := database_of(path)) is None:
        return False
    try:
        with fs.open(database) as file:
            return is_database(file.read(0, len(_DATABASE_MAGIC)))
    except FileNotFoundError:
        return False


def snapshot(fs: Filesystem, path: str) -> File:
    """The database with no need of side files. Its `stat` is the live file's, but for the size.

    Raises `DatabaseBusyError`, or any other `OSError` if it cannot be read.
    """
    with ExitStack() as sides, ExitStack() as on_failure:
        database = on_failure.enter_context(_Copy(fs, path))
        journal = sides.enter_context(_SideCopy(fs, path + "-journal", (_JOURNAL_MAGIC,)))
        log = sides.enter_context(_SideCopy(fs, path + "-wal", tuple(_WORD_PAIRS)))
        _copy_soundly(fs, database, journal, log)
        # No sound side file makes a database larger than this, and a forged one could claim 256 TiB.
        limit = database.size + journal.size + log.size + max(_PAGE_SIZES)
        if journal.size and not _committed_elsewhere(fs, journal):
            _roll_back(database, journal, limit)
        if database.size:
            _apply_log(database, log, limit)
        database.stat = database.stat._replace(size=database.size)
        on_failure.pop_all()
        return database


class _Copy(File):
    """A private copy of a file, in a temporary file with no name."""

    def __init__(self, fs: Filesystem, path: str) -> None:
        self.path, self.size = path, 0
        # Whether a writer held the database's lock just before the last refresh.
        self.locked = False
        self.stat = _ABSENT
        self._fs = fs
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115

    def refresh(self) -> bool:
        """Copy the file again. True if it has changed."""
        with self._fs.open(self.path) as source:
            self.locked = source.is_write_locked(*_SHARED_LOCKS)
            return self._take(source, source.stat.size)

    def _take(self, source: File, size: int) -> bool:
        changed = (source.stat, size) != (self.stat, self.size)
        self.stat = source.stat
        self.resize(size)
        for offset in range(0, size, _CHUNK):
            data = source.read(offset, length := min(_CHUNK, size - offset))
            if data != self.read(offset, length):
                self.write(offset, data)
                changed = True
        return changed

    def read(self, offset: int, size: int) -> bytes:
        return os.pread(self._file.fileno(), size, offset)

    def write(self, offset: int, data: bytes) -> None:
        while data:
            written = os.pwrite(self._file.fileno(), data, offset)
            offset, data = offset + written, data[written:]

    def resize(self, size: int, limit: int | None = None) -> None:
        if limit is not None and size > limit:
            raise OSError(errno.EBADMSG, "the database's journal or write-ahead log is damaged", self.path)
        self._file.truncate(size)
        self.size = size

    def close(self) -> None:
        self._file.close()


class _SideCopy(_Copy):
    """It is empty unless the file starts with one of the magic numbers."""

    def __init__(self, fs: Filesystem, path: str, magic: tuple[bytes, ...]) -> None:
        super().__init__(fs, path)
        self._magic = magic

    def live_header(self) -> bytes:
        try:
            with self._fs.open(self.path) as source:
                return source.read(0, _LOG_HEADER)
        except FileNotFoundError:
            return b""

    def refresh(self) -> bool:
        try:
            with self._fs.open(self.path) as source:
                size = source.stat.size if source.read(0, _LOG_HEADER).startswith(self._magic) else 0
                if size > MAX_SIDE_FILE:
                    raise OSError(errno.EFBIG, f"it is over {MAX_SIDE_FILE >> 30} GiB", self.path)
                return self._take(source, size)
        except FileNotFoundError:
            existed, self.stat = self.stat != _ABSENT, _ABSENT
            self.resize(0)
            return existed


def _copy_soundly(fs: Filesystem, database: _Copy, journal: _SideCopy, log: _SideCopy) -> None:
    deadline = time.monotonic() + _SECONDS
    for passes in count(1):
        last = passes == _MAX_PASSES or (passes >= _MIN_PASSES and time.monotonic() > deadline)
        try:
            if _copy_once(fs, database, journal, log):
                return
        except OSError as error:
            # Through a shell, this is how it looks when a journal is deleted between its stat and its read.
            if last or error.errno != errno.EIO:
                raise
        if last:
            raise DatabaseBusyError(
                errno.EBUSY, "the database is being written without a pause", database.path
            )


def _copy_once(fs: Filesystem, database: _Copy, journal: _SideCopy, log: _SideCopy) -> bool:
    """Refresh the copies, and say whether they are now proven sound."""
    fs.forget()
    header = log.live_header()
    changed = database.refresh()
    if header:
        # The log's size must be no older than the last read of the database.
        fs.forget()
    changed |= log.refresh() | journal.refresh()
    if _is_log_header(header) and not journal.size:
        fs.forget()
        return header == log.read(0, _LOG_HEADER) == log.live_header()
    if database.locked and journal.stat == log.stat == _ABSENT:
        # With the journal in memory or turned off, only the lock shows a commit that is half written.
        time.sleep(_LOCK_WAIT)
        return False
    return not changed


def _numbers(data: bytes) -> tuple[int, ...]:
    return struct.unpack(f">{len(data) // 4}I", data)


def _committed_elsewhere(fs: Filesystem, journal: _Copy) -> bool:
    """A transaction over several databases commits by deleting the super-journal that their journals name."""
    end = journal.size - 16
    if end < _JOURNAL_HEADER or journal.read(end + 8, 8) != _JOURNAL_MAGIC:
        return False
    length = _numbers(journal.read(end, 4))[0]
    name = os.fsdecode(journal.read(end - length, length)) if length <= min(end, _MAX_PATH) else ""
    return name.startswith("/") and "\0" not in name and fs.stat(os.path.normpath(name)) is None


def _roll_back(database: _Copy, journal: _Copy, limit: int) -> None:
    if journal.size < _JOURNAL_HEADER:
        return
    pages, sector, page_size = _numbers(journal.read(16, 12))
    if sector in _SECTOR_SIZES and page_size in _PAGE_SIZES and journal.size >= sector:
        database.resize(pages * page_size, limit)
        for number, page in _journal_pages(journal, sector, page_size):
            if number <= pages:
                database.write((number - 1) * page_size, page)


def _journal_pages(journal: _Copy, sector: int, page_size: int) -> Iterator[tuple[int, bytes]]:
    """The saved pages up to the first that is not whole. Each segment has a header of one sector."""
    offset, record_size = 0, page_size + 8
    while offset + sector <= journal.size and journal.read(offset, 8) == _JOURNAL_MAGIC:
        records, nonce = _numbers(journal.read(offset + 8, 8))
        offset += sector
        for _ in range(records):
            if len(record := journal.read(offset, record_size)) < record_size:
                return
            number, checksum = _numbers(record[:4] + record[-4:])
            page = record[4:-4]
            if number in (0, _LOCK_PAGE // page_size + 1):
                return
            if (nonce + sum(page[page_size - 200 : 0 : -200])) & 0xFFFFFFFF != checksum:
                return
            yield number, page
            offset += record_size
        offset += -offset % sector


def _checksum(data: bytes, pairs: str, seed: tuple[int, ...]) -> tuple[int, ...]:
    first, second = seed
    for even, odd in struct.iter_unpack(pairs, data):
        first = (first + even + second) & 0xFFFFFFFF
        second = (second + odd + first) & 0xFFFFFFFF
    return first, second


def _is_log_header(header: bytes) -> bool:
    pairs = _WORD_PAIRS.get(header[:4])
    if pairs is None or len(header) < _LOG_HEADER or _numbers(header[8:12])[0] not in _PAGE_SIZES:
        return False
    return _checksum(header[:24], pairs, (0, 0)) == _numbers(header[24:])


def _apply_log(database: _Copy, log: _Copy, limit: int) -> None:
    if not _is_log_header(header := log.read(0, _LOG_HEADER)):
        return
    page_size = _numbers(header[8:12])[0]
    end, pages = _last_commit(log, header, page_size)
    if pages:
        database.resize(pages * page_size, limit)
    for offset in range(_LOG_HEADER, end, _FRAME_HEADER + page_size):
        frame = log.read(offset, _FRAME_HEADER + page_size)
        if (number := _numbers(frame[:4])[0]) <= pages:
            database.write((number - 1) * page_size, frame[_FRAME_HEADER:])


def _last_commit(log: _Copy, header: bytes, page_size: int) -> tuple[int, int]:
    """Where the log's last whole transaction ends, and the database's size in pages after it."""
    pairs, salts, running = _WORD_PAIRS[header[:4]], header[16:24], _numbers(header[24:])
    found, frame_size = (0, 0), _FRAME_HEADER + page_size
    for offset in count(_LOG_HEADER, frame_size):
        frame = log.read(offset, frame_size)
        if len(frame) < frame_size or frame[8:16] != salts:
            break
        number, pages = _numbers(frame[:8])
        running = _checksum(frame[:8] + frame[_FRAME_HEADER:], pairs, running)
        if not number or running != _numbers(frame[16:_FRAME_HEADER]):
            break
        if pages:
            found = (offset + frame_size, pages)
    return found
