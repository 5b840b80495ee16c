"""Shrinks a failing call: to plainer layouts, fewer options, smaller tensors and plainer values."""

from collections.abc import Iterator

import numpy as np

from gpucts.host import Call
from gpucts.verdict import Mismatch
from gpucts_cases import layouts
from gpucts_cases.kits.shapes import without
from gpucts_cases.segment_reduce import calls
from gpucts_reference.segment_reduce.geometry import Array

LIKE_DATA = ("data", "step")


def _parts_to_remove(size: int) -> Iterator[slice]:
    """Yields slices, longest first. Where there would be over 16 of one length, only the two at the ends."""
    length = size
    while length > 1 or length == size == 1:
        length = -(-length // 2)
        starts = range(0, size, length) if size <= 16 * length else (0, size - length)
        yield from (slice(start, min(start + length, size)) for start in reversed(starts))
        if length == 1:
            return


def _with_offsets(call: Call, offsets: Array) -> Call:
    forms = {"offsets": offsets, "lengths": np.diff(offsets)}
    return call | {name: index.astype(call[name].dtype) for name, index in forms.items() if name in call}


def _arrays_with_dimension(call: Call, dim: int) -> list[str]:
    """Returns the names of the arrays that have this dimension of the data. It is not the reduced one."""
    return [
        n for n in calls.ARRAYS if n in call and (dim < calls.axis(call) or n not in ("lengths", "offsets"))
    ]


def _without_terms(call: Call, part: slice) -> Call:
    offsets = calls.offsets(call)
    call = _with_offsets(call, offsets - np.clip(offsets - part.start, 0, part.stop - part.start))
    return call | {name: np.delete(call[name], part, calls.axis(call)) for name in LIKE_DATA if name in call}


def _without_segments(call: Call, part: slice) -> Call:
    """Removes segments. Their terms go too if all rows agree on them, and otherwise join a neighbour."""
    offsets, axis = calls.offsets(call), calls.axis(call)
    starts, stops = offsets[..., part.start], offsets[..., part.stop]
    if offsets.size and np.ptp(starts) == np.ptp(stops) == 0:
        call = _without_terms(call, slice(int(starts.flat[0]), int(stops.flat[0])))
    first = max(part.start, 1)
    call = _with_offsets(
        call, np.delete(calls.offsets(call), slice(first, first + part.stop - part.start), -1)
    )
    if "upstream" in call:
        call["upstream"] = np.delete(call["upstream"], part, axis)
    return call


def _without_dimension(call: Call, dim: int) -> Call:
    axis = calls.axis(call)
    smaller: Call = call | {
        "layouts": dict(call.get("layouts", {})),
        "axis": axis - 1 if dim < axis else axis,
    }
    for name in _arrays_with_dimension(call, dim):
        smaller[name] = call[name].squeeze(dim)
        if layout := calls.layout(call, name):
            smaller["layouts"][name] = layout | {"strides": np.delete(layout["strides"], dim).tolist()}
    return smaller


def _smaller(call: Call) -> Iterator[Call]:
    shape, axis = call["data"].shape, calls.axis(call)
    for dim, size in enumerate(shape):
        if dim != axis and size == 1:
            yield _without_dimension(call, dim)
        elif dim != axis:
            for part in _parts_to_remove(size):
                yield call | {
                    name: np.delete(call[name], part, dim) for name in _arrays_with_dimension(call, dim)
                }
    yield from (_without_segments(call, part) for part in _parts_to_remove(calls.offsets(call).shape[-1] - 1))
    yield from (_without_terms(call, part) for part in _parts_to_remove(shape[axis]))


def fewer_options(call: Call, mismatch: Mismatch | None = None) -> Iterator[Call]:
    """Yields calls with fewer options. An invalid call keeps its flaw."""
    droppable = ["initial", "unsafe", "axis"]
    if "offsets" in call:
        droppable.append("lengths")
    simpler = [without(call, key) for key in droppable if key in call]
    if call.get("axis", 0) < 0:
        simpler.append(call | {"axis": call["axis"] + call["data"].ndim})
    for name in ("lengths", "offsets"):
        if name in call and call[name].dtype == np.int32:
            simpler.append(call | {name: call[name].astype(np.int64)})
    return (other for other in simpler if calls.flaw(other) == calls.flaw(call))


def _plainer_layouts(call: Call) -> Iterator[Call]:
    for name, layout in call.get("layouts", {}).items():
        for plainer in layouts.simpler(call[name].shape, layout):
            yield call | {"layouts": {k: v for k, v in (call["layouts"] | {name: plainer}).items() if v}}


def _plainer_values(call: Call) -> Iterator[Call]:
    for name in ("upstream", "data"):
        if name in call:
            array = call[name]
            for part in (slice(None), *_parts_to_remove(array.size)):
                old = array.ravel()[part]
                for new in (np.ones_like(old), np.where(old < 0, -1, 1), np.rint(old)):
                    if not np.array_equal(old, new, equal_nan=True):
                        changed = array.flatten()
                        changed[part] = new
                        yield call | {name: changed.reshape(array.shape)}


def _is_valid(call: Call) -> bool:
    fits = not any(layouts.misfit(call[name], layout) for name, layout in call.get("layouts", {}).items())
    return fits and calls.flaw(call) == "none" and calls.stays_in_our_buffers(call)


def simpler(call: Call, mismatch: Mismatch) -> Iterator[Call]:
    if "upstream" in call and mismatch.quantity == "output":
        yield without(call, "upstream") | {"layouts": without(call.get("layouts", {}), "upstream")}
    for candidates in (_plainer_layouts, fewer_options, _smaller, _plainer_values):
        yield from filter(_is_valid, candidates(call))


def fewer_tiles(call: Call, mismatch: Mismatch) -> Iterator[Call]:
    for tiles in sorted({1, call["tiles"] // 16, call["tiles"] // 2} - {0, call["tiles"]}):
        yield call | {"tiles": tiles}
