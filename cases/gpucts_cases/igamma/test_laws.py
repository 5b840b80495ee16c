"""Laws, and calls that are refused."""

from functools import partial

import pytest
from hypothesis import strategies as st

from gpucts.check import Check, Examples
from gpucts_cases.igamma import generate, laws, refusals
from gpucts_cases.igamma.subsystem import ATTEMPT, LAWS
from gpucts_reference.formats import FORMATS


@pytest.mark.parametrize("dtype", FORMATS)
@pytest.mark.parametrize("law", laws.LAWS)
def test_law(check: Check, law: str, dtype: str) -> None:
    """P and Q lie in [0, 1], add up to 1, are monotone in a and x, and follow the recurrence in a."""
    check.needs(dtype)
    check(LAWS, generate.SEEDS.map(partial(generate.for_law, law, dtype)), Examples(smoke=3, nightly=40))


@pytest.mark.parametrize("attempt", refusals.INVALID)
def test_invalid(check: Check, attempt: str) -> None:
    """An invalid call gets an exception, and the device still works."""
    check(ATTEMPT, fixed=[generate.attempt(attempt, function) for function in generate.BOTH])


@pytest.mark.parametrize("attempt", refusals.FEATURES)
def test_refused_or_right(check: Check, attempt: str) -> None:
    """A feature that torch may lack is refused cleanly, or gives the right values."""
    source = st.builds(generate.attempt, st.just(attempt), st.sampled_from(generate.BOTH), generate.SEEDS)
    fixed = [generate.attempt(attempt, function) for function in generate.BOTH]
    check(ATTEMPT, source, Examples(smoke=1, nightly=10), fixed=fixed)
