import pytest
from hypothesis import strategies as st

from gpucts.check import Check, Examples
from gpucts_cases.allocator.plans import MODES, planner
from gpucts_cases.ipc.plans import BEYOND_32_BITS, TOUR, Sharing, words
from gpucts_cases.ipc.properties import ROUNDS, SEQUENCE
from gpucts_reference.allocator import MIB

each_mode = pytest.mark.parametrize("mode", MODES)


@each_mode
def test_steps(check: Check, mode: str) -> None:
    """Both processes read what either has written, and memory lasts as long as either may use it."""
    fixed = [{"settings": MODES[mode], "steps": TOUR}]
    check(SEQUENCE, planner(Sharing, MODES[mode]), Examples(1, 16), fixed=fixed, steps=100)


@each_mode
def test_footprint(check: Check, mode: str) -> None:
    """An import takes about its own size in address space and no fd, and sharing leaves neither behind."""
    fields = {
        "words": st.lists(st.just(5 * MIB) | words, min_size=2, max_size=5),
        "owner": st.sampled_from([1, 0]),
    }
    given = {"settings": MODES[mode], "rounds": 5, "whole_card": False}
    check(ROUNDS, st.fixed_dictionaries(fields).map(given.__or__), Examples(1, 6))


@each_mode
def test_release(check: Check, mode: str) -> None:
    """Once both processes have dropped a shared tensor, its memory returns to the card."""
    call = {"settings": MODES[mode], "words": [100, 3 * MIB], "owner": 0, "rounds": 14, "whole_card": True}
    check(ROUNDS, fixed=[call])


@each_mode
def test_beyond_32_bits(check: Check, mode: str) -> None:
    """A tensor of more than 4 GiB, and a view of its far end, are shared like any other."""
    if check.profile != "nightly":
        pytest.skip("it takes over 4 GiB and the card to itself, so it runs in the nightly profile")
    check(SEQUENCE, fixed=[{"settings": MODES[mode], "steps": BEYOND_32_BITS}])
