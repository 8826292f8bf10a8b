"""Git repositories, read as plain files."""
