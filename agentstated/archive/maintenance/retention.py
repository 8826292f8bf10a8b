"""What a policy removes and what it thins. No I/O."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from agentstated.archive import names
from agentstated.archive.maintenance.inventory import Family, Part
from agentstated.archive.records import digest
from agentstated.settings import DAY, RetentionSettings
from agentstated.units import format_duration, format_size

# The longest that a spool is expected to hold a checkpoint back. Tombstones last this long, and so does
# everything that such a checkpoint might refer to.
LONGEST_OUTAGE = 180 * DAY


@dataclass(frozen=True)
class Removal:
    part: Part
    reason: str


@dataclass(frozen=True)
class Thinning:
    part: Part
    family: Family
    # The writers that lose their intermediate versions.
    writers: frozenset[str]
    # Every version of every working file goes.
    all_files: bool = False

    def mark(self, new_rollups: Collection[str] = ()) -> str:
        """The mark which says that this has been done."""
        done = sorted(run.last.id for run in self.family.runs if run.first.writer in self.writers)
        if self.all_files:
            # A milder pruner's rollup, landing later, brings files back. It must void the mark.
            done += ["all files", *sorted({*self.family.rollups, *new_rollups})]
        return f"{names.THINNED}{self.family.root}.{digest(' '.join(done).encode())[:16]}"

    @property
    def needed(self) -> bool:
        if self.mark() in self.family.thinned:
            return False
        runs = (run for run in self.family.runs if run.first.writer in self.writers)
        return self.all_files or any(run.last.sequence > run.first.sequence for run in runs)


@dataclass(frozen=True)
class Plan:
    removals: list[Removal]
    thinnings: list[Thinning]
    # By how much the sessions that may not be removed exceed `max_size`.
    excess: int


def has_limits(policy: RetentionSettings) -> bool:
    limits = (policy.max_age, policy.files_max_age, policy.max_per_workspace, policy.max_size)
    return any(limit is not None for limit in limits)


def goes_by_order(policy: RetentionSettings) -> bool:
    return policy.max_per_workspace is not None or policy.max_size is not None


def protected(part: Part, now: float) -> bool:
    return part.pinned or part.live(now)


def plan(
    parts: Sequence[Part],
    retains: Mapping[str, float],
    spoken: Mapping[str, float],
    policy: RetentionSettings,
    host: str,
    now: float,
) -> Plan:
    """By `head_key`, `retains` gives each part's own `retain`, and `spoken` its time if the order matters."""
    prefix = "" if policy.all_hosts else names.host_key(host)
    removals: list[Removal] = []
    staying: list[Part] = []
    counts: Counter[str] = Counter()

    def newest_first(part: Part) -> tuple[bool, float, str]:
        return part.late, -spoken.get(head_key(part), part.written), part.session

    for part in sorted(parts, key=newest_first):
        ours = part.head.writer.startswith(prefix)
        retain = retains.get(head_key(part))
        reason = None
        if protected(part, now):
            pass
        elif retain is not None:
            reason = f"its own retain of {format_duration(retain)}" if now - part.written >= retain else None
        elif ours:
            reason = _beyond_limits(now - part.written, counts[part.workspace], policy)
        if reason:
            removals.append(Removal(part, reason))
        elif ours:
            staying.append(part)
            counts[part.workspace] += 1

    excess = 0 if policy.max_size is None else sum(part.size for part in staying) - policy.max_size
    thinnings: list[Thinning] = []
    for part in reversed(staying):
        if protected(part, now):
            continue
        governed = head_key(part) not in retains
        if governed and excess > 0:
            removals.append(Removal(part, f"max_size of {format_size(policy.max_size or 0)}"))
            excess -= part.size
        else:
            bare = (
                governed and policy.files_max_age is not None and now - part.written >= policy.files_max_age
            )
            thinnings += (_thinning(part, family, policy, now, all_files=bare) for family in part.families)
    return Plan(removals, [thinning for thinning in thinnings if thinning.needed], max(excess, 0))


def head_key(part: Part) -> str:
    return names.session_prefix(part.session) + part.head.name


def settled(part: Part, policy: RetentionSettings, now: float) -> bool:
    """Whether it is old, and no passing of time will bring more to thin."""
    everyone = (Thinning(part, f, frozenset(run.first.writer for run in f.runs)) for f in part.families)
    old = now - part.written >= policy.thin_after
    return old and not protected(part, now) and not any(thinning.needed for thinning in everyone)


def _beyond_limits(age: float, newer: int, policy: RetentionSettings) -> str | None:
    if policy.max_age is not None and age >= policy.max_age:
        return f"max_age of {format_duration(policy.max_age)}"
    if policy.max_per_workspace is not None and newer >= policy.max_per_workspace:
        return f"max_per_workspace of {policy.max_per_workspace}"
    return None


def _thinning(
    part: Part, family: Family, policy: RetentionSettings, now: float, *, all_files: bool
) -> Thinning:
    def old(writer: str, modified: float) -> bool:
        # A checkpoint still in a spool may reuse any piece that its writer has stored.
        wait = max(policy.thin_after, LONGEST_OUTAGE if writer in family.unsettled else 0)
        return all_files or now - modified >= wait

    writers = frozenset(run.first.writer for run in family.runs if old(run.first.writer, run.modified))
    return Thinning(part, family, writers, all_files)
