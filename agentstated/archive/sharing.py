"""Packs that a workspace has stored already, which a store can copy instead of being sent them.

Packing the same files in the same order gives the same bytes. Only such a twin is copied, so a session
never comes to hold anything that it would not have uploaded.
"""

from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future, wait
from contextlib import suppress
from itertools import islice

from agentstated.archive import names
from agentstated.archive.records import Place
from agentstated.archive.session import Session
from agentstated.background import aside
from agentstated.errors import Error

#: Less than this is sent without asking whether the store has it.
WORTH_SHARING = 4 << 20
_SESSIONS_ASKED = 4
# The list of a larger session's files takes too much memory beside our own.
_MOST_FILES = 50_000
_LONGEST_WAIT = 2.0


class Twins:
    """The keys of stored packs, by the digest of the piece that each begins with."""

    def __init__(self) -> None:
        self.keys: dict[str, str] = {}
        self._search: Future[None] | None = None

    def add(self, session: str, places: Mapping[str, Place]) -> None:
        prefix = names.session_prefix(session)
        for piece, (name, offset, _, start) in places.items():
            if offset == start == 0 and name.startswith(names.PACKS) and names.holds_data(name):
                self.keys[piece] = prefix + name

    def search(self, newest_first: Callable[[str], Iterable[Session]], workspace: str, own: str) -> None:
        """Add, in the background and once, the packs of the workspace's newest other session of any size."""

        def run() -> None:
            # Whatever goes wrong here, the packs are uploaded.
            with suppress(Error):
                for session in islice((s for s in newest_first(workspace) if s.id != own), _SESSIONS_ASKED):
                    head = session.branch(workspace=workspace).head
                    summary = session.header(head).summary
                    if summary.size >= WORTH_SHARING and summary.files <= _MOST_FILES:
                        self.add(session.id, session.state(head).places)
                        return

        self._search = self._search or aside(run)

    def key(self, piece: str) -> str | None:
        """It may wait for the search, so it is for the thread that uploads."""
        if self._search:
            wait([self._search], _LONGEST_WAIT)
        return self.keys.get(piece)
