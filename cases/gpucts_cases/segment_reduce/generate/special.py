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
    """Moves one term of each segment: half of the time an extreme one, which max or min can feel."""
    reduction = calls.reduction(call)
    segments, step = reduction.segments, np.zeros(reduction.terms.size)
    if call["reduce"] in ("max", "min") and rng.random() < 0.5:
        step[reduction.winners] = size
    else:
        step[values.edge(rng, segments)] = size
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


def _set(rng: Generator, index: Array, value: int, column: int | None = None) -> Array:
    """`index` with one entry replaced, in any row."""
    place, changed = [rng.integers(size) for size in index.shape], index.copy()
    changed[(*place[:-1], place[-1] if column is None else column)] = value
    return changed


def _moved_between(rng: Generator, lengths: Array, amount: int) -> Array:
    """Takes from one entry and gives to another, in its row or not, so that the grand total stays right."""
    flat, (one, other) = lengths.flatten(), rng.choice(lengths.size, 2, replace=False)
    flat[one] -= amount
    flat[other] += amount
    return flat.reshape(lengths.shape)


def _wrapping(lengths: Array) -> Array:
    most = np.iinfo(np.int64).max
    return np.concatenate([np.broadcast_to([most, most, 2], (*lengths.shape[:-1], 3)), lengths], axis=-1)


Spoil = Callable[[Generator, Call, str, Array], Call]

SPOILERS: list[Spoil] = [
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
    lambda rng, call, name, index: {name: _set(rng, index, -int(rng.integers(1, 3)), 0)},
    lambda rng, call, name, index: {name: _set(rng, index, int(index.max() + rng.integers(1, 3)), -1)},
    lambda rng, call, name, index: {name: _set(rng, index, int(rng.integers(index.max() + 1)))},
    lambda rng, call, name, index: {name: _moved_between(rng, index, int(rng.integers(1, 5)))},
    lambda rng, call, name, index: {name: _set(rng, index, 2**31 - 1, -1), "cpu_only": True},
    lambda rng, call, name, index: {name: _wrapping(index), "cpu_only": True},
    lambda rng, call, name, index: {"index_on_cpu": True},
]

FLAWS = (
    *("unknown_reduction", "no_index", "float_index", "index_rank", "wrong_axis", "leading_dimensions"),
    *("no_offsets", "offsets_outside", "offsets_fall", "negative_length", "lengths_sum"),
    *("lengths_wrap", "index_on_cpu"),
)


def invalid(seed: int, flaw: str, backend: str) -> Call:
    """Spoils small valid calls at random until one has this flaw."""
    rng = np.random.default_rng(seed)
    while True:
        lengths = tuple(rng.integers(1, 3, rng.integers(2, 4)).tolist())
        form = str(rng.choice(["lengths", "offsets"]))
        recipe = replace(PLAIN, seed=int(rng.integers(2**32)), size=1, elements=3, form=form, lengths=lengths)
        reduce, dtype = (str(rng.choice(list(names))) for names in (IDENTITIES, FORMATS))
        call = expand(recipe, reduce, dtype, backward=False)
        call["data"] = np.ones_like(call["data"])
        for number in rng.permutation(len(SPOILERS)):
            spoilt = call | {"unsafe": None, "layouts": None} | SPOILERS[number](rng, call, form, call[form])
            spoilt = {key: value for key, value in spoilt.items() if value is not None}
            if calls.flaw(spoilt) == flaw and (backend == "cpu" or "cpu_only" not in spoilt):
                return spoilt


def tiled(elements: int, dtype: str) -> Iterator[Call]:
    """More than `elements` elements, by repeating a tile whose size has the odd factor 331.

    An index that wraps at a power of two therefore lands on other values.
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
