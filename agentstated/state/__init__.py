"""The state directory: what this host remembers of its captures."""
