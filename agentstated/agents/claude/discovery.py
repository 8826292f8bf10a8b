"""Finds Claude Code's sessions in a container, wherever it keeps them, and tells which ran there."""

import posixpath
from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase
from stat import S_ISDIR, S_ISLNK, S_ISREG
from typing import NamedTuple

from agentstated import regex
from agentstated.agents.claude import locations, processes
from agentstated.agents.claude.running import RunningSessions
from agentstated.agents.config_dirs import MOST_PLACES, Config, ConfigDirs
from agentstated.agents.decoding import login_tokens
from agentstated.agents.lookups import Lookups
from agentstated.agents.sessions import Import
from agentstated.archive import names
from agentstated.errors import UsageError
from agentstated.fs.base import Filesystem, Stat
from agentstated.redact.known_secrets import KnownSecrets
from agentstated.runtimes.access import Activity

_SMALL_FILE = 1 << 20
_RECOGNISABLE = regex.lazy(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}\.jsonl")
_SESSION_ID = regex.lazy(rb'"sessionId": ?"([\w.-]{1,128})"')


class Project(NamedTuple):
    """A folder of transcripts."""

    config: Config
    # As the CLI knows it.
    path: str


class Location(NamedTuple):
    """Where a session's files are."""

    project: Project
    # The real path of the main transcript.
    transcript: str
    # As the CLI knows them: transcripts that it set aside, copies under other slugs, and subagents'.
    others: frozenset[str]
    scratches: frozenset[str]


def learn_secrets(fs: Filesystem, config: str, name: str, secrets: KnownSecrets) -> None:
    """Read the credentials or the settings of a config directory."""
    data = fs.read_if_there(f"{config}/{name}", _SMALL_FILE) or b""
    if name == locations.CREDENTIALS:
        secrets.learn_login(login_tokens(data))
    else:
        secrets.learn_environment(processes.settings_env(data))


