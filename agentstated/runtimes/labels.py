"""The labels by which a container tells agentstated what to do with it."""

from collections.abc import Iterable, Mapping
from difflib import get_close_matches

PREFIX = "agentstated."
ENABLE = PREFIX + "enable"
WORKSPACE = PREFIX + "workspace"
RETAIN = PREFIX + "retain"
RESTORE = PREFIX + "restore"
RESTORE_BRANCH = RESTORE + ".branch"
RESTORE_AT = RESTORE + ".at"
RESTORE_BEFORE = RESTORE + ".before"
RESTORE_CHOICES = (RESTORE_BRANCH, RESTORE_AT, RESTORE_BEFORE)
# Set by `agentstated run`, not by users.
RUNNER = PREFIX + "runner"
KNOWN = (ENABLE, WORKSPACE, RETAIN, RESTORE, *RESTORE_CHOICES, RUNNER)

# A name with another prefix is taken for ours only if it is this alike: "agentstate.restore" is.
_LIKENESS = 0.9


def is_off(value: str) -> bool:
    return value.strip().lower() in ("false", "0", "no", "off")


def is_enabled(labels: Mapping[str, str], *, opt_in: bool) -> bool:
    """Whether a container with these labels of its own is to be captured."""
    return not is_off(labels[ENABLE]) if ENABLE in labels else not opt_in


def misspelt(names: Iterable[str]) -> list[str]:
    """A line for each label that was meant for agentstated, but is none that it knows."""
    lines = []
    for name in sorted(set(names).difference(KNOWN)):
        ours = name.lower().startswith(PREFIX)
        meant = get_close_matches(name.lower(), KNOWN, 1, 0.8 if ours else _LIKENESS)
        if ours or meant:
            advice = f": did you mean {meant[0]}?" if meant else ""
            lines.append(f"the label {name} is unknown, and has no effect{advice}")
    return lines
