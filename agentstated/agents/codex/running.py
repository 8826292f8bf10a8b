"""Which threads run in a container. In a shared config directory, only those are its own."""

from collections.abc import Collection, Mapping, Sequence

from agentstated.agents.codex import locations
from agentstated.fs.base import Process
from agentstated.runtimes.container import Container

_MOST_WORDS = 10_000


class RunningThreads:
    """Codex keeps no list of them, so they are told from its processes."""

    def __init__(self, container: Container, known: Collection[str]) -> None:
        self.ran = set(known)
        # The arguments that Codex has been given here. A thread that began with one as its prompt ran here.
        self.words: set[str] = set()
        # Those of its processes. None until there has been a list of processes.
        self.pids: frozenset[int] | None = None
        # By session, the processes of which one began its present turn.
        self._turns: dict[str, frozenset[int]] = {}
        self._learn(container.argv, container.env)

    @property
    def running(self) -> frozenset[str] | None:
        """The sessions that are in the middle of a turn. One whose process was killed is not."""
        pids = self.pids
        return None if pids is None else frozenset(s for s, began in self._turns.items() if began & pids)

    def refresh(self, processes: Sequence[Process]) -> None:
        for process in processes:
            self._learn(process.argv, process.env)
        if processes:
            self.pids = frozenset(process.pid for process in processes if locations.is_process(process.argv))

    def note_turn(self, session: str, *, under_way: bool) -> None:
        if under_way:
            self._turns[session] = self.pids or frozenset()
        else:
            self._turns.pop(session, None)

    def _learn(self, argv: Sequence[str], env: Mapping[str, str]) -> None:
        named = [env.get("CODEX_THREAD_ID", "")]
        if locations.is_process(argv):
            named += argv if "resume" in argv else ()
            if len(self.words) < _MOST_WORDS:
                self.words.update(word.strip() for word in argv[1:])
        self.ran.update(filter(locations.THREAD_ID.fullmatch, named))
