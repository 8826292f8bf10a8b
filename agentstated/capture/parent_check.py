"""Now and then, a writer makes sure that nobody has deleted what it builds on."""

import time
from concurrent.futures import Future

from agentstated.archive.state import State
from agentstated.capture import parent_search
from agentstated.capture.context import ContainerContext
from agentstated.settings import MINUTE

_LONG_IDLE = 10 * MINUTE
_FRESH_AT_CLOSE = 2.0


class BaseCheck:
    def __init__(self, site: ContainerContext, session: str, *, checked: bool) -> None:
        """`checked` says that the store has just vouched for the base."""
        self._site, self._session = site, session
        self._answer: Future[bool] | None = None
        self._checked_at = time.monotonic() if checked else None
        self._asked_at = 0.0

    def ask(self, state: State, *, idled: float, closing: bool) -> Future[bool] | None:
        """The pending answer, if it is time to ask. `idled` is how long the pause before a change was."""
        now, pipeline, point = time.monotonic(), self._site.pipeline, state.point
        if self._answer is None and point and not pipeline.uploader.error:
            if self._checked_at is None:
                due = now - self._asked_at > MINUTE
            else:
                age = now - self._checked_at
                due = (closing and age > _FRESH_AT_CLOSE) or min(age, idled) > _LONG_IDLE
            if due:
                session, holding = pipeline.archive.session(self._session), parent_search.holders(state)
                self._asked_at = now
                self._answer = pipeline.background(lambda: parent_search.stands(session, point, holding))
                self._answer.add_done_callback(lambda _: self._site.access.wake())
        return self._answer

    def failed(self) -> bool:
        """Take the answer, if there is one. A store that gave none is asked again later."""
        if not (self._answer and self._answer.done()):
            return False
        answer, self._answer = self._answer, None
        self._checked_at = None if answer.exception() else time.monotonic()
        return not (answer.exception() or answer.result())
