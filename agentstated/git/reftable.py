"""The reftable format, in which a repository may keep its refs and their logs."""

import os
import re
import struct
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from agentstated.git.parsing import MAX_PATH, Budget, UnreadableError, varint

SYMBOLIC = "ref: "
_HEADER = struct.Struct(">4sB3sQQ")
_POSITIONS = struct.Struct(">5Q")
_DELETED, _DIRECT, _PEELED, _SYMBOLIC = range(4)
_LAST_UPDATE = (1 << 64) - 1
_NOT_PADDING = re.compile(rb"[^\0]|\Z")
_RECORD_OVERHEAD = 200
_MAX_BLOCK = (1 << 24) - 1


class LogEntry(NamedTuple):
    old: str
    new: str
    name: bytes
    email: bytes
    time: int
    # As git writes it: -730 is seven and a half hours west.
    zone: int
    message: bytes


class Table:
    """One file of a stack. Malformed bytes raise what `parsing` expects."""

    def __init__(self, data: bytes, budget: Budget) -> None:
        signature, version, _, _, self.last_update = _HEADER.unpack_from(data)
        if signature != b"REFT":
            raise ValueError("not a reftable")
        if version not in (1, 2):
            raise UnreadableError(f"a reftable has the unknown version {version}")
        self._data, self._budget = data, budget
        self._start = _HEADER.size if version == 1 else _HEADER.size + 4
        self._id_size = 32 if data[_HEADER.size : self._start] == b"s256" else 20
        self._end = len(data) - self._start - _POSITIONS.size - 4
        if self._end < self._start or zlib.crc32(data[self._end : -4]) != int.from_bytes(data[-4:]):
            raise ValueError("wrong checksum")

    def refs(self) -> Iterator[tuple[str, str]]:
        """Each name with its id or "ref: NAME", or with nothing if this table deletes it."""
        data, block, at = self._data, 0, self._start
        while at < self._end and data[at] == ord("r"):
            end = block + int.from_bytes(data[at + 1 : at + 4])
            key, at, last = b"", at + 4, _records_end(data, at, end)
            while at < last:
                key, kind, at = self._key(data, at, key)
                _, at = varint(data, at)
                if kind == _SYMBOLIC:
                    target, at = self._string(data, at)
                    yield os.fsdecode(key), SYMBOLIC + os.fsdecode(target)
                else:
                    yield os.fsdecode(key), "" if kind == _DELETED else data[at : at + self._id_size].hex()
                    at += kind * self._id_size
            block = at = next(_NOT_PADDING.finditer(data, end)).start()

    def logs(self) -> Iterator[tuple[str, int, LogEntry | None]]:
        """Each ref's name, the number of the update, and its entry unless this table deletes it."""
        data = self._data
        block = _POSITIONS.unpack_from(data, self._end + self._start)[3]
        at = block or self._start
        while at < self._end and data[at] == ord("g"):
            size = int.from_bytes(data[at + 1 : at + 4]) - (at + 4 - block)
            self._budget.spend(abs(size) + _RECORD_OVERHEAD)
            # Deflating adds far less than this to what it cannot shrink.
            source, stream = data[at + 4 : at + 2 * abs(size) + 100], zlib.decompressobj()
            records = stream.decompress(source, abs(size) + 1)
            if not stream.eof:
                raise ValueError("a log block is cut short")
            yield from self._log_records(records)
            block = at = at + 4 + len(source) - len(stream.unused_data)

    def _log_records(self, data: bytes) -> Iterator[tuple[str, int, LogEntry | None]]:
        key, at, last, size = b"", 0, _records_end(data, 0, len(data)), self._id_size
        while at < last:
            key, kind, at = self._key(data, at, key)
            entry = None
            if kind != _DELETED:
                old, new = data[at : at + size].hex(), data[at + size : at + 2 * size].hex()
                name, at = self._string(data, at + 2 * size)
                email, at = self._string(data, at)
                time, at = varint(data, at)
                (zone,) = struct.unpack_from(">h", data, at)
                message, at = self._string(data, at + 2)
                entry = LogEntry(old, new, name, email, time, zone, message.rstrip(b"\n"))
            yield os.fsdecode(key[:-9]), _LAST_UPDATE - int.from_bytes(key[-8:]), entry

    def _key(self, data: bytes, at: int, previous: bytes) -> tuple[bytes, int, int]:
        shared, at = varint(data, at)
        packed, at = varint(data, at)
        end = at + (packed >> 3)
        if len(key := previous[:shared] + data[at:end]) > MAX_PATH:
            raise ValueError("a name is too long")
        self._budget.spend(len(key) + _RECORD_OVERHEAD)
        return key, packed & 7, end

    def _string(self, data: bytes, at: int) -> tuple[bytes, int]:
        size, at = varint(data, at)
        self._budget.spend(size)
        return data[at : at + size], at + size


