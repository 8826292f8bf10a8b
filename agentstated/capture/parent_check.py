"""Now and then, a writer makes sure that nobody has deleted the checkpoints that it builds on."""

from concurrent.futures import Future

from agentstated.archive.state import State
from agentstated.capture import parent
from agentstated.capture.context import ContainerContext
from agentstated.settings import MINUTE

_LONG_IDLE = 10 * MINUTE
_FRESH_AT_CLOSE = 2.0


class ParentCheck:
    def __init__(self, context: ContainerContext, session: str, *, checked: bool) -> None:
        """`checked` says that the store has just vouched for the parent."""
        self._context, self._clock, self._session = context, context.clock, session
        self._answer: Future[bool] | None = None
        self._checked_at = self._clock.monotonic() if checked else None
        self._asked_at = float("-inf")

    def ask(self, state: State, *, idled: float, closing: bool) -> Future[bool] | None:
        """The pending answer, if it is time to ask. `idled` is how long the pause before a change was."""
        now, destination, point = self._clock.monotonic(), self._context.destination, state.point
        if self._checked_at is None:
            due = now - self._asked_at > MINUTE
        else:
            age = now - self._checked_at
            due = (closing and age > _FRESH_AT_CLOSE) or min(age, idled) > _LONG_IDLE
        if not due and (closing or (idled and now - self._asked_at > _FRESH_AT_CLOSE)):
            # That is how `redact` tells this host's writers that it has replaced their checkpoints.
            due = self._context.ledgers.disowned(self._session)
        if due and self._answer is None and point and not destination.uploader.error_of(self._session):
            session, holding = destination.archive.session(self._session), state.holders()
            self._asked_at = now
            self._answer = destination.background(lambda: parent.exists(session, point, holding))
            self._answer.add_done_callback(lambda _: self._context.access.wake())
        return self._answer

    def failed(self) -> bool:
        """Take the answer, if there is one. A store that gave none is asked again later."""
        if not (self._answer and self._answer.done()):
            return False
        answer, self._answer = self._answer, None
        self._checked_at = None if answer.exception() else self._clock.monotonic()
        return not (answer.exception() or answer.result())
