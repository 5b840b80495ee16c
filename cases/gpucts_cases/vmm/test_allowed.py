"""Sequences that the contract allows. After each step, access, contents and holes are as the model says."""

from gpucts.check import Check, Examples
from gpucts_cases.vmm import scenarios
from gpucts_cases.vmm.planner import planner
from gpucts_cases.vmm.scenarios import call_of
from gpucts_cases.vmm.script import GRANULE, TORCH_CHUNK
from gpucts_cases.vmm.subsystem import FD_CONVENTION, SEQUENCE

RANGES = (scenarios.grow_and_remap, scenarios.access_over_subranges, scenarios.aliases)
RULES = 25


def test_ranges(check: Check) -> None:
    """Map, Unmap and SetAccess change their range and nothing beside it; aliases hold the same contents."""
    fixed = [call_of(scenario, least_chunk=size) for size in (GRANULE, TORCH_CHUNK) for scenario in RANGES]
    check(SEQUENCE, planner(), Examples(smoke=12, nightly=130, gpu_nightly=320), fixed=fixed, steps=RULES)


def test_kernels(check: Check) -> None:
    """Kernels see what copies see, from the first store into a new mapping on."""
    check.needs("kernels")
    fixed = [call_of(scenario, by="kernel") for scenario in RANGES]
    check(SEQUENCE, planner("kernels"), Examples(8, 60, 200), fixed=fixed, steps=RULES)


def test_large(check: Check) -> None:
    """Sizes and offsets keep all of their 64 bits."""
    check(SEQUENCE, fixed=[call_of(scenarios.beyond_4_gib, least_chunk=TORCH_CHUNK)])


def test_address_reuse(check: Check) -> None:
    """Address space can be reserved and used again as soon as it is freed."""
    fixed = [call_of(scenarios.short_lived, reuse=100), call_of(scenarios.aliases, reuse=10)]
    check(SEQUENCE, fixed=fixed)


def test_retain(check: Check) -> None:
    """Retain gives the mapped handle from any address inside, as a reference of its own."""
    fixed = [call_of(scenarios.retained_handles)]
    check(SEQUENCE, planner("retain"), Examples(8, 60, 180), fixed=fixed, steps=RULES)


def test_fd_convention(check: Check) -> None:
    """The import takes the fd in the way that the runtime's version announces."""
    check.needs("fd export")
    check(FD_CONVENTION, fixed=[{}])


def test_one_process(check: Check) -> None:
    """An import is the exported memory, which lives until its mappings, handles and fds are all gone."""
    check.needs("fd sharing")
    fixed = [call_of(scenarios.shared_in_one_process), call_of(scenarios.shared_run_of_chunks)]
    check(SEQUENCE, planner("sharing"), Examples(8, 80, 140), fixed=fixed, steps=RULES)


def test_two_processes(check: Check) -> None:
    """So it is between two processes, in both directions, and after the exporter's exit."""
    check.needs("fd sharing")
    fixed = [call_of(scenarios.shared_both_ways), call_of(scenarios.exporter_exits)]
    check(
        SEQUENCE,
        planner("sharing", "two processes", "exit"),
        Examples(3, 25, 25),
        fixed=fixed,
        steps=2 * RULES,
    )


def test_everything(check: Check) -> None:
    """All thirteen calls together, in two processes, with kernels where they run."""
    check.needs("fd sharing")
    machine = planner("retain", "sharing", "two processes", *{"kernels"}.intersection(check.support.can))
    check(SEQUENCE, machine, Examples(2, 20, 30), steps=3 * RULES)


def test_peer_flags(check: Check) -> None:
    """Each card's access to a mapping is set and read back by itself."""
    check.needs("peer access")
    check(SEQUENCE, fixed=[call_of(scenarios.peer_flags)])


def test_peer_kernels(check: Check) -> None:
    """A second card that was granted access sees the contents, also of later growth."""
    check.needs("peer access", "kernels")
    fixed = [call_of(scenarios.peer_growth)]
    check(SEQUENCE, planner("peer", "kernels"), Examples(5, 60, 150), fixed=fixed, steps=RULES)
