"""Generates valid calls from small recipes. A recipe fixes some choices, and leaves the rest to its seed."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle, product

import numpy as np
from hypothesis import strategies as st
from numpy.random import Generator

from gpucts.host import Call
from gpucts_cases import layouts
from gpucts_cases.kits.modes import Mode
from gpucts_cases.kits.shapes import without
from gpucts_cases.segment_reduce import calls
from gpucts_cases.segment_reduce.generate import values
from gpucts_cases.segment_reduce.regimes import EXTENTS, LONGEST
from gpucts_reference.formats import FORMATS
from gpucts_reference.segment_reduce import IDENTITIES, offsets_of
from gpucts_reference.segment_reduce.geometry import Array, Segments

FORMS = ("lengths", "offsets", "partial_lengths", "partial_offsets", "both")
BOUNDARY_KINDS = ("exact", "peak", "one_special", "ties")
"""The kinds of values that every run tries at every boundary length."""


@dataclass(frozen=True)
class Recipe:
    """The choices that make a call. Those that are None are drawn from the seed."""

    seed: int
    extent: str = "length"
    """Which of EXTENTS has the given `size`."""
    size: int = 4
    elements: int = 60
    """The other extents grow until there are about this many."""
    rank: int | None = None
    axis: int | None = None
    form: str | None = None
    values: str | None = None
    layout: tuple[str, ...] | None = None
    lengths: tuple[int, ...] | None = None
    values_seed: int | None = None
    """Changes the data and nothing else."""


def _pick(rng: Generator, *choices: str) -> str:
    return choices[rng.integers(len(choices))]


def _factors(rng: Generator, size: int, count: int) -> list[int]:
    """Returns `count` random sizes whose product is `size`."""
    sizes = [1] * count
    if count:
        for prime in (2, 2, 2, 3, 3, 5, 7):
            if size and size % prime == 0:
                sizes[rng.integers(count)] *= prime
                size //= prime
        sizes[rng.integers(count)] *= size
    return sizes


def _geometry(rng: Generator, recipe: Recipe) -> tuple[list[int], Array, list[int]]:
    """Returns the sizes before the reduced axis, the segments' lengths, and the sizes after the axis."""
    before, after = recipe.extent == "rows", recipe.extent == "inner"
    rank = recipe.rank or int(rng.choice([2, 2, 3, 4] if before or after else [1, 1, 2, 2, 3, 4]))
    axis = int(rng.integers(before, rank - after)) if recipe.axis is None else recipe.axis
    sizes = {"length": 1, "count": 1, "inner": 1, "rows": 1, recipe.extent: recipe.size}
    exists = {"length": True, "count": not recipe.lengths, "inner": axis < rank - 1, "rows": axis > 0}
    others = [name for name in EXTENTS if exists[name] and name != recipe.extent]
    room = max(recipe.elements / max(recipe.size, 1), 1)
    for name, share in zip(others, rng.dirichlet(np.ones(len(others))), strict=True):
        sizes[name] = min(round(room**share), LONGEST)
    length, count = sizes["length"], sizes["count"]
    lengths = rng.integers(0, 2 * length + 1, count)
    if recipe.extent == "length":
        lengths = np.where(rng.random(count) < rng.choice([0.5, 1]), length, lengths // 2)
        lengths[0] = length
    elif rng.random() < 0.3:
        lengths = np.maximum(lengths, 1)
    lengths = np.array(recipe.lengths) if recipe.lengths else lengths
    return _factors(rng, sizes["rows"], axis), lengths, _factors(rng, sizes["inner"], rank - 1 - axis)


def _layout(rng: Generator, recipe: Recipe, shape: tuple[int, ...]) -> layouts.Layout:
    if recipe.layout:
        return layouts.make(shape, recipe.layout, rng)
    return layouts.make(shape, [_pick(rng, *layouts.KINDS) for _ in range(rng.choice([0, 0, 1, 1, 2]))], rng)


def _index(rng: Generator, recipe: Recipe, leading: list[int], lengths: Array) -> tuple[Call, int]:
    """Returns the index arguments and the size of the axis. Each row has these lengths in its own order."""
    form = recipe.form or _pick(rng, *FORMS, "lengths", "lengths", "offsets")
    name, dtype = "lengths" if "lengths" in form else "offsets", _pick(rng, "int32", "int64")
    spare = int(rng.integers(1, 4)) if "partial" in form else 0
    rows = rng.permuted(np.broadcast_to(lengths, (*leading, lengths.size)), axis=-1)
    index = rows if name == "lengths" else offsets_of(rows) + rng.integers(0, spare + 1, (*leading, 1))
    layout = _layout(rng, recipe, index.shape)
    if layout and not layout["strides"][-1] and index.shape[-1] > 1:
        if name == "lengths" and (recipe.extent != "length" or lengths.min() == lengths.max()):
            index = np.full_like(index, -(-lengths.sum() // lengths.size))
            lengths = np.full_like(lengths, -(-lengths.sum() // lengths.size))
        elif lengths.any():
            layout = None  # One repeated entry would undo the lengths that the recipe asks for.
    size = int(lengths.sum()) + spare
    call: Call = {name: layouts.conform(index.astype(dtype), layout), "layouts": {name: layout}}
    if form == "both":
        call["lengths"] = np.ascontiguousarray(rows[..., ::-1], dtype)
    if form == "partial_lengths" or rng.random() < 0.3:
        call["unsafe"] = True
    return call, size


def _without_quadratic_cost(data: Array, segments: Segments) -> Array:
    """Replaces zeros and NaNs by 1 where they would make prod's backward pass take minutes.

    That pass walks the whole segment for each zero or NaN in it.
    """
    slow = (data == 0) | np.isnan(data)
    work = segments.add(segments.terms(slow)) @ segments.lengths
    return np.where(slow, 1, data) if work > 200_000 + 4 * data.size else data


def _initial(rng: Generator, call: Call, kind: str) -> float:
    """Draws a value for `initial` that suits this kind of data."""
    initial = float(values.scalars(rng, 1, FORMATS[call["dtype"]], kind not in values.TIGHTLY_CHECKED)[0])
    if kind == "exact" or rng.random() < 0.3:
        is_exact_product = call["reduce"] == "prod" and kind == "exact"
        initial = int(rng.choice([-2, -1, 1, 2] if is_exact_product else [-2, 0, 1, 3]))
    if kind == "ties" and call["data"].size:
        initial = float(rng.choice(call["data"].ravel()))
    return initial


@np.errstate(over="ignore")
def expand(recipe: Recipe, reduce: str, dtype: str, backward: bool) -> Call:
    """Turns a recipe into a call."""
    rng, fmt = np.random.default_rng([recipe.seed, *f"{reduce}{dtype}{backward}".encode()]), FORMATS[dtype]
    leading, lengths, inner = _geometry(rng, recipe)
    index, size = _index(rng, recipe, leading, lengths)
    call: Call = {"reduce": reduce, "dtype": dtype, **index}
    shape, kind = (*leading, size, *inner), recipe.values or _pick(rng, *values.KINDS)

    segments = Segments(shape, calls.offsets(call))
    own = rng if recipe.values_seed is None else np.random.default_rng(recipe.values_seed)
    terms = values.KINDS[kind](own, segments, fmt, reduce)
    # Elements outside every segment get a value that would spoil any result that included them.
    data = segments.as_data(terms, rng.choice([np.nan, *terms[:2]]))
    call["layouts"]["data"] = layout = _layout(rng, recipe, shape)
    repeats_a_term = layout and size > 9 and not layout["strides"][len(leading)]
    if repeats_a_term and kind in values.TIGHTLY_CHECKED and not recipe.layout:
        call["layouts"]["data"] = layout = None  # With one term repeated, these kinds would test little.
    call["data"] = np.ascontiguousarray(layouts.conform(fmt.round(data), layout))

    if leading or rng.random() < 0.3:
        is_negative = rng.integers(2)
        call["axis"] = len(leading) - len(shape) if is_negative else len(leading)
    if rng.random() < 0.4:
        call["initial"] = _initial(rng, call, kind)

    if backward:
        shape = (*leading, lengths.size, *inner)
        call["layouts"]["upstream"] = layout = _layout(rng, recipe, shape)
        upstream = values.scalars(rng, math.prod(shape), fmt, kind not in values.TIGHTLY_CHECKED)
        call["upstream"] = layouts.conform(upstream.reshape(shape), layout)
        if reduce == "prod":
            call["data"] = _without_quadratic_cost(call["data"], segments)
    for name in ("data", calls.index_name(call)):
        if calls.excess_stride(call, name) > calls.max_safe_excess_stride(call, name):
            call["layouts"][name]["strides"][len(leading)] = 0
    call["layouts"] = {name: layout for name, layout in call["layouts"].items() if layout}
    return call


def _recipe(seed: int, elements: int, kinds: tuple[str, ...] | None) -> Recipe:
    rng = np.random.default_rng(seed)
    extent, limit = _pick(rng, *EXTENTS, "length"), min(elements, LONGEST)
    sizes = [rng.integers(0, 7), rng.choice(layouts.boundary_sizes(limit)), limit ** rng.random()]
    size = int(sizes[rng.integers(3)])
    return Recipe(
        seed, extent, max(size, 1 if kinds else 0), elements, values=_pick(rng, *kinds) if kinds else None
    )


def recipes(*elements: int, kinds: tuple[str, ...] | None = None) -> st.SearchStrategy[Recipe]:
    """Draws little more than a seed, because Hypothesis would repeat sizes. shrink.py does the shrinking."""
    return st.builds(_recipe, st.integers(0, 2**48), st.sampled_from(elements), st.just(kinds))


def for_mode(mode: Mode, program: int, seed: int) -> Call:
    """Returns a call whose options and shapes follow from the number `program`, and its data from `seed`."""
    rng = np.random.default_rng(program)
    backward = rng.random() < 0.7 if mode.backward is None else mode.backward
    reduce, dtype = [*product(IDENTITIES, FORMATS)][program % (len(IDENTITIES) * len(FORMATS))]
    make = partial(expand, reduce=reduce, dtype=dtype, backward=backward)
    elements, form = int(rng.choice([12, 100, 3000])), _pick(rng, *FORMS)
    options = ("axis", "unsafe", "initial")
    if mode.captures and not program:
        call = make(replace(PLAIN, rank=1, axis=0, form="lengths", values_seed=seed))
        return without(call, *options)
    call = make(replace(_recipe(program, elements, None), form=form, values_seed=seed))
    if not mode.dynamic_shapes:
        return call
    # The same program on other sizes: only the rank, the options and the index's dtype stay.
    rank, axis, name = call["data"].ndim, calls.axis(call), calls.index_name(call)
    other = make(Recipe(seed, size=2 + seed % 40, elements=8 * elements, rank=rank, axis=axis, form=form))
    other = without(other, *options) | {key: call[key] for key in options if key in call}
    other[name] = other[name].astype(call[name].dtype)
    return other


def often_plain(mode: Mode, program: int, seed: int) -> Call:
    """Like `for_mode`, but every second call has no options, since a user's function may take none."""
    call = for_mode(mode, program, seed)
    rng = np.random.default_rng([program, seed])
    if rng.random() < 0.5:
        return call
    form, rank = _pick(rng, "lengths", "offsets"), int(rng.integers(1, 3))
    recipe = replace(PLAIN, seed=seed, rank=rank, axis=0, form=form, values=None)
    plain = without(
        expand(recipe, call["reduce"], call["dtype"], "upstream" in call), "axis", "unsafe", "initial"
    )
    return plain | {form: plain[form].astype(np.int64)}


def every_choice(mode: Mode) -> Iterator[Call]:
    """Yields each reduction by lengths and by offsets, cycling through dtypes, ranks, layouts and options."""
    forms = [*["lengths"] * 4, "partial_lengths", "partial_offsets", "both", *["offsets"] * 3]
    kinds = ["contiguous", "transposed", "sliced", "offset"]
    for n, (reduce, form) in enumerate(zip(cycle(IDENTITIES), forms)):
        rank, dtype = 1 + n % 3, [*FORMATS][n % len(FORMATS)]
        axis = n // 3 % rank
        backward = n not in (5, 8) if mode.backward is None else mode.backward
        recipe = Recipe(n, size=1, elements=12, rank=rank, axis=axis, form=form, values="ordinary")
        recipe = replace(recipe, lengths=(3, 0, 1, 5, 2), layout=(kinds[n // 2 % len(kinds)],))
        call = without(expand(recipe, reduce, dtype, backward), "initial", "unsafe")
        index = calls.index_name(call)
        call |= {"axis": axis, index: call[index].astype(["int64", "int32"][n // 2 % 2])}
        if n % 2:
            call["initial"] = -0.5
        if "partial" in form or mode.captures:  # validating the lengths would invalidate a graph capture
            call["unsafe"] = True
        yield call
    yield call | {"axis": axis - rank}


PLAIN = Recipe(0, values="exact", layout=("contiguous",))
# One call can hold a segment of every boundary length.
_SHORT = (0, 1, 2, *layouts.boundary_sizes(1025))
_LONG = tuple(layouts.boundary_sizes(8193)[-9:])
_PAIRS = len(FORMATS["float32"].specials) ** 2
_VERY_LONG = tuple(layouts.boundary_sizes(LONGEST)[-9:])


def _for_every_case() -> Iterator[Recipe]:
    for kind in layouts.KINDS[1:]:
        rank = 4 if kind == "free_stride" else 3
        yield Recipe(0, size=1, rank=rank, axis=1, lengths=(2, 0, 3, 1), layout=(kind,), values="ordinary")
    for rank in (1, 2):  # Rank 1 has a kernel of its own.
        yield from (replace(PLAIN, rank=rank, size=2, elements=400, values=kind) for kind in values.KINDS)
        yield from (
            replace(PLAIN, rank=rank, lengths=_SHORT, elements=6, values=kind) for kind in BOUNDARY_KINDS
        )
        yield replace(PLAIN, rank=rank, lengths=_LONG, elements=1)
        yield replace(PLAIN, rank=rank, lengths=(rank + 1,) * _PAIRS, elements=1, values="special_pairs")


def _shared_among_cases() -> Iterator[Recipe]:
    for rank in range(1, 5):
        yield from (replace(PLAIN, rank=rank, axis=axis, values="ordinary") for axis in range(rank))
    yield replace(PLAIN, lengths=_VERY_LONG, elements=1)
    for rank in (1, 2):
        yield from (
            replace(PLAIN, rank=rank, lengths=_LONG, elements=1, values=kind) for kind in BOUNDARY_KINDS[1:]
        )
        yield from (replace(PLAIN, rank=rank, extent=e, size=LONGEST, elements=1) for e in EXTENTS[:2])
    yield from (replace(PLAIN, extent=extent, size=LONGEST, elements=1) for extent in EXTENTS[2:])
    yield from (replace(PLAIN, form=form, rank=rank, size=3) for form, rank in product(FORMS, (1, 3)))
    yield from (
        replace(PLAIN, extent=extent, size=0, form=form) for extent, form in product(EXTENTS, FORMS[:2])
    )
    for kind in layouts.KINDS[1:]:
        yield replace(PLAIN, rank=3, axis=1, lengths=(1,), layout=(kind,), form="lengths")
    for extent, size in product(EXTENTS[1:], [*layouts.boundary_sizes(1025), 2049]):
        yield Recipe(0, extent, size, elements=6 * size, values="ordinary")


def fixed(reduce: str, dtype: str, backward: bool, profile: str) -> Iterator[Call]:
    """Yields the calls that every run makes, whatever its seed.

    In the smoke profile each dtype takes a quarter of the shared recipes. Each recipe still meets every
    reduction and every dtype, forward and backward.
    """
    first = list(IDENTITIES).index(reduce) + list(FORMATS).index(dtype) + (2 if backward else 0)
    shared = list(enumerate(_shared_among_cases()))
    share = shared[first % len(FORMATS) :: len(FORMATS)] if profile == "smoke" else shared
    for seed, recipe in (*enumerate(_for_every_case(), len(shared)), *share):
        yield expand(replace(recipe, seed=seed), reduce, dtype, backward)
