"""A call as a file: the format of reproducers, and the validation of stored data."""
