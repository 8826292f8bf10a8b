"""The durable local queue in front of a store."""
