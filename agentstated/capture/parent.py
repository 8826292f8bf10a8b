"""From a session found in a container to a recorder that continues the right checkpoint."""

import contextlib
import time

from agentstated.archive.layout import escape
from agentstated.archive.names import Point
from agentstated.archive.parallel import ahead
from agentstated.archive.records import Provenance
from agentstated.archive.session import Session
from agentstated.archive.state import State
from agentstated.capture import parent_search
from agentstated.capture.checkpointer import ORIGIN, Checkpointer
from agentstated.errors import DamagedError, DecryptionError, Error
from agentstated.fs.base import Filesystem
from agentstated.redact import known_secrets
from agentstated.runtimes.container import Container
from agentstated.saver.pieces import MaskedFile
from agentstated.spool.destination import Destination
from agentstated.state.ledger import UNKNOWN, Entries, Ledgers

# Capture goes ahead without the store after this long. A reader then works out how the two writers relate.
PATIENCE = 3.0


def provenance(container: Container, host: str) -> Provenance:
    texts = (
        container.workspace.name,
        container.id[:12],
        container.name,
        container.image,
        container.user,
        container.workdir,
    )
    # A header goes with every append, so nothing in it may be long.
    return Provenance(host, texts[0], *(escape(text[:200]) for text in texts[1:]))


def left_open(pipeline: Destination, ledgers: Ledgers, session: str) -> Entries | None:
    """What a closing checkpoint may follow, for a container whose end cannot be read. A restore's will do.

    It takes the store to tell: one must neither follow a lost checkpoint, nor outdate a successor's.
    """
    losses = pipeline.spool.losses_of(session)
    entries, stored = ledgers.load(session), pipeline.archive.session(session)
    point = entries.state.point if entries else None
    if entries and point and (header := entries.state.header):
        if entries.restored:
            return entries
        if point.closed or not ledgers.container.startswith(header.provenance.container):
            return None
    if not (
        entries
        and point
        and parent_search.stands(stored, point, parent_search.holders(entries.state), last=True)
    ):
        state, disowned = end_of(stored, ledgers.container), ledgers.disowned(session)
        entries = Entries(state or State(), started_ns=entries.started_ns if entries else 0, updates=None)
        point = (
            entries.state.point if state and state.point and (disowned or not state.point.closed) else None
        )
    is_head = point and any(branch.head.id == point.id for branch in stored.branches)
    if pipeline.spool.losses_of(session) != losses:
        return left_open(pipeline, ledgers, session)
    if is_head:
        return entries
    if ledgers.disowned(session):
        ledgers.drop(session)
    return None


def end_of(session: Session, container: str) -> State | None:
    """The last state that a container stored, for when no ledger tells."""

    def is_its(point: Point) -> Point | None:
        with contextlib.suppress(DamagedError, DecryptionError):
            return point if session.header(point).provenance.container == container[:12] else None
        return None

    runs = sorted(session.lineage.runs.values(), key=lambda run: (-run.modified, -run.last.sequence))
    for point in filter(None, ahead(is_its, [run.last for run in runs if not run.start.lane])):
        with contextlib.suppress(DamagedError, DecryptionError):
            return session.state(point)
    return None


class Opening:
    def __init__(
        self, pipeline: Destination, ledgers: Ledgers, container: Container, session: str, *, trust: bool
    ) -> None:
        """Without `trust`, the ledger's checkpoint is known to be lost."""
        self._pipeline, self._ledgers, self._session = pipeline, ledgers, session
        self._provenance = provenance(container, pipeline.host)
        self._losses = pipeline.spool.losses_of(session)
        if not trust:
            ledgers.disown(session)
        self.entries = ledgers.load(session)
        self._trusted = self.entries if trust and self.entries and self.entries.state.point else None
        self.began = time.monotonic()
        self.answer = pipeline.background(self._look_up)

    def _look_up(self) -> parent_search.Bases:
        stored, ours = self._pipeline.archive.session(self._session), self._provenance
        found = parent_search.look_up(stored, self._trusted, ours.workspace)
        seen = [state.header.provenance.container for state in (*found.heads, *found.earlier) if state.header]
        # If the session has long since moved on, this container's old files must not pass for the newest.
        unsure = not found.confirmed and ours.container not in seen and len(stored.lineage.runs) > len(seen)
        if unsure and (own := end_of(stored, ours.container)):
            found.earlier.append(own)
        return found

    @property
    def ready(self) -> bool:
        waited = time.monotonic() - self.began
        return self.answer.done() or waited >= PATIENCE or self._pipeline.uploader.error is not None

    @property
    def checked(self) -> bool:
        return self.answer.done() and self.answer.exception() is None

    def recall_secrets(self, fs: Filesystem, secrets: known_secrets.KnownSecrets) -> None:
        """Find again the secrets that were masked before, in case their process has gone."""
        entries = self.entries
        for name, samples in entries.samples.items() if entries else ():
            for stored, offset, length, check in samples:
                assert entries
                with (
                    contextlib.suppress(OSError, DamagedError),
                    fs.open(entries.state.layout.absolute(stored)) as file,
                ):
                    if known_secrets.check(secret := file.read(offset, length)) == check:
                        secrets.learn({secret: name})

    def recorder(
        self, fs: Filesystem, secrets: known_secrets.KnownSecrets, transcript: str | None
    ) -> Checkpointer:
        try:
            found = self.answer.result(0)
        except (Error, TimeoutError):
            found = parent_search.Bases(confirmed=True)
        entries, succeeds = self._trusted, False
        if entries and found.confirmed:
            succeeds, entries.restored = not entries.restored, None
        else:
            entries = self._rebased(self._base(found, fs, secrets, transcript))
        recorder = Checkpointer(
            self._pipeline, self._ledgers, self._session, entries, self._provenance, succeeds=succeeds
        )
        # The base may be among what the spool has lost since the question was asked.
        recorder.sink.losses = self._losses
        return recorder

    def _base(
        self,
        found: parent_search.Bases,
        fs: Filesystem,
        secrets: known_secrets.KnownSecrets,
        transcript: str | None,
    ) -> State:
        if transcript and (found.heads or found.earlier):
            with contextlib.suppress(OSError), fs.open(transcript) as file:
                view = MaskedFile(file, transcript, "transcript", secrets.masker)
                return parent_search.choose(found, self._session, self._provenance, view.read)
        return parent_search.choose(found, self._session, self._provenance, lambda offset, size: b"")

    def _rebased(self, state: State) -> Entries:
        """Every file is compared afresh. One that this container wrote or had, and now lacks, was deleted."""
        ours, old = self._provenance.container[:ORIGIN], self.entries or Entries(State())
        had = [path for path, entry in state.files.items() if entry.origin == ours or path in old.stats]
        if state.header and state.header.provenance.container == self._provenance.container:
            had += state.skipped
        return Entries(state, dict.fromkeys(had, UNKNOWN), old.samples, old.started_ns)
