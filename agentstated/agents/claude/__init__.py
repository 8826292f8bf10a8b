"""Claude Code: where it keeps its state, and how its transcripts read."""
