"""The cases of every elementwise operator, and those that compare a device's results with each other."""

from functools import partial

import pytest

from gpucts.check import Check, Examples
from gpucts_cases.igamma import generate, judge
from gpucts_cases.igamma.subsystem import DIFFERENCES, IGAMMA, LAWS
from gpucts_cases.kits.elementwise.cases import cases
from gpucts_cases.kits.elementwise.generate import SEEDS
from gpucts_reference.formats import FORMATS

globals().update(cases(IGAMMA))


@pytest.mark.parametrize("dtype", FORMATS)
@pytest.mark.parametrize("law", judge.LAWS)
def test_law(check: Check, law: str, dtype: str) -> None:
    """P and Q lie in [0, 1], add up to 1, are monotone in a and x, and follow the recurrence in a."""
    check.needs("laws", dtype)
    if law == "complement" and len(check.device.implementations) == 1:
        pytest.skip("P + Q = 1 needs --impl for both igamma and igammac")
    check(LAWS, SEEDS.map(partial(generate.for_law, IGAMMA, law, dtype)), Examples(smoke=3, nightly=40))


def test_finite_differences(check: Check) -> None:
    """In float64, the gradient matches the slope of the device's own forward."""
    check.needs("finite differences")
    check(DIFFERENCES, SEEDS.map(partial(generate.for_differences, IGAMMA)), Examples(smoke=5, nightly=150))
