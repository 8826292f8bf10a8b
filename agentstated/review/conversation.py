"""A session's conversation as events, read in slices whatever its size."""

import re
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from itertools import islice, takewhile

from msgspec import Struct
from msgspec.structs import replace

from agentstated.agents.events import Charge, Event, Line, Tokens, Transcripts
from agentstated.agents.registry import agent_of, is_transcript
from agentstated.agents.timeline import Timeline
from agentstated.agents.timeline import lines as whole_lines
from agentstated.archive import names
from agentstated.archive.branches import Branch
from agentstated.archive.content import StoredFile
from agentstated.archive.names import Point
from agentstated.archive.parallel import ahead
from agentstated.archive.session import Session
from agentstated.archive.state import State
from agentstated.errors import ThinnedError, UsageError
from agentstated.review.conversation_lines import Copy, Position, Transcript, first_line
from agentstated.review.prompt_queue import PromptQueue

POLL_SECONDS = 1.0
# A slice also reads this far back, to know which entries and subagents came just before it.
_LOOK_BACK = 512 << 10
# Up to this size it reads all the way back, to find rewinds, and subagents that were cut off long before.
_READ_WHOLE = 8 << 20
# Numbering the calls means reading every transcript. Beyond this size, their ids must do.
_NUMBERED = 32 << 20
_REMEMBERED = 200_000
_OPEN_MESSAGES = 10_000
_MAX_NESTING = 16
_FAULTS = {
    "torn": "torn",
    "unknown": "of an unknown type",
    "oversized": "too long to show",
    "thinned": "thinned by prune",
}

_Found = Iterator[tuple[Position, Event]]


class ModelUse(Struct, frozen=True):
    model: str
    messages: int = 0
    tokens: Tokens = Tokens()


def parse_position(text: str) -> Position:
    if not re.fullmatch(r"[0-9]{1,18}(\.[0-9]{1,18}){0,99}", text):
        raise UsageError(f"{text[:40]!r} is not a position; give one that `agentstated log` printed")
    return tuple(map(int, text.split(".")))


class _Seen:
    """The entries met most recently, which keeps memory flat."""

    def __init__(self) -> None:
        self._new: set[int] = set()
        self._old: set[int] = set()

    def repeats(self, agent: str, line: Line) -> bool:
        key = hash((agent, line.uuid))
        if line.uuid and (key in self._new or key in self._old):
            return True
        if len(self._new) >= _REMEMBERED:
            self._new, self._old = set(), self._new
        self._new.add(key)
        return False


