"""One session's files in one container: what has changed, and reading that at the right pace."""

import math
import posixpath
from collections.abc import Collection, Iterator
from functools import partial
from itertools import chain, islice
from stat import S_ISDIR, S_ISREG

from agentstated.agents.base import Agent
from agentstated.archive.records import CONVERSATION, Skip
from agentstated.archive.sharing import WORTH_SHARING
from agentstated.capture.checkpointer import Checkpointer
from agentstated.capture.context import ContainerContext, Pass
from agentstated.capture.queue import LONGEST_DEFERRAL, Change, ChangeQueue, bulky
from agentstated.capture.reader import Reader
from agentstated.capture.scan.bases import pushed_version
from agentstated.capture.scan.changes import Circumstances, Departure, Difference, difference
from agentstated.capture.scan.findings import Found, Scan
from agentstated.capture.scan.scanner import Scanner
from agentstated.capture.scan.scope import Scope
from agentstated.capture.scheduler import Pace
from agentstated.errors import DamagedError
from agentstated.fs.base import File
from agentstated.saver.secret_objects import is_object_folder

# A file whose stat was believed with doubt is read in full after a second for each this many bytes.
_RECHECK_RATE = 4 << 20
# The agent names a quarantined file within this many seconds of making it.
_NAMED_WITHIN = 1.5
_MOST_LAGGING = 100
_MOST_OPEN = 200
_MOST_RESCANS = 3


