"""Valid inputs: results and gradients are right and repeatable, and the inputs stay unchanged."""

from functools import partial

import pytest

from gpucts.check import Check, Examples
from gpucts_cases.kits.operators import HUGE
from gpucts_cases.segment_reduce.generate import special, valid, values
from gpucts_cases.segment_reduce.subsystem import DIFFERENCES, REDUCTION, TILED
from gpucts_reference.formats import FORMATS
from gpucts_reference.segment_reduce import IDENTITIES

each_reduction = pytest.mark.parametrize("reduce", IDENTITIES)
each_dtype = pytest.mark.parametrize("dtype", FORMATS)

MIXED = valid.recipes(12, 100, 1000, 5000)
LARGE = valid.recipes(500_000, kinds=(*values.TIGHTLY_CHECKED, "one_special"))


def search(check: Check, reduce: str, dtype: str, backward: bool, large: Examples) -> None:
    expand = partial(valid.expand, reduce=reduce, dtype=dtype, backward=backward)
    fixed = valid.fixed(reduce, dtype, backward, check.profile)
    if check.profile == "smoke" and check.device.backend != "cpu":
        # Repetitions wait for the GPU, which all processes share, so only every fourth input is repeated.
        fixed = (call | {"once": True} if number % 4 else call for number, call in enumerate(fixed))
    check(REDUCTION, MIXED.map(expand), Examples(15, 300, 150), fixed=fixed)
    if check.profile == "nightly":
        check(REDUCTION, LARGE.map(expand), large)


@each_dtype
@each_reduction
def test_forward(check: Check, reduce: str, dtype: str) -> None:
    """Each segment's result is one that some order of evaluation gives."""
    on_gpu = {"prod": 60, "sum": 110, "mean": 110}.get(reduce, 200)  # about the same time for each
    search(check, reduce, dtype, backward=False, large=Examples(0, 8, on_gpu))


@each_dtype
@each_reduction
def test_backward(check: Check, reduce: str, dtype: str) -> None:
    """Each element gets the upstream gradient times the analytic derivative."""
    search(check, reduce, dtype, backward=True, large=Examples(0, 4, 12))


@each_reduction
def test_finite_differences(check: Check, reduce: str) -> None:
    """In float64, at smooth points, the gradient predicts the change of the device's own result."""
    calls = valid.recipes(12, 100, 1000, kinds=("ordinary",)).map(lambda r: special.differences(r, reduce))
    check(DIFFERENCES, calls, Examples(20, 300))


def test_tiled(check: Check) -> None:
    """A tensor of millions of elements, made by repeating one tile, gives that tile's results throughout."""
    check(TILED, fixed=special.tiled(2**21 if check.profile == "smoke" else 2**25, "float32"))


def test_past_int32(check: Check) -> None:
    """A tensor of more than 2^31 elements is indexed without overflow."""
    check.needs(HUGE)
    if check.profile == "smoke":
        pytest.skip("this needs 12 GiB of GPU memory, so it runs only in the nightly profile")
    check(TILED, fixed=special.tiled(2**31 + 2**20, "bfloat16"))
