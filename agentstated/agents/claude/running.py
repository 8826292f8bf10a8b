"""Which sessions run in a container. In a shared config directory, only those are its own."""

from collections.abc import Collection, Mapping

from agentstated.agents.claude import processes
from agentstated.agents.claude.processes import Registration
from agentstated.fs.base import Process, Stat
from agentstated.runtimes.access import Access

_LONGEST_RECORD = 64 << 10
_MOST_RECORDS = 2_000
_MOST_COMMANDS = 100
_TRANSCRIPT_START = 256 << 10


class RunningSessions:
    def __init__(self, access: Access, known: Collection[str]) -> None:
        self._fs, self._container = access.filesystem, access.container
        self._ran = set(known) | processes.sessions_of(self._container.argv, self._container.env)
        # Sessions that ran here once, but have since been resumed elsewhere.
        self.ceded: set[str] = set()
        # By pid.
        self._running: dict[int, Registration] = {}
        self._records: dict[str, tuple[Stat, Registration | None]] = {}
        # By session, the directory it last registered from.
        self.cwds: dict[str, str] = {}
        self._changed: set[str] = set()
        # Every session that was seen to register, whether here or elsewhere.
        self._registered: set[str] = set()
        # The arguments of the CLIs that were running at the last look, and of those that have ended since.
        self._commands: set[tuple[str, ...]] = set(filter(processes.is_agent, [self._container.argv]))
        self._ended: list[tuple[str, ...]] = []
        # What their `--settings` options said.
        self.settings = set(processes.settings_given(self._container.argv))

    @property
    def seen_any(self) -> bool:
        """Whether a CLI has registered here, so that one which has not is known not to run."""
        return bool(self.cwds)

    @property
    def running(self) -> frozenset[str]:
        return frozenset(registration.session for registration in self._running.values())

    def owns(self, session: str, transcript: str, scratches: Collection[str]) -> bool:
        if not self._container.shares(transcript):
            return True
        return session not in self.ceded and (
            session in self._ran or not all(map(self._container.shares, scratches))
        )

    def take_changes(self) -> set[str]:
        changed, self._changed = self._changed, set()
        return changed

    def refresh_processes(self, found: list[Process]) -> list[Process]:
        for process in found:
            named = processes.sessions_of(process.argv, process.env)
            self._changed |= named - self._ran
            self._ran |= named
        commands = {process.argv for process in found if processes.is_agent(process.argv)}
        self._ended = [*self._ended, *(self._commands - commands)][-_MOST_COMMANDS:]
        for command in commands - self._commands if len(self.settings) < _MOST_COMMANDS else ():
            self.settings.update(processes.settings_given(command))
        self._commands = commands
        # A CLI that is killed leaves its record behind.
        if found:
            for pid in self._running.keys() - {process.pid for process in found}:
                self._changed.add(self._running.pop(pid).session)
        return found

    def claim_unregistered(self, transcripts: Mapping[str, Mapping[str, Stat]]) -> None:
        """In a shared folder, CLIs with one pid overwrite each other's record, at times before it is read.

        A CLI that has ended is then known by its prompt, if just one unregistered session began with it.
        """
        ended, self._ended = self._ended, []
        since = self._container.started_ns - self._fs.tick_ns
        recent = {
            session: path
            for session, files in (transcripts.items() if ended else ())
            for path, stat in files.items()
            if stat.changed_ns >= since and self._container.shares(path)
        }
        if not (unregistered := recent.keys() - self._registered - self._ran):
            return
        prompts = {}
        for session in recent.keys() & (unregistered | self._ran):
            first = processes.first_prompt(self._fs.read(recent[session], _TRANSCRIPT_START) or b"")
            if first and first[1] >= self._container.created_ns / 1e9:
                prompts[session] = first[0]
        for argv in ended:
            if len(matching := {session for session, prompt in prompts.items() if prompt in argv[1:]}) == 1:
                self._changed |= matching
                self._ran |= matching

    def read_registry(self, folder: str, entries: Mapping[str, Stat]) -> bool:
        """Take in a `sessions` folder. True if processes have come or gone."""
        paths = {f"{folder}/{name}": stat for name, stat in entries.items() if name.endswith(".json")}
        gone = [path for path in self._records if path.startswith(f"{folder}/") and path not in paths]
        for path in gone:
            _, record = self._records.pop(path)
            # In a shared folder, another container's CLI with the same pid may have removed it.
            if record and not self._container.shares(folder) and self._running.get(record.pid) == record:
                self._changed.add(self._running.pop(record.pid).session)
        news = False
        for path, stat in list(paths.items())[:_MOST_RECORDS]:
            seen, before = self._records.get(path, (None, None))
            # A namespace's number is reused, so a record from before this run proves nothing.
            if stat == seen or stat.changed_ns < self._container.started_ns - self._fs.tick_ns:
                continue
            if record := processes.registration(self._fs.read(path, _LONGEST_RECORD) or b""):
                self._records[path] = (stat, record)
                if record != before:
                    news = True
                    self._register(record, self._container.shares(folder))
        return news or bool(gone)

    def _register(self, record: Registration, shared: bool) -> None:
        self._changed.add(record.session)
        self._registered.add(record.session)
        namespace = self._fs.pid_namespace()
        if not shared or (namespace and record.pid_namespace == namespace):
            if earlier := self._running.get(record.pid):
                self._changed.add(earlier.session)
            self._running[record.pid] = record
            self.cwds[record.session] = record.cwd
            self._ran.add(record.session)
            self.ceded.discard(record.session)
        elif namespace and record.session in self.cwds and record.session not in self.running:
            self.ceded.add(record.session)
