import pytest

from agentstated.agents.registry import agent_named
from agentstated.archive.layout import Layout
from agentstated.archive.records import Provenance
from agentstated.restore import relocation
from agentstated.restore.options import RestoreOptions
from agentstated.runtimes.accounts import Accounts
from agentstated.runtimes.container import Container, Mount, Workspace

PASSWD = "root:x:0:0::/root:/bin/sh\nagent:x:1000:1000::/home/agent:/bin/sh\n"
OLD = Layout(
    "/cfg/projects/-w",
    "/cfg/projects/-main/memory",
    "/cfg",
    "/t/claude-1000/-w/id",
    "/t/claude-1000",
    "/w",
    "/home/agent",
    1000,
    1000,
)


def moved(passwd=PASSWD, has_work=True, **fields):
    """From a root container whose agent ran as 1000, with its own config and temp directories."""
    described = {"image": "image", "workdir": "/w", "created_ns": 1} | fields
    container = Container("id", "name", Workspace("w", "name"), **described)
    target = relocation.Placement(container, Accounts(passwd), has_home=True, has_work=has_work)
    source = Provenance("host", "w", image="image", workdir="/w")
    account, same_user = relocation.find_account(OLD, source, target, RestoreOptions())
    work = relocation.working_directory(OLD, source, target, account.home)
    new = Layout("", work=work, home=account.home, uid=account.uid, gid=account.gid)
    return agent_named("").relocate(OLD, new, container.env, same_user)


@pytest.mark.parametrize("fields", [{}, {"user": "root"}, {"env": {"HOME": "/root"}}, {"image": "rebuilt"}])
def test_the_same_user_keeps_what_only_the_agents_process_knew(fields):
    assert moved(**fields) == OLD


def test_a_rebuilt_image_may_give_the_home_another_uid():
    new = moved(PASSWD.replace("1000", "1234"), image="rebuilt")
    assert (new.uid, new.home, new.temp) == (1234, "/home/agent", "/t/claude-1234")


def test_a_uid_without_an_account_lives_where_docker_puts_it():
    new = moved(user="4321:7")
    assert (new.uid, new.gid, new.config, new.temp) == (4321, 7, "/.claude", "/tmp/claude-4321")
    assert new.memory == "/.claude/projects/-main/memory"


def test_the_targets_environment_wins():
    env = {
        "CLAUDE_CONFIG_DIR": "/c",
        "CLAUDE_CODE_PROJECT_DIR_NAME": "p",
        "CLAUDE_CODE_TMPDIR": "/a",
        "TMPDIR": "/b",
    }
    new = moved(env=env)
    assert (new.project, new.scratch) == ("/c/projects/p", "/a/claude-1000/-w/id")


@pytest.mark.parametrize(
    ("fields", "work"),
    [
        ({"workdir": "/", "has_work": False}, "/w"),
        ({"workdir": "/w/sub"}, "/w"),
        ({"workdir": "/app"}, "/app"),
        ({"workdir": "/app", "has_work": False}, "/app"),
        ({"workdir": "/app", "mounts": (Mount("/w", "bind"),)}, "/w"),
    ],
)
def test_the_working_directory(fields, work):
    assert moved(**fields).work == work
