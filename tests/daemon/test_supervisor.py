"""The supervisor and its workers on a fake runtime. A folder is the container."""

import threading
import time
from contextlib import closing
from dataclasses import replace
from queue import SimpleQueue

import pytest

from agentstated import config
from agentstated.capture.options import CaptureOptions
from agentstated.daemon import control, health, supervisor
from agentstated.daemon.status import StatusRequest
from agentstated.daemon.worker import Phase
from agentstated.errors import EngineError, Error, NotFoundError, UsageError
from agentstated.fs.local import LocalFilesystem
from agentstated.runtimes.access import Activity
from agentstated.runtimes.container import Container, Workspace
from agentstated.runtimes.docker.client import RejectedError
from agentstated.runtimes.events import Event, EventKind
from agentstated.runtimes.folder import FolderAccess
from agentstated.spool.destination import Destinations
from tests.daemon.test_start_restore import FakeFreezer
from tests.rig.waiting import until

BOX = "b" * 64


class FakeAccess(FolderAccess):
    """It has no file events, and learns of the end only when it is told."""

    def __init__(self, root, container):
        super().__init__(str(root), container)
        (root.parent / "image").mkdir(exist_ok=True)
        self._image = LocalFilesystem.of_folder(root.parent / "image")
        self._woken, self._ended = threading.Event(), not container.is_live

    def wait(self, timeout):
        if not self._ended and self._woken.wait(timeout):
            self._woken.clear()
        return Activity(everything=self._ended, ended=self._ended)

    def image(self):
        return self._image

    def close(self):
        super().close()
        self._image.close()

    def wake(self):
        self._woken.set()

    def notify(self, kind):
        self._ended |= kind is EventKind.EXITED
        self.wake()


class FakeEvents(SimpleQueue):
    def __iter__(self):
        for event in iter(self.get, None):
            if isinstance(event, Exception):
                raise event
            yield event

    def close(self):
        self.put(None)


class FakeRuntime:
    name, early_attach, exit_delay = "Fake", None, None

    def __init__(self, root):
        self.root, self.container, self.stream, self.failing = root, None, None, set()

    def start(self, *, silently=False):
        described = {"user": "1000", "workdir": "/workspaces/demo", "env": {"HOME": "/home/agent"}}
        workspace, times = Workspace("w", "label"), {"created_ns": 1, "started_ns": time.time_ns()}
        self.container = Container(BOX, "box", workspace, state="running", **times, **described)
        if not silently:
            self.stream.put(Event(BOX, EventKind.STARTED))

    def exit(self, *, silently=False):
        self.container = replace(self.container, state="stopped")
        if not silently:
            self.stream.put(Event(BOX, EventKind.EXITED))

    def _answer(self, call):
        if call in self.failing:
            raise EngineError(f"{call} failed")

    def events(self, label):
        self._answer("events")
        self.stream = FakeEvents()
        return self.stream

    def containers(self, label):
        self._answer("containers")
        return {BOX: self.container.state} if self.container else {}

    def inspect(self, ref):
        if not self.container:
            raise NotFoundError(ref)
        return self.container

    def attach(self, container, mode):
        self._answer("attach")
        return FakeAccess(self.root, container)

    def is_removed(self, container):
        return not self.container

    def freezer(self, *_):
        return FakeFreezer()


@pytest.fixture
def runtime(agent):
    return FakeRuntime(agent.root)


@pytest.fixture
def running(cli, runtime, monkeypatch):
    for interval in ("_LIST_EVERY", "_RETRY_EVERY", "_RECONNECT"):
        monkeypatch.setattr(supervisor, interval, 0.01)
    with Destinations(config.load(env=cli.environment())) as destination:
        running = supervisor.Supervisor(destination, lambda: runtime)
        until(lambda: running.ready)
        yield running
        running.stop(time.monotonic() + 5)
        assert not any(worker.state.phase.has_thread for worker in running.workers)


def reaches(running, phase):
    until(lambda: (worker := running.worker(BOX)) and worker.state.phase is phase)


def tended(running, condition):
    return until(lambda: running.tend() or condition())


def test_a_container_is_captured_flushed_closed_and_forgotten(running, runtime, agent, stored):
    runtime.start()
    stored(agent)
    agent.use_write("unheard", "of")
    result = running.worker(BOX).flush(CaptureOptions(), time.monotonic() + 30)
    assert [session.id for session in result.sessions] == [agent.id]
    stored(agent, lambda found: "unheard" in found)
    runtime.exit()
    reaches(running, Phase.SETTLED)
    assert running.worker(BOX).flush(CaptureOptions(), time.monotonic() + 30) is None
    assert stored(agent, lambda found: found.session.at(None).closed).summary.complete
    runtime.container = None
    runtime.stream.put(Event(BOX, EventKind.REMOVED))
    tended(running, lambda: not running.workers)


def test_listings_make_up_for_lost_events(running, runtime, agent, stored):
    runtime.start(silently=True)
    tended(running, lambda: running.workers)
    stored(agent)
    agent.use_write("last", "write")
    runtime.exit(silently=True)
    tended(running, lambda: running.worker(BOX).state.phase is Phase.SETTLED)
    assert stored(agent, lambda found: found.session.at(None).closed)["last"] == b"write"


def test_each_failure_of_the_engine_is_a_problem_until_it_passes(running, runtime):
    runtime.failing = {"containers"}
    tended(running, lambda: "containers failed" in (running.problem or ""))
    runtime.failing = {"attach"}
    runtime.start()
    tended(running, lambda: not running.problem)
    tended(running, lambda: health.of_containers(running.workers, {}) == ([], ["box: attach failed"]))
    runtime.failing = {"events"}
    tended(running, lambda: running.worker(BOX).state.phase is Phase.CAPTURING)
    assert health.of_containers(running.workers, {})[1] == []
    runtime.stream.put(EngineError("the stream broke"))
    until(lambda: running.problem == "events failed")
    runtime.failing = set()
    until(lambda: not running.problem)


@pytest.mark.parametrize(
    ("raised", "kind"), [(RejectedError("Docker", "list", "\udcff"), EngineError), (OSError("disk"), Error)]
)
def test_an_error_crosses_the_control_socket_with_its_exit_code(tmp_path, raised, kind):
    def fail(_):
        raise raised

    with closing(control.Server(str(tmp_path), StatusRequest, fail)):
        with pytest.raises(kind) as caught:
            control.ask(str(tmp_path), StatusRequest())
        assert (type(caught.value), str(caught.value)) == (kind, str(raised))
        with pytest.raises(UsageError, match="another release"):
            control.ask(str(tmp_path), {"ask": "for the moon"})
