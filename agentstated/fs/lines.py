"""A log's lines, a few megabytes at a time."""

from collections.abc import Iterator

from agentstated.fs.base import File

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
