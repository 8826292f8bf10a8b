"""Where a session's anchors lie in the target."""

import os
from dataclasses import dataclass

from msgspec.structs import asdict, replace

from agentstated.agents.base import Agent
from agentstated.archive.layout import Layout, escape, unescape
from agentstated.archive.records import Provenance
from agentstated.archive.state import State
from agentstated.errors import DamagedError, RefusedError
from agentstated.fs.base import Filesystem
from agentstated.paths import absolute, moved, parents, within
from agentstated.restore.options import RestoreOptions
from agentstated.runtimes.accounts import Account, Accounts
from agentstated.runtimes.container import Container
from agentstated.settings import MIB

_NO_ID = 2**32 - 1


class MovedLayout(Layout, frozen=True):
    """A layout whose working directory has moved together with the work tree around it."""

    # The tree's top folder as the session stores it, and where that lies now.
    stored_top: str = ""
    top: str = ""

    def absolute(self, stored: str) -> str:
        path = Layout.absolute(self, stored)
        if within(stored, self.stored_top):
            return unescape(self.top) + unescape(stored[len(self.stored_top) :])
        return path

    def stored(self, path: str) -> str:
        stored, top = Layout.stored(self, path), unescape(self.top)
        if within(path, top) and stored.startswith(("root", "home")):
            return self.stored_top + escape(path[len(top) :].rstrip("/"))
        return stored


def plain(layout: Layout) -> Layout:
    """The anchors alone, as a checkpoint records them."""
    return Layout(**{name: getattr(layout, name) for name in Layout.__struct_fields__})


@dataclass(frozen=True)
class Placement:
    """What is known of the target."""

    container: Container
    accounts: Accounts
    # Whether the recorded folders exist there.
    has_home: bool = False
    has_work: bool = False
    # The session's work tree begins above its working directory, so that moves only on request.
    work_is_nested: bool = False


def place(
    agent: Agent, state: State, container: Container, fs: Filesystem, options: RestoreOptions
) -> Layout:
    """The session's layout in the target."""
    assert state.header
    old, source = state.layout, state.header.provenance
    if not (0 <= old.uid < _NO_ID and 0 <= old.gid < _NO_ID):
        raise DamagedError(f"session {state.header.session} is damaged: its files have no possible owner")
    if container.is_folder and not (options.user or options.home or options.workdir):
        return old
    old_work, old_top = unescape(old.work), tree_top(state)
    # The working directory's path inside its work tree.
    inner = old_work[len(old_top) :] if old_top else ""
    passwd, group = (os.fsdecode(fs.read(f"/etc/{name}", MIB) or b"") for name in ("passwd", "group"))
    target = Placement(
        container,
        Accounts(passwd, group),
        has_home=_exists(fs, unescape(old.home)),
        has_work=_exists(fs, old_work),
        work_is_nested=bool(inner),
    )
    account, same_user = find_account(old, source, target, options)
    work = options.workdir or working_directory(old, source, target, account.home)
    work = work and fs.resolve(work)
    if options.workdir and (options.here or not _is_inner(work, inner, fs)):
        work = work.rstrip("/") + inner or "/"
    # With --to, the folder carries our own environment, which says nothing about the agent's.
    env = {} if container.is_folder and not options.here else container.env
    new = Layout("", work=escape(work), home=escape(account.home), uid=account.uid, gid=account.gid)
    new = agent.relocate(old, replace(new, git_base=old.git_base), env, same_user)
    if old.home == "/":
        # A home of `/` anchors every stray path, and those must not follow it elsewhere.
        new = replace(new, home="/")
    if inner and work != old_work and work.endswith(inner):
        top = escape(work.removesuffix(inner))
        return MovedLayout(**asdict(new), stored_top=old.stored(old_top), top=top)
    return new


def tree_top(state: State) -> str:
    """The top of the outermost git work tree that holds the working directory, or "" if there is none."""
    layout = state.layout
    work, home = unescape(layout.work).rstrip("/"), unescape(layout.home)
    folders = [
        folder for folder in parents(f"{work}/") if folder.startswith("/") and not within(home, folder)
    ]
    for folder in reversed(folders):
        stored = layout.stored(folder)
        base, inside = state.bases.get(stored), f"{stored}/.git/"
        if (base and base.kind == "git") or any(path.startswith(inside) for path in state.files):
            return folder
    return ""


def host_folder(state: State, fs: Filesystem, options: RestoreOptions) -> str:
    """For `--here`: the current folder, or the top of its checkout if the session worked in one too."""
    folders = [folder for folder in parents(f"{options.workdir}/") if not within(options.home, folder)]
    if not folders:
        raise RefusedError("--here would write all over your home: run it in the project's own folder")
    tops = (folder for folder in folders if _exists(fs, f"{folder}/.git"))
    return next(tops, folders[0]) if tree_top(state) else folders[0]


def _is_inner(folder: str, inner: str, fs: Filesystem) -> bool:
    """Whether a folder is meant as the working directory itself, rather than as the top of its tree."""
    if not folder.endswith(inner):
        return False
    return _exists(fs, f"{folder.removesuffix(inner)}/.git") or not _exists(fs, f"{folder}/.git")


def _exists(fs: Filesystem, path: str) -> bool:
    try:
        return path.startswith("/") and fs.stat(path) is not None
    except OSError:
        return False


def find_account(
    old: Layout, source: Provenance, target: Placement, options: RestoreOptions
) -> tuple[Account, bool]:
    """Who will run the agent, and whether that is the same user, for whom the recorded paths still hold."""
    container, accounts = target.container, target.accounts
    account, same_user = Account("", old.uid, old.gid, unescape(old.home)), True
    if options.user:
        account, same_user = accounts.find(options.user), False
    elif container.is_folder:
        pass
    elif not source.image or _user(source.user) != _user(container.user):
        account, same_user = accounts.find(container.user), False
    elif source.image != container.image:
        # Another image may give the same home to another uid, or another home to the same one.
        owners = [a for a in accounts.listed if a.home == account.home and a.uid and old.uid]
        if owners and all(owner.uid != old.uid for owner in owners):
            account = owners[0]
        elif not target.has_home and not owners:
            same = (a for a in accounts.listed if a.uid == old.uid)
            account, same_user = next(same, None) or accounts.find(container.user), False
    home = None if container.is_folder else absolute(container.env.get("HOME"))
    if home and not (same_user and accounts.find(container.user).uid != account.uid):
        account = account._replace(home=home)
    return account._replace(home=options.home or account.home), same_user


def _user(user: str) -> str:
    return "0" if user in ("", "root", "0:0", "root:root") else user


def working_directory(old: Layout, source: Provenance, target: Placement, home: str) -> str:
    work, container = unescape(old.work), target.container
    offered = absolute(container.workdir) or "/"
    if container.is_folder or target.work_is_nested:
        return work
    if not work:
        return offered
    if offered == "/":
        return work if target.has_work else moved(work, unescape(old.home), home)
    if within(work, offered):
        return work
    # The agent worked where its container started, and this one starts elsewhere on purpose.
    redirected = work == source.workdir != "/" and not within(offered, work) and not container.mount_of(work)
    return work if target.has_work and not redirected else offered


def moved_path(path: str, old: Layout, new: Layout) -> str:
    """An absolute path that a link or a pointer file holds, in its new place. Other text stays."""
    if absolute(path) != path or old.anchors == new.anchors:
        return path
    return new.absolute(old.stored(path))
