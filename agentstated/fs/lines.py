"""A log's lines, a few megabytes at a time."""

from collections.abc import Iterator

from agentstated.fs.base import File, Filesystem, Stat

_CHUNK = 4 << 20
# A longer line is passed over.
LONGEST_LINE = 32 << 20


def whole_lines(file: File, offset: int) -> Iterator[tuple[int, bytes, int]]:
    """Runs of lines from `offset` on: where each starts, its bytes, and where its last whole line ends.

    The last run may end in a line that has no newline yet.
    """
    size, length = file.stat.size, _CHUNK
    while offset < size:
        data = file.read(offset, min(length, size - offset))
        whole = data.rfind(b"\n") + 1
        if len(data) < length or offset + length == size:
            yield offset, data, offset + whole
            return
        if whole or length >= LONGEST_LINE:
            yield offset, data[:whole], offset + (whole or length)
            offset, length = offset + (whole or length), _CHUNK
        else:
            length *= 2


class LogReader:
    """Remembers how far each log has been read."""

    def __init__(self, fs: Filesystem) -> None:
        self._fs = fs
        # By path: the inode, and the end of the last whole line.
        self._read_to: dict[str, tuple[int, int]] = {}

    def added(self, path: str, stat: Stat) -> Iterator[tuple[int, bytes]]:
        """Runs of new lines, each with its offset. A log that was replaced or cut is read from its start."""
        inode, offset = self._read_to.get(path, (0, 0))
        if (inode, offset) == (stat.inode, stat.size):
            return
        with self._fs.open(path) as file:
            if inode != file.stat.inode or offset > file.stat.size:
                offset = 0
            for start, lines, end in whole_lines(file, offset):
                yield start, lines
                self._read_to[path] = file.stat.inode, end


class FileStart(File):
    """The first bytes of an open file, as if they were all of it."""

    def __init__(self, file: File, size: int) -> None:
        self._file, self.stat = file, file.stat._replace(size=min(size, file.stat.size))

    def read(self, offset: int, size: int) -> bytes:
        return self._file.read(offset, max(min(size, self.stat.size - offset), 0))

    def close(self) -> None:
        """Whoever opened the file closes it."""
