"""Finds Claude Code's sessions in a container, wherever it keeps them, and tells which ran there."""

import errno
import posixpath
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from stat import S_ISDIR, S_ISLNK, S_ISREG
from typing import NamedTuple

from agentstated.agents.claude import locations, processes
from agentstated.agents.claude.running import RunningSessions
from agentstated.agents.sessions import Import
from agentstated.archive import names
from agentstated.errors import UsageError
from agentstated.fs.base import Filesystem, Stat
from agentstated.paths import absolute, within
from agentstated.redact.known_secrets import KnownSecrets
from agentstated.runtimes.access import Access, Activity

_SMALL_FILE = 1 << 20
_MOST_PLACES = 500
_RECOGNISABLE = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}\.jsonl")
_SESSION_ID = re.compile(rb'"sessionId": ?"([\w.-]{1,128})"')


@dataclass
class Config:
    """A config directory."""

    # As the CLI knows it, which may lead through symlinks.
    path: str
    home: str
    # Of the processes that use it. It is read for a few paths, and never stored.
    env: Mapping[str, str] = field(default_factory=dict, repr=False)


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
        secrets.learn_login(processes.tokens(data))
    else:
        secrets.learn_environment(processes.settings_env(data))


class Discovery:
    def __init__(
        self, access: Access, secrets: KnownSecrets, known: Collection[str], importing: Import | None
    ) -> None:
        """`known` are the sessions that this container has been seen to hold before."""
        self._access, self._fs, self._container = access, access.filesystem, access.container
        self._secrets, self._importing = secrets, importing
        self.running = RunningSessions(access, known)
        self.homes = {"/root"}
        # Possible config directories by the path that a process would use, and existing ones by real path.
        self._candidates: dict[str, Config] = {}
        self.configs: dict[str, Config] = {}
        self._temp_parents = {"/tmp"}
        self.temps: set[str] = set()
        # The watched folders, by real path: each `projects`, its projects, and parts of temp directories.
        self._project_lists: dict[str, Config] = {}
        self._projects: dict[str, Project] = {}
        self._temp_roots: set[str] = set()
        self._temp_folders: set[str] = set()
        # A change to one of these paths calls for a full scan.
        self._on_the_way: set[str] = set()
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
        # By path, why it could not be read.
        self.errors: dict[str, str] = {}
        self._changed: set[str] = set()
        self._learn_environment(self._container.env, self._container.workdir)

    def update(self, activity: Activity, *, deep: bool, trees: Collection[str]) -> set[str]:
        """Take in what happened, and return the sessions that it concerns."""
        places = (len(self._candidates), len(self._temp_parents))
        if deep or any("/home" in (path, posixpath.dirname(path)) for path in activity.paths):
            self._learn_homes()
        if activity.everything or activity.processes:
            self._learn_processes()
        if (
            activity.everything
            or places != (len(self._candidates), len(self._temp_parents))
            or not self._on_the_way.isdisjoint(activity.paths)
            or not activity.paths.isdisjoint(self.errors)
        ):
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
        return frozenset({*self._candidates, *self.configs, *self.temps})

    @contextmanager
    def reading(self, path: str) -> Iterator[None]:
        """Agent state that cannot be read must not pass for none."""
        try:
            yield
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ELOOP) and len(self.errors) < _MOST_PLACES:
                self.errors[path] = error.strerror or str(error)

    def _add(self, path: str, home: str, env: Mapping[str, str]) -> None:
        if path not in self._candidates and len(self._candidates) < _MOST_PLACES and path != "/":
            self._candidates[path] = Config(path, home)
        if env and path in self._candidates:
            self._candidates[path].env = env

    def _learn_environment(self, env: Mapping[str, str], cwd: str) -> None:
        self._secrets.learn_environment(env)
        if len(self._temp_parents) < _MOST_PLACES:
            self._temp_parents.update(locations.temp_parents(env))
        if self._importing:
            self._add(self._importing.folder, posixpath.dirname(self._importing.folder), env)
            return
        for path, home in locations.config_dirs(env, cwd):
            self._add(path, home, env)

    def _learn_homes(self) -> None:
        lines = (
            (self._fs.read("/etc/passwd", _SMALL_FILE) or b"").decode(errors="surrogateescape").splitlines()
        )
        users = [fields for line in lines if len(fields := line.split(":")) > 6]
        homes = {
            "/",
            "/root",
            *(absolute(user[5]) for user in users if not user[6].endswith(("nologin", "false"))),
        }
        if self._access.cheap_listing:
            self._access.watch("/home")
            homes.update(f"/home/{name}" for name in self._peek("/home"))
            self._on_the_way.add("/home")
        for home in filter(None, homes):
            if home.startswith("/home/"):
                self.homes.add(home)
            if not self._importing:
                self._add(posixpath.join(home, locations.CONFIG), home, {})

    def _learn_processes(self) -> None:
        for process in self.running.refresh_processes():
            self._learn_environment(process.env, process.cwd or "/")

    def _search(self, trees: Collection[str]) -> bool:
        before = len(self._candidates), len(self._temp_parents)
        for projects in self._fs.search(locations.PROJECTS):
            path = posixpath.dirname(projects)
            if path in self.configs or any(
                within(path, tree) for tree in trees if tree not in ("/", *self.homes)
            ):
                continue
            # Anyone may call a folder "projects".
            usual = posixpath.basename(path) == locations.CONFIG
            if usual or any(
                any(map(_RECOGNISABLE.fullmatch, self._peek(f"{projects}/{name}")))
                for name in self._peek(projects)
                if name[0] == "-"
            ):
                self._add(path, posixpath.dirname(path) if usual else "", {})
        # Only the agent's own process may have known where its temp directory is.
        if not self.running.seen_any:
            for uid in {
                stat.uid
                for s, files in self.transcripts.items()
                if s not in self._scratches
                for stat in files.values()
            }:
                self._temp_parents.update(map(posixpath.dirname, self._fs.search(locations.temp_name(uid))))
        return before != (len(self._candidates), len(self._temp_parents))

    def _peek(self, folder: str) -> dict[str, Stat]:
        """The entries of a folder that is not known to hold agent state, and so may be unreadable."""
        try:
            return self._fs.scan_changed(folder) or {}
        except OSError:
            return {}

    def _scan(self, folder: str) -> dict[str, Stat]:
        self._access.watch(folder)
        with self.reading(folder):
            return self._fs.scan(folder) or {}
        return {}

    def _reach(self, path: str, reached: dict[str, bool]) -> bool:
        """Whether a folder exists. As much of the way to it as does is watched."""
        way = "/"
        for name in path.split("/"):
            way = posixpath.join(way, name)
            if way not in reached:
                self._on_the_way.add(way)
                reached[way] = way == "/" or self._fs.stat(way) is not None
                if reached[way]:
                    self._access.watch(way)
            if not reached[way]:
                return False
        return True

    def _resolve(self, path: str, reached: dict[str, bool]) -> str | None:
        with self.reading(path):
            if self._reach(path, reached) and self._reach(real := self._fs.resolve(path), reached):
                return real
        return None

    def _scan_all(self) -> None:
        reached: dict[str, bool] = {}
        found: dict[str, Config] = {}
        self.errors = {}
        for path, candidate in self._candidates.items():
            if real := self._resolve(path, reached):
                config = found.setdefault(real, self.configs.get(real) or Config(path, candidate.home))
                config.env = candidate.env or config.env
        if self._container.is_folder:
            # A folder may be the host's own root, where other users' homes are closed to us and none of ours.
            self.errors = {}
        self.configs = found
        before, self.transcripts, self._projects, self._project_lists = self.transcripts, {}, {}, {}
        for real, config in found.items():
            self._on_the_way.add(f"{real}/{locations.REGISTRY}")
            projects = self._resolve(f"{real}/{locations.PROJECTS}", reached)
            self._read_secrets(real)
            if projects:
                self._access.found_state()
                self._project_lists[projects] = config
                for name, stat in self._scan(projects).items():
                    self._scan_project(projects, name, stat)
            if projects or self._access.cheap_listing:
                self._read_registry(real)
        self._changed = {
            s for s in before.keys() | self.transcripts.keys() if before.get(s) != self.transcripts.get(s)
        } | (self._changed & before.keys())
        self._temp_folders = set()
        if self._project_lists:
            self._temp_roots = set(filter(None, (self._resolve(p, reached) for p in self._temp_parents)))
            self._temp_folders.update(self._temp_roots)
            for parent in self._temp_roots:
                for name in filter(locations.is_temp, self._peek(parent)):
                    self._scan_temp(f"{parent}/{name}", 0)

    def _follow(self, paths: Collection[str]) -> None:
        registries = set()
        for path in paths:
            folder, name = posixpath.split(path)
            if folder in self._project_lists:
                with self.reading(path):
                    self._scan_project(folder, name, self._fs.stat(path))
            elif folder in self._projects:
                if locations.transcript_name(name):
                    with self.reading(path):
                        self._note(path, self._fs.stat(path))
            elif folder in self._temp_folders:
                depth = next(
                    (d for d in range(3) if posixpath.normpath(folder + "/.." * d) in self._temp_roots), 3
                )
                if depth or locations.is_temp(name):
                    self._scan_temp(path, depth)
            elif folder in self.configs and name in (locations.CREDENTIALS, locations.SETTINGS):
                self._read_secrets(folder)
            elif (
                posixpath.basename(folder) == locations.REGISTRY and posixpath.dirname(folder) in self.configs
            ):
                registries.add(posixpath.dirname(folder))
        for path in registries & self.configs.keys():
            self._read_registry(path)

    def _scan_project(self, projects: str, name: str, stat: Stat | None) -> None:
        config, real = self._project_lists[projects], f"{projects}/{name}"
        if stat and S_ISLNK(stat.mode):
            real = self._resolve(real, {}) or real
            # A link from one slug to another: that folder is scanned under its own name.
            if posixpath.dirname(real) == projects:
                return
        if real in self._projects:
            for path in [
                p for files in self.transcripts.values() for p in files if posixpath.dirname(p) == real
            ]:
                self._note(path, None)
        self._projects[real] = Project(config, f"{config.path}/{locations.PROJECTS}/{name}")
        for child, found in self._scan(real).items():
            with self.reading(f"{real}/{child}"):
                self._note(f"{real}/{child}", found)

    def _note(self, path: str, stat: Stat | None) -> None:
        name = posixpath.basename(path)
        if not (named := locations.transcript_name(name)):
            return
        self._targets.pop(path, None)
        if stat and S_ISLNK(stat.mode):
            target = self._targets[path] = self._fs.resolve(path)
            self._reach(posixpath.dirname(target), {})
            self._on_the_way.add(target)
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
            for child, stat in self._peek(path).items():
                if S_ISDIR(stat.mode):
                    self._scan_temp(f"{path}/{child}", depth + 1)

    def _read_secrets(self, config: str) -> None:
        for name in (locations.CREDENTIALS, locations.SETTINGS):
            with self.reading(f"{config}/{name}"):
                learn_secrets(self._fs, config, name, self._secrets)

    def _read_registry(self, config: str) -> None:
        folder = f"{config}/{locations.REGISTRY}"
        if self.running.read_registry(folder, self._scan(folder)):
            self._learn_processes()
