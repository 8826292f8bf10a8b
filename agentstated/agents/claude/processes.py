"""What a Claude Code process shows of itself: the sessions it runs and the credentials it holds."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from itertools import pairwise

from agentstated import regex
from agentstated.agents.decoding import json_object
from agentstated.paths import absolute

_SESSION = regex.lazy(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,127}")
_PROGRAM = regex.lazy(r"(?:^|/)claude$|/claude(?:-code|-agent-sdk|/versions)/")
_PID_NAMESPACE = regex.lazy(r"pid:\[([0-9]{1,20})\]")
_SHELLS = frozenset({"sh", "ash", "bash", "dash", "ksh", "zsh", "fish", "su", "runuser", "script"})
_COMMAND_OPTION = regex.lazy(r"-[a-z]{0,4}c|--command")
# Unlike shlex, this is linear in the length of a word, and takes unbalanced quotes.
_SHELL_WORD = regex.lazy(r"""(?:"[^"]*+"|'[^']*+'|[^\s;&|()<>"'])++|[;&|\n]""")
_MAX_SHELL_NESTING = 3


@dataclass(frozen=True, slots=True)
class Registration:
    """A running CLI's own record. `pid` is as seen in its namespace."""

    pid: int
    session: str
    cwd: str
    pid_namespace: int | None


def registration(data: bytes) -> Registration | None:
    """Read `sessions/<pid>.json`. It is rewritten in place, so None may only mean "try again"."""
    record = json_object(data)
    pid, session, cwd = record.get("pid"), record.get("sessionId"), absolute(record.get("cwd"))
    if (
        type(pid) is not int
        or pid <= 0
        or not (cwd and isinstance(session, str) and _SESSION.fullmatch(session))
    ):
        return None
    domain = record.get("pidDomain")
    namespace = _PID_NAMESPACE.search(domain) if isinstance(domain, str) else None
    return Registration(pid, session, cwd, int(namespace[1]) if namespace else None)


def is_agent(argv: Sequence[str]) -> bool:
    """Whether a command is the CLI: its own program, or a script of its packages under an interpreter."""
    return any(_PROGRAM.search(word) for word in argv[:2])


def settings_given(argv: Sequence[str]) -> list[str]:
    """The values of `--settings`: each is a file's path, or JSON."""
    options = ((*word.partition("="), following) for word, following in pairwise([*argv, ""]))
    return [
        value if equals else following for name, equals, value, following in options if name == "--settings"
    ]


def first_prompt(transcript_start: bytes) -> tuple[str, float] | None:
    """What a session was first told, and when."""
    for entry in map(json_object, transcript_start.split(b"\n")):
        if entry.get("type") == "user":
            message, when = entry.get("message"), entry.get("timestamp")
            if isinstance(message, dict) and isinstance(text := message.get("content"), str):
                with suppress(ValueError, OverflowError):
                    return text, datetime.fromisoformat(str(when)).timestamp()
            break
    return None


def sessions_of(argv: Sequence[str], env: Mapping[str, str]) -> set[str]:
    """The session ids that a process's arguments and environment say it is running."""
    named = {env.get("CLAUDE_CODE_SESSION_ID", ""), *_named_by(argv, _MAX_SHELL_NESTING)}
    return {session for session in named if _SESSION.fullmatch(session)}


def _named_by(argv: Sequence[str], nesting: int) -> set[str]:
    sessions = set()
    resumes = "--fork-session" not in argv
    in_shell = False
    for word, following in pairwise([*argv, ""]):
        in_shell = in_shell or word.rpartition("/")[2] in _SHELLS
        option, equals, value = word.partition("=")
        value = value if equals else following
        if option == "--session-id":
            sessions.add(value)
        elif resumes and (option == "--resume" or (option == "-r" and _is_session(value))):
            sessions.add(
                value.rpartition("/")[2].removesuffix(".jsonl") if value.endswith(".jsonl") else value
            )
        elif in_shell and nesting and _COMMAND_OPTION.fullmatch(option):
            for command in _commands(value):
                sessions |= _named_by(command, nesting - 1)
    return sessions


def _is_session(value: str) -> bool:
    """Many programs have a `-r`, so its value counts only if it ends in a UUID."""
    return bool(re.search(r"(?i)[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}(?:\.jsonl)?$", value[-42:]))


def _commands(script: str) -> list[list[str]]:
    commands: list[list[str]] = [[]]
    for word in _SHELL_WORD.findall(script.replace("\\\n", " ")):
        if word in ";&|\n":
            commands.append([])
        else:
            commands[-1].append(re.sub(r"""(?s)(["'])(.*?)\1""", r"\2", word))
    return commands


def settings_env(settings_json: bytes) -> dict[str, str]:
    """The variables that the `env` block of `settings.json` gives the CLI and its tools."""
    env = json_object(settings_json).get("env")
    if not isinstance(env, dict):
        return {}
    return {name: str(value) for name, value in env.items() if type(value) in (str, int)}
