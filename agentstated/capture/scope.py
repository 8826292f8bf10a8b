"""What belongs to a session in one container: where to look, and what to take there."""

import posixpath
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

from agentstated.agents.claude import locations
from agentstated.archive.layout import Layout
from agentstated.archive.records import Kind
from agentstated.capture import exclusions
from agentstated.errors import UsageError
from agentstated.git.checkout import Checkout
from agentstated.paths import within
from agentstated.redact.credential_files import CREDENTIAL_FILE, CREDENTIAL_FOLDER
from agentstated.runtimes.container import Container

SYSTEM = "outside the agent's work"
EXCLUDED = "matches capture.exclude"
IGNORED = "git-ignored, in a bind mount"
# These only pass a path by. What the session already holds of it stays.
PASSED_BY = (SYSTEM, IGNORED)

_SYSTEM_FOLDERS = frozenset(
    {
        *("bin", "boot", "dev", "etc", "lib", "lib32", "lib64", "libx32", "media", "mnt", "nix", "opt"),
        *("proc", "run", "sbin", "snap", "sys", "tmp", "usr", "var", "lost+found", ".dockerenv"),
    }
)


class Rule(NamedTuple):
    kind: Kind
    # "changed" is since the container was made; "included" is what an `include` glob matches.
    take: Literal["all", "changed", "included"] = "all"
    # Inside a git folder, where no name means a cache or a credential.
    git: bool = False


TRANSCRIPT, MEMORY, SCRATCHPAD = Rule("transcript"), Rule("memory"), Rule("scratchpad")
CHANGED, INCLUDED = Rule("artifact", "changed"), Rule("artifact", "included")
GIT = Rule("artifact", "changed", git=True)


@dataclass(frozen=True)
class Globs:
    """Patterns as in .gitignore. One that starts with a slash is absolute, and the rest lie under `work`."""

    patterns: Sequence[str] = ()
    work: str = "/"

    @cached_property
    def absolute(self) -> list[str]:
        work = re.sub(r"[*?\[\\]", r"\\\g<0>", self.work.rstrip("/"))
        found = []
        for pattern in self.patterns:
            sign, text = "!" * pattern.startswith("!"), pattern.removeprefix("!")
            if not text.startswith("/"):
                text = f"{work}/{text}" if "/" in text.rstrip("/") else f"{work}/**/{text}"
            found.append(sign + posixpath.normpath(text) + "/" * text.endswith("/"))
        return found

    @cached_property
    def starts(self) -> set[str]:
        """The deepest path that each pattern spells out in full."""
        spelt = (
            re.sub(r"/(?:\\.|[^/\\*?\[])*[*?\[].*", "", p, count=1) for p in self.absolute if p[0] != "!"
        )
        return {re.sub(r"\\(.)", r"\1", start).rstrip("/") or "/" for start in spelt}

    @cached_property
    def match(self) -> Callable[[str], bool]:
        """A folder's path needs a slash at its end."""
        if not self.patterns:
            return lambda path: False
        from pathspec import GitIgnoreSpec

        try:
            return GitIgnoreSpec.from_lines(self.absolute).match_file
        except (ValueError, re.error) as error:
            raise UsageError(f"bad glob among {list(self.patterns)}: {error}") from None


@dataclass(frozen=True)
class Scope:
    container: Container
    layout: Layout
    roots: dict[str, Rule]
    # Entered only by way of a root inside them: config and temp directories, and our own.
    barriers: frozenset[str] = frozenset()
    # Of these, only entries that do not start with a dot are the agent's work.
    homes: frozenset[str] = frozenset()
    # The names of the file history's copies of credential files.
    withheld: frozenset[str] = frozenset()
    include: Globs = Globs()
    exclude: Globs = Globs()
    checkout: Checkout | None = field(default=None, compare=False)
    # People work in a bind-mounted checkout too, and what they keep out of git is their own.
    spare_ignored: bool = False

    @cached_property
    def below(self) -> dict[str, list[str]]:
        """For each root and each of their ancestors, the roots at or under it."""
        found: dict[str, list[str]] = {}
        for root in self.roots:
            found.setdefault(path := root, []).append(root)
            while path != "/":
                found.setdefault(path := posixpath.dirname(path), []).append(root)
        return found

    def rule_for(self, folder: str, name: str, path: str, rule: Rule, is_dir: bool) -> Rule | str:
        """The rule for an entry of a folder that `rule` governs, or why it is left out."""
        if rule.git:
            return rule
        if not is_dir and (reason := exclusions.file_exclusion(path)):
            return reason
        if rule.kind == "transcript":
            return CREDENTIAL_FILE if name in self.withheld else rule
        if self.exclude.patterns and self.exclude.match(path + "/" * is_dir):
            return EXCLUDED
        reason = exclusions.folder_exclusion(path, ()) if is_dir else None
        if rule.kind == "artifact" and not reason:
            if rule.take != "included" and _is_memory(folder, name, is_dir):
                return MEMORY
            if name == ".git" and is_dir and rule.take != "included":
                return GIT
            if (folder == "/" and name in _SYSTEM_FOLDERS) or (name[0] == "." and folder in self.homes):
                reason = None if name == locations.CONFIG or name.startswith(".git") else SYSTEM
            elif self.spare_ignored and self._ignored(path, is_dir):
                return INCLUDED if is_dir and self.include.patterns else IGNORED
        return self.despite(path, reason) if reason else rule

    def _ignored(self, path: str, is_dir: bool) -> bool:
        ignored = self.checkout is not None and self.checkout.ignored(path, is_dir)
        return ignored and not self.include.match(path + "/" * is_dir)

    def despite(self, path: str, reason: str) -> Rule | str:
        """A folder that is left out is still entered for an `include` glob that spells out its path."""
        wanted = any(within(start, path) for start in self.include.starts)
        return INCLUDED if wanted and reason != CREDENTIAL_FOLDER else reason

    def wants_old(self, path: str, rule: Rule) -> bool:
        """Whether to take a file that has not changed since the container was made."""
        if rule.git:
            return bool(self.checkout and self.container.mount_of(path) and self.checkout.needs(path))
        return self.include.match(path)


def _is_memory(folder: str, name: str, is_dir: bool) -> bool:
    if name in locations.MEMORY_FILES:
        return not is_dir
    return name in locations.MEMORY_ENTRIES and folder.endswith("/" + locations.CONFIG)
