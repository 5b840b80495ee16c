"""Generates the calls of an elementwise operator. Hypothesis draws a few choices, and NumPy expands them."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import cycle, permutations, product
from typing import get_args

import numpy as np
from hypothesis import strategies as st
from numpy.random import Generator, default_rng
from numpy.typing import ArrayLike

from gpucts.host import Call
from gpucts.subsystem import Array
from gpucts_cases import layouts
from gpucts_cases.kits.elementwise import calls, families
from gpucts_cases.kits.elementwise.operator import DIFFERENTIABLE_FORMS, Domain, Operator
from gpucts_cases.kits.modes import Mode
from gpucts_cases.kits.shapes import IntegerName, without
from gpucts_reference.formats import FORMATS, Format

SEEDS = st.integers(0, 2**32 - 1)
_ATTEMPTED_POINTS = 9


def _upstream(shape: Sequence[int], fmt: Format, rng: Generator) -> Array:
    """Draws an upstream gradient with both signs, several magnitudes and some zeros."""
    return fmt.round(rng.normal(size=shape) * rng.choice([0, 0.01, 1, 1, 1, 1, 1, 30], size=shape))


def forward(operator: Operator, dtype: str, *arguments: ArrayLike) -> Call:
    """Returns a call of every function at these points, without gradients."""
    rounded = dict(zip(operator.domains, map(FORMATS[dtype].round, arguments), strict=True))
    return {"functions": [*operator.functions], "dtype": dtype, **rounded}


def at_points(operator: Operator, dtype: str, *arguments: ArrayLike, seed: int = 0) -> Call:
    """Returns a call of every function at these points, with every gradient."""
    call = forward(operator, dtype, *arguments)
    if operator.differentiable:
        call["upstream"] = _upstream(operator.shape(call), FORMATS[dtype], default_rng(seed))
    return call


def sampled(operator: Operator, dtype: str, names: Sequence[str], count: int, seed: int) -> Call:
    points = families.sample(operator, names, count, FORMATS[dtype], default_rng(seed))
    return at_points(operator, dtype, *points, seed=seed)


def sweeps(operator: Operator, dtype: str, names: Sequence[str]) -> st.SearchStrategy[Call]:
    """Draws large calls, contiguous or strided. Each has its own loop, which may round differently."""
    *_, last = operator.domains
    strided = st.sampled_from([{}, {"layouts": {last: {"strides": [2], "offset": 0}}}])
    return st.builds(
        lambda seed, chosen_layouts: sampled(operator, dtype, names, 30_000, seed) | chosen_layouts,
        SEEDS,
        strided,
    )


def special_points(operator: Operator, dtype: str) -> Iterator[Call]:
    """Yields the operator's examples, then all combinations of special values, as vectors and as scalars."""
    if operator.examples:
        yield at_points(operator, dtype, *np.transpose([*operator.examples.values()]))
    values, arity = families.special_values(operator, FORMATS[dtype]), len(operator.domains)

    def combinations(count: int) -> list[Array]:
        return [axis.ravel() for axis in np.meshgrid(*[values] * count)]

    call = at_points(operator, dtype, *combinations(arity)) | {"repeat": True}
    for sign in (1, -1):
        if "upstream" in call:
            call = call | {"upstream": np.full_like(call["upstream"], sign)}
        yield call
    others = combinations(arity - 1)
    for scalar in values:
        for position in range(arity):
            yield at_points(operator, dtype, *others[:position], scalar, *others[position:])


