"""Going back to a tool call, in sessions whose every checkpoint and time the test decides."""

import json
import os
import shutil
import subprocess
import time
from datetime import UTC, datetime

import pytest

from agentstated.agents.timeline import Timeline, find_moment
from agentstated.archive.records import Base, Changes, Summary
from agentstated.errors import Exit, NotFoundError
from agentstated.fs.local import LocalFilesystem
from agentstated.restore.options import RestoreOptions
from agentstated.restore.rewind import NOT_THE_AGENTS, rewind
from agentstated.review.indexes.search_files import heads
from agentstated.runtimes.folder import folder_container
from agentstated.spool.overlay import open_archive
from agentstated.state.ledger import note_restore
from tests.rig.agents import tree

BASE = {"edited": b"base", "deleted": b"base", "untouched": b"base"}


class Story:
    """An agent that works in `root`, and is captured at the end of each call."""

    def __init__(self, stored, root):
        self.stored, self.root, self.work = stored, root, stored.under(root, "work")
        self.now, self.transcripts, self.last_call = time.time() - 1000, {}, ""
        stored.begin(clock=lambda: self.now)
        for name, data in BASE.items():
            os.utime(stored.plant(root, f"work/{name}", data), (1, 1))
        self.line("user", "Go on.")
        self.capture()

    def line(self, kind, content, path=None, **fields):
        self.now += 1
        path, when = path or self.stored.transcript, datetime.fromtimestamp(self.now, UTC).isoformat()
        entry = {
            "type": kind,
            "timestamp": when,
            "sessionId": self.stored.id,
            "message": {"content": content},
        }
        self.transcripts[path] = self.transcripts.get(path, b"") + json.dumps(entry | fields).encode() + b"\n"
        os.utime(self.stored.plant(self.root, path, self.transcripts[path]), (self.now, self.now))

    def begin(self, call, path=None):
        self.line("assistant", [{"type": "tool_use", "id": call, "name": "Bash"}], path)

    def end(self, call, path=None, **result):
        self.line("user", [{"type": "tool_result", "tool_use_id": call}], path, toolUseResult=result)
        self.last_call = call

    def change(self, changes):
        self.now += 1
        for name, data in changes.items():
            if data is None:
                (self.work / name).unlink()
            else:
                os.utime(self.stored.plant(self.root, f"work/{name}", data), (self.now, self.now))

    def call(self, call, changes):
        self.begin(call)
        self.change(changes)
        self.end(call)
        self.capture()

    def capture(self):
        self.now += 0.1
        stored, state = self.stored, self.stored.writer.state
        files = {path: (data, {"mtime_ns": int(self.now * 1e9)}) for path, data in self.transcripts.items()}
        for path in self.work.rglob("*"):
            name, found = str(path.relative_to(self.work)), path.stat()
            fields = {
                "mtime_ns": found.st_mtime_ns,
                "created": name not in BASE,
                "mode": found.st_mode & 0o777,
            }
            if path.is_dir():
                files[f"work/{name}"] = (b"", fields | {"type": "dir"})
            elif path.read_bytes() != BASE.get(name):
                files[f"work/{name}"] = (path.read_bytes(), fields)
        deleted = [f"work/{name}" for name in BASE if not (self.work / name).exists()]
        changed = [path for path in (*files, *deleted) if path[5:] in BASE]
        originals = {path: stored.entry(path, BASE[path[5:]]) for path in changed}
        removed = [path for path in state.files if path not in files]
        summary = Summary(call=self.last_call, spoken=self.now)
        stored.commit(
            files,
            summary,
            deleted=deleted,
            removed=removed,
            originals=originals,
            bases={"work": Base("listing")},
        )

    def session(self):
        return open_archive(self.stored.settings).find(self.stored.id)

    def moment(self, call):
        return find_moment(self.session(), None, call, None, None)

    def rewind(self, call, **options):
        with LocalFilesystem.of_folder(self.root) as fs:
            target = folder_container(self.root, None, "host")
            return rewind(
                self.stored.settings, self.session(), self.moment(call), target, fs, RestoreOptions(**options)
            )


@pytest.fixture
def story(stored, root):
    story = Story(stored, root)
    story.trees = []
    calls = [
        {"edited": b"one", "passing": b"here"},
        {"deleted": None, "new/deep/file": b"new", "passing": None},
        {"edited": b"two"},
    ]
    for number, changes in enumerate(calls, 1):
        story.trees.append((tree(story.work), story.transcripts[stored.transcript]))
        story.call(f"c{number}", changes)
    story.line("assistant", "Done.")
    story.capture()
    return story


def test_a_rewind_to_each_call_in_any_order_gives_that_moment(story, stored, root):
    for number in (2, 1, 3, 2, 3, 1):
        report = story.rewind(str(number))
        assert not report.partial and report.left == {}
        assert (tree(story.work), stored.under(root, stored.transcript).read_bytes()) == story.trees[
            number - 1
        ]


