"""The facts that segment_reduce's known defects ask about, and models of the defective kernels."""

import numpy as np

from gpucts.host import Call
from gpucts.regions import Fact, Facts
from gpucts_cases.kits import operators
from gpucts_cases.segment_reduce import calls
from gpucts_reference.interval import Interval
from gpucts_reference.segment_reduce import Reduction
from gpucts_reference.segment_reduce.geometry import Array

FACTS = {
    "reduce": Fact(str, "the reduction: sum, mean, prod, max or min"),
    "dtype": Fact(str, "the dtype of the data"),
    "rank": Fact(float, "the number of dimensions of the data"),
    "index": Fact(str, "which argument gives the segments: lengths or offsets"),
    "index_dtype": Fact(str, "the dtype of the lengths or offsets: int32 or int64"),
    "index_size": Fact(float, "the number of lengths or offsets, in all rows"),
    "segments": Fact(float, "the number of segments, in all rows and all tiles"),
    "unsafe": Fact(bool, "unsafe=True is passed, which switches validation off"),
    "axis": Fact(float, "the axis as it is passed, which may be negative"),
    "feature": Fact(str, f"the optional feature that is tried: {', '.join(calls.FEATURES)}"),
    "flaw": Fact(str, "why the input is invalid, or none"),
    "free_stride": Fact(
        str, "data or lengths: the first contiguous tensor with a non-default stride on a size-1 reduced axis"
    ),
    "free_index_stride": Fact(bool, "the lengths or offsets have such a stride, whether or not the data do"),
    "backward": Fact(bool, "the backward pass is run"),
    "index_negative": Fact(bool, "a length or offset is below 0"),
    "index_past_end": Fact(bool, "a length or offset is greater than the size of the axis"),
    **operators.FACTS,
    "kernel": Fact(str, "the forward kernel: cub for rank 1 on a GPU, otherwise loop"),
    "terms": Fact(float, "the length of the element's segment, plus one if initial is given"),
    "divisor": Fact(float, "the length for mean; the number of ties for the gradient of max and min"),
    "divisor_rounds": Fact(bool, "the data's dtype cannot represent the divisor"),
    "upstream": Fact(float, "the upstream gradient of the element's segment"),
    "element_divides": Fact(bool, "the input element that a gradient belongs to is neither zero nor NaN"),
    "element_infinite": Fact(bool, "the input element that a gradient belongs to is infinite"),
    "product_leaves_range": Fact(bool, "output times upstream may overflow or underflow the data's dtype"),
    "product_rounds": Fact(bool, "the data's dtype cannot represent output times upstream exactly"),
    "computed_in_dtype": Fact(
        Interval, "any order of evaluation with every step rounded to the data's dtype"
    ),
    "running_total_divided": Fact(Interval, "a sum rounded at every step, divided by the (rounded) length"),
    "stored_total_divided": Fact(
        Interval, "a sum rounded once to the dtype, divided by the (rounded) length"
    ),
    "unshared": Fact(Interval, "the whole upstream gradient, not divided among ties"),
    "output_divided": Fact(Interval, "upstream times the device's output, divided by the element"),
}


def of_call(call: Call) -> Facts:
    facts = {
        "reduce": call["reduce"],
        "dtype": call["dtype"],
        "rank": call["data"].ndim,
        "unsafe": call.get("unsafe", False),
        "axis": call.get("axis", 0),
        "feature": call.get("feature"),
        "backward": "upstream" in call,
        "flaw": lambda: calls.flaw(call),
    }
    if (name := calls.index_name(call)) not in call:
        return facts
    index = call[name]
    facts |= {"index": name, "index_dtype": index.dtype.name, "index_size": index.size}
    if 1 <= index.ndim <= call["data"].ndim:
        one_per_segment = index[..., 1:] if name == "offsets" else index
        facts["segments"] = one_per_segment.size * call.get("tiles", 1)
        facts["index_negative"] = lambda: (index < 0).any()
        facts["index_past_end"] = lambda: (index > call["data"].shape[index.ndim - 1]).any()
    if "layouts" in call:
        facts["free_stride"] = next((one for one in ("data", name) if calls.excess_stride(call, one)), None)
        facts["free_index_stride"] = bool(calls.excess_stride(call, name))
    return facts


def of_output(reduction: Reduction, by_cub: bool) -> Facts:
    segments, fmt = reduction.segments, reduction.fmt
    lengths = segments.as_output(segments.lengths)
    divisor = lengths if reduction.name == "mean" else np.ones_like(lengths)
    return {
        "kernel": "cub" if by_cub else "loop",
        "terms": lambda: lengths + (reduction.initial is not None),
        "divisor": divisor,
        "divisor_rounds": lambda: fmt.round(divisor) != divisor,
        "computed_in_dtype": lambda: reduction.forward(fmt),
        "running_total_divided": lambda: reduction.mean_of_total(fmt),
        "stored_total_divided": lambda: reduction.mean_of_total(fmt.accumulator),
    }


def of_gradient(reduction: Reduction, data: Array, upstream: Array, output: Array) -> Facts:
    segments, fmt = reduction.segments, reduction.fmt

    def spread(totals: Array) -> Array:
        return segments.as_data(segments.spread(totals))

    def chosen(totals: Array) -> Array:
        """Like `spread`, but zero for the elements that max or min did not choose."""
        if reduction.name in ("max", "min"):
            return segments.as_data(np.where(reduction.is_extreme, segments.spread(totals), False))
        return spread(totals)

    def leaves_range() -> Array:
        whole = reduction.times_upstream(upstream)
        return spread(np.logical_or(*whole.leaves_range(fmt, whole.roundings(fmt))))

    @np.errstate(all="ignore")
    def output_divided() -> Interval:
        scaled = fmt.round(upstream.astype(np.float64) * output)
        return Interval.exactly(fmt.round(spread(segments.totals(scaled)) / data.astype(np.float64)))

    return {
        "terms": lambda: spread(segments.lengths + (reduction.initial is not None)),
        "divisor": lambda: chosen(reduction.gradient_divisors),
        "divisor_rounds": lambda: chosen(
            fmt.round(reduction.gradient_divisors) != reduction.gradient_divisors
        ),
        "upstream": lambda: spread(segments.totals(upstream)),
        "element_divides": lambda: (data != 0) & ~np.isnan(data),
        "element_infinite": lambda: np.isinf(data),
        "product_leaves_range": leaves_range,
        "product_rounds": lambda: spread(reduction.times_upstream(upstream).roundings(fmt) > 0),
        "computed_in_dtype": lambda: reduction.gradient(upstream, fmt),
        "unshared": lambda: Interval.exactly(spread(segments.totals(upstream))),
        "output_divided": output_divided,
    }