class Discovery:
    def __init__(self, lookups: Lookups, known: Collection[str], importing: Import | None) -> None:
        """`known` are the sessions that this container has been seen to hold before."""
        access = self._access = lookups.access
        self._lookups, self._fs, self._container = lookups, access.filesystem, access.container
        self._secrets, self._importing = lookups.secrets, importing
        self.running = RunningSessions(access, known)
        self.dirs = ConfigDirs(lookups, locations.CONVENTION, importing)
        self._temp_parents = {"/tmp"}
        self.temps: set[str] = set()
        # The watched folders, by real path: each `projects`, its projects, and parts of temp directories.
        self._project_lists: dict[str, Config] = {}
        self._projects: dict[str, Project] = {}
        self._temp_roots: set[str] = set()
        self._temp_folders: set[str] = set()
        # By session, and by path in a project's real folder.
        self.transcripts: dict[str, dict[str, Stat]] = {}
        # By path: the target of a transcript that is a symlink, and the session of a subagent's transcript.
        self._targets: dict[str, str] = {}
        self._parents: dict[str, str] = {}
        self._scratches: dict[str, set[str]] = {}
        # Scratchpads of the layout whose path names no session.
        self.nameless: set[str] = set()
        # The ids that are too long to store.
        self.refused: set[str] = set()
        self._changed: set[str] = set()
        self._learn_environment(self._container.env, self._container.workdir)

    def update(self, activity: Activity, *, deep: bool, trees: Collection[str]) -> set[str]:
        """Take in what happened, and return the sessions that it concerns."""
        temps = len(self._temp_parents)
        if activity.everything or activity.processes:
            self._learn_processes(fresh=False)
        if self.dirs.notice(activity, deep=deep) or temps != len(self._temp_parents):
            self._scan_all()
        else:
            self._follow(activity.paths)
        if deep and not self._importing and self._search(trees):
            self._scan_all()
        if self._changed and not self._access.has_file_events:
            # The writer's credentials are needed now. It may be new, or there was no shell to ask until now.
            self._learn_processes()
        self.running.claim_unregistered(self.transcripts)
        changed, self._changed = self._changed | self.running.take_changes(), set()
        return changed

    def locate(self, session: str, current: str | None) -> tuple[Location, Stat] | None:
        """None unless the session has a transcript here and is this container's own."""
        files = self.transcripts.get(session, {})
        main = [path for path, stat in files.items() if path.endswith(f"/{session}.jsonl") and stat.size]
        if not main:
            return None
        path = max(main, key=lambda path: (files[path].mtime_ns, path == current))
        project, real = self._projects[posixpath.dirname(path)], self._targets.get(path, path)
        scratches = frozenset(self._scratches.get(session, ()))
        if self._importing:
            name = posixpath.basename(project.path)
            if not any(fnmatchcase(n, self._importing.match) for n in (session, name, f"{name}/{session}")):
                return None
        elif not self.running.owns(session, real, scratches):
            return None
        others = (posixpath.split(other) for other in files if other != path)
        known_as = frozenset(f"{self._projects[folder].path}/{name}" for folder, name in others)
        return Location(project, real, known_as, scratches), files[path]

    @property
    def private(self) -> frozenset[str]:
        return frozenset({*self.dirs.candidates, *self.dirs.found, *self.temps})

    def _learn_environment(self, env: Mapping[str, str], cwd: str) -> None:
        self.dirs.learn_environment(env, cwd)
        if len(self._temp_parents) < MOST_PLACES:
            self._temp_parents.update(locations.temp_parents(env))

    def _learn_processes(self, *, fresh: bool = True) -> None:
        for process in self.running.refresh_processes(self._lookups.processes(fresh=fresh)):
            self._learn_environment(process.env, process.cwd or "/")

    def _search(self, trees: Collection[str]) -> bool:
        before, found = len(self._temp_parents), self.dirs.search(trees, self._holds_sessions)
        # Only the agent's own process may have known where its temp directory is.
        if not self.running.seen_any:
            for uid in {
                stat.uid
                for s, files in self.transcripts.items()
                if s not in self._scratches
                for stat in files.values()
            }:
                self._temp_parents.update(map(posixpath.dirname, self._fs.search(locations.temp_name(uid))))
        return found or before != len(self._temp_parents)

    def _holds_sessions(self, projects: str) -> bool:
        peek = self._lookups.peek
        slugs = (name for name in peek(projects) if name[0] == "-")
        return any(_RECOGNISABLE.fullmatch(name) for slug in slugs for name in peek(f"{projects}/{slug}"))

    def _scan_all(self) -> None:
        reached: dict[str, bool] = {}
        self.dirs.scan(reached)
        before, self.transcripts, self._projects, self._project_lists = self.transcripts, {}, {}, {}
        for real, config in self.dirs.found.items():
            self.dirs.on_the_way.add(f"{real}/{locations.REGISTRY}")
            projects = self.dirs.resolve(f"{real}/{locations.PROJECTS}", reached)
            self._read_secrets(real)
            if projects:
                self._lookups.found_state()
                self._project_lists[projects] = config
                for name, stat in self.dirs.entries(projects).items():
                    self._scan_project(projects, name, stat)
            if projects or self._access.cheap_listing:
                self._read_registry(real)
        self._changed = {
            s for s in before.keys() | self.transcripts.keys() if before.get(s) != self.transcripts.get(s)
        } | (self._changed & before.keys())
        self._temp_folders = set()
        if self._project_lists:
            self._temp_roots = set(filter(None, (self.dirs.resolve(p, reached) for p in self._temp_parents)))
            self._temp_folders.update(self._temp_roots)
            for parent in self._temp_roots:
                for name in filter(locations.is_temp, self._lookups.peek(parent)):
                    self._scan_temp(f"{parent}/{name}", 0)

    def _follow(self, paths: Collection[str]) -> None:
        registries = set()
        for path in paths:
            folder, name = posixpath.split(path)
            if folder in self._project_lists:
                with self.dirs.reading(path):
                    self._scan_project(folder, name, self._fs.stat(path))
            elif folder in self._projects:
                if locations.transcript_name(name):
                    with self.dirs.reading(path):
                        self._note(path, self._fs.stat(path))
            elif folder in self._temp_folders:
                depth = next(
                    (d for d in range(3) if posixpath.normpath(folder + "/.." * d) in self._temp_roots), 3
                )
                if depth or locations.is_temp(name):
                    self._scan_temp(path, depth)
            elif folder in self.dirs.found and name in (locations.CREDENTIALS, locations.SETTINGS):
                self._read_secrets(folder)
            elif (
                posixpath.basename(folder) == locations.REGISTRY
                and posixpath.dirname(folder) in self.dirs.found
            ):
                registries.add(posixpath.dirname(folder))
        for path in registries & self.dirs.found.keys():
            self._read_registry(path)

    def _scan_project(self, projects: str, name: str, stat: Stat | None) -> None:
        config, real = self._project_lists[projects], f"{projects}/{name}"
        if stat and S_ISLNK(stat.mode):
            real = self.dirs.resolve(real, {}) or real
            # A link from one slug to another: that folder is scanned under its own name.
            if posixpath.dirname(real) == projects:
                return
        if real in self._projects:
            for path in [
                p for files in self.transcripts.values() for p in files if posixpath.dirname(p) == real
            ]:
                self._note(path, None)
        self._projects[real] = Project(config, f"{config.path}/{locations.PROJECTS}/{name}")
        for child, found in self.dirs.entries(real).items():
            with self.dirs.reading(f"{real}/{child}"):
                self._note(f"{real}/{child}", found)

    def _note(self, path: str, stat: Stat | None) -> None:
        name = posixpath.basename(path)
        if not (named := locations.transcript_name(name)):
            return
        self._targets.pop(path, None)
        if stat and S_ISLNK(stat.mode):
            target = self._targets[path] = self._fs.resolve(path)
            self.dirs.reach(posixpath.dirname(target), {})
            self.dirs.on_the_way.add(target)
            stat = self._fs.stat(target)
        session = named[0]
        if locations.is_subagent(name):
            if stat and not stat.size:
                return
            session = self._parent_of(path) or session
        if session not in self.transcripts:
            try:
                names.escape_id(session)
            except UsageError:
                self.refused.add(session)
                return
        if stat and S_ISREG(stat.mode):
            self.transcripts.setdefault(session, {})[path] = stat
        elif (files := self.transcripts.get(session)) is not None:
            files.pop(path, None)
            if not files:
                del self.transcripts[session]
        self._changed.add(session)

    def _parent_of(self, subagent: str) -> str | None:
        """None if the parent's transcript is not beside it. The subagent's is then kept as a session."""
        if subagent not in self._parents:
            named = _SESSION_ID.search(self._fs.read_if_there(subagent, _SMALL_FILE) or b"")
            if named and self._fs.stat(f"{posixpath.dirname(subagent)}/{named[1].decode()}.jsonl"):
                self._parents[subagent] = named[1].decode()
        return self._parents.get(subagent)

    def _scan_temp(self, path: str, depth: int) -> None:
        """At depth 0 lies `claude-<uid>`, at 1 a slug or `s`, and at 2 a session's own folder."""
        folder, name = posixpath.split(path)
        if depth == 2:
            holder = (
                self.nameless
                if posixpath.basename(folder) == "s"
                else self._scratches.setdefault(name, set())
            )
            if path not in holder:
                holder.add(path)
                self._changed.update(self.transcripts if holder is self.nameless else [name])
        elif depth < 2:
            if depth == 0 and path not in self.temps:
                self.temps.add(path)
                self._changed.update(self.transcripts)
            self._temp_folders.add(path)
            # It may be another user's. A session's own scratchpad is reported when capture cannot read it.
            self._access.watch(path)
            for child, stat in self._lookups.peek(path).items():
                if S_ISDIR(stat.mode):
                    self._scan_temp(f"{path}/{child}", depth + 1)

    def _read_secrets(self, config: str) -> None:
        for name in (locations.CREDENTIALS, locations.SETTINGS):
            with self.dirs.reading(f"{config}/{name}"):
                learn_secrets(self._fs, config, name, self._secrets)

    def _read_registry(self, config: str) -> None:
        folder = f"{config}/{locations.REGISTRY}"
        if self.running.read_registry(folder, self.dirs.entries(folder)):
            self._learn_processes()