def _records_end(data: bytes, start: int, end: int) -> int:
    """A block ends with a list of offsets, and their count."""
    last = end - 2 - 3 * int.from_bytes(data[end - 2 : end])
    if not start < last <= end <= len(data):
        raise ValueError("a block has the wrong length")
    return last


def write_table(
    refs: Mapping[str, str], logs: Mapping[str, Sequence[LogEntry]], first_update: int, id_size: int
) -> tuple[str, bytes]:
    """The name and content of a table that sets `refs`, and appends `logs`, each oldest first."""
    last_update = first_update + max(map(len, logs.values()), default=0)
    ref_records = []
    for name, value in refs.items():
        if value.startswith(SYMBOLIC):
            kind, body = _SYMBOLIC, _string(os.fsencode(value.removeprefix(SYMBOLIC)))
        else:
            kind, body = _DIRECT if value else _DELETED, bytes.fromhex(value)
        ref_records.append((os.fsencode(name), kind, b"\0" + body))
    log_records = []
    for name, entries in logs.items():
        for update, entry in enumerate(entries, first_update):
            who = _string(entry.name) + _string(entry.email) + _number(entry.time)
            body = bytes.fromhex(entry.old + entry.new) + who + struct.pack(">h", entry.zone)
            key = os.fsencode(name) + b"\0" + (_LAST_UPDATE - update).to_bytes(8)
            log_records.append((key, 1, body + _string(entry.message + b"\n")))
    # One block of each kind, so no index is needed. A block size of 0 means that nothing is padded.
    header = _HEADER.pack(b"REFT", 1 if id_size == 20 else 2, b"", first_update, last_update)
    header += b"" if id_size == 20 else b"s256"
    data, log_position = header, 0
    if ref_records:
        data += b"r" + b"".join(_block(ref_records, len(header)))
    if log_records:
        log_position = len(data) if ref_records else 0
        size, records = _block(log_records, len(data) - log_position)
        data += b"g" + size + zlib.compress(records)
    footer = header + _POSITIONS.pack(0, 0, 0, log_position, 0)
    name = f"0x{first_update:012x}-0x{last_update:012x}-{zlib.crc32(data):08x}.ref"
    return name, data + footer + zlib.crc32(footer).to_bytes(4)


def _block(records: list[tuple[bytes, int, bytes]], before: int) -> tuple[bytes, bytes]:
    """A block's length field and its content. The first block's offsets count the file's header."""
    body = b"".join(b"\0" + _number(len(key) << 3 | kind) + key + rest for key, kind, rest in sorted(records))
    body += (before + 4).to_bytes(3) + (1).to_bytes(2)
    if before + 4 + len(body) > _MAX_BLOCK:
        raise UnreadableError("there are too many refs for one reftable block")
    return (before + 4 + len(body)).to_bytes(3), body


def _string(data: bytes) -> bytes:
    return _number(len(data)) + data


def _number(value: int) -> bytes:
    digits = [value & 0x7F]
    while value := value >> 7:
        value -= 1
        digits.append(0x80 | value & 0x7F)
    return bytes(reversed(digits))
