"""What the user has set up in Claude Code, as stored paths."""

from collections.abc import Iterator, Mapping
from typing import Any

import msgspec

from agentstated.agents.decoding import field_of, json_object

LOGIN = "config/.credentials.json"
LOGIN_VARIABLES = (
    *("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "CLAUDE_CODE_OAUTH_TOKEN"),
    *("CLAUDE_CODE_USE_BEDROCK", "CLAUDE_CODE_USE_VERTEX", "CLAUDE_CODE_USE_FOUNDRY"),
)
# It lies in the config directory if a variable names that, and otherwise in the home.
_GLOBAL = ("home/.claude.json", "config/.claude.json")
_IN_CONFIG = (
    *("settings.json", "keybindings.json", "history.jsonl", "plugins", "hooks", "scripts", "themes"),
    *("statusline.sh", "statusline-command.sh"),
)
PARTS = (
    *(f"config/{name}" for name in _IN_CONFIG),
    *_GLOBAL,
    *("work/.claude/settings.local.json", "work/.mcp.json"),
)

# The rest of that file is the login, counters and caches.
_GLOBAL_KEYS = ("mcpServers", "theme", "editorMode", "verbose", "autoCompactEnabled", "preferredNotifChannel")
_PROJECT_KEYS = (
    *("allowedTools", "ignorePatterns", "hasTrustDialogAccepted", "mcpServers"),
    *("enabledMcpServers", "disabledMcpServers", "enabledMcpjsonServers", "disabledMcpjsonServers"),
)


def kept(name: str, data: bytes) -> bytes | None:
    if name not in _GLOBAL:
        return data
    if not (settings := json_object(data)):
        return None
    chosen, projects = _only(settings, _GLOBAL_KEYS), settings.get("projects")
    for folder, project in projects.items() if isinstance(projects, dict) else ():
        if isinstance(project, dict) and (own := _only(project, _PROJECT_KEYS)):
            chosen.setdefault("projects", {})[folder] = own
    return msgspec.json.encode(chosen, order="sorted") if chosen else b""


def needed(name: str, data: bytes) -> Iterator[str]:
    from agentstated.agents.commands import programs

    settings = json_object(data) if name.endswith(".json") else {}
    yield from programs(settings)
    # A plugin does not load without the folder that it was installed from, though `plugins` has a copy.
    markets = settings.get("extraKnownMarketplaces")
    for market in markets.values() if isinstance(markets, dict) else ():
        if isinstance(path := field_of(market, "source", "path"), str):
            yield path


def _only(settings: Mapping[str, object], keys: tuple[str, ...]) -> dict[str, Any]:
    return {key: settings[key] for key in keys if settings.get(key) not in (None, [], {})}
