"""Once all is given back, nothing is left: repeating a sequence makes no gauge rise in step."""

import pytest

from gpucts.check import Check, Examples
from gpucts_cases.vmm import scenarios
from gpucts_cases.vmm.leaks import OF_THE_CARD, OF_THE_PROCESS
from gpucts_cases.vmm.planner import planner
from gpucts_cases.vmm.scenarios import call_of
from gpucts_cases.vmm.script import TORCH_CHUNK
from gpucts_cases.vmm.subsystem import LEAKS

USES = {
    "ranges": ((), (scenarios.grow_and_remap, scenarios.aliases)),
    "retain": (("retain",), (scenarios.retained_handles,)),
    "sharing": (("sharing",), (scenarios.shared_in_one_process, scenarios.shared_both_ways)),
}


@pytest.mark.parametrize("use", USES)
def test_process_leaks(check: Check, use: str) -> None:
    """No fd and no address space, as Linux counts them."""
    check.needs(*["fd sharing"] * (use == "sharing"))
    features, parts = USES[use]
    fixed = [call_of(part, least_chunk=TORCH_CHUNK, gauges=list(OF_THE_PROCESS)) for part in parts]
    check(LEAKS, planner(*features, gauges=OF_THE_PROCESS), Examples(3, 12, 30), fixed=fixed, steps=12)


@pytest.mark.parametrize("use", USES)
def test_card_leaks(check: Check, use: str) -> None:
    """No device memory. Each call has the card to itself, so there are few."""
    check.needs(*["fd sharing"] * (use == "sharing"))
    features, parts = USES[use]
    check(LEAKS, fixed=[call_of(*parts, least_chunk=TORCH_CHUNK, gauges=list(OF_THE_CARD))])
    if check.profile == "nightly":
        check(LEAKS, planner(*features, gauges=OF_THE_CARD), Examples(0, 3), steps=30)