class Conversation:
    """The conversation as of `state`. One read at a time: `passed_over` counts the faults of the latest."""

    def __init__(self, session: Session, state: State) -> None:
        self.session, self.state = session, state
        self.passed_over: Counter[str] = Counter()
        # By container, why its end may be missing. `follow` keeps it up to date.
        self.gaps = state.header.summary.gaps if state.header else {}
        self.agent = agent_of(state)
        self._seen, self._queue = _Seen(), PromptQueue()
        # By the entry that each follows, the positions of the prompts. A second one there is a rewind.
        self._prompts: dict[str, str] = {}
        # The numbers of the calls, once `follow` has begun.
        self._later_numbers: dict[str, str] | None = None
        # The subagents whose links a read has met, and those of them that it stepped over.
        self._placed: set[str] = set()
        self._unread: list[str] = []

    def events(
        self,
        *,
        start: str | None = None,
        before: str | None = None,
        since: float | None = None,
        until: float | None = None,
        limit: int | None = None,
        tail: int | None = None,
    ) -> Iterator[Event]:
        """From the position `start` up to `before`, within two times; then only the last or first few."""
        first = parse_position(start) if start else (0,)
        end = parse_position(before) if before else None
        if min(limit or 0, tail or 0) < 0:
            raise UsageError("a number of events cannot be negative")

        def read(position: Position) -> Iterator[Event]:
            for _, event in takewhile(lambda found: end is None or found[0] < end, self._from(position)):
                if event.time is None:
                    if since is None and until is None:
                        yield event
                elif (since is None or since <= event.time) and (until is None or event.time <= until):
                    yield event

        if tail is None:
            return islice(read(first), limit)
        reach, last = _LOOK_BACK, min(end[0], self._main.size) if end else self._main.size
        while True:
            position = max(first, (last - reach,))
            found = deque(read(position), tail)
            if len(found) == tail or position == first:
                return islice(found, limit)
            reach *= 4

    def usage(self) -> list[ModelUse]:
        """Models and tokens, subagents included, counted once for each message. It reads everything."""
        totals: dict[str, ModelUse] = {}
        for charge, _ in self.charges():
            use = totals.get(charge.model, ModelUse(charge.model))
            totals[use.model] = ModelUse(use.model, use.messages + 1, use.tokens + charge.tokens)
        return sorted(totals.values(), key=lambda use: (-use.messages, use.model))

    def charges(self) -> Iterator[tuple[Charge, float | None]]:
        """Each message's final count, and its time."""
        latest: dict[str, tuple[Charge, float | None]] = {}
        self.passed_over, seen = Counter(), _Seen()
        for transcript in (self._main, *self._subagents.values()):
            model = "unknown"
            for _, line in transcript.lines():
                model = line.model or model
                if line.fault:
                    self.passed_over[line.fault] += 1
                if line.charges and not seen.repeats("", line):
                    for charge in line.charges:
                        latest[charge.message] = replace(charge, model=charge.model or model), line.time
                    if len(latest) > 2 * _OPEN_MESSAGES:
                        yield from map(latest.pop, list(islice(latest, _OPEN_MESSAGES)))
        yield from latest.values()

    def position_of(self, stored: str, number: int) -> str | None:
        """Where the first event of a line lies, given the line's number in a stored transcript."""
        file = self._file(self.state, stored)
        found = next(islice(whole_lines(file.chunks()), max(number - 1, 0), None), None) if file else None
        if not found or not (line := self.agent.read_line(found[1])).events:
            return None
        first = line.events[0]
        same = (e for e in self.events() if (e.uuid == line.uuid if line.uuid else e.text == first.text))
        return next((event.position for event in same), None)

    @cached_property
    def timeline(self) -> Timeline:
        """It reads everything."""
        return Timeline(self.session, self.state)

    def follow(self, wait: Callable[[float], object] = time.sleep) -> Iterator[Event]:
        """The events that come after this state, as they are stored, until its branch closes."""
        view = self
        # Reading all the transcripts again at each poll would cost too much, so it counts on from here.
        calls = self.timeline.calls if self._numbered and self.state.point else {}
        numbers = {key: call.number for key, call in calls.items() if call.number.isdigit()}
        while (point := view.state.point) is not None:
            session = view.session.fresh()
            branch = session.branch(point.writer)
            if _heads(session) != _heads(view.session) or branch.head.id != point.id:
                earlier, view = view, Conversation(session, session.state(branch.head))
                view._seen, view.passed_over = earlier._seen, earlier.passed_over
                view._queue, view._prompts = earlier._queue, earlier._prompts
                view._later_numbers = numbers if self._numbered else None
                self.gaps = view.gaps
                yield from (event for _, event in view._added_since(earlier))
            if not any(live.live(time.time()) for live in (branch, *view._companions)):
                yield from (event for _, event in view._unsent(()))
                return
            wait(POLL_SECONDS)

    @property
    def faults(self) -> str:
        """What the latest read passed over, in words; empty if nothing."""
        counts = sorted(self.passed_over.items())
        return ", ".join(f"{n} {'line' if n == 1 else 'lines'} {_FAULTS[fault]}" for fault, n in counts)

    def _from(self, start: Position) -> _Found:
        self.passed_over, self._seen, self._placed, self._unread = Counter(), _Seen(), set(), []
        self._queue, self._prompts = PromptQueue(), {}
        offset = max(min(start[0], self._main.size) - _LOOK_BACK, 0)
        if self._main.size <= _READ_WHOLE:
            offset = 0
        began: list[float] = []

        def lines() -> Iterator[tuple[Position, Line]]:
            for position, line in self._main.lines(offset):
                if line.time and not began:
                    began.append(line.time)
                yield position, line

        yield from self._walk(lines(), "", (), start)
        # A subagent that is still running, or was cut off, has no link yet.
        for number, (agent, transcript) in enumerate(self._subagents.items()):
            if agent in self._placed or (offset and not (began and _began_after(transcript, began[0]))):
                continue
            if self._unlinked(agent):
                link = Event("subagent", "no result recorded", subagent=agent)
                yield from self._emit(link, "", (self._main.size + 1, number), start)
        yield from self._unsent(start)

    def _unsent(self, start: Position) -> _Found:
        for number, event in enumerate(self._queue.rest(), len(self._subagents)):
            yield from self._emit(event, "", (self._main.size + 1, number), start)

    def _walk(
        self, lines: Iterable[tuple[Position, Line]], agent: str, prefix: Position, start: Position
    ) -> _Found:
        for (*outer, first), line in lines:
            if self._seen.repeats(agent, line):
                continue
            if line.fault and (*prefix, *outer, first) >= start:
                self.passed_over[line.fault] += 1
            # A line has more bytes than events, so each event can take the position of one.
            for number, event in enumerate(line.events if agent else self._queue.events(line), first):
                position = (*prefix, *outer, number)
                if event.kind == "prompt" and line.parent and not (agent or event.agent) and line.uuid:
                    event = self._with_rewind(event, line, position)
                yield from self._emit(event, agent, position, start)

    def _with_rewind(self, prompt: Event, line: Line, position: Position) -> Event:
        if any(event.kind == "tool_result" for event in line.events):
            return prompt
        earlier = self._prompts.get(line.parent, "")
        self._prompts[line.parent] = _spelt(position)
        return replace(prompt, replaces=earlier)

    @property
    def _numbered(self) -> bool:
        return self._main.size <= _NUMBERED

    def _number(self, call: Event, agent: str) -> str:
        if (later := self._later_numbers) is not None:
            return "" if agent else later.setdefault(call.call, str(len(later) + 1))
        found = self.timeline.calls.get(call.call) if self._numbered else None
        return found.number if found else ""

    def _emit(self, event: Event, agent: str, position: Position, start: Position) -> _Found:
        if position >= start:
            number = self._number(event, agent) if event.kind == "tool_call" else ""
            yield (
                position,
                replace(event, position=_spelt(position), agent=agent or event.agent, number=number),
            )
        child = event.subagent
        if child in self._subagents and child not in self._placed and len(position) < _MAX_NESTING:
            self._placed.add(child)
            inside = start[: len(position)] == position and len(start) > len(position)
            if inside or position >= start:
                offset = max(start[len(position)] - _LOOK_BACK, 0) if inside else 0
                yield from self._walk(self._subagents[child].lines(offset), child, position, start)
            else:
                self._unread.append(child)

    def _unlinked(self, agent: str) -> bool:
        """A subagent that lies before the slice may have started this one."""
        while self._unread and agent not in self._placed:
            for _, line in self._subagents[self._unread.pop()].lines():
                for event in line.events:
                    if event.subagent in self._subagents and event.subagent not in self._placed:
                        self._placed.add(event.subagent)
                        self._unread.append(event.subagent)
        return agent not in self._placed

    def _added_since(self, earlier: "Conversation") -> _Found:
        self._placed = set(earlier._subagents)
        # Known subagents go first, since the result of one follows its work. New ones follow their call.
        for number, (agent, transcript) in enumerate(self._subagents.items()):
            before = earlier._subagents.get(agent)
            if before is not None and transcript.extent != before.extent:
                prefix = (earlier._main.size + 1, number)
                yield from self._walk(transcript.added_since(before), agent, prefix, ())
        yield from self._walk(self._main.added_since(earlier._main), "", (), ())
        for number, (agent, transcript) in enumerate(self._subagents.items()):
            if agent not in self._placed:
                self._placed.add(agent)
                yield from self._walk(transcript.lines(), agent, (self._main.size + 1, number), ())

    @cached_property
    def _main(self) -> Transcript:
        path = self.state.main
        versions, oldest = [self._file(self.state, path)], self.state
        # A summary names only the latest replacements. The oldest of those names the ones before.
        while points := self._before_replacements(oldest):
            for oldest in ahead(self.session.state, reversed(points), 4):
                versions.append(self._file(oldest, path))
        for stored, size in reversed(self._others.inherited):
            if entry := self.state.files.get(stored):
                versions.append(self.session.file(self.state, replace(entry, size=min(size, entry.size))))
        return self._transcript(path, versions[::-1])

    @cached_property
    def _others(self) -> Transcripts:
        states = (*(state for state, _ in self._copies), self.state)
        holders = {path: state for state in states for path in state.files if is_transcript(state, path)}

        def head(path: str) -> bytes:
            with suppress(ThinnedError):
                if path in holders and (file := self._file(holders[path], path)):
                    return first_line(file)
            return b""

        return self.agent.transcripts(self.state.main, holders, head)

    def _before_replacements(self, state: State) -> list[Point]:
        if not (state.point and state.header and (replaced := set(state.header.summary.replaced))):
            return []
        return [point for point in self.session.history(state.point)[:-1] if point.sequence + 1 in replaced]

    @cached_property
    def _subagents(self) -> dict[str, Transcript]:
        return {
            agent: self._transcript(path, [self._file(self.state, path)])
            for agent, path in sorted(self._others.subagents.items())
        }

    def _transcript(self, path: str, versions: list[StoredFile | None]) -> Transcript:
        copies = [Copy(file, trusted) for state, trusted in self._copies if (file := self._file(state, path))]
        return Transcript(self.agent.read_line, [file for file in versions if file], copies)

    def _file(self, state: State, path: str) -> StoredFile | None:
        return self.session.file(state, state.files[path]) if path in state.files else None

    @cached_property
    def _branch(self) -> Branch | None:
        """The branch whose head this state is. An earlier moment is shown as it was, with nothing merged."""
        point = self.state.point
        return next((b for b in self.session.branches if point and b.head.id == point.id), None)

    @cached_property
    def _companions(self) -> list[Branch]:
        """Beside a container's branch, the SDK's newest in each lane; beside the SDK's, a container's."""
        if (ours := self._branch) is None or ours.lane == names.REPLACED:
            return []
        lanes: dict[str, Branch] = {}
        for branch in sorted(self.session.branches, key=lambda branch: branch.foreign):
            if branch.lane != names.REPLACED and _by_sdk(branch) != _by_sdk(ours):
                lanes.setdefault(branch.lane, branch)
        return list(lanes.values())

    @cached_property
    def _copies(self) -> list[tuple[State, bool]]:
        """Each companion's state, and whether to trust it. Whoever runs the SDK has the store's keys."""
        native = self._branch is not None and not self._branch.foreign
        return [
            (self.session.state(branch.head), native and (_by_sdk(branch) or not branch.foreign))
            for branch in self._companions
        ]


def _spelt(position: Position) -> str:
    return ".".join(map(str, position))


def _by_sdk(branch: Branch) -> bool:
    return branch.lane.startswith("sdk")


def _heads(session: Session) -> set[str]:
    return {branch.head.id for branch in session.branches}


def _began_after(transcript: Transcript, moment: float) -> bool:
    if transcript.modified < moment:
        return False
    return next((line.time for _, line in transcript.lines() if line.time), 0) >= moment
