"""Works out which method torch's kernel uses at each point.

Only known defects and coverage goals depend on this. No tolerance does.
"""

from dataclasses import dataclass

import numpy as np

from gpucts_reference.formats import Format
from gpucts_reference.igamma import Evaluation
from gpucts_reference.interval import Bools


@dataclass(frozen=True)
class Branches:
    """Which points take each branch. At a regular point, exactly one of the first four holds."""

    asymptotic: Bools
    lower_series: Bools
    upper_series: Bools
    continued_fraction: Bools
    lanczos: Bools
    """The prefactor comes from Lanczos's sum, not from logarithms."""


def branches(at: Evaluation, number: Format) -> dict[str, Branches]:
    """Returns the branches of "P" and "Q". The thresholds are evaluated in the kernel's own precision."""
    a, x = at.a, at.x
    with np.errstate(all="ignore"):
        narrow_a, narrow_x = a.astype(number.accumulator.carrier), x.astype(number.accumulator.carrier)
        gap = np.abs(narrow_x - narrow_a)
        asymptotic_width = np.where(a < 200, narrow_a.dtype.type(0.3), 4.5 / np.sqrt(narrow_a))
        asymptotic = at.regular & (a > 20) & (a != 200) & (gap / narrow_a < asymptotic_width)
        not_asymptotic = at.regular & ~asymptotic
        lanczos = not_asymptotic & (gap <= 0.4 * a)
        lower_in_q = np.where(x > 1.1, x < a, np.where(x <= 0.5, -0.4 / np.log(x), 1.1 * x) < a)
    lower_in_p = (x <= 1) | (x <= a) | lower_in_q
    return {
        function: Branches(
            asymptotic=asymptotic,
            lower_series=not_asymptotic & lower,
            upper_series=not_asymptotic & ~lower & (x <= 1.1),
            continued_fraction=not_asymptotic & ~lower & (x > 1.1),
            lanczos=lanczos,
        )
        for function, lower in (("P", lower_in_p), ("Q", lower_in_q))
    }
