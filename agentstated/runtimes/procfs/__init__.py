"""Access through the host's /proc, shared by every local Linux engine."""
