"""The modes in which an operator can run besides eager, such as compiled, exported or under vmap.

This file declares them, checks what they observe, and chooses their inputs. worker/modes.py runs them.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial

import pytest
from hypothesis import strategies as st
from packaging.version import Version

from gpucts.check import Check, Examples
from gpucts.devices import Device
from gpucts.host import Call, Observation
from gpucts.regions import Fact
from gpucts.subsystem import COMMON, Property
from gpucts.verdict import Verdict
from gpucts.workers import WorkerSpec
from gpucts_cases.driver import ONE_STREAM
from gpucts_cases.kits import operator_problems as problems
from gpucts_cases.kits.shapes import Whole, one_of, require, without


@dataclass(frozen=True)
class Mode:
    """What a mode needs, and how much it is tested.

    A program is one way to call the operator: its function, dtype, shapes and options. Inputs of one program
    differ only in their values, so they can share a compilation.
    """

    programs: tuple[int, int] = (1, 1)
    """How many random programs the smoke and the nightly profile try. (1, 1) draws one for each input."""
    inputs: tuple[int, int] = (15, 400)
    """How many inputs each of those programs gets, in the smoke and the nightly profile."""
    backward: bool | None = None
    """True if its inputs must ask for gradients, False if they must not, and None if either will do."""
    dynamic_shapes: bool = False
    """One compiled program serves inputs of different sizes."""
    takes_out: bool = True
    """The operator can be called with `out=`."""
    loads_dynamo: bool = False
    """Importing Dynamo takes seconds, so these modes share a worker that no other case can crash."""
    generates_code: bool = False
    captures: bool = False
    """It captures a CUDA graph."""
    since: str = "2.1"
    """The first release of torch in which the mode is tested."""
    runs_every_choice: bool = True
    """Its case starts with a program for each of the operator's functions, dtypes and forms."""


_TRACED = Mode(loads_dynamo=True, since="2.4")
_GENERATED = replace(_TRACED, programs=(0, 3), inputs=(0, 30), generates_code=True)
MODES = {
    "meta": Mode(inputs=(60, 800), loads_dynamo=True),
    "fake": Mode(inputs=(5, 300), loads_dynamo=True),
    "aot_eager": replace(_TRACED, programs=(2, 20), inputs=(3, 6)),
    "dynamic": replace(_TRACED, programs=(1, 6), inputs=(2, 5), dynamic_shapes=True),
    "inductor": _GENERATED,
    "inductor_dynamic": replace(
        _GENERATED, programs=(0, 2), inputs=(0, 4), dynamic_shapes=True, runs_every_choice=False
    ),
    "export": replace(_TRACED, inputs=(5, 40)),
    "export_dynamic": replace(_TRACED, inputs=(2, 20), dynamic_shapes=True, since="2.6"),
    "graph": Mode(inputs=(5, 100), captures=True),
    "reduce_overhead": replace(_GENERATED, captures=True, runs_every_choice=False),
    "vmap": Mode(inputs=(25, 400), takes_out=False),
    "grad": Mode(backward=True, takes_out=False, loads_dynamo=True),
    "jacrev": Mode(backward=True, takes_out=False, loads_dynamo=True),
    "autocast": Mode(takes_out=False),
    "inference": Mode(backward=False),
    "deterministic": Mode(),
    "changed_input": Mode(backward=True, takes_out=False),
}
WITHOUT_DATA = ("meta", "fake")
KEYS = {"mode?": one_of(MODES), "variant?": Whole}
"""The keys that a mode adds to a call. The variant picks among a mode's options, such as vmap's axis."""
_USES: dict[object, str] = {"graph": "graphs", "vmap": "vmap", "autocast": "autocast"}
_USES |= {name: "compile" for name, mode in MODES.items() if mode.loads_dynamo and not mode.backward}
FACTS = {"mode": Fact(str, f"how the operator is run: eager, {', '.join(MODES)}", _USES)}

FIRST_PROGRAMS = 20
"""Programs with a number below this cycle through the functions and dtypes. Each cheap mode runs them all.

Program 0 calls the operator with its default options, which are the likeliest to break a graph capture.
"""

