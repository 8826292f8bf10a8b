"""What every agent's transcript tells of the order of its work."""

from typing import Literal, NamedTuple


class Step(NamedTuple):
    # A prompt is whatever the model is told, other than a tool's result.
    kind: Literal["prompt", "reply", "call", "result"]
    # Seconds since 1970, by the container's clock.
    time: float | None
    # The id that ties a tool call to its result.
    call: str = ""
    tool: str = ""
    # In a result: the subagent that the call started, as `Transcripts.subagents` has it.
    subagent: str = ""
