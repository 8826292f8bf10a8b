"""What Codex's set-up relies on."""

import tomllib
from collections.abc import Iterator

from agentstated.agents.commands import programs
from agentstated.agents.decoding import field_of, json_object


def needed(name: str, data: bytes) -> Iterator[str]:
    settings = _toml(data) if name.endswith(".toml") else json_object(data) if name.endswith(".json") else {}
    yield from programs(settings)
    markets = settings.get("marketplaces")
    sources = [field_of(market, "source") for market in markets.values()] if isinstance(markets, dict) else []
    named = (settings.get("model_instructions_file"), *sources)
    yield from (path for path in named if isinstance(path, str))


def _toml(data: bytes) -> dict[str, object]:
    try:
        return tomllib.loads(data.decode(errors="replace"))
    except (ValueError, RecursionError):
        return {}
