"""Checking a session: every record, every chain, every snapshot and every stored piece."""

from bisect import bisect_right
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import accumulate

from msgspec.structs import replace

from agentstated.archive.branches import Run
from agentstated.archive.content import MAX_BLOCK, Span, spans
from agentstated.archive.maintenance.inventory import SessionListing
from agentstated.archive.maintenance.redactions import Replaced, replaced_heads
from agentstated.archive.names import Point
from agentstated.archive.parallel import ahead
from agentstated.archive.records import CONVERSATION, Checkpoint, Piece, Place, digest
from agentstated.archive.state import State
from agentstated.errors import DamagedError, DecryptionError, NewerFormatError

# What `Verification.recorded` says of a digest that covers several branches.
WHOLE_SESSION = "session"
_RECORDS_AHEAD = 8
_SPANS_AHEAD = 4

# An object, and the offset and length of a block there.
Block = tuple[str, int, int]


@dataclass(frozen=True)
class Head:
    checkpoint: str
    digest: str | None
    # Up to here the records and the bytes are all sound.
    last_good: str | None


@dataclass
class Verification:
    id: str
    checkpoints: int = 0
    size: int = 0
    # How many pieces `prune` has dropped, which is no damage.
    thinned: int = 0
    heads: list[Head] = field(default_factory=list)
    # It covers every branch. With only one, it is that head's digest.
    digest: str | None = None
    # By object name, what is wrong with it.
    problems: dict[str, str] = field(default_factory=dict)
    # Why it could not be checked: this host lacks the key.
    locked: str | None = None
    # The checkpoint with the digest that was asked for, and how many follow from it.
    recorded: str | None = None
    later: int = 0
    redactions: list[Replaced] = field(default_factory=list)


@dataclass
class _Contents:
    """What is expected of one block."""

    # The digest, offset and size of each piece.
    pieces: set[tuple[str, int, int]] = field(default_factory=set)
    checked: set[tuple[str, int, int]] = field(default_factory=set)
    # By writer, the first of its checkpoints that needs the block.
    users: dict[str, int] = field(default_factory=dict)
    bad: bool = False


def verify(
    listing: SessionListing,
    recorded: str | None = None,
    unseal: Callable[[bytes], bytes | None] = lambda _: None,
) -> Verification:
    """`unseal` opens the digests of the heads that `redact` replaced."""
    result = Verification(listing.id)
    try:
        result.redactions = replaced_heads(listing.session.objects, listing.times, unseal)
        _Check(listing, result, recorded).run()
    except DecryptionError as error:
        result.locked = str(error)
    except (DamagedError, NewerFormatError) as error:
        result.problems["session"] = str(error)
    return result


def _session_digest(tips: set[str]) -> str:
    return next(iter(tips)) if len(tips) == 1 else digest(" ".join(sorted(tips)).encode())


