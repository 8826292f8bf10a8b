"""The Python API, as docs/python-api.md describes it.

Like the command line it stands above every layer, and nothing in the package imports it.
"""

import heapq
import io
import os
import warnings
from collections.abc import Collection, Iterator, Mapping
from datetime import datetime
from functools import cache

from agentstated import config
from agentstated.agents.events import Event
from agentstated.agents.timeline import Moment, find_moment
from agentstated.archive.content import StoredFile
from agentstated.archive.records import KINDS, Kind
from agentstated.archive.session import Session
from agentstated.archive.state import State
from agentstated.errors import ThinnedError, UsageError
from agentstated.paths import absolute
from agentstated.restore.options import RestoreOptions, RestoreReport
from agentstated.review import files
from agentstated.review.catalog import Catalog, Row
from agentstated.review.conversation import Conversation, ModelUse
from agentstated.review.files import File
from agentstated.spool.lookup import one_store
from agentstated.spool.overlay import open_archive
from agentstated.state.endings import Ending, SessionEnd

__all__ = [
    "Ending",
    "Event",
    "File",
    "ModelUse",
    "Reader",
    "RestoreReport",
    "Row",
    "SessionEnd",
    "SessionView",
]


class Reader:
    """The sessions of one store, or of every tenant's. What is not given comes from the settings."""

    def __init__(self, store: str | None = None, *, state_dir: str | None = None) -> None:
        given = {"store": store, "state_dir": state_dir}
        self._settings = config.load(None, {name: value for name, value in given.items() if value})
        self._archive = cache(open_archive)
        for each in self._settings.stores():
            self._archive(each)

    def sessions(
        self,
        *,
        workspace: str | None = None,
        tags: Mapping[str, str] | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
        limit: int | None = None,
    ) -> list[Row]:
        """Newest first."""
        catalogs = (Catalog(self._archive(each), each) for each in self._settings.stores(workspace))
        found = [each.rows(workspace, tags, _seconds(since), _seconds(until), limit) for each in catalogs]
        return list(heapq.merge(*found, key=lambda row: (row.time, row.id), reverse=True))[:limit]

    def session(
        self,
        reference: str,
        *,
        at: int | str | datetime | None = None,
        branch: str | None = None,
        workspace: str | None = None,
    ) -> "SessionView":
        """A session by id, unique prefix or "latest", as of its head, a checkpoint or a time."""
        session = self._archive(one_store(self._settings, [workspace], [reference])).find(
            reference, workspace
        )
        point = session.at(None if at is None else str(at), branch, workspace)
        return SessionView(session, session.state(point))

    def wait(self, container: str, *, timeout: float | None = None) -> Ending:
        """Return once a container has ended and the store has its end. It may be gone already."""
        from agentstated.jobs.wait import wait

        return wait(self._settings, container, timeout)

    def restore(
        self,
        reference: str,
        container: str | None = None,
        *,
        to: str | os.PathLike[str] | None = None,
        at: int | str | datetime | None = None,
        before: int | str | None = None,
        branch: str | None = None,
        workspace: str | None = None,
        only: Collection[Kind] = KINDS,
        force: bool = False,
        dry_run: bool = False,
        unseal: bool = False,
        workdir: str = "",
        user: str = "",
    ) -> RestoreReport:
        """Into a container, or into the folder `to`. Check the report's `partial`."""
        from agentstated.jobs.target import Target
        from agentstated.restore.restorer import restore

        folder = None if to is None else os.fspath(to)
        if bool(container) == bool(folder):
            raise UsageError("name either a container, or a folder with `to`")
        if not set(only) <= set(KINDS):
            raise UsageError(f"`only` takes a collection of some of {', '.join(KINDS)}")
        if workdir and not absolute(workdir):
            raise UsageError(f"`workdir` takes an absolute path in the target, not {workdir!r}")
        settings = one_store(self._settings, [workspace], [reference], container=container)
        target = Target(settings, container, folder, workspace)
        session = self._archive(settings).find(reference, target.workspace)
        moment = _moment(session, at, before, branch, target.workspace)
        options = RestoreOptions(
            force, dry_run, frozenset(only), unseal=unseal, workdir=absolute(workdir) or "", user=user
        )
        with target.open(options) as into:
            return restore(settings, session, moment, into.container, into.fs, into.options, None, into.image)

    def fork(
        self,
        reference: str,
        *,
        at: int | str | datetime | None = None,
        before: int | str | None = None,
        branch: str | None = None,
        workspace: str | None = None,
        from_workspace: str | None = None,
        count: int = 1,
    ) -> list[str]:
        """The ids of new sessions, in `workspace` or the session's own. It warns if they are not exact."""
        from agentstated.jobs.fork import make_forks, source_workspace

        settings = one_store(self._settings, [workspace, from_workspace], [reference])
        source = source_workspace(settings, reference, from_workspace, workspace)
        session = self._archive(settings).find(reference, source)
        moment = _moment(session, at, before, branch, source)
        for doubt in moment.doubts:
            warnings.warn(doubt, stacklevel=2)
        return list(make_forks(settings, session, moment, workspace, count))


class SessionView:
    """A session as of one checkpoint."""

    def __init__(self, session: Session, state: State) -> None:
        self._session, self._state = session, state
        self.id = session.id
        self.checkpoint = state.point.sequence if state.point else 0

    def events(
        self,
        *,
        start: str | None = None,
        before: str | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
        limit: int | None = None,
        tail: int | None = None,
    ) -> Iterator[Event]:
        """`start` and `before` take an event's `position`."""
        return Conversation(self._session, self._state).events(
            start=start, before=before, since=_seconds(since), until=_seconds(until), limit=limit, tail=tail
        )

    def usage(self) -> list[ModelUse]:
        return Conversation(self._session, self._state).usage()

    def files(self) -> list[File]:
        return files.listing(self._state)

    def open(self, path: str) -> io.BufferedReader:
        """A seekable file that fetches only what is read. The path may start at the working directory."""
        _, entry = files.locate(self._state, path)
        if entry.type != "file":
            raise UsageError(f"{path} is a folder or a symlink: `files()` describes it")
        if self._state.thinned(entry):
            raise ThinnedError(f"prune has thinned out this version of {path}: try a later checkpoint")
        return io.BufferedReader(_Bytes(self._session.file(self._state, entry)))


class _Bytes(io.RawIOBase):
    def __init__(self, file: StoredFile) -> None:
        self._file, self._offset = file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        offset += {io.SEEK_SET: 0, io.SEEK_CUR: self._offset, io.SEEK_END: self._file.entry.size}[whence]
        if offset < 0:
            raise ValueError("cannot seek to before the start of a file")
        self._offset = offset
        return offset

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        data = self._file.read(self._offset, len(buffer))
        buffer[: len(data)] = data
        self._offset += len(data)
        return len(data)

    def readall(self) -> bytes:
        data = b"".join(self._file.chunks(self._offset))
        self._offset += len(data)
        return data


def _moment(
    session: Session, at: object, before: object, branch: str | None, workspace: str | None
) -> Moment:
    when, call = (None if value is None else str(value) for value in (at, before))
    return find_moment(session, when, call, branch, workspace)


def _seconds(moment: datetime | None) -> float | None:
    return moment.timestamp() if moment else None
