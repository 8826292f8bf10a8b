"""The sessions of one store."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from itertools import islice
from typing import Self

from agentstated.archive import hints, names
from agentstated.archive.codec import Codec
from agentstated.archive.hints import Hint
from agentstated.archive.parallel import ahead
from agentstated.archive.recency import SLACK, STEP, Ranked, believed, writers_by_recency
from agentstated.archive.session import UNREADABLE, Session
from agentstated.errors import NotFoundError, UsageError
from agentstated.settings import DAY, Settings
from agentstated.stores.factory import open_store
from agentstated.stores.store import Store


class Archive:
    def __init__(self, store: Store, codec: Codec) -> None:
        self.store, self.codec = store, codec

    @classmethod
    def from_settings(cls, settings: Settings) -> Self:
        """What the store itself holds, without anything that waits in a spool."""
        return cls(open_store(settings), Codec.from_settings(settings.encryption))

    def session(self, session: str) -> Session:
        """It costs no request, and the session need not exist."""
        return Session(self.store, self.codec, session)

    def ids(self, prefix: str = "") -> Iterator[str]:
        for folder in self.store.folders(names.SESSIONS + (names.escape_id(prefix) if prefix else "")):
            if names.is_id(escaped := folder[len(names.SESSIONS) : -1]):
                yield names.unescape_id(escaped)

    def find(self, reference: str, workspace: str | None = None) -> Session:
        """The session with this id or unique prefix, or the `latest` one."""
        if reference == "latest":
            if session := self.latest(workspace):
                return session
            where = self.store.url if workspace is None else f"workspace {workspace}"
            raise NotFoundError(f"there is no session in {where} yet")
        if (named := self.session(reference)).exists:
            return named
        found = list(islice((s for s in map(self.session, self.ids(reference)) if s.exists), 4))
        if len(found) > 1:
            examples = ", ".join(session.id for session in found)
            raise UsageError(f"{reference!r} is the start of several sessions ({examples}): give more of it")
        if not found:
            raise NotFoundError(
                f"there is no session {reference} in {self.store.url}: `agentstated ls` lists them"
            )
        return found[0]

    def latest(self, workspace: str | None) -> Session | None:
        """The session last spoken in. With no workspace named, the store must hold only one."""
        if workspace is not None:
            return next(self._newest_first(names.workspace_key(workspace), map), None)
        folders = list(islice(self.store.folders(hints.WORKSPACES), 2))
        if len(folders) > 1:
            raise UsageError("the store holds several workspaces: say whose `latest` with --workspace")
        if folders and (session := next(self._newest_first(folders[0].split("/")[1], map), None)):
            return session
        # Sessions copied in from another store come without hints.
        found = filter(None, ahead(_rank, map(self.session, self.ids())))
        return max(found, key=lambda pair: pair[0], default=(None, None))[1]

    def newest_first(self, workspace: str) -> Iterator[Session]:
        """Every session that a workspace has written to, the last spoken in first, unreadable ones too."""
        return self._newest_first(names.workspace_key(workspace), ahead)

    def _newest_first(
        self, workspace_key: str, each: Callable[..., Iterator[tuple[Ranked, str | None]]]
    ) -> Iterator[Session]:
        """`each` is `map`, or `ahead` to list sessions side by side before they are asked for."""
        session, clock = cache(self.session), self.store.clock

        def spoken(hint: Hint) -> float:
            with suppress(*UNREADABLE):
                if hint.writer in session(hint.session).lineage.runs:
                    return session(hint.session).spoken(hint.writer)
            return believed(hint.time, hint.modified)

        def lane(ranked: Ranked) -> tuple[Ranked, str | None]:
            return ranked, _lane(session(ranked.hint.session), ranked.hint.writer)

        listed = hints.paged(self.store, f"{hints.WORKSPACES}{workspace_key}/")
        given: set[str] = set()
        demoted: dict[str, None] = {}
        for ranked, found in each(lane, writers_by_recency(listed, lambda rivals: ahead(spoken, rivals))):
            name = ranked.hint.session
            if found is None or name in given:
                continue
            ahead_by = ranked.spoken - clock.now() if clock.known else 0
            # A folder's clock is its host's, and may have been far ahead and then been put right.
            if found == names.LATE or ahead_by > DAY:
                demoted[name] = None
                continue
            if ahead_by <= SLACK:
                clock.pass_beyond(ranked.spoken + STEP)
            given.add(name)
            yield session(name)
        yield from (session(name) for name in demoted if name not in given)


def _lane(session: Session, writer: str) -> str | None:
    """None if the writer has been removed. Damage is left for the caller to meet, not passed over."""
    with suppress(*UNREADABLE):
        if run := session.lineage.runs.get(writer):
            return run.start.lane
        if writer not in session.lineage.rootless:
            return None
    return ""


def _rank(session: Session) -> tuple[tuple[bool, float], Session] | None:
    branches = [branch for branch in session.branches if branch.lane != names.REPLACED]
    ranks = [(branch.lane != names.LATE, session.spoken(branch.name)) for branch in branches]
    return (max(ranks), session) if ranks else None
