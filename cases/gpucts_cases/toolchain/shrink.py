"""Simpler calls."""

from collections.abc import Iterator

from gpucts.host import Call
from gpucts.verdict import Mismatch


def fewer_points(call: Call, mismatch: Mismatch) -> Iterator[Call]:
    """The wrong element alone or, if its place matters, all up to it."""
    (wrong,) = mismatch.index or (0,)
    for start in dict.fromkeys((wrong, 0)):
        if wrong + 1 - start < len(call["x"]):
            yield call | {name: call[name][start : wrong + 1] for name in "xy" if name in call}
