"""Finds the sessions in a container, wherever its agents keep them, and tells which are its own."""

import contextlib
import posixpath
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from stat import S_ISDIR, S_ISREG

from agentstated.agents.claude import locations, processes
from agentstated.agents.claude.paths import absolute
from agentstated.agents.claude.running import Presence
from agentstated.archive import names
from agentstated.capture.options import CaptureOptions
from agentstated.errors import UsageError
from agentstated.fs.base import Stat
from agentstated.paths import within
from agentstated.redact.known_secrets import KnownSecrets
from agentstated.runtimes.access import Access, Activity

_SMALL_FILE = 1 << 20
_MOST_PLACES = 500
_RECOGNISABLE = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}\.jsonl")


@dataclass
class Config:
    """A config directory."""

    path: str
    home: str
    # Of the processes that use it. It is read for a few paths, and never stored.
    env: Mapping[str, str] = field(default_factory=dict, repr=False)
    settings: bytes = field(default=b"", repr=False)


@dataclass(frozen=True)
class Sighting:
    """Where a session's files are."""

    config: Config
    transcript: str
    # Transcripts that the CLI set aside, and copies under other slugs.
    others: frozenset[str]
    scratches: frozenset[str]
    # The transcript's user and group. The file itself may be deleted at any time.
    owner: tuple[int, int]


