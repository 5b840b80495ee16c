"""Every way to call the two functions gives the same results, repeatably, and touches nothing else."""

import pytest
from hypothesis import strategies as st

from gpucts.check import Check, Examples
from gpucts_cases import layouts
from gpucts_cases.igamma import calls, generate
from gpucts_cases.igamma.subsystem import TILED, VALUES
from gpucts_reference.formats import FORMATS


def _dtypes(check: Check) -> list[str]:
    return [dtype for dtype in FORMATS if dtype not in check.support.cannot]


@pytest.mark.parametrize("form", calls.FORMS)
def test_form(check: Check, form: str) -> None:
    """Aliases, methods, in-place forms and `out=` are right in every layout and under broadcasting."""
    fixed = [call for dtype in _dtypes(check) for call in generate.shape_examples(dtype, form)]
    source = st.one_of([generate.any_shape(dtype, form) for dtype in _dtypes(check)])
    # All forms share one kernel, so smoke spends its time on the first.
    share = 3 if check.profile == "smoke" and form != "function" else 1
    check(VALUES, source, Examples(smoke=15, nightly=250), fixed=fixed[::share])


@pytest.mark.parametrize("dtype", FORMATS)
def test_sizes(check: Check, dtype: str) -> None:
    """Lengths around vector, warp, block and tile widths are right to the last element, aligned or not."""
    check.needs(dtype)
    limit = 4097 if check.profile == "smoke" else 65537
    fixed = (
        generate.of_size(dtype, size, "contiguous", 0) for size in [1, 2, *layouts.boundary_sizes(limit)]
    )
    kinds = st.sampled_from(["contiguous", "offset", "sliced"])
    source = st.builds(generate.of_size, st.just(dtype), layouts.sizes(limit, 1), kinds, generate.SEEDS)
    check(VALUES, source, Examples(smoke=8, nightly=60), fixed=fixed)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_large_and_strided(check: Check, dtype: str) -> None:
    """Strides and broadcasting still hold where the work is split."""
    check(VALUES, fixed=generate.large_examples(dtype))


def test_promotion(check: Check) -> None:
    """Arguments of two types are computed in the type that they promote to."""
    pairs = generate.type_pairs(_dtypes(check))
    fixed = [generate.mixed(pair, scalar, 0) for pair in pairs for scalar in (None, "a", "x")]
    source = st.builds(
        generate.mixed, st.sampled_from(pairs), st.sampled_from([None, "a", "x"]), generate.SEEDS
    )
    check(VALUES, source, Examples(smoke=20, nightly=600), fixed=[*fixed, generate.wider_out(0)])


@pytest.mark.parametrize("dtype", FORMATS)
def test_many_blocks(check: Check, dtype: str) -> None:
    """A tensor of millions of elements is right in every place."""
    check.needs(dtype)
    on_cpu = 2**20 if check.profile == "smoke" else 2**22
    check(TILED, fixed=[generate.tiled(dtype, on_cpu if check.device.backend == "cpu" else 2**24)])


def test_past_32_bit_indices(check: Check) -> None:
    """So is one of more than 2³¹ elements."""
    check.needs("past 2^31 elements")
    if check.profile == "smoke":
        pytest.skip("it takes 26 GB of the card's memory, so it runs in the nightly profile only")
    check(TILED, fixed=[generate.tiled("float32", 2**31 + 2**20)])
