"""Where Codex keeps its state. What is not named here stays behind: its databases and its own program too."""

import posixpath
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from agentstated.agents.convention import Convention
from agentstated.paths import parents

SESSIONS = "sessions"
ARCHIVE = "archived_sessions"
CONVENTION = Convention(".codex", "CODEX_HOME", SESSIONS)
LOGINS = ("auth.json", ".credentials.json")
SETTINGS = "config.toml"
# Codex adds these to its environment.
VARIABLES = ".env"
SNAPSHOTS = "shell_snapshots"
TITLES = "session_index.jsonl"
# Codex unpacks these itself.
BUILT_IN_SKILLS = "skills/.system"
_PROFILES = "*.config.toml"
SETUP = (
    *(SETTINGS, _PROFILES, VARIABLES, "rules", "hooks.json", "hooks"),
    *("plugins", "themes", "history.jsonl", TITLES),
)

_MEMORY_FILES = ("AGENTS.md", "AGENTS.override.md")
_SKILL_FOLDERS = (".agents/skills", ".codex/skills")
_CONFIG_MEMORY = (*_MEMORY_FILES, "skills", "prompts", "agents", "memories")
_UUID = r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"
THREAD_ID = re.compile(_UUID)
_ROLLOUT = re.compile(rf"rollout-[0-9T-]{{19}}-({_UUID})(?:_({_UUID}))?\.jsonl")
_PROGRAM = re.compile(r"(?:^|/)codex(?:\.js|-(?:x86_64|aarch64)-[\w-]+)?$")


class RolloutName(NamedTuple):
    """Codex calls a conversation a thread, and its transcript a rollout."""

    thread: str
    # The thread's id too, unless the user went back to an earlier turn, which begins another rollout.
    rollout: str


def rollout_name(path: str) -> RolloutName | None:
    match = _ROLLOUT.fullmatch(path.rpartition("/")[2])
    return RolloutName(match[1], match[2] or match[1]) if match else None


def is_process(argv: Sequence[str]) -> bool:
    return any(_PROGRAM.search(word) for word in argv[:2])


def is_memory(folder: str, name: str, is_dir: bool) -> bool:
    if name in _MEMORY_FILES:
        return not is_dir
    return name == "skills" and folder.endswith(("/.agents", "/.codex"))


def memory_paths(config: str, home: str, work: str) -> Iterator[str]:
    """The memory of the user, of the working directory and of its ancestors."""
    yield from (f"{config}/{name}" for name in _CONFIG_MEMORY)
    if home:
        yield posixpath.join(home, _SKILL_FOLDERS[0])
    for folder in parents(f"{work}/"):
        yield from (posixpath.join(folder, name) for name in (*_MEMORY_FILES, *_SKILL_FOLDERS))