def shaped(
    operator: Operator,
    dtype: str,
    form: str,
    shapes: Mapping[str, Sequence[int]],
    kinds: Mapping[str, Sequence[str]],
    names: Sequence[str] = (),
    seed: int = 0,
) -> Call:
    """Returns a call whose arguments have these `shapes`, and whose tensors have layouts of these `kinds`.

    The values come from the families in `names`, or else from the operator's everyday ones.
    """
    fmt, rng = FORMATS[dtype], default_rng(seed)
    full = np.broadcast_shapes(*shapes.values())
    drawn = families.sample(operator, names or operator.everyday, max(int(np.prod(full)), 1), fmt, rng)
    arrays = {name: np.resize(row, shapes[name]) for name, row in zip(operator.domains, drawn, strict=True)}
    if form in DIFFERENTIABLE_FORMS and operator.differentiable:
        arrays["upstream"] = _upstream(full, fmt, rng)
    tensors = [*arrays, "out"] if form in ("out", "special_out") else list(arrays)
    chosen_layouts = {
        name: layouts.make(shapes.get(name, full), kinds.get(name, ()), rng) for name in tensors
    }
    arrays = {name: layouts.conform(values, chosen_layouts[name]) for name, values in arrays.items()}
    chosen_layouts = {name: layout for name, layout in chosen_layouts.items() if layout}
    # Repeating triples the waits for the GPU. All forms share one kernel, so the others repeat less often.
    repeat = {"repeat": True} if form == "function" or rng.random() < 0.25 else {}
    call = {"functions": [*operator.functions], "dtype": dtype, **arrays}
    return call | {"form": form, "layouts": chosen_layouts, **repeat}


def shape_examples(operator: Operator, dtype: str, form: str) -> Iterator[Call]:
    """Yields calls with each kind of layout on each tensor, each kind of broadcast, and empty tensors."""
    arguments, written = [*operator.domains], operator.written(form)
    full = dict.fromkeys(arguments, (3, 1, 11))
    for seed, kind in enumerate(layouts.KINDS):
        each_alone = [[name] for name in arguments]
        for names in (*each_alone, ["upstream", "out"], [*arguments, "upstream", "out"]):
            kinds = {name: [kind] for name in names if (name, kind) != (written, "expanded")}
            yield shaped(operator, dtype, form, full, kinds, seed=seed)
    for small in [(), (1,), (3, 1, 1), (11,), (0, 3, 1, 11)]:
        for name in arguments:
            if name != written and (written == "out" or 0 not in small):
                yield shaped(operator, dtype, form, {**full, name: small}, {})
    for same in [(), (0,)]:
        yield shaped(operator, dtype, form, dict.fromkeys(arguments, same), {})


