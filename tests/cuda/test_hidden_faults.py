"""Faults that once hid behind an `except` or a skip, and variables that once turned a healthy torch red."""

import pytest

from gpucts.diagnosis.evidence import short_script
from gpucts.known import entries
from gpucts_cases.allocator import subsystem as allocator
from gpucts_cases.allocator.generate.saved import EMPTY, SEQUENCES, allocate, capture, free
from gpucts_cases.allocator.steps.blocks import Allocate, RecordStream
from gpucts_cases.allocator.steps.graphs import BeginCapture, EndCapture
from gpucts_cases.allocator.steps.pinned import Pin
from gpucts_cases.allocator.steps.pools import DropPool, NewPool
from gpucts_cases.allocator.steps.process import Cap, Refuse
from gpucts_cases.ipc import subsystem as ipc
from gpucts_cases.ipc.saved import share_each
from gpucts_cases.kits.segments import MODES
from gpucts_cases.kits.steps.step import to_data
from gpucts_cases.kits.worker.options import LATER_OPTIONS

ONE_SHARE = to_data(share_each([8], owner=0))
PIN = Pin(pinned=0, size=8)
REFUSE = Refuse(function="cudaMalloc", error=1)
DISTURBED = [
    BeginCapture(graph=0, streams=[1], mode="global"),
    Cap(),
    Allocate(block=0, size=8, thread=1),
    EndCapture(),
]

BREAKS_WHEN_REPEATED = """
kept = []
@wrap("record_stream", torch.Tensor)
def record(real, *arguments):
    kept.append(open("/dev/null"))
    if len(kept) > 1:
        raise RuntimeError("INTERNAL ASSERT planted")
"""
CAPTURE_END_ASSERTS = """
@wrap("capture_end", torch.cuda.CUDAGraph)
def end(real, graph):
    try:
        real(graph)
    finally:
        raise RuntimeError("INTERNAL ASSERT planted")
"""
REFUSAL_ASSERTS = """
@wrap("empty", torch)
def empty(real, *arguments, **named):
    try:
        return real(*arguments, **named)
    except RuntimeError:
        raise RuntimeError("INTERNAL ASSERT planted") from None
"""
FREES_TWICE = """
import ctypes
@wrap("_cuda_customAllocator", torch._C)
def custom(real, lend, take_back):
    kind = ctypes.CFUNCTYPE(*[ctypes.c_uint64] * 5)
    torch.twice = kind(lambda *arguments: kind(take_back)(*arguments) + kind(take_back)(*arguments))
    return real(lend, ctypes.cast(torch.twice, ctypes.c_void_p).value)
"""
SENDING_ON_ASSERTS = """
@wrap("_share_cuda_", torch.UntypedStorage)
def share(real, storage):
    try:
        return real(storage)
    except RuntimeError:
        raise RuntimeError("INTERNAL ASSERT planted") from None
"""
HIDDEN = {
    "in a follow-up round": (BREAKS_WHEN_REPEATED, [allocate(0, 8), RecordStream(block=0, stream=1)]),
    "in a capture that raises": (CAPTURE_END_ASSERTS, [capture(0, 0, 8, failure="exception")]),
    "in an invalid capture": (CAPTURE_END_ASSERTS, [capture(0, 0, 8, failure="synchronize")]),
    "in a disturbed capture": (CAPTURE_END_ASSERTS, DISTURBED),
    "when the driver refuses": (REFUSAL_ASSERTS, [REFUSE, allocate(0, 2**25)]),
}


def complaint(tester, steps, mode="classic"):
    checked = tester.subsystem.property_named("sequence")
    steps = [step if isinstance(step, dict) else step.to_data() for step in steps]
    failure = tester.attempt(checked, {"settings": MODES[mode], "steps": steps}).failure
    return failure.mismatches[0].message if failure else ""


@pytest.mark.parametrize("where", HIDDEN)
def test_an_internal_assert_is_not_taken_for_an_error_that_was_asked_for(tester_of, where):
    fault, steps = HIDDEN[where]
    assert "planted" in complaint(tester_of(allocator.SUBSYSTEM, fault), steps)


def test_nor_for_the_refusal_to_send_an_import_on(tester_of):
    assert "planted" in complaint(tester_of(ipc.SUBSYSTEM, SENDING_ON_ASSERTS), ONE_SHARE)


def test_a_pluggable_allocator_that_gets_memory_back_twice_fails(tester_of):
    steps = [NewPool(pool=0, kind="pluggable"), allocate(0, 8, pool=0), *free(0), DropPool(pool=0), EMPTY]
    assert "has not allocated" in complaint(tester_of(allocator.SUBSYSTEM, FREES_TWICE), steps)


