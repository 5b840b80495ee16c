import pytest

from gpucts.check import Check, Examples
from gpucts_cases.allocator.generate.peer import holes_and_regrowth, peer_programs
from gpucts_cases.allocator.subsystem import PEER
from gpucts_cases.kits.segments import MODES


@pytest.mark.parametrize("mode", MODES)
def test_peer_access(check: Check, mode: str) -> None:
    """A second GPU reaches memory mapped earlier or later, and nothing is unmapped under its queued work."""
    check.needs("peer access")
    check(PEER, peer_programs(MODES[mode]), Examples(4, 40), fixed=[holes_and_regrowth(MODES[mode])])
