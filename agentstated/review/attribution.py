"""Which tool call made a version of a file, judged by the checkpoints around it and by its time."""

import posixpath
import re
from bisect import bisect_right
from collections.abc import Iterator
from math import inf
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from agentstated.agents.events import Event
from agentstated.agents.timeline import Call
from agentstated.archive.layout import unescape
from agentstated.archive.records import Entry, Header
from agentstated.review.conversation import Conversation
from agentstated.review.versions import Version

# File times come from a coarser clock than a transcript's.
_SLACK_SECONDS = 0.05
# That clock only ever lags, and a transcript's times are cut to this.
_TICK_SECONDS = 0.001
_NAMED = 5
# So much of a command is searched for a `&` that starts a process, outside quotes and here-documents.
_COMMAND_CHARACTERS = 20_000
_NOT_SYNTAX = re.compile(
    r"""<<-?\s?['"]?(\w+)(?:.*?\n\s?\1$|.*)|\\.|'[^']*'?|"(?:\\.|[^"\\])*"?""", re.DOTALL | re.MULTILINE
)
_DETACHES = re.compile(r"(?<![&|<>])&(?![&>])|\bsetsid\b")
_WAITS = re.compile(r"\bwait\b")


class Author(Struct, frozen=True, kw_only=True):
    """Who made one change."""

    session: str
    checkpoint: str = ""
    # The call's id, number, tool, gist and position. All are empty if no call made the change.
    call: str = ""
    number: str = ""
    tool: str = ""
    text: str = ""
    position: str = ""
    time: float | None = None
    # What the user had last typed.
    prompt: str = ""
    # The ids of the other calls that may have made it.
    others: tuple[str, ...] = ()
    # Why no call is named, or why the one named may be wrong.
    doubt: str = ""


class _Known(NamedTuple):
    call: Call
    event: Event
    prompt: str

    def spans(self, earliest: float, latest: float) -> bool:
        return (
            self.call.began[0] - _SLACK_SECONDS <= latest and earliest <= self.call.ended[0] + _TICK_SECONDS
        )


