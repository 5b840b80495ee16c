"""The surveys of allocator and ipc on hosts that are mocked, because no AMD card and no WSL are at hand."""

import pytest

from gpucts.devices import Device
from gpucts.verdict import Verdict
from gpucts.workers import WorkerFailure
from gpucts_cases.allocator import subsystem as allocator
from gpucts_cases.ipc import subsystem as ipc
from gpucts_cases.kits.segments import MODES
from gpucts_reference.allocator.observation import CycleObservation


def survey(subsystem, torch="2.13.0", hip="7.1.25424", error=lambda spec: None, kernel="6.8.0", **answers):
    """A host whose torch ignores expandable segments, and whose sequences raise what `error` says."""

    def probe(run, call, spec=None):
        if ":play" in run and (text := error(spec)):
            raise WorkerFailure("crash" if "SIG" in text else "exception", text, "")
        if ":exit_unused" in run:
            raise WorkerFailure("hang", "no answer within 60 s", "")
        seen = {"lacking": {}, "peer_access": False, "ignores_expandable": call.get("try_expandable")}
        seen |= {"refusal": None, "fabric handles": False, "has_profiler_threads": False}
        return seen | {"stream error": "", "stream-ordered pools": True, "out of reach": []} | answers

    environment = {"torch": torch, "torch_toolkit": hip, "kernel": kernel}
    return subsystem.survey(Device("rocm" if hip else "cuda", environment=environment), probe)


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
    call = {
        "settings": MODES["expandable"],
        "steps": [{"op": "allocate", "block": 0, "size": 8}],
        "rounds": 1,
    }
    allocator.CYCLE.judge(call, {"cycle": CycleObservation([2 << 20], [[]], [False])}, verdict := Verdict())
    assert [mismatch.quantity for mismatch in verdict.mismatches] == ["expandable"]


def test_classic_handles_skip_only_if_the_variable_is_the_remedy():
    def legacy(spec):
        return "HSA_ENABLE_IPC_MODE_LEGACY" not in spec.environment and "HIP error: invalid argument"

    assert survey(ipc, error=legacy).cannot["classic"].endswith("set HSA_ENABLE_IPC_MODE_LEGACY=0")
    assert "classic" not in survey(ipc, error=lambda spec: "HIP error: invalid argument").cannot


def test_nor_if_it_turns_the_refusal_into_a_crash():
    def crashes(spec):
        return (
            "SIGSEGV" if "HSA_ENABLE_IPC_MODE_LEGACY" in spec.environment else "HIP error: invalid argument"
        )

    assert "classic" not in survey(ipc, error=crashes).cannot


@pytest.mark.parametrize(
    ("kernel", "text", "skips"),
    [
        ("6.6.87.2-microsoft-standard-WSL2", "CUDA error: invalid resource handle", True),
        ("6.6.87.2-microsoft-standard-WSL2", "INTERNAL ASSERT FAILED", False),
        ("6.6.87.2-microsoft-standard-WSL2", None, False),
        ("6.8.0", "CUDA error: invalid resource handle", False),
    ],
)
def test_a_driver_that_refuses_to_share_skips_only_under_wsl(kernel, text, skips):
    assert ("classic" in survey(ipc, hip=None, kernel=kernel, error=lambda spec: text).cannot) == skips


@pytest.mark.parametrize("hip", ["7.1.25424", None])
@pytest.mark.parametrize(
    ("feature", "answer"),
    [
        ("invalid captures", {"stream error": "operation failed due to a previous error during capture"}),
        ("async backend", {"stream-ordered pools": False}),
        ("orderly exits", {"has_profiler_threads": True}),
        ("refusals", {"out of reach": ["cudaFree"]}),
    ],
)
def test_the_device_decides_and_not_its_vendor(hip, feature, answer):
    assert survey(allocator, hip=hip, **answer).cannot.keys() - survey(allocator, hip=hip).cannot.keys() == {
        feature
    }
