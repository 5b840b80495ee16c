"""The cases. An operator's test file takes them with `globals().update(cases(OPERATOR))`."""

from collections.abc import Callable
from functools import partial

import pytest
from hypothesis import strategies as st

from gpucts.check import Check, Examples
from gpucts.host import Call
from gpucts_cases import layouts
from gpucts_cases.kits import modes
from gpucts_cases.kits.elementwise import attempts, families, generate, overlap
from gpucts_cases.kits.elementwise.generate import SEEDS
from gpucts_cases.kits.elementwise.operator import Operator
from gpucts_cases.kits.elementwise.subsystem import properties
from gpucts_cases.kits.operators import HUGE
from gpucts_reference.formats import FORMATS

each = pytest.mark.parametrize


def _dtypes(check: Check) -> list[str]:
    return [dtype for dtype in FORMATS if dtype not in check.support.cannot]


def cases(operator: Operator) -> dict[str, Callable[..., None]]:
    values, attempted, tiled, overlapping, second_derivative = properties(operator).values()
    seconds = [
        (name, by) for name, function in operator.functions.items() for by in function.second_derivatives
    ]
    several = len(operator.domains) > 1

    @each("dtype", FORMATS)
    def test_special_pairs(check: Check, dtype: str) -> None:
        """Every combination of special values is right, and so is one point of each regime."""
        check.needs(dtype)
        check(values, fixed=generate.special_points(operator, dtype))

    @each("dtype", ["float32", "float64"])
    @each("family", families.of(operator))
    def test_values(check: Check, family: str, dtype: str) -> None:
        """Results and gradients are within the tolerance that their conditioning allows."""
        check(values, generate.sweeps(operator, dtype, [family]), Examples(3, 45, gpu_nightly=230))

    @each("dtype", ["float16", "bfloat16"])
    def test_rounded_once(check: Check, dtype: str) -> None:
        """A 16-bit result is a float32 one, rounded once."""
        check.needs(dtype)
        check(values, generate.sweeps(operator, dtype, [*families.of(operator)]), Examples(4, 60))

    @each("form", operator.forms)
    def test_form(check: Check, form: str) -> None:
        """Aliases, methods, in-place forms and `out=` are right in every layout and under broadcasting."""
        fixed = [call for dtype in _dtypes(check) for call in generate.shape_examples(operator, dtype, form)]
        source = st.one_of([generate.any_shape(operator, dtype, form) for dtype in _dtypes(check)])
        # All forms share one kernel, so smoke spends its time on the first.
        share = 3 if check.profile == "smoke" and form != "function" and several else 1
        check(values, source, Examples(smoke=15, nightly=250), fixed=fixed[::share])

    @each("dtype", FORMATS)
    def test_sizes(check: Check, dtype: str) -> None:
        """Lengths around vector, warp, block and tile widths are right to the end, aligned or not."""
        check.needs(dtype)
        limit = 4097 if check.profile == "smoke" else 65537
        of_size = partial(generate.of_size, operator, dtype)
        fixed = (of_size(size, "contiguous", 0) for size in [1, 2, *layouts.boundary_sizes(limit)])
        kinds = st.sampled_from(["contiguous", "offset", "sliced"])
        source = st.builds(of_size, layouts.sizes(limit, 1), kinds, SEEDS)
        check(values, source, Examples(smoke=8, nightly=60), fixed=fixed)

    @each("dtype", ["float32", "float64"])
    def test_large_and_strided(check: Check, dtype: str) -> None:
        """Strides and broadcasting still hold where the work is split."""
        check(values, fixed=generate.large_examples(operator, dtype))

    def test_promotion(check: Check) -> None:
        """Arguments of two types are computed in the type that they promote to, whatever that of `out`."""
        if not several and "out" not in operator.forms:
            pytest.skip("the operator takes one tensor only")
        if several:
            mixes, scalars = generate.type_mixes(operator, _dtypes(check)), [None, *operator.domains]
            mixed = partial(generate.mixed, operator)
            source = st.builds(mixed, st.sampled_from(mixes), st.sampled_from(scalars), SEEDS)
            fixed = (mixed(types, scalar, 0) for types in mixes for scalar in scalars)
            check(values, source, Examples(smoke=20, nightly=600), fixed=fixed)
        if "out" in operator.forms:
            check(values, fixed=[generate.wider_out(operator)])

    @each("dtype", FORMATS)
    def test_many_blocks(check: Check, dtype: str) -> None:
        """A tensor of millions of elements is right in every place."""
        check.needs(dtype)
        on_cpu = 2**20 if check.profile == "smoke" else 2**22
        elements = on_cpu if check.device.backend == "cpu" else 2**24
        check(tiled, fixed=[generate.tiled(operator, dtype, elements)])

    def test_past_32_bit_indices(check: Check) -> None:
        """So is one of more than 2³¹ elements."""
        check.needs(HUGE)
        if check.profile == "smoke":
            pytest.skip("each tensor takes 8 GiB of the card's memory, so it runs in the nightly profile")
        check(tiled, fixed=[generate.tiled(operator, "float32", 2**31 + 2**20)])

    @each("attempt", attempts.invalid(operator))
    def test_invalid(check: Check, attempt: str) -> None:
        """An invalid call gets an exception, and the device still works."""
        check(attempted, fixed=[generate.attempt(operator, attempt, name) for name in operator.functions])

    @each("attempt", attempts.optional(operator))
    def test_refused_or_right(check: Check, attempt: str) -> None:
        """A feature that torch may lack is refused cleanly, or gives the right values."""
        make = partial(generate.attempt, operator, attempt)
        source = st.builds(make, st.sampled_from([*operator.functions]), SEEDS)
        check(attempted, source, Examples(smoke=1, nightly=10), fixed=map(make, operator.functions))

    @modes.each
    def test_mode(check: Check, mode: str) -> None:
        """Results and gradients are right, or without data have eager's shape, dtype and strides."""
        if modes.MODES[mode].backward and not operator.differentiable:
            pytest.skip("the operator has no gradient")
        dtypes = [*FORMATS] if mode == "autocast" else _dtypes(check)
        make = partial(generate.for_mode, operator, dtypes)
        modes.search(check, values, mode, make, partial(generate.every_choice, operator, dtypes))

    @modes.each_without_data
    def test_traced_refusal(check: Check, mode: str) -> None:
        """What eager refuses by shape or type alone is refused without data too."""
        check.needs(mode)
        tried = {*attempts.invalid(operator), *attempts.optional(operator)}
        names = [name for name in attempts.BY_SHAPE_OR_TYPE if name in tried]
        calls = [
            generate.attempt(operator, name, function) for name in names for function in operator.functions
        ]
        check(attempted, fixed=[call | {"mode": mode} for call in calls])

    def test_overlapping_out(check: Check) -> None:
        """An `out` in an argument's buffer, in any layout, is refused or gets the right values."""
        check.needs("overlapping out")
        check(overlapping, SEEDS.map(partial(overlap.generate, operator)), Examples(smoke=60, nightly=1000))

    @each("dtype", ["float32", "float64"])
    def test_second_derivatives(check: Check, dtype: str) -> None:
        """They are right at moderate points and at the ends of the domains."""
        check.needs("second derivatives")
        for function, by in seconds:

            def make(seed: int | None, function: str = function, by: str = by) -> Call:
                call = generate.for_second_derivatives(operator, dtype, seed)
                return call | {"functions": [function], "again_in": by}

            check(second_derivative, SEEDS.map(make), Examples(smoke=1, nightly=15), fixed=[make(None)])

    found = {name: case for name, case in locals().items() if name.startswith("test_")}
    applies = {
        "test_invalid": attempts.invalid(operator),
        "test_overlapping_out": "out" in operator.forms,
        "test_second_derivatives": seconds,
    }
    return {name: case for name, case in found.items() if applies.get(name, True)}
