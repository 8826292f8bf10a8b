"""Finds the secrets that nobody has told us of, by their shape or by their context."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cache, partial

from agentstated.redact import contexts, patterns
from agentstated.redact.jsonl import Span
from agentstated.redact.literals import Literals

#: No rule covers more than this.
LONGEST = patterns.LONGEST
#: No byte's masking depends on bytes further after it than this.
LOOKAHEAD = 512
#: The names of masks over a git id that rests on a guessable secret, and over the ids in a diff's header.
GIT_ID, DIFF_IDS = "git id", "git diff ids"
#: The names under which rules mask. Any other name is a variable's.
RULES = patterns.NAMES | contexts.NAMES | {DIFF_IDS}
#: Starts the name of one of the agent's own login tokens, which are masked and never sealed.
LOGIN = "login:"
#: The name of a mask over a compressed git object.
GIT_OBJECT = "git object"
#: Names in `Entry.masked` for what was taken out on purpose, and that nothing can put back.
GIT_CREDENTIALS, REDACTED = "git credentials", "redacted"


def find(data: bytes) -> Iterator[Span]:
    """One pass finds every rule's anchors. Each rule then looks at a bounded stretch around its own."""
    anchors, rules = _rules()
    for start, anchor in anchors.find(data.lower()):
        for rule in rules[anchor]:
            yield from rule(data, start)


def rank(name: str) -> int:
    """Where spans overlap, the name with the highest rank stands for all of them."""
    if name in RULES:
        return 1 if name in patterns.NAMES else 0
    return 3 if name.startswith(LOGIN) else 2


@cache
def _rules() -> tuple[Literals, dict[bytes, list[contexts.Rule]]]:
    rules: dict[bytes, list[contexts.Rule]] = defaultdict(list)
    for anchor in patterns.ANCHORS:
        rules[anchor.lower()].append(partial(patterns.spans, anchor))
    for anchor, more in contexts.RULES.items():
        rules[anchor] += more
    return Literals(list(rules)), rules
