"""Where Claude Code keeps its state. What is not named here stays behind, credentials included."""

import posixpath
import re
from collections.abc import Iterable, Iterator, Mapping

from agentstated import regex
from agentstated.agents.claude.facts import Facts
from agentstated.agents.claude.slug import slug
from agentstated.agents.convention import Convention
from agentstated.paths import absolute

CONFIG = ".claude"
PROJECTS = "projects"
REGISTRY = "sessions"
CREDENTIALS = ".credentials.json"
SETTINGS = "settings.json"
TASKS = "tasks"
CONVENTION = Convention(CONFIG, "CLAUDE_CONFIG_DIR", PROJECTS)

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
        "workflows",
        "loop.md",
    }
)
BACKUPS = "file-history"
_SESSION_FOLDERS = (BACKUPS, "uploads", "dev-mods")
# In the config directory, these may hold credentials. They stay behind even if the agent wrote them.
_SECRET_ENTRIES = frozenset(
    {SETTINGS, REGISTRY, "history.jsonl", "session-env", "shell-snapshots", "backups", "ide", "debug"}
)
_MANAGED_SETTINGS = "/etc/claude-code/managed-settings.json"

# A transcript that the CLI has set aside keeps its session's id at the start of its name.
_TRANSCRIPT = regex.lazy(r"(.+?)(?:(\.orphaned-.*\.jsonl|\.jsonl\.superseded-.*)|\.jsonl)", re.DOTALL)
_SUBAGENT = regex.lazy(r"agent-[\w-]+\.jsonl")
_TEMP = regex.lazy(r"claude-[0-9]+")
_STAGING = regex.lazy(r"\.tmp\.[0-9]+\.[0-9a-f]+\Z")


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


def is_subagent(name: str) -> bool:
    """Up to version 2.0, the CLI keeps a subagent's transcript beside those of the sessions."""
    return bool(_SUBAGENT.fullmatch(name))


def session_paths(config: str, session: str, facts: Facts) -> Iterator[str]:
    """What belongs to a session in the config directory, apart from its project folders and task lists."""
    yield from (f"{config}/{folder}/{session}" for folder in _SESSION_FOLDERS)
    yield from (f"{config}/plans/{plan}" for plan in facts.plans)
    yield from (f"{config}/teams/{_folder_name(team)}" for team in facts.teams if team)


def task_lists(config: str, session: str, facts: Facts, env: Mapping[str, str]) -> Iterator[str]:
    names = (env.get("CLAUDE_CODE_TASK_LIST_ID", "")[:200], *facts.teams)
    yield from (f"{config}/{TASKS}/{name}" for name in (session, *map(_folder_name, names)) if name)


def _folder_name(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_-]", "-", text)


def may_hold_secrets(path: str, config: str) -> bool:
    return path.startswith(f"{config}/") and path[len(config) + 1 :].partition("/")[0] in _SECRET_ENTRIES


def settings_files(config: str, work: str, given: Iterable[str]) -> list[str]:
    """In order of precedence. `given` are the files that `--settings` names."""
    project = [posixpath.join(work, CONFIG, name) for name in ("settings.local.json", SETTINGS) if work]
    return [_MANAGED_SETTINGS, *given, *project, f"{config}/{SETTINGS}"]


def is_memory(folder: str, name: str, is_dir: bool) -> bool:
    if name in MEMORY_FILES:
        return not is_dir
    return name in MEMORY_ENTRIES and folder.endswith("/" + CONFIG)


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
