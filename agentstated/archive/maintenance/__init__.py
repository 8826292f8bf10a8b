"""Upkeep of a store: verifying, pruning and removing."""