# A dropped graph lingers in a cycle, and the collector runs between the snapshot and the statistics.
COLLECTS_AT_THE_WORST_MOMENT = """
import gc
gc.set_threshold(10**9)
@wrap("capture_end", torch.cuda.CUDAGraph)
def end(real, graph):
    cycle = [graph]
    cycle.append(cycle)
    real(graph)
@wrap("memory_stats", torch.cuda)
def statistics(real, *arguments):
    if gc.isenabled():
        gc.collect()
    return real(*arguments)
"""


def test_garbage_is_not_collected_between_readings_that_must_agree(tester_of):
    assert complaint(tester_of(allocator.SUBSYSTEM, COLLECTS_AT_THE_WORST_MOMENT), DISTURBED) == ""


def test_pinned_statistics_that_stay_empty_fail(tester_of):
    tester = tester_of(allocator.SUBSYSTEM, "torch.cuda.host_memory_stats = dict")
    assert "KeyError" in complaint(tester, [PIN])


def test_what_this_release_should_have_and_lacks_is_an_error(tester_of):
    fault = """
    del torch.cuda.MemPool, torch.cuda.host_memory_stats
    torch.cuda.can_device_access_peer = lambda *cards: False
    @wrap("_set_allocator_settings", torch.cuda.memory)
    def configure(real, settings):
        raise RuntimeError("Unrecognized option")
    """
    support = tester_of(allocator.SUBSYSTEM, fault).support
    after_this_release = {"throw_on_cudamalloc_oom", "expandable_segments_reserve", "host pools"}
    after_this_release |= {
        "pinned_free_catch_all",
        "pinned_max_cached_size_mb",
        "pinned_max_round_threshold_mb",
    }
    excused = support.cannot.keys() - support.missing.keys()
    assert {
        "pools",
        "pinned statistics",
        "no_split",
        *LATER_OPTIONS,
    } - after_this_release <= support.missing.keys()
    assert excused == {"kernels", "workloads", "PYTORCH_HIP_ALLOC_CONF", *after_this_release}


INHERITED = {
    "PYTORCH_NO_CUDA_MEMORY_CACHING": "1",
    "PYTORCH_NO_HIP_MEMORY_CACHING": "1",
    "TORCH_CUDA_EXPANDABLE_SEGMENTS_IPC": "0",
    "TORCH_CUDA_SANITIZER": "1",
}


def test_the_shells_variables_reach_neither_a_worker_nor_a_script(tester_of):
    tester = tester_of(allocator.SUBSYSTEM, PYTORCH_ALLOC_CONF="backend:cudaMallocAsync", **INHERITED)
    assert complaint(tester, SEQUENCES["queued work"], "expandable") == ""
    assert not tester.attempt(allocator.SNAPSHOT, {}).failure
    (defect,) = (each for each in tester.known if each.id == "max-split-rounding")
    tester.known = []
    files, _ = short_script(allocator.CYCLE, tester.attempt(allocator.CYCLE, defect.witness).failure, tester)
    assert all(f"os.environ.pop({name!r}, None)" in files[".py"] for name in INHERITED)


def test_nor_do_they_stop_sharing(tester_of):
    tester = tester_of(ipc.SUBSYSTEM, **INHERITED)
    if reason := tester.support.cannot.get("expandable"):
        pytest.skip(reason)
    assert complaint(tester, ONE_SHARE, "expandable") == ""


@pytest.mark.parametrize("subsystem", [allocator.SUBSYSTEM, ipc.SUBSYSTEM], ids=lambda each: each.name)
def test_just_the_witnesses_that_fault_the_card_are_marked(tester_of, tmp_path, subsystem):
    """Those of the entries that steer, since the others end with the context alive. Workloads need a GPU."""
    log = tmp_path / "kernel.log"
    tester, faulting, marked = tester_of(subsystem, GPUCTS_STAND_IN_FAULT_LOG=str(log)), [], []
    for defect in entries.load(subsystem.folder / entries.FILE_NAME, subsystem.name):
        checked = subsystem.property_named(defect.witness_property)
        if defect.ceiling.steer and defect.covers(tester.device) and checked.name != "workload":
            tester.reproducers.result(defect)
            faulting += [defect.id] * log.exists()
            marked += [defect.id] * ("faults_gpu" in checked.marks)
            log.unlink(missing_ok=True)
    assert faulting == marked
