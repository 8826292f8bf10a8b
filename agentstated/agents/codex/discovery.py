"""Finds Codex's rollouts in a container, wherever it keeps them, and learns its credentials on the way."""

import posixpath
from collections.abc import Collection
from dataclasses import dataclass
from stat import S_ISDIR, S_ISREG

from agentstated.agents.codex import credentials, locations, records
from agentstated.agents.codex.locations import RolloutName
from agentstated.agents.config_dirs import Config, ConfigDirs
from agentstated.agents.decoding import json_object
from agentstated.agents.lookups import Lookups
from agentstated.agents.sessions import TITLE_SOURCE, Import
from agentstated.fs.base import Stat
from agentstated.fs.lines import LogReader
from agentstated.runtimes.access import Activity

# Rollouts lie in folders for the year, the month and the day.
_DEPTH = 3
_USUAL_FIRST_LINE = 64 << 10
_MOST_SNAPSHOTS = 200
_MOST_TITLES = 100_000


@dataclass(eq=False)
class Rollout:
    name: RolloutName
    config: Config
    # The real path, and the one that Codex knows.
    path: str
    known_as: str
    stat: Stat
    header: records.Header | None = None


class Discovery:
    def __init__(self, lookups: Lookups, importing: Import | None) -> None:
        self._lookups, self._fs = lookups, lookups.access.filesystem
        self.dirs = ConfigDirs(lookups, locations.CONVENTION, importing)
        # By real path.
        self.rollouts: dict[str, Rollout] = {}
        # By thread, the name that the user or Codex gave it.
        self.titles: dict[str, str] = {}
        # By real path, each watched folder of rollouts: its config directory, its path there, and its depth.
        self._folders: dict[str, tuple[Config, str, int]] = {}
        self._learned: dict[str, Stat] = {}
        self._logs = LogReader(self._fs)
        self._changed: set[str] = set()
        # It grows whenever a rollout comes, goes or is replaced.
        self.revision = 0

    def update(self, activity: Activity, *, deep: bool, trees: Collection[str]) -> set[str]:
        """Take in what happened, and return the threads that it concerns."""
        if self.dirs.notice(activity, deep=deep):
            self._scan_all()
        elif self.dirs.found:
            self._follow(activity.paths)
        if deep and self.dirs.search(trees, self._holds_sessions):
            self._scan_all()
        changed, self._changed = self._changed, set()
        return changed

    def header(self, rollout: Rollout) -> records.Header | None:
        """None until its first line is whole."""
        for limit in (_USUAL_FIRST_LINE, records.LONGEST_FIRST_LINE) if rollout.header is None else ():
            with self.dirs.reading(rollout.path):
                line, newline, _ = (self._fs.read_if_there(rollout.path, limit) or b"").partition(b"\n")
                if newline or len(line) == records.LONGEST_FIRST_LINE:
                    rollout.header = records.header(line)
                    break
        return rollout.header

    def _holds_sessions(self, folder: str, depth: int = 0) -> bool:
        names = self._lookups.peek(folder)
        if depth == _DEPTH:
            return any(map(locations.rollout_name, names))
        dates = sorted(filter(str.isdigit, names))[-2:]
        return any(self._holds_sessions(f"{folder}/{name}", depth + 1) for name in dates)

    def _scan_all(self) -> None:
        dirs, reached = self.dirs, dict[str, bool]()
        dirs.scan(reached)
        self._folders, met = {}, set[str]()
        for real, config in dirs.found.items():
            for name in (*credentials.FILES, locations.TITLES):
                self._read(f"{real}/{name}")
            for name, depth in ((locations.SESSIONS, 0), (locations.ARCHIVE, _DEPTH)):
                if folder := dirs.resolve(f"{real}/{name}", reached):
                    self._lookups.found_state()
                    met |= self._scan(folder, config, f"{config.path}/{name}", depth)
            if dirs.reach(folder := f"{real}/{locations.SNAPSHOTS}", reached):
                entries = dirs.entries(folder)
                for name in sorted(entries, key=lambda name: entries[name].mtime_ns)[-_MOST_SNAPSHOTS:]:
                    self._read(f"{folder}/{name}")
        for path in self.rollouts.keys() - met:
            self._note(path, None)

    def _scan(self, folder: str, config: Config, known_as: str, depth: int) -> set[str]:
        """Returns the paths that it met."""
        self._folders[folder], met = (config, known_as, depth), set()
        for name, stat in self.dirs.entries(folder).items():
            if not S_ISDIR(stat.mode):
                met.add(f"{folder}/{name}")
                self._note(f"{folder}/{name}", stat)
            elif depth < _DEPTH:
                met |= self._scan(f"{folder}/{name}", config, f"{known_as}/{name}", depth + 1)
        return met

    def _follow(self, paths: Collection[str]) -> None:
        for path in paths:
            folder, name = posixpath.split(path)
            if folder in self._folders:
                if not locations.rollout_name(name):
                    # A folder has come or gone, which happens about once a day.
                    return self._scan_all()
                with self.dirs.reading(path):
                    self._note(path, self._fs.stat(path))
            elif (folder in self.dirs.found and name in (*credentials.FILES, locations.TITLES)) or (
                folder.endswith(f"/{locations.SNAPSHOTS}") and posixpath.dirname(folder) in self.dirs.found
            ):
                self._read(path)
        return None

    def _note(self, path: str, stat: Stat | None) -> None:
        before = self.rollouts.get(path)
        if (before and before.stat == stat) or not (name := locations.rollout_name(path)):
            return
        self._changed.add(name.thread)
        if not (stat and S_ISREG(stat.mode) and stat.size):
            self.rollouts.pop(path, None)
            self.revision += 1
        elif before and before.stat.inode == stat.inode and before.stat.size <= stat.size:
            before.stat = stat
        else:
            self.revision += 1
            folder, file = posixpath.split(path)
            config, known_as, _ = self._folders[folder]
            self.rollouts[path] = Rollout(name, config, path, f"{known_as}/{file}", stat)

    def _read(self, path: str) -> None:
        """Take in the titles, or a file of secrets."""
        with self.dirs.reading(path):
            stat = self._fs.stat(self._fs.resolve(path))
            if not (stat and S_ISREG(stat.mode)) or (stat.ctime_ns and self._learned.get(path) == stat):
                return
            if path.endswith(f"/{locations.TITLES}"):
                self._read_titles(self._fs.resolve(path), stat)
            else:
                credentials.learn(self._fs, path, self._lookups.secrets)
            if len(self._learned) > _MOST_SNAPSHOTS * 2:
                self._learned.clear()
            self._learned[path] = stat

    def _read_titles(self, path: str, stat: Stat) -> None:
        for _, lines in self._logs.added(path, stat):
            for entry in map(json_object, lines.splitlines()):
                thread, title = entry.get("id"), entry.get("thread_name")
                if isinstance(thread, str) and isinstance(title, str) and len(self.titles) < _MOST_TITLES:
                    self.titles[thread[:200]] = title[:TITLE_SOURCE]
                    self._changed.add(thread)
