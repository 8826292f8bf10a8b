"""Path patterns as in .gitignore and .gitattributes, matched without backtracking.

Each wildcard becomes an atomic group that takes the leftmost match, as in the standard library's
`fnmatch`. A pattern therefore costs at most its length times the path's, however many wildcards it has.
"""

import os
import re
import string
from collections.abc import Iterable, Iterator
from typing import Generic, TypeVar

from agentstated import regex

T = TypeVar("T")

# The size of one compiled expression. Python's other threads cannot run during a match.
_BATCH = 4096
# No path is longer, so no longer pattern is needed.
_MAX_PATTERN = 4096
_SPECIAL = regex.lazy(rb"[*?\[\\]")
_TOKEN = regex.lazy(rb"(?s)\*+|\\.|\[[!^]?+\]?+(?:\[:[a-z]*+:\]|\\.|[^\]\\])*+\]|.")
_MEMBER = regex.lazy(rb"(?s)\[:([a-z]*):\]|\\?(.)(?:-\\?(.))?")
_GRAPHIC = string.ascii_letters + string.digits + string.punctuation
_CLASSES = {
    b"alnum": string.ascii_letters + string.digits,
    b"alpha": string.ascii_letters,
    b"blank": " \t",
    b"cntrl": "".join(map(chr, (*range(32), 127))),
    b"digit": string.digits,
    b"graph": _GRAPHIC,
    b"lower": string.ascii_lowercase,
    b"print": _GRAPHIC + " ",
    b"punct": string.punctuation,
    b"space": " \t\n\r",
    b"upper": string.ascii_uppercase,
    b"xdigit": string.hexdigits,
}


class Patterns(Generic[T]):
    """Patterns that each give a value. The last one that matches a path wins."""

    def __init__(self, rules: Iterable[tuple[bytes, T]]) -> None:
        self._values: list[T] = []
        # The patterns that git skips, because they are malformed.
        self.malformed: list[str] = []
        # By whether the pattern is for the whole path or its last name, and whether it is for folders only.
        self._literals: dict[tuple[bytes, bool, bool], int] = {}
        wild: dict[tuple[bool, bool], list[tuple[int, bytes]]] = {}
        for rule, value in rules:
            pattern = rule.removesuffix(b"/")
            whole, folders_only = b"/" in pattern, pattern != rule
            pattern = pattern.removeprefix(b"/")
            if not _SPECIAL.search(pattern):
                self._literals[pattern, whole, folders_only] = len(self._values)
            elif expression := _translate(pattern):
                wild.setdefault((whole, folders_only), []).append((len(self._values), expression))
            else:
                self.malformed.append(os.fsdecode(rule))
            self._values.append(value)
        self._batches = [(*kind, *batch) for kind, found in wild.items() for batch in _compiled(found)]

    def match(self, path: str, is_dir: bool) -> T | None:
        """The value for a path relative to the patterns' folder. Its parents are not considered."""
        if not self._values:
            return None
        full = os.fsencode(path)
        name = full.rpartition(b"/")[2]
        literal = self._literals.get
        last = max(literal((full, True, False), -1), literal((name, False, False), -1))
        if is_dir:
            last = max(last, literal((full, True, True), -1), literal((name, False, True), -1))
        for whole, folders_only, expression, numbers in self._batches:
            applies = numbers[0] > last and (is_dir or not folders_only)
            if applies and (found := expression.match(full if whole else name)) and found.lastindex:
                last = max(last, numbers[found.lastindex - 1])
        return self._values[last] if last >= 0 else None


class IgnoreRules(Patterns[bool]):
    """The lines of a .gitignore. `match` gives True for "ignore", and False for a "!" pattern."""

    def __init__(self, lines: Iterable[str | bytes]) -> None:
        kept = (_without_trailing_spaces(os.fsencode(line)) for line in lines)
        rules = (line for line in kept if line and not line.startswith(b"#"))
        super().__init__((line.removeprefix(b"!"), not line.startswith(b"!")) for line in rules)

    def covers(self, path: str, is_dir: bool) -> bool:
        """What the innermost of the path and its parents that any pattern matches is given.

        Unlike in git, a "!" pattern can therefore take a file back out of a matched folder.
        """
        path = path.strip("/")
        while path:
            if (verdict := self.match(path, is_dir)) is not None:
                return verdict
            path, is_dir = path.rpartition("/")[0], True
        return False


def lines_of(data: bytes) -> list[bytes]:
    return data.removeprefix(b"\xef\xbb\xbf").replace(b"\r\n", b"\n").split(b"\n")


def _without_trailing_spaces(line: bytes) -> bytes:
    bare = line.rstrip(b" ")
    escaped = (len(bare) - len(bare.rstrip(b"\\"))) % 2
    return line[: len(bare) + escaped]


def _compiled(expressions: list[tuple[int, bytes]]) -> Iterator[tuple[re.Pattern[bytes], list[int]]]:
    """Batches, last pattern first. The empty group that ends each alternative says which one matched."""
    while expressions:
        batch, size = [], 0
        while expressions and size < _BATCH:
            batch.append(expressions.pop())
            size += len(batch[-1][1])
        source = b"|".join(expression + rb"\Z()" for _, expression in batch)
        yield re.compile(source, re.DOTALL), [number for number, _ in batch]


def _translate(pattern: bytes) -> bytes | None:
    """The regular expression for a pattern, or None if it is malformed."""
    if len(pattern) > _MAX_PATTERN:
        return None
    names: list[list[bytes]] = [[]]
    for found in _TOKEN.finditer(pattern):
        if found[0] in (b"[", b"\\"):
            return None
        if found[0] in (b"/", b"\\/"):
            names.append([])
        else:
            names[-1].append(found[0])
    # The runs of names between one "**/" and the next.
    runs = [b""]
    for place, tokens in enumerate(names, 1):
        is_last = place == len(names)
        if len(tokens) == 1 and tokens[0].startswith(b"**"):
            if is_last:
                runs[-1] += b".+"
            else:
                runs.append(b"")
        elif (name := _name(tokens)) is None:
            return None
        else:
            runs[-1] += name if is_last else name + b"/"
    runs[-1] += rb"\Z"
    return runs[0] + b"".join(b"(?>(?:[^/]*+/)*?%s)" % run for run in runs[1:] if run)


def _name(tokens: list[bytes]) -> bytes | None:
    """The expression for one whole name of a path."""
    runs = [b""]
    for token in tokens:
        if token.startswith(b"*"):
            runs.append(b"")
        elif token == b"?":
            runs[-1] += b"[^/]"
        elif not token.startswith(b"["):
            runs[-1] += re.escape(token[-1:])
        elif members := _bracket(token[1:-1]):
            runs[-1] += members
        else:
            return None
    runs[-1] += b"(?![^/])"
    return runs[0] + b"".join(b"(?>[^/]*?%s)" % run for run in runs[1:])


def _bracket(inside: bytes) -> bytes | None:
    negated = inside.startswith((b"!", b"^"))
    members = b""
    for name, low, high in _MEMBER.findall(inside[1:] if negated else inside):
        if not low and name not in _CLASSES:
            return None
        if not low:
            members += re.escape(_CLASSES[name].encode())
        else:
            members += b"\\x%02x-\\x%02x" % (low[0], max(low, high)[0])
    return b"(?!/)[%s%s]" % (b"^" if negated else b"", members)
