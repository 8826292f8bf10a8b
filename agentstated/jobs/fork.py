"""Forking a session within its store, for the command and the Python API alike."""

from collections.abc import Iterator

from agentstated import config
from agentstated.agents.timeline import Moment
from agentstated.archive.session import Session
from agentstated.archive.sink import StoreSink
from agentstated.errors import UsageError
from agentstated.restore.fork import fork
from agentstated.settings import Settings
from agentstated.spool.overlay import for_writing, open_archive

MOST = 1000


def source_workspace(
    settings: Settings, reference: str, source: str | None, target: str | None
) -> str | None:
    """Unless a source is named, `latest` is that of the forks' own workspace, if it has one."""
    if reference == "latest" and source is None and target and open_archive(settings).latest(target):
        return target
    return source


def make_forks(
    settings: Settings, session: Session, moment: Moment, workspace: str | None, count: int
) -> Iterator[str]:
    """The id of each new session, once the store has all of it."""
    if not 1 <= count <= MOST:
        raise UsageError(f"the count of forks is a number from 1 to {MOST:,}, not {count}")
    sink = StoreSink(for_writing(session.objects.store, settings))
    return fork(session, moment, sink, config.host_id(settings), workspace, count)
