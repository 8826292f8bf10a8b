"""What belongs to a session, and how that differs from its base and from its last checkpoint."""