def test_the_present_is_saved_and_does_not_become_the_default(story, stored, root):
    present, head = tree(root), story.session().at(None)
    saved = story.rewind("c1").saved_branch
    assert story.session().at(None) == head
    assert not stored.restore(root, branch=saved, force=True).partial
    assert tree(root / "workspaces") == {
        p.partition("/")[2]: v for p, v in present.items() if p.startswith("workspaces/")
    }
    assert stored.under(root, stored.transcript).read_bytes() == story.transcripts[stored.transcript]


@pytest.mark.parametrize("captured", [False, True])
def test_what_changed_while_no_session_ran_is_left_and_named(story, captured):
    mine = {"untouched": b"mine", "new/mine": b"mine"}
    story.change(mine)
    if captured:
        story.capture()
    report = story.rewind("c1")
    assert not report.partial
    assert report.left == {f"/workspaces/demo/{name}": NOT_THE_AGENTS for name in mine}
    files = {name: data for name, (_, data) in tree(story.work).items() if data}
    assert files == BASE | mine


def test_it_changes_nothing_unless_it_can_be_exact_or_is_forced(story, stored, root):
    story.change({"edited": b"mine"})
    before = tree(root)
    report = story.rewind("c2")
    assert report.dry_run and list(report.conflicts) == ["/workspaces/demo/edited"] and tree(root) == before
    saved = story.rewind("c2", force=True).saved_branch
    assert tree(story.work) == story.trees[1][0]
    stored.restore(root, branch=saved, force=True)
    assert (story.work / "edited").read_bytes() == b"mine"


def test_an_earlier_restore_undoes_later_work_but_adds_nothing_to_an_empty_folder(
    story, stored, root, tmp_path
):
    assert not stored.restore(root, at="2", force=True).partial
    assert tree(story.work) == story.trees[1][0]
    stored.restore(tmp_path / "empty", at="2")
    assert sorted(os.listdir(stored.under(tmp_path / "empty", "work"))) == ["edited", "passing"]


def test_a_change_whose_original_is_missing_is_not_passed_off_as_undone(story, stored, root):
    stored.plant(root, "work/untouched", b"changed")
    stored.commit({"work/untouched": b"changed"})
    assert list(stored.restore(root, at="2", force=True).not_undone) == ["/workspaces/demo/untouched"]


def test_a_search_comes_last_to_what_a_rewind_replaced(story, stored):
    middle = story.session().state(story.session().at("2"))
    stored.begin(middle)
    stored.commit({"work/other": b"x"}, Summary(spoken=story.now + 1))
    saved = story.rewind("c3", force=True).saved_branch
    assert [state.point.writer == saved for state, _ in heads(story.session())] == [False, False, True]


def test_calls_that_overlap_or_come_too_fast_are_said_to(story):
    story.line("user", "More.")
    story.begin("slow")
    story.begin("beside")
    story.end("slow")
    story.end("beside")
    story.call("hasty", {"edited": b"three"})
    assert story.moment("slow").doubts == ()
    assert story.moment("beside").doubts == ("call 5 overlaps call 4",)
    assert "before the files were stored" in story.moment("hasty").doubts[0]
    assert story.rewind("hasty").dry_run


def test_a_subagents_calls_are_numbered_under_the_call_that_started_it(story, stored):
    inner = f"project/{stored.id}/subagents/agent-a1.jsonl"
    story.begin("task")
    for call in ("s1", "s2"):
        story.begin(call, inner)
        story.change({"edited": call.encode()})
        story.end(call, inner)
        story.capture()
    story.end("task", agentId="a1")
    story.capture()
    session = story.session()
    calls = Timeline(session, session.state(session.at(None))).calls.values()
    assert [call.number for call in calls] == ["1", "2", "3", "4", "4.1", "4.2"]
    assert not story.rewind("4.2").partial and (story.work / "edited").read_bytes() == b"s1"
    with pytest.raises(NotFoundError):
        story.moment("4.3")


def test_the_command_refuses_while_the_agent_runs_in_the_checkout(cli, story, stored, tmp_path):
    checkout, home = tmp_path / "checkout", tmp_path / "home"
    shutil.copytree(story.work, checkout)
    place = {"cwd": checkout, "env": {"HOME": home, "TMPDIR": tmp_path, "CLAUDE_CONFIG_DIR": None}}
    cli.ok("restore", stored.id, "--here", **place)
    with subprocess.Popen(["claude"], executable=shutil.which("cat"), stdin=subprocess.PIPE, cwd=checkout):
        done = cli("rewind", stored.id, "--here", "--before", "1", **place)
    assert done.returncode == Exit.FAILED and "still running" in done.stderr
    printed = cli.ok("rewind", stored.id, "--here", "--before", "1", **place)
    assert tree(checkout) == story.trees[0][0]
    undo = next(line for line in printed.splitlines() if "To undo: " in line).partition(
        "To undo: agentstated "
    )[2]
    cli.ok(*undo.split(), **place)
    assert tree(checkout) == tree(story.work)


