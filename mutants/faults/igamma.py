"""Faults in igamma and igammac. Most wrap every public way to call the two functions."""

import math
from functools import partial

from planting import fault


def wrap(torch, change):
    """Replaces each result with `change(result, a, x, real, upper)`. `upper` is set for igammac."""
    for suffix in ("", "c"):
        real = getattr(torch, f"igamma{suffix}")

        def broken(a, x, *, out=None, real=real, upper=bool(suffix)):
            changed = change(real(a, x).detach(), a.detach(), x.detach(), real, upper)
            result = real(a, x, out=out)
            result.data.copy_(changed)
            return result

        setattr(torch, f"igamma{suffix}", broken)
        setattr(torch.special, f"gammainc{suffix}", broken)
        setattr(torch.Tensor, f"igamma{suffix}", broken)


def scale_where(torch, factor, condition):
    """Multiplies the smaller of P and Q by `factor`, and adjusts the other so that P + Q stays 1."""
    p, q = torch.igamma, torch.igammac

    def change(result, a, x, real, upper):
        other = (p if upper else q)(a, x)
        moved = torch.where(result <= other, result * factor, result - other * (factor - 1))
        return torch.where(condition(a, x), moved, result)

    wrap(torch, change)


def wrap_gradient(torch, change):
    """Unless x is broadcast, its gradient becomes `change(gradient, a, x, upstream, upper)`."""
    for name in ("igamma", "igammac"):
        real = getattr(torch, name)

        def broken(a, x, *, real=real, upper=name == "igammac", **options):
            result = real(a, x, **options)
            if result.requires_grad and x.shape == result.shape and not a.requires_grad:
                result.grad_fn.register_hook(
                    lambda found, upstream: (None, change(found[1], a, x.detach(), upstream[0], upper))
                )
            return result

        setattr(torch, name, broken)


# One branch, or the boundary between two


@fault()
def continued_fraction_stops_early(torch):
    """The convergence test uses 1e-13, which shows only where the fraction is slowest."""
    scale_where(torch, 1 + 1e-13, lambda a, x: (x > 1.2) & (x < 1.6) & (a < x) & (a > 0.01))


@fault()
def no_branch_takes_a_of_200(torch):
    """`a < 200` and `a > 200` leave a gap, and the result keeps its initial 0."""
    wrap(torch, lambda result, a, x, *_: result.masked_fill((a == 200) & ((x - a).abs() < 60), 0))


@fault()
def wrong_digit_in_lanczos_table(torch):
    scale_where(torch, 1 + 2e-13, lambda a, x: ((a - x).abs() <= 0.4 * a) & (a > 2) & (a < 20))


@fault()
def static_table_reads_as_zeros(torch):
    """Mimics a ROCm compiler that lost function-local tables, so the large-a branch keeps only erfc."""

    def change(result, a, x, real, upper):
        a, x = a.double(), x.double()
        depth = (x - a - a * (x / a).log()).clamp(min=0).sqrt() * (x - a).sign()
        leading = torch.erfc(depth if upper else -depth) / 2
        return torch.where((a > 200) & (a < 1e9) & ((x - a).abs() < 4.5 * a.sqrt()), leading, result)

    wrap(torch, change)


@fault()
def shortcut_for_a_of_one(torch):
    """P(1, x) = 1 − exp(−x), without expm1."""
    wrap(torch, lambda r, a, x, _, upper: r if upper else torch.where((a == 1) & (x > 0), 1 - (-x).exp(), r))


@fault()
def huge_a_taken_for_normal(torch):
    """Above a = 1e12 it uses the normal approximation, whose error falls only as 1/√a."""

    def change(result, a, x, real, upper):
        a, x = a.double(), x.double()
        normal = torch.erfc((x - a) / (2 * a).sqrt() * (1 if upper else -1)) / 2
        return torch.where((a > 1e12) & (a < 1e15) & ((x - a).abs() < 4 * a.sqrt()), normal, result)

    wrap(torch, change)


# Precision and range


@fault()
def upper_tail_by_subtraction(torch):
    lower = torch.igamma
    wrap(
        torch,
        lambda result, a, x, real, upper: torch.where(x > 30, 1 - lower(a, x), result) if upper else result,
    )


@fault()
def float32_underflow_limit_in_float64(torch):
    wrap(torch, lambda result, *_: result.masked_fill(result.double() < 1e-38, 0))


@fault()
def subnormal_x_flushed(torch):
    def change(result, a, x, real, upper):
        return (
            real(a, x.masked_fill(x.abs() < torch.finfo(x.dtype).tiny, 0))
            if x.is_floating_point()
            else result
        )

    wrap(torch, change)


@fault()
def bfloat16_truncated(torch):
    """The float32 result is cut to bfloat16, not rounded."""

    def change(result, a, x, real, upper):
        if result.dtype != torch.bfloat16:
            return result
        return (real(a.float(), x.float()).view(torch.int32) & -65536).view(torch.float32)

    wrap(torch, change)


