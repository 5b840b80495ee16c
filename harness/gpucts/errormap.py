"""Bins errors over two inputs, for the pictures in the HTML report."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpucts.record import Axis, ErrorMap
from gpucts_reference.interval import Bools, Floats

_LARGEST_SHOWN = 1e12


@dataclass(frozen=True)
class Plot:
    """Places the elements of one comparison on the map called `name`."""

    name: str
    x_axis: Axis
    x: NDArray[Any]
    y_axis: Axis
    y: NDArray[Any]

    def draw(self, errors: Floats, shown: Bools, excused: Mapping[str, Bools], wrong: Bools) -> ErrorMap:
        rows = len(self.y_axis.edges) - 1
        shown = shown & ~np.isnan(self.x) & ~np.isnan(self.y)
        cells = np.broadcast_to(_bins(self.x_axis, self.x) * rows + _bins(self.y_axis, self.y), errors.shape)
        worst = np.full((len(self.x_axis.edges) - 1) * rows, -1.0)
        np.maximum.at(worst, cells[shown], np.minimum(errors[shown], _LARGEST_SHOWN))

        def keys(numbers: NDArray[Any]) -> list[str]:
            return [f"{number // rows},{number % rows}" for number in np.unique(numbers).tolist()]

        reached = np.flatnonzero(worst >= 0)
        at = np.argmax(np.where(shown, errors, -1)) if reached.size else None
        point = (
            (axis.label, np.broadcast_to(values, errors.shape))
            for axis, values in ((self.x_axis, self.x), (self.y_axis, self.y))
        )
        return ErrorMap(
            self.x_axis,
            self.y_axis,
            errors=dict(zip(keys(reached), worst[reached].round(3).tolist(), strict=True)),
            known={key: defect for defect, where in excused.items() for key in keys(cells[where & shown])},
            failed=keys(cells[wrong & shown]),
            worst_cell="" if at is None else keys(cells.flat[at])[0],
            worst_at=""
            if at is None
            else ", ".join(f"{label} = {float(values.flat[at])!r}" for label, values in point),
        )


def _bins(axis: Axis, values: NDArray[Any]) -> NDArray[np.intp]:
    return np.searchsorted(np.asarray(axis.edges[1:-1]), values, side="right")
