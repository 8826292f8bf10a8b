"""The daemon converges by itself after it, its engine, its events or its state directory have failed."""

import os
import random
import shutil
import signal
import subprocess
import sys
import threading
import time
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import pytest

from agentstated import config
from agentstated.capture.container import ContainerCapture
from agentstated.capture.options import CaptureOptions
from agentstated.runtimes.docker.runtime import DockerRuntime
from agentstated.settings import MIB
from agentstated.spool.destination import Destination
from tests.rig.scene import Boxed, Scene, soak_size, watches
from tests.rig.waiting import until


@pytest.fixture
def scene(cli, daemon, containers, s3, wire):
    return Scene(cli, daemon, containers, s3, wire)


def truncate(path):
    os.truncate(path, max(path.stat().st_size - 9, 0))


def garble(path):
    path.write_bytes(random.Random(0).randbytes(path.stat().st_size))


def make_unreadable(path):
    path.unlink()
    path.mkdir()


@contextmanager
def writing(agents, seed):
    stop, dice = threading.Event(), random.Random(seed)

    def work():
        while not stop.wait(0.02):
            agent, name = dice.choice(agents), f"d{dice.randrange(4)}/f{dice.randrange(8)}"
            agent.say(dice.randbytes(dice.randrange(200)).hex())
            if dice.random() < 0.2:
                agent.path(name).unlink(missing_ok=True)
            else:
                agent.write(name, dice.randbytes(2 * MIB if dice.random() < 0.02 else 500))

    thread = threading.Thread(target=work)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def await_writing(scene):
    """Returns within a few milliseconds of a new checkpoint, which may itself be in the spool for fewer."""

    def traces():
        with suppress(FileNotFoundError):
            ledgers = {(file, file.stat().st_mtime_ns) for file in scene.local("ledgers/*/*/*.ledger")}
            return ledgers | {file.name for file in scene.spooled()}
        return set()

    before, deadline = traces(), time.monotonic() + 60
    while traces() <= before:
        assert time.monotonic() < deadline
        time.sleep(0.001)


def kill_repeatedly(scene, wire, times, seed):
    """Half of the kills come at any moment, and half just as the spool is being written."""
    agents, dice = [scene.agent() for _ in range(2)], random.Random(seed)
    with writing(agents, seed):
        for _ in range(times):
            (wire.down if dice.random() < 0.1 else wire.up)()
            before = scene.local("spool/*/[!.]*")
            daemon = scene.start(wait=False)
            until(lambda before=before: set(scene.local("spool/*/[!.]*")).difference(before), 60)
            if dice.random() < 0.5:
                time.sleep(dice.uniform(0, 1))
            else:
                for _ in range(dice.randint(1, 3)):
                    await_writing(scene)
                time.sleep(dice.expovariate(200))
            assert daemon.kill() == -signal.SIGKILL
            assert "Traceback" not in daemon.log()
    wire.up()
    scene.start()
    for agent in agents:
        scene.converges(agent)
    assert scene.local("spool/*/*/*") == []
    return agents


def test_kills_at_random_points_leave_no_hole(scene, wire):
    kill_repeatedly(scene, wire, 3, seed=1)


@pytest.mark.soak
@pytest.mark.timeout(0)
def test_soak_kills_at_random_points(scene, wire):
    times, seed = soak_size("KILLS", 200), soak_size("SEED", 2)
    sessions = [scene.archive.session(agent.id) for agent in kill_repeatedly(scene, wire, times, seed)]
    writers, checkpoints = (
        sum(len(s.lineage.runs) for s in sessions),
        sum(s.at(None).sequence for s in sessions),
    )
    print(
        f"\nkills: {times}, seed: {seed}, writers: {writers}, checkpoints: {checkpoints}, holes: 0, forks: 0"
    )


def backlog(scene, wire, agents, depth=1):
    """Leaves each session with one checkpoint in the store, and more in the spool of a running daemon."""
    scene.start()
    for agent in agents:
        scene.converges(agent)
    wire.fail(400, times=None, method="PUT")
    for _ in range(depth):
        scene.spools(*agents, folder="log")


