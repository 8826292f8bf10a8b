import pytest

from agentstated.archive.layout import Layout
from agentstated.archive.records import Skip
from agentstated.review import details
from tests.review.shelf import said


def wrote(path, message):
    call = {"type": "tool_use", "id": path, "name": "Write", "input": {"file_path": path, "content": ""}}
    return said([call], "assistant", id=message, model="opus", usage={"input_tokens": 10, "output_tokens": 3})


@pytest.fixture
def author(shelf):
    author = shelf.author("s")
    calls = [wrote("/app/a.py", "m1"), wrote("/app/.aws/keys", "m1"), wrote("/etc/motd", "m2")]
    text = b"".join([*calls, b'{"torn\n'])
    transcript = author.entry(author.transcript, text, masked=("API_KEY", "thinking:TOKEN"))
    files = {author.transcript: transcript, "work/a.py": b"pass\n", "config/CLAUDE.md": b"Be brief.\n"}
    author.commit(files, skipped={"work/.aws": Skip("credentials")}, deleted=["work/old.py"])
    return author.commit({"work/a.py": b"print()\n"}, close=True, summary={"gaps": {"abc": "killed"}})


def test_show_says_what_was_kept_and_what_was_not(shelf, author):
    shown = shelf.json("show", "s")
    assert shown["digest"] == author.writer.state.digest
    assert (shown["complete"], shown["gaps"]) == (False, {"abc": "killed"})
    assert [(use["model"], use["messages"], use["tokens"]["input"]) for use in shown["models"]] == [
        ("opus", 2, 20)
    ]
    assert shown["passed_over"] == {"torn": 1}
    assert shown["kinds"]["artifact"] == {"files": 1, "size": 8}
    assert shown["deleted"] == ["/app/old.py"]
    assert [absence["path"] for absence in shown["missing"]] == ["/app/.aws/keys", "/etc/motd"]
    assert shown["missing"][0]["reason"] == "credentials"
    masked, _, rest = shelf("show", "s").out.partition("signed thinking")
    assert "API_KEY" in masked and "TOKEN" not in masked and "TOKEN" in rest and "/etc/motd" in rest


def test_files_that_a_restore_moved_are_not_missing(shelf, author):
    author.commit(layout=Layout("/p", config="/c", work="/elsewhere"), close=True)
    assert "/app/a.py" not in [absence["path"] for absence in shelf.json("show", "s")["missing"]]


def test_foreign_and_replaced_branches_are_marked(shelf, author):
    shelf.closed("s", workspace="stranger")
    shelf.author("s", lane="replaced").commit(close=True)
    marks = [(b["chosen"], b["foreign"], b["replaced"]) for b in shelf.json("show", "s")["branches"]]
    assert sorted(marks) == [(False, False, True), (False, True, False), (True, False, False)]


def test_the_history_names_what_each_checkpoint_changed(shelf, author):
    first, second = shelf.json("show", "s", "--checkpoints")
    assert (first["removed"], second["written"], second["closed"]) == (["/app/old.py"], ["/app/a.py"], True)
    assert "written: a.py; closed" in shelf("show", "s", "--checkpoints").out
    assert shelf("cat", "s", "a.py", "--at", first["id"]).out == "pass\n"


def test_a_huge_transcript_is_read_only_on_request(shelf, author, monkeypatch):
    monkeypatch.setattr(details, "SCAN_LIMIT", 100)
    assert "were not read: --scan" in shelf("show", "s").out
    shown = shelf.json("show", "s", "--scan")
    assert shown["unscanned"] == 0 and shown["models"]


def test_a_damaged_transcript_leaves_the_rest_to_be_shown(shelf):
    shelf.closed("s")
    path = shelf.objects("s")[0]
    path.write_bytes(b"XXXX" + path.read_bytes()[4:])
    output = shelf("show", "s")
    assert output.code == 7 and "damaged" in output.err and "s.jsonl" in output.out


def test_a_session_that_never_closed_does_not_pass_for_complete(shelf):
    shelf.author("open").commit({"work/a.py": b"pass\n"})
    assert "live, captured up to " in shelf("show", "open").out
