"""What `sync` offers a CI job."""

import io
import os
import shlex
import signal
import tarfile

import pytest
from markdown_it import MarkdownIt

from agentstated.capture.result import CaptureResult, SessionResult
from agentstated.cli.summary import markdown
from agentstated.errors import DamagedError, Exit
from agentstated.jobs.job import Account
from agentstated.spool import export as spool_export
from tests.rig.agents import Agent, Stored, unpacked
from tests.rig.product import EXECUTABLE


@pytest.fixture
def agent(tmp_path):
    return Agent(tmp_path / "root").say()


def test_tags_find_a_run_and_any_host_honours_its_retention(agent, cli, tmp_path, until):
    other = Agent(tmp_path / "other").say()
    cli.ok("sync", "--root", agent.root, "--tag", "run=1", "--tag", "job=a=b c", "--retain", "1s")
    cli.ok("sync", "--root", other.root, "--tag", "run=2")
    assert [row["id"] for row in cli.json("ls", "--tag", "run=1", "--tag", "job=a=b c")] == [agent.id]
    cli.env |= {"AGENTSTATED_STATE_DIR": tmp_path / "pruner", "AGENTSTATED_HOST_ID": "pruner"}
    until(lambda: agent.id in cli.ok("prune"))
    assert [row["id"] for row in cli.json("ls")] == [other.id]


def test_included_files_are_kept_without_a_transcript_and_nothing_at_all_is_an_error(cli, tmp_path):
    silent = Agent(tmp_path / "root")
    silent.write("other.txt")
    sync = ["sync", "--root", silent.root, "--include", "reports/**"]
    done = cli(*sync, cwd=silent.path("."))
    assert (done.returncode, "--allow-empty" in done.stderr) == (Exit.NOT_FOUND, True)
    assert cli.json(*sync, "--allow-empty", cwd=silent.path("."))["sessions"] == []
    silent.write("reports/a.xml", "<ok/>")
    (session,) = cli.json(*sync, cwd=silent.path("."))["sessions"]
    stored = Stored(cli, session["id"])
    assert stored.files() == {"/workspaces/demo/reports/a.xml"}
    cli.ok("restore", session["id"], "--to", tmp_path / "back")
    assert (tmp_path / "back/workspaces/demo/reports/a.xml").read_text() == "<ok/>"


def test_named_variables_are_masked_and_those_that_cannot_be_are_named(agent, cli):
    agent.say("use plain-looking").write("notes.txt", "plain-looking, abc")
    names = ["--mask-env", "WORDS,TINY", "--mask-env", "FORGOTTEN"]
    done = cli(
        "sync", "--root", agent.root, *names, env={"WORDS": "plain-looking", "TINY": "abc"}, check=True
    )
    assert b"plain-looking" not in unpacked(cli.folder)
    assert Stored(cli, agent.id)["notes.txt"].endswith(b", abc")
    assert "TINY" in done.stderr
    assert "FORGOTTEN" in done.stderr


def test_the_transcript_meets_the_deadline_and_the_leftovers_bring_the_rest(agent, cli, wire, s3, tmp_path):
    cli.env |= wire.env
    agent.write("bulk.bin", os.urandom(3 << 20))
    agent.write("notes.txt", "plain-looking")
    wire.fail("reset", times=None, method="PUT", key="/packs/")
    left, summary = tmp_path / "left.tar", tmp_path / "summary.md"
    flags = ["--deadline", "4s", "--leftovers", left, "--summary", summary, "--mask-env", "WORDS"]
    done = cli("sync", "--root", agent.root, *flags, env={"WORDS": "plain-looking"})
    assert done.returncode == Exit.STORE, done.stderr
    assert "agentstated sync --leftovers-from left.tar" in summary.read_text()
    assert left.stat().st_mode & 0o077 == 0
    cli.env["AGENTSTATED_STATE_DIR"] = tmp_path / "elsewhere"
    early = Stored(cli, agent.id)
    assert early[agent.transcript] == agent.path(agent.transcript).read_bytes()
    assert "bulk.bin" not in early

    wire.heal()
    whole, keys, foreign = left.read_bytes(), s3.keys(), io.BytesIO()
    with tarfile.open(fileobj=foreign, mode="w") as tar:
        tar.addfile(tarfile.TarInfo("../outside"))
    for damaged in (whole[: 2 << 20], whole[:9000] + bytes(16) + whole[9016:], foreign.getvalue()):
        (bad := tmp_path / "bad.tar").write_bytes(damaged)
        with pytest.raises(DamagedError):
            spool_export.store_from(str(bad), s3.store())
    assert s3.keys() == keys

    assert cli.json("sync", "--leftovers-from", left)["sessions"][0]["objects"]
    assert spool_export.store_from(str(left), s3.store()) == {agent.id: 0}
    stored = Stored(cli, agent.id)
    assert stored["bulk.bin"] == agent.path("bulk.bin").read_bytes()
    assert stored["notes.txt"] != b"plain-looking"


def test_a_signal_during_an_outage_still_leaves_leftovers(agent, cli, wire, spawn, tmp_path, until):
    cli.env |= wire.env
    wire.fail("reset", times=None, method="PUT")
    left = tmp_path / "left.tar"
    process = spawn(EXECUTABLE, "sync", "--root", agent.root, "--deadline", "1h", "--leftovers", left)
    until(lambda: wire.seen("PUT", "sessions/"))
    process.send_signal(signal.SIGTERM)
    assert process.wait(60) == Exit.STORE
    with tarfile.open(left) as tar:
        assert any(agent.id in name for name in tar.getnames())


def test_the_summary_is_appended_and_its_commands_work(agent, cli, tmp_path):
    summary = tmp_path / "summary.md"
    summary.write_text("Earlier text")
    agent.write("result.txt", "42")
    cli.ok("sync", "--root", agent.root, "--summary", summary, "--tag", "job=it's $(late)")
    assert summary.read_text().startswith("Earlier text\n")
    (block,) = (token for token in MarkdownIt().parse(summary.read_text()) if token.type == "fence")
    restore, ls = (shlex.split(line)[1:] for line in block.content.splitlines())
    cli.ok(*restore, cwd=tmp_path)
    assert (tmp_path / "agent-state/workspaces/demo/result.txt").read_text() == "42"
    assert [row["id"] for row in cli.json(*ls)] == [agent.id]


@pytest.mark.parametrize(
    "text",
    [
        "<img src=x>",
        "[a](b) **c** @all",
        "` <b> `` x",
        "a | b \\| c\\",
        "x\n\n# y\r```\n<b>",
        "\x1b[2J\udcff",
    ],
)
def test_text_from_an_agent_stays_text_in_the_summary(text):
    def page(text):
        session = SessionResult(text, text, text, "c", "d", 1, 1, {}, [])
        return markdown(Account(CaptureResult([session]), text, text), text, {text: text})

    def shape(page):
        tokens = MarkdownIt().enable("table").parse(page)
        return [(token.type, [child.type for child in token.children or ()]) for token in tokens]

    assert shape(page(text)) == shape(page("plain"))
    assert page(text).replace("\n", "").isprintable()
