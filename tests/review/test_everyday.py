import io
import tarfile

from agentstated.cli.main import COMMANDS

LONG = "devcontainer:host-1:/home/a/src/shop:/home/a/src/shop/.devcontainer/devcontainer.json"


def test_a_session_by_its_title_or_container_and_a_workspace_by_its_short_name(shelf):
    shelf.closed("a1", "the first one", LONG)
    shelf.closed("b2", "second")
    assert shelf.json("show", "the first one")["id"] == "a1"
    assert shelf.json("show", "box", "--workspace", "devcontainer:shop")["id"] == "a1"
    assert "  devcontainer:shop  " in shelf("ls").out
    assert shelf.ids("--agent", "claude-code", "--workspace", "devcontainer:shop") == ["a1"]
    shelf.closed("c3", "second", LONG.replace("host-1", "host-2"))
    assert LONG in shelf("ls").out
    assert "several workspaces" in shelf("ls", "--workspace", "devcontainer:shop").err
    assert "several sessions" in shelf("show", "second").err
    assert "no session" in shelf("show", "nothing " * 20).err


def test_copy_takes_a_title(shelf, tmp_path):
    shelf.closed("a1", "the first one")
    shelf.closed("b2", "second")
    assert [row["id"] for row in shelf.json("copy", shelf.store.url, str(tmp_path / "to"), "second")] == [
        "b2"
    ]


def test_a_pin_shows_in_a_cached_listing(shelf):
    shelf.closed("a1", "keep me")
    for command, pinned in ((["ls"], False), (["pin", "keep me"], True), (["pin", "a1", "--remove"], False)):
        assert shelf(*command).code == 0
        assert shelf.json("ls")[0]["pinned"] is pinned


def test_at_takes_an_age_and_grep_a_regular_expression(shelf):
    shelf.closed("a1", "one\nport 8080", files={"work/f": b"a\nport 22\r\nport x\n"})
    assert shelf("cat", "a1", "f", "--at", "0s").code == 0
    assert "no checkpoint at 2w" in shelf("cat", "a1", "f", "--at", "2w").err
    found = shelf.json("grep", "-E", r"^port \d+$")
    assert [(match["line"], match["text"]) for match in found] == [(2, "port 22"), (1, "port 8080")]
    assert (shelf("grep", "-E", r"a\sport").code, shelf("grep", "-E", "(").code) == (1, 2)


def test_one_command_fetches_the_reports_of_a_run(shelf, tmp_path):
    files = {"work/reports/a.xml": b"a", "work/src/b.py": b"b"}
    shelf.closed("a1", files=files, tags={"run": "7"})
    shelf.closed("b2", files={"work/reports/other.xml": b"x"}, tags={"run": "8"})
    chosen = ("--tag", "run=7", "--path", "reports/**")
    with tarfile.open(fileobj=io.BytesIO(shelf("export", *chosen, "-o", "-", "--format", "tar").data)) as tar:
        assert tar.getnames() == ["a1/manifest.json", "a1/root/app/reports/a.xml"]
    assert shelf("restore", *chosen, "--to", tmp_path / "out").code == 0
    assert [path.name for path in (tmp_path / "out").rglob("*") if path.is_file()] == ["a.xml"]
    assert "no stored file matches" in shelf("restore", "a1", "--path", "*.c", "--to", tmp_path / "x").err


def test_the_digest_of_a_session_notices_a_missing_branch_and_outlasts_growth(shelf):
    one, two = (shelf.author("s").commit({"work/f": data}) for data in (b"1", b"2"))
    digest = shelf.json("verify", "s")[0]["digest"]
    one.commit({"work/f": b"3"})
    assert shelf.json("verify", "s", "--head", digest)[0]["later"] == 1
    for path in shelf.objects("s"):
        if two.writer.state.point.writer in path.name:
            path.unlink()
    assert (shelf("verify", "s").code, shelf("verify", "s", "--head", digest).code) == (0, 7)


def test_help_lists_each_command_once_under_a_task(shelf):
    text = shelf().out
    assert "\ngo back:\n  restore" in text
    assert all(text.count(f"\n  {name} ") == 1 for name in COMMANDS)
