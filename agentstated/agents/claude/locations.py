"""Where Claude Code keeps its state. What is not named here stays behind, credentials included."""

import posixpath
import re
from collections.abc import Iterable, Iterator, Mapping

from agentstated.agents.claude.facts import Facts
from agentstated.agents.claude.paths import absolute
from agentstated.agents.claude.slug import slug

CONFIG = ".claude"
PROJECTS = "projects"
REGISTRY = "sessions"
CREDENTIALS = ".credentials.json"
SETTINGS = "settings.json"
TASKS = "tasks"

MEMORY_FILES = frozenset({"CLAUDE.md", "CLAUDE.local.md", "AGENTS.md"})
# Inside the config directory, and inside any project's `.claude`.
MEMORY_ENTRIES = frozenset(
    {
        "CLAUDE.md",
        "rules",
        "skills",
        "commands",
        "agents",
        "output-styles",
        "agent-memory",
        "agent-memory-local",
    }
)
_SESSION_FOLDERS = ("file-history", TASKS, "uploads", "dev-mods")

# A transcript that the CLI has set aside keeps its session's id at the start of its name.
_TRANSCRIPT = re.compile(r"(.+?)(?:(\.orphaned-.*\.jsonl|\.jsonl\.superseded-.*)|\.jsonl)", re.DOTALL)
_TEMP = re.compile(r"claude-[0-9]+")
_STAGING = re.compile(r"\.tmp\.[0-9]+\.[0-9a-f]+\Z")


def config_dirs(env: Mapping[str, str], cwd: str) -> Iterator[tuple[str, str]]:
    """The config directories that a process with this environment could use, each with its home."""
    home = absolute(env.get("HOME")) or ""
    if moved := absolute(env.get("CLAUDE_CONFIG_DIR"), cwd, home):
        yield moved, home
    if home:
        yield posixpath.join(home, CONFIG), home


def temp_parents(env: Mapping[str, str]) -> Iterator[str]:
    """Where a process with this environment could make its `claude-<uid>`, likeliest first."""
    return filter(None, (absolute(env.get(name)) for name in ("CLAUDE_CODE_TMPDIR", "TMPDIR", "TMP")))


def temp_name(uid: int) -> str:
    return f"claude-{uid}"


def is_temp(name: str) -> bool:
    return bool(_TEMP.fullmatch(name))


def is_staging(path: str) -> bool:
    """Whether this is a file that the CLI is about to rename into place."""
    return ".tmp." in path and bool(_STAGING.search(path))


def transcript_name(name: str) -> tuple[str, bool] | None:
    """The session that a file in a project folder belongs to, and whether it is the one the CLI resumes."""
    match = _TRANSCRIPT.fullmatch(name)
    return (match[1], not match[2]) if match and match[1] not in (".", "..") else None


def is_lines(path: str) -> bool:
    """Whether a session's own file is a transcript: JSON lines that normally only grow."""
    return ".jsonl" in path.rpartition("/")[2]


def is_output(path: str) -> bool:
    """Whether a session's own file holds what a tool printed."""
    return "/tool-results/" in path or (path.endswith(".output") and f"/{TASKS}/" in path)


def session_paths(config: str, session: str, facts: Facts) -> Iterator[str]:
    """What belongs to a session in the config directory, outside its project folders."""
    yield from (f"{config}/{folder}/{session}" for folder in _SESSION_FOLDERS)
    yield from (f"{config}/plans/{plan}" for plan in facts.plans)


def is_backup(path: str) -> bool:
    """Whether a session's own file is a copy that the file history made."""
    return "/file-history/" in path


def memory_paths(config: str, work: str) -> Iterator[str]:
    """The memory of the user, of the working directory and of its ancestors."""
    yield from (f"{config}/{name}" for name in MEMORY_ENTRIES)
    folder = work
    while folder:
        yield from (posixpath.join(folder, name) for name in MEMORY_FILES)
        yield from (posixpath.join(folder, CONFIG, name) for name in MEMORY_ENTRIES)
        folder = posixpath.dirname(folder) if folder != "/" else ""


def can_import(path: str) -> bool:
    return posixpath.basename(path) in MEMORY_FILES or ("/rules/" in path and path.endswith(".md"))


def auto_memory(config: str, repository: str, env: Mapping[str, str]) -> str:
    """Auto memory lies under the slug of the main repository, which need not be the transcript's."""
    base = absolute(env.get("CLAUDE_CODE_REMOTE_MEMORY_DIR")) or config
    return f"{base}/{PROJECTS}/{slug(repository)}/memory"


def working_directory(project: str, facts: Facts, known: Iterable[str], default: str) -> str:
    """The directory whose slug names the transcript's folder, which after a restore it may not mention."""
    name = posixpath.basename(project)
    recorded = [*filter(None, [facts.relocated]), *facts.cwds]
    return next((cwd for cwd in (*recorded, *known, default) if slug(cwd) == name), (*recorded, default)[0])
