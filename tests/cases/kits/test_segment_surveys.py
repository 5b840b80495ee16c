"""The surveys of allocator and ipc on ROCm hosts that are mocked, because no AMD card is at hand."""

import pytest

from gpucts.devices import Device
from gpucts.verdict import Verdict
from gpucts.workers import WorkerFailure
from gpucts_cases.allocator import subsystem as allocator
from gpucts_cases.ipc import subsystem as ipc
from gpucts_cases.kits.segments import MODES


def survey(subsystem, torch="2.13.0", hip="7.1.25424", error=lambda spec: None):
    """A host whose torch ignores expandable segments, and whose sequences raise what `error` says."""

    def probe(run, call, spec=None):
        if ":play" in run and (text := error(spec)):
            raise WorkerFailure("exception", text, "")
        ignores = call.get("try_expandable")
        return {"lacking": {}, "reachable_from": [], "ignores_expandable": ignores, "refusal": None}

    return subsystem.survey(Device("rocm", environment={"torch": torch, "torch_toolkit": hip}), probe)


@pytest.mark.parametrize("subsystem", [allocator, ipc])
@pytest.mark.parametrize(
    ("torch", "hip", "skips"),
    [
        ("2.12.0+rocm7.0", "7.0.51831", False),
        ("2.12.0+rocm6.4", "6.4.43482", True),
        ("2.12.0.dev20260201+rocm7.1", "7.1.25424", True),
        ("2.11.0+rocm7.1", "7.1.25424", True),
    ],
)
def test_ignored_expandable_segments_skip_only_where_torch_cannot_have_them(subsystem, torch, hip, skips):
    assert ("expandable" in survey(subsystem, torch, hip).cannot) == skips


def test_ignored_expandable_segments_fail_a_call():
    cycle = [{"size": 8, "span": 0, "stream": 0, "recorded": False}]
    seen = {"expandable": [False], "reserved": [2 << 20], "free": [[]]}
    allocator.CYCLE.judge(
        {"settings": MODES["expandable"], "cycle": cycle, "rounds": 1}, seen, verdict := Verdict()
    )
    assert [mismatch.quantity for mismatch in verdict.mismatches] == ["expandable"]


@pytest.mark.parametrize(
    ("text", "skips"),
    [
        ("RuntimeError: HIP error: operation failed due to a previous error during capture", True),
        ("RuntimeError: captures_underway.empty() INTERNAL ASSERT FAILED", False),
        (None, False),
    ],
)
def test_invalid_captures_skip_only_if_hip_then_refuses_the_stream(text, skips):
    assert ("invalid captures" in survey(allocator, error=lambda spec: text).cannot) == skips


def test_classic_handles_skip_only_if_the_variable_is_the_remedy():
    def legacy(spec):
        return "HSA_ENABLE_IPC_MODE_LEGACY" not in spec.environment and "HIP error: invalid argument"

    assert survey(ipc, error=legacy).cannot["classic"].endswith("set HSA_ENABLE_IPC_MODE_LEGACY=0")
    assert "classic" not in survey(ipc, error=lambda spec: "HIP error: invalid argument").cannot


def test_nor_if_it_turns_the_refusal_into_a_crash():
    def probe(run, call, spec=None):
        if ":play" in run:
            kind = "crash" if "HSA_ENABLE_IPC_MODE_LEGACY" in spec.environment else "exception"
            raise WorkerFailure(kind, "HIP error: invalid argument", "")
        return {"lacking": {}, "reachable_from": [], "ignores_expandable": False, "refusal": None}

    device = Device("rocm", environment={"torch": "2.13.0", "torch_toolkit": "7.1"})
    assert "classic" not in ipc.survey(device, probe).cannot
