import pytest
from hypothesis import strategies as st

from gpucts.check import Check, Examples
from gpucts_cases.allocator.subsystem import PEER
from gpucts_cases.kits.segments import MODES, sizes
from gpucts_reference.allocator import MIB


@pytest.mark.parametrize("mode", MODES)
def test_peer_access(check: Check, mode: str) -> None:
    """A second card reaches memory mapped earlier or later, and nothing is unmapped under its queued work."""
    check.needs("peer access")
    blocks = st.lists(st.fixed_dictionaries({"size": sizes, "keep": st.booleans()}), min_size=2, max_size=6)
    regrowth = [{"size": size, "keep": not turn} for size in (MIB, 11 * MIB) for turn in (0, 0, 1, 2)]
    holes = [{"size": size, "keep": turn % 2 == 0} for size in (MIB, 41 * MIB) for turn in (0, 1, 1, 1, 2)]
    calls = st.fixed_dictionaries({"settings": st.just(MODES[mode]), "before": blocks, "blocks": blocks})
    check(
        PEER, calls, Examples(4, 40), fixed=[{"settings": MODES[mode], "before": holes, "blocks": regrowth}]
    )
