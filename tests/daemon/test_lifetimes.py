"""All that the daemon holds for a container is released once that has gone."""

import os
import re
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest

from agentstated.settings import MIB
from tests.rig.scene import Scene, soak_size, watches

AT_ONCE = 4
# Uploads and compression have pools of threads, and requests have pools of connections, that fill up.
POOLED_THREADS, POOLED_SOCKETS = 16 + 4, 32 + 32


@pytest.fixture
def scene(cli, daemon, containers, s3):
    return Scene(cli, daemon, containers, s3)


def live(scene, until, number):
    """One container from start to removal, which comes in turn by `--rm`, by `rm -f` and after a stop."""
    agent = scene.agent(*["--rm"] * (number % 3 == 0))
    agent.write("src/deep/a.bin", os.urandom(100_000))
    until(lambda: scene.local(f"ledgers/*/{agent.box.id}/*.ledger"), 60)
    agent.say("goodbye").write(f"{agent.scratchpad}/note.txt")
    box = agent.finish()
    if number % 3 != 1:
        box.kill()
    if number % 3 == 2:
        until(lambda: scene.local(f"ledgers/*/{box.id}/finished"), 60)
    if number % 3:
        box.remove()
    return agent


def held(scene):
    pid = scene.daemon.pid
    status = Path(f"/proc/{pid}/status").read_text()
    handles = [os.path.realpath(link) for link in Path(f"/proc/{pid}/fd").iterdir()]
    sockets = sum("socket:" in handle for handle in handles)
    return SimpleNamespace(
        threads=int(re.search(r"Threads:\s*(\d+)", status)[1]),
        rss=int(re.search(r"VmRSS:\s*(\d+)", status)[1]) << 10,
        sockets=sockets,
        handles=len(handles) - sockets,
        watches=watches(pid),
        # The records that `wait` reads outlast their containers, up to a limit of their own.
        files=len(
            {*scene.local("**/*")} - {*scene.local("endings/ended/*"), *scene.local("endings/names/*")}
        ),
    )


def batch(scene, until, count):
    """What the daemon holds after this many more lifetimes."""
    with ThreadPoolExecutor(AT_ONCE) as pool:
        agents = list(pool.map(lambda number: live(scene, until, number), range(count)))
    until(lambda: not scene.local("ledgers/*/*") and not scene.spooled(), 60, "an empty state directory")
    for agent in agents:
        assert scene.lacks(agent, closed=True) == []
    return held(scene)


def stays_flat(scene, until, first):
    def flat():
        now = held(scene)
        return (now.watches, now.files) == (0, first.files) and now.handles <= first.handles

    until(flat, what=f"no more than {first}")
    now = held(scene)
    assert now.threads <= first.threads + POOLED_THREADS
    assert now.sockets <= first.sockets + POOLED_SOCKETS


def test_a_container_that_has_gone_holds_nothing(scene, until):
    scene.start()
    first = batch(scene, until, 1)
    batch(scene, until, 3)
    stays_flat(scene, until, first)
    assert scene.status()["containers"] == []


@pytest.mark.soak
@pytest.mark.timeout(0)
def test_soak_container_lifetimes(scene, until):
    scene.start()
    each, began, tallies = soak_size("LIFETIMES", 1000) // 10, time.monotonic(), []
    for done in range(1, 11):
        tallies.append(now := batch(scene, until, each))
        print(f"\n{done * each} lifetimes, {time.monotonic() - began:.0f} s: {vars(now)}", end="")
    stays_flat(scene, until, tallies[0])
    assert tallies[-1].rss <= tallies[2].rss + 12 * MIB
