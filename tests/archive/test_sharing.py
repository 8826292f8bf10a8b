"""Sessions of one workspace share the packs that they have in common, and nothing else."""

import random
import shutil

import pytest

from tests.rig.agents import Agent

FILES, SIZE = 200, 128 << 10


@pytest.fixture
def first(cli, tmp_path):
    agent = Agent(tmp_path / "root").say()
    for number in range(FILES):
        agent.write(f"data/{number}", random.Random(number).randbytes(SIZE))
    cli.ok("sync", "--root", agent.root, "--workspace", "w")
    return agent


def unshared(cli, session):
    """The share of the tree's size that only this session has on disk."""
    stats = [path.stat() for path in (cli.store / "sessions" / session).rglob("*") if path.is_file()]
    return sum(stat.st_size for stat in stats if stat.st_nlink == 1) / (FILES * SIZE)


def sync_another(cli, before, workspace):
    before.path(before.transcript).unlink()
    agent = Agent(before.root).say("again")
    cli.ok("sync", "--root", agent.root, "--workspace", workspace)
    return agent


def test_a_further_session_links_the_same_packs_and_outlives_the_first(cli, first, tmp_path):
    second = sync_another(cli, first, "w")
    assert unshared(cli, second.id) < 0.1
    second.write("data/100", b"shorter")
    third = sync_another(cli, second, "w")
    assert unshared(cli, third.id) < 0.4
    assert unshared(cli, sync_another(cli, third, "elsewhere").id) > 0.99
    for agent in (first, second):
        shutil.rmtree(cli.store / "sessions" / agent.id)
    cli.ok("verify", third.id)


def test_forks_link_their_sources_packs_only_within_its_workspace(cli, first):
    moved = cli.ok("fork", first.id, "--workspace", "trial").strip()
    assert unshared(cli, moved) > 0.99
    forks = cli.ok("fork", first.id, "--count", 2).split()
    assert all(unshared(cli, session) < 0.1 for session in (first.id, *forks))
    shutil.rmtree(cli.store / "sessions" / first.id)
    cli.ok("verify", forks[1])
