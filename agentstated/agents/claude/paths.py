"""Checks the paths that Claude Code's files name."""

from agentstated.paths import absolute

__all__ = ["absolute"]
