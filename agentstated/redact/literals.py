"""A search for many short literals at once."""

from collections.abc import Iterator

from ahocorasick_rs import BytesAhoCorasick, Implementation, MatchKind

# The matches in a slice are turned into objects in one call that holds the GIL.
_SLICE = 256 << 10
# A DFA is several times as fast as an NFA, and takes about a kilobyte for each byte of the literals.
_MOST_IN_DFA = 500
# The library vectorises only a leftmost search, and only for this many literals.
_MOST_VECTORISED = 64


class Literals:
    def __init__(self, literals: list[bytes]) -> None:
        self._literals = literals
        self._longest = max(map(len, literals), default=0)
        kind = Implementation.DFA if len(literals) <= _MOST_IN_DFA else Implementation.ContiguousNFA
        self._every = BytesAhoCorasick(literals, MatchKind.Standard, kind)
        few = len(literals) <= _MOST_VECTORISED
        self._any = BytesAhoCorasick(literals, MatchKind.LeftmostLongest, kind) if few else None

    def find(self, data: bytes) -> Iterator[tuple[int, bytes]]:
        """The offset of every occurrence, overlapping ones too."""
        for base in range(0, len(data), _SLICE):
            part = data[base : base + _SLICE + self._longest]
            if self._any is None or self._any.find_matches_as_indexes(part):
                for index, start, _ in self._every.find_matches_as_indexes(part, overlapping=True):
                    if start < _SLICE:
                        yield base + start, self._literals[index]
