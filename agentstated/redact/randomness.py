"""Tells generated strings from words and identifiers, by the pairs of letters in them."""

from itertools import pairwise

from agentstated import regex

# For each letter, those that often follow it in English and in identifiers.
_FOLLOWERS = (
    "a:bcdgiklmnprstuvwxy b:aeijlorsuy c:acehiklortuy d:abdeilorsuy e:abcdefgilmnpqrstvwxy f:aefilortuy "
    "g:aeghilnorsu h:aeiortu i:abcdefglmnoprstvxz j:aeosu k:aeisuw l:adefilostuvy m:abdeilmopsuy "
    "n:acdefgiklnopstuvy o:abcdfgijklmnoprstuvwx p:adehiloprstuwy q:lu r:acdefgiklmnorstuvy "
    "s:acehiklopqstuwy t:acehilmoprstuxy u:abcdefgilmnprst v:aeio w:adehinors x:acept y:eimnopst z:aeio"
)
_PAIRS = [(row[0], second) for row in _FOLLOWERS.split() for second in row[2:]]
_NATURAL = frozenset(
    (ord(first), ord(second))
    for a, b in _PAIRS
    for first, second in ((a, b), (a.upper(), b), (a.upper(), b.upper()))
)
# A capital that starts a word within an identifier.
_NEW_WORD = regex.lazy(rb"(?<=[a-z]{2})(?=[A-Z][a-z]{2})|[-_.:/ ]+")
_HEX = regex.lazy(rb"(?=.*[0-9])(?:[0-9a-f]{16,}|[0-9A-F]{16,})")
_PLACEHOLDER = regex.lazy(
    rb"(?i)example|placeholder|change[-_]?(?:me|this)|redacted|dummy|your[-_]?(?:api|pass|tok|key|sec)"
    rb"|xxxxx|abcdefghijkl|anonymous|\.\.\.|\*{4}"
)


def is_placeholder(value: bytes) -> bool:
    return len(set(value)) < 5 or bool(_PLACEHOLDER.search(value))


def is_guessable(value: bytes) -> bool:
    """Whether someone who can test guesses might hit on it: it is short, or made of words."""
    if len(value) < 16:
        return True
    pairs = [pair for word in _NEW_WORD.split(value) for pair in pairwise(word)]
    return len(value) < 40 and 2 * sum(pair in _NATURAL for pair in pairs) >= len(pairs)


def is_random(value: bytes, *, sure: bool = False) -> bool:
    """About one pair in five is natural in a generated string, and nine in ten are in an identifier."""
    if _HEX.fullmatch(value):
        return True
    pairs = [pair for word in _NEW_WORD.split(value) for pair in pairwise(word)]
    letters = sum(chr(byte).isalpha() for byte in value)
    if len(pairs) < (11 if sure else 5) or letters * 4 < len(value):
        return False
    return sum(pair in _NATURAL for pair in pairs) < len(pairs) * (0.45 if sure else 0.55)
