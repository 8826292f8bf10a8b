"""Over random file and git operations, each turn begins exactly as the last one ended.

The soak plays SOAK_TURNS turns (2,000 by default), from the seed SOAK_SEED. With SEED, one scenario
is played, and if it fails it is cut down to what the failure needs.
"""

import os
import time
from dataclasses import replace

import pytest

from tests.differential.player import Player
from tests.differential.scenario import COVERING_SEEDS, PLACES, TURNS, WAYS, Scenario, Turn, generate
from tests.rig.scene import soak_size
from tests.rig.tools import require_root

CHOSEN = os.environ.get("SEED")
FIRST_IN_SOAK = soak_size("SEED", COVERING_SEEDS)
SOAK_SEEDS = range(FIRST_IN_SOAK, FIRST_IN_SOAK + soak_size("TURNS", 2000) // TURNS)
REDUCING_SECONDS = 120


def failure_of(scenario):
    """None, or the scenario up to the turn that failed, and what went wrong there."""
    with Player(scenario) as player:
        if problem := player.play():
            return replace(scenario, turns=scenario.turns[: player.number]), problem, player.logs()
    return None


def reduced(failure):
    deadline, tried = time.monotonic() + REDUCING_SECONDS, 0
    while time.monotonic() < deadline and (rest := list(failure[0].smaller())[tried:]):
        if smaller := failure_of(rest[0]):
            failure = smaller
        else:
            tried += 1
    return failure


def check(seed):
    require_root()
    if failure := failure_of(generate(seed)):
        scenario, problem, logs = reduced(failure) if CHOSEN else failure
        print(logs)
        again = f"SEED={seed} scripts/test tests/differential -k seed"
        pytest.fail(f"{scenario}\n\nIn turn {len(scenario.turns)}:\n{problem}\n\n{again}", pytrace=False)


@pytest.mark.timeout(600)
@pytest.mark.parametrize("seed", [int(CHOSEN)] if CHOSEN else range(COVERING_SEEDS))
def test_seed(busybox, seed):
    check(seed)


@pytest.mark.soak
@pytest.mark.parametrize("seed", SOAK_SEEDS)
def test_soak(busybox, seed):
    check(seed)


def test_the_ordinary_run_has_every_place_with_every_way_and_timing():
    scenarios = map(generate, range(COVERING_SEEDS))
    played = {(s.place, turn.way, turn.timing) for s in scenarios for turn in s.turns[:TURNS]}
    every = {(place, way, timing) for place in PLACES for way in WAYS for timing in WAYS[way]}
    assert every - played == {
        ("tmpfs", "direct", "absent"),
        ("tmpfs", "exec", "absent"),
        ("tmpfs", "sync stopped", "watched"),
        ("tmpfs", "sync stopped", "immediate"),
    }


@pytest.mark.parametrize(
    ("place", "work"),
    [
        pytest.param("volume", "ln -s ../outside up", id="a symlink that leads out of a mount"),
        pytest.param("image", "git checkout -q HEAD~", id="a commit without the image's node_modules"),
        pytest.param("bind", "git checkout -q HEAD~", id="a commit without the clone's node_modules"),
        pytest.param("image", "ln two.py node_modules/y", id="a hard link into a dependency folder"),
    ],
)
def test_what_a_soak_found(busybox, place, work):
    require_root()
    turns = [
        Turn("sync stopped", "immediate", "exec", False, False, (step, (), ())) for step in ((work,), ())
    ]
    assert failure_of(Scenario(place, "clone", tuple(turns))) is None
