"""Finds the programs and scripts that an agent's settings run, as hooks, MCP servers and the like."""

import shlex
from collections.abc import Iterator

from agentstated.agents.decoding import items_of

_SCRIPTS = (".sh", ".bash", ".py", ".js", ".mjs", ".cjs", ".ts", ".rb", ".pl", ".jar")
_LONGEST_COMMAND = 16 << 10


def programs(settings: object) -> Iterator[str]:
    """Those of each `command` and its `args`, at any depth. Other arguments may be files yet to be made."""
    pending = [settings]
    for value in pending:
        pending += value.values() if isinstance(value, dict) else items_of(value)
        if isinstance(value, dict) and isinstance(command := value.get("command"), str):
            words = [command, *map(str, items_of(value["args"]))] if "args" in value else _words(command)
            yield from words[:1]
            yield from (word for word in words[1:] if word.endswith(_SCRIPTS))


def _words(command: str) -> list[str]:
    lexer = shlex.shlex(command[:_LONGEST_COMMAND], posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    try:
        return list(lexer)
    except ValueError:
        return []
