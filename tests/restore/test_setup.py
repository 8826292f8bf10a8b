"""The agent's set-up: kept sealed for its workspace, and brought back only there."""

import json
import os
import shutil
import time
from dataclasses import replace

import pytest

from agentstated import config
from agentstated.archive import compaction
from agentstated.archive.sink import StoreSink
from agentstated.errors import DamagedError
from agentstated.fs.local import LocalFilesystem
from agentstated.redact.keyring import Keyring
from agentstated.restore.marker import MARKER
from agentstated.restore.restorer import RestoreOptions, restore
from agentstated.runtimes.container import Mount, Workspace
from agentstated.saver import setup
from agentstated.stores.factory import open_store
from tests.rig.agents import WORK, Agent, Stored, tree, unpacked
from tests.rig.codex import Thread
from tests.rig.model import tool
from tests.rig.simulation import Simulation

CONFIG = "/home/agent/.claude"
CODEX = "/home/agent/.codex"
SETTINGS = '{"permissions": {"deny": ["Bash(curl-marker:*)"]}}'
LOGIN = "made-up-login-5e1c7a9b3d2f"
GLOBAL = {"mcpServers": {"notes": {"command": "serve-marker"}}}


@pytest.fixture
def box(cli, tmp_path):
    return Simulation(cli, tmp_path)


def set_up(agent):
    agent.write(f"{CONFIG}/settings.json", SETTINGS)
    agent.write(f"{CONFIG}/hooks/hook-marker.sh", "echo hooked").chmod(0o750)
    agent.path(f"{CONFIG}/hooks/link").symlink_to("hook-marker.sh")
    agent.write(f"{CONFIG}/.credentials.json", json.dumps({"claudeAiOauth": {"accessToken": LOGIN}}))
    agent.write(f"{CONFIG}/history.jsonl", f'{{"display": "typed-marker {LOGIN}"}}\n')
    agent.write("/home/agent/.claude.json", json.dumps(GLOBAL | {"primaryApiKey": "k", "numStartups": 3}))
    agent.write(".claude/settings.local.json", SETTINGS)
    agent.write("node_modules/x/index.js")
    agent.say()
    yield 2


def restored(box, folder, options=None, agent=None, **container):
    """The report of a restore into a folder that stands for a new container."""
    folder.mkdir(exist_ok=True)
    settings, held = config.load(env=box.cli.environment()), box.stored(agent)
    target = replace(box.container, id=os.urandom(32).hex(), **container)
    with LocalFilesystem.of_folder(folder) as fs:
        return restore(settings, held.session, held.state.point, target, fs, options or RestoreOptions())


def test_it_is_wholly_sealed_and_comes_back_without_the_login(box, cli, command, tmp_path):
    box.follow(set_up(box.create()))
    assert b"marker" not in unpacked(cli.store, cli.state_dir)
    held = box.stored()
    assert not any("settings" in path for path in held.entries)
    store = open_store(config.load(env=cli.environment()))
    compaction.compact(held.session.objects, StoreSink(store), held.state.copy())
    assert command("prune", "--thin-after", "0s", "--files-max-age", "0s") == command("verify") == 0

    report, new = restored(box, tmp_path / "new"), tmp_path / "new" / CONFIG[1:]
    assert tree(new / "hooks") == tree(box.agent.path(f"{CONFIG}/hooks"))
    assert (new / "settings.json").read_text() == SETTINGS
    assert (tmp_path / "new" / WORK[1:] / ".claude/settings.local.json").read_text() == SETTINGS
    assert json.loads((new.parent / ".claude.json").read_text()) == GLOBAL
    assert "typed-marker ****" in (new / "history.jsonl").read_text()
    assert LOGIN.encode() not in unpacked(tmp_path / "new")
    assert report.todo == ["log in to Claude Code", f"install the dependencies in {WORK}/node_modules"]
    again = restored(box, tmp_path / "new", env={"ANTHROPIC_API_KEY": "given"})
    assert (again.setup, again.todo) == ([], report.todo[1:])


@pytest.mark.parametrize(
    ("target", "why"),
    [
        ({"workspace": Workspace("other", "label")}, "only to its own workspace"),
        ({"mounts": (Mount(CONFIG, "bind", shared=True),)}, "a mount that others share"),
        ({}, "lacks the key"),
    ],
)
def test_it_stays_away_and_the_report_says_so(box, cli, tmp_path, target, why):
    box.follow(set_up(box.create()))
    if not target:
        os.unlink(config.load(env=cli.environment()).secrets.key_file)
    report = restored(box, tmp_path / "new", RestoreOptions(unseal=True), **target)
    assert not (tmp_path / "new" / CONFIG[1:] / "settings.json").exists()
    assert any(f"{CONFIG}/settings.json" in task and why in task for task in report.todo)


