"""The life of a sidecar: restore, report ready, capture, and store the end.

Kubernetes starts the agent only once the sidecar is ready, and ends the sidecar only after the agent.
"""

import os
import signal
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import msgspec

from agentstated.archive.layout import unescape
from agentstated.errors import Error, Exit, RefusedError, StoreUnavailableError
from agentstated.fs.local import LocalFilesystem
from agentstated.jobs.job import Job
from agentstated.redact.env import live_secrets
from agentstated.restore import marker, on_start
from agentstated.restore.on_start import Fetched, Request
from agentstated.restore.receipts import Receipt
from agentstated.runtimes.container import Container
from agentstated.runtimes.events import EventKind
from agentstated.runtimes.sidecar import AGENT_PREFIX, SidecarAccess, VolumesFilesystem, sidecar_container
from agentstated.state.directory import make_private
from agentstated.state.ledger import Ledgers
from agentstated.units import format_size

_ENDING = (signal.SIGTERM, signal.SIGINT)


class Sidecar:
    def __init__(self, job: Job, root: str, ready_file: Path | None) -> None:
        self._job, self._root, self._ready_file = job, os.path.realpath(root), ready_file
        self._say = job.reporter.say

    def run(self, workspace: str, labels: Mapping[str, str]) -> int:
        """Returns the code to exit with. Until it is ready, a signal raises `KeyboardInterrupt`."""
        job = self._job
        for number in _ENDING:
            # A container's first process gets only the signals that it handles.
            signal.signal(number, signal.default_int_handler)
        if self._ready_file:
            self._ready_file.unlink(missing_ok=True)
        job.options = msgspec.structs.replace(
            job.options, root=self._root, secrets=_own_secrets() | job.options.secrets
        )
        with VolumesFilesystem.of_folder(self._root) as fs:
            make_private(state := Path(job.settings.state_dir))
            used = fs.stat(marker.MARKER) is not None
            container = sidecar_container(self._root, workspace, labels, state / "sidecar.json", used=used)
            job.open_store(container.workspace.name)
            ledgers = Ledgers(job.destination.ledgers, container.id)
            with ledgers.claim() as held, SidecarAccess(fs, container) as access:
                if not held:
                    raise RefusedError(f"another sidecar is running on {state}")
                job.warn_of_unset(container)
                if not (receipt := Receipt(job.destination.ledgers, container)).is_valid(fs):
                    self._check_store()
                    self._restore(container, fs)
                    receipt.keep(fs)
                return self._capture(access)

    def _check_store(self) -> None:
        """The spool goes with the pod, so no agent is started on a store that refuses us."""
        try:
            self._job.destination.check().result()
        except StoreUnavailableError as error:
            self._say(f"{error}; what is captured waits in the pod until the store is back")

    def _restore(self, container: Container, fs: LocalFilesystem) -> None:
        job, settings = self._job, self._job.settings
        try:
            fetched = Fetched(Request())
            if request := on_start.wanted(container, settings):
                fetched = on_start.fetch(job.destination.archive, container, request, settings)
            for session, point in fetched.heads:
                # The agent's /etc/passwd is out of sight, so its home is the recorded one unless we are told.
                home = unescape(session.state(point).layout.home)
                container = replace(container, env={"HOME": home, **container.env})
            notes = on_start.apply(settings, fetched, container, fs)
        except Error:
            self._say("the restore failed, so the agent is not started")
            raise
        for line in (*notes, *(f"restored {session.id}" for session, _ in fetched.heads)):
            self._say(line)

    def _capture(self, access: SidecarAccess) -> int:
        job = self._job

        def end(*_: object) -> None:
            job.deadline.start()
            access.notify(EventKind.EXITED)
            signal.signal(signal.SIGINT, signal.default_int_handler)

        for number in _ENDING:
            signal.signal(number, end)
        if self._ready_file:
            self._ready_file.touch()
        self._say("ready")
        with job.accounting():
            job.store(job.capture(access, follow=True))
        job.warn_of_losses()
        for session in job.account.outcome.sessions:
            self._say(f"stored {session.id}: {session.files} files, {format_size(session.size)}")
        return Exit.OK if job.account.outcome.complete else Exit.PARTIAL


def _own_secrets() -> dict[str, str]:
    """Those without the agent's prefix are masked too, but a restore never writes them in place of a mask."""
    own = {name: value for name, value in os.environ.items() if not name.startswith(AGENT_PREFIX)}
    secrets: dict[str, str] = {}
    for place, (value, name) in enumerate(live_secrets(own).items()):
        # One variable, such as a URL, may hold several.
        secrets[f"{name}_{place}" if name in secrets else name] = os.fsdecode(value)
    return secrets
