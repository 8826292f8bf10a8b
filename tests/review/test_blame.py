import os
import re
import subprocess

import pytest
from msgspec.structs import replace

from agentstated.archive.archive import Archive
from agentstated.archive.codec import Codec
from agentstated.archive.records import Base, Changes, Entry
from tests.rig.recordings import WORK, Worker


@pytest.fixture
def archive(shelf):
    return Archive(shelf.store, Codec())


def blamed(shelf, *args):
    return [(line["content"], line["text"], bool(line["doubt"])) for line in shelf.json("blame", *args)]


def test_each_line_has_the_call_that_last_changed_it_and_only_its_stretches_are_read(shelf, archive):
    work = Worker(archive).start("tidy up", f=b"a\nb\nc\n")
    for number in range(40):
        changed = {3: b"a\nB\nc\n", 35: b"new\na\nB\nc\n"}.get(number)
        work.call(f"step {number}", **({"f": changed} if changed else {"other": b"%d" % number}))
        if number % 10 == 9:
            work.snapshot()
    expected = [("new", "step 35", False), ("a", "", False), ("B", "step 3", False), ("c", "", False)]
    assert blamed(shelf, "f", "--session", "s") == expected
    assert len({key for key, _ in shelf.reads if "/log/" in key}) < 30
    (line,) = shelf.json("blame", "f:3")
    assert (line["session"], line["number"], line["prompt"]) == ("s", "4", "tidy up")
    assert [event["number"] for event in shelf.json("log", "s", "--path", "f")] == ["4", "36"]
    assert "s #36 1  new" in shelf("blame", "f").out
    assert shelf("blame", "f:9").code == 2


def test_a_moved_file_and_calls_in_one_checkpoint_and_an_edit_from_outside(shelf, archive):
    work = Worker(archive).start("go")
    work.call("make", a=b"1\n")
    work.call("mv a b", b=b"1\n", mtime_ns=work.writer.state.files["work/a"].mtime_ns)
    assert blamed(shelf, "b") == [("1", "mv a b", False)]
    work.call("second", work.tool("Bash", command="first"), work.tool("Read", file_path="c"), c=b"x\n")
    (line,) = shelf.json("blame", "c")
    assert (line["text"], line["doubt"]) == (
        "second",
        "it may have been call 3: no checkpoint lies between them",
    )
    work.now += 10
    work.commit(files={"work/a": work.version("a", b"1\nby hand\n")})
    assert blamed(shelf, "a") == [("1", "make", False), ("by hand", "", True)]


@pytest.mark.parametrize(
    ("command", "detaches"),
    [
        ("serve &", True),
        ("(sleep 9; make) >/dev/null 2>&1 & echo ok", True),
        ("a & b & wait", False),
        ("make 2>&1 && curl 'h?a&b' &>log", False),
        ("cat >x.c <<'E'\nf(&a);\nE", False),
    ],
)
def test_a_process_that_a_shell_left_running_makes_later_calls_unsure(shelf, archive, command, detaches):
    work = Worker(archive).start("go")
    work.call(command)
    work.call("test", a=b"1\n")
    work.call("echo 2 > b", b=b"2\n")
    assert blamed(shelf, "a") + blamed(shelf, "b") == [("1", "test", detaches), ("2", "echo 2 > b", False)]


def test_a_background_task_is_named_until_it_has_ended(shelf, archive):
    work = Worker(archive).start("go")
    lines = work.tool("Bash", command="build > out", outcome={"backgroundTaskId": "b1"})
    work.commit(lines, call=(task := re.search("call-[0-9]+", lines.decode())[0]))
    work.call("sleep 5", out=b"1\n", other=b"2\n")
    notice = f"<task-notification><tool-use-id>{task}</tool-use-id><status>completed</status>"
    work.commit(work.prompt(notice))
    work.call("generate", later=b"3\n")
    assert blamed(shelf, "out") == [("1", "build > out", True)]
    assert [(line["text"], line["others"]) for line in shelf.json("blame", "other")] == [("sleep 5", [task])]
    assert blamed(shelf, "later") == [("3", "generate", False)]