def test_a_fork_into_another_workspace_holds_none_of_it_and_says_so(box, command, capsys, tmp_path):
    box.follow(set_up(box.create()))
    capsys.readouterr()
    assert command("fork", box.agent.id, "--workspace", "other") == 0
    fork = Agent(tmp_path, session=capsys.readouterr().out.strip())
    assert not any(part.file for part in box.stored(fork).state.setup.values())
    report = restored(box, tmp_path / "new", agent=fork, workspace=Workspace("other", "label"))
    assert not report.setup
    assert any(f"{CONFIG}/settings.json" in task and "its own workspace" in task for task in report.todo)


def test_it_never_goes_over_a_file_or_through_a_link(box, tmp_path):
    box.follow(set_up(box.create()))
    (new := tmp_path / "new" / CONFIG[1:]).mkdir(parents=True)
    (new / "settings.json").write_text("{}")
    (new / "elsewhere").mkdir()
    (new / "hooks").symlink_to("elsewhere")
    report = restored(box, tmp_path / "new", RestoreOptions(force=True))
    assert (new / "settings.json").read_text() == "{}" and not os.listdir(new / "elsewhere")
    assert f"set up {CONFIG}/settings.json, {CONFIG}/hooks again" in report.todo[-1]


def test_it_follows_changes_and_deletions_between_sessions(box, tmp_path):
    def scenario(agent):
        yield from set_up(agent)
        yield 600
        agent.write(f"{CONFIG}/settings.json", "{}")
        shutil.rmtree(agent.path(f"{CONFIG}/hooks"))
        yield 2
        assert "config/hooks" not in box.stored().state.setup

    box.follow(scenario(box.create()))
    restored(box, tmp_path / "new")
    assert (tmp_path / "new" / CONFIG[1:] / "settings.json").read_text() == "{}"


def test_the_images_own_is_not_stored_and_a_broken_link_is_reported(box, tmp_path):
    box.image.write(f"{CONFIG}/settings.json", SETTINGS)
    agent = box.create().say()
    time.sleep(0.03)
    box.container = replace(box.container, created_ns=time.time_ns())
    agent.say()
    agent.path(f"{CONFIG}/keybindings.json").symlink_to("../dotfiles/keys.json")
    box.follow(iter([1]))
    assert "config/settings.json" not in box.stored().state.setup
    assert "a link to something" in restored(box, tmp_path / "new").todo[0]


def test_nothing_is_taken_from_the_host_or_when_it_is_off(box, cli, tmp_path):
    agent = box.create()
    box.container = replace(box.container, mounts=(Mount("/home/agent", "bind", shared=True),))
    box.container = replace(box.container, argv=("claude", "--session-id", agent.id))
    box.follow(set_up(agent))
    assert set(box.stored().state.setup) == {"work/.claude/settings.local.json"}

    cli.env["AGENTSTATED_CAPTURE_SETUP"] = "false"
    off = Simulation(cli, tmp_path / "off")
    off.follow(set_up(off.create()))
    assert not off.stored().state.setup


def test_what_the_agent_itself_writes_of_it_is_no_working_file(box, cli, tmp_path):
    agent = box.create().say()
    for name in ("hooks/guard.sh", "keybindings.json", "plugins/p/run.js", "notes.txt"):
        agent.use_write(f"{CONFIG}/{name}")
    agent.write(f"{CONFIG}/hooks/guard.sh", "echo marker")
    box.follow(iter([2]))
    assert box.stored().files("artifact") == {f"{CONFIG}/notes.txt"}
    assert b"marker" not in unpacked(cli.store, cli.state_dir)
    assert f"{CONFIG}/hooks/guard.sh" in restored(box, tmp_path / "new").setup
    restored(box, tmp_path / "other", workspace=Workspace("other", "label"))
    assert not (tmp_path / "other" / CONFIG[1:] / "hooks").exists()


def test_a_script_or_plugin_folder_that_is_gone_is_named(box, tmp_path):
    agent = box.create().say()
    commands = (
        'python3 "$HOME/my guard.py" >> /tmp/log.txt',
        f"{CONFIG}/hooks/kept.sh && {WORK}/check.sh; true",
        '"$CLAUDE_PROJECT_DIR"/x.sh',
        "echo 'torn",
    )
    hooks = {"PreToolUse": [{"hooks": [{"command": command} for command in commands]}]}
    markets = {"mine": {"source": {"source": "directory", "path": "/home/agent/market"}}, "odd": 3}
    agent.write(f"{CONFIG}/settings.json", json.dumps({"hooks": hooks, "extraKnownMarketplaces": markets}))
    server = {"command": "/opt/my tools/serve", "args": ["--out", "/tmp/out.db"]}
    agent.write("/home/agent/.claude.json", json.dumps({"mcpServers": {"notes": server}}))
    agent.write(f"{CONFIG}/hooks/kept.sh")
    agent.write("check.sh")
    box.follow(iter([2]))
    assert restored(box, tmp_path / "new").todo == [
        "put back /home/agent/my guard.py, /home/agent/market, /opt/my tools/serve, "
        "which Claude Code's set-up needs"
    ]


