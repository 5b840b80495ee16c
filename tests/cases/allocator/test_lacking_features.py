"""Each feature is taken away in turn. A case skips only for its subject, and plans only what can run."""

import inspect
import itertools
from types import SimpleNamespace

import hypothesis
import pytest

from gpucts.subsystem import Support
from gpucts_cases.allocator import test_peer, test_programs, test_rounds, test_steps, test_workloads
from gpucts_cases.allocator.generate.programs import Programs
from gpucts_cases.allocator.steps.needs import program_needs, transfer_needs, workload_needs
from gpucts_cases.allocator.subsystem import FEATURES, SEQUENCE
from gpucts_cases.kits.segments import MODES

SUBJECTS = {
    "peer access": {"peer_access", "release_between_cards"},
    "second card": {"another_card"},
    "invalid captures": {"invalid_capture"},
    "refusals": {"refused"},
    "expandable": {"refused"},
    "pools": {"checkpoints"},
    "expandable pools": {"checkpoints"},
    "async backend": {"async_backend", "async_workloads"},
    "workloads": {"workloads", "graph_trees", "async_workloads"},
    "exhaustion": {"full_card"},
    "programs": {"programs", "long_programs", "full_card", "another_card", "refused", "checkpoints"}
    | {"release_by_other_routes"},
    **{variable: {"variable"} for variable in FEATURES if variable.startswith("PYTORCH")},
}
NEVER_ALONE = {"classic", "concurrency"}
"""No survey finds these lacking."""


class Skipped(Exception):
    pass


class Planning(SimpleNamespace):
    """Stands in for `check`, and keeps the calls."""

    def needs(self, *features):
        if self.support.cannot.keys() & features:
            raise Skipped

    def __call__(self, checked, source=None, examples=None, *, fixed=()):
        self.calls += fixed
        if source is not None:
            few = hypothesis.settings(max_examples=2, derandomize=True, deadline=None, database=None)
            few(hypothesis.given(source)(lambda call: self.calls.append(call)))()


def cases():
    for module in test_peer, test_programs, test_rounds, test_steps, test_workloads:
        for name, function in inspect.getmembers(module, inspect.isfunction):
            choices = {mark.args[0]: mark.args[1] for mark in getattr(function, "pytestmark", ())}
            for values in itertools.product(*choices.values()) if name.startswith("test_") else ():
                yield name.removeprefix("test_"), function, dict(zip(choices, values, strict=True))


def needs_of(call):
    if "steps" not in call:
        return {*call.get("settings", ())}
    if "seed" in call:
        return {*workload_needs(call)}
    return {*(transfer_needs if any("buffer" in step for step in call["steps"]) else program_needs)(call)}


@pytest.mark.parametrize("feature", [name for name in FEATURES if name not in NEVER_ALONE])
def test_without_a_feature_the_other_cases_plan_only_what_can_run(feature):
    support = Support(can=[name for name in FEATURES if name != feature], cannot={feature: "taken away"})
    skipped, unrunnable = set(), set()
    for name, function, arguments in cases():
        if arguments.get("mode") == feature:
            continue
        check = Planning(support=support, profile="smoke", seed=0, calls=[])
        try:
            function(check, **arguments)
        except Skipped:
            skipped.add(name)
        unrunnable |= {name for call in check.calls if feature in needs_of(call)}
    assert (skipped, unrunnable) == (SUBJECTS.get(feature, set()), set())


def test_without_invalid_captures_global_ones_are_still_planned_and_none_is_disturbed():
    calls = [
        Programs(seed, MODES["classic"], "everything", ["invalid captures"]).plan(90) for seed in range(150)
    ]
    assert any(step.get("mode") == "global" for call in calls for step in call["steps"])
    assert not any(SEQUENCE.facts(call)["invalid_capture"] for call in calls)
