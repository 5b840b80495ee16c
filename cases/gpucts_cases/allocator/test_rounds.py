import pytest

from gpucts.check import Check, Examples
from gpucts_cases.allocator.generate.blocks import settings_for
from gpucts_cases.allocator.generate.rounds import PLAIN_CYCLES, cycles, release_steps
from gpucts_cases.allocator.generate.saved import program
from gpucts_cases.allocator.subsystem import CYCLE, RELEASE
from gpucts_cases.kits.leaks import quiet_rounds
from gpucts_cases.kits.segments import MODES
from gpucts_reference.allocator import MIB


@pytest.mark.parametrize("options", ["plain", "max_split", "combined"])
@pytest.mark.parametrize("mode", MODES)
def test_growth(check: Check, mode: str, options: str) -> None:
    """Repeating a cycle of steps grows reserved memory only in line with what the cycle keeps."""
    settings = settings_for(check.support, mode, options)
    fixed = [program(settings, steps, rounds=12) for steps in PLAIN_CYCLES]
    check(CYCLE, cycles(settings), Examples(4, 100), fixed=fixed)


@pytest.mark.parametrize("mode", MODES)
def test_release(check: Check, mode: str) -> None:
    """What empty_cache gives up returns to the GPU, with its address space. Blocks hold no fds."""
    steps = release_steps([1000, MIB, MIB, 3 * MIB, 50 * MIB])
    check(RELEASE, fixed=[program(MODES[mode], steps, rounds=quiet_rounds(check))])
