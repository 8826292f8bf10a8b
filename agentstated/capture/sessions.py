"""The sessions of one container: finds them, gives each its role, and has each look at what has changed."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from agentstated.agents.base import Agent
from agentstated.agents.lookups import Lookups
from agentstated.agents.sessions import Findings, Import, SessionFinder, SessionRef
from agentstated.capture.attribution import Role, roles
from agentstated.capture.context import ContainerContext, Pass
from agentstated.capture.included import IncludedFiles
from agentstated.capture.options import CaptureOptions
from agentstated.capture.scan.scope import Surroundings
from agentstated.capture.session import EVERYTHING, Phase, SessionCapture
from agentstated.paths import within
from agentstated.runtimes.access import Activity


@dataclass
class _Source:
    agent: Agent
    finder: SessionFinder
    findings: Findings = field(default_factory=Findings)


class SessionTable:
    def __init__(self, context: ContainerContext, agents: Sequence[Agent], options: CaptureOptions) -> None:
        self._context = context
        importing = Import(options.config_dir, options.match) if options.config_dir else None
        known = context.ledgers.sessions()
        self._lookups = Lookups(context.access, context.secrets)
        self._sources = [_Source(agent, agent.finder(self._lookups, known, importing)) for agent in agents]
        self.sessions: dict[str, SessionCapture] = {}
        self._source_of: dict[str, _Source] = {}
        self._over_limit: set[str] = set()
        self._trees: set[str] = set()
        # Whether a session counts as running by the clock alone, so that no event will say when it stops.
        self.any_timed = False

    def __iter__(self) -> Iterator[SessionCapture]:
        return iter(list(self.sessions.values()))

    @property
    def refused(self) -> list[str]:
        return sorted(self._over_limit.union(*(source.findings.refused for source in self._sources)))

    @property
    def left_alone(self) -> int:
        """How many sessions ran elsewhere, in a shared config directory, or are not this job's."""
        present = sum(source.findings.present for source in self._sources)
        return max(
            present - sum(s.transcript_exists for s in self.sessions.values()) - len(self._over_limit), 0
        )

    @property
    def errors(self) -> list[str]:
        unreadable = {path: why for source in self._sources for path, why in source.findings.errors.items()}
        if self.sessions:
            unreadable |= self._context.unlearned
        for session in self.sessions.values():
            unreadable |= session.files.unreachable if session.files else {}
        return [
            *(f"cannot read {path}: {why}" for path, why in unreadable.items()),
            *(f"cannot capture session {s.id}: {s.error}" for s in self.sessions.values() if s.error),
        ]

    def discover(self, activity: Activity, this: Pass, *, deep: bool) -> bool:
        """Find new sessions, and what their transcripts say now. True if a tool call has ended."""
        ended_call = False
        self._lookups.forget()
        for source in self._sources:
            source.findings = source.finder.update(activity, deep=deep, trees=self._trees)
            for id, ref in source.findings.changed.items():
                if session := self.sessions.get(id):
                    ended_call |= ref is not None and ref.conversation.call != session.ref.conversation.call
                    session.update(ref)
                elif ref and _is_wanted(ref, this.options):
                    self._add(source, id, ref, this)
            for id in source.findings.ceded & self.sessions.keys():
                self._cede(self.sessions[id], this)
        return ended_call

    def _add(self, source: _Source, id: str, ref: SessionRef, this: Pass) -> None:
        context = self._context
        if len(self.sessions) >= context.settings.capture.max_sessions:
            self._over_limit.add(id)
            return
        if not (self.sessions or this.ended or context.container.is_folder):
            context.ledgers.mark(context.container.started_ns, finished=False)
        self._source_of[id] = source
        self.sessions[id] = SessionCapture(context, source.agent, source.finder, id, ref)

    def _cede(self, session: SessionCapture, this: Pass) -> None:
        """Another container has resumed it, in a config directory that the two share."""
        if session.idle:
            with session.boundary():
                session.commit(this, close=True)
            del self.sessions[session.id], self._source_of[session.id]
            self._context.ledgers.drop(session.id)

    def add_included(self, this: Pass) -> None:
        """A job with no session still keeps what `include` matches."""
        wanted = this.options.include or self._context.settings.capture.include
        if not self.sessions and this.options.everything and wanted:
            self._sources.append(_Source(self._sources[0].agent, IncludedFiles(self._context, this.options)))
            self.discover(Activity(), this, deep=False)

    def surroundings(self, this: Pass) -> Iterator[tuple[SessionCapture, Surroundings]]:
        """Each open session, with its role."""
        context, options, limits = self._context, this.options, self._context.settings.capture
        homes = frozenset[str]().union(*(source.findings.homes for source in self._sources))
        private = frozenset[str]().union(*(source.findings.private for source in self._sources))
        imported = options.config_dir is not None
        presences = {
            id: session.presence(self._source_of[id].findings.running, homes, imported=imported)
            for id, session in self.sessions.items()
            if session.phase in (Phase.OPEN, Phase.CAPTURING)
        }
        now = context.clock.time()
        given = (
            dict.fromkeys(presences, Role.KEEPS_MEMORY)
            if imported
            else roles(presences, now, everything=options.everything)
        )
        self._trees = {presence.tree for presence in presences.values() if presence.tree}
        self.any_timed = any(
            presence.running is None and presence.runs(now) for presence in presences.values()
        )
        include, whole = (*limits.include, *options.include), context.container.is_folder
        for id, role in given.items():
            around = Surroundings(
                role,
                private,
                context.our_folders,
                homes,
                include,
                limits.exclude,
                whole,
                not options.everything,
            )
            yield self.sessions[id], around

    def open_ready(self, this: Pass, *, active: bool) -> None:
        for session in self:
            with session.boundary():
                if active:
                    session.notice_restore()
                session.step(this)
                if session.can_open:
                    session.open()

    def observe(self, activity: Activity, this: Pass, *, deep: bool = False) -> None:
        context = self._context
        git_changed = context.trees.notice(activity)
        # An agent's own temp files are renamed within a millisecond.
        agents = {source.agent for source in self._sources}
        paths = {path for path in activity.paths if not any(agent.is_temporary(path) for agent in agents)}
        for session, around in self.surroundings(this):
            with session.boundary():
                if not this.options.config_dir:
                    context.learn_home(session.ref.home, activity)
                if deep and session.files:
                    session.files.recheck()
                session.observe(
                    around, EVERYTHING if activity.everything else paths, this, git_changed=git_changed
                )
                session.turn_may_have_ended()


def _is_wanted(ref: SessionRef, options: CaptureOptions) -> bool:
    if options.worked_within and not within(ref.folder, options.worked_within):
        return False
    return ref.stat.mtime_ns >= options.written_since_ns or not options.written_since_ns
