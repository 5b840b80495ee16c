import pytest

from gpucts.check import Check, Examples
from gpucts_cases.allocator.generate.cycles import cycles
from gpucts_cases.allocator.generate.fixed import CYCLES
from gpucts_cases.allocator.generate.steps import settings_for
from gpucts_cases.allocator.subsystem import CYCLE, RELEASE
from gpucts_cases.kits.leaks import quiet_rounds
from gpucts_cases.kits.segments import MODES
from gpucts_reference.allocator import MIB


@pytest.mark.parametrize("options", ["plain", "max_split", "combined"])
@pytest.mark.parametrize("mode", MODES)
def test_growth(check: Check, mode: str, options: str) -> None:
    """Repeating a cycle of steps grows reserved memory only in line with what the cycle keeps."""
    settings = settings_for(check.support, mode, options)
    fixed = [{"settings": settings, "cycle": cycle, "rounds": 12} for cycle in CYCLES]
    check(CYCLE, cycles(settings), Examples(4, 100), fixed=fixed)


@pytest.mark.parametrize("mode", MODES)
def test_release(check: Check, mode: str) -> None:
    """What empty_cache gives up returns to the card, with its address space. Blocks hold no fds."""
    sizes = [1000, MIB, MIB, 3 * MIB, 50 * MIB]
    check(RELEASE, fixed=[{"settings": MODES[mode], "sizes": sizes, "rounds": quiet_rounds(check)}])
