"""Times the igamma reference beside mpmath on the same points and one core. Exits 1 on a missed target."""

import sys
import time
from collections.abc import Callable
from functools import partial

import mpmath  # type: ignore[import-untyped]
import numpy as np

from gpucts_reference.igamma import regularized
from gpucts_reference.interval import Floats

POINTS = 10_000
LEAST_SPEEDUP = 100
MOST_GROWTH = 5


def around_the_peak(a: Floats) -> tuple[Floats, Floats]:
    return a, a * np.exp(np.random.default_rng(1).uniform(-3, 3, a.size) / np.sqrt(a + 1))


def with_mpmath(a: Floats, x: Floats) -> tuple[Floats, Floats]:
    points = list(zip(a.tolist(), x.tolist(), strict=True))
    p = [mpmath.gammainc(shape, 0, end, regularized=True) for shape, end in points]
    q = [mpmath.gammainc(shape, start, mpmath.inf, regularized=True) for shape, start in points]
    return np.array(p, dtype=float), np.array(q, dtype=float)


def timed(work: Callable[[], tuple[Floats, Floats]], repeats: int) -> tuple[float, tuple[Floats, Floats]]:
    """The best CPU time in microseconds a point, and the results."""
    best = np.inf
    for _ in range(repeats):
        start = time.process_time()
        results = work()
        best = min(best, time.process_time() - start)
    return best / POINTS * 1e6, results


def main() -> int:
    points = around_the_peak(np.geomspace(1e-3, 1e4, POINTS))
    ours, our_values = timed(partial(regularized, *points), 20)
    theirs, their_values = timed(partial(with_mpmath, *points), 1)
    np.testing.assert_allclose(our_values, their_values, rtol=1e-12)
    near, far = (
        timed(partial(regularized, *around_the_peak(np.full(POINTS, a))), 20)[0] for a in (100, 1e12)
    )
    print(f"P and Q, a from 1e-3 to 1e4: reference {ours:.2f} µs a point, mpmath {theirs:.0f} µs")
    print(f"  {theirs / ours:.0f} times as fast (target: at least {LEAST_SPEEDUP})")
    print(f"reference at a = 100: {near:.2f} µs a point, at a = 1e12: {far:.2f} µs")
    print(f"  {far / near:.2f} times the cost (target: at most {MOST_GROWTH})")
    return int(theirs / ours < LEAST_SPEEDUP or far / near > MOST_GROWTH)


if __name__ == "__main__":
    sys.exit(main())
