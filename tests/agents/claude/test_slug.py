import pytest

from agentstated.agents.claude.slug import slug


@pytest.mark.parametrize(
    ("cwd", "expected"),
    [
        ("/w/my.app_v2", "-w-my-app-v2"),
        ("/w/nfd-cafe\u0301", "-w-nfd-cafe-"),
        ("/w/日本語", "-w----"),
        ("/w/x\U0001f600y", "-w-x--y"),
        ("/w/caf\udce9", "-w-caf-"),
        ("/w/" + "a" * 197, "-w-" + "a" * 197),
        ("/w/" + "a" * 198, "-w-" + "a" * 197 + "-ipsd09"),
        ("/w/" + "e" * 200 + "\U0001f600", "-w-" + "e" * 197 + "-c0mf56"),
        ("/w/" + "f" * 200 + "e\u0301", "-w-" + "f" * 197 + "-8hlh8d"),
    ],
)
def test_slug_is_the_one_the_cli_uses(cwd, expected):
    assert slug(cwd) == expected
