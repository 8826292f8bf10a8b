"""What a caller may ask of a restore, and what it is told afterwards."""

from dataclasses import dataclass

from msgspec import Struct, field

from agentstated.archive.layout import Layout
from agentstated.archive.records import KINDS, Kind


@dataclass(frozen=True)
class RestoreOptions:
    force: bool = False
    dry_run: bool = False
    only: frozenset[Kind] = frozenset(KINDS)
    # Stored paths to pass over, whether files or deletions.
    omit: frozenset[str] = frozenset()
    # Bring back the agent's set-up along with the memory.
    setup: bool = True
    # Open the seals of every workspace, and not only those of the target's.
    unseal: bool = False
    # The target is this host: write only into `workdir`, and into the session's own places under the home.
    here: bool = False
    # Overwrite and delete nothing but the image's own memory files, and write neither into a bind mount nor
    # into a volume that holds state.
    additive: bool = False
    # `RestoreReport.filled_volumes` of the additive restores just before this one: their state is our own.
    filled_volumes: frozenset[str] = frozenset()
    # `RestoreReport.inherited` of those restores. A longer version may take the place of such a file.
    inherited: frozenset[str] = frozenset()
    # The time given to the newest of the agent's own files, by which it orders sessions. Zero is now.
    touched_ns: int = 0
    # The container's capture begins only once this restore is over.
    before_capture: bool = False
    workdir: str = ""
    # As for `docker run --user`.
    user: str = ""
    home: str = ""


class RestoreReport(Struct):
    """Paths are the target's. The maps give a reason for each path. A dry run reports what would be."""

    session: str
    checkpoint: str
    layout: Layout
    dry_run: bool = False
    # The name of the agent whose session it is.
    agent: str = ""
    # Whether the main transcript is in place.
    resumable: bool = False
    written: list[str] = field(default_factory=list)
    size: int = 0
    deleted: list[str] = field(default_factory=list)
    unchanged: int = 0
    # The target's own version stays, and the stored one was not restored.
    conflicts: dict[str, str] = field(default_factory=dict)
    failed: dict[str, str] = field(default_factory=dict)
    thinned: list[str] = field(default_factory=list)
    # Changed after the moment that was restored, and not put back.
    not_undone: dict[str, str] = field(default_factory=dict)
    # Why the files may not be exactly those of the moment that was asked for.
    doubts: list[str] = field(default_factory=list)
    # Git repositories that lack something after the restore.
    broken: dict[str, str] = field(default_factory=dict)
    # Not written, by a rule rather than a fault.
    left: dict[str, str] = field(default_factory=dict)
    # Written with `*` in place of these credentials.
    masked: dict[str, tuple[str, ...]] = field(default_factory=dict)
    # Those of them that are working files in a target where the agent will go on working.
    masked_work: list[str] = field(default_factory=list)
    # The checkpoint holds an older version of these than its conversation had seen.
    lagging: list[str] = field(default_factory=list)
    # Written with the right bytes, but without their holes, hard links or setuid bit.
    inexact: dict[str, str] = field(default_factory=dict)
    # Never stored.
    skipped: dict[str, str] = field(default_factory=dict)
    # Why the stored session may lack something. Empty if it is complete.
    gaps: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    # The files of the agent's set-up that were written.
    setup: list[str] = field(default_factory=list)
    # What the user must still do, such as log in.
    todo: list[str] = field(default_factory=list)
    # The branch that the checkpoint is on.
    branch: str = ""
    other_branches: list[str] = field(default_factory=list)
    # What `force` replaced, and the branch that now holds it.
    forced: list[str] = field(default_factory=list)
    saved_branch: str = ""
    filled_volumes: frozenset[str] = frozenset()
    # The transcripts of other sessions, of which it wrote only the start.
    inherited: frozenset[str] = frozenset()

    @property
    def partial(self) -> bool:
        """Whether the target does not hold the moment that was asked for."""
        missing = self.conflicts or self.failed or self.thinned or self.broken
        return bool(missing or self.masked_work or self.not_undone or self.doubts)
