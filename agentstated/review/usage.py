"""Tokens across sessions. A fork or a branch repeats its parent's messages, and each counts once."""

import time
from bisect import bisect_left
from collections.abc import Callable, Sequence
from math import inf
from typing import Literal, NamedTuple

from msgspec import Struct

from agentstated.agents.events import Charge, Tokens
from agentstated.archive.archive import Archive
from agentstated.archive.branches import Branch
from agentstated.archive.parallel import ahead
from agentstated.archive.session import UNREADABLE, Session
from agentstated.errors import NotFoundError, RefusedError
from agentstated.review.conversation import Conversation

Grouping = Literal["workspace", "model", "day"]

_SESSIONS_AT_ONCE = 16


class Use(Struct, frozen=True):
    # The workspace, the model, or the local date.
    key: str
    messages: int = 0
    tokens: Tokens = Tokens()


class _Message(NamedTuple):
    # When the copy's writer began. The earliest copy is the original.
    began: float
    key: str
    tokens: Tokens


class _Writer(NamedTuple):
    ended: float
    began: float
    workspace: str


def usage(
    sessions: Sequence[tuple[Archive, str]],
    by: Grouping,
    since: float | None,
    on_progress: Callable[[int, int], None] = lambda *_: None,
) -> tuple[list[Use], dict[str, str]]:
    """The totals, and by session why it could not be counted in full."""

    def read(which: tuple[Archive, str]) -> tuple[list[tuple[str, _Message]], str]:
        session, found, problem = which[0].session(which[1]), [], ""
        try:
            for branch in session.branches:
                conversation, writers = (
                    Conversation(session, session.state(branch.head)),
                    _writers(session, branch),
                )
                for charge, moment in conversation.charges():
                    when = moment or writers[-1].ended
                    if since is None or when >= since:
                        found.append((charge.message, _message(charge, when, writers, by)))
                if conversation.passed_over["thinned"]:
                    problem = "prune has thinned its transcript"
        except (*UNREADABLE, NotFoundError, RefusedError) as error:
            problem = str(error)
        return found, problem

    messages: dict[str, _Message] = {}
    problems = {}
    for done, (found, problem) in enumerate(ahead(read, sessions, _SESSIONS_AT_ONCE)):
        for message_id, message in found:
            other = messages.get(message_id, message)
            # A fork may have been cut in the middle of a message.
            tokens = max(message.tokens, other.tokens, key=lambda tokens: tokens.output)
            messages[message_id] = min(other, message, key=lambda m: m.began)._replace(tokens=tokens)
        if problem:
            problems[sessions[done][1]] = problem
        on_progress(done + 1, len(sessions))
    totals: dict[str, Use] = {}
    for _, key, tokens in messages.values():
        use = totals.get(key, Use(key))
        totals[key] = Use(key, use.messages + 1, use.tokens + tokens)
    return [totals[key] for key in sorted(totals)], problems


def _writers(session: Session, branch: Branch) -> list[_Writer]:
    """Oldest first. A session that was restored elsewhere has messages from more than one workspace."""
    runs = list(session.lineage.ancestry(branch.head))[::-1]
    headers = ahead(session.header, [run.point(last) for run, last in runs])
    firsts = ahead(session.header, [run.first for run, _ in runs])
    return [
        _Writer(last.time, first.store_time or first.time or inf, last.provenance.workspace)
        for first, last in zip(firsts, headers, strict=True)
    ]


def _message(charge: Charge, when: float, writers: list[_Writer], by: Grouping) -> _Message:
    writer = writers[min(bisect_left(writers, when, key=lambda writer: writer.ended), len(writers) - 1)]
    if by == "day":
        key = time.strftime("%Y-%m-%d", time.localtime(when))
    else:
        key = charge.model if by == "model" else writer.workspace
    return _Message(writer.began, key, charge.tokens)
