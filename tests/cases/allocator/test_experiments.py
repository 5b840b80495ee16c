"""The options that experiments choose or read, and what they expect of them."""

import pytest

from gpucts.engine.machine import ALLOCATOR_VARIABLES
from gpucts.known import entries
from gpucts.repro.reproducer import read_call
from gpucts.verdict import Verdict
from gpucts_cases.allocator.generate.experiments import Experiments, Observed
from gpucts_cases.allocator.generate.options import VALUES, own_options
from gpucts_cases.allocator.steps.experiments import Experiment
from gpucts_cases.allocator.steps.experiments.options import Request, Reuse
from gpucts_cases.allocator.subsystem import EXPERIMENTS
from gpucts_cases.kits.segments import MODES
from gpucts_reference.allocator import MIB, Settings
from gpucts_reference.allocator.experiments import NO, YES, Setup


@pytest.fixture
def set_variables(monkeypatch):
    for name in ALLOCATOR_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    return lambda **variables: [monkeypatch.setenv(name, value) for name, value in variables.items()]


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("", {}),
        ("expandable_segments:True", {"expandable_segments": True}),
        (
            " max_split_size_mb : 128 , garbage_collection_threshold:.8,",
            {"max_split_size_mb": 128, "garbage_collection_threshold": 0.8},
        ),
        (
            "roundup_power2_divisions:[256:1, 512:2,>:8],backend:native",
            {"roundup_power2_divisions": "[256:1,512:2,>:8]"},
        ),
        ("backend:cudaMallocAsync", {"backend": "cudaMallocAsync"}),
        ("pinned_use_hip_host_register:True", {"pinned_use_cuda_host_register": True}),
        ("expandable_segments_reserve:40G", {"expandable_segments_reserve": "40G"}),
    ],
)
def test_the_users_settings_are_read_as_torch_reads_them(set_variables, text, options):
    set_variables(PYTORCH_CUDA_ALLOC_CONF=text)
    assert own_options(()) == options


@pytest.mark.parametrize(
    "text", ["a_later_option:1", "max_split_size_mb:many", "backend:other", "max_split_size_mb"]
)
def test_settings_that_cannot_be_modelled_are_refused_by_name(set_variables, text):
    set_variables(PYTORCH_ALLOC_CONF=text)
    with pytest.raises(ValueError, match=text.partition(":")[0]):
        own_options(())


def test_the_variable_that_torch_prefers_is_read(set_variables):
    set_variables(PYTORCH_ALLOC_CONF="max_split_size_mb:30", PYTORCH_HIP_ALLOC_CONF="max_split_size_mb:40")
    assert own_options(()) == {"max_split_size_mb": 40}
    assert own_options({"PYTORCH_HIP_ALLOC_CONF"}) == {"max_split_size_mb": 30}


@pytest.mark.parametrize(("size", "rounded"), [(200, 256), (300, 384), (600, 640), (1200, 1280)])
def test_a_list_of_divisions_rounds_as_in_torchs_documentation(size, rounded):
    settings = Settings(False, roundup_power2_divisions="[256:1,512:2,1024:4,>:8]")
    assert settings.rounded(size * MIB) == rounded * MIB


@pytest.mark.parametrize(("rounding", "reused"), [(None, NO), (600, YES)])
def test_a_block_that_may_not_be_split_serves_only_within_the_rounding(rounding, reused):
    settings = Settings(False, max_split_size_mb=100, max_non_split_rounding_mb=rounding)
    assert Reuse(size=1024 * MIB, less=512 * MIB).take(Setup(settings)) == {"reused": reused}


def test_generated_experiments_can_be_stored_and_take_every_kind_of_step():
    plans = [
        Observed(0, MODES["classic"], ()),
        Experiments(0, MODES["classic"] | {"backend": "cudaMallocAsync"}, ()),
    ]
    plans += [
        Experiments(seed, MODES[mode], (), [*VALUES], bool(seed)) for seed in range(2) for mode in MODES
    ]
    calls = [read_call(EXPERIMENTS, plan.plan(100)) for plan in plans]
    taken = {step["op"] for call in calls for step in call["steps"]}
    assert Experiment.kinds.keys() - taken == {
        "record_pinned_rounding",
        "record_address_range",
        "share",
        "change_history_limit",
    }


@pytest.mark.parametrize(("allocated", "fails"), [(128, False), (66, False), (96, True), (None, True)])
def test_a_known_misreading_covers_its_own_size_and_no_other(allocated, fails):
    settings = MODES["expandable"] | {"roundup_power2_divisions": 1}
    call = {"settings": settings, "steps": [Request(size=66 * MIB).to_data()]}
    found = {"bytes left allocated": 0, "bytes left reserved": 0}
    if allocated:
        found["bytes allocated"] = allocated * MIB
    defects = [each for each in entries.load_all([]) if each.id == "one-division-rounds-nothing"]
    EXPERIMENTS.judge(call, {"readings": [found]}, verdict := Verdict(EXPERIMENTS.facts(call), defects))
    assert bool(verdict.mismatches) == fails