class Attribution:
    """It reads the whole conversation once."""

    def __init__(self, conversation: Conversation) -> None:
        self._session, self._layout = conversation.session.id, conversation.state.layout
        self._timeline = timeline = conversation.timeline
        found, starters, failed, prompt = [], set(), set(), ""
        # By the id of a call that left a process running, when that ended.
        self._outlived: dict[str, float] = {}
        self._containers: dict[Call, str] = {}
        for event in conversation.events():
            if event.kind == "prompt" and not (event.agent or event.unsent):
                prompt = event.text or prompt
            elif event.kind == "subagent":
                starters.add(event.call)
            elif event.kind == "tool_call" and not event.read_only and event.call in timeline.calls:
                found.append(_Known(timeline.calls[event.call], event, prompt))
                if _leaves_a_process(event):
                    self._outlived[event.call] = inf
            elif event.background:
                self._outlived[event.call] = inf
            elif event.kind == "system" and event.call in self._outlived:
                self._outlived[event.call] = event.time or inf
            elif event.kind == "tool_result" and event.error:
                failed.add(event.call)
        # A file tool that fails has written nothing.
        found = [known for known in found if not (known.event.writes and known.call.id in failed)]
        # A subagent's own calls do the work of the call that started it.
        self._calls = sorted((k for k in found if k.call.id not in starters), key=lambda k: k.call.ended)
        self._background = [known for known in self._calls if known.call.id in self._outlived]

    def author(self, stored: str, before: Entry | None, version: Version) -> Author | None:
        """`before` is the session's version before this one. None if the session found it as it is."""
        author = self._foreground(stored, before, version)
        if author is None:
            return None
        written = version.entry.mtime_ns / 1e9 if version.entry else version.header.time
        call = self._timeline.calls.get(author.call)
        if call and (call.abandoned or call.ended[0] == inf):
            if self._timeline.was_idle(written):
                return self._nobody(version)
            author = doubted(author, f"{call.label} has no result, so it may have been over by then")
        # A moved file keeps a time from before the call.
        return self._with_background(author, stored, max(written, call.began[0] if call else 0), version)

    def _with_background(self, author: Author, stored: str, written: float, version: Version) -> Author:
        """Nothing records which process wrote a file, so a command that names it is taken at its word."""
        name = re.compile(rf"(?<![\w.-]){re.escape(posixpath.basename(unescape(stored)))}(?![\w.-])")
        alive = [
            known
            for known in self._background
            if known.call.id not in (author.call, *author.others)
            and known.call.began[0] <= written <= self._outlived[known.call.id] + _SLACK_SECONDS
            and (name.search(known.event.text) or not name.search(author.text))
        ]
        container = version.header.provenance.container
        alive = [known for known in alive[-_NAMED:] if self._container_of(known.call) == container]
        naming = [known for known in alive if name.search(known.event.text)]
        if naming and not name.search(author.text):
            rivals = (author.call, *author.others, *(k.call.id for k in alive if k is not naming[-1]))
            guess = replace(self._among([], naming[-1], version), others=tuple(filter(None, rivals)))
            return doubted(guess, "it left a process running, and its command names the file")
        if not alive:
            return author
        author = replace(author, others=(*author.others, *(known.call.id for known in alive)))
        return doubted(author, f"it may have been a process left running by {_labels(alive)}")

    def _container_of(self, call: Call) -> str:
        if call not in self._containers:
            timeline = self._timeline
            self._containers[call] = timeline.session.header(timeline.after(call)).provenance.container
        return self._containers[call]

    def _nobody(self, version: Version) -> Author:
        return Author(session=self._session, checkpoint=version.point.id, doubt="no tool call was running")

    def _foreground(self, stored: str, before: Entry | None, version: Version) -> Author | None:
        since = self._reached(version.previous) or (before.mtime_ns / 1e9 if before else 0.0)
        reached = self._reached(version.header)
        first = bisect_right(self._calls, since, key=lambda known: known.call.ended[0])
        possible = [
            known
            for known in self._calls[first:]
            if (known.call.began[0] <= version.header.time or known.call.ended[0] <= reached)
            and self._may_write(known.event, stored)
        ]
        nobody = self._nobody(version)
        if (entry := version.entry) is None:
            return self._among(possible, possible[-1], version) if possible else nobody
        earliest = entry.mtime_ns / 1e9
        # The archive calls of an engine give whole seconds.
        latest = earliest if entry.mtime_ns % 10**9 else earliest + 1
        if running := [known for known in possible if known.spans(earliest, latest)]:
            # The calls that ended before may have written too, in the same checkpoint.
            last = max(known.call.began for known in running)
            return self._among([k for k in possible if k.call.began <= last], running[-1], version)
        if before is None and (version.previous is None or not possible) and latest < self._timeline.began:
            return None
        # `mv`, `tar` and `cp -p` keep a time from before.
        if possible and (earliest < possible[0].call.began[0] or earliest > version.header.time):
            return self._among(possible, possible[-1], version)
        # The checkpoint came late, and did not say so.
        late = [
            k for k in self._calls[:first] if k.spans(earliest, latest) and self._may_write(k.event, stored)
        ]
        if late and not possible and (before is None or before.mtime_ns < entry.mtime_ns):
            return self._among(late, late[-1], version)
        if possible:
            others = tuple(known.call.id for known in possible)
            doubt = f"last written while no tool call was running, and perhaps by {_labels(possible)}"
            return Author(session=self._session, checkpoint=version.point.id, others=others, doubt=doubt)
        return nobody

    def _among(self, possible: list[_Known], best: _Known, version: Version) -> Author:
        others = [known for known in possible if known is not best]
        overlap = any(k.call.began < best.call.ended and best.call.began < k.call.ended for k in others)
        why = "they overlap" if overlap else "no checkpoint lies between them"
        return Author(
            session=self._session,
            checkpoint=version.point.id,
            call=best.call.id,
            number=best.call.number,
            tool=best.event.tool,
            text=best.event.text,
            position=best.event.position,
            time=best.event.time,
            prompt=best.prompt,
            others=tuple(known.call.id for known in others),
            doubt=f"it may have been {_labels(others)}: {why}" if others else "",
        )

    def _reached(self, header: Header | None) -> float:
        """When the last call that a checkpoint holds ended. Zero if it does not say."""
        call = self._timeline.calls.get(header.summary.call) if header else None
        return call.ended[0] if call and call.ended[0] < inf else 0.0

    def _may_write(self, call: Event, stored: str) -> bool:
        if not (call.writes and call.paths):
            return True
        return any(self._leads_to(path, stored) for path in call.paths)

    def _leads_to(self, path: str, stored: str) -> bool:
        if (spelt := self._layout.stored(path)).startswith("work/"):
            return spelt == stored
        # A restore may have moved the working directory since.
        return path.endswith("/" + unescape(stored.partition("/")[2]))


def doubted(author: Author, reason: str) -> Author:
    return replace(author, doubt="; ".join(filter(None, (author.doubt, reason))))


def _leaves_a_process(call: Event) -> bool:
    if call.paths or not call.input.keys() & {"command", "cmd"}:
        return False
    syntax = _NOT_SYNTAX.sub(" ", call.text[:_COMMAND_CHARACTERS])
    return bool(_DETACHES.search(_WAITS.split(syntax)[-1]))


def _labels(calls: list[_Known]) -> str:
    def parts() -> Iterator[str]:
        yield from (known.call.label for known in calls[-_NAMED:])
        if len(calls) > _NAMED:
            yield f"{len(calls) - _NAMED} more"

    return " or ".join(parts())
