"""Prompts typed in mid-turn. A transcript may record one when it is queued, when it is delivered, or both."""

from collections import deque

from msgspec.structs import replace

from agentstated.agents.events import Event, Line

_LONGEST = 200


class PromptQueue:
    """Gives each prompt once, at the place where the agent was told of it."""

    def __init__(self) -> None:
        self._waiting: list[Event] = []
        # The texts given out ahead of a line that may repeat them.
        self._given: deque[str] = deque(maxlen=_LONGEST)
        self._turn_starts = False
        # How many left the queue on the word of their own line, ahead of the "deliver" that stands for them.
        self._early = 0

    def events(self, line: Line) -> tuple[Event, ...]:
        """What to show for the next line."""
        if line.queue is None:
            if not (self._waiting or self._given):
                return line.events
            return tuple(filter(None, map(self._unless_given, line.events)))
        if line.queue == "add":
            self._waiting += (event for event in line.events if event.kind == "prompt")
            return (self._waiting.pop(0),) if len(self._waiting) > _LONGEST else ()
        if line.queue == "start":
            self._turn_starts = True
            return ()
        texts = {event.text for event in line.events}
        chosen = [event for event in self._waiting if not texts or event.text in texts]
        if line.queue == "deliver":
            if self._early and not texts:
                self._early -= 1
                return ()
            chosen = chosen[:1]
            self._given.extend(event.text for event in chosen)
        for event in chosen:
            self._waiting.remove(event)
        return tuple(replace(event, unsent=line.queue == "withdraw") for event in chosen)

    def rest(self) -> list[Event]:
        """What still waits where the transcript ends."""
        waiting, self._waiting = self._waiting, []
        self._given.extend(event.text for event in waiting)
        return [replace(event, unsent=not self._turn_starts) for event in waiting]

    def _unless_given(self, event: Event) -> Event | None:
        if event.kind in ("reply", "tool_call"):
            self._given.clear()
            self._early, self._turn_starts = 0, False
        if event.kind != "prompt" or event.agent:
            return event
        if event.text in self._given:
            self._given.remove(event.text)
            return replace(event, text="") if event.images else None
        # Several may be joined into one prompt, and a pasted text is expanded.
        same = [queued for queued in self._waiting if queued.text == event.text][:1]
        if self._turn_starts:
            same = same or [queued for queued in self._waiting if queued.text in event.text]
            same = same or self._waiting[:1]
        else:
            self._early += len(same)
        for queued in same:
            self._waiting.remove(queued)
        self._turn_starts = self._turn_starts and bool(self._waiting)
        return event
