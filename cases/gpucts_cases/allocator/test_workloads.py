"""Ordinary programs, in plain torch. They need a GPU that runs kernels."""

import pytest

from gpucts.check import Check, Examples
from gpucts_cases.allocator.generate.workloads import THEMES, Workloads, graph_trees
from gpucts_cases.allocator.subsystem import WORKLOAD
from gpucts_cases.kits.segments import MODES

each_mode = pytest.mark.parametrize("mode", MODES)


@pytest.mark.parametrize("theme", THEMES)
@each_mode
def test_workloads(check: Check, mode: str, theme: str) -> None:
    """Training and graphs give the same bits whatever observes the allocator, tunes it, or fails between."""
    check.needs("workloads")
    check(
        WORKLOAD, Workloads.calls(MODES[mode], 16, theme=theme, lacking=check.support.cannot), Examples(4, 60)
    )


@each_mode
def test_graph_trees(check: Check, mode: str) -> None:
    """So does a compiled model, whose graphs share a pool through checkpoints."""
    check.needs("workloads")
    check(WORKLOAD, fixed=[graph_trees(MODES[mode])])


def test_async_workloads(check: Check) -> None:
    """So do training and graphs with backend:cudaMallocAsync."""
    check.needs("workloads", "async backend")
    calls = Workloads.calls(
        MODES["classic"], 16, theme="failures", lacking=check.support.cannot, native=False
    )
    check(WORKLOAD, calls.map({"backend": "cudaMallocAsync"}.__or__), Examples(3, 40))
