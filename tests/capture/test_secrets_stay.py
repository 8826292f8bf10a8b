"""Live credentials reach neither the store, the spool, the ledgers nor the logs."""

import json

from tests.rig.agents import Agent, Stored, unpacked
from tests.rig.model import tool
from tests.rig.tools import require_root

SECRET = "q7Hw2LmZx9Rt4VbN8sKd3PfY6cJg"
MASK = b"*" * len(SECRET)


def test_a_secret_is_masked_in_every_kind_and_the_checkpoint_says_where(agent, sync, cli, monkeypatch):
    monkeypatch.setenv("DEPLOY_TOKEN", SECRET)
    monkeypatch.setenv("HARMLESS", "an-ordinary-value-of-the-environment")
    agent.say(f"use {SECRET}")
    paths = ["a.txt", "CLAUDE.md", f"{agent.scratchpad}/n"]
    for path in paths:
        agent.write(path, f"<{SECRET}>")
    agent.write("big.bin", b"\0" * ((8 << 20) - 9) + SECRET.encode() + b"\0" * 99)
    agent.path("link").symlink_to(f"/x/{SECRET}")
    stored = sync(agent)
    assert [stored[path] for path in paths] == [b"<" + MASK + b">"] * 3
    assert stored.entries[agent.transcript].masked == ("DEPLOY_TOKEN",)
    everything = unpacked(cli.store, cli.state_dir)
    assert SECRET[:9].encode() not in everything and SECRET[9:].encode() not in everything
    assert b"an-ordinary-value" not in everything


def test_a_file_named_after_a_secret_is_stored_under_a_sealed_name(
    agent, sync, cli, command, monkeypatch, tmp_path
):
    monkeypatch.setenv("DEPLOY_TOKEN", SECRET)
    agent.write(f"{SECRET}.txt", "kept")
    assert not sync(agent).skipped
    assert SECRET.encode() not in unpacked(cli.store, cli.state_dir)
    assert command("restore", agent.id, "--to", tmp_path / "out", "--unseal") == 0
    assert (tmp_path / f"out{agent.cwd}/{SECRET}.txt").read_text() == "kept"


def test_a_mask_holds_across_appends_and_outlives_the_secrets_source(agent, sync, cli):
    credentials = agent.write(f"{agent.config}/.credentials.json", json.dumps({"a": {"accessToken": SECRET}}))
    agent.write("log", "x" * 100 + SECRET[:15])
    sync(agent)
    agent.append("log", SECRET[15:] + "\n")
    assert sync(agent)["log"] == b"x" * 100 + MASK + b"\n"
    credentials.unlink()
    agent.append("log", SECRET)
    assert sync(agent)["log"] == b"x" * 100 + MASK + b"\n" + MASK
    everything = unpacked(cli.store, cli.state_dir)
    assert SECRET[:12].encode() not in everything and SECRET[15:].encode() not in everything


def test_a_daemon_masks_a_secret_that_straddles_two_appends_to_a_long_transcript(
    daemon, containers, cli, stored
):
    require_root()
    running = daemon()
    agent = Agent(f"/proc/{containers.run(env={'API_KEY': SECRET}).pid}/root").say("x" * 300_000)
    size = stored(agent).summary.size
    agent.append(agent.transcript, '{"text":"' + SECRET[:5])
    stored(agent, lambda found: found.summary.size > size)
    agent.append(agent.transcript, SECRET[5:] + '"}\n')
    assert stored(agent, lambda found: found[agent.transcript].endswith(b"\n"))[agent.transcript].endswith(
        b'"' + MASK + b'"}\n'
    )
    running.stop()
    assert SECRET[5:].encode() not in unpacked(cli.store, cli.state_dir) + running.log().encode()


def test_a_masked_transcript_resumes_in_the_real_cli(daemon, containers, model, cli, stored):
    daemon()
    model.on("LEAK", tool("Bash", command="sleep 0.5; env | tee env.txt"), "Printed.")
    box = containers.run(*model.docker_args)
    session = json.loads(box.exec(*model.command("LEAK"), env={"ONLY_ITS_TOKEN": SECRET}).stdout)[
        "session_id"
    ]
    cli.ok("sync", box.name)
    assert b"ONLY_ITS_TOKEN=" + MASK in Stored(cli, session)["env.txt"]
    assert SECRET.encode() not in unpacked(cli.store, cli.state_dir)
    fresh = containers.run(*model.docker_args)
    done = cli("restore", session, fresh.name)
    assert done.returncode == 3 and "env.txt" in done.stdout + done.stderr
    model.ask(fresh, "and now?", "--resume", session)
    assert f"ONLY_ITS_TOKEN={MASK.decode()}" in str(model.last_conversation())


def test_the_state_directory_and_a_local_store_are_private(agent, sync, cli):
    sync(agent)
    paths = [path for folder in (cli.store, cli.state_dir) for path in (folder, *folder.rglob("*"))]
    assert [path for path in paths if path.stat().st_mode & 0o077] == []


def test_a_vendors_token_is_sealed_in_working_files_and_memory(agent, sync, cli, command, tmp_path):
    token = f"ghp_{SECRET}Zb5Tn1Xc"
    files = {
        "deploy.sh": f"gh {token}\n",
        f"{token}.log": "named after it",
        "CLAUDE.md": f"{token}\n",
        "big": f"{'x' * (2**20 - 9)} {token}\n" * 3,
    }
    for name, text in (files | {"README": f"ghp_{'x' * 36}\n"}).items():
        agent.write(name, text)
    assert b"*" not in sync(agent)["README"]
    assert SECRET[6:].encode() not in unpacked(cli.store, cli.state_dir)
    assert command("restore", agent.id, "--to", tmp_path / "out", "--unseal") == 0
    assert {name: (tmp_path / f"out{agent.cwd}" / name).read_text() for name in files} == files
