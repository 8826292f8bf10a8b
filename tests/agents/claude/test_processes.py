import json

import pytest

from agentstated.agents.claude.processes import Registration, registration, sessions_of, settings_env
from agentstated.agents.decoding import login_tokens

ID = "11111111-2222-4333-8444-555555555555"
FORK = "99999999-2222-4333-8444-555555555555"


def test_a_registration_is_read_only_when_whole():
    data = json.dumps({"pid": 7, "sessionId": ID, "cwd": "/w", "pidDomain": "linux::pid:[4026]"}).encode()
    assert registration(data) == Registration(7, ID, "/w", 4026)
    assert {registration(data[:cut]) for cut in range(len(data))} == {None}
    assert registration(data.replace(ID.encode(), b"../x")) is None


@pytest.mark.parametrize(
    ("argv", "expected"),
    [
        (["claude", "--resume", ID], {ID}),
        (["claude", "-r", ID], {ID}),
        (["claude", f"--resume={ID}"], {ID}),
        (["claude", "--resume", f"/a b/{ID}.jsonl"], {ID}),
        (["claude", "--resume", ID, "--fork-session", "--session-id", FORK], {FORK}),
        (["/bin/sh", "-ec", f"cd /w && claude -p 'a; b' --resume \"{ID}\";echo done"], {ID}),
        (["bash", "-c", f"claude -r {ID} --fork-session; claude -r {FORK}"], {FORK}),
        (["claude", "-p", f"explain --resume {ID}"], set()),
        (["claude", "--resume", "--verbose"], set()),
        (["claude", "--resume"], set()),
        (["grep", "-r", "word"], set()),
        ([], set()),
    ],
)
def test_sessions_on_a_command_line(argv, expected):
    assert sessions_of(argv, {}) == expected


def test_a_tool_shows_its_session_in_its_environment():
    assert sessions_of(["sleep"], {"CLAUDE_CODE_SESSION_ID": ID}) == {ID}


def test_tokens_are_the_secret_fields():
    data = b'{"login": {"accessToken": "abcdefgh1", "subscriptionType": "enterprise", "expiresAt": 1}}'
    assert login_tokens(data) == {"login.accessToken": "abcdefgh1"}
    assert login_tokens(data[:-3]) == login_tokens(b"[]") == {}


def test_settings_env():
    assert settings_env(b'{"env": {"A": "x", "B": 2, "C": null}}') == {"A": "x", "B": "2"}
    assert settings_env(b'{"env": []}') == {}
