import pytest

from gpucts.check import Check, Examples
from gpucts_cases.ipc import saved
from gpucts_cases.ipc.generate import Group, Repeatable, Sharing, footprint_calls
from gpucts_cases.ipc.subsystem import REPEATS, ROUNDS, SEQUENCE
from gpucts_cases.kits.leaks import quiet_rounds
from gpucts_cases.kits.segments import MODES
from gpucts_cases.kits.steps.step import to_data
from gpucts_reference.allocator import MIB

each_mode = pytest.mark.parametrize("mode", MODES)


@each_mode
def test_steps(check: Check, mode: str) -> None:
    """Both processes read what either has written, and memory lasts as long as either may use it."""
    fixed = [{"settings": MODES[mode], "steps": to_data(saved.tour())}]
    check(
        SEQUENCE, Sharing.calls(MODES[mode], 140, lacking=check.support.cannot), Examples(1, 16), fixed=fixed
    )


@each_mode
def test_group(check: Check, mode: str) -> None:
    """Three processes share tensors and events. A lost message or an ended process harms no other tensor."""
    check.needs("groups")
    options = dict.fromkeys(
        ["side_streams", "receiving_streams", "resizing_storages", "messaging_threads"], True
    )
    # Smoke saves time by taking the tour in one mode only.
    skips_tour = check.profile == "smoke" and mode == "classic" and "expandable" in check.support.can
    tour = to_data(saved.group_tour(can_exit="orderly exits" not in check.support.cannot))
    fixed = [] if skips_tour else [{"settings": MODES[mode], "steps": tour, **options}]
    check(SEQUENCE, Group.calls(MODES[mode], 220, lacking=check.support.cannot), Examples(1, 12), fixed=fixed)


@each_mode
def test_another_card(check: Check, mode: str) -> None:
    """A tensor arrives on its own GPU, whichever is current in the reader."""
    check.needs("groups", "second card")
    if "peer access" in check.support.can:  # for --require; the case runs without it too
        check.needs("peer access")
    calls = Sharing.calls(MODES[mode], 60, lacking=check.support.cannot)
    check(SEQUENCE, calls.map({"other_card": True}.__or__), Examples(1, 6))


@each_mode
def test_footprint(check: Check, mode: str) -> None:
    """An import takes about its own size in address space and no fd, and sharing leaves neither behind."""
    check(ROUNDS, footprint_calls(MODES[mode]), Examples(1, 6))


@each_mode
def test_release(check: Check, mode: str) -> None:
    """Once both processes have dropped a shared tensor, its memory returns to the GPU."""
    call = {
        "settings": MODES[mode],
        "steps": to_data(saved.share_each([100, 8 * MIB, MIB], owner=0)),
        "whole_card": True,
    }
    check(ROUNDS, fixed=[call | {"rounds": quiet_rounds(check)}])


@each_mode
def test_release_by_another_thread(check: Check, mode: str) -> None:
    """Shared memory returns to the GPU after any sequence in which other threads drop the tensors."""
    check.needs("groups")
    check(REPEATS, Repeatable.calls(MODES[mode], 26, lacking=check.support.cannot), Examples(1, 8, 3))


@each_mode
def test_large_model(check: Check, mode: str) -> None:
    """Many chunks, views and messages, a tensor 4 GiB into its segment, and in the nightly many tensors."""
    check.needs("groups")
    nightly = check.profile == "nightly"
    sequences = [
        saved.large_tensor((22 if nightly else 6) * MIB + 3)
        + saved.behind_a_margin(330 * MIB)
        + saved.flat_buffer(1100)
        + saved.many_messages(6 if nightly else 3),
        saved.far_into_a_segment(2**29),
    ]
    if nightly:
        sequences.append(saved.many_tensors(140))
    given = {"settings": MODES[mode], "side_streams": True, "high_descriptors": True}
    check(SEQUENCE, fixed=[given | {"steps": to_data(steps)} for steps in sequences])


@each_mode
def test_beyond_32_bits(check: Check, mode: str) -> None:
    """A tensor of more than 4 GiB, and a view of its far end, are shared like any other."""
    if check.profile != "nightly":
        pytest.skip("it takes over 4 GiB and the GPU to itself, so it runs in the nightly profile")
    check(SEQUENCE, fixed=[{"settings": MODES[mode], "steps": to_data(saved.large_tensor(2**29 + 3))}])
