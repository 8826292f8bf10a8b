"""One start of one container, from its freeze to its thaw."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress

from agentstated.errors import Error, NotFoundError
from agentstated.logs import log
from agentstated.restore.on_start import Fetched
from agentstated.runtimes.base import Runtime
from agentstated.runtimes.container import Container
from agentstated.runtimes.procfs.freezer import Freeze
from agentstated.runtimes.procfs.freezer_supervisor import FreezerSupervisor
from agentstated.settings import Settings
from agentstated.units import format_duration


class AbandonedError(Error):
    """The restore was given up before it was done."""


class FrozenStart:
    """Any thread may end it. The first to do so decides how."""

    def __init__(
        self,
        container: str,
        settings: Settings,
        engine: Runtime,
        guard: FreezerSupervisor,
        report: Callable[[str], None],
    ) -> None:
        self.id, self.settings = container, settings
        self._engine, self._guard, self._report = engine, guard, report
        self._freeze = Freeze(settings.state_dir, container)
        self._lock = threading.RLock()
        self._timer: threading.Timer | None = None
        self._allowed = self._direct = False
        # Set once it has started, and is to be restored.
        self.container: Container | None = None
        # Its command is beginning now. Otherwise it has been at work for a while, and is not disturbed.
        self.prompt = False
        self.prefetch: Future[Fetched | None] | None = None
        self.fetch: Future[Fetched | None] | None = None
        # It is thawed or stopped, and what it has to say has been said.
        self.over = False
        self.died = False
        self.failure: str | None = None
        self.stopping: threading.Thread | None = None

    def expect(self, seconds: float) -> None:
        """Have it frozen as its command begins, should that be within this time."""
        with self._lock:
            if not (self.over or self.container):
                self._after(seconds, self._expire)
                self._allow(catch=self.settings.access != "exec")

    def begin(self, container: Container, *, prompt: bool) -> None:
        seconds = self.settings.restore.deadline
        with self._lock:
            self.container, self.prompt = container, prompt
            self._direct = self.settings.access != "exec" and not self._engine.is_sandboxed(container)
            if self.over or not prompt:
                return
            cause = f"it took longer than restore.deadline ({format_duration(seconds)})"
            self._after(seconds, lambda: self.fail(cause))
            try:
                self._allow(catch=False)
                if not (self._direct and self._freeze.stop(container.pid)):
                    self._freeze.stop_through_api()
            except (Error, OSError) as error:
                self._report(f"{container.name}: it is not held while it is restored: {error}")

    def check(self) -> None:
        if self.over:
            raise AbandonedError(self.failure or "the restore was given up")

    def release(self, *notes: str) -> None:
        with self._lock:
            if not self.over:
                for note in notes:
                    self._say(note)
                self._end()

    def fail(self, cause: str, *, stop: bool | None = None) -> None:
        with self._lock:
            if self.over or not self.container:
                self.release()
                return
            self.failure = cause
            if stop is None:
                stop = self.prompt and self.settings.restore.on_failure == "stop"
            self._say(f"the restore failed{', so the container is stopped' if stop else ''}: {cause}")
            if stop:
                # Docker answers once the container's end has been read, which may be up to this very thread.
                self.over, self.stopping = True, threading.Thread(target=self._stop, name="stop", daemon=True)
                self.stopping.start()
            else:
                self._end()

    def _stop(self) -> None:
        try:
            with suppress(NotFoundError):
                # It is frozen, so it would not hear a gentler signal before its agent ran.
                self._engine.kill(self.id)
        except Error as error:
            log().warning("cannot stop", container=self.id[:12], cause=str(error))
        finally:
            self._end()

    def _expire(self) -> None:
        with self._lock:
            if self.fetch is None:
                self.release()

    def _allow(self, *, catch: bool) -> None:
        if not self._allowed:
            self._freeze.allow()
            self._guard.watch(self.id, self.settings.restore.deadline, catch=catch)
            self._allowed = True

    def _after(self, seconds: float, action: Callable[[], object]) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = threading.Timer(seconds, action)
        self._timer.daemon = True
        self._timer.start()

    def _say(self, text: str) -> None:
        assert self.container
        self._report(f"{self.container.name}: {text}")
        if self.prompt:
            self._freeze.tell(self.container.pid if self._direct else 0, text)

    def _end(self) -> None:
        self.over, self.prefetch = True, None
        if self._timer:
            self._timer.cancel()
        try:
            if self._allowed:
                self._freeze.thaw()
        except (Error, OSError) as error:
            # The guard tries again.
            log().error("cannot thaw", container=self.id[:12], cause=str(error))
