"""P, Q and their gradients in x, point by point."""

import pytest

from gpucts.check import Check, Examples
from gpucts_cases.igamma import generate, points
from gpucts_cases.igamma.subsystem import DIFFERENCES, VALUES
from gpucts_reference.formats import FORMATS

POINTS_PER_CALL = 30_000


@pytest.mark.parametrize("dtype", FORMATS)
def test_special_pairs(check: Check, dtype: str) -> None:
    """Every pair of special values follows the conventions, and one point of each regime is right."""
    check.needs(dtype)
    check(VALUES, fixed=[generate.regime_examples(dtype), *generate.special_pairs(dtype)])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("family", points.FAMILIES)
def test_values(check: Check, family: str, dtype: str) -> None:
    """Results and gradients are within the tolerance that their conditioning allows."""
    calls = generate.sweeps(dtype, [family], POINTS_PER_CALL)
    check(VALUES, calls, Examples(smoke=3, nightly=45, gpu_nightly=230))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_rounded_once(check: Check, dtype: str) -> None:
    """A 16-bit result is a float32 one, rounded once."""
    check.needs(dtype)
    calls = generate.sweeps(dtype, list(points.FAMILIES), POINTS_PER_CALL)
    check(VALUES, calls, Examples(smoke=4, nightly=60))


def test_finite_differences(check: Check) -> None:
    """In float64, the gradient matches the slope of the device's own forward."""
    check(DIFFERENCES, generate.SEEDS.map(generate.for_differences), Examples(smoke=5, nightly=150))
