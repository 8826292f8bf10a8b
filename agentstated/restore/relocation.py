"""Where a session's anchors lie in the target."""

from collections.abc import Mapping
from dataclasses import dataclass
from posixpath import basename, dirname, join

from agentstated.agents.claude.paths import absolute
from agentstated.agents.claude.slug import slug
from agentstated.archive.layout import Layout, escape, unescape
from agentstated.archive.records import Provenance
from agentstated.paths import within
from agentstated.restore.options import RestoreOptions
from agentstated.restore.users import Account, Accounts
from agentstated.runtimes.container import Container

_TEMP_VARIABLES = ("CLAUDE_CODE_TMPDIR", "TMPDIR", "TMP")


@dataclass(frozen=True)
class Placement:
    container: Container
    accounts: Accounts
    # Whether the recorded folders exist there.
    has_home: bool = False
    has_work: bool = False
    # The session holds a repository whose top lies above its working directory, so that cannot move alone.
    work_is_nested: bool = False

    @property
    def is_folder(self) -> bool:
        return not self.container.created_ns

    @property
    def env(self) -> Mapping[str, str]:
        """A folder carries our own environment, which says nothing about the agent's."""
        return {} if self.is_folder else self.container.env


def agent(
    old: Layout, source: Provenance, target: Placement, options: RestoreOptions
) -> tuple[Account, bool]:
    """Who will run the agent, and whether the recorded paths still hold for them."""
    container, accounts = target.container, target.accounts
    account, kept = Account("", old.uid, old.gid, unescape(old.home)), True
    if options.user:
        account, kept = accounts.find(options.user), False
    elif target.is_folder:
        pass
    elif not source.image or _user(source.user) != _user(container.user):
        account, kept = accounts.find(container.user), False
    elif source.image != container.image:
        # Another image may give the same home to another uid, or another home to the same one.
        owners = [a for a in accounts.listed if a.home == account.home and a.uid and old.uid]
        if owners and all(owner.uid != old.uid for owner in owners):
            account = owners[0]
        elif not target.has_home and not owners:
            same = (a for a in accounts.listed if a.uid == old.uid)
            account, kept = next(same, None) or accounts.find(container.user), False
    home = absolute(target.env.get("HOME"))
    if home and not (kept and accounts.find(container.user).uid != account.uid):
        account = account._replace(home=home)
    return account._replace(home=options.home or account.home), kept


def _user(user: str) -> str:
    return "0" if user in ("", "root", "0:0", "root:root") else user


def working_directory(old: Layout, source: Provenance, target: Placement, home: str) -> str:
    work, container = unescape(old.work), target.container
    offered = absolute(container.workdir) or "/"
    if target.is_folder or target.work_is_nested:
        return work
    if not work:
        return offered
    if offered == "/":
        return work if target.has_work else _carried(work, unescape(old.home), home)
    if within(work, offered):
        return work
    # The agent worked where its container started, and this one starts elsewhere on purpose.
    redirected = work == source.workdir != "/" and not within(offered, work) and not container.mount_of(work)
    return work if target.has_work and not redirected else offered


def relocated(old: Layout, target: Placement, account: Account, kept: bool, work: str, config: str) -> Layout:
    """`work` is a real path. `config` overrides the config directory."""
    env, home = target.env, account.home
    old_home, old_work, old_config = unescape(old.home), unescape(old.work), unescape(old.config)
    moved = bool(old_work) and work != old_work

    def carried(path: str) -> str:
        inner = _carried(path, old_work, work) if old_work != old_home else path
        return inner if inner != path else _carried(path, old_home, home)

    config = config or absolute(env.get("CLAUDE_CONFIG_DIR"), work) or ""
    config = config or (carried(old_config) if kept and old_config else join(home, ".claude") if home else "")
    old_name = name = basename(unescape(old.project))
    given = env.get("CLAUDE_CODE_PROJECT_DIR_NAME", "") if env.get("CLAUDE_CONFIG_DIR") else ""
    if given.strip(".") and "/" not in given:
        name = given
    elif old_work and (moved or (config != old_config and not kept)):
        name = slug(work)
    project = join(config, "projects", name) if config else unescape(old.project)

    memory = unescape(old.memory)
    if old_config and dirname(dirname(memory)) == join(old_config, "projects"):
        # A slug other than the transcript's is that of the main work tree, which stays where it is.
        holder = basename(dirname(memory))
        memory = join(config, "projects", name if holder == old_name or name == given else holder, "memory")
    else:
        memory = carried(memory)

    temp, old_temp, scratch = "", unescape(old.temp), unescape(old.scratch)
    if old_temp:
        parent = next(filter(None, (absolute(env.get(name)) for name in _TEMP_VARIABLES)), None)
        temp = join(parent or (carried(dirname(old_temp)) if kept else "/tmp"), f"claude-{account.uid}")
        if kept and not parent and account.uid == old.uid:
            temp = carried(old_temp)
        if moved:
            scratch = _carried(scratch, join(old_temp, slug(old_work)), join(old_temp, slug(work)))
        scratch = _carried(scratch, old_temp, temp)

    # A home of `/` anchors every stray path, and those must not follow it elsewhere.
    folders = (project, memory, config, scratch, temp, work, "/" if old_home == "/" else home)
    project, memory, config, scratch, temp, work, home = map(escape, folders)
    return Layout(project, memory, config, scratch, temp, work, home, account.uid, account.gid, old.git_base)


def _carried(path: str, old: str, new: str) -> str:
    """Where a path goes when the folder `old` becomes `new`."""
    if old in ("", "/") or not new or not within(path, old):
        return path
    return new.rstrip("/") + path[len(old) :] or "/"


def moved_path(path: str, old: Layout, new: Layout) -> str:
    """An absolute path that a link or a pointer file holds, in its new place. Other text stays."""
    if absolute(path) != path or old.anchors == new.anchors:
        return path
    return new.absolute(old.stored(path))
