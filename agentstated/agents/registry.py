"""The agents that this release knows."""

from collections.abc import Sequence

from agentstated.agents.base import Agent
from agentstated.agents.claude.agent import ClaudeCode
from agentstated.agents.codex.agent import Codex
from agentstated.archive.state import State
from agentstated.errors import RefusedError

# The first is the stored format's default: a session that names no agent is its.
AGENTS: tuple[Agent, ...] = (ClaudeCode(), Codex())


def agent_named(name: str) -> Agent:
    """The agent that a checkpoint's `provenance.agent` names."""
    for agent in AGENTS:
        if name in (agent.stored_name, agent.name):
            return agent
    raise RefusedError(
        f"the session is that of {name!r}, an agent that this release does not know: upgrade it"
    )


def agent_of(state: State) -> Agent:
    return agent_named(state.header.provenance.agent if state.header else "")


def is_transcript(state: State, stored: str) -> bool:
    """Whether a stored file is the log of a conversation, and not a tool's output or a backup."""
    entry = state.files.get(stored)
    if not entry or entry.kind != "transcript" or entry.type != "file":
        return False
    return agent_of(state).style(stored, entry.kind) == "transcript"


def is_agent_process(argv: Sequence[str]) -> bool:
    return any(agent.is_process(argv) for agent in AGENTS)