@fault()
def promoted_to_type_of_a(torch):
    wrap(
        torch,
        lambda r, a, x, real, _: (
            real(a, x.float()) if (a.dtype, x.dtype) == (torch.float32, torch.float64) else r
        ),
    )


# Special values


@fault()
def negative_zero_is_negative(torch):
    wrap(torch, lambda result, a, x, *_: result.masked_fill((x == 0) & x.signbit(), math.nan))


@fault()
def both_infinite_gives_a_number(torch):
    wrap(torch, lambda result, a, x, _, upper: result.masked_fill((a == math.inf) & (x == math.inf), upper))


# On inputs that a known defect covers, but worse than it allows. Its own reproducer is not affected.


@fault()
def even_shorter_pi(torch):
    """Part of the large-a branch uses 3.141592, with eight times the error of the known float32 π."""

    def change(result, a, x, real, upper):
        a, x = a.double(), x.double()
        correction = (a * x.log() - x - (a + 1).lgamma()).exp() / 3 * (-1 if upper else 1)
        return torch.where(
            (a > 100) & (a < 200) & ((x - a).abs() < 0.29 * a), result + 1.2e-7 * correction, result
        )

    wrap(torch, lambda result, *rest: change(result, *rest) if result.dtype == torch.float64 else result)


@fault()
def long_series_overshoots(torch):
    """Where the series is known to stop too early, it comes out a little too large instead."""
    scale_where(torch, 1.001, lambda a, x: (a > 1e6) & (a < 5e6) & (a - x > 4.6 * a.sqrt()))


@fault()
def tiny_a_loses_more_of_q(torch):
    """ln Γ(1 + a) is off by two more ulps."""

    def change(result, a, x, real, upper):
        inside = (a > 0) & (a < 1e-4) & (x > 0.01) & (x <= 0.5) & (upper and result.dtype == torch.float32)
        return torch.where(inside, result + 2.4e-7, result)

    wrap(torch, change)


@fault()
def swallowed_nan_is_a_half(torch):
    wrap(
        torch,
        lambda result, a, x, *_: result.masked_fill(
            a.isnan() & (x == 0) & (result.dtype == torch.float64), 0.5
        ),
    )


@fault()
def gradient_cancels_in_float32(torch):
    """Where float64's gradient is known to cancel, ln Γ(a) has only float32's precision."""

    def change(gradient, a, x, upstream, upper):
        drift = (a.double().lgamma() - a.double().lgamma().float()).exp().to(gradient.dtype)
        return torch.where((a > 100) & (a < 1e4), gradient * drift, gradient)

    wrap_gradient(torch, change)


# Gradients


@fault()
def gradient_of_q_ignores_sign_of_upstream(torch):
    wrap_gradient(torch, lambda gradient, a, x, upstream, upper: -gradient.abs() if upper else gradient)


@fault()
def gradient_clamps_x(torch):
    """x is clamped to at least 1e-12, to avoid the logarithm of zero."""
    wrap_gradient(
        torch,
        lambda g, a, x, *_: torch.where((x > 0) & (x < 1e-12), g * (1e-12 / x) ** (a - 1), g).to(g.dtype),
    )


@fault()
def upstream_read_as_contiguous(torch):
    def change(gradient, a, x, upstream, upper):
        order = sorted(range(upstream.ndim), key=lambda axis: -upstream.stride(axis))
        stored = upstream.permute(order).reshape(upstream.shape)
        return torch.where((stored == upstream) | (upstream == 0), gradient, gradient / upstream * stored)

    wrap_gradient(torch, change)


# Layouts and sizes


@fault()
def last_of_a_block_and_one_skipped(torch):
    def change(result, *_):
        if result.numel() > 1024 and result.numel() % 1024 == 1 and result.is_contiguous():
            result.view(-1)[-1] = 0
        return result

    wrap(torch, change)


@fault()
def grid_covers_a_million_elements(torch):
    """The grid is capped, and there is no grid-stride loop."""

    def change(result, *_):
        if result.is_contiguous():
            result.view(-1)[2**20 :] = 0
        return result

    wrap(torch, change)


@fault()
def misaligned_x_read_from_aligned_address(torch):
    def change(result, a, x, real, upper):
        start = x.storage_offset()
        return real(a, x.as_strided(x.shape, x.stride(), start - start % 4)) if x.numel() >= 64 else result

    wrap(torch, change)


@fault()
def scalar_x_swaps_the_arguments(torch):
    """The fast path for a scalar treats the function as commutative."""
    wrap(torch, lambda result, a, x, real, _: real(x, a) if x.ndim == 0 and a.ndim else result)


# Call forms and side effects


@fault()
def in_place_q_computes_p(torch):
    torch.Tensor.igammac_ = torch.Tensor.igamma_


