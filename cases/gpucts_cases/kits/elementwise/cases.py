"""The test cases of an elementwise operator.

Its test file adds them with `globals().update(cases(OPERATOR))`.
"""

from collections.abc import Callable, Iterable
from functools import partial

import pytest
from hypothesis import strategies as st

from gpucts.check import Check, Examples
from gpucts.host import Call
from gpucts_cases import layouts
from gpucts_cases.kits import modes
from gpucts_cases.kits.elementwise import attempts, conventions, families, generate, overlap
from gpucts_cases.kits.elementwise.generate import SEEDS
from gpucts_cases.kits.elementwise.operator import Operator
from gpucts_cases.kits.elementwise.subsystem import properties
from gpucts_cases.kits.implementations import torch_only
from gpucts_cases.kits.operators import HUGE
from gpucts_reference.formats import FORMATS

each = pytest.mark.parametrize


def _each_marked(
    parameter: str, values: Iterable[str], for_users_too: Callable[[str], bool]
) -> pytest.MarkDecorator:
    """Like `each`, but the values that are not `for_users_too` concern only torch."""
    return each(parameter, [pytest.param(v, marks=[] if for_users_too(v) else [torch_only]) for v in values])


def _supported_dtypes(check: Check) -> list[str]:
    return [dtype for dtype in FORMATS if dtype not in check.support.cannot]