class Discovery:
    def __init__(
        self, access: Access, vault: KnownSecrets, options: CaptureOptions, known: Collection[str]
    ) -> None:
        """`known` are the sessions that this container has been seen to hold before."""
        self._access, self._fs, self._container = access, access.filesystem, access.container
        self._vault, self._options = vault, options
        self.presence = Presence(access, known)
        self.homes = {"/root"}
        # By the path that a process would use, which may lead through symlinks.
        self._candidates: dict[str, Config] = {}
        self.configs: dict[str, Config] = {}
        self._temp_parents = {"/tmp"}
        self.temps: set[str] = set()
        # Each watched folder, and what it is: a config's `projects`, a project, or part of a temp directory.
        self._projects: dict[str, Config] = {}
        self._temp_roots: set[str] = set()
        self._temp_folders: set[str] = set()
        self._on_the_way: set[str] = set()
        # By session and path.
        self.transcripts: dict[str, dict[str, Stat]] = {}
        self._scratches: dict[str, set[str]] = {}
        # Scratchpads of the layout whose path names no session.
        self.nameless: set[str] = set()
        # The scratchpads that some session's transcript names.
        self.claimed: set[str] = set()
        # The ids that are too long to store.
        self.refused: set[str] = set()
        self._changed: set[str] = set()
        self._learn_environment(self._container.env, self._container.workdir)

    def update(self, hints: Activity, *, deep: bool, works: Collection[str] = ()) -> set[str]:
        """Take in what happened, and return the sessions that it concerns.

        `deep` also searches for config directories that no process points at, outside of `works`.
        """
        places = (len(self._candidates), len(self._temp_parents))
        if deep:
            self._learn_homes()
        if hints.everything or hints.processes:
            self._learn_processes()
        if (
            hints.everything
            or places != (len(self._candidates), len(self._temp_parents))
            or hints.paths & self._on_the_way
        ):
            self._scan_all()
        else:
            self._follow(hints.paths)
        if deep and not self._options.claude_dir and self._search(works):
            self._scan_all()
        if self._changed and self._access.way == "exec":
            # The writer's credentials are needed now. It may be new, or there was no shell to ask until now.
            self._learn_processes()
        self.presence.claim_strays(self.transcripts)
        changed, self._changed = self._changed | self.presence.take_changes(), set()
        return changed & self.transcripts.keys()

    def sighting(self, session: str, current: str | None) -> Sighting | None:
        """None unless the session has a transcript here and is this container's own."""
        files = self.transcripts.get(session, {})
        main = [path for path, stat in files.items() if path.endswith(f"/{session}.jsonl") and stat.size]
        if not main:
            return None
        transcript = max(main, key=lambda path: (files[path].mtime_ns, path == current))
        scratches = frozenset(self._scratches.get(session, ()))
        config = self._projects[posixpath.dirname(transcript)]
        if self._options.claude_dir:
            project = posixpath.basename(posixpath.dirname(transcript))
            if not any(
                fnmatchcase(name, self._options.match) for name in (session, project, f"{project}/{session}")
            ):
                return None
        elif not self.presence.owns(session, transcript, scratches):
            return None
        owner = files[transcript].uid, files[transcript].gid
        return Sighting(config, transcript, frozenset(files) - {transcript}, scratches, owner)

    @property
    def barriers(self) -> frozenset[str]:
        return frozenset({*self._candidates, *self.configs, *self.temps})

    def _add(self, path: str, home: str, env: Mapping[str, str]) -> None:
        if path not in self._candidates and len(self._candidates) < _MOST_PLACES and path != "/":
            self._candidates[path] = Config(path, home)
        if env and path in self._candidates:
            self._candidates[path].env = env

    def _learn_environment(self, env: Mapping[str, str], cwd: str) -> None:
        self._vault.learn_environment(env)
        if len(self._temp_parents) < _MOST_PLACES:
            self._temp_parents.update(locations.temp_parents(env))
        if folder := self._options.claude_dir:
            self._add(folder, posixpath.dirname(folder), env)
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
        # Through the archive calls, listing a folder means fetching all that is in it.
        if self._access.way == "direct":
            homes.update(f"/home/{name}" for name in self._scan("/home", watch=True))
            self._on_the_way.add("/home")
        for home in filter(None, homes):
            if home.startswith("/home/"):
                self.homes.add(home)
            if not self._options.claude_dir:
                self._add(posixpath.join(home, locations.CONFIG), home, {})

    def _learn_processes(self) -> None:
        for process in self.presence.refresh_processes():
            self._learn_environment(process.env, process.cwd or "/")

    def _search(self, works: Collection[str]) -> bool:
        before = len(self._candidates), len(self._temp_parents)
        for projects in self._fs.search(locations.PROJECTS):
            path = posixpath.dirname(projects)
            if path in self.configs or any(
                within(path, work) for work in works if work not in ("/", *self.homes)
            ):
                continue
            # Anyone may call a folder "projects".
            usual = posixpath.basename(path) == locations.CONFIG
            if usual or any(
                any(map(_RECOGNISABLE.fullmatch, self._scan(f"{projects}/{name}")))
                for name in self._scan(projects)
                if name[0] == "-"
            ):
                self._add(path, posixpath.dirname(path) if usual else "", {})
        # Only the agent's own process may have known where its temp directory is.
        if not self.presence.seen_any:
            for uid in {
                stat.uid
                for s, files in self.transcripts.items()
                if s not in self._scratches
                for stat in files.values()
            }:
                self._temp_parents.update(map(posixpath.dirname, self._fs.search(locations.temp_name(uid))))
        return before != (len(self._candidates), len(self._temp_parents))

    def _scan(self, folder: str, *, watch: bool = False) -> dict[str, Stat]:
        if watch:
            self._access.watch(folder)
        with contextlib.suppress(OSError):
            return self._fs.scan(folder) or {}
        return {}

    def _reach(self, path: str, reached: dict[str, bool]) -> bool:
        """Whether a folder exists. As much of the way to it as does is watched."""
        if path not in reached:
            self._on_the_way.add(path)
            reached[path] = False
            with contextlib.suppress(OSError):
                parent = posixpath.dirname(path)
                if path == "/" or (self._reach(parent, reached) and self._fs.stat(path)):
                    self._access.watch(path)
                    reached[path] = True
        return reached[path]

    def _resolve(self, path: str, reached: dict[str, bool]) -> str | None:
        with contextlib.suppress(OSError):
            if self._reach(path, reached) and self._reach(real := self._fs.resolve(path), reached):
                return real
        return None

    def _scan_all(self) -> None:
        reached: dict[str, bool] = {}
        found: dict[str, Config] = {}
        for path, candidate in self._candidates.items():
            if real := self._resolve(path, reached):
                config = found.setdefault(real, self.configs.get(real) or Config(real, candidate.home))
                config.env = candidate.env or config.env
        self.configs = found
        before, self.transcripts, self._projects = self.transcripts, {}, {}
        for config in found.values():
            self._on_the_way.add(f"{config.path}/{locations.REGISTRY}")
            projects = self._resolve(f"{config.path}/{locations.PROJECTS}", reached)
            self._read_secrets(config)
            if projects:
                self._access.found_state()
                self._projects[projects] = config
                for name in self._scan(projects):
                    self._scan_project(f"{projects}/{name}", config)
            if projects or self._access.way == "direct":
                self._read_registry(config)
        self._changed = {
            s for s in before.keys() | self.transcripts.keys() if before.get(s) != self.transcripts.get(s)
        } | (self._changed & before.keys())
        self._temp_folders = set()
        if self._projects:
            self._temp_folders.update(
                filter(None, (self._resolve(parent, reached) for parent in self._temp_parents))
            )
            self._temp_roots = set(self._temp_folders)
            for parent in self._temp_roots:
                for name in filter(locations.is_temp, self._scan(parent)):
                    self._scan_temp(f"{parent}/{name}", 0)

    def _follow(self, paths: Collection[str]) -> None:
        registries = set()
        for path in paths:
            folder, name = posixpath.split(path)
            if config := self._projects.get(folder):
                if self._projects.get(posixpath.dirname(folder)) is not config:
                    self._scan_project(path, config)
                elif locations.transcript_name(name):
                    with contextlib.suppress(OSError):
                        self._note(path, name, self._fs.stat(path))
            elif folder in self._temp_folders:
                depth = next(
                    (d for d in range(3) if posixpath.normpath(folder + "/.." * d) in self._temp_roots), 3
                )
                if depth or locations.is_temp(name):
                    self._scan_temp(path, depth)
            elif folder in self.configs and name in (locations.CREDENTIALS, locations.SETTINGS):
                self._read_secrets(self.configs[folder])
            elif (
                posixpath.basename(folder) == locations.REGISTRY and posixpath.dirname(folder) in self.configs
            ):
                registries.add(posixpath.dirname(folder))
            elif folder == "/home" and not self._options.claude_dir:
                self._add(f"{path}/{locations.CONFIG}", path, {})
                self._scan_all()
        for path in registries & self.configs.keys():
            self._read_registry(self.configs[path])

    def _scan_project(self, project: str, config: Config) -> None:
        entries = self._scan(project, watch=True)
        if project in self._projects:
            for path in [
                p for files in self.transcripts.values() for p in files if posixpath.dirname(p) == project
            ]:
                self._note(path, posixpath.basename(path), None)
        self._projects[project] = config
        for name, stat in entries.items():
            self._note(f"{project}/{name}", name, stat)

    def _note(self, path: str, name: str, stat: Stat | None) -> None:
        if not (named := locations.transcript_name(name)):
            return
        session = named[0]
        if session not in self.transcripts:
            try:
                names.escape_id(session)
            except UsageError:
                self.refused.add(session)
                return
        if stat and S_ISREG(stat.mode):
            self.transcripts.setdefault(session, {})[path] = stat
        else:
            self.transcripts.get(session, {}).pop(path, None)
        self._changed.add(session)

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
            for child, stat in self._scan(path, watch=True).items():
                if S_ISDIR(stat.mode):
                    self._scan_temp(f"{path}/{child}", depth + 1)

    def _read_secrets(self, config: Config) -> None:
        def read(name: str) -> bytes:
            return self._fs.read(f"{config.path}/{name}", _SMALL_FILE) or b""

        self._vault.learn_tokens(processes.tokens(read(locations.CREDENTIALS)))
        config.settings = read(locations.SETTINGS)
        self._vault.learn_environment(processes.settings_env(config.settings))

    def _read_registry(self, config: Config) -> None:
        folder = f"{config.path}/{locations.REGISTRY}"
        if self.presence.read_registry(folder, self._scan(folder, watch=True)):
            self._learn_processes()
