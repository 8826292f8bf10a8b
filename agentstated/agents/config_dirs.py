"""Finds an agent's config directories in a container, and watches the way to those that may yet appear."""

import errno
import posixpath
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

from agentstated.agents.convention import Convention
from agentstated.agents.lookups import Lookups
from agentstated.agents.sessions import Import
from agentstated.fs.base import Stat
from agentstated.paths import within
from agentstated.runtimes.access import Activity

MOST_PLACES = 500


@dataclass
class Config:
    """A config directory."""

    # As the CLI knows it, which may lead through symlinks.
    path: str
    home: str
    # Of the processes that use it. It is read for a few paths, and never stored.
    env: Mapping[str, str] = field(default_factory=dict, repr=False)


class ConfigDirs:
    def __init__(self, lookups: Lookups, convention: Convention, importing: Import | None) -> None:
        self._lookups, self._convention, self._importing = lookups, convention, importing
        self._access, self._fs = lookups.access, lookups.access.filesystem
        lookups.landmarks.add(convention.sessions)
        self.homes = {"/root"}
        # Possible config directories by the path that a process would use, and existing ones by real path.
        self.candidates: dict[str, Config] = {}
        self.found: dict[str, Config] = {}
        # A change to one of these paths calls for a full scan.
        self.on_the_way = {"/home"}
        # By path, why it could not be read.
        self.errors: dict[str, str] = {}
        self._scanned = 0

    def learn_environment(self, env: Mapping[str, str], cwd: str) -> None:
        self._lookups.secrets.learn_environment(env)
        if self._importing:
            self._add(self._importing.folder, posixpath.dirname(self._importing.folder), env)
            return
        for path, home in self._convention.config_dirs(env, cwd):
            self._add(path, home, env)

    def _learn_homes(self, homes: Collection[str]) -> None:
        for home in homes:
            if home.startswith("/home/") and len(self.homes) < MOST_PLACES:
                self.homes.add(home)
            if not self._importing:
                self._add(posixpath.join(home, self._convention.name), home, {})

    def notice(self, activity: Activity, *, deep: bool) -> bool:
        """Whether a config directory may have come, gone or become readable since `scan`."""
        if deep or any("/home" in (path, path.rpartition("/")[0]) for path in activity.paths):
            self._learn_homes(self._lookups.homes())
        return (
            activity.everything
            or self._scanned != len(self.candidates)
            or not self.on_the_way.isdisjoint(activity.paths)
            or not activity.paths.isdisjoint(self.errors)
        )

    def search(self, trees: Collection[str], holds_sessions: Callable[[str], bool]) -> bool:
        """Look outside the working `trees` for those that no process points at. True if there are any."""
        before, sessions = len(self.candidates), self._convention.sessions
        for folder in () if self._importing else self._lookups.search(sessions):
            path = posixpath.dirname(folder)
            if path in self.found or any(within(path, t) for t in trees if t not in ("/", *self.homes)):
                continue
            usual = posixpath.basename(path) == self._convention.name
            # Anyone may give a folder that name.
            if usual or holds_sessions(folder):
                self._add(path, posixpath.dirname(path) if usual else "", {})
        return before != len(self.candidates)

    def scan(self, reached: dict[str, bool]) -> None:
        """Bring `found` up to date. `reached` remembers which folders exist, for the length of one scan."""
        found: dict[str, Config] = {}
        self.errors, self._scanned = {}, len(self.candidates)
        for path, candidate in self.candidates.items():
            if real := self.resolve(path, reached):
                config = found.setdefault(real, self.found.get(real) or Config(path, candidate.home))
                config.env = candidate.env or config.env
        if self._access.container.is_folder:
            # A folder may be the host's own root, where other users' homes are closed to us and none of ours.
            self.errors = {}
        self.found = found

    def _add(self, path: str, home: str, env: Mapping[str, str]) -> None:
        if path not in self.candidates and len(self.candidates) < MOST_PLACES and path != "/":
            self.candidates[path] = Config(path, home)
        if env and path in self.candidates:
            self.candidates[path].env = env

    @contextmanager
    def reading(self, path: str) -> Iterator[None]:
        """Agent state that cannot be read must not pass for none."""
        try:
            yield
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ELOOP) and len(self.errors) < MOST_PLACES:
                self.errors[path] = error.strerror or str(error)

    def entries(self, folder: str) -> dict[str, Stat]:
        self._access.watch(folder)
        with self.reading(folder):
            return self._fs.scan(folder) or {}
        return {}

    def reach(self, path: str, reached: dict[str, bool]) -> bool:
        """Whether a folder exists. As much of the way to it as does is watched."""
        way = "/"
        for name in path.split("/"):
            way = posixpath.join(way, name)
            if way not in reached:
                self.on_the_way.add(way)
                reached[way] = way == "/" or self._fs.stat(way) is not None
                if reached[way]:
                    self._access.watch(way)
            if not reached[way]:
                return False
        return True

    def resolve(self, path: str, reached: dict[str, bool]) -> str | None:
        with self.reading(path):
            if self.reach(path, reached) and self.reach(real := self._fs.resolve(path), reached):
                return real
        return None