def cases(operator: Operator) -> dict[str, Callable[..., None]]:
    """Returns the pytest functions that apply to this operator, by name."""
    values, attempted, tiled, overlapping, second_derivative = properties(operator).values()
    second_derivatives = [
        (name, by) for name, function in operator.functions.items() for by in function.second_derivatives
    ]
    several_arguments = len(operator.domains) > 1

    @each("dtype", FORMATS)
    def test_special_pairs(check: Check, dtype: str) -> None:
        """Every combination of special values gives the right result, as does each of `Operator.examples`."""
        check.needs(dtype)
        check(values, fixed=generate.special_points(operator, dtype))

    @each("dtype", ["float32", "float64"])
    @each("family", families.of(operator))
    def test_values(check: Check, family: str, dtype: str) -> None:
        """Results and gradients are within the tolerance that their conditioning allows."""
        check(values, generate.sweeps(operator, dtype, [family]), Examples(3, 45, gpu_nightly=230))

    @each("dtype", ["float16", "bfloat16"])
    def test_rounded_once(check: Check, dtype: str) -> None:
        """A 16-bit result equals a float32 result that was rounded once."""
        check.needs(dtype)
        check(values, generate.sweeps(operator, dtype, [*families.of(operator)]), Examples(4, 60))

    @_each_marked("form", operator.forms, lambda form: form in conventions.FORMS)
    def test_form(check: Check, form: str) -> None:
        """Aliases, methods, in-place forms and `out=` are right in every layout and under broadcasting."""
        fixed = [
            call
            for dtype in _supported_dtypes(check)
            for call in generate.shape_examples(operator, dtype, form)
        ]
        source = st.one_of([generate.any_shape(operator, dtype, form) for dtype in _supported_dtypes(check)])
        if check.profile == "smoke" and form != "function" and several_arguments:
            fixed = fixed[::3]  # all forms share one kernel, which the form "function" tests in full
        check(values, source, Examples(smoke=15, nightly=250), fixed=fixed)

    @each("dtype", FORMATS)
    def test_sizes(check: Check, dtype: str) -> None:
        """Sizes around vector, warp, block and tile widths are right to the last element, aligned or not."""
        check.needs(dtype)
        limit = 4097 if check.profile == "smoke" else 65537
        of_size = partial(generate.of_size, operator, dtype)
        fixed = (of_size(size, "contiguous", 0) for size in [1, 2, *layouts.boundary_sizes(limit)])
        kinds = st.sampled_from(["contiguous", "offset", "sliced"])
        source = st.builds(of_size, layouts.sizes(limit, 1), kinds, SEEDS)
        check(values, source, Examples(smoke=8, nightly=60), fixed=fixed)

    @each("dtype", ["float32", "float64"])
    def test_large_and_strided(check: Check, dtype: str) -> None:
        """Strides and broadcasting work in tensors so large that the kernel splits the work."""
        check(values, fixed=generate.large_examples(operator, dtype))

    @torch_only
    def test_promotion(check: Check) -> None:
        """Arguments of two dtypes are computed in the promoted dtype, whatever the dtype of `out`."""
        if not several_arguments and "out" not in operator.forms:
            pytest.skip("the operator takes one tensor only")
        if several_arguments:
            mixes, scalars = (
                generate.type_mixes(operator, _supported_dtypes(check)),
                [None, *operator.domains],
            )
            mixed = partial(generate.mixed, operator)
            source = st.builds(mixed, st.sampled_from(mixes), st.sampled_from(scalars), SEEDS)
            fixed = (mixed(types, scalar, 0) for types in mixes for scalar in scalars)
            check(values, source, Examples(smoke=20, nightly=600), fixed=fixed)
        if "out" in operator.forms:
            check(values, fixed=[generate.wider_out(operator)])

    @each("dtype", FORMATS)
    def test_many_blocks(check: Check, dtype: str) -> None:
        """Every element of a tensor with millions of them is right."""
        check.needs(dtype)
        on_cpu = 2**20 if check.profile == "smoke" else 2**22
        elements = on_cpu if check.device.backend == "cpu" else 2**24
        check(tiled, fixed=[generate.tiled(operator, dtype, elements)])

    def test_past_32_bit_indices(check: Check) -> None:
        """Every element of a tensor with more than 2³¹ of them is right."""
        check.needs(HUGE)
        if check.profile == "smoke":
            pytest.skip("each tensor takes 8 GiB of GPU memory, so this runs only in the nightly profile")
        check(tiled, fixed=[generate.tiled(operator, "float32", 2**31 + 2**20)])

    @torch_only
    @each("attempt", attempts.invalid(operator))
    def test_invalid(check: Check, attempt: str) -> None:
        """An invalid input raises an exception, and the device still works afterwards."""
        check(attempted, fixed=[generate.attempt(operator, attempt, name) for name in operator.functions])

    @_each_marked("attempt", attempts.optional(operator), attempts.is_derivative)
    def test_refused_or_right(check: Check, attempt: str) -> None:
        """A feature that torch may lack either raises a clear error or gives the right values."""
        make = partial(generate.attempt, operator, attempt)
        source = st.builds(make, st.sampled_from([*operator.functions]), SEEDS)
        check(attempted, source, Examples(smoke=1, nightly=10), fixed=map(make, operator.functions))

    @modes.each
    def test_mode(check: Check, mode: str) -> None:
        """Results and gradients are right in this mode. Meta and fake tensors match eager's metadata."""
        if modes.MODES[mode].backward and not operator.differentiable:
            pytest.skip("the operator has no gradient")
        casts = mode == "autocast" and not check.device.implementations
        dtypes = [*FORMATS] if casts else _supported_dtypes(check)
        make = partial(generate.for_mode, operator, dtypes)
        modes.search(check, values, mode, make, partial(generate.every_choice, operator, dtypes))

    @torch_only
    @modes.each_without_data
    def test_traced_refusal(check: Check, mode: str) -> None:
        """What eager rejects for its shape or dtype is also rejected with meta and fake tensors."""
        check.needs(mode)
        tried = {*attempts.invalid(operator), *attempts.optional(operator)}
        names = [name for name in attempts.BY_SHAPE_OR_TYPE if name in tried]
        calls = [
            generate.attempt(operator, name, function) for name in names for function in operator.functions
        ]
        check(attempted, fixed=[call | {"mode": mode} for call in calls])

    @torch_only
    def test_overlapping_out(check: Check) -> None:
        """An `out` that shares an argument's buffer, in any layout, is rejected or gets right values."""
        check.needs("overlapping out")
        check(overlapping, SEEDS.map(partial(overlap.generate, operator)), Examples(smoke=60, nightly=1000))

    @each("dtype", ["float32", "float64"])
    def test_second_derivatives(check: Check, dtype: str) -> None:
        """Second derivatives are right at moderate points and at the ends of the domains."""
        check.needs("second derivatives")
        for function, by in second_derivatives:

            def make(seed: int | None, function: str = function, by: str = by) -> Call:
                call = generate.for_second_derivatives(operator, dtype, seed)
                return call | {"functions": [function], "again_in": by}

            check(second_derivative, SEEDS.map(make), Examples(smoke=1, nightly=15), fixed=[make(None)])

    found = {name: case for name, case in locals().items() if name.startswith("test_")}
    applies = {
        "test_invalid": attempts.invalid(operator),
        "test_overlapping_out": "out" in operator.forms,
        "test_second_derivatives": second_derivatives,
    }
    return {name: case for name, case in found.items() if applies.get(name, True)}
