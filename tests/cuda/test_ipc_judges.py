"""Faults planted in what two workers saw while they shared tensors."""

import pytest

from gpucts.known import entries
from gpucts_cases.ipc.saved import share_each, tour
from gpucts_cases.ipc.subsystem import HANDLES, ROUNDS, SEQUENCE, SUBSYSTEM
from gpucts_cases.kits.segments import MODES
from gpucts_cases.kits.steps.step import to_data
from gpucts_cases.kits.worker.counters import LeakResult
from gpucts_reference.allocator import MIB

CALLS = {
    "tour": (SEQUENCE, {"steps": to_data(tour()[:32])}),
    "rounds": (ROUNDS, {"steps": to_data(share_each([100, 3 * MIB], 0)), "rounds": 5, "whole_card": False}),
}


def state(seen, step, process):
    return seen["program"].steps[step].processes[process]


def imported(seen, step):
    return next(iter(state(seen, step, 1).readings.values()))


def wrong_fd_imported(seen):
    """The second chunk of the import is the first one again."""
    samples = imported(seen, 2).samples
    samples[10:20] = samples[:10]


def import_one_word_off(seen):
    imported(seen, 2).first += 1


def import_too_short(seen):
    imported(seen, 2).samples.pop()


def owners_write_not_seen(seen):
    seen["program"].steps[3].processes[1] = state(seen, 2, 1)


def importers_write_not_seen(seen):
    seen["program"].steps[4].processes[0] = state(seen, 3, 0)


def handles_differ(seen):
    seen["program"].steps[5].handle = "another"


def storage_mapped_twice(seen):
    seen["program"].steps[5].imported.storage_address += 1 << 30


def view_loses_its_type(seen):
    seen["program"].steps[5].imported.arrival.dtype = "float16"


def freed_under_the_importer(seen):
    state(seen, 11, 0).allocator.live.pop()


def memory_of_a_shared_tensor_reused(seen):
    seen["program"].steps[14].address = seen["program"].steps[1].address


def never_collected(seen):
    state(seen, 18, 0).allocator.live = state(seen, 15, 0).allocator.live


def reserved_at_the_end(seen):
    seen["program"].cleanup.processes[1].allocator.reserved = 2 << 20


def raising(levels, amount):
    def fault(seen):
        setattr(seen["rounds"], levels, [level + amount for level in getattr(seen["rounds"], levels)])

    return fault


@pytest.mark.parametrize("mode", ["expandable", "classic"])
@pytest.mark.parametrize(
    ("name", "fault", "kind"),
    [
        ("tour", wrong_fd_imported, "contents"),
        ("tour", import_one_word_off, "contents"),
        ("tour", import_too_short, "contents"),
        ("tour", owners_write_not_seen, "contents"),
        ("tour", importers_write_not_seen, "contents"),
        ("tour", handles_differ, "handle"),
        ("tour", storage_mapped_twice, "handle"),
        ("tour", view_loses_its_type, "view"),
        ("tour", freed_under_the_importer, "early"),
        ("tour", memory_of_a_shared_tensor_reused, "early"),
        ("tour", never_collected, "kept"),
        ("tour", reserved_at_the_end, "kept"),
        ("rounds", raising("extra_fds", 2), "fds"),
        ("rounds", raising("extra_address_space", 20 << 30), "address space of the imports"),
    ],
)
def test_a_planted_fault_is_caught_despite_the_known_defect(judge, mode, name, fault, kind):
    checked, call = CALLS[name]
    fixed = ["expandable-handle-varies", "expandable-handle-varies-again"] if fault is handles_differ else []
    call = {"settings": MODES[mode]} | call
    assert judge(SUBSYSTEM, checked, call, lambda call, seen: fault(seen), without=fixed) == kind


@pytest.mark.parametrize("absent", ["address", "handle", "imported"])
def test_an_absent_reading_does_not_pass(judge, absent):
    def leave_out(call, seen):
        setattr(seen["program"].steps[0 if absent == "address" else 2], absent, None)

    with pytest.raises(ValueError, match="left out a reading"):
        judge(SUBSYSTEM, SEQUENCE, {"settings": MODES["classic"]} | CALLS["tour"][1], leave_out)


def test_on_rocm_an_fd_for_each_chunk_is_excused_at_most(judge):
    call = {"settings": MODES["expandable"]} | CALLS["rounds"][1]
    for fds, kind in (5, None), (6, "fds"):
        more = raising("extra_fds", fds)
        assert (
            judge(SUBSYSTEM, ROUNDS, call, lambda call, seen, more=more: more(seen), backend="rocm") == kind
        )


def test_a_second_share_may_lack_only_the_queued_write(judge):
    (defect,) = (each for each in entries.load_all([]) if each.id == "second-share-does-not-wait")

    def another_word(call, seen):
        imported(seen, 2).first -= 1

    assert judge(SUBSYSTEM, SEQUENCE, defect.witness, another_word) == "contents"


@pytest.mark.parametrize(("lost", "kind"), [(20 * MIB, None), (22 * MIB, "leak")])
@pytest.mark.parametrize("mode", MODES)
def test_on_rocm_a_handle_excuses_the_loss_of_its_own_segment_at_most(judge, mode, lost, kind):
    (defect,) = (each for each in entries.load_all([]) if each.id == "classic-handle-pins-memory")

    def leak(call, seen):
        found = LeakResult("leak", 24, 16, [lost] * 16, [lost * number for number in range(16)])
        seen["leaks"] = {"device memory": found}

    call = defect.witness | {"whole_card": False, "settings": MODES[mode]}
    assert judge(SUBSYSTEM, ROUNDS, call, leak, backend="rocm") == kind


def test_on_rocm_a_handle_may_vary_but_the_same_one_is_mapped_once(judge):
    call = {"settings": MODES["classic"]} | CALLS["tour"][1]
    for fault, kind in (handles_differ, None), (storage_mapped_twice, "handle"):
        assert (
            judge(SUBSYSTEM, SEQUENCE, call, lambda call, seen, fault=fault: fault(seen), backend="rocm")
            == kind
        )


def test_on_cuda_a_handle_with_unwritten_bytes_fails(judge):
    unwritten = lambda call, seen: seen.update({"differing bytes": 8})  # noqa: E731
    assert judge(SUBSYSTEM, HANDLES, {}, unwritten) == "handle"
