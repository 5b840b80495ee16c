"""Calls for finite differences, unsupported features, invalid input and very large tensors."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
from hypothesis import strategies as st
from numpy.random import Generator

from gpucts.host import Call
from gpucts_cases.segment_reduce import calls
from gpucts_cases.segment_reduce.generate import values
from gpucts_cases.segment_reduce.generate.valid import PLAIN, Recipe, expand
from gpucts_reference.formats import FORMATS
from gpucts_reference.segment_reduce import IDENTITIES
from gpucts_reference.segment_reduce.geometry import Array

SEEDS = st.integers(0, 2**48)


def _with_step(call: Call, rng: Generator, size: float) -> Call:
    """Adds a step that moves one term of each segment. For max and min it is often the extreme term."""
    reduction = calls.reduction(call)
    segments, step = reduction.segments, np.zeros(reduction.terms.size)
    if call["reduce"] in ("max", "min") and rng.random() < 0.5:
        step[reduction.is_extreme] = size
    else:
        step[values.edge_terms(rng, segments)] = size
    return call | {"step": segments.as_data(step)}


def differences(recipe: Recipe, reduce: str) -> Call:
    call = expand(replace(recipe, layout=PLAIN.layout, values="ordinary"), reduce, "float64", backward=True)
    return _with_step(call, np.random.default_rng(recipe.seed), 2.0**-16)


def feature(seed: int, name: str, reduce: str) -> Call:
    rng, backward = np.random.default_rng(seed), name == "second_derivative"
    recipe = replace(PLAIN, seed=seed, elements=12, size=2, lengths=(2, 1, 3))
    call = expand(recipe, reduce, "float64", backward)
    call.pop("initial", None)
    # Distinct multiples of 6: no ties, and every mean is an integer.
    call["data"] = 6.0 * (rng.permutation(call["data"].size).reshape(call["data"].shape) - 3)
    if backward:
        call["upstream"] = rng.choice([-2.0, 1, 3], call["upstream"].shape)
    dtype = str(rng.choice(["int32", "int64"])) if name == "integer_data" else "float64"
    return _with_step(call, rng, 1) | {"feature": name, "dtype": dtype}


def features(name: str, reduce: str) -> st.SearchStrategy[Call]:
    return SEEDS.map(lambda seed: feature(seed, name, reduce))


def _with_entry(rng: Generator, index: Array, value: int, column: int | None = None) -> Array:
    """Returns `index` with one entry, in a random row, replaced by `value`."""
    place, changed = [rng.integers(size) for size in index.shape], index.copy()
    changed[(*place[:-1], place[-1] if column is None else column)] = value
    return changed


def _moved_between(rng: Generator, lengths: Array, amount: int) -> Array:
    """Moves `amount` from one entry to another, in any row, so that the grand total stays right."""
    flat, (one, other) = lengths.flatten(), rng.choice(lengths.size, 2, replace=False)
    flat[one] -= amount
    flat[other] += amount
    return flat.reshape(lengths.shape)


def _with_wrapping_sum(lengths: Array) -> Array:
    """Prepends three lengths whose sum wraps around to 0 in int64."""
    most = np.iinfo(np.int64).max
    return np.concatenate([np.broadcast_to([most, most, 2], (*lengths.shape[:-1], 3)), lengths], axis=-1)


Corruption = Callable[[Generator, Call, str, Array], Call]
"""Takes a valid call, and its index's name and array. Returns the keys to change; None removes a key."""

CORRUPTIONS: list[Corruption] = [
    lambda rng, call, name, index: {"reduce": str(rng.choice(["", "nonsense", "summ", "m"]))},
    lambda rng, call, name, index: {name: None},
    lambda rng, call, name, index: {name: index.astype(np.float32) + 0.5 * rng.integers(2)},
    lambda rng, call, name, index: {
        name: index[(None,) * (call["data"].ndim - index.ndim + 1)],
        "axis": call["data"].ndim,
    },
    lambda rng, call, name, index: {name: np.array(index.flat[-1])},
    lambda rng, call, name, index: {"data": np.array(1, call["data"].dtype)},
    lambda rng, call, name, index: {"axis": int(rng.integers(-6, 6))},
    lambda rng, call, name, index: {name: index[..., :0]},
    lambda rng, call, name, index: {name: np.concatenate([index, index[:1]])},
    lambda rng, call, name, index: {name: index[:1], "cpu_only": True},
    lambda rng, call, name, index: {name: _with_entry(rng, index, -int(rng.integers(1, 3)), 0)},
    lambda rng, call, name, index: {name: _with_entry(rng, index, int(index.max() + rng.integers(1, 3)), -1)},
    lambda rng, call, name, index: {name: _with_entry(rng, index, int(rng.integers(index.max() + 1)))},
    lambda rng, call, name, index: {name: _moved_between(rng, index, int(rng.integers(1, 5)))},
    lambda rng, call, name, index: {name: _with_entry(rng, index, 2**31 - 1, -1), "cpu_only": True},
    lambda rng, call, name, index: {name: _with_wrapping_sum(index), "cpu_only": True},
    lambda rng, call, name, index: {"index_on_cpu": True},
]

FLAWS = (
    *("unknown_reduction", "no_index", "float_index", "index_rank", "wrong_axis", "leading_dimensions"),
    *("no_offsets", "offsets_outside", "offsets_fall", "negative_length", "lengths_sum"),
    *("lengths_wrap", "index_on_cpu"),
)


def invalid(seed: int, flaw: str, backend: str) -> Call:
    """Corrupts small valid calls at random until one has this flaw."""
    rng = np.random.default_rng(seed)
    while True:
        lengths = tuple(rng.integers(1, 3, rng.integers(2, 4)).tolist())
        form = str(rng.choice(["lengths", "offsets"]))
        recipe = replace(PLAIN, seed=int(rng.integers(2**32)), size=1, elements=3, form=form, lengths=lengths)
        reduce, dtype = (str(rng.choice(list(names))) for names in (IDENTITIES, FORMATS))
        call = expand(recipe, reduce, dtype, backward=False)
        call["data"] = np.ones_like(call["data"])
        for number in rng.permutation(len(CORRUPTIONS)):
            corrupted = (
                call | {"unsafe": None, "layouts": None} | CORRUPTIONS[number](rng, call, form, call[form])
            )
            corrupted = {key: value for key, value in corrupted.items() if value is not None}
            if calls.flaw(corrupted) == flaw and (backend == "cpu" or "cpu_only" not in corrupted):
                return corrupted


def tiled(elements: int, dtype: str) -> Iterator[Call]:
    """Yields calls of more than `elements` elements, made by repeating a tile.

    The tile's size has the odd factor 331, so an index that wraps at a power of two lands on other values.
    """
    shapes = [
        ("sum", 1, 0, "lengths"),
        ("min", 1, 0, "offsets"),
        ("max", 2, 0, "lengths"),
        ("mean", 3, 1, "offsets"),
        ("prod", 2, 1, "lengths"),
    ]
    tile = replace(PLAIN, size=1, elements=12, lengths=(3, 33, 0, 1, 257, 5, 32))
    for reduce, rank, axis, form in shapes:
        kind = "peak" if reduce in ("max", "min") else "exact"
        recipe = replace(tile, rank=rank, axis=axis, form=form, values=kind)
        call = expand(recipe, reduce, dtype, backward=True)
        # An int32 index is enough wherever the axis itself is short enough.
        call[form] = call[form].astype(np.int64 if rank == 1 else np.int32)
        yield call | {"tiles": elements // call["data"].size + 2}
