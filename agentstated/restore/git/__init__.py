"""Restoring into git repositories."""
