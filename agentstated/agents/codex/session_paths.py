"""Works out where one session's files are, from its rollouts."""

from collections.abc import Sequence
from typing import NamedTuple

from agentstated.agents.codex import credentials, locations
from agentstated.agents.codex.discovery import Rollout
from agentstated.agents.codex.facts import Facts
from agentstated.agents.sessions import Root, SessionPaths, SessionRef
from agentstated.archive.layout import Layout, escape, unescape
from agentstated.fs.base import Filesystem
from agentstated.fs.lines import LogReader
from agentstated.fs.resolver import Resolver
from agentstated.paths import under, within

_WITHHELD = (*credentials.FILES, locations.SNAPSHOTS, "history.jsonl")
_MOST_LINKS = 1_000
_NO_CALL = "", 0.0


class Family(NamedTuple):
    """The rollouts that make up one session."""

    main: Rollout
    # Those of its subagents, and those that it had before the user went back to an earlier turn.
    others: Sequence[Rollout]
    # Those of the sessions that it was forked from, each with the number of its bytes that count.
    inherited: Sequence[tuple[Rollout, int]]


class PathFinder:
    def __init__(self, fs: Filesystem, family: Family, workdir: str) -> None:
        self._fs, self._workdir, self.family = fs, workdir, family
        self._logs, self._links = LogReader(fs), Resolver(fs)
        self.facts = Facts()
        # By rollout, its last call to end. A rewind cuts some rollouts, and deletes others.
        self._last_calls: dict[str, tuple[str, float]] = {}
        self._revision, self._folder = 0, ""
        self._inputs: tuple[object, ...] = ()
        # By path, where the links among its memory lead.
        self._targets: dict[str, str] = {}

    def update(self, family: Family) -> None:
        if family.main.path != self.family.main.path:
            self._logs, self.facts = LogReader(self._fs), Facts(self.facts.first_prompt)
        self.family, main = family, family.main
        try:
            for rollout in (main, *family.others):
                for start, lines in self._logs.added(rollout.path, rollout.stat):
                    self.facts.call = self._last_calls.get(rollout.path, _NO_CALL) if start else _NO_CALL
                    self.facts.learn(lines, start if rollout is main else None)
                    self._last_calls[rollout.path] = self.facts.call
        finally:
            calls = (self._last_calls.get(each.path, _NO_CALL) for each in (main, *family.others))
            self.facts.call = max(calls, key=lambda call: call[1])
            rollouts = [each.path for each in (main, *family.others, *(base for base, _ in family.inherited))]
            if self._inputs != (inputs := (self.facts.locations, rollouts, main.stat.uid, main.stat.gid)):
                self._inputs, self._revision, self._folder = inputs, self._revision + 1, self._directory("")

    def reference(self, title: str) -> SessionRef:
        main, conversation = self.family.main, self.facts.conversation(title)
        return SessionRef(main.path, main.stat, self._folder, main.config.home, conversation, self._revision)

    def follow_link(self, path: str) -> None:
        target = self._links.resolve(path)
        if self._targets.get(path) != target and len(self._targets) < _MOST_LINKS:
            self._targets[path], self._revision = target, self._revision + 1

    def paths(self, earlier: Layout | None, private: frozenset[str]) -> SessionPaths:
        (main, others, inherited), facts, links = self.family, self.facts, self._links
        config, work = main.config, self._directory(unescape(earlier.work) if earlier else "")
        layout = Layout(
            project=escape(f"{config.path}/{locations.SESSIONS}"),
            config=escape(config.path),
            work=escape(work),
            home=escape(config.home),
            uid=main.stat.uid,
            gid=main.stat.gid,
        )
        rollouts = (main, *others, *(base for base, _ in inherited))
        memory: dict[str, Root] = {}
        for path in locations.memory_paths(config.path, config.home, work):
            # Under the working directory, the symlinks on the way are stored too.
            real = links.real(path)
            memory.setdefault(real, Root("memory", path if within(path, config.path) else real))
        for target in self._targets.values():
            # A link must not sweep in a home or the working directory, nor lead to an agent's credentials.
            sweeps = any(within(folder, target) for folder in (*private, work or "/"))
            if not sweeps and (target.endswith(".md") or not under(target, private)):
                memory.setdefault(target, Root("memory", target))
        written = frozenset(map(links.real, facts.written))
        secret = {links.real(f"{config.path}/{name}") for name in _WITHHELD}
        return SessionPaths(
            layout,
            layout.stored(main.known_as),
            {each.path: Root("transcript", each.known_as, swept_after=0) for each in rollouts},
            memory,
            tuple(dict.fromkeys(filter(None, (work, self._folder, *map(links.resolve, facts.folders))))),
            tuple(map(links.resolve, facts.added)),
            written,
            {base.path: size for base, size in inherited},
            frozenset(path for path in written if under(path, secret)),
        )

    def _directory(self, earlier: str) -> str:
        """The one that it began in, unless a restore or a resume has moved it to another that exists."""
        first = next(iter(self.facts.folders), "")
        choices = [*filter(None, (earlier, first, self.facts.cwd, self._workdir.rstrip("/")))]
        return self._links.resolve(next(filter(self._links.is_folder, choices), first))