def test_codex_gets_its_variables_back_and_they_are_masked_elsewhere(box, cli, tmp_path):
    codex, variables = Thread(box.create().root), "NOTES_TOKEN=marker-4c1e9a7b3d\n"
    codex.write(f"{CODEX}/.env", variables)
    codex.write(f"{CODEX}/config.toml", '[mcp_servers.notes]\ncommand = "node"\nargs = ["/opt/notes.js"]\n')
    codex.say().run("env", variables)
    box.follow(iter([2]))
    assert b"marker" not in unpacked(cli.store, cli.state_dir)
    report = restored(box, tmp_path / "new", agent=codex)
    assert (tmp_path / "new" / CODEX[1:] / ".env").read_text() == variables
    assert report.todo == ["put back /opt/notes.js, which Codex's set-up needs"]


def test_codex_profiles_are_followed_and_their_names_are_sealed(box, cli, tmp_path):
    codex = Thread(box.create().root)

    def scenario():
        codex.say().write(f"{CODEX}/gone.config.toml")
        codex.write(f"{CODEX}/other.toml")
        yield 2
        first = box.stored(codex).state.setup["config/*.config.toml"]
        codex.say().path(f"{CODEX}/gone.config.toml").unlink()
        codex.write(f"{CODEX}/marker.config.toml", 'sandbox_mode = "read-only"')
        yield 2
        assert box.stored(codex).state.setup["config/*.config.toml"].check != first.check

    box.follow(scenario())
    assert b"marker" not in unpacked(cli.store, cli.state_dir)
    report = restored(box, tmp_path / "new", agent=codex)
    assert (report.setup, report.todo) == ([f"{CODEX}/marker.config.toml"], [])
    assert "read-only" in (tmp_path / "new" / CODEX[1:] / "marker.config.toml").read_text()


def test_redact_takes_a_part_that_holds_the_text(box, command, tmp_path):
    box.follow(set_up(box.create()))
    (texts := tmp_path / "texts").write_text("typed-marker\n")
    assert command("redact", "--all", "--text-from", texts, "--yes") == command("verify") == 0
    report = restored(box, tmp_path / "new")
    assert b"typed-marker" not in unpacked(tmp_path / "new") and f"{CONFIG}/settings.json" in report.setup
    assert f"set up {CONFIG}/history.jsonl again (it was redacted)" in report.todo


@pytest.mark.parametrize("name", ["./../x", "/etc/x", "./link/x", "./missing/x", "./link"])
def test_an_archive_cannot_reach_outside_itself(cli, name):
    class File:
        entry = type("Entry", (), {"size": 1})

        def chunks(self):
            inside = [setup.Member(".", "dir", 0o755), setup.Member("./link", "link", 0o777, b"/etc")]
            return [setup.seal(setup.pack([*inside, setup.Member(name, "file", 0o644)]), keyring)]

    keyring = Keyring.from_settings(config.load(env=cli.environment()))
    with pytest.raises(DamagedError, match="outside"):
        setup.unseal(File(), keyring)


def test_after_a_rebuild_a_deny_rule_still_refuses_and_a_hook_still_runs(
    cli, daemon, containers, model, until
):
    daemon()
    hook = {"matcher": "Bash", "hooks": [{"type": "command", "command": f"{CONFIG}/hooks/note.sh"}]}
    settings = {"permissions": {"deny": ["Bash(touch:*)"]}, "hooks": {"PostToolUse": [hook]}}
    model.on("TRY", tool("Bash", command="touch denied"), tool("Bash", command="echo > allowed"), "Done.")
    labels = {"devcontainer.local_folder": "/src/app"}
    first = containers.run(*model.docker_args, labels=labels)
    first.write(f"{CONFIG}/settings.json", json.dumps(settings))
    first.write(f"{CONFIG}/hooks/note.sh", "#!/bin/sh\necho ran > /tmp/hooked\n", mode=0o755)
    session = model.ask(first, "hello")["session_id"]
    first.remove()
    until(lambda: (held := Stored.find(cli, session)) and held.state.header.closed)

    rebuilt = containers.run(*model.docker_args, labels=labels)
    until(lambda: rebuilt.exists(MARKER))
    assert model.ask(rebuilt, "TRY", "--resume", session)["permission_denials"]
    assert rebuilt.sh("ls; cat /tmp/hooked").split() == ["allowed", "ran"]
