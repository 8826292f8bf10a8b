"""What a policy removes and what it thins. No I/O."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from agentstated.archive import names
from agentstated.archive.maintenance.inventory import RetentionUnit, WriterGroup
from agentstated.archive.records import digest
from agentstated.settings import DAY, RetentionSettings
from agentstated.units import format_duration, format_size

# The longest that a spool is expected to hold a checkpoint back. Tombstones last this long, and so does
# everything that such a checkpoint might refer to.
LONGEST_OUTAGE = 180 * DAY


@dataclass(frozen=True)
class Removal:
    unit: RetentionUnit
    reason: str


@dataclass(frozen=True)
class Thinning:
    unit: RetentionUnit
    group: WriterGroup
    # The writers that lose their intermediate versions.
    writers: frozenset[str]
    # Every version of every working file goes.
    all_files: bool = False

    def mark(self, new_rollups: Collection[str] = ()) -> str:
        """The mark which says that this has been done."""
        done = sorted(run.last.id for run in self.group.runs if run.first.writer in self.writers)
        if self.all_files:
            # A milder pruner's rollup, landing later, brings files back. It must void the mark.
            done += ["all files", *sorted({*self.group.rollups, *new_rollups})]
        return f"{names.THINNED}{self.group.root}.{digest(' '.join(done).encode())[:16]}"

    @property
    def needed(self) -> bool:
        if self.mark() in self.group.thinned:
            return False
        runs = (run for run in self.group.runs if run.first.writer in self.writers)
        return self.all_files or any(run.last.sequence > run.first.sequence for run in runs)


@dataclass(frozen=True)
class RetentionPlan:
    removals: list[Removal]
    thinnings: list[Thinning]
    # By how much the sessions that may not be removed exceed `max_size`.
    excess: int


def has_limits(policy: RetentionSettings) -> bool:
    limits = (policy.max_age, policy.files_max_age, policy.max_per_workspace, policy.max_size)
    return any(limit is not None for limit in limits)


def goes_by_order(policy: RetentionSettings) -> bool:
    return policy.max_per_workspace is not None or policy.max_size is not None


def protected(unit: RetentionUnit, now: float) -> bool:
    return unit.pinned or unit.live(now)


def plan(
    units: Sequence[RetentionUnit],
    retains: Mapping[str, float],
    spoken: Mapping[str, float],
    policy: RetentionSettings,
    host: str,
    now: float,
) -> RetentionPlan:
    """By `head_key`, `retains` gives each unit's own `retain`, and `spoken` its time if the order matters."""
    prefix = "" if policy.all_hosts else names.host_key(host)
    removals: list[Removal] = []
    staying: list[RetentionUnit] = []
    counts: Counter[str] = Counter()

    def newest_first(unit: RetentionUnit) -> tuple[bool, float, str]:
        return unit.late, -spoken.get(head_key(unit), unit.written), unit.session

    for unit in sorted(units, key=newest_first):
        ours = unit.head.writer.startswith(prefix)
        retain = retains.get(head_key(unit))
        reason = None
        if protected(unit, now):
            pass
        elif retain is not None:
            reason = f"its own retain of {format_duration(retain)}" if now - unit.written >= retain else None
        elif ours:
            reason = _beyond_limits(now - unit.written, counts[unit.workspace], policy)
        if reason:
            removals.append(Removal(unit, reason))
        elif ours:
            staying.append(unit)
            counts[unit.workspace] += 1

    excess = 0 if policy.max_size is None else sum(unit.size for unit in staying) - policy.max_size
    thinnings: list[Thinning] = []
    for unit in reversed(staying):
        if protected(unit, now):
            continue
        governed = head_key(unit) not in retains
        if governed and excess > 0:
            removals.append(Removal(unit, f"max_size of {format_size(policy.max_size or 0)}"))
            excess -= unit.size
        else:
            all_files = (
                governed and policy.files_max_age is not None and now - unit.written >= policy.files_max_age
            )
            thinnings += (_thinning(unit, group, policy, now, all_files=all_files) for group in unit.groups)
    return RetentionPlan(removals, [thinning for thinning in thinnings if thinning.needed], max(excess, 0))


def head_key(unit: RetentionUnit) -> str:
    return names.session_prefix(unit.session) + unit.head.name


def settled(unit: RetentionUnit, policy: RetentionSettings, now: float) -> bool:
    """Whether it is old, and no passing of time will bring more to thin."""
    everyone = (Thinning(unit, f, frozenset(run.first.writer for run in f.runs)) for f in unit.groups)
    old = now - unit.written >= policy.thin_after
    return old and not protected(unit, now) and not any(thinning.needed for thinning in everyone)


def _beyond_limits(age: float, newer: int, policy: RetentionSettings) -> str | None:
    if policy.max_age is not None and age >= policy.max_age:
        return f"max_age of {format_duration(policy.max_age)}"
    if policy.max_per_workspace is not None and newer >= policy.max_per_workspace:
        return f"max_per_workspace of {policy.max_per_workspace}"
    return None


def _thinning(
    unit: RetentionUnit, group: WriterGroup, policy: RetentionSettings, now: float, *, all_files: bool
) -> Thinning:
    def old(writer: str, modified: float) -> bool:
        # A checkpoint still in a spool may reuse any piece that its writer has stored.
        wait = max(policy.thin_after, LONGEST_OUTAGE if writer in group.unsettled else 0)
        return all_files or now - modified >= wait

    writers = frozenset(run.first.writer for run in group.runs if old(run.first.writer, run.modified))
    return Thinning(unit, group, writers, all_files)
