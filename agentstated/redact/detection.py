"""Finds the secrets that nobody has told us of, by their shape or by their context."""

from collections.abc import Iterator
from functools import cache

from agentstated.redact import assignments, patterns
from agentstated.redact.jsonl import Span
from agentstated.redact.literals import Literals

#: No rule covers more than this.
LONGEST = patterns.LONGEST
#: No byte's masking depends on bytes further after it than this.
LOOKAHEAD = patterns.LOOKAHEAD
#: The names under which rules mask. Any other name is a variable's.
RULES = frozenset({*patterns.NAMES, "assigned-secret", "url-password"})
#: Starts the name of one of the agent's own login tokens, which are masked and never sealed.
LOGIN = "login:"
#: The name of a mask over a compressed git object.
GIT_OBJECT = "git object"
#: Names in `Entry.masked` for what was taken out on purpose, and that nothing can put back.
GIT_CREDENTIALS, REDACTED = "git credentials", "redacted"


def find(data: bytes) -> Iterator[Span]:
    for start, anchor in _anchors().find(data):
        rule = patterns.spans if anchor in patterns.ANCHORS else assignments.spans
        yield from rule(data, start, anchor)


def rank(name: str) -> int:
    """Where spans overlap, the name with the highest rank stands for all of them."""
    if name in RULES:
        return 1 if name in patterns.NAMES else 0
    return 3 if name.startswith(LOGIN) else 2


@cache
def _anchors() -> Literals:
    return Literals([*patterns.ANCHORS, *assignments.ANCHORS])
