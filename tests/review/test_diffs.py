import random
import re

import pytest

from agentstated.review import diffs


def applied(before, patch):
    old, new, at = before.splitlines(True), [], 0
    for line in patch.replace("\n\\ No newline at end of file\n", "\r").splitlines(True):
        line = line.removesuffix("\r")
        if hunk := re.match(r"@@ -(\d+),(\d+)", line):
            start = int(hunk[1]) - (hunk[2] != "0")
            new, at = new + old[at:start], start
            continue
        if line[0] != "+":
            assert old[at] == line[1:]
            at += 1
        if line[0] != "-":
            new.append(line[1:])
    return "".join(new + old[at:])


@pytest.mark.parametrize("budget", [0, 60, diffs._BUDGET])
def test_a_patch_leads_from_one_text_to_the_other_whatever_the_budget(monkeypatch, budget):
    monkeypatch.setattr(diffs, "_BUDGET", budget)
    rng = random.Random(budget)
    for _ in range(200):
        old = "".join(rng.choices("ab\n\n", k=rng.randrange(60)))
        new = "".join(c if rng.random() < 0.95 else rng.choice(["", "c\n"]) for c in old + "a")
        assert applied(old, diffs.unified(old.encode(), new.encode()).text) == new


def test_two_checkpoints_are_compared_file_by_file(shelf, monkeypatch):
    monkeypatch.setattr(diffs, "MAX_TEXT", 100)
    author = shelf.author("s")
    author.commit({"work/src/a": b"1\n2\n", "work/gone": b"x\n", "work/run": b"ls\n", "work/same": b"="})
    files = {"work/src/a": b"1\n3\n", "work/png": b"\0", "work/huge": b"x" * 101}
    author.commit(files, removed=["work/gone"], deleted=["work/README"])
    author.commit({"work/run": author.entry("work/run", b"ls\n", 0o755)})
    found = {c["path"]: (c["status"], c["note"][:9]) for c in shelf.json("diff", "s", "--from", 1)}
    assert found == {
        "/app/README": ("removed", "came with"),
        "/app/gone": ("removed", ""),
        "/app/huge": ("added", "too large"),
        "/app/png": ("added", "binary, 0"),
        "/app/run": ("changed", "mode 644 "),
        "/app/src/a": ("changed", ""),
    }
    assert shelf("diff", "s", "--from", 1, "--at", 2, "--path", "src").out == (
        "changed /app/src/a\n--- a/app/src/a\n+++ b/app/src/a\n@@ -1,2 +1,2 @@\n 1\n-2\n+3\n"
    )
    assert "+1 -1" in shelf("diff", "s", "--from", 1, "--stat").out
    assert [change["path"] for change in shelf.json("diff", "s")] == ["/app/run"]
    assert len(shelf.json("diff", "s", "--at", 1)) == 4
    assert shelf("diff", "s", "--path", "typo").code == 4


def test_two_sessions_pair_their_transcripts(shelf):
    shelf.closed("a", "one", files={"work/f": b"same"})
    shelf.closed("b", "two", files={"work/f": b"same"})
    assert [(c["stored"], c["status"]) for c in shelf.json("diff", "a", "b")] == [
        ("project/b.jsonl", "changed")
    ]


def test_compaction_is_no_change(shelf):
    author = shelf.author("s").commit({"work/log": b"0\n"})
    for n in range(10):
        author.commit(append={"work/log": b"%d\n" % n})
    before = author.writer.state.files["work/log"].pieces
    author.commit().compact()
    assert author.writer.state.files["work/log"].pieces != before
    assert shelf.json("diff", "s", "--from", 11) == []
