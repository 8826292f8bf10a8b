"""Hides credentials behind `*` bytes of the same length, so that offsets and sizes stay true."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import copy
from functools import cached_property
from operator import itemgetter
from typing import Literal

from msgspec import Struct

from agentstated.redact import detection, git_ids, jsonl, patterns
from agentstated.redact.jsonl import SignedSpans, Span, unsigned
from agentstated.redact.known_values import KnownValues

#: "plain" masks known secrets. "output" adds those that their shape or their context gives away.
#: "transcript" is "output" that keeps JSON valid and signed thinking intact.
Style = Literal["plain", "output", "transcript"]
Read = Callable[[int, int], bytes]


class Window(Struct, frozen=True):
    """A range of a file, with the spans to mask in it. They are sorted, and none touches another."""

    raw: bytes
    spans: Sequence[Span] = ()
    # `thinking:NAME` for each secret that has to stay.
    flags: frozenset[str] = frozenset()

    @property
    def names(self) -> frozenset[str]:
        return self.flags.union(name for _, _, name in self.spans)

    def masked(self) -> bytes:
        if not self.spans:
            return self.raw
        masked = bytearray(self.raw)
        for start, end, _ in self.spans:
            masked[start:end] = b"*" * (end - start)
        return bytes(masked)


class Masker:
    """Immutable, and safe to share between threads."""

    def __init__(
        self, secrets: Mapping[bytes, str] | Sequence[KnownValues], ids: git_ids.GitIds | None = None
    ) -> None:
        """Takes a map from value to variable name, or indexes of such maps.

        `ids` is given once a guessable secret is known, even if no object holds one.
        """
        self._ids, self._tokens = ids, False
        self._indexes = secrets if isinstance(secrets, Sequence) else [KnownValues(secrets)]
        self._longest = max((index.longest for index in (*self._indexes, ids) if index), default=0)

    @cached_property
    def with_tokens(self) -> "Masker":
        """Its "plain" style also masks the best-known vendors' tokens."""
        masker = copy(self)
        masker._tokens, masker._longest = True, max(self._longest, patterns.LONGEST_IN_FILES)
        return masker

    def scan(self, data: bytes, style: Style, signed: SignedSpans = unsigned) -> Window:
        """Find what to mask in a whole file."""
        spans = self._find(data, style)
        return _window(data, spans, 0, len(data), style, signed) if spans else Window(data)

    def scan_range(
        self, read: Read, size: int, offset: int, length: int, style: Style, signed: SignedSpans = unsigned
    ) -> Window:
        """A range of what `scan` gives for a file of `size` bytes, fetched with `read(offset, length)`."""
        end = min(size, offset + length)
        if end <= offset:
            return Window(b"")
        behind = self._longest
        if style != "plain":
            behind = max(behind, detection.LONGEST) + 2 * jsonl.LOOKBEHIND
        # The end of what is read passes for a torn end of file, which is harmless that far past the range.
        base, stop = max(0, offset - behind), min(size, end + self.reach(style))
        data = read(base, stop - base)
        first, last = offset - base, min(end - base, len(data))
        spans = [span for span in self._find(data, style) if span[0] < last and span[1] > first]
        if not spans or last <= first:
            return Window(data[first:last])
        if style == "transcript":
            before = b"" if b"\n" in data[: first + 1] else _rest_of_line_before(read, base)
            after = b"" if data.find(b"\n", last - 1) >= 0 else _rest_of_line(read, base + len(data), size)
            shift = len(before)
            data, first, last = before + data + after, first + shift, last + shift
            spans = [(start + shift, stop + shift, name) for start, stop, name in spans]
        return _window(data, spans, first, last, style, signed)

    def mask(self, data: bytes, style: Style, signed: SignedSpans = unsigned) -> tuple[bytes, frozenset[str]]:
        """A whole file masked, and the names of what was."""
        window = self.scan(data, style, signed)
        return window.masked(), window.names

    def read(
        self, read: Read, size: int, offset: int, length: int, style: Style, signed: SignedSpans = unsigned
    ) -> tuple[bytes, frozenset[str]]:
        """A range of what `mask` gives."""
        window = self.scan_range(read, size, offset, length, style, signed)
        return window.masked(), window.names

    def reach(self, style: Style) -> int:
        """How far back from the end of a file an append can change its masked view.

        The exception is a transcript's torn last line, which is masked even where it will turn out signed.
        """
        if style == "plain":
            return self._longest
        return max(self._longest + len(rb"\u0000"), detection.LOOKAHEAD)

    def text(self, s: str) -> str:
        """A title or a log message with its secrets and tokens masked."""
        masked, names = self.mask(s.encode(errors="surrogatepass"), "output")
        return masked.decode(errors="replace") if names else s

    def known(self, data: bytes) -> list[Span]:
        """The known secrets that `data` holds whole."""
        return merge(self._find_known(data, torn=False))

    def in_name(self, path: bytes) -> list[Span]:
        """The known secrets and the tokens in a path."""
        return merge([*self._find_known(path, torn=False), *patterns.in_files(path)])

    def holds_git_id(self, data: bytes) -> bool:
        return self._ids is not None and any(self._ids.find(data))

    def _find_known(self, data: bytes, *, torn: bool) -> list[Span]:
        spans: list[Span] = []
        for index in self._indexes:
            spans += index.find(data, torn=torn)
        if self._ids:
            spans += self._ids.find(data)
        return spans

    def _find(self, data: bytes, style: Style) -> list[Span]:
        spans = self._find_known(data, torn=True)
        if style != "plain":
            spans += detection.find(data)
            if self._ids:
                spans += git_ids.in_diffs(data)
        elif self._tokens:
            spans += patterns.in_files(data)
        return spans


def merge(spans: Iterable[Span]) -> list[Span]:
    """Join the spans that overlap or touch. A variable's name says more than a rule's, so it is kept."""
    merged: list[Span] = []
    for start, end, name in sorted(spans, key=lambda span: (span[0], -span[1])):
        if merged and start <= merged[-1][1]:
            first, last, earlier = merged[-1]
            merged[-1] = (first, max(last, end), max(earlier, name, key=detection.rank))
        else:
            merged.append((start, end, name))
    return merged


def clip(spans: Sequence[Span], first: int, last: int) -> list[Span]:
    """The parts of merged `spans` that lie in a range, with offsets from its start."""
    inside = spans[
        bisect_right(spans, first, key=itemgetter(1)) : bisect_left(spans, last, key=itemgetter(0))
    ]
    return [(max(start, first) - first, min(end, last) - first, name) for start, end, name in inside]


def _window(
    data: bytes, spans: list[Span], first: int, last: int, style: Style, signed: SignedSpans
) -> Window:
    left: list[Span] = []
    if style == "transcript":
        spans, left = jsonl.narrow(data, spans, signed)
    flags = frozenset(f"thinking:{name}" for _, _, name in clip(merge(left), first, last))
    return Window(data[first:last], clip(merge(spans), first, last), flags)


def _rest_of_line_before(read: Read, offset: int) -> bytes:
    """The bytes before `offset`, back past a newline or for longer than any line that is parsed."""
    data = b""
    while offset and len(data) <= jsonl.LONGEST_LINE and b"\n" not in data:
        step = min(offset, max(len(data), 64 * 1024))
        offset -= step
        data = read(offset, step) + data
    return data


def _rest_of_line(read: Read, offset: int, size: int) -> bytes:
    data = b""
    while offset < size and len(data) <= jsonl.LONGEST_LINE and b"\n" not in data:
        step = min(size - offset, max(len(data), 64 * 1024))
        data += read(offset, step)
        offset += step
    return data
