"""Every option of the allocator, and its other functions, do what their documentation says."""

from functools import partial
from random import Random

import pytest

from gpucts.check import Check, Examples
from gpucts.host import Call
from gpucts_cases.allocator.generate.experiments import Experiments, Observed
from gpucts_cases.allocator.generate.options import VALUES, own_options
from gpucts_cases.allocator.generate.special import Tuned
from gpucts_cases.allocator.generate.transfers import Transfers
from gpucts_cases.allocator.steps.experiments import Experiment
from gpucts_cases.allocator.steps.experiments.functions import PlaceAlike, RecordAddressRange, Share
from gpucts_cases.allocator.steps.experiments.history import ChangeHistoryLimit
from gpucts_cases.allocator.steps.experiments.pinned import RecordPinnedRounding
from gpucts_cases.allocator.steps.needs import experiment_needs
from gpucts_cases.allocator.subsystem import EXPERIMENTS, SEQUENCE, TRANSFERS
from gpucts_cases.kits.segments import MODES
from gpucts_cases.kits.worker.options import mode_of

each_mode = pytest.mark.parametrize("mode", MODES)
_ASYNC = MODES["classic"] | {"backend": "cudaMallocAsync"}


def alone(step: Experiment, mode: str) -> Call:
    return {"settings": MODES[mode], "steps": [step.to_data()]}


@each_mode
def test_options(check: Check, mode: str) -> None:
    """Options have their documented effects: all together, in halves, and in the nightly each alone."""
    names = Random(f"{mode} {check.seed}").sample([*VALUES], len(VALUES))
    groups = [names, names[::2], names[1::2]]
    if check.profile == "nightly":
        groups += [[name] for name in names if name not in check.support.cannot]
    for group in groups:
        calls = Experiments.calls(MODES[mode], 60, names=group, lacking=check.support.cannot)
        check(EXPERIMENTS, calls, Examples(1, 2))


@each_mode
def test_changed_options(check: Check, mode: str) -> None:
    """So they have when they are set at run time, again and again."""
    plan = partial(Experiments.calls, MODES[mode], 240, lacking=check.support.cannot, at_run_time=True)
    check(EXPERIMENTS, plan(names=[*VALUES]), Examples(1, 4))
    if check.profile == "nightly":
        check(EXPERIMENTS, plan(), Examples(1, 8))


def test_history(check: Check) -> None:
    """Each mode of the history records what it should, changes nothing else, and gives its memory back."""
    check(EXPERIMENTS, Observed.calls(MODES["classic"], 60, lacking=check.support.cannot), Examples(1, 6))


def test_history_limits(check: Check) -> None:
    """A history that is full takes a new limit."""
    limits = [(16, 100), (3, 1000), (16, 1), (500, 20)]
    steps = [ChangeHistoryLimit(first=first, second=second) for first, second in limits]
    check(EXPERIMENTS, fixed=[alone(step, "classic") for step in steps])


def test_async_options(check: Check) -> None:
    """Limits, statistics and pinned memory work with backend:cudaMallocAsync too."""
    check.needs("async backend")
    names = [name for name in VALUES if name.startswith(("pinned", "per_process"))]
    check(
        EXPERIMENTS, Experiments.calls(_ASYNC, 50, names=names, lacking=check.support.cannot), Examples(1, 6)
    )


@each_mode
def test_tuned_programs(check: Check, mode: str) -> None:
    """Whatever the options, programs keep their data and the allocator its accounts."""
    check.needs("programs")
    check(SEQUENCE, Tuned.calls(MODES[mode], 60, lacking=check.support.cannot), Examples(2, 30))


def test_same_placement(check: Check) -> None:
    """Two processes that make the same requests get the same offsets, as collectives require."""
    check(EXPERIMENTS, fixed=[alone(PlaceAlike(seed=check.seed % 2**32), "expandable")])


def test_unspecified(check: Check) -> None:
    """Records how far pinned memory is rounded up, a block's address range, and what can be shared."""
    calls = [
        alone(RecordPinnedRounding(), "classic"),
        alone(RecordAddressRange(), "expandable"),
        alone(Share(), "classic"),
        alone(Share(), "classic") | {"backend": "cudaMallocAsync"},
    ]
    check(
        EXPERIMENTS,
        fixed=[call for call in calls if not check.support.cannot.keys() & experiment_needs(call)],
    )


def test_options_before_import(check: Check) -> None:
    """Options work when torch finds them as it loads. The other cases set them after the import."""
    calls = Experiments.calls(MODES["classic"], 40, names=[*VALUES], lacking=check.support.cannot)
    check(EXPERIMENTS, calls.map({"before_import": True}.__or__), Examples(1, 3))


def test_own_settings(check: Check) -> None:
    """The same checks under the PYTORCH_CUDA_ALLOC_CONF of this run, which the other cases replace."""
    lacking = check.support.cannot
    try:
        own = own_options(lacking)
    except ValueError as error:
        pytest.skip(f"gpucts cannot model the allocator's settings in this environment: {error}")
    if not own:
        pytest.skip("PYTORCH_CUDA_ALLOC_CONF is not set")
    if own.get("per_process_memory_fraction", 1) < (least := min(VALUES["per_process_memory_fraction"])):
        pytest.skip(f"the checks may not fit a per_process_memory_fraction below {least}")
    settings = MODES["classic"] | own
    check.needs(mode_of(settings))
    check(EXPERIMENTS, Experiments.calls(settings, 80, names=[], lacking=lacking), Examples(1, 4))
    if backend := settings.pop("backend", None):
        calls = Transfers.calls(settings, 80, lacking={"peer access"}).map({"backend": backend}.__or__)
        check(TRANSFERS, calls, Examples(3, 40))
    else:
        check(SEQUENCE, Tuned.calls(settings, 70, lacking=lacking, adds=False), Examples(4, 60))
