"""One daemon with several stores, on the real engine."""

import json
import os
import signal

import pytest

from agentstated import config
from agentstated.errors import Exit
from agentstated.settings import MIB
from agentstated.spool.overlay import open_archive
from tests.jobs.scripts import AGENT, SESSION, TRANSCRIPT
from tests.rig.agents import unpacked
from tests.rig.scene import Boxed
from tests.rig.tools import require_root

TURN = AGENT + f"say $WHO; cat {TRANSCRIPT}"


@pytest.fixture
def tenants(cli, tmp_path):
    """Writes the settings: a tenant for each keyword, with its store and any further lines."""
    cli.env["AGENTSTATED_CONFIG"] = file = tmp_path / "config.toml"

    def write(top="", **entries):
        text = (f'[[tenants]]\nworkspaces = "{name}/*"\n{lines}\n' for name, lines in entries.items())
        file.write_text(top + "\n" + "".join(text))

    return write


def turn(containers, workspace, *flags):
    labels = {
        "agentstated.workspace": workspace,
        "agentstated.restore": "latest",
        "agentstated.tag.who": workspace,
    }
    return containers.run(*flags, labels=labels, env={"WHO": workspace}, command=TURN)


def test_a_tenant_whose_store_is_down_and_spool_full_holds_up_no_other(
    cli, daemon, containers, tenants, wire, tmp_path, until
):
    require_root()
    url = wire.env["AGENTSTATED_STORE"]
    tenants('spool.max_size = "32MiB"', acme='store = "acme"', down=f'store = "{url}"')
    wire.down()
    running = daemon(wait=False)
    stuck = Boxed(containers.run(labels={"agentstated.workspace": "down/w"})).say()
    stuck.write("bulk", os.urandom(40 * MIB))
    until(lambda: "waiting for room" in str(running.status()["problems"]) if running.log() else False, 60)
    for count in (1, 2):
        for workspace in ("acme/w", "plain"):
            box = turn(containers, workspace)
            assert cli.json("wait", box.id)["complete"]
            assert [workspace in line for line in box.logs().splitlines() if "content" in line] == [
                True
            ] * count
    assert b"plain" not in unpacked(tmp_path / "acme")
    assert b"acme/w" not in unpacked(cli.store)
    assert [row["tags"] for row in cli.json("ls", "--workspace", "acme/w")] == [{"who": "acme/w"}]
    stores = running.status()["stores"]
    assert [(each["workspaces"], bool(each["problems"])) for each in stores] == [
        ([], False),
        (["acme/*"], False),
        (["down/*"], True),
    ]
    stuck.box.kill()
    assert cli("wait", stuck.box, "--timeout", "0").returncode == 124
    wire.up()
    assert cli.ok("wait", stuck.box) == f"{stuck.id}\n"


def test_a_reload_adds_a_tenant_and_a_bad_one_gets_no_other_store(
    cli, daemon, containers, tenants, tmp_path, until
):
    tenants()
    running = daemon()
    tenants(acme='store = "acme"\nretention.max_age = "soon"')
    running.signal(signal.SIGHUP)
    until(lambda: not running.ask()["healthy"])
    box = containers.run(labels={"agentstated.workspace": "acme/w"}, env={"WHO": "acme"}, command=TURN)
    until(lambda: "entry for workspace acme/w was refused" in str(running.ask()["problems"]))
    tenants(acme='store = "acme"')
    running.signal(signal.SIGHUP)
    assert cli.json("wait", box)["store"] == str(tmp_path / "acme")
    assert SESSION.encode() not in unpacked(cli.store)

    # Retention alone needs no restart, and the tenant's policy is the one that is applied.
    tenants(acme='store = "acme"\nretention = { max_age = "0", prune_every = "1s" }')
    running.signal(signal.SIGHUP)
    archive = open_archive(config.load(env=cli.environment()).for_workspace("acme/w"))
    until(lambda: not archive.session(SESSION).exists)
    assert running.log().count("restarting for the new settings") == 1


def test_run_and_restore_find_the_store_from_the_container(cli, containers, tenants, tmp_path):
    tenants(acme='store = "acme"')
    labels = {"agentstated.workspace": "acme/w"}
    arguments = containers.arguments(labels=labels, command=AGENT + "say hi")
    assert json.loads(cli.ok("run", "--json", "--", *arguments))["store"] == str(tmp_path / "acme")
    assert not cli.store.exists()
    cli.ok("restore", "latest", containers.create(labels=labels))
    assert cli("restore", SESSION, containers.create()).returncode == Exit.NOT_FOUND
