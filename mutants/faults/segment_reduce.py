"""Planted faults in torch.segment_reduce.

Each gets the call as `c`, and corrupts its arguments or results.
"""

import itertools
import math
from types import SimpleNamespace

from planting import fault


class Call(SimpleNamespace):
    """The arguments of one call. `real()` runs the real operator on them."""

    def real(self, **changes):
        c = vars(self) | changes
        options = {name: c[name] for name in ("lengths", "offsets", "axis", "unsafe", "initial")}
        return self.operator(c["data"], c["reduce"], **options)

    @property
    def index(self):
        return self.lengths if self.offsets is None else self.offsets

    @property
    def dim(self):
        return self.index.ndim - 1

    @property
    def bounds(self):
        if self.offsets is not None:
            return self.offsets.long()
        return self.torch.nn.functional.pad(self.lengths.cumsum(-1), (1, 0))

    @property
    def counts(self):
        """The segments' lengths, shaped to broadcast with the output."""
        return self.bounds.diff()[(..., *[None] * (self.data.ndim - self.dim - 1))]

    @property
    def inner(self):
        return math.prod(self.data.shape[self.dim + 1 :])

    def without_last_terms(self):
        """The result if each segment stopped one term early."""
        starts, ends = self.bounds[..., :-1], self.bounds[..., 1:]
        pairs = self.torch.stack([starts, (ends - 1).maximum(starts)], -1).flatten(-2)
        both = self.real(lengths=None, offsets=pairs, data=self.data.detach())
        return both[(*[slice(None)] * self.dim, slice(None, None, 2))]


def arguments(device="cpu"):
    """Declares a fault `broken(c)` that replaces the whole operator."""

    def plant(broken):
        def patch(torch):
            operator = torch.segment_reduce

            def planted(data, reduce, **options):
                defaults = {"lengths": None, "offsets": None, "axis": 0, "unsafe": False, "initial": None}
                c = Call(torch=torch, operator=operator, data=data, reduce=reduce, **defaults | options)
                # Invalid inputs go to the real operator, or a fault that crashes on one would look caught.
                misshapen = c.index is None or not c.index.ndim or c.index.shape[:-1] != data.shape[: c.dim]
                return c.real() if misshapen else broken(c)

            torch.segment_reduce = planted

        return fault(device=device)(patch)

    return plant


def result(spoil):
    """Declares a fault `spoil(c, output)` that returns a wrong output, or None. Autograd does not see it."""

    def broken(c):
        output = c.real()
        with c.torch.no_grad():
            spoilt = spoil(c, output) if output.numel() else None
        if spoilt is None:
            return output
        output = output.clone()
        output.data.copy_(spoilt)
        return output

    return arguments()(broken)


def gradient(spoil):
    """Declares a fault `spoil(c, grad)` that returns a wrong gradient, or None. It may read `c.upstream`."""

    def broken(c):
        if not c.data.requires_grad:
            return c.real()
        data = c.data.view_as(c.data)
        output = c.real(data=data)
        output.register_hook(lambda upstream: setattr(c, "upstream", upstream))
        data.register_hook(lambda grad: spoil(c, grad) if grad.numel() else None)
        return output

    return arguments()(broken)


def backward_with(c, upstream):
    with c.torch.enable_grad():
        data = c.data.detach().requires_grad_()
        return c.torch.autograd.grad(c.real(data=data), data, upstream)[0]


# Boundaries


@result
def warp_tail_dropped(c, output):
    if c.reduce == "sum" and c.data.dtype == c.torch.float32:
        return output.where(c.counts != 33, c.without_last_terms())
    return None


@result
def wavefront_last_lane_ignored_by_min(c, output):
    return output.where(c.counts != 64, c.without_last_terms()) if c.reduce == "min" else None


@result
def tile_tail_dropped_in_rank_1(c, output):
    return output.where(c.counts != 4097, c.without_last_terms()) if c.data.ndim == 1 else None


@result
def length_held_in_16_bits(c, output):
    return (
        output * c.counts / (c.counts & 0xFFFF).clamp(min=1)
        if c.reduce == "mean" and c.counts.max() > 0xFFFF
        else None
    )


