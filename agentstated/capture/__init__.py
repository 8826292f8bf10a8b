"""Files to checkpoints: what to take, what changed, and when to store it."""
