from agentstated.archive.layout import Layout
from agentstated.restore.options import RestoreReport
from agentstated.restore.report import report_lines


def report(**fields):
    return RestoreReport("s", "w.1", Layout("/p"), **fields)


def test_an_exact_restore_has_nothing_to_say():
    assert report_lines(report(written=["/a"], branch="w")) == []


def test_every_difference_is_named_and_a_fork_says_which_branch_was_taken():
    reasons = {
        name: {f"/{name}": "why"} for name in ("failed", "broken", "conflicts", "left", "skipped", "inexact")
    }
    paths = {name: [f"/{name}"] for name in ("thinned", "lagging")}
    said = report(**reasons, **paths, masked={"/masked": ("KEY",)}, branch="ours", other_branches=["theirs"])
    text = "\n".join(report_lines(said))
    assert [name for name in (*reasons, *paths, "masked") if f"/{name}" not in text] == []
    assert "this is branch ours" in text and text.endswith("restored only in part")
    assert len(report_lines(said, unasked=True)) == 2


def test_a_long_list_is_counted():
    lines = report_lines(report(lagging=[f"/{n}" for n in range(1500)]), limit=2)
    assert lines[2:] == ["older than the conversation: 1,498 more"]
