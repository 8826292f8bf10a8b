"""Reads one changed path at a time, and stages the result."""

from collections.abc import Collection, Iterator, Mapping
from functools import partial
from stat import S_ISDIR, S_ISREG

from msgspec.structs import replace

from agentstated.agents.base import Agent
from agentstated.archive.records import CONVERSATION, Entry, Kind, Skip, digest
from agentstated.capture.checkpointer import Checkpointer
from agentstated.capture.context import ContainerContext
from agentstated.capture.scan import exclusions
from agentstated.capture.scan.bases import NOTHING, Base, pushed_version
from agentstated.capture.scan.changes import is_older_copy
from agentstated.capture.scan.findings import Found, unreadable
from agentstated.errors import EngineError
from agentstated.fs.base import File, Stat
from agentstated.fs.fingerprint import UNVERIFIED, fingerprint, is_racy
from agentstated.fs.single_file import SingleFile
from agentstated.redact.credential_files import credential
from agentstated.redact.learning import holds_credentials, learn_file
from agentstated.saver.encoded import is_git_object
from agentstated.saver.file_saver import FileSaver, Saved, Source
from agentstated.saver.sqlite import DatabaseBusyError

# The base's version of a larger file is not kept.
_LARGEST_ORIGINAL = 16 << 20
# A log is compared in full after a rest of this many seconds, and one more for each this many bytes.
_REST, _REST_BYTES = 5.0, 1 << 20
# So that entries share one object for each mode.
_MODES = tuple(range(0o10000))
# Where a log has grown, this much before its old end is fetched too.
_TAIL_CONTEXT = 128 << 10


