"""Calls. Hypothesis draws a small recipe, and NumPy expands it."""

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
from gpucts_cases.kits.shapes import IntegerName
from gpucts_reference.formats import FORMATS, Format

SEEDS = st.integers(0, 2**32 - 1)
_ATTEMPTED_POINTS = 9


def _upstream(shape: Sequence[int], number: Format, rng: Generator) -> Array:
    """Of either sign and several sizes, with a zero now and then."""
    return number.round(rng.normal(size=shape) * rng.choice([0, 0.01, 1, 1, 1, 1, 1, 30], size=shape))


def forward(operator: Operator, dtype: str, *arguments: ArrayLike) -> Call:
    rounded = dict(zip(operator.domains, map(FORMATS[dtype].round, arguments), strict=True))
    return {"functions": [*operator.functions], "dtype": dtype, **rounded}


def at_points(operator: Operator, dtype: str, *arguments: ArrayLike, seed: int = 0) -> Call:
    """Every function and every gradient."""
    call = forward(operator, dtype, *arguments)
    if operator.differentiable:
        call["upstream"] = _upstream(operator.shape(call), FORMATS[dtype], default_rng(seed))
    return call


def sampled(operator: Operator, dtype: str, names: Sequence[str], count: int, seed: int) -> Call:
    points = families.sample(operator, names, count, FORMATS[dtype], default_rng(seed))
    return at_points(operator, dtype, *points, seed=seed)


def sweeps(operator: Operator, dtype: str, names: Sequence[str]) -> st.SearchStrategy[Call]:
    """Contiguous or strided, because the two loops are compiled apart and may round differently."""
    *_, last = operator.domains
    strided = st.sampled_from([{}, {"layouts": {last: {"strides": [2], "offset": 0}}}])
    return st.builds(lambda seed, laid: sampled(operator, dtype, names, 30_000, seed) | laid, SEEDS, strided)


def special_points(operator: Operator, dtype: str) -> Iterator[Call]:
    """The regimes' examples. Then every combination of special values, also with each as a scalar."""
    if operator.examples:
        yield at_points(operator, dtype, *np.transpose([*operator.examples.values()]))
    values, arity = families.special_values(operator, FORMATS[dtype]), len(operator.domains)
    every, others = ([axis.ravel() for axis in np.meshgrid(*[values] * n)] for n in (arity, arity - 1))
    call = at_points(operator, dtype, *every) | {"repeat": True}
    for sign in (1, -1):
        yield call | {"upstream": np.full_like(call["upstream"], sign)} if "upstream" in call else call
    for value in values:
        yield from (at_points(operator, dtype, *others[:at], value, *others[at:]) for at in range(arity))


def shaped(
    operator: Operator,
    dtype: str,
    form: str,
    shapes: Mapping[str, Sequence[int]],
    kinds: Mapping[str, Sequence[str]],
    names: Sequence[str] = (),
    seed: int = 0,
) -> Call:
    """A call whose arguments have these `shapes`, and whose tensors have layouts of these `kinds`."""
    number, rng = FORMATS[dtype], default_rng(seed)
    full = np.broadcast_shapes(*shapes.values())
    drawn = families.sample(operator, names or operator.everyday, max(int(np.prod(full)), 1), number, rng)
    arrays = {name: np.resize(row, shapes[name]) for name, row in zip(operator.domains, drawn, strict=True)}
    if form in DIFFERENTIABLE_FORMS and operator.differentiable:
        arrays["upstream"] = _upstream(full, number, rng)
    tensors = [*arrays, "out"] if form in ("out", "special_out") else list(arrays)
    laid = {name: layouts.make(shapes.get(name, full), kinds.get(name, ()), rng) for name in tensors}
    arrays = {name: layouts.conform(values, laid[name]) for name, values in arrays.items()}
    laid = {name: layout for name, layout in laid.items() if layout}
    # Repeating triples the waits for a card, and all forms share one kernel.
    repeat = {"repeat": True} if form == "function" or rng.random() < 0.25 else {}
    call = {"functions": [*operator.functions], "dtype": dtype, **arrays}
    return call | {"form": form, "layouts": laid, **repeat}


def shape_examples(operator: Operator, dtype: str, form: str) -> Iterator[Call]:
    """Each kind of layout on each tensor, each kind of broadcast, and an empty tensor."""
    arguments, written = [*operator.domains], operator.written(form)
    full = dict.fromkeys(arguments, (3, 1, 11))
    for seed, kind in enumerate(layouts.KINDS):
        for names in (*zip(arguments, strict=True), ["upstream", "out"], [*arguments, "upstream", "out"]):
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
    """Strided and broadcast tensors of more than 2¹⁶ elements, which a kernel splits into several parts."""
    full = dict.fromkeys(operator.domains, (259, 257))
    kinds = dict(zip(full, cycle([["transposed"], ["sliced"]]), strict=False)) | {"upstream": ["expanded"]}
    yield shaped(operator, dtype, "function", full, kinds, ["moderate"])
    if "out" in operator.forms:
        crossed = dict(zip(full, cycle([(259, 1), (1, 257)]), strict=False)) if len(full) > 1 else full
        yield shaped(operator, dtype, "out", crossed, {"out": ["transposed"]}, ["moderate"])


def type_mixes(operator: Operator, floats: Sequence[str]) -> list[dict[str, str]]:
    """Every pair of types with a floating one in it, taken by the arguments in turn."""
    pairs = [pair for pair in permutations([*floats, *get_args(IntegerName)], 2) if {*pair} & {*floats}]
    return [dict(zip(operator.domains, cycle(pair), strict=False)) for pair in pairs]


