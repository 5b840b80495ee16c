"""The exception for mistakes that a user can correct, and the handling of warnings."""

import warnings
from typing import Any


class BadInput(Exception):
    """A bad option, file or device. Its message names the cause; commands exit 4."""


def never_raise_warnings() -> None:
    """Undoes PYTHONWARNINGS=error, which would turn a NumPy warning in a check into a failure."""
    filters: Any = warnings.filters
    filters[:] = [each for each in filters if each[0] != "error"]
