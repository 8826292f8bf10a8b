"""Captures that have an end: `run` and `sync`."""