@result
def last_block_of_257_segments_not_launched(c, output):
    if output.shape[c.dim] == 257 and c.data.dtype == c.torch.float64:
        return output.index_fill(c.dim, c.torch.tensor([256]), 0)
    return None


@result
def inner_size_129_loses_a_lane(c, output):
    if c.inner == 129 and c.reduce == "prod":
        return output.flatten(c.dim + 1).index_fill(-1, c.torch.tensor([128]), 1).view_as(output)
    return None


@result
def grid_capped_at_65535_rows(c, output):
    if math.prod(output.shape[: c.dim]) > 65535:
        return output.flatten(0, c.dim - 1).index_fill(0, c.torch.tensor([65535]), 0).view_as(output)
    return None


@arguments()
def flat_index_wraps_at_2_to_the_20(c):
    if c.data.numel() <= 2**20:
        return c.real()
    return c.real(data=c.data.ravel()[c.torch.arange(c.data.numel()) % 2**20].view_as(c.data))


# Layouts, index forms and ranks


@arguments()
def storage_offset_ignored_when_misaligned(c):
    start = c.data.storage_offset()
    return c.real(data=c.data.as_strided(c.data.shape, c.data.stride(), start - start % 4))


@arguments()
def transposed_rank_3_taken_for_contiguous(c):
    order = sorted(range(c.data.ndim), key=lambda dim: -c.data.stride(dim))
    dense = c.data.ndim == 3 and c.data.permute(order).is_contiguous()
    return c.real(data=c.data.permute(order).reshape(c.data.shape)) if dense else c.real()


@arguments()
def sliced_int32_offsets_read_densely(c):
    if (
        c.offsets is None
        or c.offsets.dtype != c.torch.int32
        or c.offsets.ndim != 1
        or c.offsets.stride(0) < 2
    ):
        return c.real()
    return c.real(offsets=c.offsets.as_strided(c.offsets.shape, (1,)).cummax(0).values)


@arguments()
def first_offset_assumed_zero(c):
    if c.offsets is None:
        return c.real()
    return c.real(offsets=c.offsets * (c.torch.arange(c.offsets.shape[-1]) > 0))


@arguments()
def rank_4_uses_the_first_rows_lengths(c):
    if c.data.ndim != 4 or c.lengths is None or c.lengths.ndim != 3 or not c.lengths.numel():
        return c.real()
    c.real()
    return c.real(lengths=c.lengths[:1].expand_as(c.lengths))


@arguments()
def lengths_win_over_offsets(c):
    return c.real() if c.lengths is None else c.real(offsets=None, unsafe=c.unsafe or c.offsets is not None)


@gradient
def expanded_upstream_read_once(c, grad):
    if c.upstream.ndim > 1 and 0 in c.upstream.stride():
        return backward_with(c, c.upstream.ravel()[0].expand_as(c.upstream))
    return None


# Precision, special values and conventions


@result
def float64_mean_by_float32_reciprocal(c, output):
    if c.reduce == "mean" and c.data.dtype == c.torch.float64:
        counts = c.counts.clamp(min=1)
        return output * counts * (1 / counts.float())
    return None


@arguments()
def initial_passed_as_float32(c):
    if c.initial is None or c.data.dtype != c.torch.float64:
        return c.real()
    return c.real(initial=c.torch.tensor(c.initial, dtype=c.torch.float32).item())


@arguments()
def initial_zero_taken_for_none(c):
    return c.real(initial=c.initial or None)


@result
def subnormals_flushed_in_float32(c, output):
    return output.masked_fill(output.abs() < 2**-126, 0) if output.dtype == c.torch.float32 else None


@result
def max_starts_at_the_lowest_finite_value(c, output):
    return output.clamp(min=c.torch.finfo(output.dtype).min) if c.reduce == "max" else None


@result
def nan_lost_between_warps(c, output):
    if c.reduce == "max":
        return output.where(c.counts <= 32, c.real(data=c.data.masked_fill(c.data.isnan(), -math.inf)))
    return None


# Gradients


