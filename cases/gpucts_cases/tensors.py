"""Worker side: lay tensors out among sentinels, and see what an operator does besides giving its answer."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch

from gpucts.host import Host, Observation
from gpucts_cases.kits.worker.slow_work import linger

MARGIN = 256
"""Sentinels on each side of a tensor. A round number, so that only the layout misaligns it."""

BUSY_CYCLES = 2_000_000
"""About a millisecond: longer than it takes to launch an operator."""


def has_copy_on_write() -> bool:
    return hasattr(torch, "_lazy_clone") and hasattr(torch._C, "_is_cow_tensor")


def bits(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory as integers, which tell NaNs and signed zeros apart."""
    integer = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.element_size()]
    return tensor.detach().view(integer)


def same_bits(one: torch.Tensor, other: torch.Tensor) -> bool:
    return one.dtype == other.dtype and torch.equal(bits(one), bits(other))


class Placed:
    """`tensor` holds `values` in `layout` (see layouts.py), inside a larger buffer full of sentinels.

    Floats lie among NaNs, so that a stray read spoils the result. Integers lie among zeros, so that a stray
    index sends no pointer far away. Unless it is `writable`, the buffer is copy-on-write, if torch can do
    that. `reach` is the number of sentinels needed after the tensor, where an operator may read that far.
    """

    def __init__(
        self,
        values: torch.Tensor,
        layout: dict[str, Any] | None,
        device: torch.device | str,
        *,
        writable: bool = False,
        reach: int = 0,
    ) -> None:
        shape = values.shape
        strides = layout["strides"] if layout else torch.empty(shape, device="meta").stride()
        start = MARGIN + (layout["offset"] if layout else 0)
        span = 1 + sum(max(size - 1, 0) * stride for size, stride in zip(shape, strides, strict=True))
        sentinel = math.nan if values.is_floating_point() else 0
        self._view = (shape, strides, start)
        self._writable, self._lazy = writable, not writable and has_copy_on_write()
        self._shared = torch.full(
            (start + span + reach + MARGIN,), sentinel, dtype=values.dtype, device=device
        )
        stored = tuple(slice(None) if stride else slice(1) for stride in strides)
        self._shared.as_strided(*self._view)[stored].copy_(values[stored])
        self._before = self._shared.clone()
        self._buffer = torch._lazy_clone(self._shared) if self._lazy else self._shared
        self.tensor = self._buffer.as_strided(*self._view)

    def damage(self) -> list[str]:
        """What has been done to the buffer that should not have been; empty if nothing."""
        found = []
        if self._lazy and not torch._C._is_cow_tensor(self._buffer):  # type: ignore[attr-defined]
            found.append("is no longer copy-on-write")
        if (self.tensor.shape, self.tensor.stride()) != (self._view[0], tuple(self._view[1])):
            found.append("has another shape or other strides")
        if not same_bits(self._buffer, self._before):
            changed = bits(self._buffer) != bits(self._before)
            inside = changed.as_strided(*self._view)
            if not self._writable and inside.any():
                found.append("was modified")
            inside.fill_(False)
            if changed.any():
                found.append("had the memory around it written")
        return found


def damage(placed: dict[str, Placed]) -> list[str]:
    """One sentence for each thing that happened to these named tensors."""
    return [f"{name} {what}" for name, one in placed.items() for what in one.damage()]


class Loss(torch.autograd.Function):
    """A scalar whose gradient with respect to `output` is `upstream` itself, layout and all."""

    @staticmethod
    def forward(context: Any, output: torch.Tensor, upstream: torch.Tensor) -> torch.Tensor:
        context.upstream = upstream
        return output.new_empty(())

    @staticmethod
    def backward(context: Any, *unused: torch.Tensor) -> tuple[torch.Tensor, None]:
        return context.upstream, None