_SEEDS = st.integers(0, 2**48)
_VARIANTS = 36
_SPARE_PROGRAMS = 12
"""About one program in seven gives nothing to check, as when it is empty. A case then tries more."""
_MOST_DECLINED = 500
"""A user's function may take few of the programs, and the mode has no other case."""
_KEEP_CACHING_ALLOCATOR = dict.fromkeys(["PYTORCH_NO_CUDA_MEMORY_CACHING", "PYTORCH_NO_HIP_MEMORY_CACHING"])
"""These variables are unset, because a capture cannot allocate without the caching allocator."""
_TRACING_ENVIRONMENT = {"TORCHINDUCTOR_COMPILE_THREADS": "1", **_KEEP_CACHING_ALLOCATOR}
_NIGHTLY_ONLY = "this mode generates code, which takes seconds, so it runs only in the nightly profile"
_COMPILE_TIMEOUT_FACTOR = 10
"""Modes that generate code get this many times --call-timeout."""
_TRACING_TIMEOUT_FACTOR = 2
"""The first traced call of a worker imports for seconds, which must not look like a hang."""

_WRONG_METADATA = {
    "shape": problems.WrongTracedShape,
    "dtype": problems.WrongTracedDtype,
    "strides": problems.WrongTracedStrides,
}

each = pytest.mark.parametrize("mode", MODES)
each_without_data = pytest.mark.parametrize("mode", WITHOUT_DATA)


def unsupported_modes(device: Device, tools: Mapping[str, bool]) -> dict[str, str]:
    """Returns the modes that cannot run here, each with the reason."""
    reasons = {name: _why_unsupported(mode, device, tools) for name, mode in MODES.items()}
    return {name: reason for name, reason in reasons.items() if reason}


def _why_unsupported(mode: Mode, device: Device, tools: Mapping[str, bool]) -> str | None:
    on_cpu = device.backend == "cpu"
    if mode.captures and on_cpu:
        return "the CPU has no CUDA graphs"
    if Version(device.environment["torch"]).release < Version(mode.since).release:
        return f"this mode is tested from torch {mode.since} on"
    compiles_or_exports = mode.since != Mode.since
    if compiles_or_exports and not tools["Dynamo"]:
        return "TORCHDYNAMO_DISABLE or TORCH_COMPILE_DISABLE is set"
    if mode.generates_code:
        for tool in ["a C++ compiler"] if on_cpu else ["Triton", "a C compiler"]:
            if not tools[tool]:
                return f"this mode needs {tool}, which was not found"
    return None


def _mode_of(call: Call) -> Mode:
    """Returns the call's mode. An eager call has the defaults."""
    return MODES.get(call.get("mode", ""), Mode())


def needs_backward(call: Call) -> bool:
    return bool(_mode_of(call).backward)


def check_call(call: Call) -> None:
    """Raises ValueError if a stored call's upstream gradient does not suit its mode."""
    backward = _mode_of(call).backward
    if backward is True:
        require("upstream" in call, f"the mode {call['mode']} needs an upstream gradient")
    elif backward is False:
        require("upstream" not in call, f"the mode {call['mode']} takes no upstream gradient")


def with_modes(eager: Property) -> Property:
    """Returns the property with support for calls that name a mode.

    Its worker code must pass such calls to `run_in_mode` or `traced_outcome`.
    """

    def worker(call: Call) -> WorkerSpec:
        mode = _mode_of(call)
        if mode.loads_dynamo:
            patience = _COMPILE_TIMEOUT_FACTOR if mode.generates_code else _TRACING_TIMEOUT_FACTOR
            return WorkerSpec(_TRACING_ENVIRONMENT, patience=patience, common=True)
        spec = eager.worker(call)
        if mode.captures:
            # An invalidated capture costs the worker its context, so ask for one that is quick to create.
            return replace(spec, environment={**spec.environment, **ONE_STREAM, **_KEEP_CACHING_ALLOCATOR})
        return spec

    return replace(
        eager,
        judge=partial(_judge, eager.judge),
        facts=lambda call: {**eager.facts(call), "mode": call.get("mode", "eager")},
        worker=worker,
        in_eager=lambda call: without(call, "mode", "variant") if "mode" in call else None,
        slow=lambda call: _NIGHTLY_ONLY if _mode_of(call).generates_code else "",
    )


def worker_group(case: str, profile: str) -> str:
    """Sends the cases that may load Dynamo to the workers that all subsystems share."""
    kind, _, mode = case.partition(".")
    if kind == "known":
        return COMMON
    if kind in ("mode", "traced_refusal") and MODES.get(mode, Mode()).loads_dynamo:
        return COMMON
    return ""


def _judge(
    judge_eager: Callable[[Call, Observation, Verdict], None], call: Call, seen: Observation, verdict: Verdict
) -> None:
    if "mode" not in call:
        judge_eager(call, seen, verdict)
    elif "traced outcome" in seen:
        verdict.cover(call["mode"])
        _judge_traced_outcome(seen, verdict)
    elif call["mode"] in WITHOUT_DATA:
        verdict.cover(call["mode"])
        _judge_metadata(seen, verdict)
    else:
        with verdict.aside():
            _judge_metadata(seen, verdict)
            _judge_compilation(seen, verdict)
            _judge_capture(seen, verdict)
        if not seen["results"]:
            return
        if seen["results"] == 1:  # the mode gave no gradients
            call = without(call, "upstream")
        if "refusal" in seen or seen.get("graph skipped"):
            # No graph was replayed, so these are eager results. They can fail the case but not pass it.
            with verdict.aside():
                judge_eager(call, seen, verdict)
        else:
            verdict.cover(call["mode"])
            judge_eager(call, seen, verdict)


