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
# Followed by the tag's key.
TAG = PREFIX + "tag."
# Set by `agentstated run`, not by users.
RUNNER = PREFIX + "runner"
KNOWN = (ENABLE, WORKSPACE, RETAIN, RESTORE, *RESTORE_CHOICES, RUNNER)

# Each checkpoint's header holds the tags.
LONGEST_TAGS = 2000

# A name with another prefix is taken for ours only if it is this alike: "agentstate.restore" is.
_LIKENESS = 0.9


def is_off(value: str) -> bool:
    return value.strip().lower() in ("false", "0", "no", "off")


def is_enabled(labels: Mapping[str, str], *, opt_in: bool) -> bool:
    """Whether a container with these labels of its own is to be captured."""
    return not is_off(labels[ENABLE]) if ENABLE in labels else not opt_in


def tags(labels: Mapping[str, str]) -> dict[str, str]:
    """None at all if they are too long, as `tag_problems` then says."""
    found = {name[len(TAG) :]: value for name, value in labels.items() if _is_tag(name)}
    return found if sum(len(key) + 1 + len(value) for key, value in found.items()) <= LONGEST_TAGS else {}


def tag_problems(labels: Mapping[str, str]) -> list[str]:
    if any(map(_is_tag, labels)) and not tags(labels):
        return [f"the {TAG}* labels are over {LONGEST_TAGS} characters together, and have no effect"]
    return []


def _is_tag(name: str) -> bool:
    return name.startswith(TAG) and name != TAG


def restore_reference(given: Mapping[str, str]) -> str | None:
    reference = given.get(RESTORE, "").strip()
    # "0" switches other labels off, but here it is the start of an id.
    return reference if reference == "0" or (reference and not is_off(reference)) else None


def misspelt(names: Iterable[str]) -> list[str]:
    """A line for each label that was meant for agentstated, but is none that it knows."""
    lines = []
    for name in sorted(name for name in set(names).difference(KNOWN) if not _is_tag(name)):
        ours = name.lower().startswith(PREFIX)
        meant = get_close_matches(name.lower(), KNOWN, 1, 0.8 if ours else _LIKENESS)
        if name.lower().startswith(TAG[:-1]):
            meant = [f"{TAG}KEY"]
        if ours or meant:
            advice = f": did you mean {meant[0]}?" if meant else ""
            lines.append(f"the label {name} is unknown, and has no effect{advice}")
    return lines
