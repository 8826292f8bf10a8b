"""A session's tool calls, and the checkpoint and the place in a transcript that lie just before each."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from math import inf

from msgspec.structs import replace

from agentstated.agents.base import Agent
from agentstated.agents.events import Transcripts
from agentstated.agents.registry import agent_named, agent_of, is_transcript
from agentstated.archive.names import Point
from agentstated.archive.parallel import ahead
from agentstated.archive.records import Entry, Header, Place, digest
from agentstated.archive.session import Session
from agentstated.archive.state import State
from agentstated.errors import NotFoundError, UsageError

# A longer line is passed over, and not held in memory.
_LONGEST_LINE = 64 << 20
_DEEPEST_SUBAGENT = 16
# How many headers one round of a search fetches at once.
_PROBES = 14
# A checkpoint that seems to be this many seconds later than a call is taken to have another clock.
_CLOCK_TRUSTED = 60.0
# A hook may write this long after the line that ends a turn.
_TURN_TAIL = 0.05
# A call that never got a result is taken to be over after this many seconds: the longest shell timeout.
_LONGEST_CALL = 600.0

# A time, and a count that orders the steps with one time.
_Tick = tuple[float, int]
_NEVER: _Tick = (inf, 0)


@dataclass(eq=False)
class Call:
    id: str
    tool: str
    # The stored path of the transcript that holds it, a state with that version, and its line's offset.
    transcript: str
    state: State = field(repr=False)
    offset: int
    began: _Tick
    ended: _Tick = _NEVER
    # It has no result, and a later prompt shows that it will get none.
    abandoned: bool = False
    # "7" is the main conversation's seventh call, and "7.2" the second of the subagent which that started.
    # It is empty while no result says which call started the subagent.
    number: str = ""

    @property
    def label(self) -> str:
        return f"call {self.number or self.id}"


@dataclass(frozen=True)
class Moment:
    """A checkpoint, perhaps with its conversation ending just before a call."""

    point: Point
    call: Call | None = None
    # Why the files may not be exactly those of that instant.
    doubts: tuple[str, ...] = ()
    # The one that found the call, so that nobody need read the transcripts again.
    timeline: "Timeline | None" = None

    def checkpoint(self, session: Session) -> State:
        return self.timeline.state_at(self.point) if self.timeline else session.state(self.point)

    def cut(self, session: Session, state: State) -> State:
        """The checkpoint's `state`, with the call's transcript ending where the call would begin."""
        if not (call := self.call):
            return state
        state = state.copy()
        entry, places = _truncated(session, call.state, call.state.files[call.transcript], call.offset)
        state.files[call.transcript] = entry
        state.places.update(places)
        return state


def find_moment(
    session: Session, at: str | None, before: str | None, branch: str | None, workspace: str | None
) -> Moment:
    """The moment that `--at`, `--before` and `--branch` name."""
    if before is None:
        return Moment(session.at(at, branch, workspace))
    if at is not None:
        raise UsageError("give either --at or --before")
    return _before_call(session, before, branch, workspace)


def _before_call(session: Session, reference: str, branch: str | None, workspace: str | None) -> Moment:
    """The moment before a call, by its id or number. Unless a branch is named, an id is sought on each."""
    first = session.branch(branch, workspace)
    heads = [first.head]
    if branch is None and not reference.replace(".", "").isdigit():
        others = (b for b in session.branches if b != first and not (b.foreign or b.lane))
        heads += [b.head for b in others if workspace is None or b.workspaces[0] in first.workspaces]
    for head in heads:
        timeline = Timeline(session, session.state(head))
        if call := timeline.find(reference):
            return timeline.before(call)
    raise NotFoundError(
        f"session {session.id} has no tool call {reference[:100]}: `agentstated log` shows them"
    )


class Timeline:
    """The calls up to a state. It reads every transcript once."""

    def __init__(self, session: Session, state: State) -> None:
        assert state.header and state.point
        self.session, self.state, self._head = session, state, state.point
        self._agent: Agent = agent_named(state.header.provenance.agent)
        self._last_asked = state
        # By id.
        self.calls: dict[str, Call] = {}
        # By the stored path of a subagent's transcript, the call that started it.
        self._starters: dict[str, Call] = {}
        # The time of every step, and whether it is a prompt in the main conversation.
        self._steps: list[tuple[float, bool]] = []
        # The times of those prompts that found a call without its result, as after the agent was killed.
        self._resumed: set[float] = set()
        sources = [*((earlier, state.main) for earlier in self._replaced()), (state, state.main)]
        self._subagents, inherited = transcripts_of(session, state)
        # The calls of another session are no moments of this one.
        apart = {state.main, *(path for path, _ in inherited)}
        sources += [(state, path) for path in sorted(state.files) if path not in apart]
        sources = [source for source in sources if self._is_transcript(*source)]
        for (holder, path), first, rest in ahead(self._open, sources, 8):
            self._read(holder, path, lines(chain([first], rest)))
        self._steps.sort()
        for call in self.calls.values():
            if call.ended == _NEVER and (later := [time for time in self._resumed if time > call.began[0]]):
                call.ended, call.abandoned = (min(later), 0), True
        self._number()
        self._idle = list(self._idle_periods())

    def state_at(self, point: Point) -> State:
        """The last one asked for is kept, so it must not be changed."""
        if point != self._last_asked.point:
            self._last_asked = self.session.state(point)
        return self._last_asked

    def find(self, reference: str) -> Call | None:
        number = reference.removeprefix("#")
        numbered = (call for call in self.calls.values() if number and call.number == number)
        return self.calls.get(reference) or next(numbered, None)

    def overlapping(self, call: Call) -> list[Call]:
        """The calls that were under way when this one began, other than those that it is a part of."""
        outer = set(self._ancestors(call))
        return [c for c in self.calls.values() if c.began < call.began < c.ended and c not in outer]

    def was_idle(self, time: float) -> bool:
        """Whether a turn had ended by then, and the next had yet to begin."""
        index = bisect_right(self._idle, (time, inf)) - 1
        return index >= 0 and time < self._idle[index][1]

    @property
    def began(self) -> float:
        """The time of the first step."""
        return self._steps[0][0] if self._steps else 0.0

    @property
    def ended(self) -> float:
        """The time of the last step."""
        return self._steps[-1][0] if self._steps else 0.0

    def before(self, call: Call) -> Moment:
        """The last checkpoint with the work of every earlier call, and none of this one's."""
        history = self.session.history(call.state.point or self._head)
        previous = self.last_ended(call.began)
        doubts = [f"{call.label} overlaps {other.label}" for other in self.overlapping(call)[:1]]

        reached = self._reached

        def is_early(header: Header) -> bool:
            return header.time <= call.began[0] and not reached(header, call)

        headers = _Headers(self.session, history)
        index = headers.count(is_early) - 1
        if index >= 0 and (not previous or reached(headers[index], previous)):
            # A container's clock may be ahead of the host's, which the transcript shows.
            if not self._holds(history[index], call):
                return Moment(history[index], call, tuple(doubts), self)
        elif previous and not headers[len(history) - 1].summary.call:
            doubts.append("the session does not record which calls its checkpoints hold")
            return Moment(history[max(index, 0)], call, tuple(doubts), self)
        index = min(headers.count(lambda h: bool(previous and not reached(h, previous))), len(history) - 1)
        if index == 0 and self._holds(history[0], call):
            doubts.append(
                f"{call.label} is older than the first checkpoint, so the files hold its work and what"
                " followed: for a fork, go back in the session that it was made from"
            )
        elif self._holds(history[index], call) or 0 < headers[index].time - call.began[0] < _CLOCK_TRUSTED:
            doubts.append(
                f"{call.label} began before the files were stored, so they may hold some of its work"
            )
        elif previous and not reached(headers[index], previous):
            doubts.append(f"no checkpoint holds all the work of {previous.label}")
        return Moment(history[index], call, tuple(doubts), self)

    def last_ended(self, by: _Tick) -> Call | None:
        earlier = (call for call in self.calls.values() if call.ended < by and not call.abandoned)
        return max(earlier, key=lambda call: call.ended, default=None)

    def after(self, call: Call) -> Point:
        """The first checkpoint with all of a call's work, or else the last."""
        history = self.session.history(self._head)
        index = _Headers(self.session, history).count(lambda header: not self._reached(header, call))
        return history[min(index, len(history) - 1)]

    def _reached(self, header: Header, call: Call) -> bool:
        held = self.calls.get(header.summary.call)
        return bool(held and held.ended >= call.ended)

    def _holds(self, point: Point, call: Call) -> bool:
        """Whether a checkpoint's transcript has the call's line."""
        entry = self.state_at(point).files.get(call.transcript)
        return bool(entry and entry.size > call.offset)

    def _replaced(self) -> list[State]:
        """The states just before the main transcript was replaced rather than extended, oldest first."""
        assert self.state.header
        sequences = set(self.state.header.summary.replaced)
        history = self.session.history(self._head) if sequences else []
        return list(ahead(self.session.state, [p for p in history[:-1] if p.sequence + 1 in sequences], 4))

    def _is_transcript(self, state: State, stored: str) -> bool:
        entry = state.files.get(stored)
        if not entry or entry.kind != "transcript" or entry.type != "file" or state.thinned(entry):
            return False
        return self._agent.style(stored, entry.kind) == "transcript"

    def _open(self, source: tuple[State, str]) -> tuple[tuple[State, str], bytes, Iterator[bytes]]:
        """With its first chunk fetched, so that many small transcripts are fetched side by side."""
        state, stored = source
        chunks = self.session.file(state, state.files[stored]).chunks()
        return source, next(chunks, b""), chunks

    def _read(self, state: State, stored: str, lines: Iterator[tuple[int, bytes]]) -> None:
        time, running = 0.0, dict[str, Call]()
        for offset, line in lines:
            for step in self._agent.steps(line):
                # The lines of one transcript are in order, whatever their times say.
                time = max(time, step.time or 0)
                tick = (time, len(self._steps))
                self._steps.append((time, is_prompt := step.kind == "prompt" and stored == state.main))
                if is_prompt and running:
                    self._resumed.add(time)
                if step.kind == "call" and step.call not in self.calls:
                    call = Call(step.call, step.tool, stored, state, offset, tick)
                    self.calls[step.call] = running[step.call] = call
                elif step.kind == "result" and step.call in self.calls:
                    running.pop(step.call, None)
                    ended = self.calls[step.call]
                    if ended.ended == _NEVER or ended.abandoned:
                        ended.ended, ended.abandoned = tick, False
                    if step.subagent in self._subagents:
                        self._starters.setdefault(self._subagents[step.subagent], ended)
                elif step.kind == "prompt":
                    for call in running.values():
                        call.ended, call.abandoned = tick, True
                    running.clear()
        if stored != state.main and (starter := self._starters.get(stored)):
            for call in running.values():
                call.ended, call.abandoned = max(starter.ended, call.began), True

    def _ancestors(self, call: Call) -> Iterator[Call]:
        for _ in range(_DEEPEST_SUBAGENT):
            if call.transcript == call.state.main or not (starter := self._starters.get(call.transcript)):
                return
            yield (call := starter)

    def _number(self) -> None:
        counts: dict[str, int] = {}
        places: dict[Call, int] = {}
        for call in self.calls.values():
            key = "" if call.transcript == call.state.main else call.transcript
            counts[key] = places[call] = counts.get(key, 0) + 1
        for call in self.calls.values():
            line = [call, *self._ancestors(call)]
            if line[-1].transcript == line[-1].state.main:
                call.number = ".".join(str(places[each]) for each in reversed(line))

    def _idle_periods(self) -> Iterator[tuple[float, float]]:
        for (time, _), (later, is_prompt) in zip(self._steps, self._steps[1:], strict=False):
            if is_prompt and (start := self._quiet_from(time, cut_off=later in self._resumed)) < later:
                yield start, later
        if self._steps:
            cut_off = any(call.ended == _NEVER for call in self.calls.values())
            yield self._quiet_from(self.ended, cut_off=cut_off), inf

    def _quiet_from(self, last_step: float, *, cut_off: bool) -> float:
        """When a turn was surely over. A call with no result ended with its container, at the latest."""
        if not cut_off:
            return last_step + _TURN_TAIL
        closes = [point for point in self.session.history(self._head) if point.closed]
        headers = _Headers(self.session, closes)
        index = headers.count(lambda header: header.time <= last_step)
        return min(headers[index].time if index < len(closes) else inf, last_step + _LONGEST_CALL)


