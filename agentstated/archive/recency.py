"""Newest means last spoken in. All times here are by the store's clock, and nothing here does I/O."""

import heapq
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from math import inf
from typing import NamedTuple

from agentstated.archive.hints import INTERVAL, Hint

# How far a sound time can lie past the store's: whole seconds, and what a host cannot know of its clock.
SLACK = 3.0
# Times are recorded to this precision.
STEP = 0.001


def believed(claimed: float, stored: float) -> float:
    """Nothing happened after the store took its record, whatever a host with a fast clock has written."""
    return claimed if claimed <= stored + SLACK else stored


class Ranked(NamedTuple):
    spoken: float
    hint: Hint


def writers_by_recency(
    hints: Iterable[Hint], read: Callable[[list[Hint]], Iterable[float]]
) -> Iterator[Ranked]:
    """Each writer of a workspace once, the last spoken in first. It takes no more hints than it needs.

    `hints` come in the order of their keys. A closing hint gives its writer's time. Any other gives it to
    within `INTERVAL`, and `read` is asked for the times of those writers that could come first.
    """
    # Heaps of the writers whose time is known, and of the hints that only bound theirs.
    exact: list[tuple[float, float, float, Hint]] = []
    bounded: list[tuple[float, Hint]] = []
    settled: set[str] = set()

    def settle(hint: Hint, spoken: float) -> None:
        settled.add(hint.writer)
        heapq.heappush(exact, (-spoken, -hint.time, -hint.modified, hint))

    for hint in chain(hints, [None]):
        # No writer that is still to be listed spoke later than this.
        horizon = hint.time + INTERVAL if hint else -inf
        while True:
            best = -exact[0][0] if exact else -inf
            if bounded and -bounded[0][0] > max(best, horizon):
                floor, rivals = max(best, -bounded[0][0] - INTERVAL, horizon), dict[str, Hint]()
                while bounded and -bounded[0][0] > floor:
                    if (rival := heapq.heappop(bounded)[1]).writer not in settled:
                        rivals.setdefault(rival.writer, rival)
                for rival, spoken in zip(rivals.values(), read(list(rivals.values())), strict=True):
                    settle(rival, spoken)
            elif best > horizon:
                yield Ranked(best, heapq.heappop(exact)[-1])
            else:
                break
        if hint and hint.writer not in settled:
            if hint.closed:
                settle(hint, believed(hint.time, hint.modified))
            else:
                heapq.heappush(bounded, (-believed(hint.time, hint.modified) - INTERVAL, hint))
