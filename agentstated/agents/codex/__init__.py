"""All that knows OpenAI's Codex CLI."""
