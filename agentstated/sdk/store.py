"""The Claude Agent SDK's `SessionStore` protocol, on the archive's format."""

import os
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import wait
from typing import TYPE_CHECKING, Any, Self, TypeVar, cast

from agentstated import config
from agentstated.archive import hints, names
from agentstated.archive.maintenance import inventory, removal
from agentstated.archive.parallel import ahead
from agentstated.archive.session import UNREADABLE
from agentstated.errors import RefusedError, UsageError
from agentstated.jobs import remove
from agentstated.sdk import executor, keys
from agentstated.sdk.context import StoreContext
from agentstated.sdk.executor import SessionThread
from agentstated.sdk.keys import Key
from agentstated.sdk.reader import SessionReader
from agentstated.sdk.writer import has_sdk

if TYPE_CHECKING:
    from claude_agent_sdk import SessionStoreEntry, SessionStoreListEntry, SessionSummaryEntry

T = TypeVar("T")

_WIDTH = 32


class SessionStore:
    """Keeps the SDK's transcripts in `store_url`: `s3://bucket/prefix` or a folder.

    With a `workspace`, it sees only that workspace's sessions. Other settings come from the configuration.
    """

    def __init__(self, store_url: str | os.PathLike[str], workspace: str | None = None) -> None:
        if workspace == "":
            raise UsageError("the workspace is empty: name one, or pass None for the whole store")
        (settings,) = config.load(overrides={"store": os.fspath(store_url)}).stores()
        self._context = StoreContext(settings, workspace)

    async def append(self, key: Mapping[str, object], entries: Sequence[Mapping[str, Any]]) -> None:
        """Returns once the store has acknowledged the entries."""
        parsed = keys.parse(key)
        if not all(isinstance(entry, Mapping) for entry in entries):
            raise UsageError("entries must be a list of JSON objects")
        if items := [dict(entry) for entry in entries]:
            await _in_turn(parsed, lambda thread: thread.open(self._context, parsed).append(parsed, items))

    async def load(self, key: Mapping[str, object]) -> "list[SessionStoreEntry] | None":
        parsed = keys.parse(key)
        found = await _in_turn(parsed, lambda thread: self._reader(thread, parsed).load(parsed))
        return cast("list[SessionStoreEntry] | None", found)

    async def list_subkeys(self, key: Mapping[str, object]) -> list[str]:
        parsed = keys.parse(key)
        return await _in_turn(parsed, lambda thread: self._reader(thread, parsed).subpaths(parsed))

    async def list_sessions(self, project_key: str) -> "list[SessionStoreListEntry]":
        def describe(key: Key, reader: SessionReader) -> "SessionStoreListEntry | None":
            if not reader.heads:
                return None
            return {"session_id": key.session, "mtime": round(reader.spoken(reader.heads[0]) * 1000)}

        return await self._each(project_key, describe)

    async def list_session_summaries(self, project_key: str) -> "list[SessionSummaryEntry]":
        """Those of the sessions that a store has written. The SDK loads the others as it needs them."""
        if not has_sdk():
            raise UsageError("session summaries need the Claude Agent SDK: pip install 'agentstated[sdk]'")

        def describe(key: Key, reader: SessionReader) -> "SessionSummaryEntry | None":
            if reader.own is None or (data := reader.summary(key)) is None:
                return None
            return {"session_id": key.session, "mtime": round(reader.spoken(reader.own) * 1000), "data": data}

        return await self._each(project_key, describe)

    async def delete(self, key: Mapping[str, object]) -> None:
        """Removes what was written under this project key. What a daemon captured stays."""
        parsed = keys.parse(key)
        await _in_turn(parsed, lambda thread: self._delete(thread, parsed))

    async def close(self) -> None:
        """Ends each open session with a closing checkpoint. The store can still be used afterwards."""
        closing = executor.close(self._context)
        await executor.result(executor.aside(lambda: wait(closing)))
        for future in closing:
            future.result()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def _reader(self, thread: SessionThread, key: Key) -> SessionReader:
        session = thread.sessions.get((self._context, key.main))
        return session.reader() if session else self._context.reader(key)

    async def _each(self, project: str, describe: Callable[[Key, SessionReader], T | None]) -> list[T]:
        archive, workspace = self._context.archive, self._context.workspace

        def read(session: str) -> T | None:
            key = Key(project, session)
            try:
                return describe(key, self._context.reader(key))
            except UNREADABLE:
                # It may be another project's. `load` names the fault to whoever asks for this one.
                return None

        def work() -> list[T]:
            if workspace is None:
                ids = set(archive.ids())
            else:
                ids = {hint.session for hint in hints.recent(archive.store, workspace)}
            return [found for found in ahead(read, sorted(ids), _WIDTH) if found is not None]

        return await executor.result(executor.aside(work))

    def _delete(self, thread: SessionThread, key: Key) -> None:
        context = self._context
        if key.subpath is not None:
            if key.subpath in self._reader(thread, key).subpaths(key):
                thread.open(context, key).remove(key)
            return
        listing = inventory.list_session(context.archive, key.session)
        runs = listing.session.lineage.runs
        workspace = context.workspace and names.workspace_key(context.workspace)
        writers = {
            writer
            for writer, run in runs.items()
            if run.start.lane == keys.lane(key.project) and workspace in (None, run.start.workspace)
        }
        if writers and listing.pins:
            raise RefusedError(f"session {key.session} is pinned, so nothing was deleted: unpin it first")
        if any(run.start.parent in writers for writer, run in runs.items() if writer not in writers):
            raise RefusedError(
                f"a container or another workspace has continued session {key.session}, "
                "so nothing was deleted: `agentstated rm` removes all of it"
            )
        thread.sessions.pop((context, key), None)
        if writers:
            target = remove.Target(removal.of_writers(listing, writers))
            remove.remove_sessions(context.archive, context.settings, [target], time.time())


async def _in_turn(key: Key, work: Callable[[SessionThread], T]) -> T:
    return await executor.result(executor.submit(key.session, work))
