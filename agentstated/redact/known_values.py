"""Finds given values in bytes, in each of the encodings in which programs pass them on."""

import json
from base64 import b64encode
from bisect import bisect_left
from collections.abc import Iterator, Mapping
from functools import cached_property
from urllib.parse import quote_from_bytes

from agentstated.redact import patterns
from agentstated.redact.jsonl import Span
from agentstated.redact.literals import Literals

_ANCHOR = 10
_SHORTEST_TORN = 3
_SHORTEST_BASE64 = 8
_URL_SAFE = bytes.maketrans(b"+/", b"-_")
_BASE64 = frozenset(b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/-_")
_NEVER_ESCAPED = bytes(sorted(_BASE64 - set(b"+/"))) + b".~"


def escaped_forms(value: bytes) -> list[bytes]:
    """A value as it is, in a JSON string, in JSON that a JSON string quotes, and in a URL."""
    if not value.translate(None, _NEVER_ESCAPED):
        return [value]
    texts = [value.decode(errors="surrogateescape")]
    for _ in range(2):
        texts += [json.dumps(text, ensure_ascii=only)[1:-1] for text in texts for only in (False, True)]
    texts.append(json.dumps(value.decode(errors="replace"))[1:-1].replace("/", r"\/"))
    texts.append(quote_from_bytes(value, safe=""))
    return list(dict.fromkeys(text.encode(errors="surrogateescape") for text in texts))


def _base64_forms(value: bytes) -> Iterator[tuple[bytes, int, int]]:
    """At each alignment: the characters that the value alone decides, and how many it shares on each side."""
    for skew in range(3):
        first_bit, end_bit = 8 * skew, 8 * (skew + len(value))
        form = b64encode(bytes(skew) + value)[-(-first_bit // 6) : end_bit // 6]
        if len(form) >= _SHORTEST_BASE64:
            for variant in (form, form.translate(_URL_SAFE)):
                yield variant, 1 if first_bit % 6 else 0, 1 if end_bit % 6 else 0


class KnownValues:
    """An immutable index of `names`, a map from value to the name under which it is masked."""

    def __init__(self, names: Mapping[bytes, str]) -> None:
        self.names = names
        self._forms: dict[bytes, tuple[str, int, int]] = {}
        for value, name in names.items():
            self._forms.update((form, (name, before, after)) for form, before, after in _base64_forms(value))
        for value, name in names.items():
            self._forms.update((form, (name, 0, 0)) for form in escaped_forms(value) if form)
        self.longest = max(map(len, self._forms), default=0) + 2
        # Many values may share their start, so a match is looked up by its length, never compared with each.
        self._lengths: dict[bytes, tuple[int, ...]] = {}
        for form in self._forms:
            if len(form) not in (lengths := self._lengths.get(form[:_ANCHOR], ())):
                self._lengths[form[:_ANCHOR]] = (*lengths, len(form))
        self._anchors = Literals(list(self._lengths))
        self._starts = {anchor[:_SHORTEST_TORN] for anchor in self._lengths}
        shortest = min(map(len, self._forms), default=2 * _ANCHOR)
        # How long a torn end can be, of those that are too short for an anchor to find.
        self._short_ends = range(max(_SHORTEST_TORN, min(patterns.TORN_LENGTH, (shortest + 1) // 2)), _ANCHOR)

    def find(self, data: bytes, *, torn: bool = True) -> Iterator[Span]:
        """With `torn`, also a value that `data` ends in the middle of: its writer may not have finished."""
        size, near_end = len(data), []
        for length in self._short_ends:
            if length <= size and data[size - length : size - length + _SHORTEST_TORN] in self._starts:
                near_end.append(size - length)
        for start, anchor in self._anchors.find(data):
            for length in self._lengths[anchor]:
                if start + length > size:
                    near_end.append(start)
                elif found := self._forms.get(data[start : start + length]):
                    name, before, after = found
                    end = start + length
                    yield (
                        start - 1 if before and start and data[start - 1] in _BASE64 else start,
                        end + 1 if after and end < size and data[end] in _BASE64 else end,
                        name,
                    )
        for start in sorted(set(near_end)) if torn and near_end else ():
            rest = data[start:]
            index = bisect_left(self._sorted, rest)
            for form in self._sorted[index : index + 4]:
                if form.startswith(rest) and _torn_length(form) <= len(rest) < len(form):
                    yield start, size, self._forms[form][0]
                    return

    @cached_property
    def _sorted(self) -> list[bytes]:
        return sorted(self._forms)


def _torn_length(form: bytes) -> int:
    public = patterns.public_prefix().match(form)
    return max(min(patterns.TORN_LENGTH, (len(form) + 1) // 2), public.end() + 1 if public else 0)
