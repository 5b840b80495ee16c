"""A call as a file and as a script."""
