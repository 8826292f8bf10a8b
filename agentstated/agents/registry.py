"""The agents that this release knows."""

from collections.abc import Sequence

from agentstated.agents.base import Agent
from agentstated.agents.claude.agent import ClaudeCode
from agentstated.errors import RefusedError

# The first is the stored format's default: a session that names no agent is its.
AGENTS: tuple[Agent, ...] = (ClaudeCode(),)


def agent_named(name: str) -> Agent:
    """The agent that a checkpoint's `provenance.agent` names."""
    for agent in AGENTS:
        if name in (agent.stored_name, agent.name):
            return agent
    raise RefusedError(
        f"the session is that of {name!r}, an agent that this release does not know: upgrade it"
    )


def is_agent_process(argv: Sequence[str]) -> bool:
    return any(agent.is_process(argv) for agent in AGENTS)