class SessionFiles:
    def __init__(
        self, context: ContainerContext, checkpointer: Checkpointer, agent: Agent, scope: Scope
    ) -> None:
        self._context, self._fs, self._clock = context, context.fs, context.clock
        self.checkpointer, self._agent, self.scope = checkpointer, agent, scope
        self._known = checkpointer.known
        self._scanner = Scanner(context, self._known)
        self._reader = Reader(context, checkpointer, agent)
        self.pace = Pace(context.access.quiet_period)
        # The conversation goes ahead of the working files, and those ahead of their originals.
        self.conversation, self.work, self.originals = ChangeQueue(), ChangeQueue(), ChangeQueue()
        self._deferred = ChangeQueue()
        self._deferred_at = 0.0
        # Files held open at the container's end. An open file outlives its container.
        self._opened: dict[str, tuple[Found, File]] = {}
        self._restarted = checkpointer.started_ns not in (0, context.container.started_ns)
        checkpointer.started_ns = context.container.started_ns
        # On the monotonic clock: since when a change has waited.
        self.waiting_since: float | None = None
        self.blocked = False
        # By path, why what lies there or what it points to could not be reached since the last full scan.
        self.unreachable: dict[str, str] = {}

    def move_to(self, scope: Scope) -> set[str]:
        """Take a new scope, and return the paths that have to be looked at under it."""
        before, self.scope = self.scope, scope
        old, new = before.paths, scope.paths
        if not before.roots.keys() <= scope.roots.keys():
            self._scanner.leave(scope)
        if old.layout.anchors != new.layout.anchors:
            # The waiting paths were named under the old anchors.
            self.conversation, self.work, self._deferred = ChangeQueue(), ChangeQueue(), ChangeQueue()
            self._scanner.folders.clear()
            self.drop_aliases()
            return {"/"}
        if (before.spares_ignored, before.include, before.exclude) != (
            scope.spares_ignored,
            scope.include,
            scope.exclude,
        ):
            return {"/"}
        added = {path for path, root in scope.roots.items() if before.roots.get(path) != root}
        # A newly written file may lie in a folder that has been left out so far.
        written = {self._scanner.nearest(path) for path in new.written - old.written}
        return added | written | (new.withheld - old.withheld) | (new.cleared - old.cleared)

    def drop_aliases(self) -> None:
        """When anchors move, a file may come to have two stored paths. Only its present one stays."""
        layout, state = self.scope.paths.layout, self.checkpointer.state
        if layout.anchors == state.layout.anchors:
            return
        for stored in state.files:
            try:
                present = layout.stored(layout.absolute(stored))
            except DamagedError:
                continue
            if present != stored and (present in state.files or stored in self._known.seen):
                self.checkpointer.depart(stored, Departure.REMOVED)

    def concerns(self, paths: Collection[str], *, git_changed: bool) -> set[str]:
        """The hinted paths that could matter to this session, and those that it has to look at again."""
        self._reader.distrust_rested()
        again, self._reader.again, self._reader.missed = self._reader.again, set(), False
        return self._scanner.concerns(
            self.scope, chain(paths, again, self._scanner.left_out if git_changed else ())
        )

    def next_look(self) -> float:
        """When to look at some files again though no event asks for it, on the monotonic clock."""
        if self._reader.again:
            return self._clock.monotonic() + self._fs.tick_ns / 1e9
        return min((moment for _, moment in self._reader.tailed.values()), default=math.inf)

    def compare(self, paths: Collection[str], this: Pass, *, transcript_exists: bool) -> Scan:
        """Queue what differs at and under the paths."""
        if "/" in paths:
            self._reader.again, self._reader.missed, self.unreachable = set(), False, {}
        scan = self._scan(paths, this)
        container, state = self._context.container, self.checkpointer.state
        circumstances = Circumstances(
            self._clock.time(),
            self._restarted,
            transcript_exists,
            self._reader.created,
            lambda path: bool((mount := container.mount_of(path)) and mount.type == "tmpfs"),
            self._agent.is_temporary,
        )
        self._queue(difference(scan, state, self._known.seen, circumstances, final=this.final), scan, this)
        self._reader.again |= scan.again
        for stored, base in scan.bases.items():
            self.checkpointer.put_base(stored, base)
        if "/" in paths:
            self._restarted = False
        self._context.trees.save()
        return scan

    def _scan(self, paths: Collection[str], this: Pass) -> Scan:
        scan = self._scanner.scan(self.scope, paths, final=this.final)
        if more := self._scanner.other_names(scan, paths):
            paths = {*paths, *more}
            scan = self._scanner.scan(self.scope, paths, final=this.final)
        for _ in range(_MOST_RESCANS):
            if not self._learn_from(scan):
                break
            scan = self._scanner.scan(self.scope, paths, final=this.final)
        if self._context.secrets.git_ids:
            # A restore makes them for the objects in them.
            scan.found = {
                stored: found
                for stored, found in scan.found.items()
                if not (S_ISDIR(found.stat.mode) and is_object_folder(found.path))
            }
        return scan

    def _learn_from(self, scan: Scan) -> bool:
        """Learn the secrets that a scan has come upon. True if it has to be repeated, as it names one."""
        context, generation = self._context, self._context.secrets.generation
        for path, found in scan.credentials.items():
            checkout = found.folder.checkout
            context.learn_file(
                path, found.stat, partial(pushed_version, checkout, path) if checkout else None
            )
        if context.secrets.guessable:
            changed = scan.found.values()
            context.secret_objects.watch(context.trees.git_folders())
            context.secret_objects.learn(
                [found.path for found in changed],
                {f.folder.checkout.common for f in changed if f.folder.rule.git and f.folder.checkout},
            )
            # A record names the base commit, and cannot seal it.
            if context.trees.drop_bases(lambda b: b in scan.bases.values() and not context.is_plain(b.id)):
                return True
        names = chain(scan.found, scan.gone, scan.skipped)
        return context.secrets.generation != generation and not context.is_plain("/".join(names))

    def _queue(self, found: Difference, scan: Scan, this: Pass) -> None:
        now = self._clock.monotonic()
        for stored, skip in found.skipped.items():
            if stored in scan.unreadable and (mount := self._hidden_tmpfs(stored)):
                # Its files may not even exist. The container's end is marked as a gap for it.
                self.unreachable[mount] = skip.reason
            else:
                self._cancel(stored)
                self.checkpointer.skip(stored, skip)
                self.waiting_since = self.waiting_since or now
        for stored, how in found.departed.items():
            if how is Departure.DELETED or (how is Departure.REMOVED and stored in scan.gone):
                self._add(self.work, stored, (how, scan.gone[stored]), now)
            else:
                self._cancel(stored)
                self.checkpointer.depart(stored, how)
        for stored, change in found.read.items():
            if self._is_quarantined(change) and not this.final:
                self._reader.again.add(change.path)
            else:
                self._add(
                    self.conversation if change.kind in CONVERSATION else self.work, stored, change, now
                )
        if this.verify:
            for stored in found.read:
                self._reader.forget_log(stored)

    def _add(self, queue: ChangeQueue, stored: str, change: Change, now: float) -> None:
        if queue is self.work and stored in self._deferred.waiting and isinstance(change, Found):
            queue = self._deferred
        if queue.waiting.get(stored) == change:
            return
        self._cancel(stored)
        queue.waiting[stored] = change
        if not (isinstance(change, Found) and change.may_be_base):
            # Until it is read, each scan has to report it again, or say that it has gone.
            self._known.distrust(stored)
        if queue is not self._deferred:
            self.pace.changed(stored, now, urgent=queue is self.conversation)
            self.waiting_since = self.waiting_since or now

    def _cancel(self, stored: str) -> None:
        for queue in (self.conversation, self.work, self._deferred):
            queue.waiting.pop(stored, None)

    def _is_quarantined(self, found: Found) -> bool:
        paths = self.scope.paths
        if posixpath.dirname(found.path) not in paths.quarantined or found.path in paths.cleared:
            return False
        return (
            S_ISREG(found.stat.mode) and abs(self._clock.time() - found.stat.changed_ns / 1e9) < _NAMED_WITHIN
        )

    def _hidden_tmpfs(self, stored: str) -> str | None:
        """The tmpfs that holds a path, if that can be read only while the container runs a shell."""
        mount = self._context.container.mount_of(self.scope.paths.layout.absolute(stored))
        hidden = mount and mount.type == "tmpfs" and not self._context.access.sees_tmpfs_after_exit
        return mount.path if mount and hidden else None

    def recheck(self, *, logs: bool = True, now: bool = False) -> None:
        """Have the next scan read doubtful files in full: all of them `now`, or else those that are due."""
        moment, files = self._clock.monotonic(), self.checkpointer.state.files
        for stored, since in self._known.doubtful.items():
            size = entry.size if (entry := files.get(stored)) else 0
            if (now or size <= (moment - since) * _RECHECK_RATE) and (
                logs or not self._reader.is_log(stored)
            ):
                self._reader.distrust(stored)

    def hold_open(self, scan: Scan) -> None:
        """Open the conversation's files that have yet to be read, or to be compared in full."""
        for stored, found in scan.found.items():
            wanted = stored in self.conversation.waiting or stored in self._known.doubtful
            is_log = S_ISREG(found.stat.mode) and self._agent.style(found.path, found.kind) != "plain"
            if wanted and is_log and len(self._opened) < _MOST_OPEN and stored not in self._opened:
                try:
                    self._opened[stored] = found, self._fs.open(found.path)
                except OSError:
                    # Reading it by name meets the same error, and reports it.
                    continue

    def verify_open(self) -> None:
        """Queue the open files whose earlier bytes were believed, not read."""
        for stored, (found, _) in self._opened.items():
            if stored in self._known.doubtful and stored not in self.checkpointer.state.skipped:
                self._reader.distrust(stored)
                self.conversation.waiting[stored] = found

    def close(self) -> None:
        for _, file in self._opened.values():
            file.close()
        self._opened = {}
        self.checkpointer.writer.packer.discard()

    @property
    def busy(self) -> bool:
        return bool(self.conversation.batch or self.work.batch or self.originals.batch)

    @property
    def idle(self) -> bool:
        return not (self.conversation or self.work)

    def has_unread(self, *, originals: bool) -> bool:
        more = originals and bool(self._reader.originals or self.originals.batch)
        return more or not self.idle or bool(self._deferred)

    @property
    def has_misses(self) -> bool:
        """Whether a file was gone, or a database busy, when its turn to be read came."""
        return self._reader.missed

    def keep_only_open(self) -> None:
        """The container is out of reach, and only the files that are open can still be read."""
        waiting = {s: change for s, change in self.conversation.waiting.items() if s in self._opened}
        self.conversation, self.work, self._deferred = ChangeQueue(waiting), ChangeQueue(), ChangeQueue()

    def lagging(self) -> list[str]:
        unread = chain(self._reader.busy, self._deferred.waiting, self.work.unread())
        return list(islice(unread, _MOST_LAGGING))

    def due(self) -> float | None:
        """When there is next something to store, on the monotonic clock."""
        if self.conversation.waiting or self.checkpointer.has_staged:
            return self.pace.due("")
        times = map(self.pace.due, self.work.waiting)
        later = [self._deferred_at + LONGEST_DEFERRAL] if self._deferred.waiting else []
        return min(chain(times, later, [self.pace.due("")] if self._reader.originals else ()), default=None)

    def undefer(self) -> None:
        self.work.waiting |= self._deferred.waiting
        self._deferred.waiting = {}

    def begin(self, this: Pass, *, hurry: bool, defer: bool) -> bool:
        """Begin to read what is due, or in a `hurry` all that waits. True if no working file is left over.

        With `defer`, bulky git-ignored output is set aside, and does not count.
        """
        now, work = self._clock.monotonic(), self.work
        if self.conversation.waiting and not self.conversation.batch:
            self.conversation.batch = self._read(self.conversation, list(self.conversation.waiting), this)
        if work.batch:
            return False
        if self._deferred.waiting and now >= self._deferred_at + LONGEST_DEFERRAL:
            self.undefer()
        elif defer and (
            aside := bulky(work.waiting, self._deferred.size(), self.scope.paths.written.__contains__)
        ):
            self._deferred_at = self._deferred_at if self._deferred.waiting else now
            self._deferred.waiting |= {stored: work.waiting.pop(stored) for stored in aside}
        if batch := [stored for stored in work.waiting if hurry or self.pace.due(stored) <= now]:
            work.batch = self._read(work, batch, this)
        return len(batch) == len(work.waiting)

    def begin_originals(self) -> None:
        if self._reader.originals and not self.originals.batch:
            self.originals.batch = self._read_originals()

    def advance(self, queue: ChangeQueue, until: float) -> None:
        """Read on until the monotonic time given, or until the spool has no room."""
        for room in queue.batch or ():
            self.blocked = not room
            if not room or self._clock.monotonic() >= until:
                return
        if queue.batch:
            # A dict keeps the room of its largest size, so it is replaced.
            queue.batch, queue.waiting, self.blocked = None, dict(queue.waiting), False

    def _read(self, queue: ChangeQueue, batch: list[str], this: Pass) -> Iterator[bool]:
        waiting, reader, main = queue.waiting, self._reader, self.scope.paths.main
        urgent = queue is self.conversation
        # A deletion goes last, so that no checkpoint lacks both names of a file that was renamed.
        batch.sort(key=lambda stored: (not isinstance(waiting.get(stored), Found), stored != main))
        mapped, reader.inherited = self._prepare(queue, batch), self.scope.paths.inherited
        for stored in batch:
            while not self._has_room(urgent):
                yield False
            change = waiting.pop(stored, None)
            if isinstance(change, Found):
                if not (urgent or this.final or change.may_be_base):
                    self.pace.read(stored, self._clock.monotonic())
                opened = self._opened.get(stored)
                for _ in reader.read(stored, change, mapped, opened[1] if opened else None):
                    queue.half_read = stored
                    yield True
                    while not self._has_room(urgent):
                        yield False
                queue.half_read = None
            elif change:
                how, gone = change
                if gone.in_base and stored not in self.checkpointer.state.files:
                    reader.want_original(stored, gone.path, "artifact", gone.base)
                reader.created.discard(stored)
                self.checkpointer.depart(stored, how)
            yield True

    def _prepare(self, queue: ChangeQueue, batch: list[str]) -> Collection[int]:
        """Tell a slow filesystem what is coming. Returns the inodes that are mapped for writing."""
        changes = ((stored, queue.waiting.get(stored)) for stored in batch)
        files = [(stored, c) for stored, c in changes if isinstance(c, Found) and not S_ISDIR(c.stat.mode)]
        if not self._context.access.cheap_listing:
            reads = [
                (f.path, self._reader.first_offset(stored, f)) for stored, f in files if S_ISREG(f.stat.mode)
            ]
            self._fs.expect_reads(reads)
        for base in {found.folder.base for _, found in files if found.may_be_base}:
            base.expect_reads([f.path for _, f in files if f.may_be_base and f.folder.base is base])
        if queue is self.work and sum(f.stat.size for _, f in files if not f.may_be_base) >= WORTH_SHARING:
            self._expect_twins()
        return (self._fs.mapped_inodes() if files and queue is self.work else None) or ()

    def _expect_twins(self) -> None:
        """Another session of the workspace may have stored these files. Encrypted packs are never alike."""
        destination, writer = self._context.destination, self.checkpointer.writer
        if not destination.codec.fingerprints:
            workspace = self._context.container.workspace.name
            writer.packer.twins.search(destination.archive.newest_first, workspace, writer.session)
            # A pack that began with some of the conversation would have no twin.
            writer.packer.flush()

    def _read_originals(self) -> Iterator[bool]:
        originals = self._reader.originals
        for base in {base for _, _, base in originals.values()}:
            base.expect_reads([path for path, _, its in originals.values() if its is base])
        for stored in list(originals):
            while not self._has_room(urgent=False):
                yield False
            for _ in self._reader.read_original(stored):
                yield True
            yield True

    def _has_room(self, urgent: bool) -> bool:
        return self._context.destination.spool.has_room(self._context.container.id, urgent=urgent)

    def give_up(self, reason: str) -> None:
        """List all that is still unread as lost."""
        self.undefer()
        for queue in (self.conversation, self.work):
            for stored in list(queue.unread()):
                if (change := queue.waiting.get(stored)) and not isinstance(change, Found):
                    self.checkpointer.depart(stored, change[0])
                else:
                    self.checkpointer.skip(stored, Skip(reason, lost=True))
        self.conversation, self.work, self.originals = ChangeQueue(), ChangeQueue(), ChangeQueue()
        self._reader.originals.clear()

    def give_up_databases(self) -> None:
        for stored in self._reader.busy:
            self.checkpointer.skip(
                stored, Skip("the database never stood still for long enough to be read", lost=True)
            )
        self._reader.busy.clear()

    def closed(self) -> None:
        """Another container may now be given these files."""
        self._reader.created.clear()
