import pytest

from gpucts.check import Check, Examples
from gpucts_cases.allocator.plans import MODES, OPTIONS, cycles
from gpucts_cases.allocator.properties import CYCLE, RELEASE
from gpucts_reference.allocator import MIB


@pytest.mark.parametrize("options", ["plain", "max_split", "combined"])
@pytest.mark.parametrize("mode", MODES)
def test_growth(check: Check, mode: str, options: str) -> None:
    """Repeating a cycle of steps grows reserved memory only in line with what the cycle keeps."""
    check(CYCLE, cycles(MODES[mode] | OPTIONS[options]), Examples(25, 200))


@pytest.mark.parametrize("mode", MODES)
def test_release(check: Check, mode: str) -> None:
    """What empty_cache gives up returns to the card, with its address space. Blocks hold no fds."""
    sizes = [1000, MIB, MIB, 3 * MIB, 50 * MIB]
    check(RELEASE, fixed=[{"settings": MODES[mode], "sizes": sizes, "rounds": 18}])