def test_the_lines_of_a_local_file_are_traced_through_several_sessions(shelf, archive, tmp_path, monkeypatch):
    Worker(archive, "old").start("one", f=b"base\n").call("older", f=b"base\nfirst\n")
    newer = Worker(archive, "new")
    newer.now += 100
    newer.start("two", f=b"base\nfirst\n").call("newer", f=b"base\nfirst\nsecond\n")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "f").write_text("mine\nbase\nfirst\nsecond\n")
    assert [line["session"] for line in shelf.json("blame", "f")] == ["", "", "old", "new"]


def git(folder, *args, **options):
    env = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"}
    command = ["git", "-C", folder, "-c", "user.name=A", "-c", "user.email=a@example.com", *args]
    return subprocess.run(command, env=env, check=True, capture_output=True, **options).stdout


def fill(folder, files):
    for name, data in files.items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        if isinstance(data, str):
            path.symlink_to(data)
        elif data is not None:
            path.write_bytes(data)


def entries(work, folder, **fields):
    found = {}
    for path in folder.rglob("*"):
        stored = work.writer.state.layout.stored(f"{WORK}/{path.relative_to(folder)}")
        if path.is_symlink():
            found[stored] = Entry("artifact", 0o777, 0, "link", target=os.readlink(path), **fields)
        elif path.is_file():
            found[stored] = work.entry_for(path.read_bytes(), mode=path.stat().st_mode & 0o777, **fields)
    return found


BEFORE = {"same": b"s\n", "a b": b"1\r\n\xff2", "gone/x": b"x\n", "run": b"x", "link": "a", "swap": b"f\n"}
BEFORE |= {"bin": b"\0old", "empty": b"", ".gitignore": b"out/\n"}
AFTER = {"a b": b"1\r\n\xff3\n", "gone/x": None, "run": b"x", "link": "b", "swap": "a", "empty": None}
AFTER |= {"bin": b"\0" + bytes(range(256)), 'n\u00e9w"\n': b"n\n", "blank": b""}


@pytest.mark.parametrize("cloned", [False, True])
def test_git_applies_the_diff_against_the_base(shelf, archive, tmp_path, cloned):
    origin, tree = tmp_path / "origin", tmp_path / "tree"
    fill(origin, BEFORE)
    for command in (
        ("init", "-q"),
        ("add", "-A"),
        ("commit", "-qm", "base"),
        ("clone", "-q", "--no-local", ".", tree),
    ):
        git(origin, *command)
    fill(tree, AFTER | {"out/ignored": b"x"} if cloned else AFTER)
    (tree / "run").chmod(0o755)
    (tree / "same").chmod(0o664)
    git(tree, "add", "-A")
    git(tree, "commit", "-qm", "work")
    work = Worker(archive)
    work.commit(work.prompt("go"))
    old, new = entries(work, origin), entries(work, tree, created=True)
    if cloned:
        work.writer.commit(Changes(files=new, bases={"work": Base("nothing")}))
    else:
        files = {path: replace(entry, created=path not in old) for path, entry in new.items()}
        deleted = ["work/gone", "work/empty"]
        work.writer.commit(
            Changes(files=files, deleted=deleted, originals=old, bases={"work": Base("git", "a")})
        )
    patch = shelf("diff", "s", "--base")
    assert patch.code == 0 and b".git" not in patch.data and b"same" not in patch.data
    git(origin, "apply", "--index", input=patch.data)
    assert git(origin, "write-tree") == git(tree, "write-tree")
    assert "same" not in shelf("diff", "s", "--base", "--stat").out
    assert [c["path"] for c in shelf.json("diff", "s", "--base", "--path", "gone")] == [f"{WORK}/gone/x"]


def test_a_file_whose_earlier_version_is_not_stored_is_not_passed_off_as_new(shelf, archive):
    work = Worker(archive).start("go")
    work.call("edit")
    work.commit(files={"work/f": work.version("f", b"old\nnew\n", created=False)})
    patch = shelf("diff", "s", "--base")
    assert (patch.code, patch.data) == (3, b"") and f"{WORK}/f" in patch.err
    assert all("not stored" in line["doubt"] for line in shelf.json("blame", "f"))
