"""Time and memory of checking segment_reduce at 10^6 and 10^7 elements. Exits 1 unless both grow linearly."""

import sys
import time
import tracemalloc

import numpy as np

from gpucts.verdict import Verdict
from gpucts_cases.segment_reduce import calls, judge
from gpucts_reference.segment_reduce import IDENTITIES

SIZES = (10**6, 10**7)
# Ten times the elements cost more than ten times the time once they outgrow the caches. Quadratic is 100.
MOST_TIME, MOST_MEMORY = 20, 11


def measure(reduce: str, size: int, backward: bool) -> tuple[float, int]:
    """CPU seconds and peak bytes. The segments' length and their count both grow with the size."""
    rng, count = np.random.default_rng(0), round(size**0.5)
    lengths = np.diff(np.sort(rng.integers(size, size=count - 1)), prepend=0, append=size)
    data = np.exp(rng.standard_normal(size, np.float32) / 1000)
    call = {"reduce": reduce, "dtype": "float32", "data": data, "lengths": lengths}
    seen = {"output": calls.reduction(call).forward().value.astype(np.float32), "side effects": []}
    seen["backend"] = "cpu"
    if backward:
        call["upstream"] = rng.standard_normal(count, np.float32)
        seen["grad"] = calls.reduction(call).gradient(call["upstream"]).value.astype(np.float32)
    seconds = []
    for _ in range(2):
        verdict, started = Verdict(), time.process_time()
        tracemalloc.start()
        judge.reduction(call, seen, verdict)
        seconds.append(time.process_time() - started)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert verdict.tally.judged[judge.UNIT] == size, verdict.mismatches
    return min(seconds), peak


def main() -> int:
    print(f"{'float32':14} {'10^6 elements':>18} {'10^7 elements':>18}   growth of time, memory")
    linear = True
    for backward in (False, True):
        for reduce in IDENTITIES:
            small, large = (measure(reduce, size, backward) for size in SIZES)
            slower, bigger = large[0] / small[0], large[1] / small[1]
            linear &= slower <= MOST_TIME and bigger <= MOST_MEMORY
            costs = "".join(f" {secs:7.3f} s {peak >> 20:4} MiB" for secs, peak in (small, large))
            direction = "backward" if backward else "forward"
            print(f"{reduce:4} {direction:9}{costs}   {slower:4.1f}x {bigger:4.1f}x")
    print("linear" if linear else "NOT LINEAR", f"(limits: {MOST_TIME}x the time, {MOST_MEMORY}x the memory)")
    return 0 if linear else 1


if __name__ == "__main__":
    sys.exit(main())