@st.composite
def any_shape(draw: st.DrawFn, operator: Operator, dtype: str, form: str) -> Call:
    """Draws a call with random shapes, broadcasting and layouts."""
    written = operator.written(form)
    full = draw(st.lists(st.sampled_from([2, 1, 3, 4, 5]), max_size=4))
    full.insert(draw(st.integers(0, len(full))), draw(layouts.sizes(4200 // int(np.prod(full)), least=1)))
    shapes = dict.fromkeys(operator.domains, full)
    for name in shapes:
        if name != written and draw(st.integers(0, 2)) == 2:
            kept = full[draw(st.integers(0, len(full))) :]
            shapes[name] = [1 if draw(st.booleans()) else length for length in kept]
    tensors = (*shapes, "upstream", "out")
    kinds = {name: draw(layouts.wanted_kinds(writable=name == written)) for name in tensors}
    mixes = [operator.everyday, [*families.of(operator)], ["moderate"], ["moderate", "specials"]]
    return shaped(operator, dtype, form, shapes, kinds, draw(st.sampled_from(mixes)), draw(SEEDS))


def of_size(operator: Operator, dtype: str, size: int, kind: str, seed: int) -> Call:
    shapes = dict.fromkeys(operator.domains, (size,))
    kinds = dict.fromkeys([*operator.domains, "upstream"], (kind,))
    return shaped(operator, dtype, "function", shapes, kinds, ["moderate"], seed)


def large_examples(operator: Operator, dtype: str) -> Iterator[Call]:
    """Yields strided and broadcast tensors of over 2¹⁶ elements, which a kernel splits into parts."""
    full = dict.fromkeys(operator.domains, (259, 257))
    kinds = dict(zip(full, cycle([["transposed"], ["sliced"]]), strict=False)) | {"upstream": ["expanded"]}
    yield shaped(operator, dtype, "function", full, kinds, ["moderate"])
    if "out" in operator.forms:
        crossed = dict(zip(full, cycle([(259, 1), (1, 257)]), strict=False)) if len(full) > 1 else full
        yield shaped(operator, dtype, "out", crossed, {"out": ["transposed"]}, ["moderate"])


def type_mixes(operator: Operator, floats: Sequence[str]) -> list[dict[str, str]]:
    """Returns the arguments' dtypes for every ordered pair of dtypes that includes a floating one."""
    pairs = [pair for pair in permutations([*floats, *get_args(IntegerName)], 2) if {*pair} & {*floats}]
    return [dict(zip(operator.domains, cycle(pair), strict=False)) for pair in pairs]


def mixed(operator: Operator, types: Mapping[str, str], scalar: str | None, seed: int) -> Call:
    """Returns a call whose arguments have these dtypes. `scalar` names the one that is 0-d, if any."""
    dtype = str(calls.promoted(types, [scalar] if scalar else []))
    shapes = {name: [] if name == scalar else [67] for name in types}
    call = shaped(operator, dtype, "function", shapes, {}, seed=seed)
    for name, own in types.items():
        if own in FORMATS:
            call[name] = FORMATS[own].round(np.clip(call[name], -1000, 1000))
            call[name] = FORMATS[own].round(FORMATS[dtype].round(call[name]))
        else:
            call[name] = np.asarray(np.rint(np.clip(call[name], 0, 100))).astype(own)
        # Gradients need at least float32's precision, and integers in which a formula's a − 1 cannot wrap.
        is_wide_constant = own in ("int32", "int64") and name not in operator.differentiable
        if own not in ("float32", "float64") and not is_wide_constant:
            call.pop("upstream", None)
    return call | {"types": {name: other for name, other in types.items() if other != dtype}}


def wider_out(operator: Operator) -> Call:
    """Returns a call with a float64 `out`. The float32 arguments alone must decide the precision."""
    call = shaped(operator, "float32", "out", dict.fromkeys(operator.domains, (67,)), {})
    return call | {"types": {"out": "float64"}}


def tiled(operator: Operator, dtype: str, elements: int) -> Call:
    """Returns a call that repeats 1021 points. That is a prime, so a wrong stride lands on another point."""
    points = families.sample(operator, ["moderate"], 1021, FORMATS[dtype], default_rng(elements))
    return forward(operator, dtype, *points) | {"tiles": elements // 1021 + 1}


def _forms_in(operator: Operator, mode: Mode) -> list[str]:
    forms = [form for form in operator.forms if form != "out_resized"]
    if not mode.takes_out:
        forms = [form for form in forms if "out" not in form]
    if mode.backward:
        forms = [form for form in forms if form in DIFFERENTIABLE_FORMS]
    return forms


def _fitted_to(mode: Mode, call: Call, function: str) -> Call:
    """Keeps one function of the call, and drops the keys that the mode cannot use."""
    unwanted = ["repeat"]
    if mode.backward is False:
        unwanted.append("upstream")
    return without(call, *unwanted) | {
        "functions": [function],
        "layouts": without(call["layouts"], *unwanted),
    }


def every_choice(operator: Operator, dtypes: Sequence[str], mode: Mode) -> Iterator[Call]:
    """Yields each function in each dtype, widest first, while cycling through forms and layouts."""
    widest_first = sorted(dtypes, key=lambda dtype: -FORMATS[dtype].precision)
    pairs, forms = [*product(widest_first, operator.functions)], _forms_in(operator, mode)
    kinds = ["contiguous", "transposed", "sliced"]
    for n in range(max(len(pairs), len(forms))):
        (dtype, function), form = pairs[n % len(pairs)], forms[n % len(forms)]
        first, *others = operator.domains
        shapes = {first: (3, 11)} | dict.fromkeys(others, (11,) if n == 1 else (3, 11))
        chosen_layouts = {first: [kinds[n % len(kinds)]]}
        yield _fitted_to(
            mode, shaped(operator, dtype, form, shapes, chosen_layouts, ["moderate"], n), function
        )


def for_mode(operator: Operator, dtypes: Sequence[str], mode: Mode, program: int, seed: int) -> Call:
    """Returns a call whose function, dtype, form, shapes and layouts follow from the number `program`.

    `seed` gives the values and, for a mode with dynamic shapes, varies the sizes.
    """
    rng, forms = default_rng(program), _forms_in(operator, mode)
    pairs = [*product(operator.functions, dtypes)]
    function, dtype = pairs[program % len(pairs)]
    is_plain = program < len(pairs)  # the first programs avoid other forms, empty tensors and promotion
    form = "function" if is_plain else str(rng.choice([*forms, *["function"] * len(forms)]))

    full = [int(size) for size in rng.choice([1, 2, 3, 5], rng.integers(3))]
    lengths = [64, 257, 1031] if mode.generates_code else [7 if is_plain else 0, 1, 7, 33, 64, 257, 257]
    full.insert(rng.integers(len(full) + 1), int(rng.choice(lengths)))
    if mode.dynamic_shapes:
        full = [size + seed % 9 if size > 1 else size for size in full]
    shapes = dict.fromkeys(operator.domains, full)
    for name in shapes:
        if name != operator.written(form) and rng.random() < 0.3:  # this argument is broadcast
            trailing = full[rng.integers(len(full) + 1) :]
            shapes[name] = [size if rng.random() < 0.5 else 1 for size in trailing]

    kinds = {name: [str(rng.choice(["contiguous", *layouts.KINDS]))] for name in (*shapes, "upstream")}
    names = [operator.everyday, [*families.of(operator)]][rng.integers(2)]
    call = shaped(operator, dtype, form, shapes, kinds, names, program)
    values = shaped(operator, dtype, form, shapes, {}, names, seed)
    for name in operator.arrays(call):
        call[name] = layouts.conform(values[name], call["layouts"].get(name))

    can_mix_dtypes = not is_plain and len(shapes) > 1 and form == "function" and mode.backward is None
    if can_mix_dtypes and rng.random() < 0.3:
        mixes = type_mixes(operator, dtypes)
        call = mixed(operator, mixes[rng.integers(len(mixes))], [None, *shapes][rng.integers(3)], seed)
    return _fitted_to(mode, call, function)


def for_second_derivatives(operator: Operator, dtype: str, seed: int | None) -> Call:
    """Returns moderate points or, without a seed, a grid of a few values and the domains' ends."""
    if seed is not None:
        return sampled(operator, dtype, ["moderate"], 2000, seed)
    few = (0.5, 1, 1.5, 2, 3, 7.25, -0.5, -2.5)
    axes = [
        [domain.low, domain.high, *(value for value in few if domain.low < value < domain.high)]
        for domain in operator.domains.values()
    ]
    call = at_points(operator, dtype, *(axis.ravel() for axis in np.meshgrid(*axes)))
    return call | {"upstream": np.ones_like(call["upstream"])}


@np.errstate(all="ignore")
def attempt(operator: Operator, name: str, function: str, seed: int = 0) -> Call:
    """Returns the named attempt at simple points: inside the domains, off the branch points, with finite
    results.
    """
    rng, formula = default_rng(seed), operator.functions[function].value
    for step in (1, 1 / 8, None):  # integers if the domains hold enough of them, else finer grids
        axes = [_simple_values(domain, step) for domain in operator.domains.values()]
        if min(map(len, axes)) < 3:
            continue
        points = np.array([rng.choice(axis, 200) for axis in axes])
        points = np.rint(points) if name == "integers" else points
        finite = np.isfinite(formula(*points.astype(np.longdouble)))
        points = points[:, np.argsort(~finite, kind="stable")[:_ATTEMPTED_POINTS]]
        if finite.sum() >= _ATTEMPTED_POINTS:
            break
    return forward(operator, "float64", *points) | {"functions": [function], "attempt": name}


def _simple_values(domain: Domain, step: float | None) -> Array:
    """Returns multiples of `step` or, without one, evenly spaced values in the domain's part nearest to 0."""
    values: Array
    if step == 1:
        values = np.arange(1, 12)
    elif step:
        values = np.arange(-2, 2, step)
    else:
        nearest = np.clip(0, domain.low, domain.high)
        values = np.linspace(max(domain.low, nearest - 30), min(domain.high, nearest + 30), 18)
    return values[(values > domain.low) & (values < domain.high) & ~np.isin(values, domain.branch_points)]
