"""igamma's coverage goals: the kinds of point that a full run must check."""

import numpy as np

from gpucts_cases.igamma.branches import Branches
from gpucts_reference.formats import Format
from gpucts_reference.igamma import Evaluation
from gpucts_reference.interval import Bools

EXAMPLES = {
    "asymptotic, a below 200": (50, 55),
    "asymptotic, a above 200": (1000, 1020),
    "lower series, prefactor by logarithms": (5, 1),
    "lower series, prefactor by Lanczos": (5, 4),
    "lower series, prefactor by Lanczos for large a": (400, 280),
    "continued fraction, prefactor by logarithms": (5, 12),
    "continued fraction, prefactor by Lanczos": (5, 6),
    "continued fraction, prefactor by Lanczos for large a": (400, 520),
    "upper series, x up to 0.5": (0.125, 0.25),
    "upper series, x above 0.5": (0.5, 0.75),
    "far lower tail": (20, 0.25),
    "far upper tail": (2, 70),
    "a from 1e14, x near a": (1e14, 1e14 + 1e7),
    "subnormal argument": (0.125, 1e-310),
    "special value": (2, np.inf),
}
"""Each coverage goal, with one float64 point (a, x) that meets it."""

# The edges of the error maps' cells. They cover all of float64, most finely where the kernel changes method.
EDGES = (
    5e-324, 2.3e-308, 1e-100, 1.2e-38, 1e-20, 1e-12, 1e-8, 1e-6, 1e-4, 1e-3, 0.01, 0.03, 0.1, 0.3, 0.5,
    1, 1.1, 2, 5, 10, 20, 30, 50, 100, 150, 200, 300, 1e3, 3e3, 1e4, 1e5, 1e6, 1e7, 1e8, 1e10, 1e12, 1e14,
    1e16, 1e20, 4e36, 1e100, 2.5e305, 1.7e308,
)  # fmt: skip


def of_points(at: Evaluation, branch: Branches, number: Format) -> dict[str, Bools]:
    """Returns, for each coverage goal, which of the points meet it."""
    large = (at.a >= 200) | (at.x >= 200)
    prefactors = {
        "logarithms": ~branch.lanczos,
        "Lanczos": branch.lanczos & ~large,
        "Lanczos for large a": branch.lanczos & large,
    }
    sums = {"lower series": branch.lower_series, "continued fraction": branch.continued_fraction}
    tiny = number.smallest_normal
    return {
        "asymptotic, a below 200": branch.asymptotic & (at.a < 200),
        "asymptotic, a above 200": branch.asymptotic & (at.a > 200),
        **{
            f"{kind}, prefactor by {way}": sums[kind] & prefactors[way] for kind in sums for way in prefactors
        },
        "upper series, x up to 0.5": branch.upper_series & (at.x <= 0.5),
        "upper series, x above 0.5": branch.upper_series & (at.x > 0.5),
        "far lower tail": (at.p < 1e-20) & (at.p > tiny),
        "far upper tail": (at.q < 1e-20) & (at.q > tiny) & (at.a > 1),
        "a from 1e14, x near a": branch.asymptotic & (at.a >= 1e14),
        "subnormal argument": at.regular & ((at.a < tiny) | (at.x < tiny)),
        "special value": ~at.regular,
    }
