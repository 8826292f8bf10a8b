"""All that knows a container engine, one folder for each."""
