"""By default no call that faults a GPU on purpose reaches a worker, as a case, a witness or a replay."""

from types import SimpleNamespace

import pytest

from gpucts.devices import Device
from gpucts.engine import tester
from gpucts.host import Unsupported
from gpucts.known import entries
from gpucts.registry import subsystem_named
from gpucts.subsystem import Support
from gpucts_cases.segment_reduce.generate import special
from gpucts_cases.vmm.generate.invalid_steps import MISUSE, after_setup, forbidden

MISALIGNED = next(defect for defect in entries.load_all([]) if defect.id == "misaligned-upstream-crashes")
BY_COPY, BY_KERNEL = (forbidden("write", "read_only", by, watched=False) for by in ("copy", "kernel"))


class Sent(Exception):
    pass


def is_sent(backend, subsystem, name, call, **options):
    def run(*arguments, **named):
        raise Sent

    subsystem = subsystem_named(subsystem)
    tried = tester.Tester(SimpleNamespace(run=run, shed=None), Device(backend), subsystem, [], 1, **options)
    tried.support = Support()
    with pytest.raises((Sent, Unsupported)) as raised:
        tried.attempt(subsystem.property_named(name), call)
    return raised.type is Sent


@pytest.mark.parametrize(
    ("backend", "call"),
    [
        ("cuda", ("vmm", "enforcement", BY_KERNEL)),
        ("rocm", ("vmm", "enforcement", BY_COPY)),
        ("cuda", ("vmm", "outside_contract", after_setup(MISUSE["unmap_half"]))),
        ("cuda", ("segment_reduce", "invalid", special.invalid(0, "offsets_fall", "cuda"))),
        ("cuda", ("igamma", MISALIGNED.witness_property, MISALIGNED.witness)),
    ],
)
def test_a_faulting_call_needs_the_option_on_a_gpu_alone(backend, call):
    assert not is_sent(backend, *call)
    assert is_sent(backend, *call, allow_faults=True)
    assert is_sent("cpu", *call)


def test_cuda_still_gets_the_forbidden_copies():
    assert is_sent("cuda", "vmm", "enforcement", BY_COPY)


def test_switching_the_entries_off_does_not_let_a_generated_call_fault_the_gpu():
    call, off = ("igamma", "values", MISALIGNED.witness), [MISALIGNED]
    assert not is_sent("cuda", *call, switched_off=off)
    assert is_sent("cuda", *call, switched_off=off, allow_faults=True)
    assert is_sent("cuda", "igamma", "values", MISALIGNED.witness | {"mode": "inductor"}, switched_off=off)