def test_a_ledger_that_is_behind_the_spool_makes_no_fork_while_the_store_cannot_be_read(scene, wire):
    torn, garbled = agents = [scene.agent(), scene.agent()]
    wire.fail(400, times=None, method="PUT")
    scene.start()
    until(lambda: len(scene.local("ledgers/*/*/*.ledger")) == 2 and scene.local("stores/*"))
    scene.spools(*agents, folder="log")
    scene.daemon.kill()
    truncate(*scene.local(f"ledgers/*/*/{torn.id}.ledger"))
    garble(*scene.local(f"ledgers/*/*/{garbled.id}.ledger"))
    wire.heal()
    wire.fail(400, times=None, method="GET")
    for agent in agents:
        agent.say()
    scene.start()
    until(lambda: not any(map(scene.lacks, agents)))
    wire.heal()
    for agent in agents:
        scene.converges(agent)


def test_damaged_spooled_objects_are_captured_again(scene, wire):
    damages = [truncate, garble, make_unreadable, Path.unlink]
    agents = [scene.agent() for _ in damages]
    backlog(scene, wire, agents, 3)
    scene.daemon.kill()
    for agent, damage in zip(agents, damages, strict=True):
        damage(scene.spooled(f"{agent.id}+log")[-2])
    wire.heal()
    scene.start()
    for agent in agents:
        scene.converges(agent)


def test_nothing_is_built_on_a_damaged_object_while_the_store_is_down(scene, wire):
    agent = scene.agent()
    backlog(scene, wire, [agent], depth=2)  # by the second, the ledger is sure to have the first
    scene.daemon.kill()
    garble(scene.spooled("+log")[0])
    wire.fail(400, times=None)
    scene.start()
    until(lambda: scene.spooled("+marks"))
    wire.heal()
    # Without the store, all that it could do was start from nothing.
    scene.converges(agent, branches=2)


@pytest.mark.parametrize("crash", [False, True])
def test_damage_after_a_containers_end_is_mended_or_else_recorded(scene, wire, crash):
    stopped, removed = agents = [scene.agent(), scene.agent("--rm")]
    backlog(scene, wire, agents)
    if crash:
        scene.daemon.kill()
    for agent in agents:
        agent.finish().kill()
    if not crash:
        until(lambda: len(scene.local("ledgers/*/*/finished")) == 2)
    for agent in agents:
        garble(scene.spooled(f"{agent.id}+log")[-1])
    wire.heal()
    if crash:
        scene.start()
    scene.converges(stopped, closed=True)
    until(lambda: scene.head(removed).point.closed)
    assert not scene.sound(removed).header.summary.complete


def test_a_state_directory_that_is_lost_under_the_daemon_or_between_two(scene, wire, cli):
    agent = scene.agent()
    agent.write("doomed.txt")
    backlog(scene, wire, [agent])
    cli.state_dir.rename(cli.folder / "lost")
    wire.heal()
    scene.converges(agent)

    scene.daemon.kill()
    shutil.rmtree(cli.state_dir)
    agent.say().path("doomed.txt").unlink()
    scene.start()
    scene.converges(agent)


def test_an_old_container_does_not_outdate_the_one_that_took_over_its_session(scene, cli):
    """With its ledger lost, the old one is read again."""
    old = scene.agent("--label", "agentstated.workspace=one")
    transcript = old.path(old.transcript).read_bytes()
    cli.ok("sync", old.finish().name)
    old.box.kill()
    new = Boxed(scene.containers.run("--label", "agentstated.workspace=one"), old.id)
    new.write(new.transcript, transcript)
    settings = config.load(env=cli.environment())
    with Destination(settings) as pipeline, closing(DockerRuntime(pipeline.host)) as engine:
        for _ in range(5):
            new.say()
            with engine.attach(engine.inspect(new.box.id)) as access:
                ContainerCapture(pipeline, access, CaptureOptions()).once()
        pipeline.uploader.flush()
    shutil.rmtree(cli.state_dir)
    scene.start()
    until(lambda: scene.local(f"ledgers/*/{old.box.id}/finished"))
    scene.converges(new)


