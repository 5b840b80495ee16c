"""Each problem's assertion can run after the steps, and passes on a sound torch."""

import subprocess

from gpucts.listing import Listing
from gpucts.verdict import Mismatch
from gpucts_cases.ipc.saved import allocate, share
from gpucts_cases.ipc.steps.processes import Exit
from gpucts_cases.ipc.steps.tensors import Drop
from gpucts_cases.ipc.subsystem import SEQUENCE, SUBSYSTEM
from gpucts_cases.kits.segments import MODES
from gpucts_cases.kits.steps.step import to_data
from gpucts_reference.ipc import problems
from gpucts_reference.problems import Problem, ProblemOfRounds, problems_in

STEPS = [allocate(0, 0, 8), allocate(1, 0, 8), share(0, 2, to=2), Drop(tensor=2), Exit(process=2)]
STEPS += [share(0, 2, count=8), share(0, 3)]
FIRST_WORD, SPAN = 1 << 32, (0, 64)
IMPORTED = {"process": 1, "tensor": 2, "imported": True}
READINGS = {"first": FIRST_WORD, "last": FIRST_WORD + 7, "samples": FIRST_WORD, "sum": 8 * FIRST_WORD + 28}
PROBLEMS = [
    *(
        problems.WrongContents(
            **IMPORTED, reading=how, got=0, expected=right, lacks_queued_write=False, read_after=0
        )
        for how, right in READINGS.items()
    ),
    problems.WrongLength(**IMPORTED, samples=0, expected=1),
    problems.WrongView(process=1, tensor=2, attribute="shape", got=[], expected=[8, 1]),
    problems.HandleChanged(tensor=0, step=7, earlier_step=6),
    problems.MappedTwice(process=1, tensor=3, other=2),
    problems.MappedAgainForNewHandle(process=1, tensor=3, other=2),
    problems.ReusedInUse(process=0, tensor=1, new=(2, 64), in_use=(1, 64)),
    problems.FreedInUse(process=0, span=SPAN, allocation=(1, 64)),
    problems.NotCollected(process=0, span=SPAN, may_keep=[(1, 64), (2, 64)]),
    problems.ExitFailed(process=2, status=1),
    problems.WrongSegmentKind(process=0, expected=False),
    problems.BlocksNotCounted(process=0, uncounted=64),
]
AFTER_THE_CLEANUP = [
    problems.StillReserved(process=0, reserved=1),
    problems.WrongMapping(process=1, mapped_before=True, mapped_after=True),
]


def script_for(tester, steps, at, parts):
    class AllOfThem(Problem):
        reads = tuple(name for problem in parts for name in problem.reads)

        def assertion(self):
            return [line for problem in parts for line in problem.assertion()]

    call = {"settings": MODES["classic"], "steps": to_data(steps)}
    listing = Listing(call, Mismatch("", "", at, problem=AllOfThem()), "wrong", None, tester.host, dict)
    listing.run_again = lambda more: tester.run_unchecked(SEQUENCE, call | more)
    SEQUENCE.script(listing)
    return listing.source("", 60)


def test_the_assertions_pass_on_a_sound_torch(tester_of, python, tmp_path):
    tester, path = tester_of(SUBSYSTEM), tmp_path / "script.py"
    for steps, at, parts in (
        (STEPS, ("steps", len(STEPS) - 1), PROBLEMS),
        ([allocate(0, 0, 8), share(0, 1), Drop(tensor=1)], ("cleanup",), AFTER_THE_CLEANUP),
    ):
        path.write_text(source := script_for(tester, steps, at, parts))
        run = subprocess.run([python, "-B", path], capture_output=True, text=True, timeout=120)
        assert run.returncode == 0, run.stderr
        assert source.count("assert ") >= len(parts)


def test_no_problem_of_a_step_is_left_out_above():
    of_steps = {kind for kind in problems_in(problems) if not issubclass(kind, ProblemOfRounds)}
    assert of_steps - {*map(type, PROBLEMS + AFTER_THE_CLEANUP)} == {problems.DriverHandleChanged}