@fault()
def strided_out_written_densely(torch):
    real = torch.special.gammaincc

    def broken(a, x, *, out=None):
        if out is not None and not out.is_contiguous():
            out.as_strided((out.numel(),), (1,)).copy_(real(a, x).reshape(-1))
            return out
        return real(a, x, out=out)

    torch.special.gammaincc = broken


@fault()
def out_cleared_before_x_is_read(torch):
    real = torch.igamma
    torch.igamma = lambda a, x, *, out=None: real(a, x, out=out if out is None or out is a else out.zero_())


@fault()
def mutable_pointer_to_float16_x(torch):
    def change(result, a, x, *_):
        if x.dtype == torch.float16:
            x.data_ptr()
        return result

    wrap(torch, change)


@fault()
def last_bit_varies_between_runs(torch):
    def change(result, *_):
        nudge = (torch.rand(result.shape) < 0.01) & (result > 0.1) & (result < 0.9)
        return torch.where(nudge, result.nextafter(torch.ones_like(result)), result)

    wrap(torch, lambda result, *_: change(result) if result.dtype == torch.float64 else result)


@fault()
def deterministic_kernel_is_imprecise(torch):
    scale_where(torch, 1.001, lambda a, x: (a > 3) & torch.are_deterministic_algorithms_enabled())


@fault()
def default_kernel_skips_the_end_of_a_large_tensor(torch):
    def change(result, *_):
        if result.numel() > 2**19 and not torch.are_deterministic_algorithms_enabled():
            result[-1] = 0
        return result

    wrap(torch, change)


@fault()
def overlap_met_by_an_internal_assert(torch):
    real = torch.igamma

    def broken(a, x, **options):
        try:
            return real(a, x, **options)
        except RuntimeError as error:
            if "memory location" in str(error):
                raise RuntimeError("false INTERNAL ASSERT FAILED at MemoryOverlap.cpp:41") from None
            raise

    torch.igamma = broken


@fault()
def derivative_in_a_is_silently_zero(torch):
    real = torch.igamma

    def broken(a, x, **options):
        wanted = torch.is_tensor(a) and a.requires_grad
        return real(a.detach(), x) + 0 * a if wanted else real(a, x, **options)

    torch.igamma = broken


@fault(device="cuda")
def launched_on_the_default_stream(torch):
    def on_default_stream(real, a, x, **options):
        if not x.is_cuda:
            return real(a, x, **options)
        with torch.cuda.stream(torch.cuda.default_stream()):
            return real(a, x, **options)

    torch.igammac = partial(on_default_stream, torch.igammac)


# Narrow triggers


@fault()
def half_integer_shortcut_is_imprecise(torch):
    scale_where(torch, 1 + 1e-9, lambda a, x: a == 0.5)


@fault()
def integer_a_uses_a_short_factorial_table(torch):
    scale_where(torch, 1.001, lambda a, x: (a == 13) & (x > 1))


@fault()
def x_equal_to_a_takes_no_correction(torch):
    wrap(torch, lambda result, a, x, *_: result.masked_fill((a == x) & (a > 1e3) & (a < 1e5), 0.5))


@fault()
def thin_band_beside_the_asymptotic_branch(torch):
    scale_where(torch, 1.001, lambda a, x: (a > 20) & (a < 200) & ((x / a - 1.3).abs() < 1e-3))


@fault()
def deep_tail_flushed_early(torch):
    wrap(torch, lambda result, a, x, real, upper: result.masked_fill(upper & (result < 1e-290), 0))


@fault()
def x_of_1_1_falls_between_branches(torch):
    wrap(torch, lambda result, a, x, *_: result.masked_fill((x == 1.1) & (a < 1) & (a > 0), 0))


@fault()
def a_past_2_to_the_31_cast_to_int(torch):
    scale_where(torch, 1.0001, lambda a, x: (a > 2**31) & (a < 2**32))


@fault()
def a_between_1_and_1_01_loses_digits(torch):
    scale_where(torch, 1 + 1e-11, lambda a, x: (a > 1) & (a < 1.01) & (x < 0.5))


@fault()
def rank_4_permuted_x_read_in_memory_order(torch):
    def change(result, a, x, real, upper):
        if x.ndim < 4 or x.is_contiguous() or x.shape != result.shape:
            return result
        return real(a, x.permute(sorted(range(x.ndim), key=x.stride, reverse=True)).reshape(x.shape))

    wrap(torch, change)


@fault()
def gradient_zero_for_a_below_one_near_zero(torch):
    wrap_gradient(torch, lambda gradient, a, x, *_: gradient.masked_fill((a < 1) & (a > 0) & (x == 0), 0))


@fault()
def gradient_a_few_hundred_ulp_off(torch):
    wrap_gradient(torch, lambda gradient, a, x, *_: gradient.where((a > 3) | (x > 3), gradient * (1 + 1e-13)))