def mixed(operator: Operator, types: Mapping[str, str], scalar: str | None, seed: int) -> Call:
    """`scalar` names the argument that has no dimensions."""
    dtype = str(calls.promoted(types, [scalar] if scalar else []))
    shapes = {name: [] if name == scalar else [67] for name in types}
    call = shaped(operator, dtype, "function", shapes, {}, seed=seed)
    for name, own in types.items():
        if own in FORMATS:
            call[name] = FORMATS[own].round(np.clip(call[name], -1000, 1000))
            call[name] = FORMATS[own].round(FORMATS[dtype].round(call[name]))
        else:
            call[name] = np.asarray(np.rint(np.clip(call[name], 0, 100))).astype(own)
        # Autograd is asked only where no type is coarser than float32, and a formula's a − 1 cannot wrap.
        if own not in ("float32", "float64", *("int32", "int64") * (name not in operator.differentiable)):
            call.pop("upstream", None)
    return call | {"types": {name: other for name, other in types.items() if other != dtype}}


def wider_out(operator: Operator) -> Call:
    """The arguments alone decide the precision; `out` only receives the result."""
    call = shaped(operator, "float32", "out", dict.fromkeys(operator.domains, (67,)), {})
    return call | {"types": {"out": "float64"}}


def tiled(operator: Operator, dtype: str, elements: int) -> Call:
    """A prime number of points, so that no stride of the kernel meets the same point again."""
    points = families.sample(operator, ["moderate"], 1021, FORMATS[dtype], default_rng(elements))
    return forward(operator, dtype, *points) | {"tiles": elements // 1021 + 1}


def _forms_in(operator: Operator, mode: Mode) -> list[str]:
    forms = [
        form for form in operator.forms if form != "out_resized" and (mode.takes_out or "out" not in form)
    ]
    return [form for form in forms if form in DIFFERENTIABLE_FORMS or not mode.backward]


def _fitted_to(mode: Mode, call: Call, function: str) -> Call:
    unwanted = ["repeat", *["upstream"] * (mode.backward is False)]
    laid = {name: layout for name, layout in call["layouts"].items() if name not in unwanted}
    kept = {key: value for key, value in call.items() if key not in unwanted}
    return kept | {"functions": [function], "layouts": laid}


def every_choice(operator: Operator, dtypes: Sequence[str], mode: Mode) -> Iterator[Call]:
    """Each function in each dtype, widest first. The forms, layouts and a broadcast take turns."""
    widest_first = sorted(dtypes, key=lambda dtype: -FORMATS[dtype].precision)
    pairs, forms = [*product(widest_first, operator.functions)], _forms_in(operator, mode)
    kinds = ["contiguous", "transposed", "sliced"]
    for n in range(max(len(pairs), len(forms))):
        (dtype, function), form = pairs[n % len(pairs)], forms[n % len(forms)]
        first, *others = operator.domains
        shapes = {first: (3, 11)} | dict.fromkeys(others, (11,) if n == 1 else (3, 11))
        laid = {first: [kinds[n % len(kinds)]]}
        yield _fitted_to(mode, shaped(operator, dtype, form, shapes, laid, ["moderate"], n), function)


def for_mode(operator: Operator, dtypes: Sequence[str], mode: Mode, program: int, seed: int) -> Call:
    rng, forms = default_rng(program), _forms_in(operator, mode)
    turn, kind = divmod(program, len(pairs := [*product(operator.functions, dtypes)]))
    function, dtype = pairs[kind]
    form = str(rng.choice([*forms, *["function"] * len(forms)])) if turn else "function"
    full = [int(size) for size in rng.choice([1, 2, 3, 5], rng.integers(3))]
    lengths = [64, 257, 1031] if mode.generates_code else [0 if turn else 7, 1, 7, 33, 64, 257, 257]
    full.insert(rng.integers(len(full) + 1), int(rng.choice(lengths)))
    full = [size + seed % 9 * (mode.resized and size > 1) for size in full]
    shapes = dict.fromkeys(operator.domains, full)
    for name in shapes:
        if name != operator.written(form) and rng.random() < 0.3:
            shapes[name] = [size if rng.random() < 0.5 else 1 for size in full[rng.integers(len(full) + 1) :]]
    kinds = {name: [str(rng.choice(["contiguous", *layouts.KINDS]))] for name in (*shapes, "upstream")}
    names = [operator.everyday, [*families.of(operator)]][rng.integers(2)]
    call = shaped(operator, dtype, form, shapes, kinds, names, program)
    fresh = shaped(operator, dtype, form, shapes, {}, names, seed)
    call |= {name: layouts.conform(fresh[name], call["layouts"].get(name)) for name in operator.arrays(call)}
    if turn and len(shapes) > 1 and form == "function" and mode.backward is None and rng.random() < 0.3:
        mixes = type_mixes(operator, dtypes)
        call = mixed(operator, mixes[rng.integers(len(mixes))], [None, *shapes][rng.integers(3)], seed)
    return _fitted_to(mode, call, function)


def for_second_derivatives(operator: Operator, dtype: str, seed: int | None) -> Call:
    """Moderate points or, without a seed, every combination of a few with the domains' ends."""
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
    """At simple points that lie inside the domains, away from branch points, and have a finite result."""
    rng, formula = default_rng(seed), operator.functions[function].value
    for step in (1, 1 / 8, None):  # whole numbers if there are enough of them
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
    """Multiples of `step` or, without one, an even spread over the domain's end that is nearest to 0."""
    if step:
        values = np.arange(1 if step == 1 else -2, 12 if step == 1 else 2, step)
    else:
        nearest = np.clip(0, domain.low, domain.high)
        values = np.linspace(max(domain.low, nearest - 30), min(domain.high, nearest + 30), 18)
    return values[(values > domain.low) & (values < domain.high) & ~np.isin(values, domain.branch_points)]
