"""Works out where one session's files are, from its transcripts, its memory files and the settings."""

import errno
import math
import posixpath
from collections.abc import Collection, Iterable, Iterator
from stat import S_ISLNK, S_ISREG

from agentstated.agents.claude import locations, memory
from agentstated.agents.claude.discovery import Location
from agentstated.agents.claude.facts import Facts
from agentstated.agents.claude.slug import slug
from agentstated.agents.sessions import Root, SessionPaths, SessionRef
from agentstated.archive.layout import Layout, escape, unescape
from agentstated.archive.records import Kind
from agentstated.fs.base import Stat
from agentstated.fs.lines import LogReader
from agentstated.fs.resolver import Resolver
from agentstated.git.checkout import Checkout
from agentstated.paths import absolute, within
from agentstated.redact.credential_files import credential
from agentstated.runtimes.access import Access
from agentstated.settings import DAY

_SMALL_FILE = 1 << 20
_MOST_POINTERS = 1_000
_NO_CALL = "", ""
_TOO_MANY = f"the session has over {_MOST_POINTERS:,} imports and links, so some are not followed"


class PathFinder:
    def __init__(self, access: Access, session: str, location: Location, stat: Stat) -> None:
        self._fs, self._container, self._session = access.filesystem, access.container, session
        self.location, self.stat = location, stat
        self._facts = Facts()
        # By transcript, its last call to end. A rewind cuts some transcripts, and deletes others.
        self._last_calls: dict[str, tuple[str, str]] = {}
        self._was_cut = False
        self._revision = 0
        self._inputs: tuple[object, ...] = ()
        # The directory that its CLI registered from, and the one that it works in.
        self._registered: str | None = None
        self._folder = ""
        self._logs, self._links = LogReader(self._fs), Resolver(self._fs)
        # By path, what a memory file imports or a symlink leads to.
        self._pointers: dict[str, tuple[Kind, list[str]]] = {}
        self._imports_read: dict[str, Stat] = {}
        # Answers that are dear through a shell, and seldom change.
        self._settings: dict[str, bytes] = {}

    def reference(self) -> SessionRef:
        conversation = self._facts.conversation()
        return SessionRef(
            self.location.transcript,
            self.stat,
            self._folder,
            self.location.project.config.home,
            conversation,
            self._revision,
        )

    def update(self, location: Location, stat: Stat, registered: str | None, surroundings: object) -> None:
        self.location, self.stat, self._registered = location, stat, registered
        before = self._revision
        if self._inputs != (inputs := (location, registered, surroundings, stat.uid, stat.gid)):
            self._inputs = inputs
            self._revision += 1
        try:
            self._read_transcript(location.transcript, stat)
        finally:
            if self._revision != before:
                self._folder = self._directories("")[1]

    def forget_settings(self) -> None:
        self._settings, self._links = {}, Resolver(self._fs)
        self._revision += 1

    def read(self, path: str, kind: Kind, stat: Stat) -> None:
        if S_ISLNK(stat.mode):
            # Links deeper in a scratchpad are the agent's work, not the way to its state.
            if kind != "scratchpad" or posixpath.basename(path) in ("scratchpad", self._session):
                self._point(path, kind, [self._links.resolve(path)], folders=True)
        elif S_ISREG(stat.mode) and kind == "transcript" and path.endswith(".jsonl"):
            self._read_transcript(path, stat)
        elif S_ISREG(stat.mode) and kind == "memory" and self._imports_read.get(path) != stat:
            if not (locations.can_import(path) or any(path in to for _, to in self._pointers.values())):
                return
            text = self._fs.read_if_there(path, _SMALL_FILE) or b""
            if b"@" in text and not self._room(path):
                raise OSError(errno.E2BIG, _TOO_MANY, path)
            home = self.location.project.config.home
            self._point(path, kind, memory.imports(text, posixpath.dirname(path), home))
            self._imports_read[path] = stat

    def _room(self, path: str) -> int:
        """The limit is on all of a session's pointers together, since imports may import in turn."""
        return _MOST_POINTERS - sum(len(to) for other, (_, to) in self._pointers.items() if other != path)

    def _point(self, path: str, kind: Kind, targets: list[str], *, folders: bool = False) -> None:
        room = self._room(path)
        kept = [target for target in targets[:room] if folders or not self._links.is_folder(target)]
        if kept != self._pointers.pop(path, (kind, []))[1]:
            self._revision += 1
        if kept:
            self._pointers[path] = kind, kept
        if len(targets) > room:
            raise OSError(errno.E2BIG, _TOO_MANY, path)

    def _read_transcript(self, path: str, stat: Stat) -> None:
        is_main = path == self.location.transcript
        facts, calls = self._facts, self._last_calls
        for start, lines in self._logs.added(path, stat):
            self._was_cut |= not start and calls.get(path, _NO_CALL) != _NO_CALL
            facts.call = calls.pop(path, _NO_CALL) if start else _NO_CALL
            if facts.learn(lines, start if is_main else None):
                self._revision += 1
            calls[path] = facts.call
        while calls:
            last = max(reversed(calls), key=lambda each: calls[each][1])
            if last == path or not self._was_cut or self._fs.stat(last):
                facts.call = calls[last]
                break
            del calls[last]

    def scratchpads(self) -> Iterator[str]:
        """The temp folders that the transcript names."""
        return (posixpath.dirname(path) if "/s/" in path else path for path in self._facts.scratchpads)

    def paths(
        self,
        earlier: Layout | None,
        temps: Collection[str],
        unclaimed: Collection[str],
        private: Collection[str],
        settings_given: Collection[str],
    ) -> SessionPaths:
        facts, (config, project) = self._facts, self.location.project
        work, current = self._directories(unescape(earlier.work) if earlier else "")
        scratch = self._scratch(current, earlier)
        auto_memory = [self._links.resolve(folder) for folder in self._auto_memory(work, settings_given)]
        layout = Layout(
            project=escape(project),
            memory=escape(auto_memory[0]),
            config=escape(config.path),
            scratch=escape(scratch),
            temp=escape(posixpath.dirname(posixpath.dirname(scratch))),
            work=escape(work),
            home=escape(config.home),
            uid=self.stat.uid,
            gid=self.stat.gid,
        )

        main = f"{project}/{self._session}.jsonl"
        named = (path for path in self.scratchpads() if any(within(path, t) and path != t for t in temps))
        own = self._roots("scratchpad", {scratch, *self.location.scratches, *named, *unclaimed})
        own |= self._roots("transcript", self._transcript_paths(earlier), swept_after=0)
        # The CLI deletes a task that is done, and its clean-up only those that are weeks old.
        env = {**self._container.env, **config.env}
        own |= self._roots("transcript", locations.task_lists(config.path, self._session, facts, env), DAY)
        own[self.location.transcript] = Root("transcript", main, swept_after=0)

        remembered = {path: Root("memory", path) for path in auto_memory}
        for path in (*locations.memory_paths(config.path, work), f"{project}/memory"):
            # Under the working directory, the symlinks on the way are stored too.
            real = self._links.real(path)
            remembered[real] = Root("memory", path if within(path, config.path) else real)
        for kind, targets in self._pointers.values():
            for target in targets:
                if self._may_follow(target, kind, work, private) and target not in own:
                    (remembered if kind == "memory" else own).setdefault(target, Root(kind, target))

        backups = self._links.real(f"{config.path}/{locations.BACKUPS}/{self._session}")
        copies = {f"{backups}/{name}": credential(f"/{path}") for name, path in facts.backups.items()}
        written = frozenset(map(self._links.real, facts.named))
        real_config = self._links.resolve(config.path)
        return SessionPaths(
            layout,
            layout.stored(main),
            own,
            remembered,
            tuple(dict.fromkeys(filter(None, (work, current, *map(self._links.resolve, facts.cwds))))),
            tuple(map(self._links.resolve, facts.added)),
            written,
            withheld=frozenset(path for path, reason in copies.items() if reason)
            | {path for path in written if locations.may_hold_secrets(path, real_config)},
            quarantined=frozenset({backups}),
            cleared=frozenset(copies),
        )

    def _roots(self, kind: Kind, paths: Iterable[str], swept_after: float = math.inf) -> dict[str, Root]:
        return {self._links.real(path): Root(kind, path, swept_after) for path in paths}

    def _transcript_paths(self, earlier: Layout | None) -> Iterator[str]:
        (config, project), others = self.location.project, self.location.others
        projects = {project, *map(posixpath.dirname, others)}
        if earlier and (before := unescape(earlier.project)) and within(before, config.path):
            projects.add(before)
        yield from others
        yield from (f"{folder}/{self._session}" for folder in projects)
        yield from locations.session_paths(config.path, self._session, self._facts)

    @staticmethod
    def _may_follow(target: str, kind: Kind, work: str, private: Collection[str]) -> bool:
        """A pointer must not sweep in a home or the working directory, nor lead to the CLI's credentials."""
        if any(within(folder, target) for folder in (*private, work or "/")):
            return False
        if kind != "memory" and work and within(target, work):
            return False
        return target.endswith(".md") or not any(within(target, folder) for folder in private)

    def _directories(self, earlier: str) -> tuple[str, str]:
        """Where the session started in this container, and where it works now. Empty if unknown."""
        facts, project, default = self._facts, self.location.project.path, self._container.workdir
        known = list(filter(None, (self._registered, earlier)))
        guesses = [*known, default, posixpath.basename(project).replace("-", "/")]
        current = locations.working_directory(project, facts, guesses, "" if default == "/" else default)
        if current and not self._links.is_folder(current):
            # It was resumed from another directory, and the CLI kept the transcript where it found it.
            current = next(filter(self._links.is_folder, (*known, *facts.cwds)), current)
        first = current
        if current == facts.relocated:
            first = next(filter(self._links.is_folder, filter(None, (earlier, *facts.cwds[:1]))), current)
        return self._links.resolve(first), self._links.resolve(current)

    def _auto_memory(self, work: str, given: Collection[str]) -> list[str]:
        """The folder in force, and then those that settings of lower precedence name."""
        config, project = self.location.project
        files = filter(None, (absolute(value, work) for value in given if not value.startswith("{")))
        texts = [self._read_settings(path) for path in locations.settings_files(config.path, work, files)]
        texts[1:1] = (value.encode(errors="replace") for value in given if value.startswith("{"))
        chosen = list(filter(None, (memory.auto_memory_directory(text, config.home) for text in texts)))
        if chosen or not work:
            return chosen or [f"{project}/memory"]
        checkout = Checkout.find(self._fs, work)
        return [locations.auto_memory(config.path, checkout.main if checkout else work, config.env)]

    def _read_settings(self, path: str) -> bytes:
        if path not in self._settings:
            self._settings[path] = self._fs.read(path, _SMALL_FILE) or b""
        return self._settings[path]

    def _scratch(self, current: str, earlier: Layout | None) -> str:
        config, project = self.location.project
        name = slug(current) if current else posixpath.basename(project)
        if self.location.scratches:
            return max(self.location.scratches, key=lambda path: (f"/{name}/" in path, path))
        if earlier and earlier.scratch:
            return unescape(earlier.scratch)
        # A folder's environment is our own, and says nothing of its agent's.
        parent = next(locations.temp_parents({} if self._container.is_folder else config.env), "/tmp")
        return posixpath.join(
            self._links.resolve(parent), locations.temp_name(self.stat.uid), name, self._session
        )
