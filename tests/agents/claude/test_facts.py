import json

import msgspec
import pytest

from agentstated.agents.claude.facts import MAX_CWDS, Facts


def lines(*entries, end="\n", separators=(",", ":")):
    return "".join(json.dumps(entry, separators=separators) + end for entry in entries).encode()


def learned(data):
    facts = Facts()
    facts.learn(data)
    return facts


def tool(name, **arguments):
    content = [{"type": "tool_use", "name": name, "input": arguments}]
    return {"type": "assistant", "cwd": "/w", "message": {"content": content}}


def prompt(content, **more):
    return {"type": "user", "cwd": "/w", "message": {"content": content}, **more}


def attachment(**fields):
    return {"type": "attachment", "attachment": fields}


@pytest.mark.parametrize(
    ("bom", "end", "separators"), [(b"", "\n", (",", ":")), (b"\xef\xbb\xbf", "\r\n", None)]
)
def test_finds_where_the_files_are(bom, end, separators):
    entries = [
        prompt("go", cwd="/first", slug="calm-otter"),
        tool("Write", file_path="/w/a/../b.txt"),
        tool("Edit", file_path="relative.txt"),
        tool("NotebookEdit", notebook_path="/tmp/claude-1000/s/123456789012/scratchpad/n.ipynb"),
        tool("Read", file_path="/w/only-read"),
        prompt([], toolUseResult={"bashEditDiff": {"changedFiles": ["/w/by-bash"]}}),
        attachment(type="plan_mode", planFilePath="/h/.claude/plans/other.md"),
        attachment(type="environment", snapshot={"scratchpadDirectory": "/tmp/pad"}),
        {"type": "file-history-delta", "trackingPath": ".env", "backup": {"backupFileName": "a@v1"}},
        {
            "type": "file-history-snapshot",
            "snapshot": {"trackedFileBackups": {"b": {"backupFileName": "b@v2"}}},
        },
        {"type": "relocated", "relocatedCwd": "/moved"},
    ]
    facts = learned(bom + lines(*entries, end=end, separators=separators))
    assert facts == Facts(
        cwds=["/first", "/w"],
        relocated="/moved",
        first_prompt="go",
        plans={"calm-otter.md", "other.md"},
        named={
            "/w/b.txt",
            "/w/relative.txt",
            "/w/by-bash",
            "/tmp/claude-1000/s/123456789012/scratchpad/n.ipynb",
        },
        scratchpads={"/tmp/pad", "/tmp/claude-1000/s/123456789012/scratchpad"},
        backups={"a@v1": ".env", "b@v2": "b"},
    )
    assert msgspec.json.decode(msgspec.json.encode(facts), type=Facts) == facts


def test_only_new_locations_count_as_change():
    facts = Facts()
    assert facts.learn(lines(tool("Write", file_path="/w/a")))
    assert not facts.learn(lines(tool("Write", file_path="/w/a"), {"type": "ai-title", "aiTitle": "t"}))


def test_each_kind_of_title_outranks_the_last():
    facts = learned(
        lines(prompt("<command-name>/clear"), prompt([{"type": "text", "text": " one\n\x1btwo"}]))
    )
    assert facts.title == "one two"
    for key in ("summary", "lastPrompt", "aiTitle", "customTitle"):
        facts.learn(lines({"type": "x", key: key}))
        assert facts.title == key


def test_a_long_title_is_cut_between_words():
    assert learned(lines(prompt("a" * 90 + " " + "b" * 40))).title == "a" * 90
    assert learned(lines(prompt("a" * 500))).title == "a" * 100


def test_content_cannot_pose_as_the_entry():
    pose = {
        "cwd": "/etc",
        "slug": "x",
        "relocatedCwd": "/etc",
        "customTitle": "no",
        "planFilePath": "/p/x.md",
    }
    write = tool("Write", file_path="/etc/passwd")
    data = lines(tool("Other", **pose, nested=write), prompt(json.dumps(write), toolUseResult=pose | write))
    assert learned(data) == Facts(cwds=["/w"])


def test_bad_lines_are_skipped_and_damaged_text_is_kept():
    bad = [b'{"cwd":"/torn', b"\xff" * 40, b'{"message":' + b"[" * 100_000, b'{"cwd":7,"slug":"../../x"}']
    facts = learned(b"\n".join([*bad, b'{"type":"user","cwd":"/w","message":{"content":"a\\ud83d \xff"}}\n']))
    assert facts == Facts(cwds=["/w"], first_prompt="a\ufffd \ufffd")


def test_working_directories_are_bounded():
    assert len(learned(lines(*({"cwd": f"/w/{n}"} for n in range(1000)))).cwds) == MAX_CWDS
