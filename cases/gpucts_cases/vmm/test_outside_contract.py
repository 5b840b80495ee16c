"""Steps that cuda.h does not allow. A second process takes each, and goes on only after an error."""

import pytest

from gpucts.check import Check
from gpucts_cases.vmm.generate import invalid_steps
from gpucts_cases.vmm.generate.invalid_steps import MISUSE, MISUSE_OF_FDS, after_setup, forbidden
from gpucts_cases.vmm.steps.contents import Means
from gpucts_cases.vmm.subsystem import ENFORCEMENT, OUTSIDE_CONTRACT

# What is left mapped is then read, and nobody promises that it still can be.
MAY_FAULT = {"unmap_half": pytest.mark.faults_gpu, "unmap_hole": pytest.mark.faults_gpu}


@pytest.mark.parametrize(
    "misuse", [pytest.param(name, marks=MAY_FAULT.get(name, ())) for name in MISUSE | MISUSE_OF_FDS]
)
def test_misuse(check: Check, misuse: str) -> None:
    """The outcome is recorded, even a crash. Only a failed call that changed the state fails."""
    sharing = misuse in MISUSE_OF_FDS
    if sharing:
        check.needs("fd sharing")
    check(OUTSIDE_CONTRACT, fixed=[after_setup((MISUSE | MISUSE_OF_FDS)[misuse], sharing)])


@pytest.mark.faults_gpu
def test_unspecified_unmap_of_several(check: Check) -> None:
    """Records what one Unmap over two mappings does."""
    check(OUTSIDE_CONTRACT, fixed=[invalid_steps.unmap_of_several()])


def test_unspecified_initial_contents(check: Check) -> None:
    """Records whether new memory holds zeros, just after written memory was freed."""
    check(OUTSIDE_CONTRACT, fixed=[invalid_steps.read_of_new_memory()])


@pytest.mark.parametrize(
    ("by", "op", "state"),
    [
        ("copy", "write", "read_only"),
        ("copy", "write", "no_access"),
        ("copy", "read", "no_access"),
        ("copy", "read", "unmapped"),
        ("copy", "read", "remapped"),
        ("copy", "write", "read_only_inside"),
        ("copy", "read", "no_access_inside"),
        pytest.param("kernel", "write", "read_only", marks=pytest.mark.faults_gpu),
        pytest.param("kernel", "read", "no_access", marks=pytest.mark.faults_gpu),
        pytest.param("kernel", "read", "unmapped", marks=pytest.mark.faults_gpu),
    ],
)
def test_enforced(check: Check, by: Means, op: str, state: str) -> None:
    """An access that succeeded while it was granted is stopped once it is not, and changes nothing."""
    check.needs("enforcement")
    if by == "kernel":
        check.needs("kernels")
    check(ENFORCEMENT, fixed=[forbidden(op, state, by, watched="fd sharing" in check.support.can)])
