"""The way a call is run, as one more dimension of an operator's properties. See docs/modes.md."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, takewhile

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
from gpucts_cases.kits.shapes import Whole, one_of, require


@dataclass(frozen=True)
class Mode:
    programs: tuple[int, int] = (1, 1)
    """How many random ones the smoke and the nightly profile prepare."""
    inputs: tuple[int, int] = (15, 400)
    """How many calls each then gets. If there is one only, each call is a program of its own."""
    backward: bool | None = None
    """Whether its calls must, or must not, ask for gradients."""
    resized: bool = False
    """One program serves inputs of other sizes."""
    takes_out: bool = True
    loads_dynamo: bool = False
    """That takes seconds, so these modes keep a worker that no other call can cost them."""
    generates_code: bool = False
    captures: bool = False
    since: str = "2.1"
    meets_every_choice: bool = True
    """Its case begins with a program for each of the operator's functions, dtypes and forms."""


_TRACED = Mode(loads_dynamo=True, since="2.4")
_GENERATED = replace(_TRACED, programs=(0, 3), inputs=(0, 30), generates_code=True)
MODES = {
    "meta": Mode(inputs=(60, 800), loads_dynamo=True),
    "fake": Mode(inputs=(5, 300), loads_dynamo=True),
    "aot_eager": replace(_TRACED, programs=(2, 20), inputs=(3, 6)),
    "dynamic": replace(_TRACED, programs=(1, 6), inputs=(2, 5), resized=True),
    "inductor": _GENERATED,
    "inductor_dynamic": replace(
        _GENERATED, programs=(0, 2), inputs=(0, 4), resized=True, meets_every_choice=False
    ),
    "export": replace(_TRACED, inputs=(5, 40)),
    "export_dynamic": replace(_TRACED, inputs=(2, 20), resized=True, since="2.6"),
    "graph": Mode(inputs=(5, 100), captures=True),
    "reduce_overhead": replace(_GENERATED, captures=True, meets_every_choice=False),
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
"""A variant chooses among a mode's ways, such as the axis of a batch."""
FACTS = {"mode": Fact(str, f"how the call is run: eager, {', '.join(MODES)}")}

FIRST_PROGRAMS = 20
"""A generator lets these run through its functions and dtypes, and each cheap mode takes them all.

The very first has the operator's plainest form, on whose options a capture can founder.
"""

_SEEDS = st.integers(0, 2**48)
_VARIANTS = 36
_SPARE_PROGRAMS = 12
"""For a case whose own give nothing to judge, as one in seven does: it may be empty."""
_CACHING = dict.fromkeys(["PYTORCH_NO_CUDA_MEMORY_CACHING", "PYTORCH_NO_HIP_MEMORY_CACHING"])
"""Without the caching allocator, no capture can allocate."""
_TRACING = {"TORCHINDUCTOR_COMPILE_THREADS": "1", **_CACHING}
_SLOW = "it generates code, which takes seconds, so it runs in the nightly profile"
_COMPILING = 10
"""A multiple of --call-timeout."""

each = pytest.mark.parametrize("mode", MODES)
each_without_data = pytest.mark.parametrize("mode", WITHOUT_DATA)


def lacking(device: Device, tools: Mapping[str, bool]) -> dict[str, str]:
    """For a survey's `cannot`."""
    cannot, on_cpu, release = {}, device.backend == "cpu", device.environment["torch"]
    for name, mode in MODES.items():
        needed = ["a C++ compiler"] if on_cpu else ["Triton", "a C compiler"]
        if missing := [tool for tool in needed if mode.generates_code and not tools[tool]]:
            cannot[name] = f"it needs {missing[0]}, and none was found"
        if mode.since != Mode.since and not tools["Dynamo"]:
            cannot[name] = "TORCHDYNAMO_DISABLE or TORCH_COMPILE_DISABLE is set"
        if Version(release).release < Version(mode.since).release:
            cannot[name] = f"it is checked from torch {mode.since} on"
        if mode.captures and on_cpu:
            cannot[name] = "the CPU has no graphs"
    return cannot


def check_call(call: Call) -> None:
    if "mode" in call and (backward := MODES[call["mode"]].backward) is not None:
        require(
            ("upstream" in call) == backward, f"{call['mode']} takes {'an' if backward else 'no'} upstream"
        )


def extended(eager: Property) -> Property:
    """Its calls may name a mode, which its worker code must hand to `run_in_mode` or `traced_outcome`."""

    def worker(call: Call) -> WorkerSpec:
        if not (about := MODES.get(call.get("mode", ""), Mode())).loads_dynamo:
            spec = eager.worker(call)  # a ruined capture costs its context, so that is a cheap one
            environment = {**spec.environment, **ONE_STREAM, **_CACHING}
            return replace(spec, environment=environment) if about.captures else spec
        return WorkerSpec(_TRACING, patience=_COMPILING if about.generates_code else 1, common=True)

    return replace(
        eager,
        judge=partial(_judge, eager.judge),
        facts=lambda call: {**eager.facts(call), "mode": call.get("mode", "eager")},
        worker=worker,
        in_eager=lambda call: _without(call, "mode", "variant") if "mode" in call else None,
        slow=lambda call: _SLOW * MODES.get(call.get("mode", ""), Mode()).generates_code,
    )


def lane(case: str, profile: str) -> str:
    kind, _, mode = case.partition(".")
    traced = kind == "known" or (kind in ("mode", "traced_refusal") and MODES.get(mode, Mode()).loads_dynamo)
    return COMMON * traced


def _without(call: Call, *keys: str) -> Call:
    return {key: value for key, value in call.items() if key not in keys}


def _judge(
    eager: Callable[[Call, Observation, Verdict], None], call: Call, seen: Observation, verdict: Verdict
) -> None:
    if "mode" not in call:
        return eager(call, seen, verdict)
    if "traced outcome" in seen:
        verdict.cover(call["mode"])
        verdict.equal("traced outcome", seen["traced outcome"], seen["outcome"])
        return None
    if call["mode"] in WITHOUT_DATA:
        verdict.cover(call["mode"])
        return _judge_metadata(seen, verdict)
    with verdict.aside():
        _judge_metadata(seen, verdict)
        _judge_program(seen, verdict)
    if not seen["results"]:
        return None
    call = call if seen["results"] > 1 else _without(call, "upstream")
    if "refusal" in seen or seen.get("left out"):  # eager results, which can fail the case but not pass it
        with verdict.aside():
            return eager(call, seen, verdict)
    verdict.cover(call["mode"])
    return eager(call, seen, verdict)


def _judge_metadata(seen: Observation, verdict: Verdict) -> None:
    for at, pair in enumerate(seen.get("metadata", ())):
        tensor = "gradient" if at else "result"
        for key, right in pair["eager"].items():
            path, got = ("metadata", at, "traced", key), pair["traced"][key]
            if not verdict.equal(f"traced {key}", got, right, {"tensor": tensor}, at=path, context=tensor):
                return


def _judge_program(seen: Observation, verdict: Verdict) -> None:
    if "shape used" in seen:
        verdict.equal("shape used", *seen["shape used"], at=("shape used", 0))
        verdict.equal("result used", seen["result used"], True)
    verdict.expect("compiled", not seen.get("fell back"), "torch.compile fell back to eager without a word")
    if refusal := seen.get("refusal"):
        ruined = "stream is capturing" in refusal or "during capture" in refusal
        verdict.expect("capture", not ruined, f"it was ruined, not refused: {refusal}")
        verdict.expect("capture", "INTERNAL ASSERT" not in refusal, f"it was not refused cleanly: {refusal}")


def search(
    check: Check,
    checked: Property,
    mode: str,
    make: Callable[[Mode, int, int], Call],
    every_choice: Callable[[Mode], Iterable[Call]],
) -> None:
    """`make(mode, program, seed)` gives calls that differ only in their inputs, if `program` is the same.

    `every_choice` gives a few calls on plain values that between them take each discrete choice.
    """
    check.needs(mode)
    about = MODES[mode]
    programs = about.programs[check.profile == "nightly"]
    if not programs:
        pytest.skip(_SLOW)

    def call(program: int, seed: int) -> Call:
        return make(about, program, seed) | {"mode": mode, "variant": seed % _VARIANTS}

    if about.meets_every_choice:
        numbered = enumerate(every_choice(about))
        check(checked, fixed=(one | {"mode": mode, "variant": 5 * n % _VARIANTS} for n, one in numbered))
    if about.programs == Mode.programs:
        fixed = (call(number, number) for number in range(FIRST_PROGRAMS * (about.since == Mode.since)))
        return check(checked, st.builds(call, _SEEDS, _SEEDS), Examples(*about.inputs), fixed=fixed)
    planned = [*range(check.seed, check.seed + programs), *[0] * about.captures]
    spare = range(check.seed + programs, check.seed + programs + _SPARE_PROGRAMS)
    for program in chain(planned, takewhile(lambda _: check.has_too_little, spare)):
        check(checked, _SEEDS.map(partial(call, program)), Examples(*about.inputs))
    return None
