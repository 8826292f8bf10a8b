"""Where memory files lie when a CLAUDE.md or a setting points elsewhere."""

import re
from collections.abc import Iterator

from agentstated import regex
from agentstated.agents.decoding import json_object
from agentstated.paths import absolute

_FENCE = regex.lazy(r"[ \t>]*+(`{3,}+(?!.*`)|~{3,}+)(.*)")
_IMPORT = regex.lazy(r"(?<!\S)@((?:[\w.]|~/|/)(?:[^\s\\]|\\ )*+)")


def imports(text: bytes, folder: str, home: str) -> list[str]:
    """The files that a memory file in `folder` brings in with `@path`, each once, in order."""
    paths = (
        absolute(name.partition("#")[0].replace("\\ ", " "), folder, home)
        for paragraph in _paragraphs(text.decode("utf-8-sig", "surrogateescape"))
        for name in _IMPORT.findall(_without_code_spans(paragraph))
    )
    return list(dict.fromkeys(path for path in paths if path and path != "/"))


def auto_memory_directory(settings_json: bytes, home: str) -> str | None:
    """The folder that the `autoMemoryDirectory` setting names, unless it is all of `home` or more."""
    folder = absolute(json_object(settings_json).get("autoMemoryDirectory"), home=home)
    return None if folder is None or f"{home}/".startswith(folder.rstrip("/") + "/") else folder


def _paragraphs(text: str) -> list[str]:
    """The text outside fenced code."""
    prose = []
    opened = ""
    for line in text.splitlines():
        fence = _FENCE.match(line)
        prose.append("" if opened or fence else line.strip())
        if fence and not opened:
            opened = fence[1]
        elif fence and fence[1].startswith(opened) and not fence[2].strip():
            opened = ""
    return "\n".join(prose).split("\n\n")


def _without_code_spans(paragraph: str) -> str:
    return " ".join(_outside_backticks(re.split("(`+)", paragraph)))


def _outside_backticks(parts: list[str]) -> Iterator[str]:
    """`parts` alternates text and runs of backticks; a run opens a span only if an equal one follows."""
    last = {part: index for index, part in enumerate(parts) if index % 2}
    opened = ""
    for index, part in enumerate(parts):
        if opened:
            opened = "" if part == opened else opened
        elif index % 2 == 0:
            yield part
        elif last[part] > index:
            opened = part
