"""The capture of one session in one container, from finding its parent to closing it."""

import math
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from enum import Enum, auto
from typing import Any

from msgspec.structs import replace

from agentstated.agents.base import Agent
from agentstated.agents.sessions import SessionFinder, SessionRef, short_title
from agentstated.archive import names
from agentstated.archive.layout import Layout
from agentstated.archive.state import State, default_main
from agentstated.capture.attribution import Presence, Role, spoken_at
from agentstated.capture.checkpointer import Checkpointer
from agentstated.capture.context import ContainerContext, Pass
from agentstated.capture.files import SessionFiles
from agentstated.capture.parent import ParentSearch
from agentstated.capture.parent_check import ParentCheck
from agentstated.capture.result import SessionProgress
from agentstated.capture.scan import planner
from agentstated.capture.scan.findings import Scan
from agentstated.capture.scan.scope import Surroundings, is_shared
from agentstated.capture.setup import SetupCapture
from agentstated.errors import EngineError, Error, SpoolError
from agentstated.logs import log
from agentstated.saver.pieces import masked_view
from agentstated.state import late_start

EVERYTHING = frozenset({"/"})
# Memory files may import others, and links lead to links, this many levels deep.
_POINTER_DEPTH = 6
# Checkpoints for the ends of tool calls are at least this many seconds apart.
_CUT_EVERY = 0.15
_RETRY_AFTER = 5.0
_MOST_ERRORS = 10
# A restore notes its checkpoint first and writes the transcript last. It is given this long to get there.
_RESTORE_TAKES = 5.0


class Phase(Enum):
    # The store is being asked which checkpoint to continue.
    OPENING = auto()
    # The parent is known, and the session has yet to be given a role.
    OPEN = auto()
    CAPTURING = auto()
    # A step raised an error of its own. It is opened again after a pause.
    FAILED = auto()


