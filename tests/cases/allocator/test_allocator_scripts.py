"""What a script's lines name must exist, also on the paths that no planted fault takes."""

import ast
import builtins
import dataclasses
import itertools
from typing import get_type_hints

import pytest

from gpucts.listing import IMPORTED
from gpucts_cases.allocator.script import HELPERS, TRAINING
from gpucts_cases.allocator.subsystem import SUBSYSTEM
from gpucts_cases.kits.steps.bundle import helpers_for
from gpucts_cases.kits.timing import GrowsTooFast, TooSlow
from gpucts_reference.allocator.problems import Place
from gpucts_reference.allocator.problems.process import NotObserved, ReferencesLost, StreamUnusable
from gpucts_reference.allocator.problems.replays import ReplayProblem
from gpucts_reference.problems import ProblemOfRounds

SET_BY_THE_EXECUTORS = [
    "gpu",
    "other_gpu",
    "streams",
    "blocks",
    "pinned",
    "pools",
    "host",
    "injector",
    "pluggable_allocator",
    "memory_limit",
    "row_sums",
    "readings",
    "results",
    "expected",
    "buffer",
    "found",
]
WORDS = {
    "error": ["too_few", "held_at_the_end", "too_many"],
    "on": ["current_gpu", "other_gpu_statistics", "pageable"],
    "read_by": ["end", "copy"],
    "could_use": ["own_pool", "use_on_oom_pool", "released_cache"],
    "dropped_pool": ["", "graph"],
    "attribute": ["pool"],
    "part": ["buffer"],
}
SAMPLES = {bool: [False, True], Place: [Place(4096, 1, 512)], range: [range(8)], tuple[int, int]: [(0, 8)]}
SAMPLES |= {str: ["word"], list[list[int]]: [[[0, 1]]]}
NOT_OF_PROGRAMS = {NotObserved, ReferencesLost, StreamUnusable, TooSlow, GrowsTooFast}
NOT_OF_PROGRAMS |= {*ReplayProblem.__subclasses__()}


def samples_of(kind):
    types, names = get_type_hints(kind), [field.name for field in dataclasses.fields(kind)]
    choices = (WORDS.get(name) or SAMPLES.get(types[name], [1]) for name in names)
    return [kind(**dict(zip(names, values, strict=True))) for values in itertools.product(*choices)]


def undefined_names(source):
    nodes = [*ast.walk(ast.parse(source))]
    defined = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    defined |= {node.arg for node in nodes if isinstance(node, ast.arg)}
    defined |= {
        node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef | ast.ExceptHandler)
    }
    defined |= {(node.asname or node.name).split(".")[0] for node in nodes if isinstance(node, ast.alias)}
    used = {node.id for node in nodes if isinstance(node, ast.Name)}
    return used - defined - {*vars(builtins), *IMPORTED, *SET_BY_THE_EXECUTORS}


@pytest.mark.parametrize(
    "kind", [p for p in SUBSYSTEM.problems if p not in NOT_OF_PROGRAMS], ids=lambda p: p.code()
)
def test_every_problem_makes_a_script_fail_and_names_only_what_exists(kind):
    for problem in samples_of(kind):
        if isinstance(problem, ProblemOfRounds):
            lines = [*problem.loop(["pass"], ["pass"], "resources_in_use()")]
        else:
            lines = [*problem.before_step(), *problem.assertion()]
        assert problem.raises or problem.shows_at_exit or any("assert " in line for line in lines)
        helpers = TRAINING if kind.__module__.endswith("workloads") else HELPERS
        assert undefined_names("\n".join([*helpers_for("\n".join(lines), helpers), *lines])) == set()


def test_no_two_problems_share_a_code():
    assert len({kind.code() for kind in SUBSYSTEM.problems}) == len({*SUBSYSTEM.problems})


def test_a_name_that_no_helper_has_is_seen():
    assert undefined_names("\n".join([*helpers_for("read_nothing()", HELPERS), "read_nothing()"])) == {
        "read_nothing"
    }