class _Check:
    def __init__(self, listing: SessionListing, result: Verification, recorded: str | None) -> None:
        self._listing, self._result, self._recorded = listing, result, recorded
        self._objects, self._lineage = listing.session.objects, listing.session.lineage
        self._blocks: dict[Block, _Contents] = {}
        # By object, the blocks with pieces still to check.
        self._waiting: dict[str, set[Block]] = {}
        # By a snapshot's merged piece, the runs of the chain's pieces that it must equal.
        self._merges: dict[str, set[tuple[Piece, ...]]] = {}
        self._thinned: set[str] = set()
        self._first_bad: dict[str, int] = {}
        self._digests: dict[str, str] = {}
        self._found: Point | None = None
        # Each checkpoint's time, sequence, digest and parent's digest.
        self._links: list[tuple[float, int, str, str | None]] = []
        runs = self._lineage.runs.values()
        self._forks = {(run.start.parent, run.first.sequence - 1) for run in runs}
        self._bases: dict[tuple[str | None, int], State] = {}

    def run(self) -> None:
        result, listing = self._result, self._listing
        for writer in sorted(self._lineage.rootless):
            self._blame(f"writer {writer}", "its first checkpoint is missing")
        for group in listing.groups:
            self._objects.rolled(group.root)
            for run in group.runs:
                self._follow(run)
            self._bases.clear()
        self._check_blocks(list(self._waiting))
        for contents in self._blocks.values():
            for writer, sequence in contents.users.items() if contents.bad else ():
                self._spoil(writer, sequence)
        result.thinned = len(self._thinned)
        for branch in self._lineage.branches():
            head = branch.head
            result.heads.append(Head(head.id, self._digests.get(head.id), self._last_good(head)))
        parents = {parent for *_, parent in self._links}
        if tips := {own for _, _, own, _ in self._links} - parents:
            result.digest = _session_digest(tips)
        if (
            self._recorded
            and not self._found
            and (later := self._since_session_digest(result.digest)) is not None
        ):
            result.recorded, result.later = WHOLE_SESSION, later
        elif self._found:
            result.recorded, result.later = self._found.id, self._count_after(self._found)
        elif old := next((r for r in result.redactions if r.digest and r.digest == self._recorded), None):
            # Whoever can write to the store could have written that record, so it proves nothing.
            self._blame(old.digest or "", f"a redaction replaced this checkpoint by {old.replaced_by}")
        elif self._recorded:
            self._blame(
                self._recorded, "no checkpoint has this digest: a branch is missing, cut short or replaced"
            )

    def _since_session_digest(self, newest: str | None) -> int | None:
        """How many checkpoints were written since the session as a whole had the recorded digest."""
        if newest == self._recorded:
            return 0
        tips, parents = set[str](), set[str | None]()
        for done, (_, _, own, parent) in enumerate(sorted(self._links, key=lambda link: link[:3]), 1):
            parents.add(parent)
            tips = {tip for tip in (*tips, own) if tip not in parents}
            if _session_digest(tips) == self._recorded:
                return len(self._links) - done
        return None

    def _follow(self, run: Run) -> None:
        """Once the chain breaks there is no state to compare with, but each record is still checked."""
        writer, parent, expected = run.first.writer, run.start.parent, run.first.sequence
        state: State | None = State()
        if parent:
            base = self._bases.get((parent, expected - 1))
            state = base.copy() if base else None
            if not any(point.sequence == expected - 1 for point in self._listing.points.get(parent, ())):
                self._blame(f"checkpoint {parent}.{expected - 1}", f"missing; writer {writer} follows it")
                self._spoil(writer, expected)
        points = self._listing.points[writer]
        for point, found in zip(points, ahead(self._read, points, _RECORDS_AHEAD), strict=True):
            # A snapshot follows the checkpoint of its own number.
            if (last := point.sequence if point.snapshot else point.sequence - 1) >= expected:
                through = f" to {last}" if last > expected else ""
                self._blame(f"checkpoint {writer}.{expected}{through}", "missing")
                self._spoil(writer, expected)
                state = None
            expected = point.sequence + 1
            try:
                if isinstance(found, DamagedError):
                    raise found
                self._take(point, found, state)
            except DamagedError as error:
                self._blame(point.name, str(error))
                if not point.snapshot:
                    self._spoil(writer, point.sequence)
                    state = None
            if state and not point.snapshot and (writer, point.sequence) in self._forks:
                self._bases[writer, point.sequence] = state.copy()
            # Its inline data came with it.
            self._check_blocks([point.name])

    def _read(self, point: Point) -> Checkpoint | DamagedError:
        try:
            return self._objects.checkpoint(point)
        except DamagedError as error:
            return error

    def _take(self, point: Point, checkpoint: Checkpoint, state: State | None) -> None:
        if point.snapshot:
            merged = self._compare(checkpoint, state) if state else set()
        else:
            merged = set()
            self._result.checkpoints += 1
            header = checkpoint.header
            self._links.append(
                (header.store_time or header.time, point.sequence, checkpoint.digest, header.parent)
            )
            if point == self._lineage.runs[point.writer].last:
                self._digests[point.id] = checkpoint.digest
            if checkpoint.digest == self._recorded:
                self._found = point
            if state:
                state.apply(point, checkpoint)
                state.places.clear()
        for entry in checkpoint.changes.entries():
            for key, size in entry.pieces:
                if place := checkpoint.places.get(key):
                    self._expect(point, key, size, place, again=key in merged)
                elif entry.kind in CONVERSATION:
                    raise DamagedError(f"a piece of its {entry.kind} has no place")
                else:
                    self._thinned.add(key)

    def _compare(self, snapshot: Checkpoint, state: State) -> set[str]:
        """Hold a snapshot against the chain. Returns the merged pieces of which something new is expected."""
        ours, theirs = state.whole(), snapshot.changes
        if (
            snapshot.header.parent != state.digest
            or (state.header and snapshot.header.summary != state.header.summary)
            or replace(ours, files={}) != replace(theirs, files={})
            or ours.files.keys() != theirs.files.keys()
        ):
            raise DamagedError("it does not sum up the checkpoints before it")
        merged = set()
        for path, entry in theirs.files.items():
            if entry != (original := ours.files[path]):
                if replace(entry, pieces=()) != replace(original, pieces=()):
                    raise DamagedError(f"it differs from the chain on {path!r}")
                for key, parts in _aligned(entry.pieces, original.pieces, path):
                    if parts not in self._merges.setdefault(key, set()):
                        self._merges[key].add(parts)
                        merged.add(key)
        return merged

    def _expect(self, point: Point, key: str, size: int, place: Place, *, again: bool) -> None:
        block, piece = place[:3], (key, place[3], size)
        if (contents := self._blocks.get(block)) is None:
            contents = self._blocks[block] = _Contents()
        if not point.snapshot:
            contents.users.setdefault(point.writer, point.sequence)
        if again or piece not in contents.checked:
            contents.pieces.add(piece)
            self._waiting.setdefault(place[0], set()).add(block)

    def _check_blocks(self, objects: list[str]) -> None:
        blocks = [block for name in objects for block in self._waiting.pop(name, ())]
        for span, faults in ahead(self._faults, spans((*block, 0) for block in blocks), _SPANS_AHEAD):
            for offset, length in span.blocks:
                contents = self._blocks[span.name, offset, length]
                if fault := faults.get(offset):
                    contents.bad = True
                    self._blame(span.name, fault)
                self._result.size += sum(size for _, _, size in contents.pieces - contents.checked)
                contents.checked |= contents.pieces
                contents.pieces.clear()

    def _faults(self, span: Span) -> tuple[Span, dict[int, str]]:
        """By offset, what is wrong with each bad block."""
        faults = {}
        try:
            for (offset, length), encoded in zip(span.blocks, span.fetch(self._objects), strict=True):
                try:
                    self._check_block(encoded, self._blocks[span.name, offset, length])
                except (DamagedError, DecryptionError) as error:
                    # The key has opened the records that lead here, so it is the block that is at fault.
                    faults[offset] = f"at offset {offset}: {error}"
        except DamagedError as error:
            faults = {offset: str(error) for offset, _ in span.blocks}
        return span, faults

    def _check_block(self, encoded: bytes, contents: _Contents) -> None:
        data = memoryview(self._objects.codec.open(encoded, MAX_BLOCK))
        for key, start, size in contents.pieces:
            for pieces in (((key, size),), *self._merges.get(key, ())):
                offset = start
                for part, length in pieces:
                    if offset + length > len(data) or digest(data[offset : offset + length]) != part:
                        raise DamagedError("a piece does not match its digest")
                    offset += length

    def _blame(self, name: str, problem: str) -> None:
        problem = problem.removeprefix(f"session {self._listing.id} is damaged: ").removeprefix(f"{name}: ")
        self._result.problems.setdefault(name, "missing" if problem == f"{name} is missing" else problem)

    def _spoil(self, writer: str, sequence: int) -> None:
        self._first_bad[writer] = min(sequence, self._first_bad.get(writer, sequence))

    def _stretches(self, point: Point) -> Iterator[tuple[Run, int]]:
        """As `Lineage.ancestry`, as far back as there are runs."""
        last = point.sequence
        for run in self._lineage.line(self._lineage.runs[point.writer]):
            yield run, min(last, run.last.sequence)
            last = run.first.sequence - 1

    def _last_good(self, head: Point) -> str | None:
        good = None
        for run, last in reversed(list(self._stretches(head))):
            end = min(last, self._first_bad.get(run.first.writer, last + 1) - 1)
            if end >= run.first.sequence:
                good = f"{run.first.writer}.{end}"
            if end < last:
                break
        return good

    def _count_after(self, found: Point) -> int:
        after = {found.writer: found.sequence}
        count = self._lineage.runs[found.writer].last.sequence - found.sequence
        for run in (run for group in self._listing.groups for run in group.runs):
            if run.first.sequence > after.get(run.start.parent or "", run.first.sequence):
                after[run.first.writer] = 0
                count += run.last.sequence - run.first.sequence + 1
        return count


def _aligned(
    merged: tuple[Piece, ...], originals: tuple[Piece, ...], path: str
) -> Iterator[tuple[str, tuple[Piece, ...]]]:
    """Each merged piece, with the run of originals that it stands for. Their totals are equal."""
    ends = [0, *accumulate(size for _, size in originals)]
    first = 0
    for piece in merged:
        last = bisect_right(ends, ends[first] + piece[1]) - 1
        parts = originals[first:last]
        if ends[last] != ends[first] + piece[1] or (len(parts) == 1 and parts[0] != piece):
            raise DamagedError(f"it differs from the chain on {path!r}")
        if len(parts) > 1:
            yield piece[0], parts
        first = last
