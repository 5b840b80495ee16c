"""The error for input that a user can correct."""


class BadInput(Exception):
    """A bad option, file or device. Its message names the cause; commands exit 4."""