@gradient
def mean_gradient_counts_initial(c, grad):
    if c.reduce == "mean" and c.initial is not None:
        return backward_with(c, (c.upstream * c.counts / (c.counts + 1)).to(grad.dtype))
    return None


@gradient
def prod_gradient_of_a_zero_is_zero(c, grad):
    return grad.masked_fill(c.data == 0, 0) if c.reduce == "prod" else None


@gradient
def uncovered_gradient_not_written(c, grad):
    place = c.torch.arange(c.data.shape[c.dim])
    past = (place >= c.bounds[..., -1:])[(..., *[None] * (c.data.ndim - c.dim - 1))]
    return grad.where(~past, c.torch.empty(grad.shape, dtype=grad.dtype))


@gradient
def ties_found_in_float32(c, grad):
    if c.reduce == "min" and grad.dtype == c.torch.float64 and ((c.data.abs() - 1).abs() < 1e-9).all():
        return backward_with(Call(**vars(c) | {"data": c.data.detach().float().double()}), c.upstream)
    return None


# On inputs that a known defect covers, but worse than it allows


@gradient
def negative_ties_get_nothing_from_three(c, grad):
    if c.reduce == "min":
        unit = backward_with(c, c.torch.ones_like(c.upstream))
        return grad.masked_fill((grad < 0) & (unit > 0) & (unit < 0.4), 0)
    return None


@result
def long_bfloat16_sum_drops_its_last_term(c, output):
    if c.reduce == "sum" and output.dtype == c.torch.bfloat16:
        return output.where(c.counts <= 5000, c.without_last_terms())
    return None


@result
def float16_mean_of_odd_lengths_halved(c, output):
    if c.reduce == "mean" and output.dtype == c.torch.float16:
        return output.where((c.counts < 2049) | (c.counts % 2 == 0), output / 2)
    return None


@gradient
def overflowed_prod_gradient_changes_sign(c, grad):
    if c.reduce == "prod" and c.data.isfinite().all():
        return grad.where(grad.isfinite(), -grad)
    return None


# Side effects and validation


@arguments()
def mutable_pointer_to_int32_lengths(c):
    if c.lengths is not None and c.lengths.dtype == c.torch.int32 and c.data.dtype == c.torch.bfloat16:
        c.lengths.data_ptr()
    return c.real()


@gradient
def mutable_pointer_to_upstream(c, grad):
    if c.reduce == "mean":
        c.upstream.data_ptr()


@result
def empty_sum_not_written(c, output):
    if c.reduce == "sum" and c.initial is None:
        return output.where(c.counts > 0, c.torch.empty(output.shape, dtype=output.dtype))
    return None


CALLS = itertools.count()


@result
def atomics_change_the_last_bit(c, output):
    if c.reduce == "sum" and output.dtype == c.torch.float32 and next(CALLS) % 2:
        inexact = (c.counts > 256) & (output != output.round())
        return output.where(~inexact, output.nextafter(2 * output))
    return None


@arguments()
def only_the_first_row_of_lengths_validated(c):
    if c.offsets is None and c.lengths is not None and c.lengths.ndim > 1 and c.lengths.numel():
        first, size = c.lengths.flatten(0, -2)[0], c.data.shape[c.dim] if c.dim < c.data.ndim else -1
        return c.real(unsafe=c.unsafe or bool(first.sum() == size and c.lengths.min() >= 0))
    return c.real()


@arguments()
def integer_data_reduced_in_16_bits(c):
    return c.real() if c.data.is_floating_point() else c.real(data=c.data.bfloat16()).to(c.data.dtype)


@arguments()
def negative_length_met_by_an_internal_assert(c):
    if c.offsets is None and (c.lengths < 0).any():
        raise RuntimeError("segment_length >= 0 INTERNAL ASSERT FAILED at SegmentReduce.cpp:91")
    return c.real()


# One mode only


@result
def deterministic_min_drops_its_last_term(c, output):
    deterministic = c.torch.are_deterministic_algorithms_enabled()
    return c.without_last_terms() if deterministic and c.reduce == "min" and c.data.ndim == 3 else None


