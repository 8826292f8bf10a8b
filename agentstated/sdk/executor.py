"""The threads that do the stores' work. A session always gets the same one, which keeps its calls in order.

All stores of a process share them, so threads and memory are bounded however many stores it makes.
"""

import asyncio
import logging
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from agentstated.sdk.keys import Key
from agentstated.sdk.session import OpenSession, ProjectContext

T = TypeVar("T")

DESKS = 32
OPEN_PER_DESK = 8


class Executor:
    def __init__(self) -> None:
        self.thread = ThreadPoolExecutor(1, "agentstated")
        self.used = False
        # The one used longest ago comes first.
        self.lanes: dict[tuple[ProjectContext, Key], OpenSession] = {}

    def lane(self, scope: ProjectContext, key: Key) -> OpenSession:
        lane = self.lanes.pop((scope, key.main), None)
        if lane is None and len(self.lanes) >= OPEN_PER_DESK:
            self._make_room()
        self.lanes[scope, key.main] = lane = lane or OpenSession(scope, key)
        return lane

    def _make_room(self) -> None:
        name, lane = next(iter(self.lanes.items()))
        try:
            lane.close()
        except Exception as error:
            _warn(f"session {name[1].session} was left open, and its last batch may be missing: {error}")
        del self.lanes[name]

    def close(self, scope: ProjectContext | None) -> None:
        failure: Exception | None = None
        for name, lane in list(self.lanes.items()):
            if scope in (None, name[0]):
                try:
                    lane.close()
                    del self.lanes[name]
                except Exception as error:
                    failure = error
        if failure:
            raise failure


_desks: list[Executor] = []


def submit(session: str, work: Callable[[Executor], T]) -> Future[T]:
    desk = _desks[hash(session) % len(_desks)]
    desk.used = True
    return desk.thread.submit(work, desk)


def close(scope: ProjectContext | None) -> list[Future[None]]:
    return [desk.thread.submit(desk.close, scope) for desk in _desks if desk.used]


def aside(work: Callable[[], T]) -> Future[T]:
    """For work that concerns no one session, and must hold none up."""
    pool = ThreadPoolExecutor(1, "agentstated")
    future = pool.submit(work)
    pool.shutdown(wait=False)
    return future


async def result(future: Future[T]) -> T:
    """The work goes on if the caller is cancelled: a dropped batch would leave a hole in the transcript."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        # The SDK also runs on trio, through anyio.
        from anyio import to_thread

        return await to_thread.run_sync(future.result, abandon_on_cancel=True)
    return await asyncio.shield(asyncio.wrap_future(future))


def _warn(message: str) -> None:
    logging.getLogger("agentstated").warning("%s", message)


def _reset() -> None:
    _desks[:] = [Executor() for _ in range(DESKS)]


def _close_at_exit() -> None:
    for future in close(None):
        if error := future.exception():
            _warn(f"a session was left open at exit, and its last batch may be missing: {error}")


_reset()
# A forked child has none of the threads, and must not write as its parent's writers.
os.register_at_fork(after_in_child=_reset)
# `atexit` runs too late: by then no thread pool takes work.
threading._register_atexit(_close_at_exit)  # type: ignore[attr-defined]
