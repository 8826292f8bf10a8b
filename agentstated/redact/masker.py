"""Hides credentials behind `*` bytes of the same length, so that offsets and sizes stay true."""

import json
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import Literal
from urllib.parse import quote_from_bytes

from ahocorasick_rs import BytesAhoCorasick, Implementation, MatchKind

from agentstated.redact import assignments, jsonl, patterns
from agentstated.redact.jsonl import Span

#: "plain" masks live secrets. "output" adds well-known token shapes and assignments.
#: "transcript" is "output" that keeps JSON valid and signed thinking intact.
Style = Literal["plain", "output", "transcript"]
Read = Callable[[int, int], bytes]

_ANCHOR_LENGTH = 16
_NOTHING: frozenset[str] = frozenset()


class Masker:
    """Masks `secrets`, a map from value to variable name. Immutable, and safe to share between threads."""

    def __init__(self, secrets: Mapping[bytes, str]) -> None:
        self._names = {form: name for secret, name in secrets.items() if secret for form in _forms(secret)}
        self._longest = max(map(len, self._names), default=0)
        self._by_anchor: dict[bytes, list[bytes]] = {}
        for form in self._names:
            self._by_anchor.setdefault(form[:_ANCHOR_LENGTH], []).append(form)
        self._torn_starts = [(form[: _torn_length(form)], form) for form in self._names]

    def mask(self, data: bytes, style: Style) -> tuple[bytes, frozenset[str]]:
        """A whole file masked, and the names of what was. `thinking:NAME` flags a secret that had to stay."""
        spans = self._find(data, style)
        return _apply(data, spans, 0, len(data), style) if spans else (data, _NOTHING)

    def read(
        self, read: Read, size: int, offset: int, length: int, style: Style
    ) -> tuple[bytes, frozenset[str]]:
        """A range of what `mask` gives for a file of `size` bytes, fetched with `read(offset, length)`."""
        end = min(size, offset + length)
        if end <= offset:
            return b"", _NOTHING
        behind = self._longest
        if style != "plain":
            behind = max(behind, patterns.LONGEST) + 2 * jsonl.LOOKBEHIND
        # The window's end passes for a torn end of file, which is harmless that far past the range.
        base, stop = max(0, offset - behind), min(size, end + self.reach(style))
        data = read(base, stop - base)
        first, last = offset - base, min(end - base, len(data))
        spans = [span for span in self._find(data, style) if span[0] < last and span[1] > first]
        if not spans or last <= first:
            return data[first:last], _NOTHING
        if style == "transcript":
            before = b"" if b"\n" in data[: first + 1] else _rest_of_line_before(read, base)
            after = b"" if data.find(b"\n", last - 1) >= 0 else _rest_of_line(read, base + len(data), size)
            shift = len(before)
            data, first, last = before + data + after, first + shift, last + shift
            spans = [(start + shift, stop + shift, name) for start, stop, name in spans]
        return _apply(data, spans, first, last, style)

    def reach(self, style: Style) -> int:
        """How far back from the end of a file an append can change its masked view.

        The exception is a transcript's torn last line, which is masked even where it will turn out signed.
        """
        return self._longest if style == "plain" else max(self._longest + len(rb"\u0000"), patterns.LOOKAHEAD)

    def text(self, s: str) -> str:
        """A title, name or log message with its secrets and tokens masked."""
        masked, names = self.mask(s.encode(errors="surrogatepass"), "output")
        return masked.decode(errors="replace") if names else s

    @cached_property
    def _secret_search(self) -> "_Search":
        return _Search(list(self._by_anchor))

    @cached_property
    def _full_search(self) -> "_Search":
        return _Search(list({*self._by_anchor, *patterns.ANCHORS}))

    def _find(self, data: bytes, style: Style) -> list[Span]:
        if style == "plain" and not self._names:
            return []
        spans = self._torn(data)
        search = self._secret_search if style == "plain" else self._full_search
        for start, anchor in search.occurrences(data):
            for form in self._by_anchor.get(anchor, ()):
                if data.startswith(form, start):
                    spans.append((start, start + len(form), self._names[form]))
            if style != "plain" and anchor in patterns.ANCHORS:
                spans.extend(patterns.spans(data, start, anchor))
        if style != "plain":
            named = {span[:2] for span in spans}
            for start, anchor in _ASSIGNMENTS.occurrences(data):
                spans.extend(span for span in assignments.spans(data, start, anchor) if span[:2] not in named)
        return spans

    def _torn(self, data: bytes) -> list[Span]:
        """The secrets that `data` ends in the middle of."""
        spans = []
        for head, form in self._torn_starts:
            start = data.find(head, max(0, len(data) - len(form) + 1))
            while start >= 0 and not form.startswith(data[start:]):
                start = data.find(head, start + 1)
            if start >= 0:
                spans.append((start, len(data), self._names[form]))
        return spans


class _Search:
    """Finds every occurrence of some short literals, overlapping ones too."""

    def __init__(self, anchors: list[bytes]) -> None:
        self._anchors = anchors
        # Only the leftmost kind of search is vectorised, so the other runs just where that one hits.
        self._leftmost = BytesAhoCorasick(anchors, MatchKind.LeftmostLongest, Implementation.ContiguousNFA)
        self._every = BytesAhoCorasick(anchors, MatchKind.Standard, Implementation.ContiguousNFA)

    def occurrences(self, data: bytes) -> Iterator[tuple[int, bytes]]:
        for _, start, end in self._leftmost.find_matches_as_indexes(data):
            nearby = data[start : end + _ANCHOR_LENGTH]
            for index, distance, _ in self._every.find_matches_as_indexes(nearby, overlapping=True):
                if start + distance < end:
                    yield start + distance, self._anchors[index]


# Apart from the rest, as a search for more than 64 literals is not vectorised.
_ASSIGNMENTS = _Search(list(assignments.ANCHORS))


def _forms(secret: bytes) -> set[bytes]:
    """A secret as it is, in a URL, in a JSON string, and in JSON that a JSON string quotes."""
    texts = {secret.decode(errors="surrogateescape")}
    for _ in range(2):
        texts |= {json.dumps(text, ensure_ascii=only)[1:-1] for text in texts for only in (False, True)}
    texts.add(json.dumps(secret.decode(errors="replace"))[1:-1].replace("/", r"\/"))
    texts.add(quote_from_bytes(secret, safe=""))
    return {text.encode(errors="surrogateescape") for text in texts}


def _torn_length(form: bytes) -> int:
    public = patterns.PUBLIC_PREFIX.match(form)
    return max(min(patterns.TORN_LENGTH, (len(form) + 1) // 2), public.end() + 1 if public else 0)


def _apply(
    data: bytes, spans: list[Span], first: int, last: int, style: Style
) -> tuple[bytes, frozenset[str]]:
    """`data[first:last]` with `spans` masked."""
    signed: list[Span] = []
    if style == "transcript":
        spans, signed = jsonl.narrow(data, spans)
    names = frozenset(name for start, end, name in spans + signed if start < last and end > first)
    if not spans:
        return data[first:last], names
    masked = bytearray(memoryview(data)[first:last])
    for start, end, _ in spans:
        start, end = max(start, first), min(end, last)
        if start < end:
            masked[start - first : end - first] = b"*" * (end - start)
    return bytes(masked), names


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
