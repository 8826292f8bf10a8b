"""One session in one container: notices what changes, and stores it at the right pace."""

import posixpath
import time
from collections.abc import Collection, Iterator
from concurrent.futures import Future
from stat import S_ISDIR, S_ISREG

from msgspec.structs import replace

from agentstated.agents.claude import locations
from agentstated.agents.claude.discovery import Sighting
from agentstated.archive.layout import escape
from agentstated.archive.records import CONVERSATION, Skip, Summary
from agentstated.archive.session import transcript_path
from agentstated.capture.changes import departures
from agentstated.capture.checkpointer import Checkpointer, Gone
from agentstated.capture.context import ContainerContext
from agentstated.capture.parent import Opening
from agentstated.capture.parent_check import BaseCheck
from agentstated.capture.planner import Planner
from agentstated.capture.scanner import Findings, Found, Scanner
from agentstated.capture.scheduler import Pace
from agentstated.capture.scope import PASSED_BY, Scope
from agentstated.state.ledger import UNKNOWN

# A log that was only tailed is read in full once it has been so for a second for each this many bytes.
_RECHECK_RATE = 4 << 20
# With more than this waiting behind it, the conversation gets a checkpoint of its own.
_MUCH, _MUCH_FOR_A_JOB = 8 << 20, 256 << 10
_CONTEXT = 32 << 10
_IMPORT_DEPTH = 6
_NAMED_WITHIN = 1.5