def _judge_traced_outcome(seen: Observation, verdict: Verdict) -> None:
    traced, eager = seen["traced outcome"], seen["outcome"]
    if traced == eager:
        verdict.count(1, "checks")
        return
    problem = problems.AcceptedWithoutData() if traced == "a result" else problems.RejectedWithoutData()
    problems.report(verdict, problem, at=("traced outcome",), got=traced, still_wrong=f"got != {eager!r}")


def _judge_metadata(seen: Observation, verdict: Verdict) -> None:
    """Reports the first difference in shape, dtype or strides between the traced tensors and eager's."""
    for position, pair in enumerate(seen.get("metadata", ())):
        for key, eager in pair["eager"].items():
            traced = pair["traced"][key]
            if traced == eager:
                verdict.count(1, "checks")
                continue
            problem: problems.WrongMetadata
            if exception := pair.get("exception"):
                problem = problems.TracingRaised(
                    position=position, traced=traced, eager=eager, exception=exception
                )
            else:
                problem = _WRONG_METADATA[key](position=position, traced=traced, eager=eager)
            path, test = ("metadata", position, "traced", key), f"got != {eager!r}"
            problems.report(verdict, problem, tensor=problem.tensor, at=path, got=traced, still_wrong=test)
            return


def _judge_compilation(seen: Observation, verdict: Verdict) -> None:
    if "shape used" in seen:
        verdict.equal("shape used", *seen["shape used"], at=("shape used", 0))
        verdict.equal("result used", seen["result used"], True)
    verdict.expect("compiled", not seen.get("fell back"), "torch.compile fell back to eager silently")


def _judge_capture(seen: Observation, verdict: Verdict) -> None:
    """An operator may decline to be captured, but only with an error of its own."""
    error = seen.get("refusal")
    if not error:
        return
    if "stream is capturing" in error or "during capture" in error:
        problems.report(verdict, problems.CaptureInvalidated(error=error))
    else:
        verdict.count(1, "checks")
    if "INTERNAL ASSERT" in error:
        problems.report(verdict, problems.CaptureHitInternalAssert(error=error))
    else:
        verdict.count(1, "checks")


def search(
    check: Check,
    checked: Property,
    name: str,
    make: Callable[[Mode, int, int], Call],
    every_choice: Callable[[Mode], Iterable[Call]],
) -> None:
    """Runs the case of the mode with this name.

    `make(mode, program, seed)` generates a call. Its program depends on `program` alone, and its values on
    `seed`. `every_choice` gives a few simple calls that together use each function, dtype and form.
    """
    check.needs(name)
    mode = MODES[name]
    program_count = mode.programs[1] if check.profile == "nightly" else mode.programs[0]
    if not program_count:
        pytest.skip(_NIGHTLY_ONLY)
    examples = Examples(*mode.inputs)

    def call(program: int, seed: int) -> Call:
        return make(mode, program, seed) | {"mode": name, "variant": seed % _VARIANTS}

    if mode.runs_every_choice:
        numbered = enumerate(every_choice(mode))
        check(checked, fixed=(one | {"mode": name, "variant": 5 * n % _VARIANTS} for n, one in numbered))

    any_program = st.builds(call, _SEEDS, _SEEDS)
    if mode.programs == Mode.programs:  # each input is a program of its own
        is_cheap = mode.since == Mode.since
        first = range(FIRST_PROGRAMS if is_cheap else 0)
        check(checked, any_program, examples, fixed=(call(n, n) for n in first), declined=_MOST_DECLINED)
        return
    if check.device.implementations:  # a declined program must give way to another, not to other values
        check(checked, any_program, Examples(*(2 * n for n in mode.programs)), declined=_MOST_DECLINED)
        return

    first_spare = check.seed + program_count
    planned = list(range(check.seed, first_spare))
    if mode.captures:
        planned.append(0)  # see FIRST_PROGRAMS
    for program in planned:
        check(checked, _SEEDS.map(partial(call, program)), examples)
    for program in range(first_spare, first_spare + _SPARE_PROGRAMS):
        if not check.has_too_little:
            break
        check(checked, _SEEDS.map(partial(call, program)), examples)
