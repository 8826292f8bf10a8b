"""Copying sessions to another store, byte for byte, so that every digest still holds.

Objects go in an order in which a writer could have stored them, so an interrupted copy is an earlier state of
the session, and the next run sends the rest. A copy takes nothing away from the store that it goes to.
"""

from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass

from agentstated.archive import hints, names
from agentstated.archive.archive import Archive
from agentstated.archive.codec import Codec
from agentstated.archive.hints import Hint
from agentstated.archive.maintenance import inventory, verification
from agentstated.archive.maintenance.inventory import SessionListing, WriterGroup
from agentstated.archive.parallel import ahead
from agentstated.archive.session import Session
from agentstated.errors import DamagedError, DecryptionError, RefusedError

# A pack is held in memory on its way.
_PACKS_AT_ONCE = 4


@dataclass(frozen=True)
class Copied:
    id: str
    # What this run sent. Nothing, if the session was there already.
    objects: int
    size: int
    # False if this host lacks the key, so that the copy could only be compared with the original's bytes.
    decrypted: bool


@dataclass(frozen=True)
class _Plan:
    """The names that the target lacks, in the order to send them."""

    # Tombstones and pins: from the first moment, nothing removed shows and nothing pinned can be pruned.
    notes: list[str]
    packs: list[str]
    records: list[str]

    @property
    def names(self) -> list[str]:
        return [*self.notes, *self.packs, *self.records]


class Copier:
    """Safe to share among threads."""

    def __init__(
        self, source: Archive, target: Archive, *, as_is: bool = False, workspace: str | None = None
    ) -> None:
        """With `as_is`, a session need not be encrypted as the target's settings say.

        With a `workspace`, branches that it had no part in stay behind.
        """
        self._source, self._target, self._as_is = source, target, as_is
        self._workspace = None if workspace is None else names.workspace_key(workspace)
        self._hints: dict[str, list[Hint]] = defaultdict(list)
        for hint in hints.listed(source.store, hints.WORKSPACES):
            self._hints[hint.session].append(hint)
        self._target_hints = {item.key for item in target.store.objects(hints.WORKSPACES)}

    def copy(self, session: str, progress: Callable[[int], None] = lambda _: None) -> Copied:
        """`progress` gets the size of each object that has been sent."""
        original = inventory.list_session(self._source, session)
        present = inventory.list_session(self._target, session)
        groups = [group for group in original.groups if self._is_wanted(group)]
        plan = _plan(original, present, groups)
        if plan.records and not self._as_is:
            self._check_keys(original, groups)
        get, prefix = original.session.objects.get, names.session_prefix(session)

        def put(name: str, data: bytes) -> None:
            self._target.store.put(prefix + name, data)
            progress(len(data))

        for name in plan.notes:
            put(name, get(name))
        list(ahead(lambda name: put(name, get(name)), plan.packs, _PACKS_AT_ONCE))
        for name, data in zip(plan.records, ahead(get, plan.records, 2 * _PACKS_AT_ONCE), strict=True):
            put(name, data)
        copy = inventory.list_session(self._target, session)
        self._hint(original, copy, groups, changed=bool(plan.names))
        decrypted = self._verify(original, copy, groups)
        return Copied(session, len(plan.names), sum(original.sizes[name] for name in plan.names), decrypted)

    def _is_wanted(self, group: WriterGroup) -> bool:
        return self._workspace is None or any(run.start.workspace == self._workspace for run in group.runs)

    def _check_keys(self, original: SessionListing, groups: list[WriterGroup]) -> None:
        """Encrypting it anew would change what its records say of each other, and so its digests."""
        wanted = self._target.codec.recipients
        keyless = Session(self._source.store, Codec(), original.id, original.times)

        def is_encrypted(point: names.Point) -> bool:
            try:
                keyless.header(point)
            except DecryptionError:
                return True
            return False

        encrypted = list(ahead(is_encrypted, [run.last for group in groups for run in group.runs]))
        if wanted and not all(encrypted):
            why = f"it is not encrypted, as the settings of {self._target.store.url} say it should be"
        elif any(encrypted) and wanted != self._source.codec.recipients:
            why = "the two stores have different encryption keys"
        else:
            return
        raise RefusedError(f"{why}; --as-is copies it unchanged all the same")

    def _hint(
        self, original: SessionListing, copy: SessionListing, groups: list[WriterGroup], *, changed: bool
    ) -> None:
        """A workspace's hints keep their times, which is what keeps `latest` as it was."""
        store, session = self._target.store, original.session
        runs = {run.first.writer: run for group in groups for run in group.runs}
        runs = {w: run for w, run in runs.items() if run.start.lane != names.REPLACED and w in copy.points}
        found = [hint for hint in self._hints.get(original.id, ()) if hint.writer in runs]
        keys = [hint.key for hint in sorted(found, key=lambda hint: hint.modified)]
        for writer in runs.keys() - {hint.writer for hint in found}:
            run, spoken = runs[writer], session.spoken(writer)
            keys.append(
                hints.spoken_key(run.start.workspace, original.id, writer, spoken, closed=run.last.closed)
            )
        missing = [key for key in keys if key not in self._target_hints]
        if runs and (changed or missing):
            # It is dated now, or readers' caches would have passed it. It goes first, as a later run cannot
            # tell whether it is there.
            run = max(runs.values(), key=lambda run: run.modified)
            store.put(
                hints.written_key(original.id, run.first.writer, store.clock.now(), closed=run.last.closed),
                b"",
            )
        for key in missing:
            store.put(key, b"")

    def _verify(self, original: SessionListing, copy: SessionListing, groups: list[WriterGroup]) -> bool:
        """Returns whether its content could be decrypted. Whatever that does not cover is compared."""
        readable = SessionListing(Archive(self._target.store, self._source.codec), copy.id, copy.listed)
        result = verification.verify(readable)
        if result.problems:
            name, problem = next(iter(result.problems.items()))
            whose = "the original too" if verification.verify(original).problems else "but not the original"
            raise DamagedError(f"the copy is damaged, {whose}: {name}: {problem}")
        if lacking := _plan(original, copy, groups).names:
            raise DamagedError(
                f"{self._target.store.url} does not list {lacking[0]}, which it has just taken"
            )
        shared = original.sizes.keys() & copy.sizes.keys()
        unread = [
            name for name in shared if original.sizes[name] and (result.locked or not names.holds_data(name))
        ]

        def differs(name: str) -> bool:
            return copy.session.objects.get(name) != original.session.objects.get(name)

        for name, different in zip(unread, ahead(differs, unread, _PACKS_AT_ONCE), strict=True):
            if different:
                raise DamagedError(f"the copy of {name} differs from the original")
        return not result.locked


