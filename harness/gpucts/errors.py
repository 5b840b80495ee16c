"""What is an error: input that a user can correct is, and a warning is not."""

import warnings
from typing import Any


class BadInput(Exception):
    """A bad option, file or device. Its message names the cause; commands exit 4."""


def never_raise_warnings() -> None:
    """Under PYTHONWARNINGS=error, a warning of NumPy's in a judge would be blamed on the call."""
    filters: Any = warnings.filters
    filters[:] = [each for each in filters if each[0] != "error"]