def test_forks_have_their_own_ids_and_outlive_their_source(cli, story, stored, tmp_path):
    forks = cli.ok("fork", stored.id, "--before", "c3", "--count", 3).split()
    assert len({*forks, stored.id}) == 4 and cli.json("ls")[0]["id"] == stored.id
    assert cli.ok("cat", stored.id, "/workspaces/demo/edited", "--before", "3") == "one"
    shutil.rmtree(cli.store / "sessions" / stored.id)
    cli.ok("verify", *forks[:1])
    cli.ok("restore", forks[2], "--to", tmp_path / "fork")
    transcript = stored.under(tmp_path / "fork", f"project/{forks[2]}.jsonl")
    assert transcript.read_bytes() == story.trees[2][1].replace(stored.id.encode(), forks[2].encode())
    assert stored.under(tmp_path / "fork", "work/new/deep/file").read_bytes() == b"new"
    assert "the session that it was made from" in cli("fork", forks[0], "--before", "1").stderr
    moved = cli.ok("fork", forks[0], "--workspace", "trial").strip()
    assert [row["id"] for row in cli.json("ls", "--workspace", "trial")] == [moved]


def test_anothers_file_is_left_by_a_second_rewind_after_capture_has_gone_on_from_the_first(story, stored):
    story.begin("open")
    story.capture()
    middle = stored.writer.state.copy()
    story.end("open")
    story.capture()
    story.change({"mine": b"mine"})
    stored.begin(middle, clock=lambda: story.now)
    stored.commit({"work/mine": (b"mine", {"created": True, "mtime_ns": int(story.now * 1e9)})})
    note_restore(
        stored.settings,
        folder_container(story.root, None, "host").id,
        stored.id,
        stored.writer.state,
        stored.layout,
    )
    assert list(story.rewind("c1").left) == ["/workspaces/demo/mine"]
    assert (story.work / "mine").exists()


@pytest.mark.parametrize("end", ["rewound", "killed", "killed and resumed", "container stopped"])
def test_anothers_file_is_left_though_the_turn_before_it_never_finished(story, stored, end):
    story.line("user", "More.")
    story.call("c4", {"made": b"agent"})
    if end != "rewound":
        story.begin("open")
        story.change({"late": b"agent"})
        story.capture()
    if end == "container stopped":
        stored.writer.commit(Changes(), stored.writer.summary, close=True)
        stored.begin(stored.writer.state, clock=lambda: story.now)
    story.now += 700 if end.startswith("killed") else 5
    story.change({"mine": b"mine"})
    if end != "killed":
        if end != "rewound":
            text = "[Tool call interrupted: the session ended before this call's result was recorded]"
            story.line("user", [{"type": "tool_result", "tool_use_id": "open", "content": text}])
        story.line("assistant", "", message={"model": "<synthetic>", "content": "No response requested."})
        story.line("user", "Go on.")
        story.call("c5", {"edited": b"three"})
    story.capture()
    report = story.rewind("c4")
    assert not report.partial and list(report.left) == ["/workspaces/demo/mine"]
    assert sorted(os.listdir(story.work)) == ["edited", "mine", "new", "untouched"]


def test_anothers_file_that_the_agent_deleted_is_left_once_a_rewind_has_brought_it_back(story):
    story.change({"mine": b"mine"})
    story.line("user", "Clean up.")
    story.capture()
    story.call("c4", {"mine": None})
    assert not story.rewind("c4").partial and (story.work / "mine").exists()
    assert list(story.rewind("c2").left) == ["/workspaces/demo/mine"]


def test_a_file_deleted_after_the_turn_stays_deleted_and_the_agents_comes_back(story):
    story.change({"untouched": None})
    story.capture()
    report = story.rewind("c1")
    assert report.left == {"/workspaces/demo/untouched": NOT_THE_AGENTS}
    assert sorted(os.listdir(story.work)) == ["deleted", "edited"]


def test_run_starts_from_a_call(cli, containers, story, stored):
    look = containers.arguments(command=["sh", "-c", "cd /workspaces/demo; ls; cat edited"])
    stored.commit({}, Summary("fix the build", call=story.last_call))
    done = cli("run", "--restore", "fix the build", "--before", "2", "--", *look)
    assert (done.returncode, done.stdout.split()) == (0, ["deleted", "edited", "passing", "one"])
    assert cli("run", "--before", "2", "--", *look).returncode == Exit.USAGE
