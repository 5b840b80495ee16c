"""Sequences that the contract allows. After each step, access, contents and holes are as the model says."""

from functools import partial

import pytest

from gpucts.check import Check, Examples
from gpucts_cases.kits.steps.planner import SEEDS
from gpucts_cases.vmm.calls import GRANULE, TORCH_CHUNK
from gpucts_cases.vmm.generate import scenarios
from gpucts_cases.vmm.generate.histories import histories
from gpucts_cases.vmm.generate.large import crowd, large_model
from gpucts_cases.vmm.generate.lives import Lives
from gpucts_cases.vmm.generate.machine import planner
from gpucts_cases.vmm.generate.scenarios import call_of
from gpucts_cases.vmm.subsystem import FD_CONVENTION, SEQUENCE

RANGES = scenarios.grow_and_remap, scenarios.access_over_subranges, scenarios.aliases, scenarios.equal_chunks
RULES = 25


def test_ranges(check: Check) -> None:
    """Map, Unmap and SetAccess change their range and nothing beside it; aliases hold the same contents."""
    check.needs("mappings")
    fixed = [call_of(scenario, least_chunk=size) for size in (GRANULE, TORCH_CHUNK) for scenario in RANGES]
    check(SEQUENCE, planner(), Examples(smoke=12, nightly=130, gpu_nightly=200), fixed=fixed, steps=RULES)


def test_kernels(check: Check) -> None:
    """Kernels see what copies see, from the first store into a new mapping on."""
    check.needs("kernels")
    fixed = [call_of(scenario, by="kernel") for scenario in RANGES]
    check(SEQUENCE, planner("kernels"), Examples(8, 60, 120), fixed=fixed, steps=RULES)


def test_large(check: Check) -> None:
    """Sizes and offsets keep all of their 64 bits."""
    check(SEQUENCE, fixed=[call_of(scenarios.beyond_4_gib, least_chunk=TORCH_CHUNK)])


def test_address_reuse(check: Check) -> None:
    """Address space can be reserved and used again as soon as it is freed."""
    fixed = [call_of(scenarios.short_lived, reuse=100), call_of(scenarios.aliases, reuse=10)]
    check(SEQUENCE, fixed=fixed)


def test_retain(check: Check) -> None:
    """Retain gives the mapped handle from any address inside, as a reference of its own."""
    check.needs("retain")
    fixed = [call_of(scenarios.retained_handles), call_of(scenarios.handles_looked_up)]
    check(SEQUENCE, planner("retain"), Examples(8, 60, 120), fixed=fixed, steps=RULES)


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
    """Sharing works between two processes, in both directions, and after the exporter's exit."""
    check.needs("fd sharing")
    fixed = [call_of(scenarios.shared_both_ways), call_of(scenarios.exporter_exits)]
    machine = planner("sharing", "two processes", "exit")
    check(SEQUENCE, machine, Examples(3, 25, 25), fixed=fixed, steps=2 * RULES)


def test_everything(check: Check) -> None:
    """All thirteen calls together, in two processes, with kernels where they run."""
    check.needs("fd sharing")
    machine = planner("retain", "sharing", "two processes", *{"kernels"}.intersection(check.support.can))
    check(SEQUENCE, machine, Examples(1, 20, 30), steps=3 * RULES)


def test_refused_copies(check: Check) -> None:
    """After any history, a copy without access fails, changes nothing, and costs no context."""
    check.needs("refused copies", "fd sharing")
    machine = planner("denials", "retain", "sharing", "threads")
    check(SEQUENCE, machine, Examples(8, 80, 120), fixed=[call_of(scenarios.denied_copies)], steps=RULES)
    check(SEQUENCE, SEEDS.map(histories), Examples(1, 3))
    check(SEQUENCE, planner("denials", "sharing", "two processes"), Examples(2, 10, 20), steps=2 * RULES)


def test_threads(check: Check) -> None:
    """It makes no difference which thread of a process makes a call."""
    check.needs("threads")
    fixed = [call_of(scenarios.on_another_thread, scenarios.grow_and_remap)]
    check(SEQUENCE, planner(*_features(check)), Examples(8, 80, 180), fixed=fixed, steps=RULES)


