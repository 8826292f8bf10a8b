"""Brings back the agent's set-up, and works out what is left for the user to do."""

import os
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from stat import S_ISDIR, S_ISREG

from agentstated.agents.base import Agent
from agentstated.archive import names
from agentstated.archive.layout import Layout
from agentstated.archive.records import SetupPart
from agentstated.archive.session import Session
from agentstated.archive.state import State
from agentstated.errors import DamagedError
from agentstated.fs.base import Filesystem, Write
from agentstated.paths import absolute
from agentstated.redact.keyring import Keyring
from agentstated.restore.options import RestoreOptions, RestoreReport
from agentstated.restore.plan import obstacle
from agentstated.restore.target import TargetScan
from agentstated.runtimes.container import Container
from agentstated.saver import setup
from agentstated.saver.setup import Member

OTHER_WORKSPACE = "set-up comes back only to its own workspace"
THINNED = "an older release pruned it"

# Of the folders that capture leaves out, those that do not come back by themselves.
_INSTALLED = frozenset({"node_modules", "bower_components", "jspm_packages", ".venv", "venv"})
_MOST_NAMED = 5
_MOST_NEEDED = 200


@dataclass(frozen=True)
class SetupRestore:
    """It adds to the `report` of a restore whose files are written."""

    session: Session
    state: State
    agent: Agent
    keyring: Keyring
    container: Container
    fs: Filesystem
    options: RestoreOptions
    report: RestoreReport
    # The programs and folders that the restored parts rely on, as an ordered set.
    _needed: dict[str, None] = field(default_factory=dict, init=False)

    @property
    def _layout(self) -> Layout:
        return self.report.layout

    def run(self) -> None:
        scan, missing = TargetScan(self.fs), dict[str, list[str]]()
        # The store is untrusted, so only the agent says what can be a part.
        for name in self.agent.setup:
            if (part := self.state.setup.get(name)) and name.partition("/")[0] in self._layout.anchors:
                path = self._layout.absolute(name)
                if why := self._restore(name, path, part, scan):
                    missing.setdefault(why, []).append(path)
                elif part.file:
                    self.report.skipped.pop(path, None)
        if self.agent.login in self.state.setup and not self._is_logged_in(scan):
            self.report.todo.insert(0, f"log in to {self.agent.title}")
        self.report.todo += [f"set up {_few(paths)} again ({why})" for why, paths in missing.items()]
        if absent := [path for path in self._needed if not self._leads_somewhere(path)]:
            self.report.todo.append(f"put back {_few(absent)}, which {self.agent.title}'s set-up needs")

    def _is_logged_in(self, scan: TargetScan) -> bool:
        has_key = any(map(self.container.env.get, self.agent.login_variables))
        return has_key or scan.look(self._layout.absolute(self.agent.login))[1] is not None

    def _restore(self, name: str, path: str, part: SetupPart, scan: TargetScan) -> str | None:
        """Why the target is left without the stored version, if it is."""
        if self.container.is_folder:
            return "set-up from a container is never written to the host"
        if not part.file:
            return part.problem
        if part.workspace != names.workspace_key(self.container.workspace.name):
            return OTHER_WORKSPACE
        if self.state.thinned(part.file):
            return THINNED
        try:
            members = setup.unseal(self.session.file(self.state, part.file), self.keyring)
        except DamagedError as error:
            return f"the stored copy is damaged: {error}"
        if members is None:
            return "this host lacks the key that sealed it"
        if pattern := setup.pattern_of(name):
            path = path.rpartition("/")[0]
            members = [m for m in members if m.type != "dir" and setup.is_in_part(m.name, f"./{pattern}")]
        steps, reasons = self._steps(name, path, members, scan)
        failed = {} if self.options.dry_run or not steps else dict(self.fs.write(steps))
        self.report.setup += [s.path for s in steps if s.type != "dir" and s.path not in failed]
        for member in () if self.options.dry_run else members if pattern else members[:1]:
            if member.type == "link" and not self._leads_somewhere(path + member.name[1:]):
                reasons.append("it is a link to something that the container lacks")
            elif member.type == "file" and not reasons:
                self._note_needs(name, member.data)
        older = part.problem and f"this is an older version, since later {part.problem}"
        return next(iter((*failed.values(), *reasons)), older)

    def _note_needs(self, name: str, data: bytes) -> None:
        home = self._layout.anchors.get("home", "")
        for word in islice(self.agent.needed_by_setup(name, data), _MOST_NEEDED):
            # A bare name or another variable means something only in the agent's own environment.
            path = absolute(word.replace("${HOME}/", "~/").replace("$HOME/", "~/"), home=home)
            if path and "$" not in path:
                self._needed[path] = None

    def _steps(
        self, name: str, top: str, members: list[Member], scan: TargetScan
    ) -> tuple[list[Write], list[str]]:
        steps, reasons, blocked = list[Write](), list[str](), set[str]()
        uid, gid, now = self._layout.uid, self._layout.gid, time.time_ns()
        for member in members:
            if member.name.rpartition("/")[0] in blocked:
                blocked.add(member.name)
                continue
            path, found = scan.look(top + member.name[1:])
            if found and member.type == "dir" and S_ISDIR(found.mode):
                continue
            why = scan.unreadable.get(path) or self._forbidden(path)
            if found and not self._is_same(name, path, member, is_file=S_ISREG(found.mode)):
                why = "the container's own version was kept"
            elif found:
                why = None
            if why or found:
                blocked.add(member.name)
                reasons += filter(None, [why])
            elif member.type == "link":
                steps.append(Write(path, "link", uid, gid, member.mode, now, target=os.fsdecode(member.data)))
            else:
                steps.append(
                    Write(path, member.type, uid, gid, member.mode, now, len(member.data), [member.data])
                )
        return steps, reasons

    def _leads_somewhere(self, link: str) -> bool:
        self.fs.forget()
        try:
            return self.fs.stat(self.fs.resolve(link)) is not None
        except OSError:
            return False

    def _forbidden(self, path: str) -> str | None:
        mount = self.container.mount_of(path)
        if mount and (mount.type == "bind" or mount.shared):
            return "set-up is never written to a mount that others share"
        return obstacle(self.container, path)

    def _is_same(self, name: str, path: str, member: Member, *, is_file: bool) -> bool:
        if member.type == "file" and is_file:
            data = self.fs.read(path, setup.LARGEST)
            is_top = member.name == setup.TOP
            return data is not None and member.data == (
                self.agent.kept_of_setup(name, data) if is_top else data
            )
        try:
            return member.type == "link" and os.fsencode(self.fs.readlink(path)) == member.data
        except OSError:
            return False


def dependencies_to_install(report: RestoreReport, fs: Filesystem) -> Iterator[str]:
    scan, wanted = TargetScan(fs), (path for path in report.skipped if path.rpartition("/")[2] in _INSTALLED)
    if absent := [path for path in wanted if not scan.look(path)[1]]:
        yield f"install the dependencies in {_few(absent)}"


def _few(paths: list[str]) -> str:
    more = len(paths) - _MOST_NAMED
    return ", ".join(paths[:_MOST_NAMED]) + (f" and {more:,} more" if more > 0 else "")
