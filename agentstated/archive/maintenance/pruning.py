"""One run of the retention policy: inspect the store, plan, then act."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, TypeVar

from agentstated.archive import names
from agentstated.archive.archive import Archive
from agentstated.archive.maintenance import inventory, removal, retention, thinning
from agentstated.archive.maintenance.inventory import RetentionUnit, SessionListing
from agentstated.archive.maintenance.removal import Deletion, Remover
from agentstated.archive.maintenance.retention import Removal, Thinning
from agentstated.archive.parallel import ahead
from agentstated.errors import (
    DamagedError,
    DecryptionError,
    NewerFormatError,
    NotFoundError,
    StoreError,
    StoreUnavailableError,
)
from agentstated.settings import RetentionSettings
from agentstated.units import format_duration, format_size

_REMOVALS_AT_ONCE = 8

T = TypeVar("T")


@dataclass(frozen=True)
class Action:
    session: str
    action: Literal["remove", "remove-branch", "thin", "drop-files", "clean"]
    reason: str
    objects: int
    # Stored bytes; for `thin` and `drop-files`, the bytes of content before compression.
    size: int


@dataclass
class PruneReport:
    dry_run: bool
    actions: list[Action] = field(default_factory=list)
    # By session, why it was left alone: it is damaged, or in a newer format.
    failed: dict[str, str] = field(default_factory=dict)
    # By session, why this host cannot thin it.
    unthinned: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    hints_expired: int = 0

    def add(self, other: "PruneReport") -> None:
        """Take in the report on another store."""
        self.actions += other.actions
        self.failed |= other.failed
        self.unthinned |= other.unthinned
        self.notes += other.notes
        self.hints_expired += other.hints_expired


@dataclass(frozen=True)
class _Inspection:
    session: str
    exists: bool = True
    units: list[RetentionUnit] = field(default_factory=list)
    retains: dict[str, float] = field(default_factory=dict)
    dead: set[str] = field(default_factory=set)
    leftovers: Deletion | None = None
    # The mark to write, so that later runs pass this session by.
    settled: str | None = None
    spoken: dict[str, float] = field(default_factory=dict)


def prune(
    archive: Archive,
    policy: RetentionSettings,
    host: str,
    *,
    dry_run: bool = False,
    now: float | None = None,
    spooled: Callable[[str], bool] = lambda _: False,
    workspace: str | None = None,
) -> PruneReport:
    """Raises `StoreError` if the store fails or denies deletes. A session's own trouble is in the report.

    `spooled` tells whether more of a session is on its way, which makes it live whatever the store shows.
    With a `workspace`, the rest of the store is left alone, and does not count towards `max_size`.
    """
    report = PruneReport(dry_run)
    # Hints are listed first: they are stored after what they tell of, so none of these is too early.
    hints = removal.all_hints(archive.store)
    if not hints and next(archive.store.objects(names.SESSIONS, limit=1), None) is None:
        return report
    pruner = _Pruner(archive, policy, _clock(archive, report) if now is None else now, report, spooled)
    listings = inventory.list_store(archive)
    if workspace is not None:
        listings = (listing for listing in listings if pruner.concerns(listing, workspace))
    inspections = list(ahead(pruner.inspect, listings))
    units = [unit for inspection in inspections for unit in inspection.units]
    if workspace is not None:
        key, sessions = names.workspace_key(workspace), {inspection.session for inspection in inspections}
        units = [unit for unit in units if unit.workspace == key]
        hints = [hint for hint in hints if hint.session in sessions]
    retains = {key: retain for inspection in inspections for key, retain in inspection.retains.items()}
    spoken = {key: moment for inspection in inspections for key, moment in inspection.spoken.items()}
    plan = retention.plan(units, retains, spoken, policy, host, pruner.now)
    if plan.excess:
        report.notes.append(
            f"live, pinned and retained sessions leave the store {format_size(plan.excess)} over max_size"
        )

    # Removals come first, because thinning needs room.
    present = {inspection.session: inspection.dead for inspection in inspections if inspection.exists}
    report.actions += ahead(
        pruner.clean, [inspection.leftovers for inspection in inspections if inspection.leftovers]
    )
    for chosen, action in zip(
        plan.removals, ahead(pruner.remove, plan.removals, _REMOVALS_AT_ONCE), strict=True
    ):
        if action:
            report.actions.append(action)
            present[action.session] |= chosen.unit.writers
    report.actions += filter(None, map(pruner.thin, plan.thinnings))

    stale = removal.stale_hints(hints, present, pruner.now)
    report.hints_expired = len(stale)
    if not dry_run:
        touched = {action.session for action in report.actions}
        marks = [
            inspection.settled
            for inspection in inspections
            if inspection.settled and inspection.session not in touched
        ]
        list(ahead(lambda key: archive.store.put(key, b""), marks))
        if stale:
            archive.store.delete(stale)
    return report


def _clock(archive: Archive, report: PruneReport) -> float:
    try:
        return inventory.store_time(archive.store)
    except StoreError as error:
        if not report.dry_run or isinstance(error, StoreUnavailableError):
            raise
        report.notes.append("the store takes no writes from here, so ages are by this host's clock")
        return time.time()


class _Pruner:
    def __init__(
        self,
        archive: Archive,
        policy: RetentionSettings,
        now: float,
        report: PruneReport,
        spooled: Callable[[str], bool],
    ) -> None:
        self.now, self._spooled = now, spooled
        self._archive, self._policy, self._report = archive, policy, report
        self._remover = Remover(archive.store, now)

    def concerns(self, listing: SessionListing, workspace: str) -> bool:
        return bool(self._guarded(listing, lambda: listing.written_by(workspace)))

    def inspect(self, listing: SessionListing) -> _Inspection:
        if listing.settled_mark in listing.times and not retention.has_limits(self._policy):
            return _Inspection(listing.id)
        return self._guarded(listing, lambda: self._inspect(listing)) or _Inspection(listing.id)

    def _inspect(self, listing: SessionListing) -> _Inspection:
        deletion = removal.of_leftovers(listing, self.now)
        leftovers = deletion if deletion.names else None
        session = listing.session
        if listing.emptied or not session.exists:
            return _Inspection(listing.id, exists=False, leftovers=leftovers)
        # It raises if a writer's start is missing, when nobody can tell whose the rest is.
        session.branch()
        known = listing.settled_mark in listing.times
        asked = [unit for unit in listing.units if not known and not retention.protected(unit, self.now)]
        found = {retention.head_key(unit): session.objects.envelope(unit.head).retain for unit in asked}
        retains = {key: retain for key, retain in found.items() if retain is not None}
        strays = any(n.endswith(names.KEPT) and n not in session.objects.pruned.packs for n in listing.times)
        busy = known or retains or leftovers or strays or session.dead
        settled = not busy and all(retention.settled(unit, self._policy, self.now) for unit in listing.units)
        mark = session.objects.prefix + listing.settled_mark if settled else None
        ordered = listing.units if retention.goes_by_order(self._policy) else []
        spoken = {retention.head_key(unit): session.spoken(unit.head.writer) for unit in ordered}
        return _Inspection(
            listing.id, True, listing.units, retains, set(session.dead), leftovers, mark, spoken
        )

    def clean(self, deletion: Deletion) -> Action:
        self._delete(deletion)
        return Action(deletion.session, "clean", "left over", len(deletion.names), deletion.size)

    def remove(self, chosen: Removal) -> Action | None:
        unit = chosen.unit

        def act(listing: SessionListing) -> Action:
            self._delete(deletion := removal.of_writers(listing, unit.writers))
            action: Literal["remove", "remove-branch"] = "remove-branch" if unit.foreign else "remove"
            return Action(unit.session, action, chosen.reason, len(deletion.names), deletion.size)

        return self._if_unchanged(unit, act)

    def thin(self, chosen: Thinning) -> Action | None:
        if not self._archive.codec.reads_own_blocks:
            self._report.unthinned[chosen.unit.session] = "this host holds only public keys"
            return None
        return self._if_unchanged(chosen.unit, lambda listing: self._thin(listing, chosen))

    def _thin(self, listing: SessionListing, chosen: Thinning) -> Action | None:
        plan = thinning.plan_thinning(listing, chosen)
        if not self._report.dry_run and not self._roll_up(listing, chosen, plan):
            return None
        if not plan.obsolete:
            return None
        if chosen.all_files:
            reason = f"files_max_age of {format_duration(self._policy.files_max_age or 0)}"
            return Action(listing.id, "drop-files", reason, len(plan.obsolete), plan.dropped)
        reason = f"thin_after of {format_duration(self._policy.thin_after)}"
        return Action(listing.id, "thin", reason, len(plan.obsolete), plan.dropped)

    def _roll_up(self, listing: SessionListing, chosen: Thinning, plan: thinning.ThinningPlan) -> bool:
        """False if someone else's write stopped it."""
        if plan.obsolete:
            self._remover.check(listing.id)
        written = {}
        for name, replaced in thinning.roll_up(self._archive, listing, chosen, plan):
            self._delete(Deletion(listing.id, frozenset(), tuple(replaced), 0))
            written[name] = len(replaced)
        if finished := sum(written.values()) == len(plan.obsolete):
            self._archive.store.put(listing.session.objects.prefix + chosen.mark(written), b"")
        return finished

    def _delete(self, deletion: Deletion) -> None:
        if not self._report.dry_run:
            self._remover.delete(deletion)

    def _if_unchanged(self, unit: RetentionUnit, act: Callable[[SessionListing], T]) -> T | None:
        """The inspection may be hours old, and the session resumed or pinned since."""
        # The spool comes first: an object leaves it only once the store lists it.
        if self._spooled(unit.session):
            return None
        listing = inventory.list_session(self._archive, unit.session)

        def checked() -> T | None:
            same = (
                (fresh.writers, fresh.head, fresh.written) == (unit.writers, unit.head, unit.written)
                for fresh in listing.units
            )
            return act(listing) if not listing.pins and any(same) else None

        return self._guarded(listing, checked)

    def _guarded(self, listing: SessionListing, work: Callable[[], T]) -> T | None:
        try:
            return work()
        except DecryptionError as error:
            self._report.unthinned[listing.id] = str(error)
        except (DamagedError, NewerFormatError, NotFoundError) as error:
            # If objects have gone since the listing, another pruner is at work, and that is no damage.
            if listing.times.keys() <= inventory.list_session(self._archive, listing.id).times.keys():
                self._report.failed[listing.id] = str(error)
        return None
