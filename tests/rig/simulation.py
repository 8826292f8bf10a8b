"""The long-running capture loop on a folder and a simulated clock, with no engine and no waiting.

A scenario is a generator. It changes files, and yields how many seconds are to pass. Its container ends when
it returns.
"""

import os
import shutil
import time
from concurrent.futures import Future
from dataclasses import replace

from agentstated import config
from agentstated.capture.container import ContainerCapture
from agentstated.capture.options import CaptureOptions
from agentstated.fs.local import LocalFilesystem
from agentstated.runtimes.access import Access, Activity
from agentstated.runtimes.container import Container, Mount, Workspace
from agentstated.spool.destination import Destination
from tests.rig.agents import WORK, Agent, Stored

# Longer than a tick of the clock that dates files.
TICK = 0.012


class Clock:
    def __init__(self):
        self.passed = 0.0

    def monotonic(self):
        return 1000 + self.passed

    def time(self):
        return time.time() + self.passed

    def sleep(self, seconds):
        self.passed += seconds


class Inline(Destination):
    """The store answers at once, since simulated time would not wait for a thread."""

    def background(self, work):
        future = Future()
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)
        return future


class SimulatedAccess(Access):
    """Its events come from comparing the watched folders before and after each step of the scenario."""

    way, reason, exposure = "direct", "it is simulated", None

    def __init__(self, container, root, image, clock, scenario):
        self.container, self._root, self._clock, self._scenario = container, root, clock, scenario
        self.filesystem, self._image = LocalFilesystem.of_folder(root), LocalFilesystem.of_folder(image)
        self._watched, self._next, self._ended, self._woken = set(), 0.0, False, False
        self.released = False

    def watch(self, folder):
        self._watched.add(folder)

    def image(self):
        return self._image

    def _listing(self):
        found = {}
        for folder in self._watched:
            path = self._root / folder[1:]
            for entry in os.scandir(path) if path.is_dir() else ():
                stat = entry.stat(follow_symlinks=False)
                times = (
                    ()
                    if entry.is_dir(follow_symlinks=False)
                    else (stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
                )
                found[os.path.join(folder, entry.name)] = (stat.st_ino, stat.st_mode, *times)
        return found

    def wait(self, timeout):
        woken, self._woken = self._woken, False
        if self._ended:
            return Activity(everything=True, ended=True)
        if self._clock.passed + (0 if woken else max(timeout, 0)) < self._next:
            self._clock.sleep(0 if woken else max(timeout, 0))
            return Activity()
        self._clock.passed = max(self._clock.passed, self._next)
        before = self._listing()
        pause = next(self._scenario, None)
        self._ended, self._next = pause is None, self._clock.passed + (pause or 0)
        self.filesystem.forget()
        paths = {path for path, _ in before.items() ^ self._listing().items()}
        # Simulated time runs ahead of the files' own, so no write may share a tick with the next step's.
        time.sleep(TICK)
        return Activity(paths, everything=self._ended, ended=self._ended)

    def linger(self, seconds):
        self._clock.sleep(seconds)

    def wake(self):
        self._woken = True

    def notify(self, kind):
        self.wake()

    def release(self):
        self.released = True

    def close(self):
        self.filesystem.close()
        self._image.close()


class Simulation:
    """Fill `image`, or `agent`'s folder for a mount, and then `create` the container."""

    def __init__(self, cli, folder):
        self.cli, self.clock = cli, Clock()
        self.image, self.agent = Agent(folder / "image"), Agent(folder / "root")
        self.container = None

    def create(self, mount=None, **more):
        """`mount` is the type of the mount at the working directory, if there is one."""
        shutil.copytree(self.image.root, self.agent.root, symlinks=True, dirs_exist_ok=True)
        time.sleep(TICK)
        now, mounts = time.time_ns(), (Mount(WORK, mount, shared=mount == "bind"),) if mount else ()
        time.sleep(TICK)
        self.container = Container(
            os.urandom(32).hex(), "box", Workspace("w", "label"), "image", "running", workdir=WORK
        )
        self.container = replace(self.container, mounts=mounts, created_ns=now, started_ns=now, **more)
        return self.agent

    def follow(self, scenario, **options):
        if self.container is None:
            self.create()
        with (
            Inline(config.load(env=self.cli.environment())) as destination,
            SimulatedAccess(
                self.container, self.agent.root, self.image.root, self.clock, scenario
            ) as self.access,
        ):
            self.capture = ContainerCapture(
                destination, self.access, CaptureOptions(**options), clock=self.clock
            )
            result = self.capture.follow()
            destination.uploader.flush()
        return result

    def stop(self):
        """For a scenario to call: the daemon stops, and the container runs on."""
        self.capture.stop(self.clock.monotonic() + 60)

    def stored(self, agent=None):
        return Stored(self.cli, (agent or self.agent).id)
