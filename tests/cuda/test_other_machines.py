"""allocator and ipc on machines that lack something or do it otherwise, as the stand-in poses them."""

from dataclasses import replace

import pytest

from gpucts_cases.allocator import subsystem as allocator
from gpucts_cases.allocator.generate.rounds import release_steps
from gpucts_cases.allocator.generate.saved import program
from gpucts_cases.allocator.generate.special import Long
from gpucts_cases.ipc import subsystem as ipc
from gpucts_cases.ipc.saved import share_each
from gpucts_cases.kits.segments import MODES
from gpucts_cases.kits.steps.step import to_data

ONE_SHARE = to_data(share_each([8], owner=0))
NO_PIDFD = """
import gpucts.worker.linux as linux
def refuse(*arguments):
    raise PermissionError(1, "Operation not permitted")
linux.pidfd_getfd = refuse
"""


def quantities(result):
    return [mismatch.quantity for mismatch in result.failure.mismatches] if result.failure else []


def test_long_programs_are_judged_whichever_feature_is_lacking(tester_of):
    tester = tester_of(allocator.SUBSYSTEM)
    whole = tester.support
    in_programs = ["invalid captures", "refusals", "pools", "pinned statistics", "driver call counts"]
    for seed, feature in enumerate([*in_programs, "use_on_oom", "no_split", "pluggable", "expandable"]):
        tester.support = replace(whole, cannot={**whole.cannot, feature: "taken away"})
        result = tester.attempt(allocator.SEQUENCE, Long(seed, MODES["classic"], [feature]).plan(100))
        assert (quantities(result), result.tally.judged["steps"] > 70) == ([], True), feature


def test_a_stream_that_an_invalid_capture_ruins_is_planned_around_and_fails_by_itself(tester_of):
    fault = """
    @wrap("synchronize", torch.cuda.Stream)
    def synchronize(real, stream):
        if getattr(stream, "ruined", False):
            raise RuntimeError("CUDA error: operation failed due to a previous error during capture")
        stream.ruined = torch.cuda.is_current_stream_capturing()
        real(stream)
    """
    tester = tester_of(allocator.SUBSYSTEM, fault)
    assert "invalid captures" in tester.support.cannot
    assert quantities(tester.attempt(allocator.STREAM_AFTER_CAPTURE, {})) == ["stream"]


def test_memory_that_returns_only_with_its_address_range_fails(tester_of):
    tester = tester_of(allocator.SUBSYSTEM, GPUCTS_STAND_IN_HOST="late-release")
    call = program(MODES["expandable"], release_steps([2**21]), rounds=1)
    assert quantities(tester.attempt(allocator.RELEASE, call)) == ["returned"]
    assert quantities(tester.attempt(allocator.RELEASE, call | {"settings": MODES["classic"]})) == []


def test_a_variable_that_torch_does_not_read_fails_by_itself(tester_of):
    fault = """
    import os
    @wrap("set_device", torch.cuda)
    def set_device(real, card):
        os.environ.pop("PYTORCH_ALLOC_CONF", None)
        real(card)
    """
    tester, call = tester_of(allocator.SUBSYSTEM, fault), {"settings": MODES["expandable"], "steps": []}
    assert quantities(tester.attempt(allocator.SEQUENCE, call)) == []
    assert quantities(tester.attempt(allocator.SEQUENCE, call | {"variable": "PYTORCH_ALLOC_CONF"})) == [
        "settings"
    ]


@pytest.mark.parametrize(
    ("subsystem", "steps"), [(allocator.SUBSYSTEM, [{"op": "empty_cache"}]), (ipc.SUBSYSTEM, ONE_SHARE)]
)
def test_another_card_needs_no_peer_access_and_locks_that_card(tester_of, subsystem, steps):
    tester = tester_of(subsystem, GPUCTS_STAND_IN_HOST="no-peers")
    call = {"settings": MODES["classic"], "steps": steps, "other_card": True}
    result = tester.attempt(checked := subsystem.property_named("sequence"), call)
    assert "peer access" in tester.support.cannot
    assert (quantities(result), result.tally.judged["steps"]) == ([], len(steps))
    assert checked.worker(call).uses_peer


def test_on_a_node_of_eight_the_peer_is_the_next_card(tester_of):
    steps = [{"op": "new", "buffer": 0, "home": "peer", "size": 8, "stream": 0, "wait": "wait_stream"}]
    steps += [{"op": "read", "buffer": 0, "stream": 0, "wait": "wait_stream"}]
    fault = """
    @wrap("set_stream", torch.cuda)
    def set_stream(real, stream):
        assert stream.device_index in (5, 6), stream
        real(stream)
    """
    tester = tester_of(allocator.SUBSYSTEM, fault, card=5, GPUCTS_STAND_IN_CARDS="8")
    call = {"settings": MODES["classic"], "steps": steps}
    assert quantities(tester.attempt(allocator.TRANSFERS, call)) == []
    assert allocator.TRANSFERS.worker(call).uses_peer


def test_fabric_handles_need_no_descriptors_and_show_their_own_defects(tester_of):
    tester = tester_of(ipc.SUBSYSTEM, NO_PIDFD, GPUCTS_STAND_IN_HOST="fabric")
    assert "expandable" not in tester.support.cannot
    for defect in (each for each in tester.known if each.id.startswith("fabric")):
        assert defect.id in tester.reproducers.result(defect).tally.excused


def test_without_them_a_host_that_forbids_descriptors_skips(tester_of):
    assert "CAP_SYS_PTRACE" in tester_of(ipc.SUBSYSTEM, NO_PIDFD).support.cannot["expandable"]


def test_without_them_their_errors_are_not_excused(tester_of):
    fault = """
    @wrap("_new_shared_cuda", torch.UntypedStorage)
    def receive(real, *arguments):
        raise RuntimeError("pidfd_getfd: Bad file descriptor")
    """
    tester = tester_of(ipc.SUBSYSTEM, fault)
    if reason := tester.support.cannot.get("expandable"):
        pytest.skip(reason)
    assert tester.attempt(ipc.SEQUENCE, {"settings": MODES["expandable"], "steps": ONE_SHARE}).failure
