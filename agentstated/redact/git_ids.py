"""Finds the git ids that rest on a guessable secret. Each is a digest that could confirm a guess."""

from collections import defaultdict
from collections.abc import Collection, Iterator

from agentstated import regex
from agentstated.redact.detection import DIFF_IDS, GIT_ID
from agentstated.redact.jsonl import Span
from agentstated.redact.literals import Literals

#: Git abbreviates to no fewer digits, unless it is told to.
_ABBREVIATED = 7
# This many digits are no coincidence, whatever stands around them.
_UNMISTAKABLE = 12
_HEX = regex.lazy(rb"[0-9a-f]{%d,64}+" % _ABBREVIATED)
_HEX_DIGITS = frozenset(b"0123456789abcdef")
# `git diff` also prints the id of a working file, which no object has yet.
_DIFF_START = b"index "
_DIFF = regex.lazy(rb"index ([0-9a-f]{7,64}+(?:,[0-9a-f]{7,64}+)?\.\.[0-9a-f]{7,64}+)")


class GitIds:
    """An immutable index. It finds each id raw, in hex, abbreviated, and as a loose object's file name."""

    longest = len(_DIFF_START) + 3 * 66

    def __init__(self, ids: Collection[bytes]) -> None:
        """An id is raw or in hex. One that was learned from a seal may be only a part of its hex."""
        self._raw, self._texts = set[bytes](), defaultdict[bytes, list[bytes]](list)
        for id in ids:
            text = id if _HEX.fullmatch(id) else id.hex().encode()
            is_whole = len(text) in (40, 64)
            if is_whole:
                self._raw.add(bytes.fromhex(text.decode()))
            for form in (text, text[2:]) if is_whole else (text,):
                self._texts[form[:_ABBREVIATED]].append(form)
        self._anchors = Literals([*self._raw, *self._texts]) if ids else None

    def find(self, data: bytes) -> Iterator[Span]:
        for start, anchor in self._anchors.find(data) if self._anchors else ():
            if anchor in self._raw:
                yield start, start + len(anchor), GIT_ID
            elif digits := _HEX.match(data, start):
                length = max(_shared(digits[0], text) for text in self._texts[anchor])
                is_word = length == len(digits[0]) and not (start and data[start - 1] in _HEX_DIGITS)
                if is_word or length >= _UNMISTAKABLE:
                    yield start, start + length, GIT_ID


def _shared(first: bytes, second: bytes) -> int:
    """The length of their common start."""
    return next((at for at, byte in enumerate(first) if second[at : at + 1] != bytes([byte])), len(first))


def in_diffs(data: bytes) -> Iterator[Span]:
    return ((*line.span(1), DIFF_IDS) for line in _DIFF.finditer(data))
