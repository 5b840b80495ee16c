"""The features of torch's allocator that a call's settings ask for."""

from collections.abc import Mapping
from typing import Any

LATER_OPTIONS = {"max_non_split_rounding_mb": 32, "release_lock_on_cudamalloc": True}
"""The options that older releases refuse, each with a value to try."""


def mode_of(settings: Mapping[str, Any]) -> str:
    return "expandable" if settings["expandable_segments"] else "classic"


def pools_for(settings: Mapping[str, Any]) -> str:
    return "expandable pools" if settings["expandable_segments"] else "pools"
