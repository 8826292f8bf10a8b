"""What capture needs to know from a session's rollouts."""

from dataclasses import dataclass, field

from agentstated.agents.codex.records import CALLS, RESULTS, Record, record
from agentstated.agents.decoding import field_of, items_of
from agentstated.agents.sessions import MAX_CWDS, MAX_NAMED, TITLE_SOURCE, Conversation
from agentstated.paths import absolute


@dataclass
class Facts:
    """Accumulates over the rollouts, each in the order in which it was written."""

    first_prompt: str = ""
    # The directory of the main rollout's last turn.
    cwd: str = ""
    # As ordered sets: where it has run commands, and the folders that `--add-dir` gave it.
    folders: dict[str, None] = field(default_factory=dict)
    added: dict[str, None] = field(default_factory=dict)
    written: dict[str, None] = field(default_factory=dict)
    # The last tool call to end, and when it did.
    call: tuple[str, float] = ("", 0)
    # How many turns have begun, and whether the last has yet to end.
    turns: int = 0
    mid_turn: bool = False
    # Where the main rollout's last message ends, and its time.
    message: tuple[int, float] = (0, 0)

    @property
    def locations(self) -> tuple[object, ...]:
        """It differs once there are other paths. The collections only grow."""
        return self.cwd, len(self.folders), len(self.added), len(self.written)

    def conversation(self, name: str) -> Conversation:
        return Conversation(name or self.first_prompt, self.call[0], self.mid_turn, *self.message)

    def learn(self, lines: bytes, offset: int | None) -> None:
        """`offset` is where the lines start, if they are those of the main rollout."""
        view, end = memoryview(lines), -1
        while (start := lines.find(b"{", end + 1)) >= 0:
            if (end := lines.find(b"\n", start)) < 0:
                # It is read again once it is whole.
                return
            if found := record(view[start:end]):
                self._learn_paths(found)
                if offset is not None:
                    self._learn_turn(found, offset + end + 1)

    def _learn_turn(self, found: Record, end: int) -> None:
        kind = found.kind
        if kind == "task_started":
            self.turns, self.mid_turn = self.turns + 1, True
        elif kind in ("task_complete", "turn_aborted"):
            self.mid_turn = False
        elif kind == "turn_context" or (kind == "session_meta" and not self.cwd):
            self.cwd = absolute(found.payload.get("cwd")) or self.cwd
        elif found.type == "response_item":
            self.message = end, found.time or 0
        elif not self.first_prompt:
            self.first_prompt = (found.prompt or "").strip()[:TITLE_SOURCE]

    def _learn_paths(self, found: Record) -> None:
        kind, payload = found.kind, found.payload
        if kind in CALLS:
            folder = absolute(found.arguments.get("workdir"), self.cwd)
            _add(self.folders, folder, MAX_CWDS)
            for path in found.patched:
                _add(self.written, absolute(path, folder or self.cwd), MAX_NAMED)
        elif kind in RESULTS and (time := found.time or 0) >= self.call[1]:
            self.call = found.call, time
        elif kind == "FileChange" and isinstance(changes := field_of(payload, "item", "changes"), dict):
            for path in changes:
                _add(self.written, absolute(path), MAX_NAMED)
        elif kind in ("session_meta", "turn_context", "thread_settings_applied"):
            settings = payload.get("thread_settings") or payload
            cwd = absolute(field_of(settings, "cwd"))
            _add(self.folders, cwd, MAX_CWDS)
            for root in items_of(field_of(settings, "runtime_workspace_roots")):
                _add(self.added, absolute(root) if root != cwd else None, MAX_CWDS)


def _add(paths: dict[str, None], path: str | None, limit: int) -> None:
    if path and len(paths) < limit:
        paths[path] = None
