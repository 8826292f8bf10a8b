"""One run of the retention policy: survey the store, plan, then act."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, TypeVar

from agentstated.archive import names
from agentstated.archive.archive import Archive
from agentstated.archive.maintenance import inventory, removal, retention, thinning
from agentstated.archive.maintenance.inventory import Holding, Part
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
class Report:
    dry_run: bool
    actions: list[Action] = field(default_factory=list)
    # By session, why it was left alone: it is damaged, or in a newer format.
    failed: dict[str, str] = field(default_factory=dict)
    # By session, why this host cannot thin it.
    unthinned: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    hints_expired: int = 0


@dataclass(frozen=True)
class _Survey:
    session: str
    exists: bool = True
    parts: list[Part] = field(default_factory=list)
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
) -> Report:
    """Raises `StoreError` if the store fails or denies deletes. A session's own trouble is in the report.

    `spooled` tells whether more of a session is on its way, which makes it live whatever the store shows.
    """
    report = Report(dry_run)
    # Hints are listed first: they are stored after what they tell of, so none of these is too early.
    hints = removal.all_hints(archive.store)
    if not hints and next(archive.store.objects(names.SESSIONS, limit=1), None) is None:
        return report
    run = _Run(archive, policy, _clock(archive, report) if now is None else now, report, spooled)
    surveys = list(ahead(run.survey, inventory.holdings(archive)))
    parts = [part for survey in surveys for part in survey.parts]
    retains = {key: retain for survey in surveys for key, retain in survey.retains.items()}
    spoken = {key: moment for survey in surveys for key, moment in survey.spoken.items()}
    plan = retention.plan(parts, retains, spoken, policy, host, run.now)
    if plan.excess:
        report.notes.append(
            f"live, pinned and retained sessions leave the store {format_size(plan.excess)} over max_size"
        )

    # Removals come first, because thinning needs room.
    present = {survey.session: survey.dead for survey in surveys if survey.exists}
    report.actions += ahead(run.clean, [survey.leftovers for survey in surveys if survey.leftovers])
    for chosen, action in zip(
        plan.removals, ahead(run.remove, plan.removals, _REMOVALS_AT_ONCE), strict=True
    ):
        if action:
            report.actions.append(action)
            present[action.session] |= chosen.part.writers
    report.actions += filter(None, map(run.thin, plan.thinnings))

    stale = removal.stale_hints(hints, present, run.now)
    report.hints_expired = len(stale)
    if not dry_run:
        touched = {action.session for action in report.actions}
        marks = [survey.settled for survey in surveys if survey.settled and survey.session not in touched]
        list(ahead(lambda key: archive.store.put(key, b""), marks))
        if stale:
            archive.store.delete(stale)
    return report


def _clock(archive: Archive, report: Report) -> float:
    try:
        return inventory.store_time(archive.store)
    except StoreError as error:
        if not report.dry_run or isinstance(error, StoreUnavailableError):
            raise
        report.notes.append("the store takes no writes from here, so ages are by this host's clock")
        return time.time()


class _Run:
    def __init__(
        self,
        archive: Archive,
        policy: RetentionSettings,
        now: float,
        report: Report,
        spooled: Callable[[str], bool],
    ) -> None:
        self.now, self._spooled = now, spooled
        self._archive, self._policy, self._report = archive, policy, report
        self._remover = Remover(archive.store, now)

    def survey(self, holding: Holding) -> _Survey:
        if holding.settled_mark in holding.times and not retention.has_limits(self._policy):
            return _Survey(holding.id)
        return self._guarded(holding, lambda: self._survey(holding)) or _Survey(holding.id)

    def _survey(self, holding: Holding) -> _Survey:
        deletion = removal.of_leftovers(holding, self.now)
        leftovers = deletion if deletion.names else None
        session = holding.session
        if holding.emptied or not session.exists:
            return _Survey(holding.id, exists=False, leftovers=leftovers)
        # It raises if a writer's start is missing, when nobody can tell whose the rest is.
        session.branch()
        known = holding.settled_mark in holding.times
        asked = [part for part in holding.parts if not known and not retention.protected(part, self.now)]
        found = {retention.head_key(part): session.objects.envelope(part.head).retain for part in asked}
        retains = {key: retain for key, retain in found.items() if retain is not None}
        strays = any(n.endswith(names.KEPT) and n not in session.objects.pruned.packs for n in holding.times)
        busy = known or retains or leftovers or strays or session.dead
        settled = not busy and all(retention.settled(part, self._policy, self.now) for part in holding.parts)
        mark = session.objects.prefix + holding.settled_mark if settled else None
        ordered = holding.parts if retention.goes_by_order(self._policy) else []
        spoken = {retention.head_key(part): session.spoken(part.head.writer) for part in ordered}
        return _Survey(holding.id, True, holding.parts, retains, set(session.dead), leftovers, mark, spoken)

    def clean(self, deletion: Deletion) -> Action:
        self._delete(deletion)
        return Action(deletion.session, "clean", "left over", len(deletion.names), deletion.size)

    def remove(self, chosen: Removal) -> Action | None:
        part = chosen.part

        def act(holding: Holding) -> Action:
            self._delete(deletion := removal.of_writers(holding, part.writers))
            action: Literal["remove", "remove-branch"] = "remove-branch" if part.foreign else "remove"
            return Action(part.session, action, chosen.reason, len(deletion.names), deletion.size)

        return self._if_unchanged(part, act)

    def thin(self, chosen: Thinning) -> Action | None:
        if not self._archive.codec.reads_own_blocks:
            self._report.unthinned[chosen.part.session] = "this host holds only public keys"
            return None
        return self._if_unchanged(chosen.part, lambda holding: self._thin(holding, chosen))

    def _thin(self, holding: Holding, chosen: Thinning) -> Action | None:
        cut = thinning.measure(holding, chosen)
        if not self._report.dry_run and not self._roll_up(holding, chosen, cut):
            return None
        if not cut.doomed:
            return None
        if chosen.all_files:
            reason = f"files_max_age of {format_duration(self._policy.files_max_age or 0)}"
            return Action(holding.id, "drop-files", reason, len(cut.doomed), cut.dropped)
        reason = f"thin_after of {format_duration(self._policy.thin_after)}"
        return Action(holding.id, "thin", reason, len(cut.doomed), cut.dropped)

    def _roll_up(self, holding: Holding, chosen: Thinning, cut: thinning.Cut) -> bool:
        """False if someone else's write stopped it."""
        if cut.doomed:
            self._remover.check(holding.id)
        written = {}
        for name, replaced in thinning.roll_up(self._archive, holding, chosen, cut):
            self._delete(Deletion(holding.id, frozenset(), tuple(replaced), 0))
            written[name] = len(replaced)
        if finished := sum(written.values()) == len(cut.doomed):
            self._archive.store.put(holding.session.objects.prefix + chosen.mark(written), b"")
        return finished

    def _delete(self, deletion: Deletion) -> None:
        if not self._report.dry_run:
            self._remover.delete(deletion)

    def _if_unchanged(self, part: Part, act: Callable[[Holding], T]) -> T | None:
        """The survey may be hours old, and the session resumed or pinned since."""
        # The spool comes first: an object leaves it only once the store lists it.
        if self._spooled(part.session):
            return None
        holding = inventory.holding(self._archive, part.session)

        def checked() -> T | None:
            same = (
                (fresh.writers, fresh.head, fresh.written) == (part.writers, part.head, part.written)
                for fresh in holding.parts
            )
            return act(holding) if not holding.pins and any(same) else None

        return self._guarded(holding, checked)

    def _guarded(self, holding: Holding, work: Callable[[], T]) -> T | None:
        try:
            return work()
        except DecryptionError as error:
            self._report.unthinned[holding.id] = str(error)
        except (DamagedError, NewerFormatError, NotFoundError) as error:
            # If objects have gone since the listing, another pruner is at work, and that is no damage.
            if holding.times.keys() <= inventory.holding(self._archive, holding.id).times.keys():
                self._report.failed[holding.id] = str(error)
        return None