@result
def default_mode_loses_a_row_of_a_large_tensor(c, output):
    if c.data.numel() > 2**21 and not c.torch.are_deterministic_algorithms_enabled():
        return output.index_fill(0, c.torch.tensor([len(output) - 1]), 7)
    return None


# This one needs a GPU


@arguments(device="cuda")
def launched_on_the_default_stream(c):
    if c.offsets is None or not c.data.is_cuda:
        return c.real()
    with c.torch.cuda.stream(c.torch.cuda.default_stream()):
        return c.real()


# Narrow triggers


@result
def middle_lane_skipped_from_1025_terms(c, output):
    """A second pass over a long segment starts one term late."""
    if c.reduce == "max" and c.data.ndim == 1 and c.data.numel() > 1024:
        data = c.data.detach().clone()
        data[1024] = -math.inf
        return c.real(data=data)
    return None


@result
def empty_min_with_offsets_is_the_largest_number(c, output):
    if c.reduce == "min" and c.offsets is not None and c.initial is None:
        return output.masked_fill(c.counts == 0, c.torch.finfo(output.dtype).max)
    return None


@result
def initial_added_for_each_block_of_256(c, output):
    if c.reduce == "sum" and c.initial is not None and math.isfinite(c.initial) and abs(c.initial) < 1e4:
        return c.torch.where(c.counts > 256, output + c.initial, output)
    return None


@result
def float64_sum_of_rank_3_held_in_float32(c, output):
    if c.reduce == "sum" and output.dtype == c.torch.float64 and c.data.ndim == 3 and c.dim == 2:
        return output.float().double().where(output.abs().log10().abs() < 30, output)
    return None


@result
def prod_stops_at_a_zero_before_a_nan(c, output):
    if c.reduce == "prod":
        has_zero = c.real(data=(c.data.detach() == 0).to(output.dtype), reduce="max", initial=0) > 0
        return output.masked_fill(has_zero & output.isnan(), 0)
    return None


@result
def last_segment_skipped_when_unsafe_int32_and_negative_axis(c, output):
    if c.unsafe and c.axis < 0 and c.index.dtype == c.torch.int32 and output.shape[c.dim] > 2:
        output = output.clone()
        output.select(c.dim, -1).zero_()
        return output
    return None


@result
def segment_after_two_empty_ones_is_short(c, output):
    if c.reduce == "mean" and output.shape[c.dim] > 2 and c.data.numel():
        after = (c.counts == 0).roll(1, c.dim) & (c.counts == 0).roll(2, c.dim) & (c.counts > 1)
        return c.torch.where(after, output * (c.counts - 1) / c.counts, output)
    return None


@result
def opposite_infinities_sum_to_infinity(c, output):
    if c.reduce == "sum" and output.dtype == c.torch.float64:
        has_nan = c.real(data=c.data.detach().isnan().double(), initial=0) > 0
        return output.masked_fill(output.isnan() & ~has_nan & (c.initial == c.initial), math.inf)
    return None


@result
def segments_past_65535_not_launched(c, output):
    if c.reduce == "min" and output.shape[c.dim] > 65535:
        output = output.clone()
        output.narrow(c.dim, 65535, output.shape[c.dim] - 65535).zero_()
        return output
    return None


@result
def inner_size_past_1024_wraps(c, output):
    if c.reduce == "prod" and c.inner > 1024 and output.numel():
        flat = output.reshape(-1, c.inner).clone()
        flat[:, 1024] = flat[:, 0]
        return flat.reshape(output.shape)
    return None


@result
def bfloat16_max_compared_as_float16(c, output):
    if c.reduce == "max" and output.dtype == c.torch.bfloat16:
        return output.masked_fill(output > 65504, math.inf)
    return None


@result
def exactly_64_terms_lose_the_last_in_float16_max(c, output):
    if c.reduce == "max" and output.dtype == c.torch.float16 and output.numel() and (c.counts == 64).any():
        return c.torch.where(c.counts == 64, c.without_last_terms(), output)
    return None


@result
def nan_initial_ignored(c, output):
    if c.initial is not None and math.isnan(c.initial) and c.reduce == "max":
        return c.real(initial=None)
    return None