class SessionCapture:
    def __init__(
        self, context: ContainerContext, agent: Agent, finder: SessionFinder, id: str, ref: SessionRef
    ) -> None:
        self._context, self._clock, self._agent, self._finder = context, context.clock, agent, finder
        self.id, self.ref = id, ref
        self.transcript_exists = True
        self.role = Role.IDLE
        self.checkpointer: Checkpointer | None = None
        self.files: SessionFiles | None = None
        # Why it failed last. It is cleared by the next checkpoint.
        self.error: str | None = None
        self._failed_at = 0.0
        self._tree: tuple[str, str] | None = None
        self._title = "", 0, ""
        self.reopen(trust=True)

    def reopen(self, *, trust: bool) -> None:
        """Drop all that is not yet in the spool, and find the parent again."""
        self.close_files()
        self.phase, self.checkpointer, self.files = Phase.OPENING, None, None
        self.search = ParentSearch(self._context, self.id, self._agent.stored_name, trust=trust)
        self._earlier: Layout | None = None
        if ledger := self.search.ledger:
            self._earlier = ledger.restored or ledger.state.layout
            self._context.sealer.recall(self._context.fs, self._earlier, ledger.state)
        self._planned_for: object = None
        # When the conversation last grew, if that has yet to be recorded, and how long it then was.
        self._spoken: float | None = None
        self._counted = 0
        self._spoken_at, self._spoken_here, self._uncompared = 0.0, False, False
        # The last tool call whose changes are staged, and the one whose changes are being read.
        self._call = self._cutting = ""
        self._cut_at = -math.inf
        self.stored_at = self._clock.monotonic()

    def close_files(self) -> None:
        if self.files:
            self.files.close()

    @contextmanager
    def boundary(self) -> Iterator[None]:
        """One session's fault must not end the capture of the others. The engine's or the spool's does."""
        try:
            yield
        except (EngineError, SpoolError):
            raise
        except Exception as error:
            cause = str(error) if isinstance(error, Error | OSError) else repr(error)
            if cause != self.error:
                log().error("cannot capture a session", session=self.id, cause=cause, exc_info=True)
            self.close_files()
            self.phase, self.error, self._failed_at = Phase.FAILED, cause, self._clock.monotonic()
            self.checkpointer = self.files = None

    def update(self, ref: SessionRef | None) -> None:
        """None says that the transcript has gone. The session keeps its last version."""
        self.transcript_exists = ref is not None
        self.ref = ref or self.ref
        if self.checkpointer:
            self._note_speech()

    def step(self, this: Pass) -> None:
        """Move on to the phase that is due."""
        now = self._clock.monotonic()
        if self.phase is Phase.FAILED and (this.final or now - self._failed_at >= _RETRY_AFTER):
            self.reopen(trust=True)
        elif self.parent_is_lost():
            log().warning("a session's stored checkpoints are gone: capturing it in full", session=self.id)
            self.reopen(trust=False)

    def parent_is_lost(self) -> bool:
        return self.checkpointer is not None and (self.checkpointer.sink.broken or self._check.failed())

    def notice_restore(self) -> None:
        """After a restore into the container, such as a rewind, go on from the restored checkpoint."""
        if self.checkpointer and self._context.ledgers.restored_ns(self.id) > self.search.restored_ns:
            self.reopen(trust=True)

    @property
    def can_open(self) -> bool:
        if self.phase is not Phase.OPENING or not self.search.ready:
            return False
        noted = self.search.restored_ns
        written = self.ref.stat.changed_ns + self._context.fs.tick_ns >= noted
        return written or self._clock.time() - noted / 1e9 >= _RESTORE_TAKES

    def open(self) -> None:
        """Go ahead with whatever the store has said by now."""
        context, search = self._context, self.search
        candidates = search.candidates()
        states = (*candidates.heads, *candidates.earlier)
        for state in states:
            context.sealer.recall(context.fs, self._earlier or state.layout, state)
        with self._transcript_reader(needed=bool(states)) as read:
            ledger, own = search.conclude(candidates, read)
        mount = context.container.mount_of(self.ref.transcript)
        mounted = mount is not None and mount.type != "tmpfs"
        late = late_start.began_blank(
            context.destination.ledgers, context.container.id, self.id, mounted=mounted
        )
        self.checkpointer = checkpointer = Checkpointer(
            context.destination,
            context.ledgers,
            self.id,
            ledger,
            search.provenance,
            succeeds=own,
            lane=names.LATE if late else "",
            clock=self._clock,
        )
        checkpointer.sink.losses = search.losses
        self._setup = SetupCapture(context, self._agent, checkpointer)
        self._check = ParentCheck(context, self.id, checked=search.checked)
        state, summary = checkpointer.state, checkpointer.writer.summary
        # The summary's time is by the store's clock, and the container's are by this host's.
        self._call, self._spoken_at = summary.call, summary.spoken - checkpointer.sink.clock.offset
        self._spoken_here = checkpointer.is_ours and self._spoken_at * 1e9 >= context.container.created_ns
        # A capture that broke off may have stored the conversation, and not the files that go with it.
        self._uncompared = self._spoken_here and not (state.point and state.point.closed)
        self._counted = entry.size if (entry := state.files.get(state.main)) else -1
        self._note_speech()
        self.phase = Phase.OPEN

    @contextmanager
    def _transcript_reader(self, *, needed: bool) -> Iterator[Callable[[int, int], bytes]]:
        context, path = self._context, self.ref.transcript
        try:
            file = context.fs.open(path) if needed and path else None
        except FileNotFoundError:
            file = None
        if file is None:
            yield lambda offset, size: b""
            return
        with file:
            yield masked_view(file, path, "transcript", context.secrets, self._agent).read

    def _note_speech(self) -> None:
        """Only a new message counts. An agent also appends its costs when it is merely told to exit."""
        said, stat, container = self.ref.conversation, self.ref.stat, self._context.container
        if said.message_end > self._counted:
            self._spoken = self._spoken_at = spoken_at(
                said, stat, self._clock.time(), imported=self._context.imports
            )
            self._uncompared = True
            self._spoken_here = stat.changed_ns >= container.created_ns
        self._counted = min(max(self._counted, said.message_end), stat.size + 1)

    def presence(
        self, running: Collection[str] | None, homes: Collection[str], *, imported: bool
    ) -> Presence:
        context, folder = self._context, self.ref.folder
        if self._tree is None or self._tree[0] != folder:
            checkout = context.trees.checkout_around(folder, "") if folder and not imported else None
            self._tree = folder, checkout.main if checkout and not is_shared(checkout.main, homes) else folder
        return Presence(
            self._tree[1],
            self._is_bind_mounted(),
            self._spoken_at,
            self._spoken_here,
            self.ref.stat.changed_ns >= context.container.created_ns,
            self._uncompared,
            None if running is None else self.id in running,
            self._agent.name,
        )

    def observe(self, around: Surroundings, paths: Collection[str], this: Pass, *, git_changed: bool) -> None:
        """Take a role, and queue what has changed at the hinted paths."""
        role, hinted = around.role, paths
        if self.files and self.role is Role.RUNNING and role is not Role.RUNNING:
            # Its agent has ended, and with that the turn.
            self._compare(around._replace(role=Role.RUNNING), EVERYTHING, this)
        elif self._uncompared and role is not Role.RUNNING and self._will_stop_following(around):
            paths = EVERYTHING
        if self.files and paths is not EVERYTHING:
            paths = self.files.concerns(paths, git_changed=git_changed)
        self.role = role
        self._compare(around, paths, this)
        if self.files and role.follows_memory:
            self._setup.observe(self.files.scope.paths.layout, hinted, this)
        # A final pass looks more than once, and the session must keep its role for all of it.
        if paths is EVERYTHING and role is not Role.RUNNING and not this.ended:
            self._uncompared = False

    def _will_stop_following(self, around: Surroundings) -> bool:
        return around.role is Role.SUPERSEDED or (around.spares_ignored and self._is_bind_mounted())

    def _is_bind_mounted(self) -> bool:
        mount = self._context.container.mount_of(self.ref.folder) if self.ref.folder else None
        return bool(mount and mount.type == "bind")

    def look_at_conversation(self, around: Surroundings, this: Pass) -> None:
        """At the container's end, this comes first."""
        if self.files is None:
            self.role = around.role
            self._plan(around)
        assert self.files
        self.files.hold_open(
            self.files.compare(self.files.scope.paths.own, this, transcript_exists=self.transcript_exists)
        )

    def _compare(self, around: Surroundings, paths: Collection[str], this: Pass) -> None:
        for _ in range(_POINTER_DEPTH):
            if added := self._plan(around):
                paths = {*paths, *added}
            if not (paths and self.files):
                return
            self._read_pointers(self.files.compare(paths, this, transcript_exists=self.transcript_exists))
            paths = ()

    def _read_pointers(self, scan: Scan) -> None:
        """Subagents' transcripts, memory files and links may name more paths."""
        for found in scan.found.values():
            if found.kind != "artifact" and found.path != self.ref.transcript:
                try:
                    ref = self._finder.read(self.id, found.path, found.kind, found.stat)
                except FileNotFoundError:
                    continue
                except OSError as error:
                    if self.files and len(self.files.unreachable) < _MOST_ERRORS:
                        self.files.unreachable[found.path] = error.strerror or str(error)
                    continue
                self.ref = self.ref._replace(conversation=ref.conversation, revision=ref.revision)
        if scan.new_checkout:
            self._planned_for = self._tree = None

    def _plan(self, around: Surroundings) -> Collection[str]:
        """Bring the scope up to date. Returns the paths that this calls for a look at."""
        assert self.checkpointer
        if self._planned_for == (self.ref.revision, around):
            return ()
        self._planned_for = self.ref.revision, around
        paths = self._finder.paths(self.id, self._earlier)
        scope = planner.plan(self._context, self._agent, paths, around, self.checkpointer.state)
        if self.files:
            return self.files.move_to(scope)
        self.files = SessionFiles(self._context, self.checkpointer, self._agent, scope)
        self.files.drop_aliases()
        self.phase = Phase.CAPTURING
        return EVERYTHING

    @property
    def idle(self) -> bool:
        return self.phase is Phase.FAILED or (self.files is not None and self.files.idle)

    @property
    def has_changed(self) -> bool:
        """Whether this capture has written a checkpoint that is still open, or has something for one."""
        files = self.files
        return bool(
            files and (files.checkpointer.writer.started or files.checkpointer.staged or not files.idle)
        )

    @property
    def state(self) -> State | None:
        return self.checkpointer.state if self.checkpointer else None

    def due(self) -> float | None:
        """When there is next something to do, on the monotonic clock."""
        if self.phase is Phase.FAILED:
            return self._failed_at + _RETRY_AFTER
        if self.files and self._cut_is_wanted:
            return self._cut_at + _CUT_EVERY
        return self.files.due() if self.files else None

    @property
    def _cut_is_wanted(self) -> bool:
        return self.ref.conversation.call not in ("", self._call, self._cutting)

    def begin(self, this: Pass, *, hurry: bool = False) -> None:
        """Begin to read what is due. At the end of a tool call, that is all that the call changed."""
        assert self.files
        said, cut = self.ref.conversation, self._cut_is_wanted
        defer = said.mid_turn and self.role is Role.RUNNING and not (this.final or hurry)
        if not defer:
            self.files.undefer()
        if self.files.begin(this, hurry=hurry or cut or this.final, defer=defer) and cut:
            self._cutting, self._cut_at = said.call, self._clock.monotonic()

    def turn_may_have_ended(self) -> None:
        if self.files and not (self.ref.conversation.mid_turn and self.role is Role.RUNNING):
            self.files.undefer()

    def check_parent(self, *, closing: bool = False) -> Future[Any] | None:
        """If it is time to make sure that the parent still exists, the pending answer."""
        if not self.checkpointer:
            return self.search.answer if self.phase is Phase.OPENING else None
        waiting = self.files is not None and self.files.waiting_since is not None
        idled = self._clock.monotonic() - self.stored_at if waiting else 0
        return self._check.ask(self.checkpointer.state, idled=idled, closing=closing)

    def commit(
        self, this: Pass, *, close: bool = False, gap: str | None = None, vouched: bool = False
    ) -> None:
        """Store what is staged. `gap` is why the container's end may be missing; `vouched` says it is not."""
        if not (files := self.files):
            return
        context, checkpointer, paths = self._context, files.checkpointer, files.scope.paths
        before, retain = checkpointer.writer.summary, this.options.retain
        if self._cutting and not (files.work.batch or files.conversation.batch):
            self._call, self._cutting = self._cutting, ""
        gaps = dict(before.gaps)
        if gap:
            gaps[context.lifetime] = gap
        elif vouched:
            gaps.pop(context.lifetime, None)
        spoke = self._spoken is not None and paths.main not in files.conversation.unread()
        summary = replace(
            before,
            title=self._masked_title() or before.title,
            gaps=gaps,
            tags=before.tags | context.tags | this.options.tags,
            retain=next((value for value in (retain, context.retain) if value is not None), before.retain),
            spoken=self._spoken if spoke and self._spoken else before.spoken,
            call=self._call,
            main="" if paths.main in ("", default_main(self.id)) else paths.main,
        )
        # Without a checkpoint of its own, the workspace's `latest` would not find the session.
        header, workspace = checkpointer.state.header, context.container.workspace
        joins = bool(
            close and workspace.is_exclusive and header and header.provenance.workspace != workspace.name
        )
        layout = (
            paths.layout if context.is_plain(paths.layout.git_base) else replace(paths.layout, git_base="")
        )
        if checkpointer.commit(layout, summary, files.lagging(), close=close, always=joins):
            self.stored_at, self.error = self._clock.monotonic(), None
            self._spoken = None if spoke else self._spoken
            files.pace.stored(self.stored_at)
            if close:
                files.closed()
        if files.idle:
            files.waiting_since, self.error = None, None
            files.pace.unchanged()

    def _masked_title(self) -> str:
        text, secrets = self.ref.conversation.title, self._context.secrets
        if self._title[:2] != (text, secrets.generation):
            self._title = text, secrets.generation, short_title(secrets.masker.text(text))
        return self._title[2]

    def progress(self) -> SessionProgress:
        since = self.files.waiting_since if self.files else self.search.began
        return SessionProgress(
            self.id, since, self.checkpointer.writer.summary.lost if self.checkpointer else 0
        )
