"""What a seed stands for: a place, and several turns, each with a way in, a timing and some operations."""

from dataclasses import dataclass, replace
from random import Random

from tests.differential.operations import BASE_FILES, Operations

TURNS = 8
PLACES = ("image", "volume", "bind", "tmpfs")
DAEMON_WAYS = ("direct", "exec")
# The methods of `Player` say what each of these is.
WAYS = {
    **dict.fromkeys(DAEMON_WAYS, ("watched", "immediate", "late", "restarted", "absent")),
    **dict.fromkeys(("sync running", "sync stopped", "run"), ("watched", "immediate")),
}
# This many seeds in a row, from 0, hold every place with every way and timing that it can have.
COVERING_SEEDS = 2 * len(PLACES)


@dataclass(frozen=True)
class Turn:
    way: str
    timing: str
    # Of the commands `restore`, `sync` and `run`.
    access: str
    # It starts with an empty state directory.
    forgets: bool
    # How a daemon that is restarted ends.
    killed: bool
    # The turn can pause between these.
    steps: tuple[tuple[str, ...], ...]

    def __str__(self):
        details = [self.way, self.timing, f"commands with access {self.access}"]
        details += ["a new state directory"] if self.forgets else []
        details += ["kill -9"] if self.killed and self.timing == "restarted" else []
        steps = ["".join(f"\n    {line}" for line in step) for step in self.steps]
        return ", ".join(details) + ("" if self.timing == "immediate" else "\n    # pause").join(steps)


@dataclass(frozen=True)
class Scenario:
    place: str
    # "clone", "init" (the first turn makes a repository) or "none".
    repository: str
    turns: tuple[Turn, ...]

    def __str__(self):
        turns = (f"turn {number}: {turn}" for number, turn in enumerate(self.turns, 1))
        return "\n".join([f"place: {self.place}; repository: {self.repository}", *turns])

    def smaller(self):
        """Scenarios with one turn, one step or one operation fewer, the largest cuts first."""
        for index in range(len(self.turns) - 1):
            yield replace(self, turns=_spliced(self.turns, index))
        for whole_steps in (True, False):
            for index, turn in enumerate(self.turns):
                for number, step in enumerate(turn.steps):
                    cuts = [_spliced(step, line) for line in range(len(step))]
                    for cut in [()] if whole_steps and len(step) > 1 else [] if whole_steps else cuts:
                        shorter = replace(turn, steps=_spliced(turn.steps, number, cut))
                        yield replace(self, turns=_spliced(self.turns, index, shorter))


def generate(seed):
    """TURNS turns of work, and one more that only looks."""
    random, place = Random(seed), PLACES[seed % len(PLACES)]
    repository = "clone" if place == "bind" else random.choice(["clone", "clone", "clone", "init", "none"])
    ways = [(way, timing) for way in WAYS for timing in WAYS[way] if _possible(place, way, timing)]
    if seed >= COVERING_SEEDS:
        # Direct access is the default, and its turns cost a third of those through the Docker API.
        ways += [pair for pair in ways if pair[0] == "direct"]
    Random(f"{place} {seed // COVERING_SEEDS}").shuffle(ways)
    start = seed % COVERING_SEEDS // len(PLACES) * TURNS
    ways = [*(ways * 2)[start : start + TURNS], random.choice(ways)]
    operations = Operations(
        random,
        files=BASE_FILES,
        git=repository != "none",
        remote=repository == "clone",
        # People work in a bind mount too, so by design its git-ignored files and its git settings stay.
        ignored=place != "bind",
        config=place != "bind",
    )

    def turn(way, timing, works):
        steps = [
            tuple(operations.next() for _ in range(random.randint(0, 4) if works else 0)) for _ in range(3)
        ]
        access = random.choice(["auto", "auto", "exec"])
        return Turn(way, timing, access, random.random() < 0.15, random.random() < 0.6, tuple(steps))

    return Scenario(place, repository, tuple(turn(*way, n < TURNS) for n, way in enumerate(ways)))


def _possible(place, way, timing):
    """Nothing can read a tmpfs once its container has stopped."""
    return place != "tmpfs" or (way != "sync stopped" and timing != "absent")


def _spliced(items, index, *new):
    return (*items[:index], *new, *items[index + 1 :])
