"""The agents' names, for commands that need nothing else of them and so start sooner."""

CLAUDE_CODE, CODEX = "claude-code", "codex"
#: The first is the stored format's default: a session that names no agent is its.
NAMES = (CLAUDE_CODE, CODEX)
