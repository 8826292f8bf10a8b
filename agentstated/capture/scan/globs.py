"""The `include` and `exclude` patterns."""

import posixpath
import re
from dataclasses import dataclass
from functools import cached_property

from agentstated.errors import UsageError
from agentstated.git.patterns import IgnoreRules


@dataclass(frozen=True)
class Globs:
    """Patterns as in .gitignore. One that starts with a slash is absolute, and the rest lie under `work`."""

    patterns: tuple[str, ...] = ()
    work: str = "/"

    @cached_property
    def absolute(self) -> list[str]:
        work = re.sub(r"[*?\[\\]", r"\\\g<0>", self.work.rstrip("/"))
        found = []
        for pattern in self.patterns:
            text = pattern.removeprefix("!")
            sign, slash = "!" if text != pattern else "", "/" if text.endswith("/") else ""
            if not text.startswith("/"):
                text = f"{work}/{text}" if "/" in text.rstrip("/") else f"{work}/**/{text}"
            found.append(sign + posixpath.normpath(text) + slash)
        return found

    @cached_property
    def starts(self) -> frozenset[str]:
        """The deepest path that each pattern spells out in full."""
        spelt = (
            re.sub(r"/(?:\\.|[^/\\*?\[])*[*?\[].*", "", p, count=1) for p in self.absolute if p[0] != "!"
        )
        return frozenset(re.sub(r"\\(.)", r"\1", start).rstrip("/") or "/" for start in spelt)

    @cached_property
    def _rules(self) -> IgnoreRules:
        return IgnoreRules(self.absolute)

    def check(self) -> None:
        if self.patterns and self._rules.malformed:
            raise UsageError(f"bad glob among {list(self.patterns)}: look for an open [ or a final backslash")

    def match(self, path: str, is_dir: bool = False) -> bool:
        return bool(self.patterns) and self._rules.covers(path, is_dir)
