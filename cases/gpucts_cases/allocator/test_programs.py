"""The allocator as real programs use it."""

from functools import partial

import pytest
from hypothesis import strategies as st

from gpucts.check import Check, Examples
from gpucts.host import Call
from gpucts_cases.allocator.generate.checkpoints import Branches
from gpucts_cases.allocator.generate.injected_errors import (
    FUNCTIONS,
    any_injected_error,
    every_injected_error,
    mode_for,
)
from gpucts_cases.allocator.generate.programs import HOST_REGISTER, THEMES, Programs
from gpucts_cases.allocator.generate.rounds import release_steps
from gpucts_cases.allocator.generate.saved import program
from gpucts_cases.allocator.generate.special import LeakRound, Long, OnAFullGpu, plain_program
from gpucts_cases.allocator.generate.transfers import (
    BetweenGpus,
    Reuse,
    Transfers,
    deep_backlog,
    freed_under_a_read,
    on_one_stream,
)
from gpucts_cases.allocator.steps.needs import IDLE_FUNCTIONS
from gpucts_cases.allocator.subsystem import (
    CHECKPOINTS,
    CHURN,
    FIRST_USE,
    RELEASE,
    REPEATS,
    SEQUENCE,
    STREAMS,
    TRANSFER_REPEATS,
    TRANSFERS,
)
from gpucts_cases.kits.segments import MODES
from gpucts_cases.kits.steps.planner import SEEDS
from gpucts_cases.kits.worker.leaks import LEAST_ROUNDS
from gpucts_cases.kits.worker.options import pools_for
from gpucts_reference.allocator import MIB

each_mode = pytest.mark.parametrize("mode", MODES)


@pytest.mark.parametrize("theme", [*THEMES, "everything"])
@each_mode
def test_programs(check: Check, mode: str, theme: str) -> None:
    """Pools, captures, shortage, threads, settings, pinned memory, fork and exit, in any mixture."""
    check.needs("programs")
    lacking = check.support.cannot
    options = [{}, HOST_REGISTER] if (mode, theme) == ("classic", "pinned") else [{}]
    fixed = [plain_program(MODES[mode] | more, theme, lacking) for more in options]
    check(
        SEQUENCE,
        Programs.calls(MODES[mode], 40, theme=theme, lacking=lacking),
        Examples(3, 60, 24),
        fixed=fixed,
    )


@each_mode
def test_long_programs(check: Check, mode: str) -> None:
    """The allocator's accounts stay right over hundreds of such steps."""
    check.needs("programs")
    check(SEQUENCE, Long.calls(MODES[mode], 200, lacking=check.support.cannot), Examples(6, 40))


@each_mode
def test_full_card(check: Check, mode: str) -> None:
    """When the GPU itself runs out, torch frees what it can, and all works again once there is room."""
    check.needs("programs", "exhaustion")
    calls = OnAFullGpu.calls(MODES[mode], 60, theme="shortage", lacking=check.support.cannot)
    check(SEQUENCE, calls, Examples(4, 30))


@each_mode
def test_another_card(check: Check, mode: str) -> None:
    """What names a GPU, or acts on a block, does so whichever GPU is current."""
    check.needs("programs", "second card")
    calls = Programs.calls(MODES[mode], 90, theme="everything", lacking=check.support.cannot, tame=True)
    check(SEQUENCE, calls.map({"other_card": True}.__or__), Examples(3, 20))


def test_first_use(check: Check) -> None:
    """Statistics and empty_cache do not initialise the GPU, so a child forked after them can use it."""
    functions = [name for name, feature in IDLE_FUNCTIONS.items() if feature in check.support.can]
    check(FIRST_USE, fixed=[{"settings": MODES["classic"], "functions": functions, "word": 7}])


@pytest.mark.parametrize("function", FUNCTIONS)
def test_refused(check: Check, function: str) -> None:
    """After a failed driver call, live blocks are whole, nothing has leaked, and the next request works."""
    check.needs("programs", "refusals", mode_for(FUNCTIONS[function]))
    fixed = every_injected_error(FUNCTIONS[function], thorough=check.profile == "nightly")
    check(SEQUENCE, SEEDS.map(partial(any_injected_error, FUNCTIONS[function])), Examples(1, 30), fixed=fixed)


@each_mode
def test_transfers(check: Check, mode: str) -> None:
    """Streams, events, graphs and record_stream keep copies in order, with much of the work still queued."""
    check.needs("concurrency")
    check(TRANSFERS, Transfers.calls(MODES[mode], 80, lacking=check.support.cannot), Examples(8, 150))


