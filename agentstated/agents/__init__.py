"""All that knows a coding agent, one folder for each."""
