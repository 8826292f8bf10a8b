"""What a release stored opens, whole, in every later one."""

import json
import os
import shutil
from pathlib import Path

import pytest

from agentstated.state import directory
from tests.rig.agents import tree

FIXTURES = Path(__file__).parent / "fixtures/format-1"
ID = "00000000-0000-4000-8000-000000000001"
FILE, PROGRAM = 0o100644, 0o100755


@pytest.mark.parametrize("kind", ["plain", "encrypted"])
def test_a_store_and_a_spool_of_format_1_open(kind, cli, tmp_path):
    shutil.copytree(FIXTURES / kind / "store", cli.store)
    spool = directory.for_store(cli.state_dir, "spool", str(cli.store))
    shutil.copytree(FIXTURES / kind / "spool", spool / "left")
    if kind == "encrypted":
        assert cli("cat", ID, "notes.md").returncode == 8
        cli.env["AGENTSTATED_ENCRYPTION_IDENTITY_FILE"] = FIXTURES / "key.txt"
    (tmp_path / "empty").mkdir()
    cli.ok("sync", "--root", tmp_path / "empty", "--allow-empty")
    shutil.rmtree(cli.state_dir)

    cli.ok("verify")
    cli.ok("restore", ID, "--to", out := tmp_path / "out")
    assert tree(out / "workspaces/demo") == {
        "CLAUDE.md": (FILE, b"Be brief.\n"),
        os.fsdecode(b"caf\xe9 100%.sh"): (PROGRAM, b"echo hi\n"),
        "empty": (0o40755, None),
        "large.txt": (FILE, b"".join(b"line %d\n" % (n % 1000) for n in range(400_000))),
        "link": (0o120777, "notes.md"),
        "notes.md": (FILE, b"version 4\n"),
        "token.txt": (FILE, b"*" * 24 + b"\n"),
    }
    assert (out / f"tmp/claude-1000/-workspaces-demo/{ID}/scratchpad/plan.txt").read_text() == "step 1\n"
    said = [event["text"] for event in json.loads(cli.ok("log", ID, "--json"))]
    assert said == ["Write the notes.", "Turn 1.", "Turn 2.", "Turn 3.", "Turn 4."]
    assert cli.ok("cat", ID, "gone.txt", "--at", "1") == "deleted later\n"
    assert [row["id"] for row in cli.json("ls", "--tag", "run=1")] == [ID]
    assert "pinned" in cli("rm", ID).stderr

    assert cli.ok("cat", "s", "project/s.jsonl") == "one\ntwo\nthree\nfour\nfive\nsix\nseven\n"
    assert [cli.ok("cat", "s", name) for name in ("a", "p")] == ["final", "packed"]
    assert "thinned" in cli("cat", "s", "a", "--at", "1").stderr
