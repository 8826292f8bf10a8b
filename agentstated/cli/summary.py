"""A CI job's account of what was kept, in Markdown."""

import re
import shlex

from agentstated.capture.result import SessionResult
from agentstated.cli import terminal
from agentstated.jobs.job import Account
from agentstated.units import format_size

_LISTED = 50


def markdown(account: Account, store: str, tags: dict[str, str]) -> str:
    sessions, at = account.outcome.sessions, ["--store", store]
    parts = ["### Agent state"]
    if account.failure:
        parts.append(f"**Not everything is stored:** {_code(account.failure)}")
    if account.leftovers:
        parts.append("What the store did not take is in this job's leftovers. Download them, then:")
        parts.append(_commands([["sync", "--leftovers-from", account.leftovers, *at]]))
    if sessions:
        rows = (_row(session, bool(account.failure)) for session in sessions[:_LISTED])
        parts.append("\n".join(["| Session | Title | Files | Size | State |", "| --- " * 5 + "|", *rows]))
        if len(sessions) > _LISTED:
            parts.append(f"And {len(sessions) - _LISTED:,} more.")
        commands = [["restore", "--to", "agent-state", *at, *_operand(s.id)] for s in sessions[:_LISTED]]
        if tags:
            commands.append(["ls", *at, *(f"--tag={key}={value}" for key, value in tags.items())])
        parts += ["To get it back:", _commands(commands)]
    elif not account.failure:
        parts.append("No session and no included file was found.")
    return "\n" + "\n\n".join(parts) + "\n"


def _row(session: SessionResult, failed: bool) -> str:
    state = "incomplete" if session.lost or session.gaps else "not confirmed" if failed else "stored"
    cells = (_code(session.id), _code(session.title[:100]), session.files, format_size(session.size), state)
    return "| " + " | ".join(str(cell).replace("|", "\N{BROKEN BAR}") for cell in cells) + " |"


def _operand(word: str) -> list[str]:
    return ["--", word] if word.startswith("-") else [word]


def _code(text: str) -> str:
    """Only in a code span do forges leave mentions, references and bare links alone."""
    fence = _fence(text, 1)
    return f"{fence} {terminal.safe(text)} {fence}" if text.strip() else ""


def _commands(commands: list[list[str]]) -> str:
    text = "\n".join(terminal.safe(shlex.join(["agentstated", *words])) for words in commands)
    return f"{_fence(text, 3)}sh\n{text}\n{_fence(text, 3)}"


def _fence(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])
