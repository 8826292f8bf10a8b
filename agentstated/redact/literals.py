"""A search for many short literals at once."""

from collections.abc import Iterator

from ahocorasick_rs import BytesAhoCorasick, Implementation, MatchKind

# The matches in a slice are turned into objects in one call that holds the GIL.
_SLICE = 256 << 10
# A DFA is several times as fast as an NFA, and takes about a kilobyte for each byte of the literals.
_MOST_IN_DFA = 500
# The library vectorises only a leftmost search, and only for this many literals.
_MOST_VECTORISED = 64
# The library holds the GIL while it builds, for about a tenth of a second with this many.
_MOST_AT_ONCE = 40_000


class Literals:
    def __init__(self, literals: list[bytes]) -> None:
        self._literals = literals
        self._longest = max(map(len, literals), default=0)
        kind = Implementation.DFA if len(literals) <= _MOST_IN_DFA else Implementation.ContiguousNFA
        self._every = {
            first: BytesAhoCorasick(literals[first : first + _MOST_AT_ONCE], MatchKind.Standard, kind)
            for first in range(0, len(literals), _MOST_AT_ONCE)
        }
        few = len(literals) <= _MOST_VECTORISED
        self._any = BytesAhoCorasick(literals, MatchKind.LeftmostLongest, kind) if few else None

    def find(self, data: bytes) -> Iterator[tuple[int, bytes]]:
        """The offset of every occurrence, overlapping ones too, in no particular order."""
        for base in range(0, len(data), _SLICE):
            part = data[base : base + _SLICE + self._longest]
            if self._any is not None and not self._any.find_matches_as_indexes(part):
                continue
            for first, search in self._every.items():
                for index, start, _ in search.find_matches_as_indexes(part, overlapping=True):
                    if start < _SLICE:
                        yield base + start, self._literals[first + index]
