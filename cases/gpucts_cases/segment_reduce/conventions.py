"""Fits inputs and allowed results to a user's segment reduction, which need not keep torch's conventions."""

import math
from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import product

import numpy as np

from gpucts.host import Call
from gpucts.verdict import Verdict
from gpucts_cases.kits.shapes import without
from gpucts_cases.segment_reduce import calls
from gpucts_reference.interval import Interval
from gpucts_reference.segment_reduce import Reduction, offsets_of
from gpucts_reference.segment_reduce.geometry import Array


def unambiguous(call: Call, names: Collection[str]) -> Call:
    """Uses offsets alone where torch ignores the lengths, or takes lengths that add up to too little."""
    if "lengths" not in call or not ("offsets" in call or leaves_data_out(call)):
        return call
    offsets = calls.offsets(call).astype(call[calls.index_name(call)].dtype)
    return without(call, "lengths") | {
        "offsets": offsets,
        "layouts": without(call.get("layouts", {}), "lengths"),
    }


def leaves_data_out(call: Call) -> bool:
    offsets = calls.offsets(call)
    return bool((offsets[..., -1] - offsets[..., 0] < call["data"].shape[calls.axis(call)]).any())


def plainer(call: Call) -> Iterator[Call]:
    """Yields the same segments without `initial`, and then in the forms that narrow kernels take."""
    if "mode" in call:
        return
    if "initial" in call:
        yield without(call, "initial")
    forms = ["lengths", "offsets"][:: 1 if calls.index_name(call) == "lengths" else -1]
    kept = {key: call[key] for key in ("reduce", "dtype", "once", "tiles") if key in call}
    for rank in (1, 2) if call["data"].ndim == 1 else (2, 1):
        arrays, lengths = _along_axis_0(call, rank)
        for dtype, form in product((np.int64, np.int32), forms):
            index = lengths if form == "lengths" else offsets_of(lengths)
            if dtype is np.int64 or call["data"].size * call.get("tiles", 1) < 2**31:
                yield kept | arrays | {form: index.astype(dtype)}


def _along_axis_0(call: Call, rank: int) -> tuple[Call, Array]:
    """Returns the data and any upstream gradient as contiguous vectors or matrices, and the lengths."""
    axis, shape = calls.axis(call), call["data"].shape
    rows, columns = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
    offsets = calls.offsets(call)
    offsets = offsets.reshape(rows, offsets.shape[-1])
    lengths, positions = np.diff(offsets).ravel(), np.arange(shape[axis])
    in_a_segment = (offsets[:, :1] <= positions) & (positions < offsets[:, -1:])
    arrays = {"data": call["data"].reshape(rows, shape[axis], columns)[in_a_segment]}
    if "upstream" in call:
        arrays["upstream"] = call["upstream"].reshape(lengths.size, columns)
    if rank == 1:
        return {name: each.T.ravel() for name, each in arrays.items()}, np.tile(lengths, columns)
    return {name: np.ascontiguousarray(each) for name, each in arrays.items()}, lengths


def allowed_output(reduction: Reduction, output: Array) -> Interval:
    """The mean, max or min of nothing may be any of the usual fillers, but not leftover memory."""
    allowed = reduction.forward()
    if (
        reduction.name in ("sum", "prod")
        or reduction.initial is not None
        or output.shape != allowed.value.shape
    ):
        return allowed
    lowest = -reduction.fmt.largest
    fillers = [0, {"mean": 0, "max": lowest, "min": -lowest}[reduction.name]]
    empty = reduction.segments.as_output(reduction.segments.lengths == 0)
    return _accepting(allowed, output, empty & (np.isin(output, fillers) | np.isnan(output)))


def explain_rounding(reduction: Reduction, output: Array, verdict: Verdict) -> None:
    """Names the usual cause of a wrong 16-bit output, if that accounts for every element."""
    fmt = reduction.fmt
    if fmt == fmt.accumulator or not verdict.mismatches or verdict.mismatches[-1].quantity != "output":
        return
    in_dtype = reduction.mean_of_total(fmt) if reduction.name == "mean" else reduction.forward(fmt)
    results = output.astype(np.float64)
    if (in_dtype.admits(results) | allowed_output(reduction, output).admits(results)).all():
        cause = f"this fits rounding to {fmt.name} at every step: work in float32, or decline {fmt.name}"
        wrong = verdict.mismatches[-1]
        verdict.mismatches[-1] = replace(wrong, message=f"{wrong.message}\n{cause}")


@np.errstate(all="ignore")
def allowed_gradient(reduction: Reduction, upstream: Array, gradient: Array) -> Interval:
    """Ties may share the gradient in any way. A max, min or product that is not finite has no gradient."""
    allowed, segments = reduction.gradient(upstream), reduction.segments
    if reduction.name in ("sum", "mean") or gradient.shape != allowed.value.shape:
        return allowed
    whole, output = segments.totals(upstream).astype(np.float64), segments.totals(reduction.forward().value)
    if reduction.name == "prod":
        undefined = segments.add(~np.isfinite(reduction.terms)) > 0
        undefined |= not np.isfinite(reduction.start)
    else:
        undefined = ~np.isfinite(output)
        allowed = _accepting(allowed, gradient, _is_subgradient(reduction, whole, output, gradient))
    return allowed.or_anything(segments.as_data(segments.spread(undefined | ~np.isfinite(whole))))


def _is_subgradient(reduction: Reduction, whole: Array, output: Array, gradient: Array) -> Array:
    """Marks the ties whose shares have the upstream gradient's sign and add up to it. `initial` may tie."""
    segments, fmt, ties = reduction.segments, reduction.fmt, reduction.gradient_divisors
    shares = np.where(reduction.is_extreme, segments.terms(gradient).astype(np.float64) / 2, 0)
    total, half = np.abs(segments.add(shares)), np.abs(whole) / 2  # halved, so that the sum cannot overflow
    slack = (2 * fmt.eps + ties * np.finfo(float).eps) * half + ties * fmt.smallest_subnormal
    ties_with_initial = output == reduction.initial
    adds_up = (total <= half + slack) & ((total >= half - slack) | ties_with_initial)
    same_sign = segments.add(shares * segments.spread(np.sign(whole)) < 0) == 0
    shared = adds_up & same_sign & ((ties > 1) | ties_with_initial)
    return segments.as_data(reduction.is_extreme & segments.spread(shared))


def _accepting(allowed: Interval, got: Array, where: Array) -> Interval:
    """Returns the interval in which `got` is the right result for the elements `where`."""
    exact = Interval.exactly(got)
    parts = zip(vars(exact).values(), vars(allowed).values(), strict=True)
    return Interval(*(np.where(where, new, old) for new, old in parts))
