"""The sessions of one store."""

from collections.abc import Iterator
from itertools import islice
from typing import Self

from agentstated.archive import hints, names
from agentstated.archive.codec import Codec
from agentstated.archive.parallel import ahead
from agentstated.archive.session import Session
from agentstated.background import aside
from agentstated.errors import NotFoundError, UsageError
from agentstated.settings import Settings
from agentstated.stores.factory import open_store
from agentstated.stores.store import Store

_RECENT_HINTS = 200
# Open sessions whose hint is this many seconds behind the newest may still have been written last.
_HINT_LAG = 120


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
            unambiguous = aside(self._require_one_workspace) if workspace is None else None
            session = self.latest(workspace)
            if unambiguous:
                unambiguous.result()
            if session:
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
        """The session written last, by the store's clock."""
        for limit in (_RECENT_HINTS, None):
            found = sorted(hints.recent(self.store, workspace, limit), key=lambda h: (-h.modified, h.key))
            newest = list({hint.session: hint for hint in reversed(found) if not hint.pruned}.values())
            newest.sort(key=lambda hint: (-hint.modified, hint.key))
            while newest:
                horizon = newest[0].modified - _HINT_LAG
                rivals = [newest[0], *(h for h in newest[1:] if not h.closed and h.modified > horizon)]
                if session := self._newest([hint.session for hint in rivals], workspace):
                    return session
                newest = [hint for hint in newest if hint not in rivals]
            if len(found) < _RECENT_HINTS:
                break
        # Sessions copied in from another store come without hints.
        return self._newest(list(self.ids()), None) if workspace is None else None

    def _newest(self, ids: list[str], workspace: str | None) -> Session | None:
        key = None if workspace is None else names.workspace_key(workspace)

        def written(session: Session) -> list[tuple[float, Session]]:
            runs = session.lineage.runs.values()
            return [
                (run.modified, session)
                for run in runs
                if key in (None, run.start.workspace) and run.start.lane != names.REPLACED
            ]

        found = [pair for pairs in ahead(written, map(self.session, ids)) for pair in pairs]
        return max(found, key=lambda pair: pair[0])[1] if found else None

    def _require_one_workspace(self) -> None:
        if len(list(islice(self.store.folders(hints.WORKSPACES), 2))) > 1:
            raise UsageError("the store holds several workspaces: say whose `latest` with --workspace")
