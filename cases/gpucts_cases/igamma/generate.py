"""Calls. Hypothesis draws a small recipe, and NumPy expands it."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from hypothesis import strategies as st
from numpy.random import Generator, default_rng
from numpy.typing import ArrayLike, NDArray

from gpucts.host import Call
from gpucts_cases import layouts
from gpucts_cases.igamma import calls, points, regimes
from gpucts_reference.formats import FORMATS, Format

BOTH = ["P", "Q"]
INTEGERS = ("bool", "uint8", "int8", "int16", "int32", "int64")
SEEDS = st.integers(0, 2**32 - 1)

_EVERYDAY = ("moderate", "moderate", "peak")
_MIXES = st.sampled_from([_EVERYDAY, tuple(points.FAMILIES), ("moderate",), ("moderate", "specials")])


def _upstream(shape: Sequence[int], number: Format, rng: Generator) -> NDArray[Any]:
    """Of either sign and several sizes, with a zero now and then."""
    return number.round(rng.normal(size=shape) * rng.choice([0, 0.01, 1, 1, 1, 1, 1, 30], size=shape))


def at_points(dtype: str, a: ArrayLike, x: ArrayLike, seed: int = 0) -> Call:
    """P, Q and both gradients."""
    number = FORMATS[dtype]
    upstream = _upstream(np.broadcast(a, x).shape, number, default_rng(seed))
    return {
        "functions": BOTH,
        "dtype": dtype,
        "a": number.round(a),
        "x": number.round(x),
        "upstream": upstream,
    }


def sampled(dtype: str, families: Sequence[str], count: int, seed: int) -> Call:
    return at_points(dtype, *points.sample(families, count, FORMATS[dtype], default_rng(seed)), seed)


def sweeps(dtype: str, families: Sequence[str], count: int) -> st.SearchStrategy[Call]:
    """Contiguous or strided, because the two loops are compiled apart and may round differently."""
    strided = st.sampled_from([{}, {"layouts": {"x": {"strides": [2], "offset": 0}}}])
    return st.builds(lambda seed, layout: sampled(dtype, families, count, seed) | layout, SEEDS, strided)


def regime_examples(dtype: str) -> Call:
    return at_points(dtype, *np.transpose(list(regimes.EXAMPLES.values())))


def special_pairs(dtype: str) -> Iterator[Call]:
    """Every pair, as one tensor and with each value as a scalar on either side."""
    values = points.special_values(FORMATS[dtype])
    every = at_points(dtype, values.repeat(values.size), np.tile(values, values.size))
    for sign in (1, -1):
        yield every | {"upstream": np.full_like(every["upstream"], sign), "repeat": True}
    for value in values:
        yield at_points(dtype, value, values)
        yield at_points(dtype, values, value)


def shaped(
    dtype: str,
    form: str,
    shapes: dict[str, Sequence[int]],
    kinds: dict[str, Sequence[str]],
    families: Sequence[str] = _EVERYDAY,
    seed: int = 0,
) -> Call:
    """A call whose a and x have these `shapes`, and whose tensors have layouts of these `kinds`."""
    number, rng = FORMATS[dtype], default_rng(seed)
    full = np.broadcast_shapes(*shapes.values())
    drawn = points.sample(families, max(int(np.prod(full)), 1), number, rng)
    arrays = {name: np.resize(values, shapes[name]) for name, values in zip("ax", drawn, strict=True)}
    if form in calls.DIFFERENTIABLE_FORMS:
        arrays["upstream"] = _upstream(full, number, rng)
    tensors = [*arrays, "out"] if form in ("out", "special_out") else list(arrays)
    laid = {name: layouts.make(shapes.get(name, full), kinds.get(name, ()), rng) for name in tensors}
    arrays = {name: layouts.conform(values, laid[name]) for name, values in arrays.items()}
    laid = {name: layout for name, layout in laid.items() if layout}
    # Repeating triples the waits for a card, and all forms share one kernel.
    repeat = {"repeat": True} if form == "function" or rng.random() < 0.25 else {}
    return {"functions": BOTH, "dtype": dtype, **arrays, "form": form, "layouts": laid, **repeat}


def shape_examples(dtype: str, form: str) -> Iterator[Call]:
    """Each kind of layout on each tensor, each kind of broadcast, and an empty tensor."""
    full, written = (3, 1, 11), calls.OVERWRITTEN.get(form, "out")
    for seed, kind in enumerate(layouts.KINDS):
        for names in (["a"], ["x"], ["upstream", "out"], ["a", "x", "upstream", "out"]):
            kinds: dict[str, Sequence[str]] = {n: [kind] for n in names if (n, kind) != (written, "expanded")}
            yield shaped(dtype, form, {"a": full, "x": full}, kinds, seed=seed)
    for small in [(), (1,), (3, 1, 1), (11,), (0, 3, 1, 11)]:
        for name in "ax":
            if name != written and (written == "out" or 0 not in small):
                yield shaped(dtype, form, {"a": full, "x": full} | {name: small}, {})
    for same in [(), (0,)]:
        yield shaped(dtype, form, {"a": same, "x": same}, {})


@st.composite
def any_shape(draw: st.DrawFn, dtype: str, form: str) -> Call:
    written = calls.OVERWRITTEN.get(form, "out")
    full = draw(st.lists(st.sampled_from([2, 1, 3, 4, 5]), max_size=4))
    full.insert(draw(st.integers(0, len(full))), draw(layouts.sizes(4200 // int(np.prod(full)), least=1)))
    shapes: dict[str, Sequence[int]] = {"a": full, "x": full}
    for name in "ax":
        if name != written and draw(st.integers(0, 2)) == 2:
            kept = full[draw(st.integers(0, len(full))) :]
            shapes[name] = [1 if draw(st.booleans()) else length for length in kept]
    kinds: dict[str, Sequence[str]] = {
        name: draw(layouts.wanted_kinds(writable=name == written)) for name in ("a", "x", "upstream", "out")
    }
    return shaped(dtype, form, shapes, kinds, draw(_MIXES), draw(SEEDS))


def of_size(dtype: str, size: int, kind: str, seed: int) -> Call:
    kinds: dict[str, Sequence[str]] = dict.fromkeys(calls.ARRAYS, (kind,))
    return shaped(dtype, "function", {"a": [size], "x": [size]}, kinds, ("moderate",), seed)


def large_examples(dtype: str) -> Iterator[Call]:
    """Strided and broadcast tensors of more than 2¹⁶ elements, which a kernel splits into several parts."""
    full = (259, 257)
    kinds: dict[str, Sequence[str]] = {"a": ["transposed"], "x": ["sliced"], "upstream": ["expanded"]}
    yield shaped(dtype, "function", {"a": full, "x": full}, kinds, ("moderate",))
    yield shaped(dtype, "out", {"a": (259, 1), "x": (257,)}, {"out": ["transposed"]}, ("moderate",))


def mixed(pair: tuple[str, str], scalar: str | None, seed: int) -> Call:
    """Arguments of two types. `scalar` names the one that has no dimensions, and so yields to the other."""
    of_a, of_x = pair
    types = {"a": of_a, "x": of_x}
    floats = {name: FORMATS[dtype] for name, dtype in types.items() if dtype in FORMATS}
    deciding = [number for name, number in floats.items() if name != scalar] or list(floats.values())
    widest = max(deciding, key=lambda number: number.precision)
    dtype = "float32" if len({*deciding}) == 2 and widest.precision < 24 else widest.name
    shapes: dict[str, Sequence[int]] = {name: [] if name == scalar else [67] for name in types}
    call = shaped(dtype, "function", shapes, {}, seed=seed)
    for name in types:
        if name in floats:
            call[name] = floats[name].round(np.minimum(call[name], 1000))
            call[name] = floats[name].round(FORMATS[dtype].round(call[name]))
        else:
            call[name] = np.asarray(np.rint(np.minimum(call[name], 100))).astype(types[name])
    # Autograd is asked only where neither type is coarser than float32, and a − 1 means what it says.
    if of_x not in ("float32", "float64") or of_a not in ("float32", "float64", "int32", "int64"):
        call.pop("upstream", None)
    return call | {"types": {name: other for name, other in types.items() if other != dtype}}


def type_pairs(floats: Sequence[str]) -> list[tuple[str, str]]:
    every = (*floats, *INTEGERS)
    return [(a, x) for a in every for x in every if a != x and (a in floats or x in floats)]


def wider_out(seed: int) -> Call:
    """The arguments alone decide the precision; `out` only receives the result."""
    return shaped("float32", "out", {"a": [67], "x": [67]}, {}, seed=seed) | {"types": {"out": "float64"}}


def tiled(dtype: str, elements: int) -> Call:
    """A prime number of points, so that no stride of the kernel meets the same point again."""
    a, x = points.sample(("moderate",), 1021, FORMATS[dtype], default_rng(elements))
    return {"functions": BOTH, "dtype": dtype, "a": a, "x": x, "tiles": elements // a.size + 1}


@np.errstate(all="ignore")
def for_law(law: str, dtype: str, seed: int) -> Call:
    number, rng = FORMATS[dtype], default_rng(seed)
    a, x = (v.astype(np.float64) for v in points.sample(tuple(points.FAMILIES), 4000, number, rng))
    columns = [(a, x)]
    if law == "monotone":
        factor, in_x = 1 + number.eps ** rng.uniform(0, 1, a.size), rng.random(a.size) < 0.5
        columns.append((np.where(in_x, a, a / factor), np.where(in_x, x * factor, x)))
    if law == "recurrence":
        # Both a and a + 1 must be numbers of the format.
        above = number.round(np.fmin(np.abs(a) + 1, 1 / number.eps)).astype(np.float64)
        columns = [(above, x), (above - 1, x)]
    a, x = number.round(np.transpose(columns, (1, 2, 0)))
    return {"functions": BOTH, "dtype": dtype, "a": a, "x": x, "law": law}


def for_differences(seed: int) -> Call:
    families = ("moderate", "peak", "tails", "seams")
    a, x = points.sample(families, 2000, FORMATS["float64"], default_rng(seed))
    # A small share of the distance over which the density changes, in few bits so that x ± h is exact.
    x = np.clip(x, 1e-30, None).astype(np.float32).astype(np.float64)
    step = 2.0 ** np.floor(np.log2(x / (1 + np.abs(a - x) + np.sqrt(a))) - 10)
    return at_points("float64", np.stack([a] * 3, 1), x[:, None] + step[:, None] * [-1, 0, 1], seed)


def attempt(name: str, function: str, seed: int = 0) -> Call:
    a, x = default_rng(seed).integers(1, 12, (2, 9)).astype(np.float64)
    return {"functions": [function], "dtype": "float64", "a": a, "x": x, "attempt": name}