class SessionCapture:
    def __init__(self, site: ContainerContext, session: str, sighting: Sighting | None) -> None:
        """With no sighting, the session is made up to hold what `include` matches."""
        self._site, self.session, self.sighting = site, session, sighting
        self._fs, self._container = site.access.filesystem, site.access.container
        self.planner = Planner(site.access, site.pipeline.settings, session)
        self.following = False
        self.scope: Scope | None = None
        self.recorder: Checkpointer | None = None
        self._pace = Pace(quiet=1.0 if site.access.way == "direct" else 2.5)
        self.stale = True
        self.reopen(trust=True)

    def reopen(self, *, trust: bool) -> None:
        """Drop all that is not yet in the spool, and find a base again."""
        site = self._site
        if self.recorder:
            self.recorder.discard()
        self.recorder = None
        self.opening = Opening(site.pipeline, site.ledgers, self._container, self.session, trust=trust)
        self.opening.recall_secrets(self._fs, site.vault)
        if entries := self.opening.entries:
            self.planner.earlier = entries.restored or entries.state.layout
        self._survey = Scanner(site.access, site.pipeline.settings.capture.max_files)
        # By stored path. The first holds the conversation, which goes ahead of the rest.
        self._pending: tuple[dict[str, Found | Gone], dict[str, Found | Gone]] = ({}, {})
        self._jobs: list[Iterator[bool] | None] = [None, None]
        self._half_read: dict[int, str] = {}
        self._asked_deleted = False
        self._born: set[str] = set()
        self.waiting_since: float | None = None
        self.blocked = False
        self.stored_at = time.monotonic()

    def open(self) -> None:
        """Go ahead with whatever the store has said by now."""
        transcript = self.sighting.transcript if self.sighting else None
        self.recorder = recorder = self.opening.recorder(self._fs, self._site.vault, transcript)
        self._check = BaseCheck(self._site, self.session, checked=self.opening.checked)
        self.planner.git_base = recorder.state.layout.git_base
        self._restarted = recorder.entries.started_ns not in (0, self._container.started_ns)
        recorder.entries.started_ns = self._container.started_ns
        self._first, self.stale = True, True
        self.look(None)
        self._first = self._restarted = False

    def look(self, hinted: Collection[str] | None) -> None:
        """Compare the hinted paths, or with None all of the scope, with what was last read."""
        if (recorder := self.recorder) is None:
            return
        if hinted is not None and recorder.unsure:
            hinted = recorder.unsure.union(hinted)
        recorder.unsure = set()
        if (
            self.scope
            and self.scope.checkout
            and any(p.endswith(("/.gitignore", "/index", "/exclude")) for p in hinted or ())
        ):
            self.scope.checkout.forget()
        self.stale |= hinted is None or any(path.endswith(("/.git", "/.git/HEAD")) for path in hinted)
        for _ in range(_IMPORT_DEPTH):
            if self.stale:
                hinted = self._replan(recorder, hinted)
            if hinted is not None and not hinted:
                return
            assert self.scope
            self._take_in(
                recorder, self._survey.look(self.scope, hinted, recorder.stats), whole=hinted is None
            )
            hinted = ()

    def concerns(self, paths: set[str], folders: dict[str, list[str]]) -> set[str]:
        """The hinted paths, also given by folder, that could matter to this session."""
        if not (self.recorder and self.scope):
            return set()
        found = self.scope.below.keys() & paths
        found.update(*(folders[folder] for folder in self._survey.folders.keys() & folders.keys()))
        return found

    def _replan(self, recorder: Checkpointer, hinted: Collection[str] | None) -> Collection[str] | None:
        site, before, self.stale = self._site, self.scope, False
        if self.sighting:
            new = recorder.state.point is None
            self.scope = scope = self.planner.plan(
                self.sighting, site.discovery, site.options, following=self.following, new=new
            )
        else:
            self.scope = scope = self.planner.plan_included(site.options)
        if before is None:
            return None
        self._survey.leave(before.roots.keys() - scope.roots.keys(), scope.roots)
        if before.layout.anchors != scope.layout.anchors:
            # The waiting paths were named under the old anchors.
            self._pending, self._jobs, self._half_read = ({}, {}), [None, None], {}
            return None
        if hinted is None or before.spare_ignored != scope.spare_ignored:
            return None
        added = [root for root, rule in scope.roots.items() if before.roots.get(root) != rule]
        if before.withheld != scope.withheld:
            added += (root for root, rule in scope.roots.items() if rule.kind == "transcript")
        return {*hinted, *added}

    def _take_in(self, recorder: Checkpointer, findings: Findings, *, whole: bool) -> None:
        assert self.scope
        now, stats, layout, masker = (
            time.monotonic(),
            recorder.stats,
            self.scope.layout,
            self._site.vault.masker,
        )
        self._hide_secret_names(findings)
        for stored, departure in list(
            departures(
                self._fs,
                self.scope,
                recorder,
                findings,
                self._known(recorder, findings, whole),
                restarted=self._restarted,
            )
        ):
            if departure == "deleted" and isinstance(self._pending[1].get(stored), Gone):
                # It is waiting already. For a file of the image, nothing would report it a second time.
                continue
            for pending in self._pending:
                pending.pop(stored, None)
            if departure == "lost":
                recorder.forget(stored)
            elif stored in stats:
                entry = recorder.state.files.get(stored)
                theirs = (
                    entry
                    and entry.kind != "transcript"
                    and stored.startswith(("work/", "root/"))
                    and stored not in self._born
                )
                self._born.discard(stored)
                self._queue(stored, Gone.DELETED if theirs and departure == "deleted" else Gone.REMOVED, now)
        if whole and self.following and not self._asked_deleted:
            self._asked_deleted = True
            findings.gone += self._site.deleted_before(self.scope, touched=findings.touched)
        for path in findings.gone:
            self._queue(layout.stored(path), Gone.DELETED, now)
        for stored, skip in findings.skipped.items():
            if skip.reason in PASSED_BY and stored in recorder.state.files:
                continue
            if (recorder.state.skipped.get(stored) != skip or stored not in stats) and not self._beyond_reach(
                stored, skip
            ):
                for pending in self._pending:
                    pending.pop(stored, None)
                recorder.skip(stored, skip)
                self.waiting_since = self.waiting_since or now
        for stored, found in findings.found.items():
            if found.kind == "transcript" and S_ISREG(found.stat.mode) and found.path.endswith(".jsonl"):
                self.stale |= self.planner.learn(found.path, found.stat, masker)
            seen = stats.get(stored)
            if seen == found.stat or (seen and S_ISDIR(seen.mode) and seen.mode == found.stat.mode):
                self._pending[1].pop(stored, None)
                continue
            if self._may_be_credential(found):
                recorder.unsure.add(found.path)
                continue
            if seen is None and not self._first and not self._survey.came_with_container(found.path):
                self._born.add(stored)
            self._queue(stored, found, now)
        if self.sighting:
            self.stale |= self.planner.follow_pointers(findings.found, self.sighting.config.home)

    def _may_be_credential(self, found: Found) -> bool:
        """The file history copies a file a moment before the transcript says which."""
        if found.kind != "transcript" or not locations.is_backup(found.path) or self._site.settling:
            return False
        young = abs(time.time() - found.stat.ctime_ns / 1e9) < _NAMED_WITHIN
        return (
            young
            and S_ISREG(found.stat.mode)
            and posixpath.basename(found.path) not in self.planner.facts.backups
        )

    def _known(self, recorder: Checkpointer, findings: Findings, whole: bool) -> set[str]:
        """The stored paths that may lie where the survey looked. Most looks are at a file or two."""
        assert self.scope
        tables = (recorder.stats, *self._pending)
        if whole or findings.walked:
            return set().union(*tables) - findings.found.keys()
        stored = map(self.scope.layout.stored, findings.tops)
        return {path for path in stored if any(path in table for table in tables)}

    def _hide_secret_names(self, findings: Findings) -> None:
        masker = self._site.vault.masker
        if masker.mask("\0".join((*findings.found, *findings.skipped)).encode(), "plain")[1]:
            for table in (findings.found, findings.skipped):
                for stored in list(table):
                    masked, names = masker.mask(stored.encode() + b"\0", "plain")
                    if names:
                        del table[stored]
                        findings.skipped[escape(masked[:-1].decode(errors="replace"))] = Skip(
                            "its name holds a secret", lost=True
                        )

    def _beyond_reach(self, stored: str, skip: Skip) -> bool:
        """A stopped container's tmpfs is gone. That is a gap in the session, not a fault of each path."""
        assert self.scope
        if not (skip.lost and self._site.ended and self._site.access.way == "exec"):
            return False
        mount = self._container.mount_of(self.scope.layout.absolute(stored))
        return bool(mount and mount.type == "tmpfs")

    def _queue(self, stored: str, change: Found | Gone, now: float) -> None:
        urgent = isinstance(change, Found) and change.kind in CONVERSATION
        self._pending[urgent].pop(stored, None)
        if self._pending[not urgent].get(stored) != change:
            self._pace.changed(stored, now, urgent=urgent)
            self._pending[not urgent][stored] = change
            self.waiting_since = self.waiting_since or now

    def recheck(self, largest: float | None = None) -> None:
        """Have tailed logs read in full: those that are due, or else all up to the `largest` size."""
        if recorder := self.recorder:
            now = time.monotonic()
            for stored, since in recorder.tailed.items():
                size = recorder.stats[stored].size
                if size <= ((now - since) * _RECHECK_RATE if largest is None else largest):
                    recorder.stats[stored] = UNKNOWN

    @property
    def busy(self) -> bool:
        return any(self._jobs)

    @property
    def idle(self) -> bool:
        return self.recorder is not None and not (self.busy or any(self._pending))

    def due(self) -> float | None:
        """When there is next something to store, on the monotonic clock."""
        if not self.recorder:
            return None
        if self._pending[0] or self.recorder.staged:
            return self._pace.due("")
        return min(map(self._pace.due, self._pending[1]), default=None)

    def start(self, *, hurry: bool = False) -> None:
        """Begin to read what is due, or in a `hurry` all that waits."""
        now = time.monotonic()
        if not (recorder := self.recorder) or not (hurry or ((due := self.due()) is not None and due <= now)):
            return
        for lane, pending in enumerate(self._pending):
            if self._jobs[lane] is None:
                batch = [stored for stored in pending if hurry or not lane or self._pace.due(stored) <= now]
                if batch:
                    self._jobs[lane] = self._read(recorder, lane, batch)

    def advance(self, lane: int, until: float) -> None:
        """Read on until the monotonic time given, or until the spool has no room."""
        if (job := self._jobs[lane]) is None:
            return
        for room in job:
            self.blocked = not room
            if not room or time.monotonic() >= until:
                return
        self._jobs[lane], self.blocked = None, False
        behind = (change.stat.size for change in self._pending[1].values() if isinstance(change, Found))
        if not lane and sum(behind) > (_MUCH_FOR_A_JOB if self._site.options.everything else _MUCH):
            self.commit()

    def reading(self, lane: int) -> bool:
        return self._jobs[lane] is not None

    def _read(self, recorder: Checkpointer, lane: int, batch: list[str]) -> Iterator[bool]:
        """Pauses between files and pieces, with whether the spool has room to go on."""
        site, pending, main = self._site, self._pending[lane], transcript_path(self.session)
        # A deletion goes last, so that no checkpoint lacks both names of a file that was renamed.
        batch.sort(key=lambda stored: (isinstance(pending[stored], Gone), stored != main))
        if site.access.way == "exec":
            self._fs.expect_reads(
                list(self._reads(recorder, [(stored, pending[stored]) for stored in batch]))
            )
        has_room, container = site.pipeline.spool.has_room, site.ledgers.container
        for stored in batch:
            while not has_room(container, urgent=not lane):
                yield False
            change = pending.pop(stored, None)
            if isinstance(change, Gone):
                recorder.remove(stored, change)
            elif change:
                if lane and not site.settling:
                    self._pace.read(stored, time.monotonic())
                if change.stat.size <= site.compared_up_to and stored in recorder.stats:
                    recorder.stats[stored] = UNKNOWN
                for _ in recorder.take(self._fs, site.vault, stored, change):
                    self._half_read[lane] = stored
                    yield True
                    while not has_room(container, urgent=not lane):
                        yield False
                self._half_read.pop(lane, None)
                yield True

    def _reads(
        self, recorder: Checkpointer, changes: list[tuple[str, Found | Gone]]
    ) -> Iterator[tuple[str, int]]:
        for stored, found in changes:
            if isinstance(found, Found) and S_ISREG(found.stat.mode):
                previous = recorder.state.files.get(stored)
                tailed = previous and found.kind == "transcript" and recorder.grown(stored, found.stat)
                yield found.path, max(previous.size - 4 * _CONTEXT, 0) if previous and tailed else 0

    def give_up(self, reason: str) -> None:
        """List all that is still unread as lost."""
        if recorder := self.recorder:
            unread = [
                s for pending in self._pending for s, change in pending.items() if isinstance(change, Found)
            ]
            for stored in (*self._half_read.values(), *unread):
                recorder.skip(stored, Skip(reason, lost=True))
            self._pending, self._jobs, self._half_read = ({}, {}), [None, None], {}

    def check_base(self, *, closing: bool = False) -> Future[bool] | None:
        """If it is time to make sure that the base still exists, the pending answer."""
        idled = 0 if self.waiting_since is None else time.monotonic() - self.stored_at
        return self._check.ask(self.recorder.state, idled=idled, closing=closing) if self.recorder else None

    def base_lost(self) -> bool:
        return self.recorder is not None and (self.recorder.sink.broken or self._check.failed())

    def commit(self, *, close: bool = False, gap: str | None = None, vouched: bool = False) -> None:
        """Store what is staged. `gap` is why the container's end may be missing; `vouched` says not."""
        if not (recorder := self.recorder) or not self.scope:
            return
        before, options = recorder.writer.summary, self._site.options
        gaps = dict(before.gaps)
        if gap:
            gaps[self._site.run] = gap
        elif vouched:
            gaps.pop(self._site.run, None)
        summary: Summary = replace(
            before,
            title=self.planner.facts.title or before.title,
            gaps=gaps,
            tags=before.tags | options.tags,
            retain=before.retain if self._site.retain is None else self._site.retain,
        )
        if recorder.commit(self.scope.layout, summary, close=close):
            self.stored_at = time.monotonic()
            self._pace.stored(self.stored_at)
        if self.idle:
            self.waiting_since = None
            self._pace.unchanged()