@each_mode
def test_reuse(check: Check, mode: str) -> None:
    """A freed block is not handed out, nor given back, before the last of a long queue has read it."""
    check.needs("concurrency")
    check(TRANSFERS, Reuse.calls(MODES[mode], 120, lacking=check.support.cannot), Examples(3, 40))
    check(TRANSFERS, SEEDS.map(partial(deep_backlog, MODES[mode], 600)), Examples(1, 3))


@each_mode
def test_checkpoints(check: Check, mode: str) -> None:
    """A pool goes back to any of its checkpoints, as it does between the graphs of a compiled model."""
    check.needs("programs", pools_for(MODES[mode]))
    check(CHECKPOINTS, Branches.calls(MODES[mode], 40), Examples(6, 100))


def _churns(mode: str, **fixed: object) -> st.SearchStrategy[Call]:
    return SEEDS.map(lambda seed: {"settings": MODES[mode], "seed": seed, **fixed})


@each_mode
def test_concurrent(check: Check, mode: str) -> None:
    """Threads that run at once get blocks of their own, while another takes snapshots."""
    check.needs("concurrency")
    cut = {"history": 16 + check.seed % 200} if "programs" in check.support.can else {}
    for largest, more in (MIB, cut), (9 * MIB, {}):
        check(
            CHURN, _churns(mode, threads=4, requests=300, live=12, largest=largest, **more), Examples(1, 10)
        )


@each_mode
def test_large_model(check: Check, mode: str) -> None:
    """Thousands of live blocks, in more than a thousand adjacent chunks."""
    check.needs("concurrency")
    live, requests = (4000, 5000) if check.profile == "smoke" else (7000, 14000)
    check(CHURN, _churns(mode, threads=1, requests=requests, live=live, largest=MIB), Examples(1, 1))


@each_mode
def test_release_by_another_thread(check: Check, mode: str) -> None:
    """Dozens of segments return to the GPU in each round, although the thread that made them has ended."""
    check.needs("concurrency")
    steps = release_steps([MIB] * 40 + [3 * MIB], by_other_threads=True)
    check(RELEASE, fixed=[program(MODES[mode], steps, rounds=LEAST_ROUNDS)])


@each_mode
def test_release_by_other_routes(check: Check, mode: str) -> None:
    """So does all that a program has taken: pinned, pooled, captured, regrown or under a shortage."""
    check.needs("programs")
    plan = partial(LeakRound.calls, MODES[mode], 74)
    check(REPEATS, plan(lacking=check.support.cannot), Examples(1, 12, 3))
    options = {"crowded": "exhaustion", "other_card": "second card"}
    if more := {option: True for option, feature in options.items() if feature in check.support.can}:
        check(REPEATS, plan(lacking={*check.support.cannot, "refusals"}).map(more.__or__), Examples(1, 6))


@each_mode
def test_release_between_cards(check: Check, mode: str) -> None:
    """And memory that a second GPU has been let into."""
    check.needs("concurrency", "peer access")
    check(TRANSFER_REPEATS, BetweenGpus.calls(MODES[mode], 80, lacking=check.support.cannot), Examples(1, 6))


def test_async_backend(check: Check) -> None:
    """With backend:cudaMallocAsync too, blocks are apart and whole, limits hold, and all is given back."""
    check.needs("concurrency", "async backend")
    sizes = {"threads": 3, "requests": 300, "live": 12, "largest": 5 * MIB}
    check(CHURN, _churns("classic", backend="cudaMallocAsync", **sizes), Examples(1, 10))
    calls = Transfers.calls(MODES["classic"], 80, lacking={"peer access"})
    backend = {"backend": "cudaMallocAsync"}
    fixed = [backend | freed_under_a_read(MODES["classic"], *streams) for streams in ((1, 2), (2, 1), (2, 0))]
    check(TRANSFERS, calls.map(backend.__or__), Examples(3, 40), fixed=fixed)
    # What is left where a driver takes back too early a block that another stream uses.
    check(CHURN, _churns("classic", **backend, **sizes, unshared=True), Examples(1, 3))
    check(TRANSFERS, calls.map(backend.__or__).map(on_one_stream), Examples(1, 10))


@each_mode
def test_address_space(check: Check, mode: str) -> None:
    """Records what each stream reserves, which nobody specifies."""
    check.needs("concurrency")
    check(STREAMS, fixed=[{"settings": MODES[mode]}])
