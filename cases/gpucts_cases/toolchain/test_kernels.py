"""Kernels built by NVRTC or hiprtc give the right results."""

import pytest

from gpucts.check import Check, Examples
from gpucts_cases.toolchain import generate
from gpucts_cases.toolchain.subsystem import COMPILES, VALUES
from gpucts_cases.toolchain.worker.kernels import C_TYPES, CONSTRUCTS, CONVERSIONS, MATH_FUNCTIONS

GROUPS = {"constructs": CONSTRUCTS, "conversions": CONVERSIONS, "math": MATH_FUNCTIONS}


@pytest.mark.parametrize("kernel", CONSTRUCTS)
def test_construct(check: Check, kernel: str) -> None:
    """Function-local statics and const pointers in templated host-device functions give exact results."""
    check.needs("kernels")
    check(VALUES, fixed=[generate.whole_domain(kernel, dtype) for dtype in C_TYPES])


@pytest.mark.parametrize("kernel", CONVERSIONS)
def test_conversion(check: Check, kernel: str) -> None:
    """Widening a 16-bit value is exact, and narrowing rounds to nearest with ties to even."""
    check.needs("kernels")
    check(VALUES, fixed=generate.every_16_bit_value(kernel))
    if kernel.startswith("to_"):
        check(VALUES, generate.random_points(kernel, "float32"), Examples(smoke=5, nightly=50))


@pytest.mark.parametrize("dtype", C_TYPES)
@pytest.mark.parametrize("kernel", MATH_FUNCTIONS)
def test_math(check: Check, kernel: str, dtype: str) -> None:
    """The device's math function stays within the error that its vendor documents."""
    check.needs("kernels")
    sampled = [generate.points(kernel, dtype, distribution, 0) for distribution in generate.DISTRIBUTIONS]
    fixed = [generate.special_values(kernel, dtype), *sampled]
    check(VALUES, generate.random_points(kernel, dtype), Examples(smoke=3, nightly=120), fixed=fixed)


@pytest.mark.parametrize("group", GROUPS)
@pytest.mark.parametrize("architecture", ["gfx90a", "gfx942"])
def test_compile_only(check: Check, architecture: str, group: str) -> None:
    """Without a GPU, hiprtc turns each kernel into a code object for the architecture asked for."""
    check.needs("compile-only")
    check(COMPILES, fixed=[{"kernel": kernel, "architecture": architecture} for kernel in GROUPS[group]])