def transcripts_of(session: Session, state: State) -> Transcripts:
    def first_line(stored: str) -> bytes:
        entry = state.files.get(stored)
        chunks = session.file(state, entry).chunks() if entry and not state.thinned(entry) else ()
        return next((line for _, line in lines(chunks)), b"")

    stored = [path for path in state.files if is_transcript(state, path)]
    return agent_of(state).transcripts(state.main, stored, first_line)


class _Headers:
    """The headers of a run of checkpoints, fetched as a search needs them."""

    def __init__(self, session: Session, history: Sequence[Point]) -> None:
        self._session, self._history = session, history
        self._known: dict[int, Header] = {}

    def __getitem__(self, index: int) -> Header:
        if index not in self._known:
            self._known[index] = self._session.header(self._history[index])
        return self._known[index]

    def count(self, holds: Callable[[Header], bool]) -> int:
        """For how many a test holds, given that those come first. 2,000 take three round trips."""
        low, high = 0, len(self._history)
        while low < high:
            probes = range(low, high, -((low - high) // _PROBES))
            for index, header in zip(probes, list(ahead(self.__getitem__, probes, _PROBES)), strict=True):
                if not holds(header):
                    high = index
                    break
                low = index + 1
        return low


def lines(chunks: Iterable[bytes]) -> Iterator[tuple[int, bytes]]:
    """Each whole line, with its offset."""
    offset = size = 0
    parts: list[bytes] = []
    for chunk in chunks:
        *ends, start = chunk.split(b"\n")
        for end in ends:
            if size <= _LONGEST_LINE:
                yield offset, b"".join([*parts, end])
            offset, size, parts = offset + size + len(end) + 1, 0, []
        if (size := size + len(start)) <= _LONGEST_LINE:
            parts.append(start)


def _truncated(session: Session, state: State, entry: Entry, size: int) -> tuple[Entry, dict[str, Place]]:
    """An entry's first bytes, and their pieces' places. The start of a piece lies where the piece does."""
    pieces, places, offset = [], {}, 0
    for key, length in entry.pieces:
        if offset >= size:
            break
        place = state.places[key]
        if offset + length > size:
            length = size - offset
            key = digest(session.file(state, entry).read(offset, length))
        pieces.append((key, length))
        places[key] = place
        offset += length
    seals = (s if s.name else replace(s, masks=tuple(m for m in s.masks if m[0] < size)) for s in entry.seals)
    kept = tuple(seal for seal in seals if seal.masks)
    dropped = {m[3] for s in entry.seals for m in s.masks} - {m[3] for s in kept for m in s.masks}
    masked = tuple(name for name in entry.masked if name not in dropped)
    return replace(entry, size=size, pieces=tuple(pieces), seals=kept, masked=masked), places
