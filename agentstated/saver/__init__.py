"""The one path from a file to a stored entry. Capture and a forced restore both take it."""
