"""Narrows what is masked in a transcript, so that its lines stay JSON and its signatures stay good."""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence

from agentstated import regex

#: A start, an end, and the name of the variable or rule.
Span = tuple[int, int, str]
#: Gives the parts of a whole line that a mask would void.
SignedSpans = Callable[[bytes], Sequence[tuple[int, int]]]

#: A longer line is not parsed, which bounds the memory that reading a range takes.
LONGEST_LINE = 16 * 1024 * 1024
#: How far before a secret an escape that runs into it is looked for.
LOOKBEHIND = 64

_ESCAPE = regex.lazy(rb'\\(?:u[0-9a-fA-F]{4}|["\\/bfnrt])')
_STRING = regex.lazy(rb'(?s)"((?:[^"\\]++|\\.)*+)"?')
# Only a secret that holds a quote, or is made of what lies between strings, can match outside one.
_STRUCTURAL = regex.lazy(rb'[^"]*+"|(?:[\s0-9.,:eE+\[\]{}-]|true|false|null)*+\Z')


def unsigned(line: bytes) -> Sequence[tuple[int, int]]:
    return ()


def narrow(data: bytes, spans: list[Span], signed_spans: SignedSpans) -> tuple[list[Span], list[Span]]:
    """Split `spans` into those to mask and those that must stay because they are signed.

    `data` holds the whole line of each span, or more than LONGEST_LINE of it.
    """
    masked: list[Span] = []
    signed: list[Span] = []
    line = _Line(b"", 0, -1, unsigned)
    for start, end, name in sorted(piece for span in spans for piece in _by_line(data, span)):
        if start > line.end:
            line_end = data.find(b"\n", start)
            line_end = line_end if line_end >= 0 else len(data)
            line = _Line(data, data.rfind(b"\n", 0, start) + 1, line_end, signed_spans)
        if any(_clip(line.signed, start, end)):
            signed.append((start, end, name))
            continue
        pieces = _clip(line.strings(), start, end) if _STRUCTURAL.match(data, start, end) else [(start, end)]
        for piece in pieces:
            first, last = _between_escapes(data, *piece)
            if first < last:
                masked.append((first, last, name))
    return masked, signed


class _Line:
    def __init__(self, data: bytes, start: int, end: int, signed_spans: SignedSpans) -> None:
        self.start, self.end = start, end
        self._text = data[start:end] if end - start <= LONGEST_LINE else b""
        self._strings: list[tuple[int, int]] | None = None
        self.signed = [(start + first, start + last) for first, last in signed_spans(self._text)]

    def strings(self) -> list[tuple[int, int]]:
        """The insides of the line's strings, or all of a line that is not JSON."""
        if self._strings is None:
            self._strings = [(self.start, self.end)]
            if self._text.lstrip(b"\xef\xbb\xbf \t").startswith(b"{"):
                found = _STRING.finditer(self._text)
                self._strings = [(self.start + text.start(1), self.start + text.end(1)) for text in found]
        return self._strings


def _by_line(data: bytes, span: Span) -> Iterator[Span]:
    start, end, name = span
    for piece in data[start:end].split(b"\n"):
        if piece:
            yield start, start + len(piece), name
        start += len(piece) + 1


def _clip(regions: list[tuple[int, int]], start: int, end: int) -> Iterator[tuple[int, int]]:
    """The parts of the sorted `regions` that lie between `start` and `end`."""
    index = bisect_right(regions, start, key=lambda region: region[1])
    while index < len(regions) and regions[index][0] < end:
        yield max(start, regions[index][0]), min(end, regions[index][1])
        index += 1


def _between_escapes(data: bytes, start: int, end: int) -> tuple[int, int]:
    """Shrink a span so that it splits no escape: `\\*` is not JSON."""
    first, last = start, end
    for escape in _ESCAPE.finditer(data, max(0, start - LOOKBEHIND), end + len(rb"u0000")):
        if escape.start() < start < escape.end():
            first = escape.end()
        if escape.start() < end < escape.end():
            last = escape.start()
    return first, last
