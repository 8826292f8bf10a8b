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

from agentstated.sdk.context import StoreContext
from agentstated.sdk.keys import Key
from agentstated.sdk.session import OpenSession

T = TypeVar("T")

THREADS = 32
OPEN_PER_THREAD = 8


class SessionThread:
    """One thread, and the open sessions that only it uses."""

    def __init__(self) -> None:
        self.pool = ThreadPoolExecutor(1, "agentstated")
        self.used = False
        # The one used longest ago comes first.
        self.sessions: dict[tuple[StoreContext, Key], OpenSession] = {}

    def open(self, context: StoreContext, key: Key) -> OpenSession:
        session = self.sessions.pop((context, key.main), None)
        if session is None and len(self.sessions) >= OPEN_PER_THREAD:
            self._make_room()
        self.sessions[context, key.main] = session = session or OpenSession(context, key)
        return session

    def _make_room(self) -> None:
        (context, key), session = next(iter(self.sessions.items()))
        try:
            session.close()
        except Exception as error:
            _warn(f"session {key.session} was left open, and its last batch may be missing: {error}")
        del self.sessions[context, key]

    def close(self, only: StoreContext | None) -> None:
        failure: Exception | None = None
        for (context, key), session in list(self.sessions.items()):
            if only in (None, context):
                try:
                    session.close()
                    del self.sessions[context, key]
                except Exception as error:
                    failure = error
        if failure:
            raise failure


_threads: list[SessionThread] = []


def submit(session: str, work: Callable[[SessionThread], T]) -> Future[T]:
    thread = _threads[hash(session) % len(_threads)]
    thread.used = True
    return thread.pool.submit(work, thread)


def close(only: StoreContext | None) -> list[Future[None]]:
    """Close one store's open sessions, or all."""
    return [thread.pool.submit(thread.close, only) for thread in _threads if thread.used]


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
    _threads[:] = [SessionThread() for _ in range(THREADS)]


def _close_at_exit() -> None:
    for future in close(None):
        if error := future.exception():
            _warn(f"a session was left open at exit, and its last batch may be missing: {error}")


_reset()
# A forked child has none of the threads, and must not write as its parent's writers.
os.register_at_fork(after_in_child=_reset)
# Closing needs thread pools, which take no work by the time that `atexit` runs. This is the hook by which
# `concurrent.futures` itself shuts them down, and hooks run last in, first out.
threading._register_atexit(_close_at_exit)  # type: ignore[attr-defined]
