"""Keeps the agent's set-up with a session. Each part is sealed whole, with the names of its files."""

import errno
import math
import os
from collections.abc import Collection
from fnmatch import fnmatchcase
from stat import S_IMODE, S_ISDIR, S_ISLNK, S_ISREG

from msgspec.structs import replace

from agentstated.agents.base import Agent
from agentstated.archive import names
from agentstated.archive.layout import Layout
from agentstated.archive.packer import BLOCK
from agentstated.archive.records import Entry, SetupPart
from agentstated.capture.checkpointer import Checkpointer
from agentstated.capture.context import ContainerContext, Pass
from agentstated.fs.base import Stat
from agentstated.fs.fingerprint import fingerprint, is_racy
from agentstated.fs.resolver import Resolver
from agentstated.paths import parents, within
from agentstated.redact.detection import LOGIN
from agentstated.redact.masker import Window
from agentstated.saver import setup
from agentstated.saver.setup import Member
from agentstated.units import format_size

# With no file events, the set-up is looked at this many seconds apart.
_POLL_EVERY = 10.0
# A part is stored again only after a second for each this many of its bytes. A prompt history never rests.
_BYTES_A_SECOND = 16 << 10
_LONGEST_REST = 300.0


class SetupCapture:
    def __init__(self, context: ContainerContext, agent: Agent, checkpointer: Checkpointer) -> None:
        self._context, self._fs, self._clock = context, context.fs, context.clock
        self._agent, self._checkpointer = agent, checkpointer
        self._workspace = names.workspace_key(context.container.workspace.name)
        self._layout: Layout | None = None
        # By the name of each part: its real path, its stats when last read, and when it may be stored again.
        self._paths: dict[str, str] = {}
        self._marks: dict[str, object] = {}
        self._rests: dict[str, float] = {}
        self._changed: set[str] = set()
        # The same paths as prefixes, and the folders above them.
        self._starts: tuple[str, ...] = ()
        self._above: set[str] = set()
        self._polled = -math.inf

    def observe(self, layout: Layout, paths: Collection[str], this: Pass) -> None:
        """Stage the parts that have changed at the hinted paths."""
        context, now = self._context, self._clock.monotonic()
        # A folder's config directory may be the host's own.
        if context.container.is_folder:
            return
        is_due = this.final or context.access.has_file_events or now >= self._polled + _POLL_EVERY
        if layout != self._layout or ("/" in paths and is_due):
            self._layout, self._polled = layout, now
            self._locate(layout)
            self._changed = set(self._paths)
        for path in paths if "/" not in paths else ():
            if path.startswith(self._starts) or path in self._above:
                self._changed.update(
                    n for n, top in self._paths.items() if setup.is_in_part(path, top) or within(top, path)
                )
        for name in sorted(self._changed):
            has_room = context.destination.spool.has_room(context.container.id, urgent=this.final)
            if this.final or (has_room and now >= self._rests.get(name, 0)):
                self._changed.remove(name)
                self._look(name, self._paths[name], this)

    def _locate(self, layout: Layout) -> None:
        context, self._paths = self._context, {}
        wanted = (*self._agent.setup, self._agent.login) if context.settings.capture.setup else ()
        links = Resolver(self._fs)
        for name in wanted:
            if name.partition("/")[0] in layout.anchors:
                path = links.real(layout.absolute(name))
                if not context.container.shares(path):
                    self._paths[name] = path
        self._starts = tuple(path.partition("*")[0] for path in self._paths.values())
        self._above = {folder for path in self._paths.values() for folder in parents(path)}

    def _look(self, name: str, path: str, this: Pass) -> None:
        checkpointer, began = self._checkpointer, self._clock.time()
        before = checkpointer.setup_part(name)
        try:
            self._context.watch(path.rpartition("/")[0] or "/", bulk=False)
            if pattern := setup.pattern_of(name):
                path = path.rpartition("/")[0]
            found = self._matches(path, pattern) if pattern else self._list(path)
            mark = [(inner, fingerprint(stat)) for inner, stat in found.items()]
            if not found:
                # A part that never reached this container has not been deleted in it.
                if before and (self._marks.pop(name, None) or before.origin == checkpointer.origin):
                    checkpointer.put_setup(name, SetupPart())
                return
            if self._marks.get(name) == mark and (not this.final or next(iter(found.values())).ctime_ns):
                return
            if name == self._agent.login:
                checkpointer.put_setup(name, before or SetupPart(origin=checkpointer.origin))
            elif not self._is_the_images(path, found):
                self._store(name, path, found, before)
            is_sure = not any(is_racy(stat, began, self._fs.tick_ns) for stat in found.values())
            self._marks[name] = mark if is_sure else True
        except FileNotFoundError:
            # It changed while it was read.
            self._changed.add(name)
        except OSError as error:
            problem = f"it could not be stored: {error.strerror}"
            checkpointer.put_setup(
                name, replace(before or SetupPart(), problem=problem, origin=checkpointer.origin)
            )

    def _list(self, path: str) -> dict[str, Stat]:
        """By the name that each has in the archive, with every folder before what it holds."""
        top = self._fs.stat(path)
        found, folders = ({setup.TOP: top}, [setup.TOP]) if top else ({}, [])
        for folder in folders:
            if S_ISDIR(found[folder].mode):
                self._context.watch(path + folder[1:], bulk=True)
                for name, stat in sorted((self._fs.scan(path + folder[1:]) or {}).items()):
                    inner = f"{folder}/{name}"
                    is_kept = S_ISDIR(stat.mode) or S_ISREG(stat.mode) or S_ISLNK(stat.mode)
                    if is_kept and not self._context.container.shares(path + inner[1:]):
                        found[inner] = stat
                        folders.append(inner)
            if len(found) > setup.MOST_MEMBERS:
                raise OSError(errno.E2BIG, f"it has over {setup.MOST_MEMBERS:,} files")
        return found

    def _matches(self, folder: str, pattern: str) -> dict[str, Stat]:
        """Without the folder itself, whose times follow all else that is in it."""
        return {
            f"./{name}": stat
            for name, stat in sorted((self._fs.scan(folder) or {}).items())
            if fnmatchcase(name, pattern)
            and (S_ISREG(stat.mode) or S_ISLNK(stat.mode))
            and not self._context.container.shares(f"{folder}/{name}")
        }

    def _is_the_images(self, path: str, found: dict[str, Stat]) -> bool:
        """The next container has it anyway, and it must not take the place of what the user made of it."""
        container = self._context.container
        newest = max(stat.changed_ns for stat in found.values())
        return container.mount_of(path) is None and newest + self._fs.tick_ns < container.created_ns

    def _store(self, name: str, path: str, found: dict[str, Stat], before: SetupPart | None) -> None:
        checkpointer, keyring = self._checkpointer, self._context.keyring
        if sum(stat.size for stat in found.values() if S_ISREG(stat.mode)) > setup.LARGEST:
            raise OSError(errno.EFBIG, f"it is over {format_size(setup.LARGEST)}")
        if not keyring.id:
            raise OSError(errno.ENOKEY, "it is kept only sealed, and the host had no key to seal it with")
        self._fs.expect_reads([(path + inner[1:], 0) for inner, stat in found.items() if S_ISREG(stat.mode)])
        members = [self._read(path + inner[1:], inner, stat) for inner, stat in found.items()]
        if setup.TOP not in found:
            members.insert(0, Member(setup.TOP, "dir", 0o700))
        elif members[0].type == "file":
            if (kept := self._agent.kept_of_setup(name, members[0].data)) is None:
                # It is torn, and the write that completes it brings another look.
                return
            if not kept:
                checkpointer.put_setup(name, SetupPart())
                return
            members[0] = members[0]._replace(data=kept)
        archive, packer = setup.pack(members), checkpointer.writer.packer
        check = keyring.check(self._workspace, archive)
        if (
            before
            and before.file
            and before.check == check
            and all(packer.holds(k) for k, _ in before.file.pieces)
        ):
            checkpointer.put_setup(name, replace(before, problem=""))
            return
        box = setup.seal(archive, keyring)
        pieces = tuple(packer.add(box[at : at + BLOCK]) for at in range(0, len(box), BLOCK))
        file = Entry("memory", 0o600, 0, size=len(box), pieces=pieces)
        checkpointer.put_setup(name, SetupPart(file, self._workspace, check, checkpointer.origin))
        self._rests[name] = self._clock.monotonic() + min(len(box) // _BYTES_A_SECOND, _LONGEST_REST)

    def _read(self, path: str, inner: str, stat: Stat) -> Member:
        self._context.beat()
        if S_ISLNK(stat.mode):
            return Member(inner, "link", 0o777, os.fsencode(self._fs.readlink(path)))
        if S_ISDIR(stat.mode):
            return Member(inner, "dir", S_IMODE(stat.mode))
        with self._fs.open(path) as file:
            data = file.read(0, min(file.stat.size, stat.size + BLOCK))
        logins = [span for span in self._context.secrets.masker.known(data) if span[2].startswith(LOGIN)]
        return Member(inner, "file", S_IMODE(stat.mode), Window(data, logins).masked())