@pytest.mark.parametrize("handles", [400, 1100, 3000])
def test_large_model(check: Check, handles: int) -> None:
    """Hundreds of adjacent chunks, thousands of live handles, and descriptors past 1024."""
    check.needs("large models")
    if handles > 2000 and check.profile == "smoke":
        pytest.skip("it takes 6 GiB and the GPU to itself, so it runs in the nightly profile")
    features = {name: name in _features(check) for name in ("sharing", "denials", "retain")}
    plan = partial(large_model, handles=handles, **features)
    check(SEQUENCE, SEEDS.map(plan), Examples(1, 2, 12 if handles < 2000 else 1))


def test_crowds(check: Check) -> None:
    """One memory has hundreds of mappings, handles and fds, which outlast thousands of others."""
    check.needs("large models")
    plan = partial(crowd, count=270, **{name: name in _features(check) for name in ("sharing", "retain")})
    check(SEQUENCE, SEEDS.map(partial(plan, churn=2**12)), Examples(1, 12, 16))
    if check.profile == "nightly":
        check(SEQUENCE, SEEDS.map(partial(plan, churn=2**16)), Examples(0, 1))


def test_wide(check: Check) -> None:
    """Mappings of tens of MiB, and of sizes that are no multiple of a large page."""
    check.needs("large models")
    features = _features(check) & {"retain", "denials"}
    check(SEQUENCE, planner("wide", *features), Examples(8, 60, 120), steps=RULES)


def test_large_import(check: Check) -> None:
    """A shared size keeps all of its 64 bits too."""
    check.needs("large models", "fd sharing")
    check(SEQUENCE, fixed=[call_of(scenarios.shared_beyond_4_gib, least_chunk=TORCH_CHUNK)])


def test_revisits(check: Check) -> None:
    """An answer that the driver has given before is not repeated once it is out of date."""
    check.needs("revisits")
    features = _features(check) - {"threads"}
    check(
        SEQUENCE,
        planner("revisits", *features),
        Examples(10, 80, 180),
        fixed=[call_of(scenarios.hints_at_taken_space)],
        steps=RULES,
    )


def test_lives(check: Check) -> None:
    """Memory keeps its contents until the last reference has gone, in any order, and is then given back."""
    check.needs("revisits")
    features = _features(check)
    check(SEQUENCE, SEEDS.map(lambda seed: Lives(seed, features).plan(400)), Examples(8, 30, 60))
    if "sharing" in features:
        both = {*features, "two processes"}
        check(SEQUENCE, SEEDS.map(lambda seed: Lives(seed, both).plan(400)), Examples(1, 8))


def test_concurrent(check: Check) -> None:
    """It makes no difference what other threads do at the same moment, on memory of their own."""
    check.needs("concurrency")
    features = _features(check) - {"threads"}
    check(
        SEQUENCE,
        SEEDS.map(lambda seed: Lives(seed, features).plan(150) | {"concurrent_threads": 2}),
        Examples(2, 20),
    )


def _features(check: Check) -> set[str]:
    """Returns all that one process can do here without triggering a known defect."""
    needs = {"sharing": "fd sharing", "denials": "refused copies", "threads": "threads", "retain": "retain"}
    avoided = {"retain"} if check.is_steered(SEQUENCE, call_of(scenarios.retained_handles)) else set()
    return {name for name in needs if needs[name] in check.support.can} - avoided


def test_peer_flags(check: Check) -> None:
    """Each GPU's access to a mapping is set and read back by itself."""
    check.needs("peer access")
    check(SEQUENCE, fixed=[call_of(scenarios.peer_flags)])


def test_peer_kernels(check: Check) -> None:
    """A second GPU that was granted access sees the contents, also of later growth."""
    check.needs("peer access", "kernels")
    fixed = [call_of(scenarios.peer_growth)]
    check(SEQUENCE, planner("peer", "kernels"), Examples(5, 60, 150), fixed=fixed, steps=RULES)
