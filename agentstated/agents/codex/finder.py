"""Codex's `SessionFinder`: groups the rollouts that discovery finds into sessions."""

import posixpath
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from fnmatch import fnmatchcase
from stat import S_ISLNK

from agentstated.agents.codex import locations
from agentstated.agents.codex.discovery import Discovery, Rollout
from agentstated.agents.codex.running import RunningThreads
from agentstated.agents.codex.session_paths import Family, PathFinder
from agentstated.agents.config_dirs import MOST_PLACES
from agentstated.agents.lookups import Lookups
from agentstated.agents.sessions import Findings, Import, SessionPaths, SessionRef
from agentstated.archive.layout import Layout
from agentstated.archive.records import Kind
from agentstated.fs.base import Stat
from agentstated.paths import absolute, within
from agentstated.runtimes.access import Activity

# Where each look costs calls to the engine and only another agent is in use, one poll in this many looks.
_IDLE_POLLS = 8
_DEEPEST_SUBAGENT = 64


class CodexFinder:
    def __init__(self, lookups: Lookups, known: Collection[str], importing: Import | None) -> None:
        self._lookups, self._importing, self._known = lookups, importing, frozenset(known)
        self._fs, self._container = lookups.access.filesystem, lookups.access.container
        self._discovery = Discovery(lookups, importing)
        self._running = RunningThreads(self._container, known)
        self._sessions: dict[str, PathFinder] = {}
        # By session, and by thread the session that it belongs to.
        self._families: dict[str, Family] = {}
        self._session_of: dict[str, str] = {}
        self._grouped: object = None
        self._places: object = None
        self._present = self._polls = 0
        # Where it keeps its databases, if not in its config directory.
        self._databases: set[str] = set()
        self._private: frozenset[str] = frozenset()
        self._learn_environment(self._container.env, self._container.workdir)

    def update(self, activity: Activity, *, deep: bool, trees: Collection[str]) -> Findings:
        discovery, dirs, running = self._discovery, self._discovery.dirs, self._running
        if activity.everything or activity.processes:
            self._learn_processes(fresh=False)
        threads = (
            set() if not deep and self._may_rest() else discovery.update(activity, deep=deep, trees=trees)
        )
        concerned = self._concerned(threads) if threads or self._grouped != self._grouping_inputs() else ()
        changed = {session: self._reference(session) for session in sorted(concerned)}
        if self._places != (places := (len(dirs.candidates), *dirs.found, len(self._databases))):
            self._places = places
            configs = {*dirs.candidates, *dirs.found}
            kept = (*trees, *dirs.homes, self._container.workdir, "/tmp")
            apart = (d for d in self._databases if not any(within(t, d) for t in kept))
            built_in = (f"{config}/{locations.BUILT_IN_SKILLS}" for config in configs)
            self._private = frozenset({*configs, *apart, *built_in})
        return Findings(
            changed,
            running=running.running,
            private=self._private,
            homes=frozenset(dirs.homes),
            present=self._present,
            errors=dict(dirs.errors),
        )

    def paths(self, session: str, earlier: Layout | None) -> SessionPaths:
        return self._sessions[session].paths(earlier, self._private)

    def read(self, session: str, path: str, kind: Kind, stat: Stat) -> SessionRef:
        if kind == "memory" and S_ISLNK(stat.mode):
            self._sessions[session].follow_link(path)
        return self._sessions[session].reference(self._discovery.titles.get(session, ""))

    def _may_rest(self) -> bool:
        lookups, self._polls = self._lookups, self._polls + 1
        in_use = self._running.pids or self._discovery.rollouts
        return bool(
            lookups.has_state and not (in_use or lookups.access.has_file_events) and self._polls % _IDLE_POLLS
        )

    def _learn_environment(self, env: Mapping[str, str], cwd: str) -> None:
        self._discovery.dirs.learn_environment(env, cwd)
        if (folder := absolute(env.get("CODEX_SQLITE_HOME"), cwd)) and len(self._databases) < MOST_PLACES:
            self._databases.add(folder)

    def _learn_processes(self, *, fresh: bool) -> None:
        processes = self._lookups.processes(fresh=fresh)
        self._running.refresh(processes)
        for process in processes:
            self._learn_environment(process.env, process.cwd or "/")

    def _concerned(self, threads: set[str]) -> set[str]:
        """The sessions whose rollouts have changed, or that have come or gone."""
        running = self._running
        if not threads <= self._session_of.keys():
            # The writer's credentials are needed now, and in a shared folder so is its identity.
            self._learn_processes(fresh=True)
            if running.pids and any(map(self._container.shares, self._discovery.dirs.found)):
                names = map(locations.rollout_name, self._fs.open_files("codex"))
                running.ran.update(name.thread for name in names if name)
        before = self._families
        is_append = threads <= self._session_of.keys() and self._grouped == self._grouping_inputs()
        if not is_append:
            self._group()
            self._grouped = self._grouping_inputs()
        regrouped = (
            s for s in before.keys() | self._families.keys() if before.get(s) != self._families.get(s)
        )
        sessions = {self._session_of[thread] for thread in threads & self._session_of.keys()}
        return sessions.union(() if is_append else regrouped)

    def _grouping_inputs(self) -> object:
        return self._discovery.revision, len(self._running.ran), len(self._running.words)

    def _group(self) -> None:
        discovery = self._discovery
        threads: dict[str, list[Rollout]] = defaultdict(list)
        # The one to resume comes last.
        for rollout in sorted(discovery.rollouts.values(), key=_precedence):
            threads[rollout.name.thread].append(rollout)
        by_id = {rollout.name.rollout: rollout for rollouts in threads.values() for rollout in rollouts}
        # A shared folder may hold years of other people's rollouts, which are not even opened.
        first = min((_file_name(threads[t][0]) for t in self._running.ran & threads.keys()), default="~")
        headers = {
            thread: header
            for thread, rollouts in threads.items()
            if not self._container.shares(rollouts[-1].path)
            or _file_name(rollouts[-1]) >= first
            or rollouts[-1].stat.mtime_ns >= self._container.started_ns
            if (header := discovery.header(rollouts[-1]))
        }
        members: dict[str, list[Rollout]] = defaultdict(list)
        for thread in headers:
            top = thread
            for _ in range(_DEEPEST_SUBAGENT):
                top = headers[top].parent if headers[top].parent in headers else top
            members[top if headers[top].parent not in headers else thread] += threads[thread]
        families = {}
        for session, rollouts in members.items():
            main = threads[session][-1]
            inherited = [(base, size) for base, size in self._bases(main, by_id) if base not in rollouts]
            families[session] = Family(main, [each for each in rollouts if each is not main], inherited)
        self._present = len(families) + len(threads) - len(headers)
        for base, size in [base for family in families.values() for base in family.inherited]:
            if base.name.thread in families and self._is_only_history(base, size):
                del families[base.name.thread]
                self._present -= 1
        self._families = {session: family for session, family in families.items() if self._owns(family)}
        self._session_of = {
            rollout.name.thread: session
            for session, family in self._families.items()
            for rollout in (family.main, *family.others)
        }

    def _bases(self, rollout: Rollout, by_id: Mapping[str, Rollout]) -> Iterator[tuple[Rollout, int]]:
        met = {rollout.name.rollout}
        while (header := self._discovery.header(rollout)) and (base := header.base):
            if base[0] in met or base[0] not in by_id:
                return
            met.add(base[0])
            yield (rollout := by_id[base[0]]), base[1]

    def _is_only_history(self, base: Rollout, size: int) -> bool:
        """Whether it came with the restore of a fork. It is a session here only once it is resumed."""
        thread, began = base.name.thread, base.header.began if base.header else 0
        is_older = began < self._container.created_ns / 1e9
        return is_older and base.stat.size <= size and not (thread in self._known or thread in self._sessions)

    def _owns(self, family: Family) -> bool:
        main, running = family.main, self._running
        if self._importing:
            return fnmatchcase(main.name.thread, self._importing.match)
        if main.name.thread in running.ran or not self._container.shares(main.path):
            return True
        if not (running.words and main.header and main.header.began >= self._container.started_ns / 1e9):
            return False
        trial = PathFinder(self._fs, family, "")
        with self._discovery.dirs.reading(main.path):
            trial.update(family)
        if trial.facts.first_prompt and trial.facts.first_prompt in running.words:
            running.ran.add(main.name.thread)
        return main.name.thread in running.ran

    def _reference(self, session: str) -> SessionRef | None:
        if not (family := self._families.get(session)):
            self._running.note_turn(session, under_way=False)
            return None
        if session not in self._sessions:
            self._sessions[session] = PathFinder(self._fs, family, self._container.workdir)
        files = self._sessions[session]
        turns = files.facts.turns
        with self._discovery.dirs.reading(family.main.path):
            files.update(family)
        facts = files.facts
        if (
            facts.turns != turns
            and facts.mid_turn
            and family.main.stat.mtime_ns >= self._container.started_ns
        ):
            self._learn_processes(fresh=True)
            self._running.note_turn(session, under_way=True)
        elif not facts.mid_turn:
            self._running.note_turn(session, under_way=False)
        return files.reference(self._discovery.titles.get(session, ""))


def _file_name(rollout: Rollout) -> str:
    """Names begin with the time, so they sort by age."""
    return posixpath.basename(rollout.path)


def _precedence(rollout: Rollout) -> tuple[bool, str, int]:
    return f"/{locations.ARCHIVE}/" not in rollout.known_as, _file_name(rollout), rollout.stat.mtime_ns