def gradients(
    output: torch.Tensor, leaves: Sequence[torch.Tensor], upstream: torch.Tensor, create_graph: bool = False
) -> Sequence[torch.Tensor]:
    """Given `upstream` directly, `torch.autograd.grad` imports SymPy, which costs each worker seconds."""
    loss = Loss.apply(output, upstream)  # type: ignore[no-untyped-call]
    return torch.autograd.grad(loss, leaves, create_graph=create_graph)


def gradient(
    output: torch.Tensor, leaf: torch.Tensor, upstream: torch.Tensor, create_graph: bool = False
) -> torch.Tensor:
    return gradients(output, [leaf], upstream, create_graph)[0]


def poison_free_blocks(sizes: Sequence[int], device: torch.device | str, byte: int) -> None:
    """Leave `byte` in freed blocks of these sizes, which the allocator is likely to hand out next."""
    blocks = [torch.full((size,), byte, dtype=torch.uint8, device=device) for size in sizes for _ in range(2)]
    del blocks


@contextmanager
def empty_filled_with_nan() -> Iterator[None]:
    """Deterministic mode, for what it does to `empty`. The public switch takes a second to import."""
    mode = torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    torch._C._set_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(mode, warn_only=warn_only)


@cache
def second_stream(index: int) -> torch.cuda.Stream:
    """Always the same one, because the allocator keeps blocks apart for each stream."""
    return torch.cuda.Stream(index, priority=-1)


@contextmanager
def side_stream(device: torch.device | str, sizes: Sequence[int]) -> Iterator[None]:
    """Work on another stream while the usual one is busy, so that a kernel sent there by mistake is late.

    Each stream has free blocks of its own, and those of these sizes must not still hold the right answer.
    """
    with torch.cuda.device(device):
        side = second_stream(torch.cuda.current_device())
        for stream in (torch.cuda.current_stream(), side):
            with torch.cuda.stream(stream):
                poison_free_blocks(sizes, device, 0xC3)
        side.wait_stream(torch.cuda.current_stream())
        linger(BUSY_CYCLES)
        with torch.cuda.stream(side):
            yield
        torch.cuda.synchronize()


def repeated(
    compute: Callable[[], Sequence[torch.Tensor]], device: torch.device | str, again: bool = True
) -> tuple[list[torch.Tensor], list[str]]:
    """The results of `compute` in the default mode, and one sentence for each other run that gave other bits.

    Each run finds other rubbish in fresh memory, so an element that is never written shows.
    """
    if not again:
        return [result.detach() for result in compute()], []
    with empty_filled_with_nan():
        deterministic = [result.detach() for result in compute()]
    sizes = [result.nbytes for result in deterministic]
    poison_free_blocks(sizes, device, 0x5A)
    results = [result.detach() for result in compute()]

    def differ(others: Sequence[torch.Tensor]) -> bool:
        return not all(same_bits(one, other) for one, other in zip(results, others, strict=True))

    found = ["a second run gave other bits, in deterministic mode"] if differ(deterministic) else []
    if torch.device(device).type == "cuda":
        with side_stream(device, sizes):
            if differ(compute()):
                found.append("a run on a side stream gave other bits")
    return results, found


def side_effects(effects: Sequence[str], host: Host, again: bool = False) -> Observation:
    """The effects, and which of the optional features looked for them. `again` is as for `repeated`."""
    checked = {
        "copy-on-write": has_copy_on_write(),
        "deterministic mode": again,
        "side stream": again and host.backend != "cpu",
    }
    return {"side effects": sorted({*effects}), "also checked": [name for name in checked if checked[name]]}


def outcome(compute: Callable[[], torch.Tensor], host: Host) -> Observation:
    """A refusal is clean only if the device still works afterwards."""
    seen: Observation
    try:
        seen = {"outcome": "a result", "result": compute()}
    except (RuntimeError, ValueError, TypeError, IndexError) as error:
        if "out of memory" in str(error):
            raise  # The harness finds out whether the card or the call is to blame.
        seen = {"outcome": "an exception", "message": str(error)}
    torch.ones(1, device=host.torch_device).item()
    return seen
