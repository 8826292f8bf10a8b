"""Follows masks that this container got as `*` through its edits, so that their seals are not lost.

This host cannot look into those seals. A mask that cannot be told from others is dropped, never guessed.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from agentstated.archive.records import Mask, Seal
from agentstated.saver.hidden import Secret, context, covering

# Markdown may put this many stars of its own on each side of a mask.
_EMPHASIS = 3


class Spot(NamedTuple):
    """Where a mask lies, or may lie."""

    offset: int
    length: int
    context: int


def spot_of(mask: Mask) -> Spot:
    return Spot(mask[0], mask[1], mask[4])


def spots_in(run: Secret) -> list[Spot]:
    """The masks that a run of stars could be: the whole of it, and then less any emphasis."""
    return [
        Spot(run.offset + left, len(run.value) - left - right, context(run.before + run.value[:left]))
        for left in range(_EMPHASIS + 1)
        for right in range(_EMPHASIS + 1)
        if left + right < len(run.value)
    ]


def by_context(spot: Spot) -> Hashable:
    return spot.length, spot.context


def by_line(spot: Spot) -> Hashable:
    return spot.length, spot.context & 0xFFFF


def in_place(seals: Sequence[Seal], stars: list[Secret]) -> list[list[Mask]]:
    """For each seal, its masks whose bytes are still stars."""
    return [[mask for mask in seal.masks if covering(stars, mask[0], mask[1])] for seal in seals]


def moved(seals: Sequence[Seal], stars: list[Secret]) -> list[list[Mask]]:
    """For each seal, its masks where they lie now among the runs of `stars`."""
    # Two hosts may each have sealed the same bytes.
    masks: dict[Spot, list[tuple[int, Mask]]] = defaultdict(list)
    for index, seal in enumerate(seals):
        for mask in seal.masks:
            masks[spot_of(mask)].append((index, mask))
    lengths = {spot.length + more for spot in masks for more in range(2 * _EMPHASIS + 1)}
    runs = [spots_in(run) for run in stars if len(run.value) in lengths]
    old, result = sorted(masks), [list[Mask]() for _ in seals]

    def value(spot: Spot) -> Hashable:
        return tuple((index, mask[2], mask[3]) for index, mask in masks[spot])

    keys: list[tuple[Callable[[Spot], Hashable], bool]] = [
        (lambda spot: spot, True),
        (by_context, True),
        (by_line, True),
        (lambda spot: spot.length, False),
    ]
    for key, emphasis in keys:
        before: dict[Hashable, list[Spot]] = defaultdict(list)
        now: dict[Hashable, list[tuple[int, Spot]]] = defaultdict(list)
        for spot in old:
            before[key(spot)].append(spot)
        for number, spots in enumerate(runs):
            if match := next((s for s in (spots if emphasis else spots[:1]) if key(s) in before), None):
                now[key(match)].append((number, match))
        used_runs, used_spots = set(), set()
        for shared, found in now.items():
            sources = before[shared]
            if len(sources) != len(found):
                # Lines were copied or deleted. With one value between them, it does not matter which.
                if not emphasis or len(set(map(value, sources))) > 1:
                    continue
                used_spots.update(sources)
                sources = [sources[0]] * len(found)
            for source, (number, spot) in zip(sources, found, strict=True):
                used_runs.add(number)
                used_spots.add(source)
                for index, mask in masks[source]:
                    result[index].append((spot.offset, spot.length, mask[2], mask[3], spot.context))
        old = [spot for spot in old if spot not in used_spots]
        runs = [spots for number, spots in enumerate(runs) if number not in used_runs]
    return [sorted(found) for found in result]
