"""Who wrote a session and who continued whom, worked out from names alone."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

from agentstated.archive import names
from agentstated.archive.names import Point, Start
from agentstated.errors import DamagedError
from agentstated.settings import DAY

# An open writer that has been silent for this long is taken for dead.
LIVE_FOR = 7 * DAY


@dataclass
class Run:
    """One writer's checkpoints."""

    first: Point
    start: Start
    last: Point
    started: float
    # When the store took `last`.
    modified: float
    snapshots: list[int] = field(default_factory=list)

    def point(self, sequence: int) -> Point:
        if sequence == self.first.sequence:
            return self.first
        return self.last if sequence == self.last.sequence else Point(self.first.writer, sequence)


@dataclass(frozen=True)
class Branch:
    head: Point
    modified: float
    foreign: bool
    lane: str
    # The writers that lead to the head, and their workspace keys, newest first.
    writers: tuple[str, ...]
    workspaces: tuple[str, ...]

    @property
    def name(self) -> str:
        return self.head.writer

    @property
    def captured(self) -> bool:
        """Whether it is a container's or a folder's own state, and not the SDK store's or a backup."""
        return self.lane in ("", names.LATE)

    @property
    def demotion(self) -> tuple[bool, ...]:
        """Of two branches, the one with less is the default, however old it is."""
        return self.lane == names.REPLACED, self.foreign, self.lane == names.LATE

    def live(self, now: float) -> bool:
        return not self.head.closed and now - self.modified < LIVE_FOR


class Lineage:
    def __init__(self, listing: Mapping[str, float]) -> None:
        """`listing` gives the store's time for each name: every mark, and any part of the log."""
        points = [(point, modified) for name, modified in listing.items() if (point := names.point(name))]
        self.runs = {p.writer: Run(p, p.start, p, modified, modified) for p, modified in points if p.start}
        # Writers whose first checkpoint is gone.
        self.rootless = {point.writer for point, _ in points} - self.runs.keys()
        for point, modified in points:
            self.learn(point, modified)

    def learn(self, point: Point, modified: float) -> None:
        if (run := self.runs.get(point.writer)) is None:
            return
        if point.snapshot:
            run.snapshots.append(point.sequence)
        elif point.sequence > run.last.sequence:
            run.last, run.modified = point, modified

    def unsettled(self) -> list[str]:
        """The writers whose last checkpoint only their log can tell."""
        succeeded = {run.start.parent for run in self.runs.values() if run.start.succeeds}
        return [
            writer for writer, run in self.runs.items() if not run.last.closed and writer not in succeeded
        ]

    def ancestry(self, point: Point) -> Iterator[tuple[Run, int]]:
        """The runs that lead to a point, newest first, each with the last sequence that counts."""
        writer: str | None = point.writer
        sequence = point.sequence
        while writer is not None:
            run = self.runs.get(writer)
            if run is None or run.first.sequence > sequence:
                raise DamagedError(f"the first checkpoint of writer {writer} is missing")
            yield run, sequence
            writer, sequence = run.start.parent, run.first.sequence - 1

    def recipe(self, point: Point, *, snapshots: bool = True) -> list[Point]:
        """What to apply, in order, to reach the state at a point."""
        steps: list[Point] = []
        for run, last in self.ancestry(point):
            snapshot = max((s for s in run.snapshots if snapshots and s <= last), default=None)
            stop = run.first.sequence - 1 if snapshot is None else snapshot
            if len(steps) + last - stop > _MAX_STEPS:
                raise DamagedError(f"checkpoint {point.id} claims an implausible history")
            steps += map(run.point, range(last, stop, -1))
            if snapshot is not None:
                steps.append(Point(run.first.writer, snapshot, snapshot=True))
                break
        return steps[::-1]

    def branches(
        self,
        extends: Callable[[Run, list[Run]], bool] = lambda *_: False,
        earliest_first: Callable[[list[Run]], list[Run]] = list,
    ) -> list[Branch]:
        """Every branch, the last written first.

        The first writer owns the session. Another that starts from nothing is native if its workspace
        is, or if `extends` finds that its transcript continues that of one of the native heads.
        """
        lines = {writer: self.line(run) for writer, run in self._heads().items()}
        groups: dict[str, list[Run]] = {}
        for line in lines.values():
            groups.setdefault(line[-1].first.writer, []).extend(line)
        roots = sorted((self.runs[writer] for writer in groups), key=lambda run: run.started)
        if len({root.start.workspace for root in roots}) > 1:
            roots = earliest_first(roots)
        native: dict[str, Run] = {}
        for root in sorted(roots, key=lambda run: run.start.lane == names.REPLACED):
            ours = root.start.workspace in {run.start.workspace for run in native.values()}
            heads = [run for writer, run in native.items() if writer in lines]
            if not native or ours or (root.start.lane != names.REPLACED and extends(root, heads)):
                native.update({run.first.writer: run for run in groups[root.first.writer]})
        found = [
            Branch(
                head=line[0].last,
                modified=line[0].modified,
                foreign=writer not in native,
                lane=line[0].start.lane,
                writers=tuple(run.first.writer for run in line),
                workspaces=tuple(run.start.workspace for run in line),
            )
            for writer, line in lines.items()
        ]
        return sorted(found, key=lambda b: (b.modified, b.head.sequence, b.name), reverse=True)

    def _heads(self) -> dict[str, Run]:
        continued = {
            parent.first.writer
            for run in self.runs.values()
            if (parent := self.runs.get(run.start.parent or ""))
            and run.first.sequence > parent.last.sequence
            and (run.start.succeeds or run.first.sequence == parent.last.sequence + 1)
            # What a late start added is a side branch, and the state that it was given stays a head.
            and (run.start.lane != names.LATE or parent.start.lane == names.LATE)
        }
        return {writer: run for writer, run in self.runs.items() if writer not in continued}

    def line(self, run: Run) -> list[Run]:
        """The run and those of its ancestors that still exist."""
        line = [run]
        while (
            parent := self.runs.get(run.start.parent or "")
        ) and parent.first.sequence < run.first.sequence:
            line.append(run := parent)
        return line


# Three checkpoints a second for a month.
_MAX_STEPS = 8_000_000
