"""Flattens a segmented tensor into one vector of terms, with one piece for each output element."""

import math
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

Array = NDArray[Any]


class Segments:
    """The segments that `offsets`, of shape (*leading, count + 1), cut along the next axis of `shape`.

    "Terms" are the covered elements and "totals" the output elements, both flat with that axis running
    fastest.
    """

    def __init__(self, shape: tuple[int, ...], offsets: Array) -> None:
        axis = offsets.ndim - 1
        if not 0 <= axis < len(shape) or offsets.shape[:-1] != shape[:axis] or not offsets.shape[-1]:
            raise ValueError(f"offsets of shape {offsets.shape} do not fit data of shape {shape}")
        size, inner = shape[axis], shape[axis + 1 :]
        rows = offsets.astype(np.int64).reshape(*shape[:axis], *[1] * len(inner), offsets.shape[-1])
        if (rows < 0).any() or (rows > size).any() or (np.diff(rows) < 0).any():
            raise ValueError(f"offsets must not fall, and must stay between 0 and {size}")
        self._axis_last = (*range(axis), *range(axis + 1, len(shape)), axis)
        self._axis_back = (*range(axis), len(shape) - 1, *range(axis, len(shape) - 1))
        self._data_shape = (*shape[:axis], *inner, size)
        self._output_shape = (*shape[:axis], *inner, offsets.shape[-1] - 1)
        self.lengths = np.broadcast_to(np.diff(rows), self._output_shape).ravel()
        self._filled = self.lengths > 0
        self._starts = (np.cumsum(self.lengths) - self.lengths)[self._filled]
        self._covered = None
        if self.lengths.sum() < math.prod(shape):
            place = np.arange(size)
            self._covered = np.broadcast_to(
                (rows[..., :1] <= place) & (place < rows[..., -1:]), self._data_shape
            )

    def terms(self, data: Array) -> Array:
        moved = data.transpose(self._axis_last)
        return moved.ravel() if self._covered is None else moved[self._covered]

    def totals(self, output: Array) -> Array:
        return output.transpose(self._axis_last).ravel()

    def as_data(self, terms: Array, fill: float = 0) -> Array:
        """The inverse of `terms`, with `fill` where no segment covers the data."""
        moved = terms
        if self._covered is not None:
            moved = np.full(self._data_shape, fill, terms.dtype)
            moved[self._covered] = terms
        return moved.reshape(self._data_shape).transpose(self._axis_back)

    def as_output(self, totals: Array) -> Array:
        return totals.reshape(self._output_shape).transpose(self._axis_back)

    def reduce(self, operation: np.ufunc, terms: Array, empty: float, dtype: DTypeLike = np.float64) -> Array:
        totals = np.full(self.lengths.shape, empty, dtype)
        totals[self._filled] = operation.reduceat(terms, self._starts, dtype=dtype)
        return totals

    def add(self, terms: Array, dtype: DTypeLike = np.float64) -> Array:
        return self.reduce(np.add, terms, 0, dtype) if terms.any() else np.zeros(self.lengths.shape, dtype)

    def spread(self, totals: Array) -> Array:
        """Repeats each segment's total once for each of its terms."""
        return np.repeat(totals, self.lengths)