class Reader:
    """Its generators pause before each piece of a large file."""

    def __init__(self, context: ContainerContext, checkpointer: Checkpointer, agent: Agent) -> None:
        self._context, self._fs, self._checkpointer = context, context.fs, checkpointer
        self._state, self._known = checkpointer.state, checkpointer.known
        self._style = agent.style
        self._saver = FileSaver(checkpointer.writer.packer, context.sealer, agent, checkpointer.origin)
        # As `SessionPaths.inherited`.
        self.inherited: Mapping[str, int] = {}
        # The real paths that may have changed again while, or just after, they were read.
        self.again: set[str] = set()
        # Some of those could not be read at all.
        self.missed = False
        # By stored path: the databases that were too busy to read, and the base's versions still to keep.
        self.busy: set[str] = set()
        self.originals: dict[str, tuple[str, Kind, Base]] = {}
        # The stored paths that were created since the last closing checkpoint.
        self.created: set[str] = set()
        # By stored path, each of the agent's logs as it was last read. Only these are read by their end.
        self._logs: dict[str, Stat] = {}
        # By stored path, each log that was read only at its end: its path, and when to compare it all.
        self.tailed: dict[str, tuple[str, float]] = {}

    def first_offset(self, stored: str, found: Found) -> int:
        """Where reading is likely to begin."""
        return max(self._logs[stored].size - _TAIL_CONTEXT, 0) if self._has_grown(stored, found.stat) else 0

    def _has_grown(self, stored: str, stat: Stat) -> bool:
        before = self._logs.get(stored)
        if before is None or before.inode != stat.inode:
            return False
        return before.size < stat.size or (before.size == stat.size and before.mtime_ns == stat.mtime_ns)

    def is_log(self, stored: str) -> bool:
        return stored in self._logs

    def forget_log(self, stored: str) -> None:
        """Have the file's next reading begin at its start."""
        self._logs.pop(stored, None)

    def distrust(self, stored: str) -> None:
        """Have the file read again, in full."""
        self.forget_log(stored)
        self._known.distrust(stored)

    def distrust_rested(self) -> None:
        now = self._context.clock.monotonic()
        for stored, (path, moment) in list(self.tailed.items()):
            if moment <= now:
                del self.tailed[stored]
                self.again.add(path)
                self.distrust(stored)

    def read(
        self, stored: str, found: Found, mapped: Collection[int] = (), opened: File | None = None
    ) -> Iterator[None]:
        """`mapped` are the inodes that can change with no new time. `opened` is the file, if it is open."""
        path, kind, stat, folder = found.path, found.kind, found.stat, found.folder
        checkpointer, previous = self._checkpointer, self._state.files.get(stored)
        began = self._context.clock.time()
        self.busy.discard(stored)
        self.tailed.pop(stored, None)
        try:
            if found.may_be_base and folder.base.matches(path, stat):
                if is_racy(stat, began, self._fs.tick_ns):
                    self.again.add(path)
                else:
                    folder.base.verified[path] = fingerprint(stat)
                return
            if reason := checkpointer.over_limit(stored, kind, stat.size if S_ISREG(stat.mode) else 0):
                checkpointer.skip(stored, Skip(reason, lost=True), fingerprint(stat))
                return
            source = self._source(stored, found)
            grown = self._has_grown(stored, opened.stat if opened else stat)
            if opened:
                saved = yield from self._saver.save_open(opened, source, previous, grown=grown)
            else:
                fs = self._fs if found.stand_in is None else SingleFile(path, stat.mode, found.stand_in)
                saved = yield from self._saver.save(fs, source, previous, grown=grown)
                if isinstance(saved, Skip) and folder.checkout and folder.checkout.tracks(path):
                    saved = yield from self._saver.save(self._fs, replace(source, tracked=True), previous)
            if isinstance(saved, Skip):
                checkpointer.skip(stored, saved, fingerprint(stat))
                return
            self._stage(stored, found, saved, previous)
        except (FileNotFoundError, DatabaseBusyError) as error:
            self.again.add(path)
            self.missed = True
            if isinstance(error, DatabaseBusyError):
                self.busy.add(stored)
            return
        except OSError as error:
            checkpointer.skip(stored, unreadable(error))
            return
        if racy := is_racy(saved.stat, began, self._fs.tick_ns):
            self.again.add(path)
        lasting = not (saved.tailed or (saved.stat.inode in mapped and S_ISREG(stat.mode)))
        checkpointer.remember(stored, UNVERIFIED if racy else fingerprint(saved.stat), lasting=lasting)
        if kind in ("transcript", "scratchpad") and self._style(path, kind) != "plain":
            self._logs[stored] = saved.stat
        if saved.tailed:
            self.tailed[stored] = path, self._context.clock.monotonic() + _REST + stat.size / _REST_BYTES

    def _source(self, stored: str, found: Found) -> Source:
        path, kind, stat = found.path, found.kind, found.stat
        quotes_ids = kind != "artifact" or (found.folder.rule.git and not is_git_object(path))
        catch_up = self._context.secret_objects.catch_up if quotes_ids else None
        if (checkout := found.folder.checkout) is None:
            return Source(path, stored, kind, stat, inherited=self.inherited.get(path), catch_up=catch_up)
        # Asking git means parsing its index, so only a file that would otherwise be left out does.
        tracked = not S_ISDIR(stat.mode) and credential(path) is not None and checkout.tracks(path)
        pushed = partial(pushed_version, checkout, path)
        return Source(path, stored, kind, stat, tracked, pushed, catch_up=catch_up)

    def _stage(self, stored: str, found: Found, saved: Saved, previous: Entry | None) -> None:
        path, kind, base = found.path, found.kind, found.folder.base
        entry, stat = saved.entry, saved.stat
        if previous and stored == self._state.main and is_older_copy(previous, entry):
            return
        created = previous.created if previous else False
        if previous is None and kind in ("artifact", "memory") and self._checkpointer.lacks_original(stored):
            created = stored not in self._state.deleted and base.is_folder(path) is None
            if created:
                self.created.add(stored)
            elif base.is_untouched(path, stat):
                self._checkpointer.put_original(stored, entry)
            else:
                self.want_original(stored, path, kind, base)
        # An agent may link a fork's own files to its parent's, which is no concern of either session.
        linked = stat.links > 1 and kind not in CONVERSATION
        hard_link = self._inode_name(path, stat) if linked else ""
        entry = replace(entry, mode=_MODES[entry.mode], created=created, hard_link=hard_link)
        self._checkpointer.put(stored, entry)

    def _inode_name(self, path: str, stat: Stat) -> str:
        container = self._context.container
        mount = container.mount_of(path)
        return digest(repr((container.id, mount and mount.path, stat.inode)).encode())[:12]

    def want_original(self, stored: str, path: str, kind: Kind, base: Base) -> None:
        rebuildable = not exclusions.DEPENDENCY_FOLDERS.isdisjoint(path.split("/"))
        if base is not NOTHING and not rebuildable and self._checkpointer.lacks_original(stored):
            self.originals[stored] = path, kind, base

    def read_original(self, stored: str) -> Iterator[None]:
        path, kind, base = self.originals.pop(stored)
        # A credential file is stored only where git tracks it, and then so is the version before.
        tracked = stored in self._state.files or isinstance(self._checkpointer.staged.get(stored), Entry)
        if credential(path) and not tracked:
            return
        try:
            if (fs := base.original(path)) and (stat := fs.stat(path)) and stat.size <= _LARGEST_ORIGINAL:
                pushed = partial(base.pushed, path)
                if S_ISREG(stat.mode) and holds_credentials(path):
                    learn_file(fs, path, self._context.secrets, pushed)
                saved = yield from self._saver.save(fs, Source(path, stored, kind, stat, tracked, pushed))
                if isinstance(saved, Saved):
                    self._checkpointer.put_original(stored, saved.entry)
        except (OSError, EngineError):
            # It is no part of the session's files. A rewind that needs it says that it is missing.
            return
