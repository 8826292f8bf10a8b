"""What the readers of git's files share. A container wrote those files, so each read has a limit."""

import os
import posixpath
import re
import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

from agentstated.fs.base import Filesystem

MAX_PATH = 4096
_ID = re.compile(r"[0-9a-f]{40}(?:[0-9a-f]{24})?")


class UnreadableError(Exception):
    """Something in a repository is missing, malformed, of an unknown form, or past a limit."""


class Budget:
    """A bound on the total work or memory of one answer."""

    def __init__(self, limit: int, what: str) -> None:
        self._left, self._what = limit, what

    def spend(self, amount: int) -> None:
        self._left -= amount
        if self._left < 0:
            raise UnreadableError(f"{self._what} is too large")


@contextmanager
def parsing(what: str) -> Iterator[None]:
    """Turn the errors that malformed bytes cause into `UnreadableError`."""
    try:
        yield
    except OSError as error:
        raise UnreadableError(f"{what} cannot be read: {error.strerror}") from None
    except (ValueError, LookupError, OverflowError, struct.error, zlib.error):
        raise UnreadableError(f"{what} is damaged") from None


def read_whole(fs: Filesystem, path: str, limit: int) -> bytes:
    """A file's content, or nothing if it is missing."""
    with parsing(path):
        data = fs.read_if_there(path, limit + 1) or b""
    if len(data) > limit:
        raise UnreadableError(f"{path} is over {limit >> 10:,} KiB")
    return data


def first_line(fs: Filesystem, path: str) -> str:
    line = (fs.read(path, MAX_PATH) or b"").partition(b"\n")[0].rstrip(b"\r")
    return "" if b"\0" in line else os.fsdecode(line)


def pointed(fs: Filesystem, folder: str, pointer: str) -> str:
    """The real path that a pointer file in `folder` names, or nothing."""
    if not pointer or "\0" in pointer:
        return ""
    try:
        return fs.resolve(posixpath.normpath("/" + posixpath.join(folder, pointer).lstrip("/")))
    except OSError:
        return ""


def object_id(text: str) -> str:
    """The text if it is an object's id, else nothing."""
    return text if _ID.fullmatch(text) else ""


def varint(data: bytes, at: int) -> tuple[int, int]:
    """The number at `at` in the encoding of pack offsets, indexes and reftables, and where it ends."""
    value = -1
    for end in range(at + 1, at + 11):
        value = (value + 1) << 7 | data[end - 1] & 0x7F
        if data[end - 1] < 0x80:
            return value, end
    raise ValueError("a number is too long")