def _plan(original: SessionListing, present: SessionListing, groups: list[WriterGroup]) -> _Plan:
    ours, theirs = original.session, present.session
    if original.named(names.DRAFTS):
        raise RefusedError("`redact` is at work on it, or was interrupted: let that finish first")
    if rootless := ours.lineage.rootless:
        raise DamagedError(f"the first checkpoint of writer {min(rootless)} is missing")
    writers = {run.first.writer for group in groups for run in group.runs}
    if writers & theirs.dead:
        raise RefusedError("it has been removed from the other store, or redacted there")
    if name := next((n for n, size in original.sizes.items() if present.sizes.get(n, size) != size), None):
        raise DamagedError(f"the two stores hold different objects under the name {name}")
    gone = {*ours.objects.pruned.replaces, *theirs.objects.pruned.replaces}
    lacking = [name for name in original.times if name not in present.times and name not in gone]
    owned = [name for name in lacking if names.writer_of(name) in writers]
    rollups = [name for name in owned if name.startswith(names.ROLLUPS)]
    notes = [
        name
        for prefix in (names.TOMBSTONES, names.UNPINS, names.PINS, names.REDACTIONS)
        for name in lacking
        if name.startswith(prefix)
    ]
    envelopes = ours.objects.rollup_envelopes
    thins = any(replaced in present.times for name in rollups for replaced in envelopes[name].replaces)
    if thins or ours.dead & present.points.keys():
        if any(
            point.name not in theirs.marks
            for w in writers
            for point in original.points[w]
            if not point.snapshot
        ):
            raise RefusedError(
                "since its last copy it has been pruned, redacted or partly removed, "
                "and a copy takes nothing away: copy it to a store that lacks it"
            )
        return _Plan([name for name in notes if name.startswith((names.UNPINS, names.PINS))], [], [])
    packs = [name for name in owned if name.startswith(names.PACKS)]
    thinned = [name for name in owned if name.startswith(names.THINNED)]
    return _Plan(notes, packs, [*rollups, *_in_order(original, {*owned}), *thinned])


def _in_order(listing: SessionListing, wanted: Collection[str]) -> list[str]:
    """Checkpoints and snapshots as the store took them, but each after the one that it follows."""
    due: dict[tuple[str | None, int], float] = {}
    order = []
    points = (point for points in listing.points.values() for point in points)
    for point in sorted(points, key=lambda point: (point.sequence, point.snapshot)):
        writer = point.start.parent if point.start else point.writer
        after = due.get((writer, point.sequence if point.snapshot else point.sequence - 1), 0)
        moment = max(after, listing.session.marks[point.name])
        due.setdefault((point.writer, point.sequence), moment)
        order.append((moment, point.sequence, point.snapshot, point.name))
    return [name for *_, name in sorted(order) if name in wanted]
