"""Capturing a container or a folder once."""

import math
import os
import time
from contextlib import suppress

from msgspec.structs import replace

from agentstated.agents.registry import is_agent_process
from agentstated.capture.options import CaptureOptions
from agentstated.capture.result import CaptureResult
from agentstated.capture.scan.globs import Globs
from agentstated.errors import NoDaemonError, NotFoundError, RefusedError, UsageError
from agentstated.jobs.deadline import seconds_until
from agentstated.jobs.job import Job
from agentstated.jobs.requests import Sync
from agentstated.paths import within
from agentstated.runtimes import labels
from agentstated.runtimes.access import Access
from agentstated.runtimes.factory import open_runtime
from agentstated.runtimes.folder import FolderAccess, folder_container
from agentstated.state import late_start
from agentstated.state.ledger import Ledgers

_CLAIM_WAIT, _CLAIM_POLL = 60.0, 0.05


def sync_container(job: Job, reference: str) -> CaptureResult:
    """Like the other two, it returns only once the store has everything that the result lists."""
    with job.accounting():
        return _sync(
            job,
            job.attach(open_runtime(job.host, is_agent_process, job.settings.state_dir), reference),
        )


def sync_root(job: Job, root: str, workspace: str | None, worked_within: str | None = None) -> CaptureResult:
    """Treat a folder as a container's `/`. `worked_within` is a folder in it, as this host names it."""
    with job.accounting():
        folder = _existing(root)
        job.options = replace(job.options, root=folder, include=_with_own_directory(job.options, folder))
        if worked_within is not None:
            if not within(inner := _existing(worked_within), folder):
                raise UsageError(f"{worked_within} does not lie in {root}")
            job.options = replace(
                job.options, worked_within=os.path.normpath("/" + os.path.relpath(inner, folder))
            )
        return _sync(job, FolderAccess(folder, folder_container(folder, workspace, job.host)))


def import_sessions(job: Job, config_dir: str, workspace: str | None, match: str) -> CaptureResult:
    """Take the sessions of an agent's config directory on this host that fit a glob."""
    with job.accounting():
        folder = _existing(config_dir)
        job.options = replace(job.options, root="/", config_dir=folder, match=match, everything=False)
        return _sync(job, FolderAccess("/", folder_container(folder, workspace, job.host)))


def _existing(path: str) -> str:
    folder = os.path.realpath(os.path.expanduser(path))
    if not path or not os.path.isdir(folder):
        raise NotFoundError(f"there is no folder {path!r}: check the path")
    return folder


def _with_own_directory(options: CaptureOptions, root: str) -> tuple[str, ...]:
    """A job means its own directory by a relative glob, wherever its agent worked."""
    here = os.getcwd()
    if here == root or not within(here, root):
        return options.include
    return (*options.include, *Globs(options.include, "/" + os.path.relpath(here, root)).absolute)


def _sync(job: Job, access: Access) -> CaptureResult:
    """Take the container's claim, or else have the daemon that holds it do the reading."""
    container, began = access.container, time.monotonic()

    def keep_waiting() -> bool:
        if outcome := _ask_daemon_to_read(job, container.id):
            job.account.outcome = outcome
            return False
        read_by = job.deadline.read_by
        if time.monotonic() >= (began + _CLAIM_WAIT if math.isinf(read_by) else read_by):
            raise RefusedError(f"another agentstated is capturing {container.name}: try again when it ends")
        time.sleep(_CLAIM_POLL)
        return True

    with access:
        job.open_store(container.workspace.name)
        job.warn_of_unset(container)
        with Ledgers(job.destination.ledgers, container.id).claim(keep_waiting) as held:
            if held:
                notes = _note_missed_restore(job, access)
                job.store(job.capture(access, follow=False))
                if notes:
                    outcome = job.account.outcome
                    job.account.outcome = replace(outcome, notes=[*notes, *outcome.notes])
            else:
                job.flush_daemon()
    return job.account.outcome


def _note_missed_restore(job: Job, access: Access) -> list[str]:
    """With no daemon, a container runs without the restore that its label asks for. Returns what to say."""
    container, root = access.container, job.destination.ledgers
    if labels.RESTORE not in container.labels or labels.RUNNER in container.labels:
        return []
    from agentstated.restore import late, marker, on_start, receipts

    request, mount = on_start.wanted(container, job.settings), container.mount_of(marker.MARKER)
    # Another user's daemon may have restored it, which only the marker would show.
    is_marker_lost = mount is not None and mount.type == "tmpfs" and not container.is_live
    if not (request and request.asked) or container.state == "created" or is_marker_lost:
        return []
    if mount and mount.type == "tmpfs":
        access.found_state()
    if receipts.Receipt(root, container).is_valid(access.filesystem):
        return []
    if record := late.unrestored(root, container, request, Ledgers(root, container.id).sessions()):
        late_start.note(root, container.id, record)
    return [f"{container.name}: {late_start.UNRESTORED}"] if record else []


def _ask_daemon_to_read(job: Job, container: str) -> CaptureResult | None:
    destination, seconds = job.destination, seconds_until(job.deadline.read_by)
    request = Sync(destination.store.url, seconds, container, job.options, destination.codec.recipients)
    with suppress(NoDaemonError):
        return job.ask_daemon(request).outcome
    return None
