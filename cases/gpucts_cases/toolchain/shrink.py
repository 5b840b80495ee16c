"""Shrinks a failing call to fewer points."""

from collections.abc import Iterator

from gpucts.host import Call
from gpucts.verdict import Mismatch


def fewer_points(call: Call, mismatch: Mismatch) -> Iterator[Call]:
    """Yields the wrong element alone and, in case its position matters, all elements up to it."""
    (wrong,) = mismatch.index or (0,)
    for start in dict.fromkeys((wrong, 0)):
        if wrong + 1 - start < len(call["x"]):
            yield call | {name: call[name][start : wrong + 1] for name in "xy" if name in call}