def test_containers_that_ran_and_ended_while_no_daemon_did(scene, cli):
    stopped, removed, forgotten, succeeded = known = [scene.agent() for _ in range(4)]
    scene.start()
    for agent in known:
        scene.converges(agent)
    scene.daemon.kill()
    unseen, heir = scene.agent(), Boxed(scene.containers.run(), succeeded.id)
    heir.write(heir.transcript, succeeded.path(succeeded.transcript).read_bytes())
    cli.ok("sync", heir.say().box.name, env={"AGENTSTATED_STATE_DIR": cli.folder / "another-host"})
    for agent in (*known, unseen):
        agent.say("unheard").write("late.txt")
        box = agent.finish()
        box.kill() if agent in (stopped, unseen) else box.remove()
    for file in scene.local(f"ledgers/*/{forgotten.box.id}/*"):
        garble(file)
    scene.start()
    for agent in (stopped, unseen):
        scene.converges(agent, closed=True)
    for agent in (removed, forgotten):
        until(lambda agent=agent: scene.head(agent).point.closed)
        assert "removed before its end" in str(scene.sound(agent).header.summary.gaps)
    until(lambda: not scene.local(f"ledgers/*/{succeeded.box.id}"))
    scene.converges(heir)


@pytest.mark.parametrize("live_restore", [False, True])
def test_an_engine_restart_and_the_events_missed_in_it(scene, private_engine, live_restore):
    engine = private_engine(live_restore=live_restore)
    scene.containers = engine.containers
    agent = scene.agent("--stop-signal", "KILL")
    daemon = scene.start(env=engine.env)
    scene.converges(agent)
    agent.say("before the restart")
    if not live_restore:
        agent.finish()
    engine.stop()
    scene.shows("Docker")
    if live_restore:
        agent.say("while it is down")
    until(lambda: not scene.lacks(agent, closed=not live_restore))

    daemon.signal(signal.SIGSTOP)
    engine.start()
    if not live_restore:
        agent = Boxed(agent.box.start(), agent.id)
    agent.say("after the restart")
    unheard = scene.agent()
    daemon.signal(signal.SIGCONT)
    scene.converges(unheard)
    scene.converges(agent)
    agent.say("the end").finish().remove()
    scene.converges(agent, closed=True)


def test_what_an_overflow_of_file_events_hides_is_found_and_watched(scene):
    agent = scene.agent()
    flood = [agent.write(name).open("ab", buffering=0) for name in ("a", "b", "remade/old")]
    daemon = scene.start(env={"AGENTSTATED_CAPTURE_RESCAN_EVERY": "1h"})
    scene.converges(agent)
    daemon.signal(signal.SIGSTOP)
    # The kernel merges an event only with an equal one just before it.
    for _ in range(int(Path("/proc/sys/fs/inotify/max_queued_events").read_text()) // 2):
        for file in flood:
            file.write(b"x")
    for file in flood:
        file.close()
    shutil.rmtree(agent.path("remade"))
    agent.say("hidden").write("remade/new")
    daemon.signal(signal.SIGCONT)
    scene.converges(agent)
    agent.write("remade/newer")
    scene.converges(agent)


USE_UP_WATCHES = """
import ctypes, errno, os, sys
libc = ctypes.CDLL(None, use_errno=True)
paths = [entry.path.encode() for entry in os.scandir(sys.argv[1])]
while (instance := libc.inotify_init()) >= 0:
    if any(libc.inotify_add_watch(instance, path, 2) < 0 for path in paths):
        break
print(errno.errorcode[ctypes.get_errno()], flush=True)
sys.stdin.read()
"""


def test_at_the_watch_limit_it_polls(scene, require, tmp_path):
    # The limit is counted by user, so this uses up that of one who does not exist.
    powers = "+dac_override,+dac_read_search,+sys_ptrace,+fowner"
    user = [require("setpriv"), f"--reuid={random.randrange(1 << 29, 1 << 30)}"]
    user += [f"--inh-caps={powers}", f"--ambient-caps={powers}"]
    for number in range(int(Path("/proc/sys/fs/inotify/max_user_watches").read_text()) // 100 + 1):
        (tmp_path / str(number)).touch()
    command = [*user, sys.executable, "-c", USE_UP_WATCHES, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as rival:
        assert rival.stdout.readline() == b"ENOSPC\n"
        agent = scene.agent()
        daemon = scene.start(prefix=user, env={"AGENTSTATED_CAPTURE_RESCAN_EVERY": "1h"})
        scene.converges(agent)
        assert scene.status()["containers"][0]["access"] == "direct"
        agent.say("unwatched").write("new/folder/file")
        scene.converges(agent)
        assert watches(daemon.pid) == 0
