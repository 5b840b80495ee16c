"""What the requests of a job cost: those of built-in patterns, and those of the user's own job."""

import pytest

from gpucts.check import Check
from gpucts.util.text import sized
from gpucts_cases.allocator.generate.options import parse_options
from gpucts_cases.allocator.replays.patterns import PATTERNS, pattern_call
from gpucts_cases.allocator.replays.property import REPLAY, does_not_fit, memory_needed
from gpucts_cases.allocator.replays.traces import Trace
from gpucts_cases.kits.segments import MODES
from gpucts_cases.kits.worker.options import mode_of


def test_trace(check: Check, job_trace: Trace) -> None:
    """A snapshot from --trace replays with its data and the accounts intact. Records its peak."""
    try:
        calls = [*job_trace.calls(parse_options(job_trace.options))]
    except ValueError as error:
        pytest.skip(f"gpucts does not know the allocator's settings {job_trace.options!r}: {error}")
    check.needs(mode_of(calls[0]["settings"]))
    largest = max(calls, key=memory_needed)
    if (needed := memory_needed(largest)) > check.device.room:
        pytest.skip(does_not_fit(largest, needed, f"{sized(check.device.room)} are free"))
    check(REPLAY, fixed=calls)
    if check.unrun:  # a job fits only if the part of each of its GPUs does
        pytest.skip(check.unrun[0])


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("pattern", PATTERNS, ids="count-{}".format)
def test_cost(check: Check, pattern: str, mode: str) -> None:
    """A job that repeats itself soon stops calling the driver. Records its memory and its calls."""
    check.needs(mode)
    check(REPLAY, fixed=[pattern_call(pattern, mode)])
