import pytest
from hypothesis import strategies as st

from gpucts.check import Check, Examples
from gpucts_cases.ipc.generate import (
    GROUP_TOUR,
    TOUR,
    Group,
    Repeatable,
    Sharing,
    behind_a_margin,
    far_into_a_segment,
    flat_buffer,
    large_tensor,
    many_tensors,
    turnover,
    words,
)
from gpucts_cases.ipc.subsystem import REPEATS, ROUNDS, SEQUENCE
from gpucts_cases.kits.leaks import quiet_rounds
from gpucts_cases.kits.segments import MODES
from gpucts_cases.kits.worker.leaks import LEAST_ROUNDS
from gpucts_reference.allocator import MIB

each_mode = pytest.mark.parametrize("mode", MODES)


@each_mode
def test_steps(check: Check, mode: str) -> None:
    """Both processes read what either has written, and memory lasts as long as either may use it."""
    fixed = [{"settings": MODES[mode], "steps": TOUR}]
    check(
        SEQUENCE, Sharing.calls(MODES[mode], 140, lacking=check.support.cannot), Examples(1, 16), fixed=fixed
    )


@each_mode
def test_group(check: Check, mode: str) -> None:
    """So it is among three, and a lost message or a process that ends harms nothing that others hold."""
    check.needs("groups")
    habits = dict.fromkeys(
        ["side_streams", "receiving_streams", "resizing_storages", "messaging_threads"], True
    )
    once = check.profile == "smoke" and mode == "classic" and "expandable" in check.support.can
    tour = GROUP_TOUR
    if "orderly exits" in check.support.cannot:
        tour = [step | {"op": "kill"} if step["op"] == "exit" else step for step in tour]
    fixed = [] if once else [{"settings": MODES[mode], "steps": tour, **habits}]
    check(SEQUENCE, Group.calls(MODES[mode], 220, lacking=check.support.cannot), Examples(1, 12), fixed=fixed)


@each_mode
def test_another_card(check: Check, mode: str) -> None:
    """A tensor arrives on its own card, whichever is current in the reader."""
    check.needs("groups", "second card")
    if "peer access" in check.support.can:  # for --require; the case runs without it too
        check.needs("peer access")
    calls = Sharing.calls(MODES[mode], 60, lacking=check.support.cannot)
    check(SEQUENCE, calls.map({"other_card": True}.__or__), Examples(1, 6))


@each_mode
def test_footprint(check: Check, mode: str) -> None:
    """An import takes about its own size in address space and no fd, and sharing leaves neither behind."""
    fields = {
        "words": st.lists(st.just(5 * MIB) | words, min_size=2, max_size=5),
        "owner": st.sampled_from([1, 0]),
    }
    given = {"settings": MODES[mode], "rounds": LEAST_ROUNDS, "whole_card": False}
    check(ROUNDS, st.fixed_dictionaries(fields).map(given.__or__), Examples(1, 6))


@each_mode
def test_release(check: Check, mode: str) -> None:
    """Once both processes have dropped a shared tensor, its memory returns to the card."""
    call = {"settings": MODES[mode], "words": [100, 8 * MIB, MIB], "owner": 0, "whole_card": True}
    check(ROUNDS, fixed=[call | {"rounds": quiet_rounds(check)}])


@each_mode
def test_release_by_another_thread(check: Check, mode: str) -> None:
    """So it does after any sequence, if other threads drop the tensors, as a data loader's do."""
    check.needs("groups")
    check(REPEATS, Repeatable.calls(MODES[mode], 26, lacking=check.support.cannot), Examples(1, 8, 3))


@each_mode
def test_large_model(check: Check, mode: str) -> None:
    """Many chunks, views and messages, a tensor 4 GiB into its segment, and in the nightly many tensors."""
    check.needs("groups")
    nightly = check.profile == "nightly"
    sequences = [
        large_tensor((22 if nightly else 6) * MIB + 3)
        + behind_a_margin(330 * MIB)
        + flat_buffer(1100)
        + turnover(6 if nightly else 3),
        far_into_a_segment(2**29),
        *[many_tensors(140)] * nightly,
    ]
    manner = {"settings": MODES[mode], "side_streams": True, "high_descriptors": True}
    check(SEQUENCE, fixed=[manner | {"steps": steps} for steps in sequences])


@each_mode
def test_beyond_32_bits(check: Check, mode: str) -> None:
    """A tensor of more than 4 GiB, and a view of its far end, are shared like any other."""
    if check.profile != "nightly":
        pytest.skip("it takes over 4 GiB and the card to itself, so it runs in the nightly profile")
    check(SEQUENCE, fixed=[{"settings": MODES[mode], "steps": large_tensor(2**29 + 3)}])
