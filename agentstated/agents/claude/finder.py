"""Claude Code's `SessionFinder`: what discovery finds, joined with what each transcript says."""

import posixpath
from collections.abc import Collection

from agentstated.agents.claude.discovery import Discovery
from agentstated.agents.claude.session_paths import PathFinder
from agentstated.agents.lookups import Lookups
from agentstated.agents.sessions import Findings, Import, SessionPaths, SessionRef
from agentstated.archive.layout import Layout
from agentstated.archive.records import Kind
from agentstated.fs.base import Stat
from agentstated.runtimes.access import Activity


class ClaudeFinder:
    def __init__(self, lookups: Lookups, known: Collection[str], importing: Import | None) -> None:
        self._access = lookups.access
        self._discovery = Discovery(lookups, known, importing)
        self._sessions: dict[str, PathFinder] = {}

    def update(self, activity: Activity, *, deep: bool, trees: Collection[str]) -> Findings:
        discovery = self._discovery
        concerned = discovery.update(activity, deep=deep, trees=trees)
        if deep or any(posixpath.basename(path).startswith("settings.") for path in activity.paths):
            for files in self._sessions.values():
                files.forget_settings()
            concerned |= self._sessions.keys()
        changed = {session: self._reference(session) for session in sorted(concerned)}
        running = discovery.running
        return Findings(
            changed,
            frozenset(running.ceded),
            running.running if running.seen_any else None,
            discovery.private,
            frozenset(discovery.dirs.homes),
            len(discovery.transcripts),
            frozenset(discovery.refused),
            dict(discovery.dirs.errors),
        )

    def _reference(self, session: str) -> SessionRef | None:
        files = self._sessions.get(session)
        if not (found := self._discovery.locate(session, files.location.transcript if files else None)):
            return None
        location, stat = found
        files = files or PathFinder(self._access, session, location, stat)
        self._sessions[session] = files
        with self._discovery.dirs.reading(location.transcript):
            files.update(location, stat, self._discovery.running.cwds.get(session), self._surroundings())
        return files.reference()

    def _surroundings(self) -> tuple[int, int, int]:
        """These collections only grow, so their sizes tell whether a session's paths may have changed."""
        discovery = self._discovery
        return len(discovery.temps), len(discovery.nameless), len(discovery.running.settings)

    def paths(self, session: str, earlier: Layout | None) -> SessionPaths:
        discovery, files = self._discovery, self._sessions[session]
        # A scratchpad whose path names no session goes to the one that names it, or else to the newest.
        unclaimed: set[str] = set()
        if discovery.nameless and files is max(self._sessions.values(), key=lambda s: s.stat.mtime_ns):
            unclaimed = discovery.nameless.difference(*(s.scratchpads() for s in self._sessions.values()))
        return files.paths(earlier, discovery.temps, unclaimed, discovery.private, discovery.running.settings)

    def read(self, session: str, path: str, kind: Kind, stat: Stat) -> SessionRef:
        files = self._sessions[session]
        files.read(path, kind, stat)
        return files.reference()
