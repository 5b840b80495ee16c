"""Builds an elementwise operator's properties and its subsystem."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from gpucts.devices import Device
from gpucts.host import Call, Observation
from gpucts.regions import Fact
from gpucts.subsystem import Array, Prober, Property, Shape, Subsystem, Support
from gpucts.verdict import Mismatch, Verdict
from gpucts.workers import WorkerFailure, WorkerSpec
from gpucts_cases.kits import implementations, modes, operator_problems, operators
from gpucts_cases.kits.elementwise import (
    attempts,
    calls,
    conventions,
    generate,
    judge,
    overlap,
    script,
    shrink,
)
from gpucts_cases.kits.elementwise.operator import IS_USERS, Operator
from gpucts_cases.kits.shapes import LAYOUT, Positive, list_of, one_of, require, require_tiles, without
from gpucts_reference.formats import FORMATS

_SIXTEEN_BITS = ("float16", "bfloat16")
_TORCH_NAMES = {"float16": "Half", "bfloat16": "BFloat16"}
_FEATURES = (*operators.FEATURES, "call forms", *_SIXTEEN_BITS, "overlapping out", "second derivatives")


def property_of(
    operator: Operator,
    name: str,
    judge: Callable[[Operator, Call, Observation, Verdict], None],
    simpler: Callable[[Operator, Call, Mismatch], Iterable[Call]],
    shape: type[Shape],
    **options: Any,
) -> Property:
    """Returns a property of the operator. `options` override the fields of `Property`."""
    default = Property(
        name,
        operator.run,
        judge=partial(_judge_every_run, partial(judge, operator)),
        describe=partial(calls.describe, operator),
        simpler=partial(simpler, operator),
        facts=partial(calls.facts, operator),
        shape=shape,
        ask_cpu=True,
        script=partial(script.write, operator),
        operation=lambda call: operator.name,
        keeps_severity=True,
        for_implementation=partial(conventions.fitted, operator),
        parts=conventions.each_function,
    )
    return replace(default, **options)


def _judge_every_run(
    judge: Callable[[Call, Observation, Verdict], None], call: Call, seen: Observation, verdict: Verdict
) -> None:
    if implementations.is_users(seen):
        call = call | {IS_USERS: True}
    judge(call, seen, verdict)
    implementations.judge_other_runs(lambda other: judge(call, other, verdict), seen, verdict)


def properties(operator: Operator) -> dict[str, Property]:
    def check_mode(call: Call) -> None:
        pure = len(call["functions"]) == 1 and call.get("form") != "out_resized"
        require(
            pure or "mode" not in call, "a call in a mode takes one function, and not the form out_resized"
        )

    def check_second(call: Call) -> None:
        require(
            len(call["functions"]) == 1 and "form" not in call,
            "a second derivative takes one function and no form",
        )
        same = all(call[name].shape == call["upstream"].shape for name in operator.domains)
        require(same, "the arguments and upstream must have the same shape")
        declared = operator.functions[call["functions"][0]].second_derivatives
        require(call["again_in"] in declared, "that second derivative is not declared")

    def check_tiles(call: Call) -> None:
        require(
            call.keys() - {"shares", "in_buffer"} == {"functions", "dtype", "tiles", *operator.domains},
            "a tiled call takes no options",
        )
        size = call[next(iter(operator.domains))].size
        require(
            all(call[name].shape == (size,) for name in operator.domains),
            "the arguments must be vectors of one length",
        )
        require_tiles(call["tiles"], size)

    def worker_for_tiles(call: Call) -> WorkerSpec:
        size = call["tiles"] * operator.shape(call)[0]
        memory = size * FORMATS[call["dtype"]].itemsize * (len(operator.domains) + 1)
        return WorkerSpec(exclusive=size > 2**27, memory=memory + memory // 8)

    names = one_of([*attempts.invalid(operator), *attempts.optional(operator)])
    traced = {"mode?": one_of(modes.WITHOUT_DATA)}
    attempt = calls.shape(operator, partial(attempts.check, operator), attempt=names, **traced)
    tiled = calls.shape(operator, check_tiles, tiles=Positive)
    values = calls.shape(operator, modes.check_call, check_mode, **modes.KEYS)
    argument = one_of(operator.domains)
    shared = calls.shape(
        operator, check_tiles, overlap.check, tiles=Positive, shares=argument, in_buffer=list_of(LAYOUT)
    )
    second = calls.shape(operator, check_second, upstream=Array, again_in=argument)
    made = (
        modes.with_modes(
            property_of(operator, "values", judge.values, shrink.simpler, values, parts=conventions.parts)
        ),
        modes.with_modes(property_of(operator, "attempt", attempts.judge, lambda *_: (), attempt)),
        property_of(
            operator, "tiled", judge.tiled, shrink.fewer_tiles, tiled, worker=worker_for_tiles, ask_cpu=False
        ),
        property_of(
            operator, "overlap", overlap.judge_overlap, shrink.fewer_tiles, shared, for_implementation=None
        ),
        property_of(operator, "second_derivative", judge.second_derivative, shrink.simpler, second),
    )
    return {each.name: each for each in made}


def _why_lacking(operator: Operator, dtype: str, device: Device, probe: Prober) -> str:
    """Returns why the operator lacks this 16-bit type, or nothing if it may have it."""
    if not device.implementations:
        if device.backend in operator.sixteen_bits_on:
            return ""
        seen = probe(operator.run, generate.attempt(operator, dtype, next(iter(operator.functions))))
        message = seen.get("message", "")
        return (
            f"torch does not support {dtype} for this operator here: {message}"
            if operators.is_clean(message)
            else ""
        )
    reason = ""
    for function in conventions.replaced(operator, device.implementations):
        call = generate.attempt(operator, dtype, function)
        try:
            probe(operator.run, without(call, "attempt") | {"dtype": dtype})
        except WorkerFailure as failure:
            if failure.kind == "exception" and (dtype in str(failure) or _TORCH_NAMES[dtype] in str(failure)):
                reason = f"the function does not take {dtype}: {failure}"
                continue
        return ""  # the cases will count a decline, or show any other failure
    return reason


def subsystem(
    operator: Operator,
    more: Sequence[Property] = (),
    facts: Mapping[str, Fact] | None = None,
    features: Sequence[str] = (),
    quantities: Sequence[str] = (),
) -> Subsystem:
    """Returns the operator's subsystem. The other arguments add to what every elementwise operator has."""
    features = [name for name in (*_FEATURES, *features) if name != "gradients" or operator.differentiable]

    def survey(device: Device, probe: Prober) -> Support:
        support = operators.survey(device, probe, judge.coverage_goals(operator))
        if support.unavailable:
            return support
        refused = {
            name: why for name in _SIXTEEN_BITS if (why := _why_lacking(operator, name, device, probe))
        }
        return replace(support, cannot={**refused, **support.cannot})

    vocabulary = {
        "dtype": Fact(str, "the type that the arguments promote to"),
        "form": Fact(str, f"how the function is called: {', '.join(operator.forms)}"),
        "size": Fact(float, "the number of results"),
        "attempt": Fact(str, "the optional feature or the kind of invalid input that is tried"),
        "expanded": Fact(bool, "an argument or the upstream gradient has an axis of stride 0"),
        "upstream_misaligned": Fact(bool, "the upstream gradient's address is not a multiple of 16 bytes"),
        "overlap": Fact(str, "how out overlaps an argument in the same buffer: none, same, dense or strided"),
        **operators.FACTS,
        **{name: Fact(float, f"the value of {name} at the element") for name in operator.domains},
        **{f"{name}_is_nan": Fact(bool, f"{name} is NaN") for name in operator.domains},
        **(facts or {}),
    }
    return Subsystem(
        operator.name,
        [*properties(operator).values(), *more],
        survey,
        vocabulary,
        features=features,
        quantities=[*judge.quantities(operator), *quantities],
        lane=modes.worker_group,
        problems=operator_problems.PROBLEMS,
        upgrade=operator_problems.UPGRADE,
    )
