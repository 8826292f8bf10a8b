"""Where an agent keeps its state, before and after a restore. No I/O."""

import posixpath
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from agentstated.archive.layout import Layout, unescape
from agentstated.paths import absolute, moved


class Convention(NamedTuple):
    # The config directory's name in a home, and the variable that moves it.
    name: str
    variable: str
    # The folder in it that holds the transcripts.
    sessions: str

    def config_dirs(self, env: Mapping[str, str], cwd: str) -> Iterator[tuple[str, str]]:
        """Those that a process with this environment could use, likeliest first, each with its home."""
        home = absolute(env.get("HOME")) or ""
        if given := absolute(env.get(self.variable), cwd, home):
            yield given, home
        if home:
            yield posixpath.join(home, self.name), home

    def relocated(self, old: Layout, new: Layout, env: Mapping[str, str], same_user: bool) -> str:
        """The config directory of a restored session. The arguments are those of `Agent.relocate`."""
        if config := unescape(new.config) or absolute(env.get(self.variable), unescape(new.work)):
            return config
        if same_user and old.config:
            return follow(unescape(old.config), old, new)
        return new.home and posixpath.join(unescape(new.home), self.name)

    def variables(self, layout: Layout) -> dict[str, str]:
        """What the agent must be told in order to use this config directory."""
        config = unescape(layout.config)
        is_default = config == posixpath.join(unescape(layout.home) or "/", self.name)
        return {} if is_default else {self.variable: config}


def follow(path: str, old: Layout, new: Layout) -> str:
    """Where a path goes with the working directory or the home that holds it."""
    inner = moved(path, unescape(old.work), unescape(new.work)) if old.work != old.home else path
    return inner if inner != path else moved(path, unescape(old.home), unescape(new.home))
