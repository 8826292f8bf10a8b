"""Works out a session's scope from its transcript, its memory files and its git checkout."""

import contextlib
import os
import posixpath
from collections.abc import Iterator, Mapping
from stat import S_ISDIR, S_ISLNK

from agentstated.agents.claude import locations, memory
from agentstated.agents.claude.discovery import Discovery, Sighting
from agentstated.agents.claude.facts import Facts
from agentstated.agents.claude.slug import slug
from agentstated.archive.layout import Layout, escape, unescape
from agentstated.capture import scope
from agentstated.capture.options import CaptureOptions
from agentstated.capture.scanner import Found
from agentstated.capture.scope import Globs, Rule, Scope
from agentstated.fs.base import File, Stat
from agentstated.git.checkout import Checkout
from agentstated.paths import within
from agentstated.redact.credential_files import credential
from agentstated.redact.masker import Masker
from agentstated.runtimes.access import Access
from agentstated.settings import Settings

_CHUNK = 4 << 20
# Of a longer stretch of transcript, only this much from each end is read for titles and paths.
_LEARNED_ENDS = 32 << 20
_LONGEST_MEMORY = 1 << 20
_MOST_IMPORTS = 1_000


class Planner:
    def __init__(self, access: Access, settings: Settings, session: str) -> None:
        self._fs, self._container = access.filesystem, access.container
        self._settings, self._session = settings, session
        self.facts = Facts()
        # Where a restore put the session in this container, or where it was last captured from.
        self.earlier: Layout | None = None
        self.git_base = ""
        self._learned: dict[str, tuple[int, int]] = {}
        self._pointers: dict[str, tuple[Stat, list[str]]] = {}

    def learn(self, path: str, stat: Stat, masker: Masker) -> bool:
        """Read what is new in one of the session's transcripts. True if the scope may have changed."""
        if self._learned.get(path) == (stat.inode, stat.size):
            return False
        changed = False
        with contextlib.suppress(OSError), self._fs.open(path) as file:
            inode, offset = self._learned.get(path, (0, 0))
            if inode != file.stat.inode or offset > file.stat.size:
                offset = 0
            for lines, end in _lines(file, offset, masker):
                changed |= self.facts.learn(lines)
                self._learned[path] = (file.stat.inode, end)
        return changed

    def follow_pointers(self, found: Mapping[str, Found], home: str) -> bool:
        """Note the files that memory files import or link to. True if there are new ones."""
        before = self._pointed()
        for path, kind, stat in found.values():
            if kind != "memory" or self._pointers.get(path, (None,))[0] == stat:
                continue
            with contextlib.suppress(OSError):
                if S_ISLNK(stat.mode):
                    self._pointers[path] = (stat, [self._fs.resolve(path)])
                elif not S_ISDIR(stat.mode) and (locations.can_import(path) or path in before):
                    text = self._fs.read(path, _LONGEST_MEMORY) or b""
                    imports = memory.imports(text, posixpath.dirname(path), home)[:_MOST_IMPORTS]
                    self._pointers[path] = (stat, [p for p in imports if not self._is_folder(p)])
        return self._pointed() != before

    def _pointed(self) -> set[str]:
        return {path for _, paths in self._pointers.values() for path in paths}

    def directories(self, sighting: Sighting, registered: str | None) -> tuple[str, str]:
        """Where the session started in this container, and where it works now. Empty if unknown."""
        facts, project = self.facts, posixpath.dirname(sighting.transcript)
        earlier = unescape(self.earlier.work) if self.earlier else ""
        default = self._container.workdir
        guesses = [
            *filter(None, (registered, earlier)),
            default,
            posixpath.basename(project).replace("-", "/"),
        ]
        current = locations.working_directory(project, facts, guesses, "" if default == "/" else default)
        if current and not self._is_folder(current):
            # It was resumed from another directory, and the CLI kept the transcript where it found it.
            current = next(filter(self._is_folder, filter(None, (registered, earlier, *facts.cwds))), current)
        first = current
        if current == facts.relocated:
            first = next(filter(self._is_folder, filter(None, (earlier, *facts.cwds[:1]))), current)
        return self._resolve(first), self._resolve(current)

    def plan(
        self, sighting: Sighting, discovery: Discovery, options: CaptureOptions, *, following: bool, new: bool
    ) -> Scope:
        """Unless it is `following`, a session gets only its own files and, if `new`, what it names."""
        session, config, facts = self._session, sighting.config, self.facts
        work, current = self.directories(sighting, discovery.presence.cwds.get(session))
        checkout = Checkout.find(self._fs, work) if work else None
        self.git_base = self.git_base or (checkout.head() if checkout else "")
        uid, gid = sighting.owner
        project = posixpath.dirname(sighting.transcript)
        scratch = self._scratch(sighting, current, uid)
        auto_memory = self._resolve(
            memory.auto_memory_directory(config.settings, config.home)
            or locations.auto_memory(config.path, checkout.main if checkout else work, config.env)
            if work
            else f"{project}/memory"
        )
        layout = Layout(
            project=escape(project),
            memory=escape(auto_memory),
            config=escape(config.path),
            scratch=escape(scratch),
            temp=escape(posixpath.dirname(posixpath.dirname(scratch))),
            work=escape(work),
            home=escape(config.home),
            uid=uid,
            gid=gid,
            git_base=self.git_base,
        )

        limits = self._settings.capture
        include, exclude = (
            Globs((*limits.include, *options.include), work or "/"),
            Globs(limits.exclude, work or "/"),
        )
        mount = self._container.mount_of(work) if work else None
        spare = bool(mount and mount.type == "bind") and not options.everything
        barriers = discovery.barriers | self._our_folders(options)
        homes = frozenset({*discovery.homes, config.home})
        named = [
            p for p in facts.named if work and within(p, work) and not any(within(p, b) for b in barriers)
        ]
        roots: dict[str, Rule] = {}
        if following:
            roots |= {start: scope.INCLUDED for start in include.starts if not (work and within(start, work))}
            roots |= dict.fromkeys(filter(None, (work, current)), scope.CHANGED)
            roots |= dict.fromkeys(checkout.folders if checkout else (), scope.GIT)
            # The walk passes these by, yet the agent wrote them.
            if work == "/" or work in homes:
                roots |= dict.fromkeys(named, scope.CHANGED)
            elif spare and checkout:
                roots |= {path: scope.CHANGED for path in named if checkout.ignored(path, False)}
            roots |= dict.fromkeys(discovery.nameless - discovery.claimed, scope.SCRATCHPAD)
        elif new and not options.claude_dir:
            roots |= dict.fromkeys(named, scope.CHANGED)
        roots = {
            p: rule
            for p, rule in roots.items()
            if not exclude.match(p) and not any(within(p, b) for b in barriers if rule.kind == "artifact")
        }
        if following or new:
            pointed = (p for p in self._pointed() if not any(within(a, p) for a in (*barriers, work or "/")))
            remembered = (*locations.memory_paths(config.path, work), f"{project}/memory", auto_memory)
            inside = (p for p in pointed if not any(within(p, b) for b in barriers) or p.endswith(".md"))
            roots |= dict.fromkeys((*remembered, *inside), scope.MEMORY)
        scratchpads = (posixpath.dirname(p) if "/s/" in p else p for p in facts.scratchpads)
        scratches = {
            scratch,
            *sighting.scratches,
            *(p for p in scratchpads if any(within(p, t) and p != t for t in discovery.temps)),
        }
        roots |= dict.fromkeys(scratches, scope.SCRATCHPAD)
        discovery.claimed |= scratches
        projects = {project, *map(posixpath.dirname, sighting.others)}
        if self.earlier and (before := unescape(self.earlier.project)) and within(before, config.path):
            projects.add(before)
        own = (sighting.transcript, *sighting.others, *(f"{folder}/{session}" for folder in projects))
        roots |= dict.fromkeys(
            (*own, *locations.session_paths(config.path, session, facts)), scope.TRANSCRIPT
        )
        withheld = frozenset(name for name, path in facts.backups.items() if credential(f"/{path}"))
        return Scope(
            self._container, layout, roots, barriers, homes, withheld, include, exclude, checkout, spare
        )

    def plan_included(self, options: CaptureOptions) -> Scope:
        """For a job whose agent never wrote a transcript."""
        work = self._container.workdir
        if options.root and within(here := os.getcwd(), options.root):
            work = posixpath.normpath(posixpath.join("/", os.path.relpath(here, options.root)))
        include = Globs((*self._settings.capture.include, *options.include), work)
        roots = dict.fromkeys(include.starts, scope.INCLUDED)
        layout = Layout("", work=escape(work))
        return Scope(self._container, layout, roots, self._our_folders(options), include=include)

    def _scratch(self, sighting: Sighting, current: str, uid: int) -> str:
        name = slug(current) if current else posixpath.basename(posixpath.dirname(sighting.transcript))
        if sighting.scratches:
            return max(sighting.scratches, key=lambda path: (f"/{name}/" in path, path))
        if self.earlier and self.earlier.scratch:
            return unescape(self.earlier.scratch)
        # A folder's environment is our own, and says nothing of its agent's.
        parent = next(
            locations.temp_parents(sighting.config.env if self._container.created_ns else {}), "/tmp"
        )
        return posixpath.join(self._resolve(parent), locations.temp_name(uid), name, self._session)

    def _our_folders(self, options: CaptureOptions) -> frozenset[str]:
        """Where the container sees our own state and store. Capturing them would never end."""
        mounts = [(m.source, m.path) for m in self._container.mounts if m.type == "bind"]
        mounts += [(options.root, "/")] if options.root else []
        ours = [
            os.path.realpath(path)
            for path in (self._settings.state_dir, self._settings.store)
            if path[0] == "/"
        ]
        return frozenset(
            posixpath.normpath(posixpath.join(inside, os.path.relpath(path, source)))
            for source, inside in mounts
            for path in ours
            if within(path, source)
        )

    def _resolve(self, path: str) -> str:
        with contextlib.suppress(OSError):
            return path and self._fs.resolve(path)
        return path

    def _is_folder(self, path: str) -> bool:
        with contextlib.suppress(OSError):
            stat = self._fs.stat(self._fs.resolve(path))
            return bool(stat and S_ISDIR(stat.mode))
        return False


def _lines(file: File, offset: int, masker: Masker) -> Iterator[tuple[bytes, int]]:
    """Runs of masked lines, each with the offset after its last whole one."""
    size, start = file.stat.size, offset
    while offset < size:
        if offset - start >= _LEARNED_ENDS:
            offset = max(offset, size - _LEARNED_ENDS)
        data, _ = masker.read(file.read, size, offset, _CHUNK, "transcript")
        whole = data.rfind(b"\n") + 1
        if len(data) < _CHUNK:
            yield data, offset + whole
            return
        offset += whole or _CHUNK
        yield data[:whole], offset
