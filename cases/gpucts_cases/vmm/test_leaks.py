"""Once all is given back, nothing is left: repeating a sequence makes no counter of resources rise."""

import pytest

from gpucts.check import Check, Examples
from gpucts.host import Call
from gpucts_cases.kits.leaks import quiet_rounds
from gpucts_cases.kits.worker.counters import ADDRESS_SPACE, DEVICE_MEMORY, FDS
from gpucts_cases.vmm.calls import TORCH_CHUNK
from gpucts_cases.vmm.generate import scenarios
from gpucts_cases.vmm.generate.invalid_steps import rounds_of_misuse
from gpucts_cases.vmm.generate.large import crowd, large_model
from gpucts_cases.vmm.generate.machine import planner
from gpucts_cases.vmm.generate.scenarios import call_of
from gpucts_cases.vmm.subsystem import LEAKS

OF_THE_PROCESS, OF_THE_GPU = (FDS, ADDRESS_SPACE), (DEVICE_MEMORY,)
USES = {
    "ranges": ((), (scenarios.grow_and_remap, scenarios.aliases)),
    "retain": (("retain",), (scenarios.retained_handles,)),
    "sharing": (("sharing",), (scenarios.shared_in_one_process, scenarios.shared_both_ways)),
}


def repeated(check: Check, gauges: tuple[str, ...], *parts: scenarios.Scenario) -> Call:
    """In smoke, a rare loss of the process's own is left to `rare_leaks`."""
    rounds = quiet_rounds(check) if gauges == OF_THE_GPU or check.profile == "nightly" else 0
    return call_of(*parts, least_chunk=TORCH_CHUNK, gauges=list(gauges), rounds=rounds)


@pytest.mark.parametrize("use", USES)
def test_process_leaks(check: Check, use: str) -> None:
    """No fd and no address space leaks, as Linux counts them."""
    if use == "sharing":
        check.needs("fd sharing")
    features, parts = USES[use]
    fixed = [repeated(check, OF_THE_PROCESS, part) for part in parts]
    check(LEAKS, planner(*features, gauges=OF_THE_PROCESS), Examples(1, 12, 30), fixed=fixed, steps=12)


def test_rare_leaks(check: Check) -> None:
    """Nothing leaks in rounds so long that a loss in one call of thousands, or an overflow, would show."""
    check.needs("large models")
    sharing = "fd sharing" in check.support.can
    handles = 200 if check.profile == "nightly" else 70
    calls = [large_model(1, handles, sharing, denials=False)]
    if DEVICE_MEMORY in _counters(check):  # the case `crowds` follows up on fds
        calls.append(crowd(1, 270, sharing, retain=False, churn=200))
    check(LEAKS, fixed=[call | {"least_chunk": TORCH_CHUNK, "gauges": _counters(check)} for call in calls])


def test_thread_leaks(check: Check) -> None:
    """Nothing leaks if one thread gives back what another has made."""
    check.needs("threads")
    features = ["threads", "sharing"] if "fd sharing" in check.support.can else ["threads"]
    check(LEAKS, planner(*features, gauges=_counters(check)), Examples(1, 12), steps=12)


def test_refusal_leaks(check: Check) -> None:
    """Nothing leaks after misuse for which the driver returns an error."""
    check.needs("large models")
    calls = rounds_of_misuse("fd sharing" in check.support.can)
    check(LEAKS, fixed=[call | {"least_chunk": TORCH_CHUNK, "gauges": _counters(check)} for call in calls])


def _counters(check: Check) -> list[str]:
    """Reading a GPU's free memory needs the GPU to itself, for which only the nightly profile has time."""
    if check.profile == "nightly" or check.device.backend == "cpu":
        return [*OF_THE_PROCESS, *OF_THE_GPU]
    return [*OF_THE_PROCESS]


@pytest.mark.parametrize("use", USES)
def test_card_leaks(check: Check, use: str) -> None:
    """No device memory leaks. Each call has the GPU to itself, so there are few."""
    if use == "sharing":
        check.needs("fd sharing")
    features, parts = USES[use]
    check(LEAKS, fixed=[repeated(check, OF_THE_GPU, *parts)])
    if check.profile == "nightly":
        check(LEAKS, planner(*features, gauges=OF_THE_GPU), Examples(0, 3), steps=30)


def test_card_leaks_while_reserved(check: Check) -> None:
    """Memory that is unmapped and released comes back, although its address range stays reserved."""
    check(LEAKS, fixed=[repeated(check, OF_THE_GPU, *USES["ranges"][1]) | {"keeps_reservations": True}])
